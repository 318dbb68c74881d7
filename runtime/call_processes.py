"""Find the processes that one call of a user's function has started, while other calls run beside it.

The system only knows which process started which. So `subprocess.Popen`, which `subprocess.run` and asyncio use too,
is wrapped to note the call that it runs in.
"""

import contextlib
import functools
import itertools
import os
import subprocess
import threading
from collections.abc import Iterator
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import psutil

from oneloop.runtime import watchdog

VARIABLE = "ONELOOP_STARTED_BY_CALL"  # A process keeps it when its parent ends, as after `command &` in a shell.
_CURRENT = ContextVar["CallProcesses | None"]("current call", default=None)
_NUMBERS = itertools.count()
_RUNNING = set["CallProcesses"]()
_STARTING = threading.RLock()  # held from a process's start until its call has noted it


class CallProcesses:
    """Made when the call begins."""

    def __init__(self) -> None:
        self.since, self.mark = watchdog.uptime(), f"{os.getpid()}-{next(_NUMBERS)}"
        self.started: list[psutil.Process] = []
        self.thread_id: int | None = None  # of a thread that runs nothing else
        self.outer: CallProcesses | None = None  # A task's limit is around those of its rewards.

    @contextlib.contextmanager
    def noting(self, on_its_own_thread: bool = False) -> Iterator[None]:
        """Around the call, in the thread or coroutine that makes it."""
        _wrap_popen()
        if on_its_own_thread:
            self.thread_id = threading.get_native_id()
        self.outer = _CURRENT.get()
        _RUNNING.add(self)
        _CURRENT.set(self)
        try:
            yield
        finally:
            _CURRENT.set(self.outer)
            _RUNNING.discard(self)

    def end(self, with_unclaimed: bool) -> None:
        """Kill them. `with_unclaimed` adds all new child processes that no other running call has started."""
        with _STARTING:
            found = [*self.started, *self._children_of_its_thread()]
            if with_unclaimed:
                others = (call for call in list(_RUNNING) if self not in (call, call.outer))
                claimed = {process for call in others for process in call.started}
                found += (child for child in watchdog.children(os.getpid(), self.since) if child not in claimed)
        watchdog.end([*found, *watchdog.marked(VARIABLE, self.mark, self.since)])

    def _children_of_its_thread(self) -> list[psutil.Process]:
        """These include those of `os.system` and multiprocessing. Only Linux lists them."""
        try:
            ids = Path(f"/proc/self/task/{self.thread_id}/children").read_text().split()
        except OSError:
            return []
        return [child for child in watchdog.children(os.getpid(), self.since) if str(child.pid) in ids]


@functools.cache
def _wrap_popen() -> None:
    start = subprocess.Popen.__init__

    @functools.wraps(start)
    def start_and_note(popen: Any, *args: Any, **kwargs: Any) -> None:
        call = _CURRENT.get()
        if call is None:
            return start(popen, *args, **kwargs)
        if kwargs.get("env") is None and len(args) <= 10:  # An environment that the caller gives stays as it is.
            kwargs["env"] = os.environ | {VARIABLE: call.mark}
        with _STARTING:
            start(popen, *args, **kwargs)
            with contextlib.suppress(psutil.Error):
                call.started.append(psutil.Process(popen.pid))

    subprocess.Popen.__init__ = start_and_note  # type: ignore[method-assign, assignment]


def _forget_the_lock() -> None:
    """In a forked child, where the thread that may have held it is gone."""
    global _STARTING
    _STARTING = threading.RLock()


os.register_at_fork(after_in_child=_forget_the_lock)
