"""Find the processes that one call of a user's function has started, while other calls run beside it.

The system only knows which process started which. So `subprocess.Popen`, which `subprocess.run` and asyncio use too,
is wrapped to note the call that it runs in.
"""

import collections
import contextlib
import functools
import itertools
import os
import subprocess
import threading
from collections.abc import Collection, Iterator
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import psutil

from oneloop.runtime import watchdog

VARIABLE = "ONELOOP_STARTED_BY_CALL"  # A process keeps it when its parent ends, as after `command &` in a shell.
_CURRENT = ContextVar[tuple["CallProcesses", ...]]("current calls", default=())
_NUMBERS = itertools.count()
_CLAIMED = collections.deque[psutil.Process](maxlen=4096)  # the latest processes that any call has started
_STARTING = threading.RLock()  # held from a process's start until its call has noted it


class CallProcesses:
    """Made when the call begins."""

    def __init__(self) -> None:
        self.since, self.mark = watchdog.uptime(), f"{os.getpid()}-{next(_NUMBERS)}"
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
