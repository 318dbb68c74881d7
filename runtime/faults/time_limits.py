"""Run a user's function or coroutine under a time limit, in this process, so that it keeps its state and its models.

A late call is ended in the mildest way that works:

1. A signal raises `TimeLimit` in it. That stops Python code, sleeps, I/O, regular expressions and big integers.
2. If it goes on, in native code or by catching everything, another thread saves the last step and ends the run.
3. If no thread can run, because native code holds the GIL, watchdog.py kills the rank.
"""

import collections
import contextlib
import functools
import heapq
import itertools
import json
import math
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Collection, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import psutil

from oneloop.runtime.faults import failure, rescue, watchdog
from oneloop.runtime.redaction import redact

T = TypeVar("T")
LEAST_GRACE, MOST_GRACE = 2.0, 30.0  # seconds. Between them it is a tenth of the limit.
FOR_EVER = 2e6  # `poll` overflows a little above it, at 25 days
MOST_WATCHED = 16  # of the limits that run at once, the earliest
_NUMBERS = itertools.count()


@dataclass(eq=False)
class Limit:
    """It runs from now."""

    seconds: float | None = None
    key: str = ""  # the config's section that set it
    message: str = ""  # what is late
    way_out: str = ""  # what to do if it cannot be interrupted
    owns_processes: bool = True  # whether every process that starts meanwhile is its own, unless a call claims it

    def __post_init__(self) -> None:
        seconds = self.seconds if self.seconds and self.seconds < FOR_EVER else math.inf
        self.number, self.deadline, self.processes = next(_NUMBERS), time.monotonic() + seconds, CallProcesses()
        self.grace = min(max(LEAST_GRACE, seconds / 10), MOST_GRACE)

    def end_processes(self) -> None:
        self.processes.end(with_unclaimed=self.owns_processes)

    @property
    def is_set(self) -> bool:
        return self.deadline < math.inf

    @property
    def has_passed(self) -> bool:
        return time.monotonic() >= self.deadline

    @property
    def left(self) -> float | None:
        return max(0, self.deadline - time.monotonic()) if self.is_set else None


class TimeLimit(BaseException):
    """No `Exception`, so that a grader's `except Exception: return 0` lets it pass. Limits nest, so it names one."""

    def __init__(self, limit: Limit | None = None) -> None:
        self.limit = limit


def call_within(limit: Limit, function: Callable[[], T]) -> T:
    """Call on this thread. Only the main thread can be interrupted. Processes that a late call started are killed."""
    if not limit.is_set:
        return function()
    running, outer = True, signal.getsignal(watchdog.INTERRUPT)

    def on_signal(*arguments: Any) -> None:
        nonlocal running
        if running and callable(outer):
            outer(*arguments)
        if running and limit.has_passed:
            running = False  # or the next signal would cut this short
            limit.end_processes()  # now, before a shell's death orphans its children
            running = True
            raise TimeLimit(limit)

    is_main = threading.current_thread() is threading.main_thread()
    if is_main:
        signal.signal(watchdog.INTERRUPT, on_signal)
    try:
        _keeper().add(limit, blocks=True)
        with limit.processes.noting():
            result = function()
    except Exception:
        if not limit.has_passed:
            raise
    finally:
        running = False
        if is_main:
            signal.signal(watchdog.INTERRUPT, outer)
        _keeper().remove(limit)
        rescue.wait_if_begun()
    if limit.has_passed:
        raise TimeLimit(limit)
    return result


def watch(limit: Limit) -> None:
    """For a call on another thread, of which only the last way above applies."""
    if limit.is_set:
        _keeper().add(limit, blocks=False)


def unwatch(limit: Limit) -> None:
    if limit.is_set:
        _keeper().remove(limit)


class _Keeper:
    """This process's side of the watchdog."""

    def __init__(self) -> None:
        self.limits: dict[int, tuple[Limit, bool]] = {}  # with whether its call blocks a thread of ours
        self.lock = threading.RLock()
        self._start()
        threading.Thread(target=self._listen, name="time limits", daemon=True).start()

    def add(self, limit: Limit, blocks: bool) -> None:
        with self.lock:
            self.limits[limit.number] = limit, blocks
            self._send()

    def remove(self, *limits: Limit) -> None:
        with self.lock:
            for limit in limits:
                self.limits.pop(limit.number, None)
            self._send()

    def _start(self) -> None:
        pipe = subprocess.PIPE
        command = [sys.executable, "-P", watchdog.__file__, str(os.getpid()), str(failure.STARTED)]
        self.process: Any = subprocess.Popen(command, bufsize=0, stdin=pipe, stdout=pipe, start_new_session=True)

    def _send(self) -> None:
        killed = "It held Python's lock, so its rank is killed, and the steps since the last checkpoint will run again."
        limits = [
            (own.number, own.deadline, own.grace, redact(f"error: {own.message}\n{killed} {own.way_out}".strip()))
            for own, _ in heapq.nsmallest(MOST_WATCHED, self.limits.values(), key=lambda entry: entry[0].deadline)
        ]
        with contextlib.suppress(BrokenPipeError):
            self.process.stdin.write(json.dumps(limits).encode() + b"\n")

    def _act_on(self, request: str, limit: Limit, blocks: bool) -> None:
        if request == watchdog.END_PROCESSES:
            if blocks:  # No signal ends `os.system`, but the end of its process does. Finding that may take a while.
                threading.Thread(target=limit.end_processes, daemon=True).start()
        elif blocks:
            self.remove(*(own for own, _ in list(self.limits.values())))
            failure.abort(f"error: {limit.message}\nIt could not be interrupted. {limit.way_out}".strip())
        else:
            self.remove(limit)

    def _listen(self) -> None:
        while True:
            for line in self.process.stdout:
                request, number = line.decode().split()
                limit, blocks = self.limits.get(int(number), (None, False))
                if limit:
                    self._act_on(request, limit, blocks)
            if self.process.wait() > 0:
                failure.abort("error: the process that keeps the time limits has failed.")
            with self.lock:  # a scheduler's signal to the whole job has ended it
                self._start()
                self._send()


