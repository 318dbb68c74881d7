"""The first run on a GPU: is it right, how fast is it, and does the plan hold? See gpu_check.sh.

Checks run in order of importance, each in processes of its own, until the time is up. One that fails stops no other.
"""

import argparse
import contextlib
import functools
import importlib.util
import io
import json
import re
import shutil
import subprocess
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import median
from types import SimpleNamespace
from typing import Any, NamedTuple

import psutil
import torch
import transformers

from oneloop.plan.choosing import plan_memory
from oneloop.plan.memory import GIB, this_machine
from oneloop.plan.prepare import prepare_run
from oneloop.runtime.progress import read_metrics
from oneloop.settings.load import load_run

from .gpu_models import FOLDER, model_folder, rows_file
from .runs import ROOT, launcher
from .workloads import REWARD

GPUS = torch.cuda.device_count()
CONFIG = FOLDER / "config.yaml"
BASE = {
    "task": {"name": "prompts", "rewards": {"varied": REWARD}},
    "rollout": {"engine": "torch"},
    "train": {"steps": 4, "lr": 1e-5, "precision": "bf16"},
    "checkpoint": {"every": 0, "save_final": False},
}
LORA, SFT, VLLM = "model.lora={rank: 32, alpha: 64}", "objective.name=sft", "rollout.engine=vllm"
MAX_GAP, SECONDS_PER_CHECK = 0.05, 180
Verdict = tuple[bool, str]


class Check(NamedTuple):
    label: str
    run: Callable[[], Verdict]
    needs: tuple[str, ...] = ()


