"""Build the model empty, and shard it with FSDP2, layer by layer and with any activation checkpointing."""

import functools
import os
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

from oneloop.models import lora
from oneloop.models.attn_backend import choose_backend
from oneloop.models.last_layer import skipping_inner_tokens
from oneloop.models.linear import speed_up
from oneloop.models.model_spec import ModelSpec
from oneloop.models.network import Network
from oneloop.models.weight_files import fill
from oneloop.runtime import ranks
from oneloop.settings.schema import Config, TrainConfig

MATMULS = {"aten::mm", "aten::addmm", "aten::_grouped_mm", "mkldnn::_linear_pointwise"}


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
    last, network.checkpointing = _decoder_layers(model)[-1], checkpointing
    last.forward = skipping_inner_tokens(last.forward)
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


def recomputed(forward: Callable[..., Any], selective: bool) -> Callable[..., Any]:
    """Runs again in the backward pass. If `selective`, the results of matmuls and attention are kept."""
    options: dict[str, Any] = {"use_reentrant": False, "preserve_rng_state": False}
    if selective:
        options["context_fn"] = functools.partial(create_selective_checkpoint_contexts, _keep_if_costly)

    def wrapped(*args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return forward(*args, **kwargs)
        return checkpoint(forward, *args, **options, **kwargs)

    return wrapped


def _keep_if_costly(context: Any, operator: Any, *_: Any, **__: Any) -> CheckpointPolicy:
    name = operator.name()
    is_costly = name in MATMULS or "attention" in name or "attn" in name
    return CheckpointPolicy.MUST_SAVE if is_costly else CheckpointPolicy.PREFER_RECOMPUTE
