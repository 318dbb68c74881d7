"""The process group, and the few ways in which ranks share Python objects."""

import functools
import hashlib
import os
import sys
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from tqdm import tqdm

from oneloop.runtime import network_interface
from oneloop.runtime.device import use_gpu_in_all_threads
from oneloop.runtime.errors import UserError

T = TypeVar("T")
R = TypeVar("R")
ProcessGroup = dist.ProcessGroup | None  # all ranks, over other connections than the usual ones

# Dead ranks are noticed at once (see failure.py), so this only has to outlast a slow download or rollout.
COLLECTIVE_TIMEOUT = timedelta(hours=2)
TOKENS_PER_PIECE, MAX_PIECES = 2**17, 16


def start() -> dist.Store:
    """Join the ranks that torchrun started, or form a group of one. Returns the group's store."""
    if "RANK" in os.environ:
        store, index, count = next(dist.rendezvous("env://", timeout=COLLECTIVE_TIMEOUT))
        # torchrun keeps one store across restarts and calls of `oneloop.run`, and none must read another's keys.
        attempt = (os.environ.get(name, "0") for name in ("TORCHELASTIC_RESTART_COUNT", "ONELOOP_CALL"))
        store = dist.PrefixStore("/".join(["oneloop", *attempt]), store)
        network_interface.choose_for_gloo(store, index, count)
    else:
        store, index, count = dist.HashStore(), 0, 1
    backend = "gloo"
    if torch.cuda.is_available():
        if device().index >= torch.cuda.device_count():
            raise UserError(f"--nproc_per_node is more than the {torch.cuda.device_count()} visible GPUs.")
        use_gpu_in_all_threads(device())
        backend = "cpu:gloo,cuda:nccl"
    dist.init_process_group(backend, store=store, rank=index, world_size=count, timeout=COLLECTIVE_TIMEOUT)
    return store


def device() -> torch.device:
    if torch.cuda.is_available():
        return torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
    return torch.device("cpu")


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def is_rank0() -> bool:
    return rank() == 0


def print0(line: object) -> None:
    """Print once, above any progress bar."""
    if is_rank0():
        tqdm.write(str(line), file=sys.stdout)
        sys.stdout.flush()


print0_once = functools.cache(print0)


def all_gather(value: T, group: ProcessGroup = None) -> list[T]:
    """Every rank's value, on every rank."""
    if world_size() == 1:
        return [value]
    values: list[Any] = [None] * world_size()
    dist.all_gather_object(values, value, group)
    return values


def first_of_any(problem: str | None) -> str | None:
    """The problem of the lowest rank that has one, on every rank."""
    return next(filter(None, all_gather(problem)), None)


def on_rank0(work: Callable[[], T], group: ProcessGroup = None) -> T:
    """Run `work` on rank 0 alone. The others wait, and all get its result."""
    result: Any = work() if is_rank0() else None
    return all_gather(result, group)[0]


def local(tensor: Any) -> torch.Tensor:
    """This rank's shard, or all of a tensor that is not sharded."""
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


def whole(tensor: Any) -> torch.Tensor:
    """Collective."""
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def shard(items: Sequence[T], index: int | None = None, parts: int | None = None) -> Sequence[T]:
    """This rank's contiguous slice of `items`. The slices of all ranks, in rank order, are `items`."""
    index, parts = rank() if index is None else index, parts or world_size()
    return items[len(items) * index // parts : len(items) * (index + 1) // parts]


def unshard(items: Sequence[T], pieces: int = 1) -> list[T]:
    """The inverse of `shard`. While a piece travels, it takes three times its size."""
    received = [all_gather(shard(items, piece, pieces)) for piece in range(pieces)]
    return [item for parts in zip(*received, strict=True) for part in parts for item in part]


def pieces_for(tokens: int) -> int:
    """In how many pieces to send what grows with so many tokens."""
    return min(MAX_PIECES, 1 + tokens // TOKENS_PER_PIECE)


def divided(work: Callable[[T], R], items: Sequence[T], pieces: int = 1) -> list[R]:
    """`work` on each item, by one rank. All ranks must have the same items, and all get all results."""
    return unshard([work(item) for item in shard(items)], pieces) if items else []


# All randomness derives from the run's seed and a purpose, never from the rank or a global generator.


def derive_seed(*parts: int | str | None) -> int:
    """A 63-bit seed. Neighbouring inputs give unrelated streams."""
    digest = hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "big") >> 1


def upload(values: np.ndarray, device: torch.device) -> torch.Tensor:
    """Without a wait. A plain copy to a GPU first waits for all the work that is queued there."""
    tensor = torch.from_numpy(values)
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)
