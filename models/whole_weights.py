"""Whole tensors out of a sharded model, for the engine and for exports. Shards travel in buckets of bounded size."""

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
Named = Iterator[tuple[str, Tensor]]


@torch.no_grad()
def stock_weights(model: Any, dtype: torch.dtype, merge: bool = True, bucket_bytes: int = BUCKET_BYTES) -> Named:
    """The stock model's tensors, one at a time. If `merge`, any adapter is added, out of place. Collective.

    `state_dict` lists a tied head, which `named_parameters` leaves out. It is gathered once.
    """
    adapter = dict(adapter_weights(model, bucket_bytes)) if merge else {}
    names, tensors = defaultdict(list), {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        if not lora.is_adapter(name):
            names[id(tensor)].append(name)
            tensors[names[id(tensor)][0]] = tensor
    for first, whole in gathered(tensors, dtype, bucket_bytes):
        if adapter and first.endswith(".base_layer.weight"):
            whole = whole + lora.delta(model, first.removesuffix(".base_layer.weight"), adapter)
        whole = whole.to(dtype) if isinstance(tensors[first], nn.Parameter) else whole
        yield from ((lora.stock_name(name), whole) for name in names[id(tensors[first])])


def adapter_weights(model: Any, bucket_bytes: int = BUCKET_BYTES) -> Named:
    """In fp32. Collective."""
    tensors = {name: weight for name, weight in model.named_parameters() if lora.is_adapter(name)}
    return gathered(tensors, torch.float32, bucket_bytes)


def gathered(tensors: Mapping[str, Tensor], dtype: torch.dtype, bucket_bytes: int) -> Named:
    """In order. Shards travel in `dtype`, and what this rank has whole comes as it is, not copied. Collective."""
    bucket, size = dict[str, Tensor](), 0
    for name, tensor in tensors.items():
        own = tensor.numel() * dtype.itemsize if _is_sharded(tensor) else 0
        if size and size + own > bucket_bytes:
            yield from _gather(bucket, dtype)
            bucket, size = {}, 0
        bucket[name], size = tensor.detach(), size + own
    yield from _gather(bucket, dtype)


def _is_sharded(tensor: Tensor) -> bool:
    return isinstance(tensor, DTensor) and tensor.device_mesh.size(-1) > 1


def _gather(bucket: Mapping[str, Any], dtype: torch.dtype) -> Named:
    """FSDP cuts a tensor's rows into equal shards, of which the last are short or empty."""
    columns = {}
    if sharded := {name: tensor for name, tensor in bucket.items() if _is_sharded(tensor)}:
        mesh = next(iter(sharded.values())).device_mesh
        sizes = [math.ceil(len(tensor) / mesh.size(-1)) * math.prod(tensor.shape[1:]) for tensor in sharded.values()]
        shards = [tensor.to_local().flatten() for tensor in sharded.values()]
        own = shards[0].new_empty(sum(sizes), dtype=dtype)
        torch._foreach_copy_([room[: len(s)] for room, s in zip(own.split(sizes), shards, strict=True)], shards)
        everyone = own.new_empty(mesh.size(-1), len(own))
        dist.all_gather(list(everyone), own, group=mesh.get_group(mesh.ndim - 1))
        columns = dict(zip(sharded, everyone.split(sizes, dim=1), strict=True))
    for name, tensor in bucket.items():
        if name in columns:
            yield name, columns[name].flatten()[: tensor.numel()].view(tensor.shape)
        else:
            yield name, ranks.local(tensor)
