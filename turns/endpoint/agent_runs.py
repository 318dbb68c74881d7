"""Runs the agent for each episode, under a key of its own and a time limit, and reports how it has ended.

A plain function or a command gets a thread. Async functions share the event loop of users' coroutines.
"""

import functools
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from oneloop.data.scoring import WHAT_A_REWARD_IS, describe_invalid_part, is_reward
from oneloop.plan.outside_agent import AGENT_KEY, AGENT_REWARD, row_for_agent
from oneloop.plan.phase_spec import PhaseSpec
from oneloop.records import Ending, ExampleState, Score
from oneloop.runtime.errors import UserError, describe_error
from oneloop.runtime.faults import time_limits
from oneloop.runtime.faults.time_limits import Limit, TimeLimitExceeded
from oneloop.runtime.faults.workers import EventLoopAbandoned, Job, JobOutcome, Workers
from oneloop.turns.endpoint.command import CommandFailed, run_command
from oneloop.turns.endpoint.histories import Histories
from oneloop.turns.endpoint.server import Server, Session

MAX_NOTES = 16  # of one episode
UNLIMITED = 1 << 62
MAX_RESTARTS = 8  # how often an episode begins again, because other agents have blocked the event loop
BLOCKED_LOOP_NOTE = "note: an async agent has blocked the event loop, so the other episodes on that loop began again."
NO_REWARD_NOTE = "warning: task.agent has given no reward, and there are no task.rewards, so that episode is ungraded."


@dataclass(eq=False)
class AgentRun:
    """One episode of the agent: its conversations, and how it has ended."""

    session: Session
    histories: Histories
    base_url: str
    restarts: int
    score: Score | None = None  # what the agent has returned
    failure: str | None = None  # how it has failed, in words that follow "task.agent"
    limit_reached: Ending | None = None  # why its latest request was refused, if for `turns` or `context`
    notes: dict[object, None] = field(default_factory=dict)  # an ordered set

    def note(self, line: object) -> None:
        """Keep a line for the console. Rank 0 prints it once, when the ranks have exchanged their episodes."""
        if len(self.notes) < MAX_NOTES:
            self.notes[line] = None


class AgentRuns:
    """The episodes of one task's agent on this rank, from when they are queued until the agent has returned."""

    def __init__(self, spec: PhaseSpec, server: Server) -> None:
        assert spec.outside_agent
        self.spec = spec
        self.agent = spec.outside_agent
        self.server = server
        self.workers = Workers[Session](UNLIMITED)
        self.queued = deque[ExampleState]()
        self.running: dict[Session, AgentRun] = {}
        time_limits.start_watchdog()

    def start(self, episodes: Sequence[ExampleState]) -> None:
        """Start the agent on these episodes, or queue those for which `task.agent.concurrency` has no room."""
        self.queued += episodes
        while self.queued and len(self.running) < (self.agent.concurrency or UNLIMITED):
            self._start_run(self.queued.popleft(), restarts=0)

    def poll(self) -> tuple[list[AgentRun], list[AgentRun]]:
        """Return the runs that have ended, and those that have been replaced by a new start. Their keys are now dead.

        Raises `UserError` if an agent has raised one, or has returned something that is no reward.
        """
        ended, replaced = [], []
        for session, outcome in self.workers.poll(wait=False):
            run = self.running.pop(session)
            self.server.sessions.pop(session.key, None)
            self.workers.release(session)
            if outcome.was_held_up and not run.failure and run.restarts < MAX_RESTARTS:
                replaced.append(run)
                if run.base_url == self.server.base_url:
                    # A client that episodes share must not reuse the connections that belong to the abandoned loop.
                    self.server.open_port()
                self._start_run(session.episode, run.restarts + 1).note(BLOCKED_LOOP_NOTE)
            else:
                self._record_outcome(run, outcome)
                ended.append(run)
        if ended:
            self.start(())
        return ended, replaced

    def stop_all(self) -> None:
        """Interrupt or cancel the agents that are running, and kill the processes that they have started."""
        self.queued.clear()
        for session in self.running:
            self.workers.set_time_left(session, 0)
        while self.workers.is_busy:
            for session, _ in self.workers.poll(wait=True):
                self.workers.release(session)
        self.running.clear()

    def _start_run(self, episode: ExampleState, restarts: int) -> AgentRun:
        """Give the episode a new key, and call the agent. Its clock stands still while it waits for the model."""
        config = self.agent.config

        def on_waiting(is_waiting: bool) -> None:
            self.workers.set_time_left(session, None if is_waiting else config.timeout_seconds)

        def on_flood() -> None:
            run.failure = f"made {session.unanswered} requests that got no reply of the model, and was stopped."
            self.workers.set_time_left(session, 0)

        session = Session(episode, on_waiting, on_flood)
        run = AgentRun(session, Histories(self.spec, episode), self.server.base_url, restarts)
        self.running[session] = run
        self.server.sessions[session.key] = session

        arguments = (
            row_for_agent(episode.example, self.spec.chat),
            run.base_url,
            session.key,
            self.server.model,
        )
        call: Callable[[], Any]
        if config.command:
            call = functools.partial(run_command, config.command, *arguments)
        else:
            call = self.agent.bind(*arguments)
        self.workers.submit(
            session, Job(call, Limit(config.timeout_seconds, "task", f"{AGENT_KEY} {self._timeout_failure}"))
        )
        return run

    @property
    def _timeout_failure(self) -> str:
        """The `failure` of an agent that has passed its time limit."""
        seconds = self.agent.config.timeout_seconds or 0
        return f"neither called the model nor returned for {seconds:g} s ({AGENT_KEY}.timeout_seconds)."

    def _record_outcome(self, run: AgentRun, outcome: JobOutcome) -> None:
        """Store the agent's reward or its failure in the run."""
        error = outcome.error
        if isinstance(error, UserError):
            raise error
        if run.failure:  # It has flooded the endpoint, which may have begun at a limit.
            run.limit_reached = None
        elif isinstance(error, TimeLimitExceeded):
            run.failure = self._timeout_failure
        elif isinstance(error, EventLoopAbandoned):
            run.failure = "blocked the event loop. An async function must await what takes long."
        elif isinstance(error, CommandFailed):
            run.failure = str(error)
        elif error:
            run.failure = f"raised {describe_error(error, self.agent.file)}"
        elif not run.histories.turns:
            run.failure = "returned without a reply of the model. It must use the endpoint that it is given."
        if not error:
            run.score = _as_score(outcome.value)
            if run.score is None and not self.spec.task.has_rewards:
                run.note(NO_REWARD_NOTE)


def _as_score(value: Any) -> Score | None:
    """Return what an agent has returned as a `Score`, or None. Raises `UserError` if it is no valid reward."""
    if isinstance(value, Score):
        invalid_part = describe_invalid_part(value)
        if invalid_part:
            raise UserError(f"{AGENT_KEY} returned {invalid_part} in a Score.")
        return value
    if value is None:
        return None
    if not is_reward(value):
        raise UserError(f"{AGENT_KEY} returned {value!r:.80}. {WHAT_A_REWARD_IS}. None leaves it to task.rewards.")
    return Score(float(value), {AGENT_REWARD: float(value)})
