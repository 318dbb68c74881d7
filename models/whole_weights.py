"""All-gather a sharded model's weights one after another, for syncing an engine and for exports.

Shards travel in buckets of bounded size, so that there are few collectives and no rank holds the whole model.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from oneloop.models import lora
from oneloop.runtime import ranks

BUCKET_BYTES = 2**29
NamedTensors = Iterator[tuple[str, Tensor]]


@torch.no_grad()
def stock_weights(model: Any, dtype: torch.dtype, merge: bool = True, bucket_bytes: int = BUCKET_BYTES) -> NamedTensors:
    """Yield the model's unsharded state dict, under the names that it has without LoRA. All ranks must call this.

    Parameters are cast to `dtype`. If `merge`, any LoRA adapter is added to the weights that are yielded, and the model
    stays as it is. A tied weight is yielded under each of its names. Each all-gather carries about `bucket_bytes`.
    """
    adapter = dict(adapter_weights(model, bucket_bytes)) if merge else {}
    names_by_id: dict[int, list[str]] = defaultdict(list)
    tensors = {}  # each under its first name
    for name, tensor in model.state_dict(keep_vars=True).items():  # `named_parameters` would leave out a tied head.
        if not lora.is_adapter(name):
            names = names_by_id[id(tensor)]
            names.append(name)
            tensors[names[0]] = tensor
    for first_name, full_tensor in _gather_in_buckets(tensors, dtype, bucket_bytes):
        if adapter and first_name.endswith(".base_layer.weight"):
            full_tensor = full_tensor + lora.delta(model, first_name.removesuffix(".base_layer.weight"), adapter)
        if isinstance(tensors[first_name], nn.Parameter):  # Buffers keep their dtype.
            full_tensor = full_tensor.to(dtype)
        for name in names_by_id[id(tensors[first_name])]:
            yield lora.stock_name(name), full_tensor


def adapter_weights(model: Any, bucket_bytes: int = BUCKET_BYTES) -> NamedTensors:
    """Yield the LoRA adapter's unsharded tensors in fp32, with their names. All ranks must call this."""
    tensors = {name: weight for name, weight in model.named_parameters() if lora.is_adapter(name)}
    return _gather_in_buckets(tensors, torch.float32, bucket_bytes)


def _gather_in_buckets(tensors: Mapping[str, Tensor], dtype: torch.dtype, bucket_bytes: int) -> NamedTensors:
    """Yield these tensors unsharded and in order, with one all-gather for every `bucket_bytes`.

    Shards travel in `dtype`. A tensor that is not sharded is yielded as it is, without a copy.
    """
    bucket: dict[str, Tensor] = {}
    filled_bytes = 0
    for name, tensor in tensors.items():
        tensor_bytes = tensor.numel() * dtype.itemsize if _is_sharded(tensor) else 0
        if filled_bytes and filled_bytes + tensor_bytes > bucket_bytes:
            yield from _gather_bucket(bucket, dtype)
            bucket = {}
            filled_bytes = 0
        bucket[name] = tensor.detach()
        filled_bytes += tensor_bytes
    yield from _gather_bucket(bucket, dtype)


def _is_sharded(tensor: Tensor) -> bool:
    """Whether the tensor is a DTensor that is sharded over more than one rank."""
    return isinstance(tensor, DTensor) and tensor.device_mesh.size(-1) > 1


def _gather_bucket(bucket: Mapping[str, Any], dtype: torch.dtype) -> NamedTensors:
    """Yield each tensor of `bucket` unsharded, with its name. One all-gather in `dtype` serves all the sharded ones."""
    sharded = {name: tensor for name, tensor in bucket.items() if _is_sharded(tensor)}
    gathered_shards = _all_gather_shards(sharded, dtype) if sharded else {}
    for name, tensor in bucket.items():
        if name in gathered_shards:
            yield name, gathered_shards[name].flatten()[: tensor.numel()].view(tensor.shape)
        else:
            yield name, ranks.local_shard(tensor)


def _all_gather_shards(sharded: Mapping[str, Any], dtype: torch.dtype) -> dict[str, Tensor]:
    """All-gather these DTensors in one collective, and return each by name as [ranks, elements of a shard] in `dtype`.

    FSDP cuts a tensor's rows into equal shards, of which the last are short or empty. Those are padded with
    uninitialized values.
    """
    mesh = next(iter(sharded.values())).device_mesh
    num_ranks = mesh.size(-1)
    padded_sizes = [math.ceil(len(tensor) / num_ranks) * math.prod(tensor.shape[1:]) for tensor in sharded.values()]
    shards = [tensor.to_local().flatten() for tensor in sharded.values()]
    send_buffer = shards[0].new_empty(sum(padded_sizes), dtype=dtype)
    targets = [slot[: len(shard)] for slot, shard in zip(send_buffer.split(padded_sizes), shards, strict=True)]
    torch._foreach_copy_(targets, shards)
    receive_buffer = send_buffer.new_empty(num_ranks, len(send_buffer))
    dist.all_gather(list(receive_buffer), send_buffer, group=mesh.get_group(mesh.ndim - 1))
    return dict(zip(sharded, receive_buffer.split(padded_sizes, dim=1), strict=True))
