"""Schedule the calls of users' tools and environments during a rollout, each under a time limit.

A plain (not async) call may redirect `stdout`, change the working directory or set a global, so by default plain calls
run one at a time, on the main thread. Where they may run concurrently, all calls of one owner, such as an episode, run
on one thread, since objects such as a database connection work only on the thread that made them. Coroutines run on the
event loop that rewards use too.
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
from oneloop.runtime.faults.async_calls import BackgroundCall
from oneloop.runtime.faults.time_limits import Limit, TimeLimitExceeded, call_within, children_of_thread

Owner = TypeVar("Owner", bound=Hashable)
POLL_SECONDS = 0.05  # the time between two checks of the deadlines


class EventLoopAbandoned(RuntimeError):
    """An async call can never finish, because another call blocked their event loop and the loop was abandoned."""


class Job(NamedTuple):
    """A call of a user's function that `Workers` is to make."""

    function: Callable[[], Any]  # It may return an awaitable, which is then awaited.
    limit: Limit  # Its clock is restarted when the job begins, so time in the queue does not count.
    then: Callable[[Any], Any] = lambda value: value  # This is applied to the result, on the same thread.
    safe_at_once: int | None = None  # for a function that shares no state: how many of its calls may run concurrently


class JobOutcome(NamedTuple):
    """How a job ended: its value or its exception, and how long it took."""

    value: Any
    error: BaseException | None  # a `TimeLimitExceeded` if the job passed its deadline
    seconds: float
    was_held_up: bool = False  # whether it has failed on an event loop that another call has blocked


@dataclass(eq=False)
class _RunningJob:
    """A job that has begun, with the limit whose clock started then."""

    job: Job
    limit: Limit
    start_time: float
    awaitable: Any = None  # Once the function has returned an awaitable, the job's thread enforces the limit itself.
    background_call: BackgroundCall | None = None

    def call_on_main_thread(self) -> JobOutcome | None:
        """Call the job's function under its time limit, apply `job.then` to the result, and return the outcome.

        Any exception but Ctrl-C goes into the outcome. If the function returns an awaitable, that is stored for a
        worker thread to await, and the result is None.
        """
        try:
            self.limit.processes.claim_current_thread(children_of_thread(threading.get_native_id()))
            value = call_within(self.limit, self.job.function)
            if inspect.isawaitable(value):
                self.awaitable = value
                return None
            return self.outcome(self.job.then(value), None)
        except KeyboardInterrupt:
            raise
        except BaseException as error:
            return self.outcome(None, error)

    def run_on_thread(self, earlier_pids: list[int]) -> JobOutcome:
        """Call the job's function on this worker thread, apply `job.then` to the result, and return the outcome.

        An awaitable result is first awaited on the shared event loop. If the main thread has already called the
        function, only its stored awaitable is awaited. Any exception goes into the outcome. `earlier_pids` are the
        child processes that the thread already has, which a timeout must not kill.
        """
        try:
            self.limit.processes.claim_current_thread(earlier_pids)
            with self.limit.processes.tracking():
                value = self.job.function() if self.awaitable is None else self.awaitable
            if inspect.isawaitable(value):
                call = self.background_call = BackgroundCall(self.limit, value)
                self.awaitable = value
                if not call.wait_while_loop_lives():
                    call.cancel()
                    raise EventLoopAbandoned("another call blocked the event loop")
                value = call.result()
            return self.outcome(self.job.then(value), None)
        except BaseException as error:
            return self.outcome(None, error)

    def outcome(self, value: Any, error: BaseException | None) -> JobOutcome:
        """Return a `JobOutcome` with this value, this error and the seconds since the job began.

        Past the job's deadline, the outcome's error is `TimeLimitExceeded`, even if `error` is None.
        """
        if self.limit.has_passed:
            error = TimeLimitExceeded(self.limit)
        was_held_up = bool(error and self.background_call and self.background_call.was_held_up)
        return JobOutcome(value, error, time.monotonic() - self.start_time, was_held_up)


class _WorkerThread(NamedTuple):
    """The thread that runs one owner's jobs, and its queue. None in the queue ends the thread."""

    thread: threading.Thread
    jobs: queue.SimpleQueue[_RunningJob | None]


