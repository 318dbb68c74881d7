"""The memory plan's choices: the fastest way that fits, among those that the config leaves open."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from oneloop.engines.engine import engine_kind
from oneloop.models.hf.model_spec import ModelSpec
from oneloop.models.precision import Precision
from oneloop.models.shapes import Shapes
from oneloop.plan.memory.estimate import DISTILL_TENSORS, GIB, Estimator, Hardware, MemoryPlan, this_machine
from oneloop.plan.memory.graphs import with_graphs
from oneloop.plan.phase_spec import PhaseSpec
from oneloop.runtime.errors import UserError
from oneloop.settings.choices import Choices, VllmChoices
from oneloop.settings.schema import ModelConfig

FILLED = 0.9  # of a device. The rest is for what the estimate misses.
ENOUGH_CACHE = 0.75  # of the most that vLLM could have. Faster updates are not worth more of it.
TEACHER_STATES = 0.05  # of a device
MICRO_BATCHES = (8192, 4096, 2048)
SHARING_MICRO_BATCHES = (32768, 16384)  # what they may grow to, so that long prompts are still shared
CPU_MICRO_BATCH = 1700  # a CPU's matmuls are at full speed long before a GPU's, so more would only take memory
VLLM_SLOTS = 1024  # samples that it runs at once, at most
CPU_LOGITS = GIB / 4
CHUNKS = (8192, 4096, 2048, 1024, 512, 256, 128)


class Planner:
    """Plans runs on some hardware. It keeps the models' shapes, which are slow to find, so planning again is quick."""

    def __init__(self, hardware: Hardware | None = None) -> None:
        """Without `hardware` it plans for this machine, and this call is collective."""
        self.is_for_this_machine = hardware is None
        self.hardware = hardware or this_machine()
        self._shapes: dict[tuple[str, str], Shapes] = {}

    def plan(self, specs: Sequence[PhaseSpec], hardware: Hardware | None = None) -> list[MemoryPlan]:
        """A plan for each phase. `hardware` is for trying more GPUs of the same kind."""
        hardware = hardware or self.hardware
        estimators = [self._estimator(spec, hardware) for spec in specs]
        plans = list(map(_fastest, estimators))
        first = next((number for number, spec in enumerate(specs) if self.uses_vllm(spec)), None)
        if first is not None:
            _share_with_vllm(specs[first], plans[first:], hardware)
        usable_memory = FILLED * hardware.memory
        return [with_graphs(estimator, plan, usable_memory) for estimator, plan in zip(estimators, plans, strict=True)]

    def uses_vllm(self, spec: PhaseSpec) -> bool:
        """On other hardware than this machine, `rollout.engine: auto` finds vLLM."""
        if not spec.samples:
            return False
        if self.is_for_this_machine:
            return engine_kind(spec.config)[0] == "vllm"
        return spec.config.rollout.engine != "torch"

    def _estimator(self, spec: PhaseSpec, hardware: Hardware) -> Estimator:
        model, uses_vllm = self._shapes_of(spec.model, spec.config.model), self.uses_vllm(spec)
        teacher = self._shapes_of(spec.teacher.model) if spec.teacher and spec.teacher.kind == "model" else None
        if uses_vllm:
            _check_tensor_parallel(spec, model)
        return Estimator(spec, hardware, uses_vllm, model, teacher)

    def _shapes_of(self, model: ModelSpec, config: ModelConfig | None = None) -> Shapes:
        key = model.name, config.model_dump_json(include={"lora", "train_vision"}) if config else ""
        if key not in self._shapes:
            self._shapes[key] = Shapes.of(model, config)
        return self._shapes[key]


def plan_run(specs: Sequence[PhaseSpec], hardware: Hardware | None = None) -> list[MemoryPlan]:
    """Collective."""
    return Planner(hardware).plan(specs)


def plan_memory(spec: PhaseSpec, hardware: Hardware | None = None) -> MemoryPlan:
    return plan_run([spec], hardware)[0]


def _check_tensor_parallel(spec: PhaseSpec, model: Shapes) -> None:
    size = spec.config.rollout.vllm.tensor_parallel
    for layer in set(model.attention):
        if not layer.splits_over(size):
            raise UserError(
                f"rollout.vllm.tensor_parallel: vLLM cannot split {layer.query_heads} attention heads and "
                f"{layer.cached_heads} key-value heads over {size} ranks."
            )


def _fastest(estimator: Estimator) -> MemoryPlan:
    """Where nothing fits, the way that takes least."""
    plans = [estimator.plan(choices) for choices in _open_choices(estimator)]

    def is_possible(plan: MemoryPlan) -> bool:
        least_cache = plan.one_sequence if estimator.uses_vllm else plan.engine_cache  # only vLLM queues samples
        return plan.updating <= plan.hardware.memory and _room_for_cache(plan) >= least_cache

    plans = list(filter(is_possible, plans)) or plans[-1:]
    wanted = min(plans[-1].engine_cache, ENOUGH_CACHE * _room_for_cache(plans[-1]))

    def fits(plan: MemoryPlan) -> bool:
        can_sample = not plan.engine_cache or _room_for_cache(plan) >= max(wanted, plan.one_sequence)
        return plan.updating <= FILLED * plan.hardware.memory and can_sample

    return next(filter(fits, plans), plans[-1])


