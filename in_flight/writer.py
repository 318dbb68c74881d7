"""One rank's part in a partial rollout: it has the engine write its drafts, and a task or tools respond to episodes."""

import time
from collections.abc import Collection, Sequence

from oneloop.engines.engine import Completion, Stream
from oneloop.in_flight.drafts import Draft
from oneloop.in_flight.pool import PackedDraft
from oneloop.records import ExampleState, TrainerState
from oneloop.rollout import Rollout, training_sampling
from oneloop.runtime.task_names import naming_task
from oneloop.turns.episodes import start_endpoint
from oneloop.turns.paused_turns import add_stretch
from oneloop.turns.responder import Ready
from oneloop.turns.task_turns import TaskTurns
from oneloop.turns.tool_turns import ToolTurns

# A draft's key, whether it is finished, and its packed form. That is None if it is tied to this rank.
DraftNews = tuple[int, bool, PackedDraft | None]


class Writer:
    """Holds this rank's drafts. Only episodes with a live environment or an agent stay in it between steps."""

    stream: Stream  # the engine's. It is set only within a step.

    def __init__(self, rollout: Rollout) -> None:
        """Set up a responder for each task that has episodes. The dicts of tasks are keyed by their names in a mix."""
        specs = rollout.spec.task_specs
        self.network = rollout.agents.network
        self.timer = rollout.timer
        self.sampling = {spec.task_name: training_sampling(spec) for spec in specs}
        self.tools = {spec.task_name: ToolTurns(spec, self.timer) for spec in specs if spec.toolbox}
        self.task_turns = {
            spec.task_name: TaskTurns(spec, self.timer, is_scored=spec.has_rewards, on_all_ranks=False)
            for spec in specs
            if spec.mode == "episodes" and spec.has_task_turns
        }
        self.agent_turns = {
            spec.task_name: start_endpoint(spec, self.network, rollout.engine, self.timer, training_sampling(spec))
            for spec in specs
            if spec.outside_agent
        }
        self.drafts: dict[int, Draft] = {}  # by key
        self.by_state: dict[ExampleState, Draft] = {}
        self.unsent: dict[int, Draft] = {}  # those whose turn waits to be submitted to the engine
        self.in_engine: set[int] = set()
        self.waiting_for_task: list[Draft] = []  # those whose finished turn their task has not scored yet
        self.newly_finished: list[Draft] = []
        self.tokens_written = 0

    def begin_step(self, stream: Stream, trainer_state: TrainerState) -> None:
        """Take the engine's stream for a new step, in which the drafts that have stayed here go on."""
        self.stream = stream
        self.tokens_written = 0
        for agent_turns in self.agent_turns.values():
            agent_turns.tokens_written = 0
        for draft in self.drafts.values():
            draft.set_trainer_state(trainer_state)

    def end_step(self) -> int:
        """Let go of the engine's stream, which frees its KV cache, and return how many tokens the step has written."""
        del self.stream
        return self.tokens_written + sum(agent_turns.tokens_written for agent_turns in self.agent_turns.values())

    def add(self, drafts: Sequence[Draft]) -> None:
        """Take over these drafts. New episodes are started, which makes their environments."""
        new_episodes: dict[str | None, list[ExampleState]] = {}
        for draft in drafts:
            self.drafts[draft.key] = draft
            self.by_state[draft.state] = draft
            if not draft.turn:
                new_episodes.setdefault(draft.spec.task_name, []).append(draft.state)
                continue
            self.unsent[draft.key] = draft
            if draft.played:
                self.tools[draft.spec.task_name].take_over(draft.state, draft.played, draft.turn)

        for name, episodes in new_episodes.items():
            with naming_task(name):
                if name in self.task_turns:
                    self._queue_turns(self.task_turns[name].begin(episodes))
                elif name in self.agent_turns:
                    self.agent_turns[name].start(episodes)
                else:
                    self.tools[name].start(episodes)
                    for episode in episodes:
                        self.by_state[episode].played = self.tools[name].played[episode]

    def write(self, iterations: int, seconds: float) -> float:
        """Alternate between `iterations` of the engine and the responses to finished turns, until `seconds` are over.

        That happens at least once. Returns the seconds that the slowest round took.
        """
        end_time = time.monotonic() + seconds
        slowest = 0.0
        while True:
            start_time = time.monotonic()
            self._respond(self._decode(iterations))
            self._poll_agents()
            slowest = max(slowest, time.monotonic() - start_time)
            agents_are_busy = any(agent_turns.is_busy for agent_turns in self.agent_turns.values())
            if time.monotonic() >= end_time or not (self._engine_has_work or self._tools_are_busy or agents_are_busy):
                return slowest

    def count_task_turns(self) -> tuple[int, int]:
        """Return how many episodes wait for their task to score a turn, and how many such episodes are writing one."""
        if not self.task_turns:
            return 0, 0
        being_written = [self.drafts[key] for key in (*self.unsent, *self.in_engine)]
        return len(self.waiting_for_task), sum(draft.spec.task_name in self.task_turns for draft in being_written)

    def score_task_turns(self) -> None:
        """Have each task score the turns that wait for it in one call, and queue the next turns of those episodes."""
        waiting, self.waiting_for_task = self.waiting_for_task, []
        if waiting:
            self.finish_tool_calls()  # No tool of a mix's other tasks runs beside a reward function.
        for name, task_turns in self.task_turns.items():
            episodes = [draft.state for draft in waiting if draft.spec.task_name == name]
            if episodes:
                with naming_task(name):
                    self._queue_turns(task_turns.respond(episodes, wait=False))
                self.newly_finished += [self.by_state[episode] for episode in episodes if episode.ended]

    def movable_queued_keys(self) -> list[int]:
        """Return the keys of the drafts that wait in the engine's queue, and could go to another rank."""
        keys = self.stream.queued_keys() if self.in_engine else []
        return [key for key in keys if key in self.in_engine and not self.drafts[key].is_tied_to_rank]

    def take_finished(self) -> list[DraftNews]:
        """Return the news of the drafts that have finished since the last call, and let go of those that are packed."""
        finished, self.newly_finished = self.newly_finished, []
        if finished:
            self.stream.pause({draft.key for draft in finished})  # This frees any KV cache that is kept for a turn.
        news: list[DraftNews] = []
        for draft in finished:
            if draft.is_tied_to_rank:  # The reward functions still have to see it.
                news.append((draft.key, True, None))
            else:
                news.append((draft.key, True, draft.pack()))
                self.release(draft)
        return news

    def pause(self, keys: Collection[int]) -> list[DraftNews]:
        """Stop writing those of these drafts that are here, and return the news of them and of any finished drafts.

        Running tool calls are waited for, and finished turns are scored. After that, each unfinished draft is
        between two tokens of a turn.
        """
        drafts = [draft for key, draft in self.drafts.items() if key in keys]
        if not drafts:
            return self.take_finished()
        for name in {draft.spec.task_name for draft in drafts if draft.spec.outside_agent}:
            self.agent_turns[name].pause(self.stream)
        answered = []
        for key, completion in self.stream.pause({draft.key for draft in drafts}).items():
            self.in_engine.remove(key)
            if self._add_tokens(self.drafts[key], completion):
                self.drafts[key].finish_turn()
                answered.append(self.drafts[key])
            else:
                self.unsent[key] = self.drafts[key]
        self._respond(answered)
        self.finish_tool_calls()
        self.score_task_turns()

        news = self.take_finished()
        for draft in drafts:
            if draft.turn and not draft.is_tied_to_rank:
                news.append((draft.key, False, draft.pack()))
                self.release(draft)
        return news

    def finish_tool_calls(self) -> None:
        """Wait until no call of a tool or an environment is running or queued."""
        while self._tools_are_busy:
            self._respond([], waits=True)

    def release(self, draft: Draft) -> None:
        """Let go of a draft. Any environment of its is closed, at the latest by `finish_tool_calls`."""
        del self.drafts[draft.key]
        del self.by_state[draft.state]
        self.unsent.pop(draft.key, None)
        if draft.played:
            self.tools[draft.spec.task_name].release(draft.state)

    def close(self) -> None:
        """Abandon any running tool calls and agents, and close all environments. Nothing can be written after this."""
        while self.agent_turns:
            _, agent_turns = self.agent_turns.popitem()
            agent_turns.close()
        while self.tools:
            _, tools = self.tools.popitem()
            tools.environments.close_all()

    @property
    def _tools_are_busy(self) -> bool:
        """Whether any call of a tool or an environment is running or queued."""
        return any(tools.is_busy for tools in self.tools.values())

    @property
    def _engine_has_work(self) -> bool:
        """Whether the engine is writing any turn, or a draft has one for it."""
        return bool(self.unsent or self.in_engine) or any(turns.in_engine for turns in self.agent_turns.values())

    def _decode(self, iterations: int) -> list[Draft]:
        """Submit the unsent turns, run the engine for so many iterations, and return the drafts whose turn is over."""
        requests = {key: draft.request(self.sampling[draft.spec.task_name]) for key, draft in self.unsent.items()}
        self.in_engine.update(requests)
        self.unsent = {}
        for agent_turns in self.agent_turns.values():
            requests |= agent_turns.take_requests()
        answered = []
        with self.timer("sample"):
            for _ in range(iterations):
                if not self._engine_has_work:
                    break
                finished = self.stream(requests)
                for agent_turns in self.agent_turns.values():
                    finished = agent_turns.answer(finished)
                for key, completion in finished.items():
                    self.in_engine.remove(key)
                    self._add_tokens(self.drafts[key], completion)
                    self.drafts[key].finish_turn()
                    answered.append(self.drafts[key])
                requests = {}
        return answered

    def _add_tokens(self, draft: Draft, completion: Completion) -> bool:
        """Append the engine's tokens to the draft's turn. Returns whether a stop string spans the last pause."""
        assert draft.turn
        self.tokens_written -= draft.turn.length
        draft.turn, has_stopped = add_stretch(draft.turn, completion, self.network, self.sampling[draft.spec.task_name])
        self.tokens_written += draft.turn.length
        return has_stopped

    def _respond(self, answered: Sequence[Draft], waits: bool = False) -> None:
        """Pass these drafts' new turns on to their tools or tasks. Queue any next turns, and note what has finished.

        With `waits`, or if the engine has nothing to do, this blocks briefly for a tool call that is running.
        """
        self.newly_finished += [draft for draft in answered if draft.spec.mode == "plain"]
        self.waiting_for_task += [draft for draft in answered if draft.spec.task_name in self.task_turns]
        for name, tools in self.tools.items():
            episodes = [draft.state for draft in answered if draft.spec.task_name == name]
            with naming_task(name):
                if not episodes and tools.is_busy and (waits or not self._engine_has_work):
                    tools.wait_briefly()
                self._queue_turns(tools.respond(episodes, wait=False))
            self.newly_finished += [self.by_state[episode] for episode in tools.take_ended()]

    def _poll_agents(self) -> None:
        """Take in the agents' new requests, and note the episodes that have ended. An idle engine waits briefly."""
        for name, agent_turns in self.agent_turns.items():
            with naming_task(name):
                ended = agent_turns.poll(self.stream, wait=agent_turns.is_busy and not self._engine_has_work)
            self.newly_finished += [self.by_state[episode] for episode in ended]

    def _queue_turns(self, ready: Ready) -> None:
        """Give each of these episodes its next turn, which the next call of the engine will get."""
        for episode, (turn,) in ready:
            draft = self.by_state[episode]
            draft.turn = turn
            self.unsent[draft.key] = draft