class Workers(Generic[Owner]):
    """Runs jobs on the main thread or on one thread for each owner. An owner may have one job at a time.

    `concurrency` is `rollout.tool_concurrency`, the most jobs that may run at once. Above 1, plain calls run on threads
    too. With None, only async calls and jobs that are `safe_at_once` run concurrently.
    """

    def __init__(self, concurrency: int | None) -> None:
        """Set up an empty scheduler for calls of users' tools and environments, of which `concurrency` may run at once.

        With None, plain calls run one at a time on the main thread, and only async calls and those that are marked as
        safe run concurrently.
        """
        self.concurrency = concurrency
        self.waiting = collections.deque[tuple[Owner, Job]]()
        self.running: dict[Owner, _RunningJob] = {}  # only the jobs that run on worker threads
        self.threads: dict[Owner, _WorkerThread] = {}
        self.results = queue.SimpleQueue[tuple[Owner, _RunningJob, JobOutcome]]()  # The worker threads fill this.

    @property
    def is_busy(self) -> bool:
        """Whether any job is waiting or running."""
        return bool(self.waiting or self.running)

    def submit(self, owner: Owner, job: Job) -> None:
        """Start the job (a call of a user's function) on the thread of its owner, such as an episode, or queue it.

        The job is queued for `poll` if it needs the main thread, or if too many jobs are running.
        """
        if not self._needs_main_thread(job) and self._has_room_for(job):
            self._start_on_thread(owner, _start_clock(job, owns_processes=False))
        else:
            self.waiting.append((owner, job))

    def poll(self, wait: bool) -> list[tuple[Owner, JobOutcome]]:
        """Run or start the queued jobs, and return (owner, outcome) for each job that has ended or timed out.

        A job that needs the main thread runs inside this call. A timed-out job's subprocesses are killed, and its
        thread, if still busy, is interrupted and abandoned. With `wait`, and no outcome so far, this blocks for up to
        0.05 seconds until a job ends.
        """
        main_thread_outcomes = self._start_waiting_jobs()
        thread_outcomes = self._collect_from_threads(wait=wait and not main_thread_outcomes)
        for owner, running in self.running.items():
            if owner not in thread_outcomes and running.limit.has_passed and running.awaitable is None:
                thread_outcomes[owner] = running.outcome(None, TimeLimitExceeded(running.limit))
                self._abandon_thread(owner)
        for owner, outcome in thread_outcomes.items():
            limit = self.running.pop(owner).limit
            time_limits.stop_watching(limit)
            if isinstance(outcome.error, TimeLimitExceeded | EventLoopAbandoned):
                limit.kill_processes()
        self._start_waiting_jobs(may_use_main_thread=False)  # The jobs that have ended have made room.
        return list((main_thread_outcomes | thread_outcomes).items())

    def set_time_left(self, owner: Owner, seconds: float | None) -> None:
        """Move the deadline of this owner's running job to so many seconds from now. With None, it has no deadline.

        A deadline that has passed stays. Any thread may call this.
        """
        running = self.running.get(owner)
        if running and not running.limit.has_passed:
            time_limits.move_deadline(running.limit, seconds)

    def release(self, owner: Owner) -> None:
        """Forget any worker thread of this owner, such as an episode, and let it end after its current job."""
        if owner in self.threads:
            self.threads.pop(owner).jobs.put(None)

    def give_up(self) -> None:
        """Drop all waiting jobs, interrupt the running ones, and kill the processes that those have started."""
        self.waiting.clear()
        for owner in self.running:
            self._abandon_thread(owner)
        while self.running:
            _, running = self.running.popitem()
            time_limits.stop_watching(running.limit)
            running.limit.kill_processes()

    def _collect_from_threads(self, wait: bool) -> dict[Owner, JobOutcome]:
        """Take the finished jobs' outcomes from the worker threads' queue, and return them by the jobs' owners.

        Outcomes of abandoned jobs are dropped. With `wait`, block briefly for the first outcome.
        """
        outcomes: dict[Owner, JobOutcome] = {}
        with contextlib.suppress(queue.Empty):
            while self.running:
                owner, running, outcome = self.results.get(block=wait and not outcomes, timeout=POLL_SECONDS)
                if self.running.get(owner) is running:  # Otherwise the job has been abandoned.
                    outcomes[owner] = outcome
        return outcomes

    def _abandon_thread(self, owner: Owner) -> None:
        """Raise `TimeLimitExceeded` in the worker thread that runs this owner's jobs, tell it to end, and forget it.

        A thread in a system call gets the exception when that call returns.
        """
        async_calls.interrupt(self.threads[owner].thread)
        self.release(owner)

    def _needs_main_thread(self, job: Job) -> bool:
        """Whether the job, a call of a user's function, must run on the main thread.

        With `concurrency` 1 every job must, and above 1 none must. With None, a job must unless its function declares
        how many of its calls may run in parallel (`safe_at_once`).
        """
        return self.concurrency == 1 or (self.concurrency is None and job.safe_at_once is None)

    def _has_room_for(self, job: Job) -> bool:
        """Whether the job, a call of a user's function, may start now: fewer than `concurrency` jobs are running.

        A function may also declare how many of its calls can run in parallel (`safe_at_once`). Then the running jobs of
        all such functions together must be fewer than that number. None means no limit.
        """
        if self.concurrency is not None and len(self.running) >= self.concurrency:
            return False
        if job.safe_at_once is None:
            return True
        num_running = sum(running.job.safe_at_once is not None for running in self.running.values())
        return num_running < job.safe_at_once

    def _start_waiting_jobs(self, may_use_main_thread: bool = True) -> dict[Owner, JobOutcome]:
        """Start each queued job that the concurrency limits allow, and return the main-thread jobs' outcomes by owner.

        A job that needs the main thread runs inside this call, or stays queued without `may_use_main_thread`. Any other
        job, and any awaitable that a main-thread job returns, goes to its owner's worker thread.
        """
        outcomes = {}
        for _ in range(len(self.waiting)):
            owner, job = self.waiting.popleft()
            needs_main_thread = self._needs_main_thread(job)
            if not self._has_room_for(job) or (needs_main_thread and not may_use_main_thread):
                self.waiting.append((owner, job))
                continue
            running = _start_clock(job, owns_processes=needs_main_thread)
            outcome = running.call_on_main_thread() if needs_main_thread else None
            if outcome is not None:
                outcomes[owner] = outcome
            else:
                running.limit.owns_processes = False  # From now on, other calls run beside this one.
                self._start_on_thread(owner, running)
        return outcomes

    def _start_on_thread(self, owner: Owner, running: _RunningJob) -> None:
        """Hand the job to the worker thread of its owner, such as an episode, and start that thread if there is none.

        The job is recorded as running, and its time limit is registered with the watchdog process.
        """
        if owner not in self.threads:
            jobs = queue.SimpleQueue[_RunningJob | None]()
            thread = threading.Thread(target=self._run_jobs, args=(owner, jobs), name="tool", daemon=True)
            thread.start()
            self.threads[owner] = _WorkerThread(thread, jobs)
        self.running[owner] = running
        time_limits.start_watching(running.limit)
        self.threads[owner].jobs.put(running)

    def _run_jobs(self, owner: Owner, jobs: queue.SimpleQueue[_RunningJob | None]) -> None:
        """Run the jobs from the queue in turn on this worker thread, and put each outcome in `self.results`.

        A timed-out job's subprocesses are killed. The loop ends at a None in the queue, or when it is interrupted.
        """
        child_pids: list[int] = []
        with contextlib.suppress(TimeLimitExceeded):
            while running := jobs.get():
                outcome = running.run_on_thread(earlier_pids=child_pids)
                self.results.put((owner, running, outcome))
                if isinstance(outcome.error, TimeLimitExceeded):
                    # Once this thread has ended, nothing tells which processes it started.
                    running.limit.kill_processes()
                child_pids = children_of_thread(threading.get_native_id())


def _start_clock(job: Job, owns_processes: bool) -> _RunningJob:
    """Wrap the job as a `_RunningJob`, with a copy of its time limit that counts from now. The job is not yet called.

    With `owns_processes`, a timeout also kills new child processes that no call has recorded as its own.
    """
    return _RunningJob(job, replace(job.limit, owns_processes=owns_processes), time.monotonic())
