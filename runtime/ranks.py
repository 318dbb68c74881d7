"""Start the process group, and share Python objects and work among its ranks.

Two small helpers that nearly every step needs are here too: `derive_seed` and `upload`.
"""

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

from oneloop.runtime import network_interface, task_names
from oneloop.runtime.device import keep_to_share_of_gpu, use_gpu_in_all_threads
from oneloop.runtime.errors import UserError

T = TypeVar("T")
R = TypeVar("R")
# None is the default group. Any other group also holds all ranks, but has connections of its own.
ProcessGroup = dist.ProcessGroup | None

# faults/failure.py notices a dead rank at once, so this timeout only has to outlast a slow download or rollout.
COLLECTIVE_TIMEOUT = timedelta(hours=2)
TOKENS_PER_PIECE = 2**17
MAX_PIECES = 16
PRINTED_ONCE: set[tuple[object, str | None]] = set()


def start() -> dist.Store:
    """Initialize torch.distributed's default process group, and return its key-value store.

    Under torchrun this process joins the other ranks, and on several nodes it also chooses gloo's network interface.
    Otherwise it forms a group of one. With CUDA, this rank's GPU becomes the current device of this thread and of all
    later threads, and `UserError` is raised if the node has more ranks than GPUs.
    """
    if "RANK" in os.environ:
        store, this_rank, num_ranks = next(dist.rendezvous("env://", timeout=COLLECTIVE_TIMEOUT))
        # torchrun keeps one store across restarts and calls of `oneloop.run`, and none must read another's keys.
        restart_number = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
        call_number = os.environ.get("ONELOOP_CALL", "0")
        store = dist.PrefixStore(f"oneloop/{restart_number}/{call_number}", store)
        network_interface.choose_for_gloo(store, this_rank, num_ranks)
    else:
        store = dist.HashStore()
        this_rank = 0
        num_ranks = 1
    backend = "gloo"
    if torch.cuda.is_available():
        if device().index >= torch.cuda.device_count():
            raise UserError(f"--nproc_per_node is more than the {torch.cuda.device_count()} visible GPUs.")
        use_gpu_in_all_threads(device())
        keep_to_share_of_gpu(device())
        backend = "cpu:gloo,cuda:nccl"
    dist.init_process_group(backend, store=store, rank=this_rank, world_size=num_ranks, timeout=COLLECTIVE_TIMEOUT)
    return store


def device() -> torch.device:
    """Return this rank's GPU, or the CPU if CUDA is not available."""
    if torch.cuda.is_available():
        return torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
    return torch.device("cpu")


def rank() -> int:
    """Return this process's global rank, or 0 if there is no process group."""
    return dist.get_rank() if dist.is_initialized() else 0


def world_size() -> int:
    """Return the number of ranks, or 1 if there is no process group."""
    return dist.get_world_size() if dist.is_initialized() else 1


def is_rank0() -> bool:
    """Whether this process is global rank 0."""
    return rank() == 0


def print0(line: object) -> None:
    """Print a line on rank 0 only, above any progress bar. A line about one task of a mix gets that task's name."""
    if is_rank0():
        tqdm.write(task_names.with_task_name(str(line)), file=sys.stdout)
        sys.stdout.flush()


def print0_once(line: object) -> None:
    """Print a line as `print0` does, unless an equal line has been printed before, about the same task of a mix."""
    key = (line, task_names.CURRENT_TASK.get())
    if key not in PRINTED_ONCE:
        PRINTED_ONCE.add(key)
        print0(line)


def all_gather(value: T, group: ProcessGroup = None) -> list[T]:
    """Return every rank's picklable `value`, in rank order. All ranks must call this, so it is also a barrier."""
    if world_size() == 1:
        return [value]
    values: list[Any] = [None] * world_size()
    dist.all_gather_object(values, value, group)
    return values


def first_problem_of_any_rank(problem: str | None) -> str | None:
    """All-gather each rank's error message `problem`, and return that of the lowest rank that has one, or else None.

    All ranks must call this.
    """
    for rank_problem in all_gather(problem):
        if rank_problem:
            return rank_problem
    return None


def on_rank0(work: Callable[[], T], group: ProcessGroup = None) -> T:
    """Run `work` on rank 0 while the other ranks wait, and return its result on all. All ranks must call this."""
    result: Any = work() if is_rank0() else None
    return all_gather(result, group)[0]


def local_shard(tensor: Any) -> torch.Tensor:
    """Return this rank's shard of a DTensor. A plain tensor is returned as it is."""
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


def full_tensor(tensor: Any) -> torch.Tensor:
    """All-gather a DTensor into a full tensor. A plain tensor is returned as it is. All ranks must call this."""
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def shard(items: Sequence[T], index: int | None = None, parts: int | None = None) -> Sequence[T]:
    """Cut `items` into `parts` contiguous slices of nearly equal length, and return the slice number `index`.

    By default there is one slice for each rank, and the result is this rank's slice.
    """
    if index is None:
        index = rank()
    parts = parts or world_size()
    begin = len(items) * index // parts
    end = len(items) * (index + 1) // parts
    return items[begin:end]


def unshard(items: Sequence[T], pieces: int = 1) -> list[T]:
    """All-gather each rank's list of picklable `items`, and return them as one list in rank order.

    All ranks must call this. The items are sent in `pieces` all-gathers. More pieces lower the peak memory, since a
    piece takes three times its size while it is being sent.
    """
    gathered_pieces = [all_gather(shard(items, piece, pieces)) for piece in range(pieces)]
    all_items: list[T] = []
    for pieces_of_one_rank in zip(*gathered_pieces, strict=True):
        for piece_items in pieces_of_one_rank:
            all_items.extend(piece_items)
    return all_items


def pieces_for(tokens: int) -> int:
    """Return into how many all-gathers to split data of this many tokens: `1 + tokens // 2**17`, and at most 16."""
    return min(MAX_PIECES, 1 + tokens // TOKENS_PER_PIECE)


def map_across_ranks(work: Callable[[T], R], items: Sequence[T], pieces: int = 1) -> list[R]:
    """Return `[work(item) for item in items]` on every rank, with each rank computing only its share.

    All ranks must call this with the same items. `pieces` is the number of all-gathers that exchange the results.
    """
    if not items:
        return []
    local_results = [work(item) for item in shard(items)]
    return unshard(local_results, pieces)


def derive_seed(*parts: int | str | None) -> int:
    """Hash `parts` into a 63-bit seed. Neighbouring inputs give unrelated seeds.

    All randomness derives in this way from the run's seed and a purpose, never from the rank or a global generator.
    """
    digest = hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "big") >> 1


def upload(values: np.ndarray, device: torch.device) -> torch.Tensor:
    """Return a NumPy array as a tensor on `device`, without waiting for the GPU.

    The copy goes through pinned memory, because a plain copy first waits for all the work that is queued on the GPU.
    """
    tensor = torch.from_numpy(values)
    if device.type == "cuda":
        tensor = tensor.pin_memory()
    return tensor.to(device, non_blocking=True)
