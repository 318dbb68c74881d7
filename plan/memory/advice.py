"""Advice for a run that does not fit in memory: command-line overrides, or more GPUs, with which it does.

The search makes the memory plan again with each set of overrides. To have it try one more config key, add a `Remedy`
to `_harmless_remedies` or `_costly_remedies`.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from oneloop.data.mix.config import MixConfig
from oneloop.plan.memory.choosing import Planner
from oneloop.plan.memory.hardware import USUAL_NODE, Hardware
from oneloop.plan.phase_spec import PhaseSpec
from oneloop.plan.prepare import check_ranks
from oneloop.plan.resume.changeable_keys import may_change
from oneloop.plan.task_specs import length_limits
from oneloop.runtime.errors import UserError
from oneloop.runtime.folder import PhaseFolder
from oneloop.settings.load import parse_overrides
from oneloop.settings.nested import flatten, merge
from oneloop.settings.schema import LoraConfig
from oneloop.settings.validate import validate

MOST_GPUS = 512
SHORTEST_COMPLETION = 512  # The advice never lowers `rollout.max_new_tokens` below this.
# vLLM splits these sizes in a model's config over a tensor-parallel group. The planner checks the attention heads.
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
Overrides = Mapping[str, str]  # values by dotted key, as they are typed on the command line


class Remedy(NamedTuple):
    """A config key that may save memory, and its values to try, mildest first. Values that do not help are skipped."""

    key: str
    values: Sequence[object]
    cost: str = ""  # a sentence that the user must read before taking the advice


BUILT_IN_ENGINE = Remedy("rollout.engine", ["torch"], "The built-in engine samples much more slowly than vLLM.")


def _harmless_remedies(specs: Sequence[PhaseSpec], hardware: Hardware) -> list[Remedy]:
    """Return the config keys, with values to try, that may save memory without changing what the run trains.

    The cheapest come first. The values `auto` and `null` hand a setting that the config has fixed back to the planner.
    """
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


def _costly_remedies(specs: Sequence[PhaseSpec]) -> list[Remedy]:
    """Return the config keys, with values to try, that may save memory but change the results of training.

    They switch to bf16, to LoRA, or to shorter length limits. If the output folder has been trained in already, only
    keys that a resume may change are returned.
    """
    remedies = [Remedy("train.precision", ["auto"], "The run then computes in bf16.")]
    if all(map(_can_take_a_new_adapter, specs)):
        cost = "The run then trains a LoRA adapter, which usually needs a higher train.lr."
        remedies.append(Remedy("model.lora.rank", [32, 8], cost))
    # The length limits do not shorten a reference answer. Lowering them would shrink the estimate, but not the run.
    if not any(spec.trains_on_references for spec in specs):
        remedies.append(Remedy("rollout.max_model_len", ["null"], "The context is then no longer than the limits."))
        limit = min(spec.config.rollout.max_new_tokens for spec in specs)
        lower_limits = [limit // divisor for divisor in (2, 4, 8) if limit // divisor >= SHORTEST_COMPLETION]
        remedies.append(Remedy("rollout.max_new_tokens", lower_limits, "Completions are then cut off sooner."))
    if any(PhaseFolder(spec.config.output_dir).has_trained() for spec in specs):
        return [remedy for remedy in remedies if may_change(remedy.key)]
    return remedies


def advise(specs: Sequence[PhaseSpec], planner: Planner) -> list[str]:
    """Return lines to print that say how to make a run fit in memory: by command-line overrides, or on more GPUs.

    Overrides that do not change the results are preferred. If nothing helps, one line says so.
    """
    search = _Search(specs, planner, planner.hardware)
    harmless = search.harmless_remedies
    costly = _costly_remedies(specs)
    overrides = search.find_single(harmless) or search.find_combination(harmless)
    if overrides:
        return search.describe(overrides, costly)

    # More GPUs may be out of reach, and the other ways have a cost, so the user gets one way of each kind.
    lines = []
    overrides = (
        search.find_combination(harmless, built_in_engine=True)
        or search.find_combination(harmless + costly)
        or search.find_combination(harmless + costly, built_in_engine=True)
    )
    if overrides:
        lines += search.describe(overrides, costly)
    lines += _advise_more_gpus(specs, planner, costly=[])
    if not lines:
        lines = _advise_more_gpus(specs, planner, costly)
    if lines:
        return lines

    tried = "the keys that save memory, alone and together"
    if planner.hardware.is_cuda:
        tried += f", on up to {max(MOST_GPUS, planner.hardware.ranks)} GPUs"
    return [f"Advice: the plan found no change with which the run fits. It tried {tried}."]


def _advise_more_gpus(specs: Sequence[PhaseSpec], planner: Planner, costly: list[Remedy]) -> list[str]:
    """Return lines to print that name the smallest larger GPU cluster on which the run fits, or [] if there is none.

    The lines include any config overrides that are needed too. `costly` lists overrides that may be used although they
    change the results of training.
    """
    for hardware in _larger_clusters(planner):
        search = _Search(specs, planner, hardware)
        overrides = search.find_combination(search.harmless_remedies + costly)
        if overrides is not None:
            return search.describe(overrides, costly)
    return []


def _larger_clusters(planner: Planner) -> Iterator[Hardware]:
    """Yield ever larger sets of the planner's kind of GPU, up to 512 GPUs. It yields nothing for CPUs.

    The counts are powers of two within one node, and then twice as many nodes each time.
    """
    hardware = planner.hardware
    if not hardware.is_cuda:
        return
    node_size = hardware.ranks_per_node
    if planner.is_for_this_machine and node_size == hardware.ranks:  # The run may be using only a part of its node.
        node_size = max(node_size, USUAL_NODE)
    powers_of_two = [2**exponent for exponent in range(MOST_GPUS.bit_length())]
    within_a_node = [power for power in powers_of_two if power < node_size]
    whole_nodes = [node_size * power for power in powers_of_two]
    for count in within_a_node + whole_nodes:
        if hardware.ranks < count <= MOST_GPUS:
            yield hardware._replace(ranks=count, ranks_per_node=node_size)


class _Search:
    """Looks for overrides with which the run fits on one set of GPUs, by planning it again with each candidate."""

    def __init__(self, specs: Sequence[PhaseSpec], planner: Planner, hardware: Hardware) -> None:
        """Set up a search for config overrides with which all training phases, `specs`, fit in memory on `hardware`."""
        self.specs = specs
        self.planner = planner
        self.hardware = hardware
        self.harmless_remedies = _harmless_remedies(specs, hardware)
        self._settings = [flatten(spec.config.model_dump(include={"model", "rollout", "train"})) for spec in specs]
        self._shortfalls: dict[frozenset[tuple[str, str]], float] = {}

    def find_single(self, remedies: Sequence[Remedy]) -> Overrides | None:
        """Return the first config override, as {key: value}, that by itself makes the run fit in memory, or None.

        Each of the `remedies` is a config key with the values to try for it.
        """
        for remedy in remedies:
            for value in self._new_values(remedy):
                if self._fits({remedy.key: value}):
                    return {remedy.key: value}
        return None

    def find_combination(self, remedies: Sequence[Remedy], built_in_engine: bool = False) -> Overrides | None:
        """Return config overrides with which the run fits in memory, or None. They are empty if it fits without any.

        Each of the `remedies` is a config key with values to try. The search greedily takes each value that does not
        need more memory until the run fits, and then drops what was not needed. With `built_in_engine`, it begins by
        replacing vLLM with the built-in engine, and returns None if no phase uses vLLM.
        """
        if built_in_engine and not any(map(self.planner.uses_vllm, self.specs)):
            return None
        overrides = {BUILT_IN_ENGINE.key: "torch"} if built_in_engine else {}
        for remedy in remedies:
            for value in self._new_values(remedy):
                shortfall = self._shortfall(overrides)
                if shortfall and self._shortfall(overrides | {remedy.key: value}) <= shortfall:
                    overrides[remedy.key] = value
        if not self._fits(overrides):
            return None
        for remedy in reversed(remedies):
            if remedy.key in overrides:
                overrides = self._with_mildest_value(overrides, remedy)
        return overrides

    def describe(self, overrides: Overrides, costly: Sequence[Remedy]) -> list[str]:
        """Return lines to print: that the run fits in memory with these overrides, and the arguments to paste.

        The first line names the number of GPUs if that has changed, and the drawback of each override that is in
        `costly` or replaces vLLM.
        """
        arguments = [f"{key}={value}" for key, value in overrides.items()]
        where = ""
        if self.hardware.ranks != self.planner.hardware.ranks:
            where = f" on {self.hardware.describe()}"
            if not self.planner.is_for_this_machine:
                arguments.append(f"--gpus={self.hardware.ranks}")
        if not arguments:
            return [f"Advice: the run fits{where}."]
        costs = [remedy.cost for remedy in (BUILT_IN_ENGINE, *costly) if remedy.key in overrides]
        cost = " ".join(costs) or "They do not change what it trains."
        return [f"Advice: the run fits{where} if you add these arguments. {cost}", f"  {' '.join(arguments)}"]

    def _with_mildest_value(self, overrides: dict[str, str], remedy: Remedy) -> dict[str, str]:
        """Return the config overrides without `remedy.key`, if the run still fits in memory without that key.

        Otherwise the key gets the first of `remedy.values`, which are ordered mildest first, with which the run fits.
        """
        candidates = [{key: value for key, value in overrides.items() if key != remedy.key}]
        candidates += [overrides | {remedy.key: value} for value in self._new_values(remedy)]
        return next(candidate for candidate in candidates if self._fits(candidate))

    def _new_values(self, remedy: Remedy) -> list[str]:
        """Return, as strings, the values in `remedy.values` that are worth trying for the config key `remedy.key`.

        A value is left out if every training phase already has that value.
        """
        texts = []
        for text in map(str, remedy.values):
            value = flatten(parse_overrides([f"{remedy.key}={text}"]))[remedy.key]
            if any(settings.get(remedy.key) != value for settings in self._settings):
                texts.append(text)
        return texts

    def _fits(self, overrides: Overrides) -> bool:
        """Whether every phase fits in memory with these overrides."""
        return self._shortfall(overrides) == 0

    def _shortfall(self, overrides: Overrides) -> float:
        """Return by how many bytes the run exceeds a device's memory with these config overrides, summed over phases.

        It is 0 if the run fits, and infinite if the overrides are invalid. Results are cached.
        """
        key = frozenset(overrides.items())
        if key not in self._shortfalls:
            changes = parse_overrides([f"{name}={value}" for name, value in overrides.items()])
            ranks_given_by = "the number of ranks" if self.planner.is_for_this_machine else "--gpus"
            try:
                specs = [_with_settings(spec, changes) for spec in self.specs]
                for spec in specs:
                    check_ranks(spec.config, self.hardware.ranks, ranks_given_by)
                self._shortfalls[key] = sum(plan.shortfall for plan in self.planner.plan(specs, self.hardware))
            except UserError:
                self._shortfalls[key] = math.inf
        return self._shortfalls[key]


def _with_settings(spec: PhaseSpec, changes: dict[str, Any]) -> PhaseSpec:
    """Return a copy of a training phase's spec with these nested changes to its config, without reading data again.

    The length limits are recomputed if the changes affect them. Raises `UserError` if a change is invalid, or lowers
    the prompt limit that the examples were checked against. Of the `model` section, only `lora` can be changed.
    """
    sections: dict[str, Any] = {}
    for name, settings in changes.items():
        section = getattr(spec.config, name)
        if name == "model":  # A later phase's `model.path` does not exist yet, so the section cannot be validated.
            sections[name] = section.model_copy(update={"lora": validate(LoraConfig, settings["lora"])})
        else:
            sections[name] = validate(type(section), merge(section.model_dump(), settings))
    config = spec.config.model_copy(update=sections)
    rollout_changes = changes.get("rollout", {})
    if "max_model_len" not in rollout_changes and "max_new_tokens" not in rollout_changes:
        return replace(spec, config=config)
    if isinstance(config.task, MixConfig):  # A task's own limits stay as they are.
        parts = {}
        for name, part in spec.parts.items():
            own_keys = config.task.tasks[name].rollout
            inherited = {key: value for key, value in rollout_changes.items() if key not in own_keys}
            parts[name] = _with_settings(part, changes | {"rollout": inherited})
        max_model_len = max(part.max_model_len for part in parts.values())
        return replace(spec, config=config, parts=parts, max_model_len=max_model_len)
    max_model_len, prompt_limit = length_limits(config, spec.model, generates=True)
    if prompt_limit < spec.prompt_limit:
        raise UserError("rollout.max_model_len: the examples were checked against a higher prompt limit.")
    return replace(spec, config=config, max_model_len=max_model_len, prompt_limit=prompt_limit)


def _tensor_parallel_sizes(specs: Sequence[PhaseSpec], hardware: Hardware) -> list[int]:
    """Return the tensor-parallel sizes that vLLM could use for this model, in ascending order.

    Each divides the number of GPUs on a node, and the model's head counts and MLP widths. With images, it divides the
    vision tower's too.
    """
    architecture = specs[0].model.architecture
    configs = [architecture.get_text_config()]
    if any(spec.images for spec in specs):
        configs.append(architecture.vision_config)
    sizes = [config.to_dict().get(name) for config in configs for name in SPLIT_SIZES]
    largest = math.gcd(hardware.node_size, *(size for size in sizes if isinstance(size, int)))
    return [size for size in range(1, largest + 1) if largest % size == 0]


def _can_take_a_new_adapter(spec: PhaseSpec) -> bool:
    """Whether this training phase trains full weights, and could be switched to LoRA by setting `model.lora`.

    It could not if it starts from a checkpoint, a temporary model or several agents' models. The settings
    `rollout.sharing: separate` and `rollout.vllm.lora: adapter` rule it out too.
    """
    model = spec.model
    rollout = spec.config.rollout
    if model.lora or spec.config.model.lora or not spec.train_examples:
        return False
    is_a_lasting_base = not (model.temporary or model.checkpoint) and model.agents == 1
    return is_a_lasting_base and rollout.sharing != "separate" and rollout.vllm.lora != "adapter"
