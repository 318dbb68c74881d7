"""Run a user's function or coroutine under a time limit, in this process, so that it keeps its state and its models.

A late call is ended in the mildest way that works:

1. A signal raises `TimeLimit` in it. That stops Python code, sleeps, I/O, regular expressions and big integers.
2. If it goes on, in native code or by catching everything, another thread saves the last step and ends the run.
3. If no thread can run, because native code holds the GIL, watchdog.py kills the rank.
"""

import asyncio
import concurrent.futures
import contextlib
import ctypes
import functools
import heapq
import inspect
import itertools
import json
import math
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from oneloop.runtime import failure, rescue, watchdog
from oneloop.runtime.call_processes import CallProcesses
from oneloop.runtime.redaction import redact

T = TypeVar("T")
LEAST_GRACE, MOST_GRACE = 2.0, 30.0  # seconds. Between them it is a tenth of the limit.
LOOP_PATIENCE = 0.5
FOR_EVER = 2e6  # `poll` overflows a little above it, at 25 days
MOST_WATCHED = 16  # of the limits that run at once, the earliest
_NUMBERS, _ONE_LOOP = itertools.count(), threading.Lock()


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


def call_to_the_end(limit: Limit, function: Callable[[], Any]) -> Any:
    """`call_within`, for a function that may be async."""
    value = call_within(limit, function)
    return Background(limit, value).result() if inspect.isawaitable(value) else value


class Background:
    """An awaitable that runs on the shared event loop while the caller goes on."""

    def __init__(self, limit: Limit, awaitable: Awaitable[Any]) -> None:
        with _ONE_LOOP:
            self.limit, self._loop = limit, _event_loop()
        watch(limit)
        self._future = asyncio.run_coroutine_threadsafe(self._outcome(awaitable), self._loop[0])
        self._future.add_done_callback(lambda _: unwatch(limit))

    def result(self) -> Any:
        """The limit is kept from outside the loop, so it holds for a coroutine that blocks or ignores cancelling."""
        try:
            value, error = self._future.result(self.limit.left)
        except TimeoutError:
            self.limit.end_processes()
            self.cancel()
            self._replace_a_blocked_loop()
            raise TimeLimit(self.limit) from None
        if error is not None:
            raise error
        return value

    def is_stranded(self) -> bool:
        """Wait until there is a result, the limit has passed, or its loop was given up since another call blocks it."""
        while not (self._future.done() or self.limit.has_passed):
            if self._loop is not _event_loop():
                return True
            concurrent.futures.wait([self._future], min(LOOP_PATIENCE, self.limit.left or LOOP_PATIENCE))
        return False

    def cancel(self) -> None:
        self._future.cancel()

    async def _outcome(self, awaitable: Awaitable[Any]) -> tuple[Any, BaseException | None]:
        try:
            with self.limit.processes.noting():
                value = await awaitable
        except BaseException as error:  # SystemExit would stop the loop for good
            return None, error
        return value, TimeLimit(self.limit) if self.limit.has_passed else None

    def _replace_a_blocked_loop(self) -> None:
        (loop, thread), answered = self._loop, threading.Event()
        loop.call_soon_threadsafe(answered.set)
        if not answered.wait(LOOP_PATIENCE) and self._loop is _event_loop():
            _event_loop.cache_clear()
            loop.call_soon_threadsafe(loop.stop)
            interrupt(thread)


def interrupt(thread: threading.Thread) -> None:
    """Raise `TimeLimit` in a thread that is given up. A loop of Python code would take half of the GIL for good."""
    ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread.ident or 0), ctypes.py_object(TimeLimit))


def watch(limit: Limit) -> None:
    """For a call on another thread, of which only the last way above applies."""
    if limit.is_set:
        _keeper().add(limit, blocks=False)


def unwatch(limit: Limit) -> None:
    if limit.is_set:
        _keeper().remove(limit)


@functools.cache
def _event_loop() -> tuple[asyncio.AbstractEventLoop, threading.Thread]:
    """One for the life of the process: a client's connections belong to the loop that opened them."""
    loop = asyncio.new_event_loop()
    (thread := threading.Thread(target=loop.run_forever, name="rewards", daemon=True)).start()
    return loop, thread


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
