"""Build the model empty, and shard it with FSDP2, layer by layer and with any activation checkpointing."""

import functools
import os
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from oneloop.models import lora, parts
from oneloop.models.flat_weights import FlatWeights
from oneloop.models.graphs.compiling import for_any_length
from oneloop.models.graphs.replay import start_replay
from oneloop.models.hf import layout
from oneloop.models.hf.model_spec import ModelSpec
from oneloop.models.hf.stored_weights import stored_tower_dtype
from oneloop.models.hf.weight_files import fill, source_layout
from oneloop.models.linear import speed_up
from oneloop.models.network import Network
from oneloop.models.packed import scan
from oneloop.models.packed.attention import skipping_inner_tokens
from oneloop.models.packed.attn_backend import choose_backend
from oneloop.models.packed.recurrence import taking_recur
from oneloop.models.precision import choose_precision, lowest_capability
from oneloop.models.recompute import recomputed
from oneloop.models.vision import vision_check
from oneloop.models.vision.processor import Images
from oneloop.models.vision.vision_network import VisionNetwork
from oneloop.runtime import ranks
from oneloop.settings.choices import Choices
from oneloop.settings.schema import Config, TrainConfig


def compute_dtype(train: TrainConfig) -> torch.dtype:
    return choose_precision(train.precision, lowest_capability()).dtype


def load_network(
    spec: ModelSpec, config: Config, choices: Choices | None = None, frozen: bool = False, images: Images | None = None
) -> Network:
    dtype, model = compute_dtype(config.train), spec.skeleton()
    if spec.lora:
        lora.inject(model, spec.lora)
    is_tower_trained = images and config.model.train_vision and not (frozen or spec.lora)
    tower = {} if is_tower_trained else parts.tower_weights(model)
    if tower and not (frozen or spec.lora or spec.checkpoint):
        _declare_stored_tower_dtype(spec)
    for name, weight in model.named_parameters():
        weight.requires_grad_(not frozen and name not in tower and (not spec.lora or lora.is_adapter(name)))
        if name in tower:
            weight.data = weight.data.to(frozen_tower_dtype(spec, dtype if images else None))
        elif not weight.requires_grad and not lora.is_adapter(name):
            weight.data = weight.data.to(dtype)
    arguments = model, spec, dtype, choices or Choices(), config.train.share_prefix
    network = VisionNetwork(*arguments, images=images, config=config) if images else Network(*arguments)
    network.eval()  # no dropout or router noise of any kind
    shards = shard_group_size(config.train)
    if network.choices.flat:
        _flatten(network, shards)
    _shard(network, _mesh(shards))
    _allocate(network)
    network.list_trained_weights()
    fill(network, spec, config.seed)
    if ranks.is_rank0() and layout.conversions(model):  # now, since the source may be gone by the time of an export
        network.layout = source_layout(spec)
    speed_up(model)

    layers = parts.decoder_layers(model)
    stock = [layer.forward for layer in layers]
    _wrap(network, layers, stock, checkpointing=False)
    (vision_check.choose_backend if images else choose_backend)(network, config.train.attention)  # type: ignore[arg-type]
    if network.device.type == "cuda" and config.train.activation_checkpointing == "auto" and not _as_planned(network):
        usual = network.choices.micro_batch_tokens
        network.choices = replace(network.choices, checkpointing=True, most_micro_batch_tokens=usual)
    network.compiles = config.train.compile
    _wrap(network, layers, stock, network.choices.checkpointing)
    if isinstance(network, VisionNetwork) and network.choices.checkpointing:
        network.tower.recompute_layers()
    if network.flat and network.choices.replay_tokens:
        start_replay(network, is_forced=config.train.cuda_graph is True)
    return network


def frozen_tower_dtype(spec: ModelSpec, computing: torch.dtype | None) -> torch.dtype:
    """It reaches a full export unchanged. Without images, that is all that it does."""
    stored = spec.architecture.dtype or (computing and spec.architecture.get_text_config().dtype) or torch.float32
    return torch.promote_types(stored, computing or stored)


