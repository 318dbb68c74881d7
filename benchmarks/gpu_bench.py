"""The kinds of GPU check: each starts oneloop or TRL in new processes, and judges what they wrote."""

import contextlib
import io
import json
import re
import sys
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import fmean
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch

from oneloop.models.shapes import Shapes
from oneloop.plan.memory.choosing import plan_memory
from oneloop.plan.memory.hardware import GIB, this_machine
from oneloop.plan.prepare import prepare_run
from oneloop.runtime.progress import read_metrics
from oneloop.settings.load import load_run

from .gpu_figures import busy_seconds, describe_times, median_of, median_times, prompt_figures
from .gpu_job import Job, ProcessFailed, Result
from .gpu_kill import KILL_NOTICE, KILLED_AT_STEP
from .gpu_models import model_folder, rows_file
from .gpu_report import MAX_GAP
from .runs import launcher
from .workloads import REWARD

LR, LORA_RANK, LORA_ALPHA, GROUP_SIZE = 1e-5, 32, 64, 8
TRL_MICRO_BATCH_TOKENS = 8448  # about oneloop's 8,192, and enough for two rows of long prompts
CPU_VLLM = {"VLLM_CPU_KVCACHE_SPACE": "1", "VLLM_CPU_OMP_THREADS_BIND": "nobind", "TORCHDYNAMO_DISABLE": "1"}
# Checks run in threads. Building a model or a plan changes torch's seed and default dtype, and redirects the output.
IN_THIS_PROCESS = threading.Lock()


class Workload(NamedTuple):
    """One step's work for each rank."""

    model: str  # one of gpu_models.MODELS
    prompts: int
    prompt_tokens: int
    completion_tokens: int
    objective: str = "grpo"
    lora: bool = False
    vllm: bool = False
    episodes: bool = False  # each sample is a conversation of up to four turns
    warm_up_steps: int = 1
    timed_steps: int = 2

    @property
    def steps(self) -> int:
        return self.warm_up_steps + self.timed_steps

    @property
    def group_size(self) -> int:
        return 1 if self.objective == "sft" else GROUP_SIZE


