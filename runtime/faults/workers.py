"""Run users' calls beside the loop, each within a time limit.

A plain call may redirect `stdout`, change the working directory or set a global, so by default plain calls run one
at a time, on the main thread. Where they may run at once, all calls of one owner run on one thread, since objects such
as a database's connection keep to the thread that made them. Coroutines run on the event loop that rewards use too.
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

from oneloop.runtime.faults import async_calls, time_limits
from oneloop.runtime.faults.async_calls import Background
from oneloop.runtime.faults.time_limits import Limit, TimeLimit, call_within, children_of_thread

Owner = TypeVar("Owner", bound=Hashable)
TICK = 0.05  # seconds between looks at the deadlines


class Stranded(RuntimeError):
    pass


class Job(NamedTuple):
    function: Callable[[], Any]  # it may return an awaitable
    limit: Limit  # it runs from when the job begins
    then: Callable[[Any], Any] = lambda value: value  # is applied to the result, on the same thread
    safe_at_once: int | None = None  # for a function that shares no state: how many of its calls may run at once


class Outcome(NamedTuple):
    value: Any
    error: BaseException | None  # a `TimeLimit` if it was late
    seconds: float


@dataclass(eq=False)
class _Running:
    job: Job
    limit: Limit
    started: float
    awaitable: Any = None  # Once it has one, its thread keeps the limit itself.

    def call_on_main_thread(self) -> Outcome | None:
        """None if the function has returned an awaitable, which `run_on_thread` then waits for."""
        try:
            self.limit.processes.take_this_thread(children_of_thread(threading.get_native_id()))
            value = call_within(self.limit, self.job.function)
            if inspect.isawaitable(value):
                self.awaitable = value
                return None
            return self._outcome(self.job.then(value), None)
        except KeyboardInterrupt:
            raise
        except BaseException as error:
            return self._outcome(None, error)

    def run_on_thread(self, older_ids: list[int]) -> Outcome:
        try:
            self.limit.processes.take_this_thread(older_ids)
            with self.limit.processes.noting():
                value = self.job.function() if self.awaitable is None else self.awaitable
            if inspect.isawaitable(value):
                self.awaitable, call = value, Background(self.limit, value)
                if call.is_stranded():
                    call.cancel()
                    raise Stranded("another call blocked the event loop")
                value = call.result()
            return self._outcome(self.job.then(value), None)
        except BaseException as error:
            return self._outcome(None, error)

    def _outcome(self, value: Any, error: BaseException | None) -> Outcome:
        error = TimeLimit(self.limit) if self.limit.has_passed else error
        return Outcome(value, error, time.monotonic() - self.started)


class Workers(Generic[Owner]):
    """An owner has one job at a time. `most` is rollout.tool_concurrency: above 1, plain calls run on threads too."""

    def __init__(self, most: int | None) -> None:
        self.most = most
        self.waiting = collections.deque[tuple[Owner, Job]]()
        self.running: dict[Owner, _Running] = {}  # on threads
        self.threads: dict[Owner, tuple[threading.Thread, queue.SimpleQueue[_Running | None]]] = {}
        self.done = queue.SimpleQueue[tuple[Owner, _Running, Outcome]]()

    @property
    def is_busy(self) -> bool:
        return bool(self.waiting or self.running)

    def submit(self, owner: Owner, job: Job) -> None:
        self.waiting.append((owner, job))
        if not self._needs_main_thread(job) and self._has_room_for(job):
            self._start_on_thread(owner, _begun(self.waiting.pop()[1], owns_processes=False))

    def finished(self, wait: bool) -> list[tuple[Owner, Outcome]]:
        """Runs the jobs that need the main thread. If it may `wait`, it does so for a moment, until one has ended."""
        outcomes = self._start_waiting()
        on_threads: dict[Owner, Outcome] = {}
        with contextlib.suppress(queue.Empty):
            while self.running:
                owner, running, outcome = self.done.get(wait and not (outcomes or on_threads), TICK)
                if self.running.get(owner) is running:  # or it was given up
                    on_threads[owner] = outcome
        for owner, running in self.running.items():
            if owner not in on_threads and running.limit.has_passed and running.awaitable is None:
                on_threads[owner] = Outcome(None, TimeLimit(running.limit), time.monotonic() - running.started)
                self._abandon(owner)
        for owner, outcome in on_threads.items():
            limit = self.running.pop(owner).limit
            time_limits.unwatch(limit)
            if isinstance(outcome.error, TimeLimit | Stranded):
                limit.end_processes()
        return list((outcomes | on_threads | self._start_waiting(on_main_thread=False)).items())

    def release(self, owner: Owner) -> None:
        """Let its thread end."""
        if owner in self.threads:
            self.threads.pop(owner)[1].put(None)

    def give_up(self) -> None:
        """Forget all jobs, and interrupt those that are running."""
        self.waiting.clear()
        for owner in self.running:
            self._abandon(owner)
        while self.running:
            limit = self.running.popitem()[1].limit
            time_limits.unwatch(limit)
            limit.end_processes()

    def _abandon(self, owner: Owner) -> None:
        async_calls.interrupt(self.threads[owner][0])  # in a system call, that waits until it returns
        self.release(owner)

    def _needs_main_thread(self, job: Job) -> bool:
        return self.most == 1 or (self.most is None and job.safe_at_once is None)

    def _has_room_for(self, job: Job) -> bool:
        if self.most is not None and len(self.running) >= self.most:
            return False
        if job.safe_at_once is None:
            return True
        return sum(other.job.safe_at_once is not None for other in self.running.values()) < job.safe_at_once

    def _start_waiting(self, on_main_thread: bool = True) -> dict[Owner, Outcome]:
        """Returns the outcomes of the jobs that ran to their end on the main thread."""
        outcomes = {}
        for _ in range(len(self.waiting)):
            owner, job = self.waiting.popleft()
            needs_main_thread = self._needs_main_thread(job)
            if not self._has_room_for(job) or (needs_main_thread and not on_main_thread):
                self.waiting.append((owner, job))
                continue
            running = _begun(job, owns_processes=needs_main_thread)
            outcome = running.call_on_main_thread() if needs_main_thread else None
            if outcome:
                outcomes[owner] = outcome
            else:
                running.limit.owns_processes = False  # From now on, other calls run beside it.
                self._start_on_thread(owner, running)
        return outcomes

    def _start_on_thread(self, owner: Owner, running: _Running) -> None:
        if owner not in self.threads:
            jobs = queue.SimpleQueue[_Running | None]()
            (thread := threading.Thread(target=self._serve, args=(owner, jobs), name="tool", daemon=True)).start()
            self.threads[owner] = thread, jobs
        self.running[owner] = running
        time_limits.watch(running.limit)
        self.threads[owner][1].put(running)

    def _serve(self, owner: Owner, jobs: "queue.SimpleQueue[_Running | None]") -> None:
        children: list[int] = []
        with contextlib.suppress(TimeLimit):
            while running := jobs.get():
                outcome = running.run_on_thread(older_ids=children)
                self.done.put((owner, running, outcome))
                if isinstance(outcome.error, TimeLimit):
                    running.limit.end_processes()  # Once this thread has ended, nothing tells which they are.
                children = children_of_thread(threading.get_native_id())


def _begun(job: Job, owns_processes: bool) -> _Running:
    return _Running(job, replace(job.limit, owns_processes=owns_processes), time.monotonic())