def _declare_stored_tower_dtype(spec: ModelSpec) -> None:
    """A config may say bf16 of files in fp32. The exports would then have a rounded tower. Collective."""
    stored, declared = ranks.on_rank0(lambda: stored_tower_dtype(spec)), frozen_tower_dtype(spec, None)
    if stored and torch.promote_types(stored, declared) != declared:
        spec.architecture.dtype = torch.float32


def _as_planned(network: Network) -> bool:
    """For a GPU the memory plan counts on FlashAttention, and on flash-linear-attention if that is installed."""
    has_flash = network.attn_backend in ("flash-attn", "varlen")
    scans = any(layer.heads for layer in network.shapes.recurrent)
    counted_on_fla = scans and not scan.why_not_fla(True, network.dtype == torch.bfloat16)
    return has_flash and (network.scan_kernel == "fla" or not counted_on_fla)


def _wrap(network: Network, layers: nn.ModuleList, stock: list[Callable[..., Any]], checkpointing: bool | str) -> None:
    for layer, forward in zip(layers, stock, strict=True):
        forward = for_any_length(forward, length_dim=1) if network.compiles else forward
        forward = taking_recur(forward) if network.recurs else forward
        forward = skipping_inner_tokens(forward) if layer is layers[-1] else forward
        layer.forward = recomputed(forward, selective=checkpointing == "selective") if checkpointing else forward


def _flatten(network: Network, shards: int) -> None:
    """Make the layers' trained weights one tensor. The others may be tied, or go unused in a pass, and stay apart."""
    in_layers = {weight for weight in parts.decoder_layers(network.model).parameters() if weight.requires_grad}
    names = [name for name, weight in network.model.named_parameters() if weight in in_layers]
    if names:
        network.flat = FlatWeights(network.model, names, shards)


def _shard(network: Network, mesh: DeviceMesh) -> None:
    """Where weights are gathered once, those that never change are simply whole, and an adapter is one unit.
    So is a model with flat weights.

    A frozen vision tower is always whole, so that no pass gathers it. A trained one is in the root unit, since
    ranks have different numbers of images.
    """
    tower = {name: weight for name, weight in parts.tower_weights(network.model).items() if not weight.requires_grad}
    weights = {name: weight for name, weight in network.model.named_parameters() if name not in tower}
    frozen = {weight for name, weight in weights.items() if not (weight.requires_grad or lora.is_adapter(name))}
    whole = frozen if network.choices.sharding == "gathered" else set()
    is_alone = ranks.world_size() == 1 and network.dtype == torch.float32  # so FSDP would only copy them back and forth
    if len(whole) == len(weights) or (is_alone and network.choices.sharding == "gathered"):
        return
    # The root reshards too: left gathered after a pass without gradient, it would hide its own updates.
    policy = MixedPrecisionPolicy(network.dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
    shard = functools.partial(fully_shard, mesh=mesh, mp_policy=policy, reshard_after_forward=True)
    layers: list[Any] = [] if whole or network.flat else list(parts.decoder_layers(network.model))
    for layer in layers:
        shard(layer)
    in_flat = [weights[name] for name in network.flat.names] if network.flat else []
    shard(network, ignored_params={*whole, *tower.values(), *in_flat})
    # Left alone, the first layer would prefetch whatever ran before it, which differs on a rank that did not decode.
    for layer in layers[:1]:
        layer.set_modules_to_backward_prefetch([network])


def _allocate(network: Network) -> None:
    """Give the weights memory on the device. Computed buffers keep their values, and tied weights stay tied."""
    model = network.model
    buffers = dict(model.named_buffers(remove_duplicate=False))
    first: dict[nn.Parameter, str] = {}
    twins = {name: first.setdefault(weight, name) for name, weight in model.named_parameters(remove_duplicate=False)}
    network.to_empty(device=network.device)
    for name, buffer in buffers.items():
        model.get_buffer(name).copy_(buffer)
    for name, twin in twins.items():
        owner, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(owner), attribute, model.get_parameter(twin))
    if network.flat:
        network.flat.lend_to_model()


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
