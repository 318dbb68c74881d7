"""Chooses the settings that the config leaves on `auto`: the fastest combination that fits in memory.

These are the sharding, activation checkpointing, the size of micro-batches and the size of logit chunks.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from oneloop.engines.engine import engine_kind
from oneloop.models.hf.model_spec import ModelSpec
from oneloop.models.packed.schedule import token_budget
from oneloop.models.precision import Precision
from oneloop.models.shapes import Shapes
from oneloop.plan.memory.estimate import DISTILL_TENSORS, Estimator
from oneloop.plan.memory.graphs import with_graphs
from oneloop.plan.memory.hardware import GIB, Hardware, this_machine
from oneloop.plan.memory.memory_plan import MemoryPlan
from oneloop.plan.memory.vllm_memory import VllmEstimator, check_tensor_parallel, share_with_vllm
from oneloop.plan.phase_spec import PhaseSpec
from oneloop.settings.choices import Choices, VllmChoices
from oneloop.settings.schema import ModelConfig

USABLE_SHARE = 0.9  # A plan may fill this share of a device. The rest is for what the estimate misses.
ENOUGH_CACHE = 0.75  # vLLM keeps this share of the largest cache that it could have, even if the update is then slower.
TEACHER_STATES_SHARE = 0.05  # The teacher's hidden states may take this share of a device.
MICRO_BATCHES = (8192, 4096, 2048)  # in tokens
SHARING_MICRO_BATCHES = (32768, 16384)  # Micro-batches may grow to these sizes, so that long prompts are still shared.
CPU_MICRO_BATCH = 1700  # A CPU's matmuls reach full speed long before a GPU's, so more tokens would only take memory.
CPU_LOGIT_BYTES = GIB / 4
LOGIT_CHUNKS = (8192, 4096, 2048, 1024, 512, 256, 128)  # in tokens


class Planner:
    """Makes the memory plans of a run. It caches the models' shapes, which are slow to find, so replanning is quick."""

    def __init__(self, hardware: Hardware | None = None) -> None:
        """Make a memory planner for `hardware`. With None it measures this machine, and all ranks must call this."""
        self.is_for_this_machine = hardware is None
        self.hardware = hardware or this_machine()
        self._shapes: dict[tuple[str, str], Shapes] = {}

    def plan(self, specs: Sequence[PhaseSpec], hardware: Hardware | None = None) -> list[MemoryPlan]:
        """Return a plan for each training phase: the fastest settings that fit in memory, and their estimated bytes.

        The settings include sharding, the micro-batch size, vLLM's share of the GPU and CUDA graphs. A phase that
        cannot fit gets the most frugal settings. `hardware` replaces the planner's own, as to try more GPUs.
        """
        hardware = hardware or self.hardware
        estimators = [self._estimator(spec, hardware) for spec in specs]
        plans = [_fastest_plan(estimator) for estimator in estimators]
        for number, spec in enumerate(specs):
            if self.uses_vllm(spec):  # The first phase that uses vLLM starts it for all later phases.
                share_with_vllm(spec.config.rollout.vllm, plans[number:], hardware, USABLE_SHARE)
                break
        usable_memory = USABLE_SHARE * hardware.memory
        return [with_graphs(estimator, plan, usable_memory) for estimator, plan in zip(estimators, plans, strict=True)]

    def uses_vllm(self, spec: PhaseSpec) -> bool:
        """Whether the phase samples with vLLM. In a plan for another machine, the engine `auto` counts as vLLM."""
        if not spec.needs_engine:
            return False
        if self.is_for_this_machine:
            return engine_kind(spec.config).name == "vllm"
        return spec.config.rollout.engine != "torch"

    def _estimator(self, spec: PhaseSpec, hardware: Hardware) -> Estimator:
        """Return the memory estimator for this training phase and its sampling engine, vLLM or the built-in one.

        Raises `UserError` if vLLM cannot split the model's attention heads over its tensor-parallel size.
        """
        model = self._shapes_of(spec.model, spec.config.model)
        uses_vllm = self.uses_vllm(spec)
        teacher = self._shapes_of(spec.teacher.model) if spec.teacher and spec.teacher.kind == "model" else None
        if not uses_vllm:
            return Estimator(spec, hardware, model, teacher)
        check_tensor_parallel(spec, model)
        return VllmEstimator(spec, hardware, model, teacher)

    def _shapes_of(self, model: ModelSpec, config: ModelConfig | None = None) -> Shapes:
        """Return the model's parameter counts and dimensions, with any LoRA adapter that `config` adds (cached)."""
        adapter_settings = config.model_dump_json(include={"lora", "train_vision"}) if config else ""
        key = (model.name, adapter_settings)
        if key not in self._shapes:
            self._shapes[key] = Shapes.of(model, config)
        return self._shapes[key]


