"""Run a user's coroutine on a shared event loop, under a time limit."""

import asyncio
import concurrent.futures
import ctypes
import functools
import inspect
import threading
from collections.abc import Awaitable, Callable
from typing import Any

from oneloop.runtime.faults.time_limits import Limit, TimeLimit, call_within, unwatch, watch

LOOP_PATIENCE = 0.5
_ONE_LOOP = threading.Lock()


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


@functools.cache
def _event_loop() -> tuple[asyncio.AbstractEventLoop, threading.Thread]:
    """One for the life of the process: a client's connections belong to the loop that opened them."""
    loop = asyncio.new_event_loop()
    (thread := threading.Thread(target=loop.run_forever, name="rewards", daemon=True)).start()
    return loop, thread
