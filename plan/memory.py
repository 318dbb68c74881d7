"""How much memory a run will take on each GPU, worked out from shapes alone.

The trainer's weights, optimizer and teacher stay put. The engine and the update take turns in what is left.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import psutil
import torch

from oneloop.engines.engine import engine_kind
from oneloop.models import linear, lora
from oneloop.models.micro_batch import DISTILL_CHUNK_DIVISOR
from oneloop.models.model_spec import ModelSpec
from oneloop.plan.phase_spec import PhaseSpec
from oneloop.runtime import ranks
from oneloop.settings.schema import LoraConfig

GIB = 2**30
MAX_VLLM_SHARE = 0.9
VLLM_WORKSPACE = 3 * GIB  # its activations, sampler and CUDA graphs, which come out of its share
LOGIT_TENSORS = 4  # fp32 tensors of a chunk's size that are alive at once


class Hardware(NamedTuple):
    memory: float  # bytes per rank
    ranks: int
    is_cuda: bool = True

    @property
    def overhead(self) -> float:
        """The CUDA context, NCCL's buffers and the allocator's slack; on the CPU, the interpreter and libraries."""
        return 2 * GIB + 0.05 * self.memory if self.is_cuda else 0.5 * GIB


class Shapes(NamedTuple):
    """In elements."""

    total: int
    trained: int
    embeddings: int
    layers: int
    width: int
    mlp: int  # per token
    queries: int
    keys: int
    vocabulary: int

    @staticmethod
    def of(spec: ModelSpec, added: LoraConfig | None = None) -> "Shapes":
        """`added` is an adapter that a later phase puts on the model."""
        model, config = spec.skeleton(), spec.architecture.get_text_config()
        total = trained = sum(weight.numel() for weight in model.parameters())
        ends = {model.get_input_embeddings().weight, model.get_output_embeddings().weight}
        if adapter := spec.lora or (added and lora.new_config(model, added, spec.base)):
            lora.inject(model, adapter)
            trained = sum(weight.numel() for name, weight in model.named_parameters() if lora.is_adapter(name))
            total += trained
        heads, width = config.num_attention_heads, config.hidden_size
        head_size = getattr(config, "head_dim", None) or width // heads
        mlp = getattr(config, "moe_intermediate_size", None) or getattr(config, "intermediate_size", None) or 4 * width
        return Shapes(
            total=total,
            trained=trained,
            embeddings=sum(weight.numel() for weight in ends),
            layers=config.num_hidden_layers,
            width=width,
            mlp=mlp * (getattr(config, "num_experts_per_tok", None) or 1),
            queries=heads * head_size,
            keys=(getattr(config, "num_key_value_heads", None) or heads) * head_size,
            vocabulary=config.vocab_size,
        )


@dataclass
class Plan:
    """Bytes on each rank."""

    hardware: Hardware
    weights: float
    optimizer: float
    teacher: float  # with the KL reference
    gradients: float
    activations: float  # with the gathered layers and a chunk of logits
    engine_weights: float = 0.0
    engine_cache: float = 0.0
    one_sequence: float = 0.0  # the cache that one sample of the longest length needs
    vllm_share: float | None = None

    @property
    def resident(self) -> float:
        return self.hardware.overhead + self.weights + self.optimizer + self.teacher

    @property
    def updating(self) -> float:
        return self.resident + self.gradients + self.activations

    @property
    def sampling(self) -> float:
        return self.resident + self.engine_weights + max(self.engine_cache, self.one_sequence)

    def problems(self) -> list[str]:
        """What will not fit, and the keys that change it."""
        memory, found = self.hardware.memory, []
        if self.resident + self.gradients > memory:
            return ["The weights and their training state do not fit: set model.lora, or use more GPUs."]
        if self.updating > memory:
            found.append(
                "The update does not fit: lower train.micro_batch_tokens or train.logit_chunk_tokens, "
                "or set train.activation_checkpointing=true."
            )
        if self.vllm_share is None and self.sampling > memory:
            found.append(
                "Sampling does not fit: lower rollout.batch_size, or use vLLM with rollout.vllm.tensor_parallel."
            )
        elif self.vllm_share is not None and self.engine_cache < self.one_sequence:
            found.append(
                f"vLLM's cache would be {self.engine_cache / GIB:.2f} GiB, and one sequence needs "
                f"{self.one_sequence / GIB:.2f}: lower rollout.max_model_len, raise rollout.vllm.tensor_parallel, "
                "or leave rollout.vllm.gpu_memory_utilization unset."
            )
        elif self.sampling > memory + 1:
            found.append("vLLM's share overlaps the trainer's: leave rollout.vllm.gpu_memory_utilization unset.")
        return found

    def describe(self) -> list[str]:
        rows = {
            "weights": self.weights,
            "optimizer": self.optimizer,
            "teacher and KL reference": self.teacher,
            "overhead": self.hardware.overhead,
            "update: gradients": self.gradients,
            "update: activations": self.activations,
            "sampling: engine's weights": self.engine_weights,
            "sampling: engine's cache": self.engine_cache,
            "peak while updating": self.updating,
            "peak while sampling": self.sampling,
        }
        where = f"{self.hardware.ranks} {'GPUs' if self.hardware.is_cuda else 'CPU ranks'}"
        lines = [f"estimated GiB on each of {where} with {self.hardware.memory / GIB:.0f} GiB:"]
        lines += [f"  {name:28}{size / GIB:8.2f}" for name, size in rows.items()]
        lines += [f"  vLLM takes {self.vllm_share:.2f} of each GPU."] if self.vllm_share is not None else []
        return lines + (self.problems() or ["It should fit."])


def this_machine() -> Hardware:
    count = ranks.world_size()
    if torch.cuda.is_available():
        return Hardware(torch.cuda.get_device_properties(torch.cuda.current_device()).total_memory, count)
    return Hardware(psutil.virtual_memory().total / count, count, is_cuda=False)


def plan_memory(spec: PhaseSpec, hardware: Hardware | None = None) -> Plan:
    """For prompts and completions at their limits. On `hardware` other than this machine, `auto` finds vLLM."""
    config, train, model = spec.config, spec.config.train, Shapes.of(spec.model, spec.config.model.lora)
    uses_vllm = config.rollout.engine != "torch" if hardware else engine_kind(config)[0] == "vllm"
    hardware = hardware or this_machine()
    size = 2 if train.precision == "bf16" or (train.precision == "auto" and hardware.is_cuda) else 4
    group = train.shard_group_size or hardware.ranks
    shards = min(8, hardware.ranks) if group == "node" else group
    copy, agents = 4 * model.trained / shards, config.rollout.policies  # one sharded fp32 copy of what is trained

    teacher = agents * copy if spec.objective.policy_options.kl_beta else 0
    if spec.teacher and spec.teacher.kind in ("ema", "trust_region"):
        teacher += agents * copy
    elif spec.teacher and spec.teacher.kind == "model":
        other = Shapes.of(spec.teacher.model)
        teacher += size * (other.total / shards + other.embeddings)
    weights = agents * copy + size * (model.total - model.trained) / shards
    result = Plan(hardware, weights, 2 * agents * copy, teacher, copy, _activations(spec, model, hardware, size))
    if not spec.train_examples:  # evaluate.py
        result = Plan(hardware, weights if agents > 1 else size * model.total / shards, 0, 0, 0, 0)
    if not spec.samples:
        return result

    rollout, per_token = config.rollout, 2 * size * model.layers * model.keys
    if uses_vllm:
        parallel = rollout.vllm.tensor_parallel
        syncing = 8 * model.embeddings  # the largest tensor, gathered in fp32 and cast
        free = (hardware.memory - result.resident - syncing) / hardware.memory
        result.vllm_share = rollout.vllm.gpu_memory_utilization or max(
            0.01, min(MAX_VLLM_SHARE, math.floor(100 * free) / 100)
        )
        result.engine_weights = size * model.total / parallel + VLLM_WORKSPACE
        result.engine_cache = max(0, result.vllm_share * hardware.memory - result.engine_weights)
        result.one_sequence = per_token * spec.max_model_len / parallel
    else:
        samples = min(rollout.batch_size, math.ceil(train.prompts_per_step * rollout.group_size / hardware.ranks))
        prompts = math.ceil(samples / rollout.group_size)
        copies = 2 if size == 4 and not hardware.is_cuda and linear.HAS_BOTH else 1  # one is in oneDNN's layout
        result.engine_weights = copies * size * model.total
        result.engine_cache = per_token * (prompts * spec.prompt_limit + samples * rollout.max_new_tokens)
    return result


def _activations(spec: PhaseSpec, model: Shapes, hardware: Hardware, size: int) -> float:
    rollout, train = spec.config.rollout, spec.config.train
    group = 1 if set(spec.objective.authors) == {"reference"} else rollout.group_size
    unshared = group * (spec.prompt_limit + rollout.max_new_tokens)
    per_group = spec.prompt_limit + group * rollout.max_new_tokens if train.share_prefix else unshared
    groups = math.ceil(train.prompts_per_step * rollout.turns / hardware.ranks)
    tokens = max(min(train.micro_batch_tokens, groups * per_group), unshared / group)
    # What a layer keeps for its backward pass: norms' inputs, the MLP's, and attention's with the gathered keys.
    keys = 2 * model.keys * (1 + unshared / per_group)
    layer = tokens * (4 * 2 * model.width + size * (4 * model.width + 4 * model.mlp + 2 * model.queries + keys))
    kept = model.layers * layer
    if checkpointing := train.checkpointing(hardware.is_cuda):
        matmuls = 2 * (model.width + model.mlp + model.queries + model.keys) * (checkpointing == "selective")
        kept = model.layers * tokens * size * (model.width + matmuls) + 2 * layer
    chunk = min(train.logit_chunk_tokens, groups * group * rollout.max_new_tokens)
    tensors = LOGIT_TENSORS * (3 / DISTILL_CHUNK_DIVISOR if spec.teacher else 1)
    gathered = model.embeddings + 2 * (model.total - model.embeddings) / model.layers
    return kept + 4 * tensors * chunk * model.vocabulary + gathered * (size + 8 * model.trained / model.total)