class Bench:
    """Runs the trainer for one check after another."""

    def __init__(self, small: bool) -> None:
        self.small, self.ranks = small, max(1, GPUS)
        self.folder, self.deadline = FOLDER, 0.0  # of the check in hand

    def workload(self, model: str, prompts: int, prompt: int, completion: int, *more: str) -> list[str]:
        """`prompts` are for each rank."""
        prompt, completion = (
            min(length, 24 + length // 64) if self.small else length for length in (prompt, completion)
        )
        return [
            f"model.path={model_folder(model, self.small)}",
            f"task.train_file={rows_file(prompts * self.ranks, prompt, completion)}",
            f"rollout={{max_prompt_tokens: {prompt}, max_new_tokens: {completion}}}",
            f"train.prompts_per_step={prompts * self.ranks}",
            *more,
        ]

    def gradient(self, model: str, *more: str, ranks: int = 1) -> Verdict:
        output = self._run(["-m", "benchmarks.gpu_gradient"], self.workload(model, 1, 600, 40, *more), ranks)
        result = json.loads(output.rpartition("RESULT ")[2].splitlines()[0])
        (logp, gradient), (stock_logp, stock_gradient) = result["ours"], result["stock"]
        is_packed = result["backend"] in ("varlen", "flash-attn") or not GPUS or "train.attention=sdpa" in more
        text = (
            f"{result['backend']}{' (' + result['note'] + ')' if result['note'] else ''}: log-probabilities off by "
            f"{logp:.1e} (stock {stock_logp:.1e}), gradient by {gradient:.1e} (stock {stock_gradient:.1e})"
        )
        return is_packed and logp < 2 * stock_logp + 1e-4 and gradient < 2 * stock_gradient + 1e-3, text

    def steps(self, *workload: Any, traced: bool = True) -> Verdict:
        """The first step warms up, the next two are timed, and the last is traced."""
        settings = self.workload(*workload, "log.profile_step=4" if traced else "train.steps=3")
        output, lines = self._run(["train.py"], settings, self.ranks), read_metrics(self.folder / "metrics.jsonl")
        mid = {name: median(line[name] or 0 for line in lines[1:3]) for name in lines[1]}
        speed = mid["perf/update_tokens_per_second"] / self.ranks
        parts = [f"{mid['time/step']:.2f} s a step (the first {lines[0]['time/step']:.1f})"]
        parts.append(f"update {mid['time/update']:.2f} s, {speed:,.0f} tokens/s a rank")
        parts += [f"{mid['perf/tflops_per_gpu']:.0f} TFLOP/s"] if GPUS else []
        parts += [f"MFU {mid['perf/mfu']:.1%}"] if "perf/mfu" in mid else []
        if traced:
            busy = busy_seconds(self.folder / "profile/step-4-rank-0.json")
            parts += [f"idle {1 - busy / mid['time/update']:.0%} of it"] if GPUS else []
        gap = max(line.get("rollout/logprob_gap", 0) for line in lines)
        if "perf/sample_tokens_per_second" in mid:
            parts.append(
                f"sampling {mid['perf/sample_tokens_per_second'] / self.ranks:,.0f} tokens/s a rank, gap {gap:.3f}"
            )
            parts.append(f"sync {mid['time/sync']:.2f} s")
        with contextlib.redirect_stdout(io.StringIO()):  # its notes are in the run's log
            (spec,) = prepare_run(load_run(CONFIG, [f"output_dir={self.folder}", *settings]))
        plan = plan_memory(spec, this_machine()._replace(ranks=self.ranks))
        planned = (max(plan.updating, plan.sampling) - plan.hardware.overhead * bool(GPUS)) / GIB
        parts.append(f"peak {lines[-1]['perf/peak_memory_gib']:.1f} GiB, planned {planned:.1f}")
        parts += [found.replace(" |", ",") for found in re.findall(r"^plan: (.*)", output, re.MULTILINE)]
        return gap < MAX_GAP and all(line["grad_norm"] for line in lines), "; ".join(parts)

    def images(self, family: str, *more: str) -> Verdict:
        from tests.support import vision

        model = vision.write_vision_model(self.folder.with_name(f"{self.folder.name}-model"), family)
        vision.with_pictures(rows := SimpleNamespace(folder=model, data=model / "rows.jsonl"))
        settings = [f"model.path={model}", f"task.train_file={rows.data}", "rollout.max_new_tokens=16", *more]
        self._run(["check_gradient.py"], settings, self.ranks)
        output, lines = self._run(["train.py"], settings, self.ranks), read_metrics(self.folder / "metrics.jsonl")
        gap, attention = max(line["rollout/logprob_gap"] for line in lines), re.findall(r"attention [^|]*", output)[0]
        return gap < MAX_GAP and "shared prompts" in attention, f"{attention.strip()}; gap {gap:.3f}"

    def kill_and_resume(self) -> Verdict:
        """The steps between the checkpoint and the kill run twice, and must agree."""
        settings = self.workload(
            "Qwen3-0.6B", 8, 230, 24, SFT, LORA, "train={steps: 16, lr: 1e-3}", "checkpoint.every=8"
        )
        log = self.folder / "metrics.jsonl"
        self._run(["train.py"], settings, self.ranks, kill_if=lambda: len(read_metrics(log)) >= 11)
        before = read_metrics(log)
        output, after = self._run(["train.py"], settings, self.ranks), read_metrics(log)
        apart = max(abs(one["loss"] - other["loss"]) for one, other in zip(before[8:], after[8:], strict=False))
        moved = abs(before[10]["loss"] - before[8]["loss"])
        resumed = "checkpoints/step-8." in output and len(after) == 16
        return (
            resumed and apart < 0.05 * moved,
            f"killed at step {len(before)}; losses differ by {apart:.1e}, and moved by {moved:.1e}",
        )

    def _run(self, program: list[str], settings: list[str], ranks: int, kill_if: Callable[[], bool] = bool) -> str:
        command = [*launcher(ranks), *program, str(CONFIG), f"output_dir={self.folder}", *settings]
        log = self.folder.with_suffix(".log")
        with log.open("w") as file, subprocess.Popen(command, cwd=ROOT, stdout=file, stderr=file) as process:
            while process.poll() is None and time.monotonic() < self.deadline and not kill_if():
                time.sleep(0.02)
            if was_running := process.poll() is None:
                for member in (*psutil.Process(process.pid).children(recursive=True), process):
                    member.kill()
        if was_running and not kill_if():
            raise TimeoutError
        if process.returncode and not was_running:
            raise RuntimeError(log.read_text(errors="replace")[-3000:])
        return log.read_text(errors="replace")


def busy_seconds(trace: Path) -> float:
    """For which a kernel computed in the update. Tracing slows the host, so it is set against an untraced step."""
    events = [event for event in json.loads(trace.read_bytes())["traceEvents"] if "dur" in event]
    (update,) = (event for event in events if (event["name"], event.get("cat")) == ("time/update", "user_annotation"))

    def is_work(event: dict[str, Any]) -> bool:
        return event.get("cat") == "kernel" and not event["name"].startswith("nccl")

    busy, reached = 0.0, update["ts"]
    for start, end in sorted((e["ts"], e["ts"] + e["dur"]) for e in events if is_work(e)):
        end = min(end, update["ts"] + update["dur"])
        busy, reached = busy + max(0, end - max(start, reached)), max(reached, end)
    return busy / 1e6


def checks(bench: Bench) -> Iterator[Check]:
    gradient, steps = (functools.partial(functools.partial, method) for method in (bench.gradient, bench.steps))
    sudoku, long = ("Qwen2.5-1.5B", 4, 230, 24, LORA), ("Qwen3-0.6B", 2, 1024, 15360, SFT)
    for model in ("Qwen2.5-1.5B", "Qwen3-0.6B"):
        yield Check(f"gradient, {model}", gradient(model))
    yield Check("step of run.yaml", steps(*sudoku))
    yield Check("step of 16k rows", steps(*long))
    yield Check("step of run.yaml, unshared", steps(*sudoku, "train.share_prefix=false", traced=False))
    yield Check("step of run.yaml, compiled", steps(*sudoku, "train.compile=true"))
    taught = "objective={name: self_distill, context: reference}"
    yield Check("built-in sampler, 256 tokens, EMA teacher", steps("Qwen3-0.6B", 4, 230, 256, taught, traced=False))
    yield Check("kill and resume", bench.kill_and_resume)

    for model in ("delta rule", "Mamba-2", "sinks", "wide heads"):
        yield Check(f"gradient, {model}", gradient(model))
    yield Check("built-in sampler, delta rule", steps("delta rule", 4, 230, 24, traced=False))

    for family, more in (("Qwen3-VL", "model.train_vision=true"), ("Gemma-3", LORA)):
        yield Check(f"images, {family}", functools.partial(bench.images, family, more), ("trl",))
        yield Check(f"vLLM, images, {family}", functools.partial(bench.images, family, more, VLLM), ("trl", "vllm"))

    toy = "toy", 4, 230, 24
    yield Check("vLLM, step of run.yaml", steps(*sudoku, VLLM, traced=False), ("vllm",))
    again = (
        f"task={{name: benchmarks/toy_tasks.py:Again, rewards: {{varied: {REWARD}}}}}",
        "rollout={turns: 4, handoff: none}",
    )
    for model in ("Qwen3-0.6B", "delta rule"):
        yield Check(
            f"built-in sampler, episodes, {model.partition('-')[0]}", steps(model, 2, 230, 24, *again, traced=False)
        )
    yield Check("vLLM, episodes", steps(*toy, VLLM, *again, traced=False), ("vllm",))
    muon = "train.optimizer=muon", "objective.entropy_bonus=0.01"
    yield Check("Muon and an entropy bonus", steps("Qwen3-0.6B", 4, 230, 24, *muon, traced=False))
    yield Check("built-in sampler, large biases", steps("biases", 4, 230, 24, traced=False))
    yield Check("step of 16k rows, compiled", steps(*long, "train.compile=true", traced=False))
    for model in ("delta rule", "sinks"):
        yield Check(f"vLLM, {model}", steps(model, 4, 230, 24, VLLM, LORA, traced=False), ("vllm",))
    yield Check("vLLM, asleep", steps(*toy, VLLM, "rollout.vllm.sleep=true", traced=False), ("vllm",))
    yield Check("vLLM, asleep, LoRA", steps(*toy, VLLM, LORA, "rollout.vllm.sleep=true", traced=False), ("vllm",))
    parallel = steps(*toy, VLLM, LORA, "rollout.vllm.tensor_parallel=2", traced=False)
    yield Check("vLLM, tensor parallel", parallel, ("vllm", "2 GPUs"))
    yield Check("gradient, window, selective", gradient("window", "train.activation_checkpointing=selective"))
    yield Check("gradient, soft cap, sdpa", gradient("soft cap", "train.attention=sdpa"))
    yield Check("gradient, soft cap, flash-attn", gradient("soft cap", "train.attention=flash-attn"), ("flash_attn",))
    exact = "train.precision=fp32", "train.attention=sdpa", "train.micro_batch_tokens=600"
    yield Check("gradient, two ranks", gradient("toy", *exact, ranks=2), ("2 GPUs",) * bool(GPUS))
    hybrid = gradient("toy", *exact, "train={shard_group_size: 2, sharding: full}", ranks=4)
    yield Check("gradient, hybrid sharding", hybrid, ("4 GPUs",) * bool(GPUS))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cpu", action="store_true", help="rehearse without a GPU, with small models")
    parser.add_argument("--only", default="", help="run the checks whose label holds this text")
    parser.add_argument("--minutes", type=float, default=7.5, help="what is not done by then is left out (default 7.5)")
    parser.add_argument("--report", type=Path, default=FOLDER / "report.md", help="it is written after each check")
    args = parser.parse_args()
    if bool(GPUS) == args.cpu:
        parser.error('--cpu needs CUDA_VISIBLE_DEVICES=""' if GPUS else "there is no GPU; --cpu rehearses without one")
    bench, end = Bench(small=args.cpu), time.monotonic() + 60 * args.minutes
    if not (chosen := [check for check in checks(bench) if args.only in check.label]):
        parser.error(f"no check's label holds {args.only!r}")
    present = {f"{count} GPUs" for count in range(GPUS + 1)}
    present |= {name for name in ("flash_attn", "trl", "vllm") if importlib.util.find_spec(name)}
    transformers.logging.disable_progress_bar()
    for folder in (FOLDER, args.report.parent):
        folder.mkdir(parents=True, exist_ok=True)
    CONFIG.write_text(json.dumps(BASE))
    device = f"{GPUS} × {torch.cuda.get_device_name()}" if GPUS else "The CPU, with small models"
    table = [f"{device}; torch {torch.__version__}, transformers {transformers.__version__}\n"]
    table += ["| Check | Result | Seconds | Figures |", "|---|---|---|---|"]
    print(*table, sep="\n")
    failures, errors = 0, []
    for check in chosen:
        start, result, figures = time.monotonic(), "not run", ""
        bench.folder = FOLDER / re.sub(r"\W+", "-", check.label)
        bench.deadline = end if args.only else min(end, start + SECONDS_PER_CHECK)
        shutil.rmtree(bench.folder, ignore_errors=True)
        try:
            if missing := [need for need in check.needs if need not in present]:
                figures = f"needs {' and '.join(missing)}"
            elif start >= end:
                figures = "no time was left; --only runs it"
            else:
                passed, figures = check.run()
                result = "ok" if passed else "FAILED"
        except TimeoutError:
            result, figures = "not run" if bench.deadline == end else "FAILED", "stopped for time; --only gives it more"
        except Exception:
            result, figures = "FAILED", "its error is below"
            errors.append(f"\n## {check.label}\n\n```\n{traceback.format_exc(limit=-1)}```")
        failures += result == "FAILED"
        table.append(f"| {check.label} | {result} | {time.monotonic() - start:.0f} | {figures} |")
        print(table[-1], flush=True)
        args.report.write_text("\n".join([*table, *errors, ""]))
    left = sum("| not run |" in line for line in table)
    print(*errors, f"\n{failures} failed, and {left} did not run. The report is {args.report}.", sep="\n")
    return failures


if __name__ == "__main__":
    sys.exit(main())
