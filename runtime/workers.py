"""Run users' calls beside the loop, each within a time limit.

All calls of one owner run on one thread, since objects such as a database's connection keep to the thread that made
them. Coroutines run on the event loop that rewards use too.
"""

import collections
import contextlib
import inspect
import queue
import threading
import time
from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from typing import Any, Generic, NamedTuple, TypeVar

from oneloop.runtime import time_limits
from oneloop.runtime.time_limits import Background, Limit, TimeLimit, call_within

Owner = TypeVar("Owner", bound=Hashable)
TICK = 0.05  # seconds between looks at the deadlines


class Stranded(RuntimeError):
    pass


class Job(NamedTuple):
    function: Callable[[], Any]  # it may return an awaitable
    limit: Limit  # it runs from when the job begins
    then: Callable[[Any], Any] = lambda value: value  # is applied to the result, on the same thread


class Outcome(NamedTuple):
    value: Any
    error: BaseException | None  # a `TimeLimit` if it was late
    seconds: float


@dataclass(eq=False)
class _Running:
    job: Job
    limit: Limit
    started: float
    is_awaiting: bool = False  # then its thread keeps the limit itself

    def run(self, on_main_thread: bool) -> Outcome:
        job, limit, value, error = self.job, self.limit, None, None
        try:
            value = call_within(limit, job.function) if on_main_thread else job.function()
            if inspect.isawaitable(value):
                self.is_awaiting = True
                if (call := Background(limit, value)).is_stranded():
                    call.cancel()
                    raise Stranded("another call blocked the event loop")
                value = call.result()
            value = job.then(value)
        except BaseException as raised:
            if on_main_thread and isinstance(raised, KeyboardInterrupt):
                raise
            error = raised
        return Outcome(value, TimeLimit(limit) if limit.has_passed else error, time.monotonic() - self.started)


class Workers(Generic[Owner]):
    """An owner has one job at a time. With `most` at 1 there are no threads, and `finished` runs the jobs."""

    def __init__(self, most: int | None) -> None:
        self.most = most
        self.waiting = collections.deque[tuple[Owner, Job]]()
        self.running: dict[Owner, _Running] = {}
        self.threads: dict[Owner, tuple[threading.Thread, queue.SimpleQueue[_Running | None]]] = {}
        self.done = queue.SimpleQueue[tuple[Owner, _Running, Outcome]]()

    @property
    def is_busy(self) -> bool:
        return bool(self.waiting or self.running)

    def submit(self, owner: Owner, job: Job) -> None:
        self.waiting.append((owner, job))
        self._start_waiting()

    def finished(self, wait: bool) -> list[tuple[Owner, Outcome]]:
        """If it may `wait`, it does so for a moment, until there is one."""
        if self.most == 1:
            jobs = [self.waiting.popleft() for _ in range(len(self.waiting))]
            return [(owner, _begun(job).run(on_main_thread=True)) for owner, job in jobs]
        outcomes: dict[Owner, Outcome] = {}
        with contextlib.suppress(queue.Empty):
            while True:
                owner, running, outcome = self.done.get(wait and not outcomes, TICK)
                if self.running.get(owner) is running:  # or it was given up
                    outcomes[owner] = outcome
        for owner, running in self.running.items():
            if owner not in outcomes and running.limit.has_passed and not running.is_awaiting:
                outcomes[owner] = Outcome(None, TimeLimit(running.limit), time.monotonic() - running.started)
                time_limits.interrupt(self.threads[owner][0])  # in a system call, that waits until it returns
                self.release(owner)
        for owner in outcomes:
            time_limits.unwatch(self.running.pop(owner).limit)
        self._start_waiting()
        return list(outcomes.items())

    def release(self, owner: Owner) -> None:
        """Let its thread end."""
        if owner in self.threads:
            self.threads.pop(owner)[1].put(None)

    def _start_waiting(self) -> None:
        while self.waiting and self.most not in (1, len(self.running)):
            self._start(*self.waiting.popleft())

    def _start(self, owner: Owner, job: Job) -> None:
        if owner not in self.threads:
            jobs = queue.SimpleQueue[_Running | None]()
            (thread := threading.Thread(target=self._serve, args=(owner, jobs), name="tool", daemon=True)).start()
            self.threads[owner] = thread, jobs
        running = self.running[owner] = _begun(job)
        time_limits.watch(running.limit)
        self.threads[owner][1].put(running)

    def _serve(self, owner: Owner, jobs: "queue.SimpleQueue[_Running | None]") -> None:
        with contextlib.suppress(TimeLimit):
            while running := jobs.get():
                self.done.put((owner, running, running.run(on_main_thread=False)))


def _begun(job: Job) -> _Running:
    return _Running(job, replace(job.limit), time.monotonic())
