"""For a run that does not fit: overrides with which the plan, made again, does.

To have the search try one more key, add a `Remedy` to `_keeping_the_result` or `_changing_the_result`.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from oneloop.plan.memory.choosing import Planner
from oneloop.plan.memory.estimate import USUAL_NODE, Hardware
from oneloop.plan.phase_spec import PhaseSpec
from oneloop.plan.prepare import check_ranks, length_limits
from oneloop.plan.resume.changes import may_change
from oneloop.runtime.errors import UserError
from oneloop.runtime.folder import PhaseFolder
from oneloop.settings.load import flatten, merge, parse_overrides
from oneloop.settings.schema import LoraConfig
from oneloop.settings.validate import validate

MOST_GPUS = 512
SHORTEST_COMPLETION = 512  # No lower limit on completions is advised.
# The sizes in a model's config that vLLM splits over a tensor-parallel group. The planner checks attention's heads.
SPLIT_SIZES = (
    "intermediate_size",
    "moe_intermediate_size",
    "shared_expert_intermediate_size",
    "linear_num_key_heads",
    "linear_num_value_heads",
    "mamba_n_heads",
    "mamba_num_heads",
    "mamba_n_groups",
    "n_groups",
    "num_heads",
    "num_attention_heads",
)
Overrides = Mapping[str, str]  # values by dotted key, as they are typed


class Remedy(NamedTuple):
    """A key, and the values to try for it, mildest first. A value that does not help is passed over."""

    key: str
    values: Sequence[object]
    cost: str = ""  # what the user must know before taking it


BUILT_IN_ENGINE = Remedy("rollout.engine", ["torch"], "The built-in engine samples much more slowly than vLLM.")


def _keeping_the_result(specs: Sequence[PhaseSpec], hardware: Hardware) -> list[Remedy]:
    """The cheapest come first. `auto` and `null` hand a choice that the config has fixed back to the plan."""
    return [
        Remedy("rollout.vllm.gpu_memory_utilization", ["null"]),
        Remedy("rollout.vllm.args.kv_cache_memory_bytes", ["null"]),
        Remedy("train.cuda_graph", ["auto"]),
        Remedy("train.logit_chunk_tokens", ["auto", 128]),
        Remedy("train.activation_checkpointing", ["auto"]),
        Remedy("train.sharding", ["auto"]),
        Remedy("train.shard_group_size", ["null"]),
        Remedy("rollout.vllm.sleep", ["true"] if hardware.is_cuda else []),
        Remedy("rollout.vllm.tensor_parallel", _tensor_parallel_sizes(specs, hardware)),
        Remedy("rollout.vllm.sync_bucket_mib", [128]),
        Remedy("train.micro_batch_tokens", ["auto", 1024, 512]),
        Remedy("rollout.batch_size", [64, 16, 4, 1]),
    ]


def _changing_the_result(specs: Sequence[PhaseSpec]) -> list[Remedy]:
    remedies = [Remedy("train.precision", ["auto"], "The run then computes in bf16.")]
    if all(map(_can_take_a_new_adapter, specs)):
        cost = "The run then trains a LoRA adapter, which usually needs a higher train.lr."
        remedies.append(Remedy("model.lora.rank", [32, 8], cost))
    # These limits do not shorten a reference, so lowering them for one would only flatter the estimate.
    if not any(spec.trains_on_references for spec in specs):
        remedies.append(Remedy("rollout.max_model_len", ["null"], "The context is then no longer than the limits."))
        limit = min(spec.config.rollout.max_new_tokens for spec in specs)
        shorter = [limit // divisor for divisor in (2, 4, 8) if limit // divisor >= SHORTEST_COMPLETION]
        remedies.append(Remedy("rollout.max_new_tokens", shorter, "Completions are then cut off sooner."))
    if any(PhaseFolder(spec.config.output_dir).has_trained() for spec in specs):
        return [remedy for remedy in remedies if may_change(remedy.key)]
    return remedies


def advise(specs: Sequence[PhaseSpec], planner: Planner) -> list[str]:
    """The lines to print: one or two ways with which all phases fit, or that none was found."""
    search = _Search(specs, planner, planner.hardware)
    keeping, changing = search.keeping_the_result, _changing_the_result(specs)
    overrides = search.one_of(keeping) or search.combination(keeping)
    if overrides:
        return search.describe(overrides, changing)

    # More GPUs may be out of reach, and the other ways have a cost, so the user gets one way of each kind.
    lines = []
    overrides = (
        search.combination(keeping, built_in_engine=True)
        or search.combination(keeping + changing)
        or search.combination(keeping + changing, built_in_engine=True)
    )
    if overrides:
        lines += search.describe(overrides, changing)
    lines += _with_more_gpus(specs, planner, changing=[])
    if not lines:
        lines = _with_more_gpus(specs, planner, changing)
    tried = "the keys that save memory, alone and together"
    if planner.hardware.is_cuda:
        tried += f", on up to {max(MOST_GPUS, planner.hardware.ranks)} GPUs"
    return lines or [f"Advice: the plan found no change with which the run fits. It tried {tried}."]


def _with_more_gpus(specs: Sequence[PhaseSpec], planner: Planner, changing: list[Remedy]) -> list[str]:
    for hardware in _larger_clusters(planner):
        search = _Search(specs, planner, hardware)
        overrides = search.combination(search.keeping_the_result + changing)
        if overrides is not None:
            return search.describe(overrides, changing)
    return []


def _larger_clusters(planner: Planner) -> Iterator[Hardware]:
    """More GPUs of the same kind: a power of two within one node, and then twice as many nodes each time."""
    hardware = planner.hardware
    if not hardware.is_cuda:
        return
    node = hardware.ranks_per_node
    if planner.is_for_this_machine and node == hardware.ranks:  # the run may use only a part of its node
        node = max(node, USUAL_NODE)
    powers = [2**exponent for exponent in range(MOST_GPUS.bit_length())]
    for count in [*(power for power in powers if power < node), *(node * power for power in powers)]:
        if hardware.ranks < count <= MOST_GPUS:
            yield hardware._replace(ranks=count, ranks_per_node=node)


class _Search:
    """Plans the run again and again on one set of GPUs, each time with other overrides."""

    def __init__(self, specs: Sequence[PhaseSpec], planner: Planner, hardware: Hardware) -> None:
        self.specs, self.planner, self.hardware = specs, planner, hardware
        self.keeping_the_result = _keeping_the_result(specs, hardware)
        self._settings = [flatten(spec.config.model_dump(include={"model", "rollout", "train"})) for spec in specs]
        self._shortfalls: dict[frozenset[tuple[str, str]], float] = {}

    def one_of(self, remedies: Sequence[Remedy]) -> Overrides | None:
        """The first single override that is enough."""
        singles = ({remedy.key: value} for remedy in remedies for value in self._new_values(remedy))
        return next((single for single in singles if not self._shortfall(single)), None)

    def combination(self, remedies: Sequence[Remedy], built_in_engine: bool = False) -> Overrides | None:
        """A greedy search: take each value that does no harm until the run fits, and then drop what was not needed."""
        if built_in_engine and not any(map(self.planner.uses_vllm, self.specs)):
            return None
        taken = {BUILT_IN_ENGINE.key: "torch"} if built_in_engine else {}
        for remedy in remedies:
            for value in self._new_values(remedy):
                shortfall = self._shortfall(taken)
                if shortfall and self._shortfall(taken | {remedy.key: value}) <= shortfall:
                    taken[remedy.key] = value
        if self._shortfall(taken):
            return None
        for remedy in reversed(remedies):
            if remedy.key in taken:
                without = {key: value for key, value in taken.items() if key != remedy.key}
                mildest_first = [without, *(taken | {remedy.key: value} for value in self._new_values(remedy))]
                taken = next(overrides for overrides in mildest_first if not self._shortfall(overrides))
        return taken

    def describe(self, overrides: Overrides, changing: Sequence[Remedy]) -> list[str]:
        """A sentence, and under it the arguments to paste."""
        arguments = [f"{key}={value}" for key, value in overrides.items()]
        where = ""
        if self.hardware.ranks != self.planner.hardware.ranks:
            where = f" on {self.hardware.describe()}"
            if not self.planner.is_for_this_machine:
                arguments.append(f"--gpus={self.hardware.ranks}")
        if not arguments:
            return [f"Advice: the run fits{where}."]
        costs = [remedy.cost for remedy in (BUILT_IN_ENGINE, *changing) if remedy.key in overrides]
        cost = " ".join(costs) or "They do not change what it trains."
        return [f"Advice: the run fits{where} if you add these arguments. {cost}", f"  {' '.join(arguments)}"]

    def _new_values(self, remedy: Remedy) -> list[str]:
        """The remedy's values as text, without one that every phase has already."""

        def is_new(text: str) -> bool:
            value = flatten(parse_overrides([f"{remedy.key}={text}"]))[remedy.key]
            return any(settings.get(remedy.key) != value for settings in self._settings)

        return list(filter(is_new, map(str, remedy.values)))

    def _shortfall(self, overrides: Overrides) -> float:
        """Over all phases. It is 0 if the run fits, and infinite if start-up would refuse the overrides."""
        key = frozenset(overrides.items())
        if key not in self._shortfalls:
            changes = parse_overrides([f"{name}={value}" for name, value in overrides.items()])
            try:
                specs = [_changed(spec, changes) for spec in self.specs]
                for spec in specs:
                    check_ranks(spec.config, self.hardware.ranks, self._ranks_given_by)
                self._shortfalls[key] = sum(plan.shortfall for plan in self.planner.plan(specs, self.hardware))
            except UserError:
                self._shortfalls[key] = math.inf
        return self._shortfalls[key]

    @property
    def _ranks_given_by(self) -> str:
        return "the number of ranks" if self.planner.is_for_this_machine else "--gpus"


