"""Every GPU check, by part and in the order of importance."""

import functools
from collections.abc import Iterator
from typing import Any

from .gpu_bench import LORA_ALPHA, LORA_RANK, Bench, Workload
from .gpu_job import Check
from .gpu_report import EAGER, HEADLINE, MERGED, on_trl

# configs/run.yaml's GRPO step, as one GPU of eight sees it.
SHORT_GRPO = Workload("Qwen2.5-1.5B", 4, 230, 24, lora=True, vllm=True, warm_up_steps=3, timed_steps=15)
LONGER = {
    "long GRPO": SHORT_GRPO._replace(completion_tokens=2048, warm_up_steps=1, timed_steps=3),
    "long prompts": SHORT_GRPO._replace(prompt_tokens=4096, completion_tokens=64, warm_up_steps=2, timed_steps=3),
    "SFT": Workload("Qwen2.5-1.5B", 32, 64, 960, "sft", warm_up_steps=2, timed_steps=5),
}
# Estimates of a check's peak on each GPU, with its CUDA context. One that runs out of memory is repeated alone.
TOY_GIB, TOY_VLLM_GIB, SMALL_LORA_GIB, SMALL_MODEL_GIB, LARGE_GRADIENT_GIB = 4, 10, 10, 24, 52


class Parts:
    def __init__(self, bench: Bench, gpus: int) -> None:
        """Comparisons run on one GPU, and most other checks on all of them."""
        self.bench, self.ranks = bench, max(1, gpus)

    def all(self) -> dict[str, list[Check]]:
        parts = (self.headline, self.correctness, self.choices, self.trl, self.speed)
        checks = {part.__name__: list(part()) for part in parts}
        if self.bench.rehearses:  # its times mean nothing, so only the headline's checks still run alone
            for name in checks.keys() - {"headline"}:
                checks[name] = [check._replace(gib=TOY_GIB) for check in checks[name]]
        return checks

    def headline(self) -> Iterator[Check]:
        yield self._timed(HEADLINE, SHORT_GRPO, ranks=1, replays=True, lora_served="as an adapter")
        yield self._on_trl(HEADLINE, SHORT_GRPO)

    def correctness(self) -> Iterator[Check]:
        yield self._gradient("Qwen2.5-1.5B", "Qwen2.5-1.5B", gib=LARGE_GRADIENT_GIB)
        yield self._gradient("Qwen3-0.6B", "Qwen3-0.6B", gib=SMALL_MODEL_GIB)
        yield Check("kill and resume", self.bench.kill_and_resume, SMALL_LORA_GIB, self.ranks)

        on_vllm = Workload("toy", 4, 230, 24, vllm=True)
        yield self._trains("vLLM, episodes", on_vllm._replace(episodes=True))
        for model in ("delta rule", "sinks"):
            yield self._trains(f"vLLM, {model}", on_vllm._replace(model=model, lora=True))
        parallel = self._trains("vLLM, tensor parallel", on_vllm._replace(lora=True), "rollout.vllm.tensor_parallel=2")
        yield parallel._replace(ranks=2)

        for model in ("delta rule", "Mamba-2", "sinks", "wide heads"):
            yield self._gradient(model, model)
        yield self._gradient("window, selective", "window", "train.activation_checkpointing=selective")
        yield self._gradient("soft cap, sdpa", "soft cap", "train.attention=sdpa")
        flash = self._gradient("soft cap, flash-attn", "soft cap", "train.attention=flash-attn")
        yield flash._replace(packages=("flash_attn",))
        exact = "train.precision=fp32", "train.attention=sdpa", "train.micro_batch_tokens=600"
        yield self._gradient("two ranks", "toy", *exact)._replace(ranks=2)
        hybrid = "train={shard_group_size: 2, sharding: full}"
        yield self._gradient("hybrid sharding", "toy", *exact, hybrid)._replace(ranks=4)

        lora = f"model.lora={{rank: {LORA_RANK}, alpha: {LORA_ALPHA}}}"
        yield self._images("Qwen3-VL", "model.train_vision=true", vllm=False)
        yield self._images("Qwen3-VL", "model.train_vision=true", vllm=True)
        yield self._images("Gemma-3", lora, vllm=False)
        why = "vLLM's CPU attention cannot let an image's tokens see later ones"
        yield self._images("Gemma-3", lora, vllm=True)._replace(why_gpu_only=why)

        yield self._trains("built-in sampler, delta rule", Workload("delta rule", 4, 230, 24))
        yield self._trains("built-in sampler, large biases", Workload("biases", 4, 230, 24))
        yield self._trains("built-in sampler, episodes, Qwen3", Workload("Qwen3-0.6B", 2, 230, 24, episodes=True))
        yield self._trains("built-in sampler, episodes, delta rule", Workload("delta rule", 2, 230, 24, episodes=True))
        muon = "train.optimizer=muon", "objective.entropy_bonus=0.01"
        yield self._trains("Muon and an entropy bonus", Workload("Qwen3-0.6B", 4, 230, 24), *muon)

        # vLLM asserts that the GPU's free memory grows as it goes to sleep, so no other process may allocate then.
        for label, work in (("vLLM, asleep", on_vllm), ("vLLM, asleep, LoRA", on_vllm._replace(lora=True))):
            yield self._trains(label, work, "rollout.vllm.sleep=true")._replace(gib=None)

    def choices(self) -> Iterator[Check]:
        """Each differs from the headline's check in one key."""
        eager, merged = "train.cuda_graph=false", "rollout.vllm.lora=merged"
        yield self._timed(EAGER, SHORT_GRPO, eager, ranks=1, replays=False, lora_served="as an adapter")
        yield self._timed(MERGED, SHORT_GRPO, merged, ranks=1, replays=True, lora_served="merged")

    def trl(self) -> Iterator[Check]:
        for label, work in LONGER.items():
            yield self._timed(label, work, ranks=1)
            yield self._on_trl(label, work)

    def speed(self) -> Iterator[Check]:
        yield self._timed("short GRPO, all GPUs", SHORT_GRPO, ranks=max(2, self.ranks), replays=True)
        built_in = SHORT_GRPO._replace(vllm=False, warm_up_steps=2, timed_steps=5)
        long_rows = Workload("Qwen3-0.6B", 2, 1024, 15360, "sft")
        yield self._timed("built-in sampler, short GRPO", built_in, replays=True, traced=True)
        yield self._timed("16k rows", long_rows, traced=True)
        yield self._timed("built-in sampler, unshared", built_in, "train.share_prefix=false")
        taught = Workload("Qwen3-0.6B", 4, 230, 256, "self_distill")
        yield self._timed("built-in sampler, 256 tokens, EMA teacher", taught, "objective.context=reference")
        yield self._timed("built-in sampler, compiled", built_in, "train.compile=true", traced=True)
        yield self._timed("16k rows, compiled", long_rows, "train.compile=true")

    def _timed(self, label: str, work: Workload, *overrides: str, ranks: int | None = None, **options: Any) -> Check:
        return Check(
            label,
            lambda job: self.bench.timed(job, work, *overrides, **options),
            ranks=ranks or self.ranks,
            packages=("vllm",) if work.vllm else (),
        )

    def _on_trl(self, label: str, work: Workload) -> Check:
        packages = ("trl", "datasets", "vllm") if work.vllm else ("trl", "datasets")
        return Check(on_trl(label), functools.partial(self.bench.trl, work=work), packages=packages)

    def _trains(self, label: str, work: Workload, *overrides: str) -> Check:
        toy_gib = TOY_VLLM_GIB if work.vllm else TOY_GIB
        return Check(
            label,
            lambda job: self.bench.trains(job, work, *overrides),
            gib=SMALL_MODEL_GIB if work.model == "Qwen3-0.6B" else toy_gib,
            ranks=self.ranks,
            packages=("vllm",) if work.vllm else (),
        )

    def _gradient(self, label: str, model: str, *overrides: str, gib: float = TOY_GIB) -> Check:
        return Check(f"gradient, {label}", lambda job: self.bench.gradient(job, model, *overrides), gib)

    def _images(self, family: str, override: str, vllm: bool) -> Check:
        """The tiny models take their chat templates from the trl package."""
        return Check(
            f"vLLM, images, {family}" if vllm else f"images, {family}",
            lambda job: self.bench.images(job, family, vllm, override),
            gib=TOY_VLLM_GIB if vllm else TOY_GIB,
            ranks=self.ranks,
            packages=("trl", "vllm") if vllm else ("trl",),
        )