_keeper = functools.cache(_Keeper)
os.register_at_fork(after_in_child=_keeper.cache_clear)

# Find the processes that one call of a user's function has started, while other calls run beside it.
#
# The system only knows which process started which. So `subprocess.Popen`, which `subprocess.run` and asyncio use too,
# is wrapped to note the call that it runs in.

VARIABLE = "ONELOOP_STARTED_BY_CALL"  # A process keeps it when its parent ends, as after `command &` in a shell.
_CURRENT = ContextVar[tuple["CallProcesses", ...]]("current calls", default=())
_CALL_NUMBERS = itertools.count()
_CLAIMED = collections.deque[psutil.Process](maxlen=4096)  # the latest processes that any call has started
_STARTING = threading.RLock()  # held from a process's start until its call has noted it


class CallProcesses:
    """Made when the call begins."""

    def __init__(self) -> None:
        self.since, self.mark = watchdog.uptime(), f"{os.getpid()}-{next(_CALL_NUMBERS)}"
        self.started: list[psutil.Process] = []
        self.thread_id: int | None = None  # of a thread that runs nothing else
        self.older_ids: Collection[int] = ()  # A start time is known only to a tick, and calls follow closer than that.

    def take_this_thread(self, older_ids: Collection[int]) -> None:
        """For a call that has its thread to itself. `older_ids` are the children that the thread had before it."""
        self.thread_id, self.older_ids = threading.get_native_id(), older_ids

    @contextlib.contextmanager
    def noting(self) -> Iterator[None]:
        """Around the call, in the thread or coroutine that makes it. A task's call is around those of its rewards."""
        _wrap_popen()
        outer = _CURRENT.get()
        _CURRENT.set((*outer, self))
        try:
            yield
        finally:
            _CURRENT.set(outer)

    def end(self, with_unclaimed: bool) -> None:
        """Kill them. `with_unclaimed` adds all new child processes that no other call has started."""
        with _STARTING:
            new_ids = set(children_of_thread(self.thread_id) if self.thread_id else ()) - set(self.older_ids)
            # To go through all processes is slow, most of all while a late call still competes for the GIL.
            children = watchdog.children(os.getpid(), self.since) if with_unclaimed or new_ids else []
            unclaimed = [child for child in children if child not in _CLAIMED and child.pid not in self.older_ids]
        others = [child for child in unclaimed if with_unclaimed or child.pid in new_ids]
        orphans = watchdog.marked(VARIABLE, self.mark, self.since) if self.started else []
        watchdog.end([*self.started, *others, *orphans])


def children_of_thread(thread_id: int) -> list[int]:
    """Their process ids, which include those of `os.system` and multiprocessing. Only Linux lists them."""
    try:
        return [int(word) for word in Path(f"/proc/self/task/{thread_id}/children").read_text().split()]
    except OSError:
        return []


@functools.cache
def _wrap_popen() -> None:
    start = subprocess.Popen.__init__

    @functools.wraps(start)
    def start_and_note(popen: Any, *args: Any, **kwargs: Any) -> None:
        calls = _CURRENT.get()
        if not calls:
            return start(popen, *args, **kwargs)
        if kwargs.get("env") is None and len(args) <= 10:  # An environment that the caller gives stays as it is.
            kwargs["env"] = os.environ | {VARIABLE: calls[-1].mark}
        with _STARTING:
            start(popen, *args, **kwargs)
            with contextlib.suppress(psutil.Error):
                _CLAIMED.append(psutil.Process(popen.pid))
                for call in calls:
                    call.started.append(_CLAIMED[-1])

    subprocess.Popen.__init__ = start_and_note  # type: ignore[method-assign, assignment]


def _forget_the_lock() -> None:
    """In a forked child, where the thread that may have held it is gone."""
    global _STARTING
    _STARTING = threading.RLock()


os.register_at_fork(after_in_child=_forget_the_lock)