def plan_run(specs: Sequence[PhaseSpec], hardware: Hardware | None = None) -> list[MemoryPlan]:
    """Return a plan for each training phase: the fastest settings that fit in memory, and their estimated bytes.

    Without `hardware`, the plans are for this machine, and all ranks must call this.
    """
    return Planner(hardware).plan(specs)


def plan_memory(spec: PhaseSpec, hardware: Hardware | None = None) -> MemoryPlan:
    """Return the fastest settings with which a single training phase fits in memory, and their estimated bytes.

    Without `hardware`, the plan is for this machine, and all ranks must call this.
    """
    return plan_run([spec], hardware)[0]


def _fastest_plan(estimator: Estimator) -> MemoryPlan:
    """Return the memory plan with the fastest trainer settings that fit with a safety margin, and leave a KV cache.

    The settings are sharding, activation checkpointing, and the sizes of micro-batches and logit chunks. If none
    qualify, it returns the most frugal plan, which may not fit.
    """
    plans = [estimator.plan(choices) for choices in _candidate_choices(estimator)]

    def is_possible(plan: MemoryPlan) -> bool:
        """Whether the training update and the smallest usable KV cache each fit on a device, with no safety margin."""
        least_cache = plan.cache_per_sequence if estimator.uses_vllm else plan.engine_cache  # Only vLLM queues samples.
        return plan.update_peak <= plan.hardware.memory and plan.room_for_cache >= least_cache

    possible_plans = [plan for plan in plans if is_possible(plan)]
    if not possible_plans:
        return plans[-1]
    most_frugal = possible_plans[-1]
    wanted_cache = min(most_frugal.engine_cache, ENOUGH_CACHE * most_frugal.room_for_cache)
    for plan in possible_plans:
        can_sample = not plan.engine_cache or plan.room_for_cache >= max(wanted_cache, plan.cache_per_sequence)
        # If runs share the GPU, vLLM cannot sleep during the update.
        is_awake = estimator.uses_vllm and plan.hardware.runs_per_gpu > 1
        awake_vllm = plan.engine_weights + wanted_cache if is_awake else 0
        if can_sample and plan.update_peak + awake_vllm <= USABLE_SHARE * plan.hardware.memory:
            return plan
    return most_frugal


def _candidate_choices(estimator: Estimator) -> Iterator[Choices]:
    """Yield every combination of the trainer's memory settings that the config leaves on `auto`, fastest first.

    To save memory, chunks of logits shrink first. Then comes activation checkpointing, then full sharding, and smaller
    micro-batches come last. Each combination also says whether LoRA weights are joined in one flat tensor, and how many
    micro-batches a teacher reads ahead.
    """
    train = estimator.spec.config.train
    hardware = estimator.hardware
    budgets: tuple[int, ...] = MICRO_BATCHES
    if hardware.is_cuda and train.share_prefix and estimator.group_size > 1:
        budgets = SHARING_MICRO_BATCHES + MICRO_BATCHES
    logit_budgets = (0.1 * hardware.memory, 0.01 * hardware.memory) if hardware.is_cuda else (CPU_LOGIT_BYTES,)
    combinations = itertools.product(
        _options(train.micro_batch_tokens, budgets),
        _options(train.sharding, ["gathered", "full"]),
        _checkpointing_options(estimator),
        logit_budgets,
    )
    usual_tokens = MICRO_BATCHES[0] if hardware.is_cuda else CPU_MICRO_BATCH
    for most_tokens, sharding, checkpointing, logit_bytes in combinations:
        tokens = min(usual_tokens, most_tokens) if train.micro_batch_tokens == "auto" else most_tokens
        # An adapter's tensors are so small that the host's work on each outlasts the GPU's, so they are joined in one
        # flat tensor. Only AdamW allows that, since it needs no tensor's name or shape.
        is_flat = bool(estimator.model.adapted) and sharding == "gathered" and train.optimizer == "adamw"
        chunk_tokens, distill_chunk_tokens = _logit_chunk_tokens(estimator, logit_bytes)
        choices = Choices(
            sharding, checkpointing, tokens, most_tokens, chunk_tokens, distill_chunk_tokens, flat=is_flat
        )
        yield replace(choices, teacher_batches=_teacher_batches(estimator, choices))