class Bench:
    def __init__(self, rehearses: bool, vllm_arguments: Mapping[str, Any]) -> None:
        """A rehearsal runs on the CPU, with small models, short rows and few steps."""
        self.rehearses = rehearses
        self.vllm_arguments = {"enforce_eager": True, **vllm_arguments} if rehearses else dict(vllm_arguments)

    def gradient(self, job: Job, model: str, *overrides: str) -> Result:
        """The packed pass may be twice as far from the stock model in fp32 as the stock model in bf16 is."""
        work = self._sized(Workload(model, 1, 600, 40))
        output = self._oneloop(job, work, overrides, ["-m", "benchmarks.gpu_gradient"])
        result = json.loads(output.rpartition("RESULT ")[2].splitlines()[0])
        (logp, gradient), (stock_logp, stock_gradient) = result["ours"], result["stock"]
        faults = []
        expects_kernel = not self.rehearses and "train.attention=sdpa" not in overrides
        if expects_kernel and result["backend"] not in ("varlen", "flash-attn"):
            faults.append("no FlashAttention kernel is in use")
        if not logp < 2 * stock_logp + 1e-4:
            faults.append("the log-probabilities are too far off")
        if not gradient < 2 * stock_gradient + 1e-3:
            faults.append("the gradient is too far off")
        backend = f"{result['backend']} ({result['note']})" if result["note"] else result["backend"]
        summary = (
            f"{backend}: log-probabilities off by {logp:.1e} (stock {stock_logp:.1e}), "
            f"gradient by {gradient:.1e} (stock {stock_gradient:.1e})"
        )
        return Result.judged(faults, summary)

    def trains(self, job: Job, work: Workload, *overrides: str) -> Result:
        """A few steps that are not timed, so that other checks may run beside them."""
        work = self._sized(work)
        output = self._oneloop(job, work, overrides)
        lines = _logged(job)
        planned_gib, _ = self._planned(job, overrides)
        return Result.judged(_faults(lines, work), _describe_run(lines, output, planned_gib))

    def timed(
        self,
        job: Job,
        work: Workload,
        *overrides: str,
        replays: bool | None = None,
        lora_served: str | None = None,
        traced: bool = False,
    ) -> Result:
        """Time the steps after the warm-up. With `traced`, one more step is profiled for the GPU's idle share.

        Where `replays` or `lora_served` is given, the check fails if the run made another choice.
        """
        work = self._sized(work)
        if traced:
            overrides = (*overrides, f"train.steps={work.steps + 1}", f"log.profile_step={work.steps + 1}")
        if replays and self.rehearses:
            overrides = (*overrides, "train.cuda_graph=true")  # a CPU then replays a stand-in for the graph
        output = self._oneloop(job, work, overrides)
        lines = _logged(job)
        steps = lines[work.warm_up_steps : work.steps]
        planned_gib, trained_weights = self._planned(job, overrides)
        samples = [json.loads(line) for line in (job.folder / "run/rollouts/step-1.jsonl").read_text().splitlines()]
        figures = median_times(steps) | prompt_figures([sample["prompt_ids"] for sample in samples])
        figures["completion_tokens"] = len(samples) * fmean(step["rollout/length"] for step in steps)
        figures["trained_weights"] = trained_weights
        figures["gap"] = _largest_gap(lines) if work.objective != "sft" else None
        figures["replayed"] = fmean(step.get("perf/replayed_share", 0) for step in steps)
        served = re.search(r"engine vllm \(LoRA (as an adapter|merged)", output)
        figures["lora"] = served and served[1]

        faults = _faults(lines, work)
        if replays is not None and bool(figures["replayed"]) != replays:
            faults.append("no micro-batch was replayed" if replays else "micro-batches were replayed")
        if lora_served and figures["lora"] != lora_served:
            faults.append(f"vLLM did not get LoRA {lora_served}")

        parts = [describe_times(figures, lines[0])]
        parts.append(f"{median_of(steps, 'perf/update_tokens_per_second') / job.ranks:,.0f} tokens/s a rank in updates")
        if "perf/sample_tokens_per_second" in steps[0]:
            parts.append(f"{median_of(steps, 'perf/sample_tokens_per_second') / job.ranks:,.0f} in sampling")
        if "perf/tflops_per_gpu" in steps[0]:
            parts.append(f"{median_of(steps, 'perf/tflops_per_gpu'):.0f} TFLOP/s")
        if "perf/mfu" in steps[0]:
            parts.append(f"MFU {median_of(steps, 'perf/mfu'):.1%}")
        if traced:
            busy = busy_seconds(job.folder / f"run/profile/step-{work.steps + 1}-rank-0.json")
            if not self.rehearses:  # a CPU's trace has no kernels
                parts.append(f"the GPU is idle for {1 - busy / figures['update']:.0%} of the update")
        parts.append(_describe_run(lines, output, planned_gib))
        return Result.judged(faults, "; ".join(parts), figures)

    def trl(self, job: Job, work: Workload) -> Result:
        """Time TRL on what `timed` gives oneloop. Where TRL runs out of memory, its micro-batches are halved."""
        work = self._sized(work)
        model, data = self._inputs(job, work)
        spec = {"objective": work.objective, "model": str(model), "data": str(data), "output": str(job.folder / "run")}
        settings: dict[str, Any] = {"prompts": work.prompts, "group": work.group_size, "steps": work.steps, "lr": LR}
        settings |= {"new_tokens": work.completion_tokens, "bf16": True, "prompts_as_chat": True}
        settings |= {"engine": "vllm" if work.vllm else "torch", "vllm_arguments": self.vllm_arguments}
        # All rows are equally long, so TRL's padding to a multiple of 128 would only add to its work.
        settings["config"] = {"pad_to_multiple_of": None}
        row_tokens = work.prompt_tokens + work.completion_tokens
        if work.vllm:
            settings["config"] |= {"vllm_max_model_length": row_tokens, "vllm_gpu_memory_utilization": 0.25}
            # oneloop's correction for the sampler. TRL's default would mask whole samples, and so their gradient.
            settings["config"] |= {"vllm_importance_sampling_mode": "token_truncate"}
            settings["config"] |= {"vllm_importance_sampling_clip_max": 2.0}
        if work.lora:
            settings["lora"] = {"r": LORA_RANK, "lora_alpha": LORA_ALPHA, "target_modules": "all-linear"}
            settings["dtype"] = "bfloat16"  # of the frozen base. In both trainers, trained weights are in fp32.
        rows = work.prompts * work.group_size
        while rows > 1 and rows * row_tokens > TRL_MICRO_BATCH_TOKENS:
            rows //= 2

        first_choice, file = rows, job.folder / "trl.json"
        # Where it sees several GPUs, transformers' Trainer would spread each batch over them.
        first_gpu = {"CUDA_VISIBLE_DEVICES": job.environment.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]}
        while True:
            file.write_text(json.dumps(spec | settings | {"micro_batch": rows}))
            try:
                job.run([sys.executable, "-m", "benchmarks.trl_peer", str(file)], self._environment(work) | first_gpu)
                break
            except ProcessFailed as failure:
                if rows == 1 or not failure.ran_out_of_memory:
                    raise
                rows //= 2

        lines = _logged(job)
        steps = lines[work.warm_up_steps :]
        done = json.loads((job.folder / "run/work.json").read_text())
        figures = median_times(steps) | prompt_figures(done["prompt_ids"])
        figures["completion_tokens"] = fmean(step["tokens/all"] for step in steps) - figures["prompt_tokens"]
        figures["trained_weights"] = done["trained_weights"]
        parts = [describe_times(figures, lines[0]), f"micro-batches of {rows} rows"]
        if rows != first_choice:
            parts.append(f"{2 * rows} rows ran out of memory")
        if work.vllm:
            parts.append(f"gap {_largest_gap(lines):.4f}")
        if not self.rehearses:
            parts.append(f"peak {lines[-1]['perf/peak_memory_gib']:.1f} GiB")
        return Result.judged(_faults(lines, work), "; ".join(parts), figures)

    def images(self, job: Job, family: str, vllm: bool, *overrides: str) -> Result:
        """check_gradient.py in fp32, and then a few steps in bf16, on a tiny model with its real processor."""
        with IN_THIS_PROCESS:
            from tests.support import vision

            model = vision.write_vision_model(job.folder / "model", family)
            vision.with_pictures(SimpleNamespace(folder=model, data=model / "rows.jsonl"))
        work = Workload(family, 4, 1024, 16, vllm=vllm)
        self._write_config(job, work, model, model / "rows.jsonl")
        if not vllm:  # the gradient does not depend on the engine
            self._start(job, work, overrides, ["check_gradient.py"])
        output = self._start(job, work, overrides, ["train.py"])
        lines = _logged(job)
        attention = re.findall(r"\| (attention [^|]*) \|", output)[0]
        faults = _faults(lines, work)
        if "shared prompts" not in attention:
            faults.append("prompts are not shared")
        return Result.judged(faults, f"{attention}; gap {_largest_gap(lines):.4f}")

    def kill_and_resume(self, job: Job) -> Result:
        """The steps between the checkpoint and the kill run twice, and must agree."""
        work = self._sized(Workload("Qwen3-0.6B", 8, 230, 24, "sft", lora=True))
        saved_step = KILLED_AT_STEP - 4
        overrides = [f"train={{steps: {KILLED_AT_STEP}, lr: 1e-3}}", f"checkpoint.every={saved_step}"]
        try:
            self._oneloop(job, work, overrides, ["-m", "benchmarks.gpu_kill"])
        except ProcessFailed:
            if KILL_NOTICE not in (job.folder / "output.log").read_text(errors="replace"):
                raise
        before = [line["loss"] for line in _logged(job)]
        output = self._oneloop(job, work, overrides)
        after = [line["loss"] for line in _logged(job)]
        apart = max(abs(first - second) for first, second in zip(before[saved_step:], after[saved_step:], strict=False))
        moved = abs(before[-1] - before[saved_step])
        faults = []
        if f"checkpoints/step-{saved_step}." not in output or len(after) != KILLED_AT_STEP:
            faults.append("the run did not resume from its checkpoint")
        if not apart < 0.05 * moved:
            faults.append("the repeated steps differ")
        summary = f"killed after step {len(before)}; losses differ by {apart:.1e}, and moved by {moved:.1e}"
        return Result.judged(faults, summary)

    def _sized(self, work: Workload) -> Workload:
        if not self.rehearses:
            return work
        return work._replace(
            prompt_tokens=min(work.prompt_tokens, 24 + work.prompt_tokens // 64),
            completion_tokens=min(work.completion_tokens, 24 + work.completion_tokens // 64),
            warm_up_steps=1,
            timed_steps=2,
        )

    def _inputs(self, job: Job, work: Workload) -> tuple[Path, Path]:
        """The model's folder and the file of prompts."""
        with IN_THIS_PROCESS:
            model = model_folder(work.model, self.rehearses)
            return model, rows_file(work.prompts * job.ranks, work.prompt_tokens, work.completion_tokens)

    def _environment(self, work: Workload) -> dict[str, str]:
        return dict(CPU_VLLM) if work.vllm and self.rehearses else {}

    def _oneloop(
        self, job: Job, work: Workload, overrides: Sequence[str], program: Sequence[str] = ("train.py",)
    ) -> str:
        self._write_config(job, work, *self._inputs(job, work))
        return self._start(job, work, overrides, program)

    def _start(self, job: Job, work: Workload, overrides: Sequence[str], program: Sequence[str]) -> str:
        command = [*launcher(job.ranks), *program, str(job.folder / "config.yaml"), *overrides]
        return job.run(command, self._environment(work))

    def _write_config(self, job: Job, work: Workload, model: Path, data: Path) -> None:
        rollout: dict[str, Any] = {"engine": "torch", "group_size": GROUP_SIZE}
        rollout |= {"max_prompt_tokens": work.prompt_tokens, "max_new_tokens": work.completion_tokens}
        if work.vllm:
            rollout |= {"engine": "vllm", "vllm": {"args": self.vllm_arguments}}
        task = "prompts"
        if work.episodes:
            task = str(Path(__file__).with_name("toy_tasks.py:Again"))
            rollout |= {"turns": 4, "handoff": "none"}
        config = {
            "output_dir": str(job.folder / "run"),
            "model": {"path": str(model), "lora": {"rank": LORA_RANK, "alpha": LORA_ALPHA} if work.lora else None},
            "task": {"name": task, "train_file": str(data), "rewards": {"varied": REWARD}},
            "objective": {"name": work.objective},
            "rollout": rollout,
            "train": {"steps": work.steps, "prompts_per_step": work.prompts * job.ranks, "lr": LR, "precision": "bf16"},
            "checkpoint": {"every": 0, "save_final": False},
        }
        (job.folder / "config.yaml").write_text(json.dumps(config))

    def _planned(self, job: Job, overrides: Sequence[str]) -> tuple[float, int]:
        """The memory plan's peak in GiB, and its count of trained weights."""
        with IN_THIS_PROCESS, contextlib.redirect_stdout(io.StringIO()):  # the same notes are in the run's log
            (spec,) = prepare_run(load_run(job.folder / "config.yaml", list(overrides)))
            plan = plan_memory(spec, this_machine()._replace(ranks=job.ranks))
            trained_weights = Shapes.of(spec.model, spec.config.model).trained
        peak = max(plan.update_peak, plan.sampling_peak)
        if torch.cuda.is_available():  # the measured peak is that of torch's allocator, which has no overhead in it
            peak -= plan.hardware.overhead
        return peak / GIB, trained_weights


def _logged(job: Job) -> list[dict[str, Any]]:
    return read_metrics(job.folder / "run/metrics.jsonl")


def _largest_gap(lines: Sequence[Mapping[str, Any]]) -> float:
    return max(line["rollout/logprob_gap"] for line in lines)


def _faults(lines: Sequence[Mapping[str, Any]], work: Workload) -> list[str]:
    """What must hold of any run's metrics, whichever trainer wrote them."""
    faults = []
    if len(lines) < work.steps:
        faults.append(f"only {len(lines)} of {work.steps} steps were logged")
    if not all((line["grad_norm"] or 0) > 0 for line in lines):
        faults.append("a step had no gradient")
    if any(line.get("reward/equal_groups") for line in lines):
        faults.append("a group's rewards were all equal, so its rows may have been skipped")
    if work.objective != "sft" and not _largest_gap(lines) < MAX_GAP:
        faults.append(f"the gap is over {MAX_GAP}")
    return faults


def _describe_run(lines: Sequence[Mapping[str, Any]], output: str, planned_gib: float) -> str:
    parts = []
    if "rollout/logprob_gap" in lines[-1]:
        parts.append(f"gap {_largest_gap(lines):.4f}")
    if "perf/replayed_share" in lines[-1]:
        parts.append(f"{fmean(line['perf/replayed_share'] for line in lines):.0%} of micro-batches replayed")
    parts.append(f"peak {lines[-1]['perf/peak_memory_gib']:.1f} GiB, planned {planned_gib:.1f}")
    if "perf/reserved_memory_gib" in lines[-1]:
        parts.append(f"{lines[-1]['perf/reserved_memory_gib']:.1f} GiB reserved, which includes any CUDA graphs")
    parts += re.findall(r"\| (attention [^|]*) \|", output)
    parts += [choices.replace(" |", ",") for choices in re.findall(r"^plan: (.*)", output, re.MULTILINE)]
    return "; ".join(parts)
