"""How much memory a run will take on each GPU with given choices, worked out from shapes alone.

The trainer's weights, optimizer and teacher stay put. The engine and the update share what is left, or take turns.
"""

import math
import os
from dataclasses import dataclass
from typing import NamedTuple

import torch

from oneloop.data.prompts import reward_models
from oneloop.models import linear
from oneloop.models.head import BLOCK_LOGITS
from oneloop.models.packed import scan
from oneloop.models.packed.varlen import KEYS_PER_CALL, WIDEST_HEAD
from oneloop.models.precision import BF16_CAPABILITY, Capability, Precision, choose_precision, lowest_capability
from oneloop.models.shapes import Recurrent, Shapes
from oneloop.plan.memory.image_memory import ImageBytes, frozen_tower, image_bytes, with_trained_tower
from oneloop.plan.phase_spec import PhaseSpec
from oneloop.runtime import ranks
from oneloop.runtime.device import host_memory
from oneloop.settings.choices import Choices, VllmChoices

GIB = 2**30
VLLM_WORKSPACE = 3 * GIB  # its activations, sampler and CUDA graphs, which come out of its share
VLLM_BLOCK = 16  # tokens in a page of its cache
EVALUATED_AT_ONCE = 64  # samples on each engine that a cache has room for, however small the batch
BLOCK_TENSORS = 4  # fp32 tensors of a block of logits that are alive at once
DISTILL_TENSORS = 12  # and of a chunk, where autograd holds whole distributions
USUAL_NODE = 8  # GPUs
NO_IMAGES = ImageBytes(0, 0, 0, 0)


class Hardware(NamedTuple):
    memory: float  # bytes per rank
    ranks: int
    is_cuda: bool = True
    ranks_per_node: int = USUAL_NODE  # at most
    capability: Capability = BF16_CAPABILITY  # of the oldest GPU

    @property
    def node_size(self) -> int:
        return min(self.ranks_per_node, self.ranks)

    def describe(self) -> str:
        kind = "GPU" if self.is_cuda else "CPU rank"
        return f"{self.ranks} {kind}{'s' if self.ranks > 1 else ''} with {self.memory / GIB:.4g} GiB"

    def precision(self, setting: str) -> Precision:
        return choose_precision(setting, self.capability if self.is_cuda else None)

    @property
    def overhead(self) -> float:
        """The CUDA context, NCCL's buffers and the allocator's slack; on the CPU, the interpreter and libraries."""
        return 2 * GIB + 0.05 * self.memory if self.is_cuda else 0.5 * GIB


@dataclass
class MemoryPlan:
    """Bytes on each rank."""

    hardware: Hardware
    choices: Choices
    weights: float
    optimizer: float = 0.0
    teacher: float = 0.0  # with the KL reference
    reward_models: float = 0.0  # whole, and with room for a pass
    graphs: float = 0.0  # what CUDA graphs keep from one step to the next
    gradients: float = 0.0  # this rank's shard
    gathered: float = 0.0  # whole weights and their gradients: of all layers, or of those at work
    activations: float = 0.0  # with a chunk of logits, and the teacher's states
    teacher_writing: float = 0.0  # its whole weights and its cache, which have the update's room
    engine_weights: float = 0.0
    engine_cache: float = 0.0
    one_sequence: float = 0.0  # the cache that one sample of the longest length needs
    one_state: float = 0.0  # what vLLM gives any sample of a model with recurrent layers, however short
    syncing: float = 0.0
    vllm: VllmChoices | None = None
    images: ImageBytes = NO_IMAGES
    samples: bool = False  # A phase that does not sample never wakes vLLM.

    @property
    def resident(self) -> float:
        held = self.weights + self.optimizer + self.teacher + self.reward_models + self.images.kept + self.graphs
        return self.hardware.overhead + held

    @property
    def updating(self) -> float:
        beside = self.engine_weights + self.engine_cache if self.vllm and not self.vllm.sleeps else 0
        working = self.gradients + self.gathered + self.activations + self.images.updating
        return self.resident + max(working, self.teacher_writing) + beside

    @property
    def sampling(self) -> float:
        if not self.samples:
            return self.resident
        return self.resident + self.syncing + self.engine_weights + max(self.engine_cache, self.one_sequence)

    @property
    def shortfall(self) -> float:
        """Bytes that are lacking, added up over all that does not fit. advice.py steers by it."""
        memory = self.hardware.memory
        lacking = (self.updating - memory, self.sampling - memory, self.one_sequence - self.engine_cache)
        return sum(size for size in lacking if size > 1)  # a byte may be rounding

    def problems(self) -> list[str]:
        """What will not fit. advice.py looks for a way out."""
        memory, found = self.hardware.memory, []

        def too_large(what: str, size: float) -> str:
            return f"{what} would take {size / GIB:.2f} GiB of {memory / GIB:.2f}."

        if self.resident + self.gradients > memory:
            return [too_large("The weights and their training state alone", self.resident + self.gradients)]
        if self.updating > memory:
            found.append(too_large("The update", self.updating))
        if self.sampling > memory + 1:
            found.append(too_large("Sampling", self.sampling))
        elif self.engine_cache < self.one_sequence:
            found.append(
                f"vLLM's cache would be {self.engine_cache / GIB:.2f} GiB, and one sequence needs "
                f"{self.one_sequence / GIB:.2f}."
            )
        return found