def _options(setting: Any, when_auto: Sequence[Any]) -> Sequence[Any]:
    """Return the values to try for a config key: `when_auto` if it is `auto`, or else only the value that it has."""
    return when_auto if setting == "auto" else [setting]


def _checkpointing_options(estimator: Estimator) -> Sequence[Any]:
    """Return the values of `train.activation_checkpointing` to try, fastest first: False, "selective" and True.

    A value that the config fixes is the only one. With `auto`, a GPU run whose attention heads are too wide for
    FlashAttention gets only True. With `train.compile`, "selective" becomes False.
    """
    train = estimator.spec.config.train
    if estimator.hardware.is_cuda and estimator.model.has_wide_heads:
        # Heads that are too wide for FlashAttention run on SDPA, which would keep their attention scores.
        options = _options(train.activation_checkpointing, [True])
    else:
        options = _options(train.activation_checkpointing, [False, "selective", True])
    if train.compile:  # The compiler itself chooses what is cheap to recompute, so `selective` becomes false.
        return [option is True for option in options]
    return options


def _logit_chunk_tokens(estimator: Estimator, logit_bytes: float) -> tuple[int, int]:
    """Return for how many tokens logits are computed at once: for log-probabilities, and for distillation.

    Each is the largest power of two from 128 to 8192 whose tensors fit in `logit_bytes`, or else 128. If
    `train.logit_chunk_tokens` is a number, they are that number and a quarter of it.
    """
    setting = estimator.spec.config.train.logit_chunk_tokens
    if setting != "auto":
        return setting, max(1, setting // 4)

    def largest_chunk(bytes_per_token: int) -> int:
        """Return the most tokens in `LOGIT_CHUNKS` whose logits fit the byte budget, or else the fewest."""
        return next((tokens for tokens in LOGIT_CHUNKS if tokens * bytes_per_token <= logit_bytes), LOGIT_CHUNKS[-1])

    vocabulary = estimator.largest_vocabulary
    return largest_chunk(estimator.itemsize * vocabulary), largest_chunk(4 * DISTILL_TENSORS * vocabulary)


def _teacher_batches(estimator: Estimator, choices: Choices) -> int:
    """Return on how many micro-batches a distillation teacher may run ahead of the student. It is 1 without a teacher.

    That is as many as have their final hidden states fit in 5% of a device's memory, and at least 1.
    """
    bytes_per_batch = estimator.teacher_state_bytes(choices)
    if not bytes_per_batch:
        return 1
    return max(1, int(TEACHER_STATES_SHARE * estimator.hardware.memory / bytes_per_batch))


def describe_choices(spec: PhaseSpec, choices: Choices, vllm: VllmChoices | None, precision: Precision) -> str:
    """Return the console line that begins with `plan:` and lists the settings that were chosen to fit in memory.

    They are sharding, activation checkpointing, micro-batch and logit chunk sizes, CUDA graphs, vLLM's memory and the
    precision.
    """
    parts = [f"sharding {choices.sharding}"]
    if spec.train_examples:
        keeps_distributions = spec.teacher or spec.samples_with_cut_off
        micro_batch = str(choices.micro_batch_tokens)
        largest_micro_batch = token_budget(choices, spec.prompt_limit)
        if largest_micro_batch != choices.micro_batch_tokens:
            micro_batch += f" to {largest_micro_batch}"
        parts += [
            f"activation checkpointing {str(choices.checkpointing).lower()}",
            f"micro-batches of {micro_batch} tokens",
            f"logit chunks of {choices.distill_chunk_tokens if keeps_distributions else choices.chunk_tokens}",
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
