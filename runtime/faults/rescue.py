"""Save the last finished step when a run fails.

The loop offers each step as it finishes, and withdraws it before the weights change again. When any rank fails, one
thread on each rank saves what is on offer, over a process group of its own. So it does not matter where the main
thread is: in a collective that the failed rank will never join, or in a user's function that will never return.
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
from oneloop.runtime.errors import brief

DEVICE_PATIENCE = 30.0  # seconds. A GPU inside an NCCL collective that a rank has left never comes free.


class Offer(NamedTuple):
    step: int
    save: Callable[[ranks.ProcessGroup], Path]


@dataclass
class _State:
    offer: Offer | None = None
    is_updating: bool = False
    swaps: list[Callable[[], None]] = field(default_factory=list)


_STATE = _State()
_LOCK = threading.Lock()  # a rescue takes it for good, which stops the main thread before it can change a tensor


def offer(step: int, save: Callable[[ranks.ProcessGroup], Path]) -> None:
    with _LOCK:
        _STATE.offer, _STATE.is_updating = Offer(step, save), False


def withdraw(for_update: bool = False) -> None:
    with _LOCK:
        _STATE.offer, _STATE.is_updating = None, for_update


def wait_if_begun() -> None:
    """Never returns once a rescue has begun."""
    with _LOCK:
        pass


@contextmanager
def swapped(swap: Callable[[], None]) -> Iterator[None]:
    """Call `swap` now, and again to undo it. A rescue undoes it before it saves."""
    with _LOCK:
        _swap(swap)
        _STATE.swaps.append(swap)
    yield
    with _LOCK:
        _swap(_STATE.swaps.pop())


def save(group: ranks.ProcessGroup, cause: str, say: Callable[[str], None]) -> None:
    """A rank with nothing on offer returns at once. Its exit then breaks the others' collective."""
    _LOCK.acquire()
    if not (held := _STATE.offer):
        if _STATE.is_updating:
            say("The weights were being updated, so the steps since the last checkpoint will run again.")
        return
    say(f"The run has failed: {cause}\nSaving step {held.step}.")  # a scheduler may kill it before it can say more
    sys.setswitchinterval(1e-4)  # user code may still be spinning, and would get 5 ms at each of this thread's pauses
    try:
        _wait_for_device()
        while _STATE.swaps:
            _swap(_STATE.swaps.pop())
        if len(set(ranks.all_gather(held.step, group))) > 1:
            raise RuntimeError("the ranks are at different steps")
        say(f"Saved {held.save(group)}. The same command resumes.")
    except BaseException as error:
        say(
            f"Step {held.step} could not be saved ({brief(error)}). The steps since the last checkpoint will run again."
        )


def _swap(swap: Callable[[], None]) -> None:
    held, _STATE.offer = _STATE.offer, None  # a failure halfway leaves nothing that is fit to save
    swap()
    _STATE.offer = held


def _wait_for_device() -> None:
    if torch.cuda.is_available():
        waiting = threading.Thread(target=torch.cuda.synchronize, args=(ranks.device(),), daemon=True)
        waiting.start()
        waiting.join(DEVICE_PATIENCE)
        if waiting.is_alive():
            raise RuntimeError("the GPU is held by a collective that the failed rank left")


class StopRequest:
    """SIGTERM and SIGUSR1 ask the loop to save and exit after the step in hand."""

    def __init__(self) -> None:
        self._received = 0
        for number in (signal.SIGTERM, signal.SIGUSR1):
            signal.signal(number, lambda received, _: setattr(self, "_received", received))

    def agreed(self) -> int:
        """The signal that any rank has received, or 0. Collective."""
        return max(ranks.all_gather(self._received))
