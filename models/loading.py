"""Build the model empty, shard it with FSDP2, and fill it one tensor at a time.

Only rank 0 opens the weight files, so host memory does not grow with the number of ranks.
"""

import functools
import os
from typing import Any

import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor
from transformers import AutoModelForCausalLM

from oneloop.models import lora
from oneloop.models.attn_backend import choose_backend
from oneloop.models.linear import speed_up
from oneloop.models.model_spec import ModelSpec
from oneloop.models.network import Network
from oneloop.models.recompute import recomputed
from oneloop.runtime import checkpoint, ranks
from oneloop.runtime.errors import UserError, brief
from oneloop.settings.schema import Config, TrainConfig


def compute_dtype(train: TrainConfig) -> torch.dtype:
    is_bf16 = train.precision == "bf16" or (train.precision == "auto" and torch.cuda.is_available())
    return torch.bfloat16 if is_bf16 else torch.float32


def load_network(spec: ModelSpec, config: Config, frozen: bool = False) -> Network:
    device, dtype = ranks.device(), compute_dtype(config.train)
    model = spec.skeleton()
    if spec.lora:
        lora.inject(model, spec.lora)
    for name, weight in model.named_parameters():
        weight.requires_grad_(not frozen and (not spec.lora or lora.is_adapter(name)))
        if not weight.requires_grad and not lora.is_adapter(name):
            weight.data = weight.data.to(dtype)
    network = Network(model, spec, dtype, device, config.train.share_prefix)
    network.eval()  # no dropout or router noise of any kind

    checkpointing = config.train.checkpointing(device.type == "cuda")
    # The root reshards too: left gathered after a pass without gradient, it would hide its own updates.
    shard = functools.partial(
        fully_shard,
        mesh=_mesh(shard_group_size(config.train)),
        mp_policy=MixedPrecisionPolicy(dtype, reduce_dtype=torch.float32, cast_forward_inputs=False),
        reshard_after_forward=True,
    )
    for layer in _decoder_layers(model):
        if checkpointing:
            layer.forward = recomputed(layer.forward, selective=checkpointing == "selective")
        shard(layer)
    shard(network)
    # Left alone, the first layer would prefetch whatever ran before it, which differs on a rank that did not decode.
    _decoder_layers(model)[0].set_modules_to_backward_prefetch([network])  # type: ignore[operator]

    buffers = dict(model.named_buffers(remove_duplicate=False))
    network.to_empty(device=device)
    for name, buffer in buffers.items():
        model.get_buffer(name).copy_(buffer)
    fill(network, spec, config.seed)
    speed_up(model)
    choose_backend(network, config.train.attention)
    return network


def shard_group_size(train: TrainConfig) -> int:
    world = ranks.world_size()
    size = train.shard_group_size or world
    return int(os.environ.get("LOCAL_WORLD_SIZE", world)) if size == "node" else size


@functools.cache  # each mesh makes process groups
def _mesh(shards: int) -> DeviceMesh:
    kind, replicas = ranks.device().type, ranks.world_size() // shards
    if replicas == 1:
        return init_device_mesh(kind, (shards,))
    return init_device_mesh(kind, (replicas, shards), mesh_dim_names=("replicate", "shard"))


def _decoder_layers(model: Any) -> nn.ModuleList:
    lists = [module for module in model.modules() if isinstance(module, nn.ModuleList)]
    depth = model.config.get_text_config().num_hidden_layers
    return next((layers for layers in lists if len(layers) == depth), None) or max(lists, key=len)


@torch.no_grad()
def fill(network: Network, spec: ModelSpec, seed: int) -> None:
    """Give the network the spec's weights. Collective."""
    parameters = dict(network.model.named_parameters())
    tensors = parameters | stored_buffers(network.model)
    if spec.checkpoint:
        saved = {name: t for name, t in tensors.items() if lora.is_adapter(name) or not spec.lora}
        prefix = f"{checkpoint.agent_prefix(spec.agent)}weights"
        checkpoint.load_tensors(spec.checkpoint, checkpoint.prefixed(prefix, saved))
        tensors = {name: tensor for name, tensor in tensors.items() if name not in saved}
    if not tensors:
        return

    stored = _read_weights(spec) if ranks.is_rank0() else {}
    for name, tensor in tensors.items():
        whole = torch.empty(tensor.shape, dtype=tensor.dtype, device=network.device)
        if ranks.is_rank0():
            key = lora.peft_name(name) if lora.is_adapter(name) else lora.stock_name(name)
            is_new = lora.is_adapter(name) and not spec.adapter
            value = lora.initial_value(name, tensor.shape, seed) if is_new else stored.pop(key, None)
            if value is None or value.shape != tensor.shape:
                raise UserError(f"{spec.name} has no tensor {key} of shape {list(tensor.shape)}.")
            whole.copy_(value)
        dist.broadcast(whole, 0)
        if isinstance(tensor, DTensor):
            whole = distribute_tensor(whole, tensor.device_mesh, tensor.placements, src_data_rank=None)
        tensor.copy_(whole)


def stored_buffers(model: nn.Module) -> dict[str, Tensor]:
    """The buffers that weight files hold, such as a router's bias."""
    persistent = model.state_dict().keys()
    return {name: buffer for name, buffer in model.named_buffers() if name in persistent}


def _read_weights(spec: ModelSpec) -> dict[str, Tensor]:
    """Through transformers, which knows each architecture's renamings. In the stored dtype, tensors stay mapped."""
    try:
        model, report = AutoModelForCausalLM.from_pretrained(spec.base, dtype="auto", output_loading_info=True)
        adapter = load_file(spec.adapter / lora.WEIGHTS_FILE) if spec.adapter else {}
    except Exception as error:
        raise UserError(f"Cannot read the weights of {spec.name} ({brief(error)}).") from None
    if missing := sorted(report["missing_keys"]):
        raise UserError(f"{spec.base} lacks {len(missing)} of the model's tensors, such as {missing[0]}.")
    head, embedding = model.get_output_embeddings().weight, model.get_input_embeddings().weight
    if getattr(model.config, "tie_word_embeddings", False) and head is not embedding and not head.equal(embedding):
        raise UserError(f"{spec.base} has a head of its own, but its config.json says tie_word_embeddings.")
    base = model.state_dict()
    for name, tensor in adapter.items():  # peft may save the embeddings beside an adapter
        own = base.get(name.removeprefix(lora.peft_name("")))
        if not lora.is_adapter(name) and (own is None or not own.float().equal(tensor.float())):
            raise UserError(f"{spec.name} also changes {name}. Merge it into its base with peft first.")
    return base | adapter
