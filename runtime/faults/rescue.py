"""Write an emergency checkpoint of the last finished step when a run fails, and notice requests to stop.

The loop calls `offer` as each step finishes, to say that the step can be saved, and `withdraw` before the weights
change again. When any rank fails, one thread on each rank saves the offered step, over a process group of its own. So
it does not matter where the main thread is: in a collective that the failed rank will never join, or in a user's
function that will never return.
"""

import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import torch

from oneloop.runtime import ranks
from oneloop.runtime.errors import summarize_error

# The longest wait for the GPU. A GPU that is inside an NCCL collective which a rank has left never comes free.
GPU_WAIT_SECONDS = 30.0


class SavableStep(NamedTuple):
    """A finished step, and the function that writes its checkpoint over a given process group and returns the path."""

    step: int
    save: Callable[[ranks.ProcessGroup], Path]


@dataclass
class _RescueState:
    """What the main thread has told the thread that would write an emergency checkpoint."""

    savable: SavableStep | None = None
    is_updating: bool = False  # whether the optimizer is changing the weights
    active_swaps: list[Callable[[], None]] = field(default_factory=list)  # see `swapped`


_STATE = _RescueState()
# An emergency save takes this lock and never releases it, which stops the main thread before it can change a tensor.
_LOCK = threading.Lock()


def offer(step: int, save: Callable[[ranks.ProcessGroup], Path]) -> None:
    """Register `save` as the function that writes an emergency checkpoint of this training step, if the run fails.

    It replaces any earlier one. `save` takes a process group, and returns the checkpoint's path.
    """
    with _LOCK:
        _STATE.savable = SavableStep(step, save)
        _STATE.is_updating = False


def withdraw(for_update: bool = False) -> None:
    """Unregister the function that writes an emergency checkpoint, so that a failure saves nothing for now.

    `for_update` says that the reason is an optimizer step in progress, which a failure's message then mentions.
    """
    with _LOCK:
        _STATE.savable = None
        _STATE.is_updating = for_update


def block_if_run_has_failed() -> None:
    """Block for ever if another thread has begun to write an emergency checkpoint. Otherwise return at once."""
    with _LOCK:
        pass


@contextmanager
def swapped(swap: Callable[[], None]) -> Iterator[None]:
    """Put other weights in the model for the block: call `swap` before it, and again after it to swap them back.

    If the block raises, the weights stay swapped here. The emergency checkpoint swaps them back before it is written.
    """
    with _LOCK:
        _run_swap(swap)
        _STATE.active_swaps.append(swap)
    yield
    with _LOCK:
        _run_swap(_STATE.active_swaps.pop())


def save_emergency_checkpoint(group: ranks.ProcessGroup, cause: str, report: Callable[[str], None]) -> None:
    """After a failure, write a checkpoint of the last finished step, with the function that `offer` registered.

    Weights that were temporarily swapped out are put back first. `report` gets the messages for the user: the `cause`,
    and then the path or why the save failed. A failed save does not raise. This takes a lock for good, which keeps the
    main thread from changing the weights, so the process must exit afterwards.

    All ranks must call this. A rank that has no step to save returns at once, and its exit then breaks the collective
    in which the other ranks wait.
    """
    _LOCK.acquire()
    savable = _STATE.savable
    if savable is None:
        if _STATE.is_updating:
            report("The weights were being updated, so the steps since the last checkpoint will run again.")
        return
    # The cause comes first, since a scheduler may kill the process before the save ends.
    report(f"The run has failed: {cause}\nSaving step {savable.step}.")
    # A user's code may still be spinning, and by default would get the GIL for 5 ms whenever this thread releases it.
    sys.setswitchinterval(1e-4)
    try:
        _wait_for_gpu()
        while _STATE.active_swaps:
            _run_swap(_STATE.active_swaps.pop())
        steps_of_all_ranks = set(ranks.all_gather(savable.step, group))
        if len(steps_of_all_ranks) > 1:
            raise RuntimeError("the ranks are at different steps")
        path = savable.save(group)
        report(f"Saved {path}. The same command resumes.")
    except BaseException as error:
        report(
            f"Step {savable.step} could not be saved ({summarize_error(error)}). "
            "The steps since the last checkpoint will run again."
        )


def _run_swap(swap: Callable[[], None]) -> None:
    """Call `swap`, which exchanges the model's weights, with emergency checkpoints disabled during the call.

    If `swap` raises, they stay disabled, since half-swapped weights are not fit to save.
    """
    savable = _STATE.savable
    _STATE.savable = None
    swap()
    _STATE.savable = savable


def _wait_for_gpu() -> None:
    """Wait until this rank's GPU, if any, has finished its queued work. Raise `RuntimeError` after 30 seconds."""
    if not torch.cuda.is_available():
        return
    thread = threading.Thread(target=torch.cuda.synchronize, args=(ranks.device(),), daemon=True)
    thread.start()
    thread.join(GPU_WAIT_SECONDS)
    if thread.is_alive():
        raise RuntimeError("the GPU is held by a collective that the failed rank left")


class StopRequest:
    """Catches SIGTERM and SIGUSR1, which ask the loop to save a checkpoint and exit after the current step."""

    def __init__(self) -> None:
        """Install handlers for SIGTERM and SIGUSR1 that only record the signal, so that training can save and stop."""
        self._received_signal = 0
        for number in (signal.SIGTERM, signal.SIGUSR1):
            signal.signal(number, self._record)

    def signal_on_any_rank(self) -> int:
        """Return the number of a stop signal that any rank has received, or 0 if none has. All ranks must call this."""
        return max(ranks.all_gather(self._received_signal))

    def _record(self, number: int, _frame: object) -> None:
        """Handle a signal by noting its number, so that the loop can stop after the current step."""
        self._received_signal = number