def this_machine() -> Hardware:
    """The smallest of the ranks', since all must make the same choices. Collective."""
    count = ranks.world_size()
    per_node = min(ranks.all_gather(int(os.environ.get("LOCAL_WORLD_SIZE", count))))
    capability = lowest_capability()
    if capability:
        memory = torch.cuda.get_device_properties(torch.cuda.current_device()).total_memory
        return Hardware(min(ranks.all_gather(memory)), count, ranks_per_node=per_node, capability=capability)
    memory = min(ranks.all_gather(host_memory())) / per_node
    return Hardware(memory, count, is_cuda=False, ranks_per_node=per_node)


class Estimator:
    """One phase on some hardware, with prompts and completions at their limits."""

    def __init__(
        self, spec: PhaseSpec, hardware: Hardware, uses_vllm: bool, model: Shapes, other: Shapes | None
    ) -> None:
        """`model` has the phase's adapter. `other` is a teacher that is a model of its own."""
        self.spec, self.hardware, self.uses_vllm = spec, hardware, uses_vllm
        train, rollout = spec.config.train, spec.config.rollout
        self.model, self.other = with_trained_tower(spec, model), other
        self.size = hardware.precision(train.precision).dtype.itemsize
        group = train.shard_group_size or hardware.ranks
        self.shards = hardware.node_size if group == "node" else group
        self.group = 1 if set(spec.objective.authors) == {"reference"} else rollout.group_size
        has_episodes = rollout.has_episodes
        turns = 1 if has_episodes else rollout.turns
        self.groups = math.ceil(train.prompts_per_step * turns * rollout.agents / rollout.policies / hardware.ranks)
        self.behind_prompt = spec.max_model_len - spec.prompt_limit if has_episodes else rollout.max_new_tokens
        self.row = spec.prompt_limit + self.behind_prompt
        self.row = max(self.row, spec.max_model_len) if spec.trains_on_references else self.row

    def plan(self, choices: Choices) -> MemoryPlan:
        """vLLM's cache is the one that a step wants. What it gets is decided for all phases together."""
        spec, model, size, agents = self.spec, self.model, self.size, self.spec.config.rollout.policies
        frozen_shards = 1 if choices.sharding == "gathered" else self.shards
        copy = 4 * model.trained / self.shards  # one sharded fp32 copy of what is trained
        result = MemoryPlan(
            self.hardware, choices, agents * copy + size * (model.total - model.trained) / frozen_shards
        )
        if spec.train_examples:
            copies = int("reference_logp" in spec.objective.requested_inputs)
            copies += bool(spec.teacher and spec.teacher.kind in ("ema", "trust_region"))
            result.optimizer, result.teacher, result.gradients = 2 * agents * copy, copies * agents * copy, copy
            if spec.config.train.optimizer == "muon":  # one moment for the layers' matrices, and AdamW's two
                result.optimizer = agents * (copy + 4 * model.embeddings * (not model.adapted) / self.shards)
            result.teacher += size * (self.other.total / frozen_shards + self.other.embeddings) if self.other else 0
            result.teacher += (
                frozen_tower(spec, spec.teacher.model, self.other, size) if spec.teacher and self.other else 0
            )
            result.gathered, result.activations = self.gathered(choices), self._activations(choices)
            if self.other and "teacher" in spec.objective.authors:
                whole = size * self.other.total * (choices.sharding == "full")
                result.teacher_writing = whole + self._built_in_cache(self.other)
        elif agents == 1:  # evaluate.py
            result.weights = size * model.total / frozen_shards
        result.weights += frozen_tower(spec, spec.model, model, size)
        result.reward_models = size * sum(model.elements(self.row) for model in reward_models(spec.task).values())
        if spec.samples:
            result.samples = True
            (self._add_vllm if self.uses_vllm else self._add_built_in_engine)(result)
        if spec.images:
            tokens = min(self.micro_batch_tokens(choices), self.groups * spec.prompt_limit)
            result.images = image_bytes(spec, model, size, self.hardware.ranks, tokens, bool(choices.checkpointing))
            result.engine_weights += spec.samples * (result.images.sampling + self.uses_vllm * size * model.tower)
        return result

    def teacher_states(self, choices: Choices) -> float:
        """Of one micro-batch."""
        passes = 0 if not self.spec.teacher else 2 if self.spec.teacher.kind == "trust_region" else 1
        return passes * self.micro_batch_tokens(choices) * self.size * (self.other or self.model).width

    def is_unwrapped(self, choices: Choices) -> bool:
        """One rank in fp32 computes with the weights that it stores."""
        return choices.sharding == "gathered" and self.hardware.ranks == 1 and self.size == 4

    def _per_group(self) -> int:
        shared = self.spec.prompt_limit if self.spec.config.train.share_prefix else 0
        return shared + self.group * (self.row - shared)

    def micro_batch_tokens(self, choices: Choices) -> int:
        """Of the largest micro-batch."""
        return max(min(choices.budget(self.spec.prompt_limit), self.groups * self._per_group()), self.row)

    def gathered(self, choices: Choices) -> float:
        model = self.model
        at_work = model.embeddings + 2 * model.largest_layer
        trained_at_work = at_work * model.trained / model.total
        if choices.sharding == "full":
            return self.size * at_work + 8 * trained_at_work
        if choices.flat:  # all at once: as gathered and as cut, a pass's gradient, its fp32 sum and FSDP's copy of that
            return (0 if self.is_unwrapped(choices) else 3 * self.size) * model.trained + 8 * model.trained
        if self.is_unwrapped(choices):
            return 4 * model.embeddings  # a micro-batch's gradient, before it is added
        # Gradients add up whole and in fp32. Each gives way to its shard as that is made.
        adding = 4 * (1 - 1 / self.shards) * model.trained + self.size * trained_at_work
        return self.size * model.trained + max(adding, 8 * trained_at_work)

    def kept_by_layers(self, choices: Choices, tokens: int) -> float:
        """The activations of a micro-batch of so many tokens, below the head."""
        model, size, spec = self.model, self.size, self.spec
        # What a layer keeps for its backward pass: norms' inputs, the MLP's, and attention's, with norms on its heads.
        attention = (model.queries + model.keys) * (2 * size + model.has_head_norms * (4 + size))
        attention += 4 * model.queries * (size == 2 and not self.hardware.is_cuda)  # the CPU's output is in fp32
        across = [tokens * attention] * len(model.windows) + [self._recurrent(own, tokens) for own in model.recurrent]
        others = tokens * (model.norms * (8 + size) * model.width + size * 4 * model.mlp)
        layer = others + max(across, default=0)
        is_gate_recomputed = not (self.hardware.is_cuda or spec.config.train.compile)
        others -= is_gate_recomputed * tokens * size * 2 * model.gates
        kept = model.layers * others + sum(across) + layer  # and one's gradients
        if choices.checkpointing:
            projected = (model.queries + model.keys) * len(model.windows) + sum(own.channels for own in model.recurrent)
            matmuls = 2 * (model.width + model.mlp + projected / model.layers)
            matmuls *= choices.checkpointing == "selective"
            kept = model.layers * tokens * size * (model.width + matmuls) + 2 * layer
        keys = min(KEYS_PER_CALL + self.row, self.groups * self.group * self.row) * model.keys * (4 * size + 4)
        keys *= self.hardware.is_cuda or any(model.windows)  # the CPU gathers them only under a window
        if self.hardware.is_cuda and model.has_wide_heads:  # one such layer's scores, their softmax and its gradient
            keys += 3 * 4 * (model.queries // WIDEST_HEAD) * tokens * self.row
        return kept + keys

    def _activations(self, choices: Choices) -> float:
        model, size, tokens, spec = self.model, self.size, self.micro_batch_tokens(choices), self.spec
        longest = self.row if "reference" in spec.objective.authors else self.behind_prompt
        completions = min(tokens, self.groups * self.group * longest)
        block = BLOCK_LOGITS["cuda" if self.hardware.is_cuda else "cpu"]
        chunk = min(choices.chunk_tokens, completions) * model.vocabulary
        logits = size * chunk + 4 * BLOCK_TENSORS * min(block, chunk)
        if spec.teacher or (spec.trains_on_references and spec.temperature != 1):
            vocabulary = max(model.vocabulary, (self.other or model).vocabulary)
            logits = max(logits, 4 * DISTILL_TENSORS * min(choices.distill_chunk_tokens, completions) * vocabulary)
        batches = min(choices.teacher_batches, math.ceil(self.groups * self._per_group() / tokens))
        return self.kept_by_layers(choices, tokens) + logits + batches * self.teacher_states(choices)

    def _recurrent(self, layer: Recurrent, tokens: int) -> float:
        """What it keeps around its convolution and its gated norm, and what its scan keeps."""
        keys, values = layer.heads * layer.key_size, layer.heads * layer.value_size
        around = self.size * layer.channels * (3 if layer.heads else 6) + values * (12 + 3 * self.size)
        segments = min(self.groups * (self.group + 1), tokens)
        if not scan.why_not_fla(self.hardware.is_cuda, self.size == 2):
            return tokens * (around + self.size * (2 * keys + values + 64 * layer.heads)) + segments * 4 * layer.state
        chunks = tokens / scan.CHUNKS[1] + segments / 2
        in_a_chunk = (2 + 2 * layer.is_delta_rule) * (keys + values) + values + 4 * scan.CHUNKS[-1] * layer.heads
        return tokens * around + 4 * chunks * (scan.CHUNKS[1] * in_a_chunk + layer.state)

    def _cache_tokens(self, samples: int, group: int) -> int:
        new_tokens = self.behind_prompt + 2 * VLLM_BLOCK * self.uses_vllm
        return (math.ceil(samples / group) + self.uses_vllm) * self.spec.prompt_limit + samples * new_tokens

    def _add_vllm(self, result: MemoryPlan) -> None:
        spec, model, config = self.spec, self.model, self.spec.config
        parallel, group = config.rollout.vllm.tensor_parallel, config.rollout.group_size
        engines = max(1, self.hardware.ranks // parallel)
        per_token = self.size * sum(layer.cached_per_rank(parallel) for layer in model.attention)
        in_a_layer = per_token / max(1, len(model.attention))
        if model.recurrent:  # every layer's pages are then as large as a state, and a sample has two to itself
            page = max(self._state(own) for own in model.recurrent) / parallel + VLLM_BLOCK * in_a_layer
            result.one_state = 2 * page * (len(model.recurrent) + len(model.windows))
        trained = (
            config.train.prompts_per_step * group * bool(spec.train_examples) * ("student" in spec.objective.authors)
        )
        evaluated = math.ceil(max(map(len, spec.eval_sets.values()), default=0) * config.eval.samples / engines)
        evaluated = min(evaluated, EVALUATED_AT_ONCE) if spec.train_examples else evaluated
        at_once = (math.ceil(trained / engines), group), (evaluated, 1)
        wanted = max(per_token * self._cache_tokens(n, shared) + result.one_state * n for n, shared in at_once)
        result.engine_weights = self.size * model.total / parallel + VLLM_WORKSPACE
        result.one_sequence = per_token * spec.max_model_len + result.one_state
        result.engine_cache = max(wanted, 2 * result.one_sequence, GIB)
        # A bucket, its copy in vLLM's layout, and the one before it, of which vLLM may still hold a tensor.
        largest = max(model.largest_table, model.largest_layer * model.has_experts)  # which is renamed as a whole
        result.syncing = 3 * max(config.rollout.vllm.sync_bucket_mib * 2**20, self.size * largest)

    def _state(self, layer: Recurrent) -> int:
        return 4 * layer.state + self.size * layer.window

    def _add_built_in_engine(self, result: MemoryPlan) -> None:
        model, size = self.model, self.size
        is_sharded = self.spec.train_examples and not self.is_unwrapped(result.choices)
        gathered = model.total if result.choices.sharding == "full" else model.trained if is_sharded else 0
        reordered = model.total if size == 4 and not self.hardware.is_cuda and linear.HAS_BOTH else 0
        result.engine_weights = size * (gathered + reordered)
        result.engine_cache = self._built_in_cache(model)

    def _built_in_cache(self, model: Shapes) -> float:
        rollout = self.spec.config.rollout
        samples = math.ceil(self.spec.config.train.prompts_per_step * rollout.group_size / self.hardware.ranks)
        samples = min(rollout.batch_size, samples)
        # An episode shares no keys, and has a second copy of its own while a tool runs.
        tokens = 2 * samples * self.row if rollout.has_episodes else self._cache_tokens(samples, rollout.group_size)
        keys = (4 + self.size) * len(model.windows) * model.keys * tokens
        return keys + samples * sum(map(self._state, model.recurrent))
