"""Run a user's coroutine on a shared event loop, under a time limit."""

import asyncio
import concurrent.futures
import ctypes
import functools
import inspect
import threading
import weakref
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from typing import Any, NamedTuple

from oneloop.runtime.faults.time_limits import Limit, TimeLimitExceeded, call_within, start_watching, stop_watching

LOOP_RESPONSE_SECONDS = 0.5  # An event loop that runs no callback within this time counts as blocked.
_LOOP_CREATION_LOCK = threading.Lock()  # It keeps two threads from each making a loop.
_CURRENT_CALL = ContextVar[Limit]("current background call")  # A call is known by its limit.
_CALL_OF_TASK = weakref.WeakKeyDictionary[asyncio.Task[Any], Limit]()  # This tells whose task blocks a loop.
_BLOCKERS = weakref.WeakSet[Limit]()  # the calls that have done so


class _LoopThread(NamedTuple):
    """An event loop, and the thread that runs it."""

    loop: asyncio.AbstractEventLoop
    thread: threading.Thread


def call_and_await(limit: Limit, function: Callable[[], Any]) -> Any:
    """Call a plain or async function and wait for its result, or raise `TimeLimitExceeded` at the deadline.

    A coroutine runs on a shared background event loop. At the deadline the call is interrupted, and its subprocesses
    are killed. A plain call that cannot be interrupted ends the whole training run.
    """
    value = call_within(limit, function)
    if inspect.isawaitable(value):
        return BackgroundCall(limit, value).result()
    return value


class BackgroundCall:
    """Runs an awaitable on the shared event loop, under a time limit, while the caller goes on. It starts at once."""

    def __init__(self, limit: Limit, awaitable: Awaitable[Any]) -> None:
        """Start the awaitable on the shared background event loop, and return without waiting for it.

        Until the awaitable ends, its time limit is registered with the watchdog process, which kills this rank if an
        overdue call holds the GIL.
        """
        self.limit = limit
        with _LOOP_CREATION_LOCK:
            self._loop_thread = _shared_loop()
        start_watching(limit)
        self._future = asyncio.run_coroutine_threadsafe(self._value_and_error(awaitable), self._loop_thread.loop)
        self._future.add_done_callback(lambda _: stop_watching(limit))

    def result(self) -> Any:
        """Wait for the awaitable and return its value. Raise its exception, or `TimeLimitExceeded` at the deadline.

        At the deadline, the awaitable is cancelled and its subprocesses are killed. If the shared event loop is then
        blocked, the loop is abandoned, and later calls get a new one.
        """
        try:
            value, error = self._future.result(self.limit.seconds_left)
        except TimeoutError:
            self.limit.kill_processes()
            self.cancel()
            self._replace_loop_if_blocked()
            raise TimeLimitExceeded(self.limit) from None
        if error is not None:
            raise error
        return value

    def wait_while_loop_lives(self) -> bool:
        """Wait until the awaitable has ended or its deadline has passed, and return True.

        Return False as soon as its event loop has been abandoned, which happens when another call blocks the loop.
        """
        while not (self._future.done() or self.limit.has_passed):
            if self._loop_thread is not _shared_loop():
                return False
            timeout = min(LOOP_RESPONSE_SECONDS, self.limit.seconds_left or LOOP_RESPONSE_SECONDS)
            concurrent.futures.wait([self._future], timeout)
        return True

    @property
    def was_held_up(self) -> bool:
        """Whether the awaitable's event loop has been abandoned, because some other call blocked it."""
        return self._loop_thread is not _shared_loop() and self.limit not in _BLOCKERS

    def cancel(self) -> None:
        """Ask the event loop to cancel the awaitable, without waiting for that."""
        self._future.cancel()

    async def _value_and_error(self, awaitable: Awaitable[Any]) -> tuple[Any, BaseException | None]:
        """Await the awaitable, and return (value, None), or (None, exception) if it raises.

        A value that comes after the deadline is paired with a `TimeLimitExceeded`. The subprocesses that the awaitable
        starts are recorded, so that a timeout can kill them.
        """
        _CURRENT_CALL.set(self.limit)
        _CALL_OF_TASK[asyncio.current_task()] = self.limit  # type: ignore[index]
        try:
            with self.limit.processes.tracking():
                value = await awaitable
        except BaseException as error:  # A SystemExit that got through would stop the event loop for good.
            return None, error
        if self.limit.has_passed:
            return value, TimeLimitExceeded(self.limit)
        return value, None

    def _replace_loop_if_blocked(self) -> None:
        """Abandon the shared event loop if one task keeps it for half a second, so that later calls get a new one.

        The old loop is told to stop, and `TimeLimitExceeded` is raised in its thread.
        """
        loop, thread = self._loop_thread
        task = asyncio.current_task(loop)
        responded = threading.Event()
        loop.call_soon_threadsafe(responded.set)
        is_blocked = not responded.wait(LOOP_RESPONSE_SECONDS) and asyncio.current_task(loop) is task
        if is_blocked and self._loop_thread is _shared_loop():
            if task and task in _CALL_OF_TASK:
                _BLOCKERS.add(_CALL_OF_TASK[task])
            _shared_loop.cache_clear()
            loop.call_soon_threadsafe(loop.stop)
            interrupt(thread)


def interrupt(thread: threading.Thread) -> None:
    """Raise `TimeLimitExceeded` in a thread that is being abandoned, through CPython's C API.

    Otherwise an endless loop of Python code in that thread would take half of the GIL's time for the rest of the run.
    """
    ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread.ident or 0), ctypes.py_object(TimeLimitExceeded))


def _new_task(loop: asyncio.AbstractEventLoop, coroutine: Any, **options: Any) -> asyncio.Task[Any]:
    """Make a task as asyncio does, and record which call has started it."""
    task = asyncio.Task(coroutine, loop=loop, **options)
    call = _CURRENT_CALL.get(None)
    if call:
        _CALL_OF_TASK[task] = call
    return task


@functools.cache
def _shared_loop() -> _LoopThread:
    """Return the event loop that all users' coroutines share, with its daemon thread. The first call starts both.

    The loop is kept from call to call, because a client's connections belong to the loop that opened them.
    """
    loop = asyncio.new_event_loop()
    loop.set_task_factory(_new_task)
    thread = threading.Thread(target=loop.run_forever, name="rewards", daemon=True)
    thread.start()
    return _LoopThread(loop, thread)