def _changed(spec: PhaseSpec, changes: dict[str, Any]) -> PhaseSpec:
    """The phase as start-up would prepare it with these settings, without reading its data again."""
    sections: dict[str, Any] = {}
    for name, settings in changes.items():
        section = getattr(spec.config, name)
        if name == "model":  # a later phase's path does not exist yet, so it cannot be validated
            sections[name] = section.model_copy(update={"lora": validate(LoraConfig, settings["lora"])})
        else:
            sections[name] = validate(type(section), merge(section.model_dump(), settings))
    config = spec.config.model_copy(update=sections)
    if not changes.get("rollout", {}).keys() & {"max_model_len", "max_new_tokens"}:
        return replace(spec, config=config)
    max_model_len, prompt_limit = length_limits(config, spec.model, samples=True)
    if prompt_limit < spec.prompt_limit:
        raise UserError("rollout.max_model_len: the examples were checked against a higher prompt limit.")
    return replace(spec, config=config, max_model_len=max_model_len, prompt_limit=prompt_limit)


def _tensor_parallel_sizes(specs: Sequence[PhaseSpec], hardware: Hardware) -> list[int]:
    """Those within a node that divide all that vLLM splits."""
    architecture = specs[0].model.architecture
    configs = [architecture.get_text_config()]
    if any(spec.images for spec in specs):
        configs.append(architecture.vision_config)
    sizes = [config.to_dict().get(name) for config in configs for name in SPLIT_SIZES]
    common = math.gcd(hardware.node_size, *(size for size in sizes if isinstance(size, int)))
    return [size for size in range(1, common + 1) if common % size == 0]


def _can_take_a_new_adapter(spec: PhaseSpec) -> bool:
    """Whether the phase trains full weights, and start-up would accept `model.lora` for it."""
    model, rollout = spec.model, spec.config.rollout
    if model.lora or spec.config.model.lora or not spec.train_examples:
        return False
    is_a_lasting_base = not (model.temporary or model.checkpoint) and model.agents == 1
    return is_a_lasting_base and rollout.sharing != "separate" and rollout.vllm.lora != "adapter"