def _open_choices(estimator: Estimator) -> Iterator[Choices]:
    """Fastest first. Large chunks are given up first, then kept activations, whole weights, and large micro-batches."""
    train, hardware = estimator.spec.config.train, estimator.hardware
    vocabulary = max(estimator.model.vocabulary, (estimator.other or estimator.model).vocabulary)

    def unless_set(value: Any, *options: Any) -> Sequence[Any]:
        return options if value == "auto" else [value]

    def chunks(room: float) -> tuple[int, ...]:
        if train.logit_chunk_tokens != "auto":
            return train.logit_chunk_tokens, max(1, train.logit_chunk_tokens // 4)
        sizes = estimator.size * vocabulary, 4 * DISTILL_TENSORS * vocabulary
        return tuple(next((tokens for tokens in CHUNKS if tokens * size <= room), CHUNKS[-1]) for size in sizes)

    rooms = (0.1 * hardware.memory, 0.01 * hardware.memory) if hardware.is_cuda else (CPU_LOGITS,)
    shares = hardware.is_cuda and train.share_prefix and estimator.group > 1
    usual = MICRO_BATCHES[0] if hardware.is_cuda else CPU_MICRO_BATCH
    budgets = unless_set(train.micro_batch_tokens, *SHARING_MICRO_BATCHES * shares, *MICRO_BATCHES)
    shardings = unless_set(train.sharding, "gathered", "full")
    recomputed = unless_set(train.activation_checkpointing, False, "selective", True)
    if hardware.is_cuda and estimator.model.has_wide_heads:  # SDPA would keep those layers' scores
        recomputed = unless_set(train.activation_checkpointing, True)
    if train.compile:  # the compiler itself chooses what is cheap to compute again
        recomputed = [option is True for option in recomputed]
    for most, sharding, checkpointing, room in itertools.product(budgets, shardings, recomputed, rooms):
        least = min(usual, most) if train.micro_batch_tokens == "auto" else most
        # For an adapter, the host's work on each tensor outlasts the GPU's. Only AdamW needs no tensor's name or shape.
        is_flat = bool(estimator.model.adapted) and sharding == "gathered" and train.optimizer == "adamw"
        chunk_tokens, distill_chunk_tokens = chunks(room)
        choices = Choices(sharding, checkpointing, least, most, chunk_tokens, distill_chunk_tokens, flat=is_flat)
        states = estimator.teacher_states(choices)
        yield replace(choices, teacher_batches=max(1, int(TEACHER_STATES * hardware.memory / (states or math.inf))))


def _room_for_cache(plan: MemoryPlan) -> float:
    return plan.hardware.memory - plan.resident - plan.syncing - plan.engine_weights


def _share_with_vllm(first: PhaseSpec, plans: Sequence[MemoryPlan], hardware: Hardware) -> None:
    """One engine serves all phases from the first that samples, and is there during those that do not."""
    config, sampling = first.config.rollout.vllm, [plan for plan in plans if plan.engine_cache]
    weights = max(plan.engine_weights for plan in sampling)
    wanted, room = max(plan.engine_cache for plan in sampling), min(map(_room_for_cache, sampling))
    percent = min(
        math.ceil(100 * (weights + wanted) / hardware.memory), math.floor(100 * (weights + room) / hardware.memory)
    )
    share = config.gpu_memory_utilization or max(0.01, min(FILLED, percent / 100))
    cache = config.args.get("kv_cache_memory_bytes") or max(0, share * hardware.memory - weights)
    is_tight = any(plan.updating + weights + cache > FILLED * hardware.memory for plan in plans)
    sleeps = (
        config.args.get("enable_sleep_mode", is_tight and hardware.is_cuda) if config.sleep == "auto" else config.sleep
    )
    # vLLM refuses to start without a recurrent state for each of its slots.
    state = max(plan.one_state for plan in sampling)
    slots = max(1, min(VLLM_SLOTS, int(cache / state))) if state else None
    for plan in plans:
        plan.engine_weights, plan.engine_cache = weights, cache
        plan.vllm = VllmChoices(
            share, None if config.gpu_memory_utilization else int(cache) or None, bool(sleeps), slots
        )


def describe_choices(spec: PhaseSpec, choices: Choices, vllm: VllmChoices | None, precision: Precision) -> str:
    parts = [f"sharding {choices.sharding}"]
    if spec.train_examples:
        budgets = dict.fromkeys(map(str, (choices.micro_batch_tokens, choices.budget(spec.prompt_limit))))
        parts += [
            f"activation checkpointing {str(choices.checkpointing).lower()}",
            f"micro-batches of {' to '.join(budgets)} tokens",
            f"logit chunks of {choices.distill_chunk_tokens if spec.teacher else choices.chunk_tokens}",
        ]
    if choices.replay_tokens:
        parts.append(f"CUDA graphs for micro-batches of up to {choices.replay_tokens} tokens")
    if choices.why_no_replay:
        parts.append(f"no CUDA graphs ({choices.why_no_replay})")
    if vllm:
        cache = f"a cache of {vllm.cache_bytes / GIB:.1f} GiB" if vllm.cache_bytes else f"a share of {vllm.share:.2f}"
        parts.append(f"vLLM has {cache} and {'sleeps during the update' if vllm.sleeps else 'stays awake'}")
    parts.append(f"precision {precision}")
    return f"plan: {' | '.join(parts)}"
