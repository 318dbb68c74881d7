"""Run a user's function or coroutine under a time limit."""

import asyncio
import contextlib
import functools
import math
import signal
import threading
import time
from collections.abc import Awaitable, Callable
from typing import Any

# math-verify uses SIGALRM, and the trainer SIGTERM and SIGUSR1. This one is ignored where it has no handler.
INTERRUPT = signal.SIGURG
REPEAT_SECONDS = 0.1


class TimeLimit(BaseException):
    """No `Exception`, so that a grader's `except Exception: return 0` lets it pass."""


def call_within(seconds: float | None, function: Callable[[], Any]) -> Any:
    """Call on this thread. Only the main thread can be interrupted; any other raises once the call returns."""
    if seconds is None:
        return function()
    deadline, done = time.monotonic() + seconds, threading.Event()
    running = True

    def interrupt(*_: Any) -> None:
        if running and time.monotonic() >= deadline:
            raise TimeLimit

    def watch() -> None:
        pause = seconds
        while not done.wait(pause):  # again and again, since a bare `except:` swallows one
            signal.pthread_kill(caller, INTERRUPT)
            pause = REPEAT_SECONDS

    caller = threading.get_ident()
    with contextlib.ExitStack() as stack:
        try:
            if threading.current_thread() is threading.main_thread():
                stack.callback(signal.signal, INTERRUPT, signal.signal(INTERRUPT, interrupt))
                stack.callback(done.set)
                threading.Thread(target=watch, daemon=True).start()
            result = function()
        finally:
            running = False
    if time.monotonic() >= deadline:
        raise TimeLimit
    return result


class Background:
    """An awaitable that runs on the shared event loop while the caller goes on."""

    def __init__(self, seconds: float | None, awaitable: Awaitable[Any]) -> None:
        self._deadline = time.monotonic() + (seconds or math.inf)
        self._future = asyncio.run_coroutine_threadsafe(self._outcome(awaitable), _event_loop())

    def result(self) -> Any:
        """The limit is kept from outside the loop, so it holds for a coroutine that blocks or ignores cancelling."""
        try:
            value, error = self._future.result(min(max(0, self._deadline - time.monotonic()), threading.TIMEOUT_MAX))
        except TimeoutError:
            raise TimeLimit from None
        if error is not None:
            raise error
        return value

    def cancel(self) -> None:
        self._future.cancel()

    async def _outcome(self, awaitable: Awaitable[Any]) -> tuple[Any, BaseException | None]:
        try:
            value = await awaitable
        except BaseException as error:  # SystemExit would stop the loop for good
            return None, error
        return value, TimeLimit() if time.monotonic() >= self._deadline else None


@functools.cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """One for the life of the process: a client's connections belong to the loop that opened them."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="rewards", daemon=True).start()
    return loop
