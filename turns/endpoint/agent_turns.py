"""The main thread's part in an agent's episodes: its requests go to the engine, and the replies go back to it."""

import contextlib
import itertools
import queue
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

from oneloop.engines.engine import Completion, Request, Sampling, Stream
from oneloop.models.network import Network
from oneloop.plan.phase_spec import PhaseSpec
from oneloop.records import ExampleState, Sample
from oneloop.runtime.errors import UserError
from oneloop.runtime.logs.metrics import Stopwatch
from oneloop.turns.endpoint.agent_runs import AgentRun, AgentRuns
from oneloop.turns.endpoint.agent_scores import score_runs
from oneloop.turns.endpoint.engine_keys import EngineKeys
from oneloop.turns.endpoint.histories import Turn
from oneloop.turns.endpoint.openai_format import ApiError, ChatRequest, Reply
from oneloop.turns.endpoint.replies import check_tools_can_be_served, read_reply
from oneloop.turns.endpoint.server import ModelCall, Server, dead_key_error
from oneloop.turns.paused_turns import add_stretch, request_for_rest

MODEL_NAME = "oneloop"  # A hub name could make a framework treat the model as one that it knows.
WAIT_SECONDS = 0.005  # how long the main thread waits for a request, before it looks for agents that have ended


@dataclass(eq=False)
class _OpenTurn:
    """A turn that an agent is waiting for."""

    call: ModelCall
    run: AgentRun
    turn: Turn
    sampling: Sampling  # with the request's stop strings
    max_new_tokens: int
    is_agents_limit: bool  # whether `max_new_tokens` is the request's own, and below the config's limits
    engine_key: int | None = None  # set while the engine writes it
    reply: Reply | None = None  # set when it is finished. It then waits for any other choices of its request.


class AgentTurns:
    """Plays one task's episodes on this rank with `task.agent`. Use it in a `with` statement, or call `close`."""

    def __init__(
        self, spec: PhaseSpec, network: Network, sampling: Sampling, timer: Stopwatch, batch_size: int
    ) -> None:
        """Start the endpoint. The engine gets at most `batch_size` of its requests at once."""
        self.spec = spec
        self.options = spec.config.rollout
        self.network = network
        self.sampling = sampling
        self.timer = timer
        self.batch_size = batch_size
        self.server = Server(MODEL_NAME, spec.max_model_len, self.options.turns)
        self.runs = AgentRuns(spec, self.server)
        self.engine_keys = EngineKeys()
        self.open_calls: dict[AgentRun, dict[ModelCall, list[_OpenTurn]]] = {}  # with a turn for each choice
        self.unsent: dict[_OpenTurn, None] = {}  # an ordered set
        self.in_engine: dict[int, _OpenTurn] = {}  # by engine key
        self.ended: dict[ExampleState, AgentRun] = {}  # those that have not been scored yet
        self.tokens_written = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Stop any agents that are running, and close the endpoint."""
        self.runs.stop_all()
        self.server.close()

    @property
    def is_busy(self) -> bool:
        """Whether any agent is running."""
        return bool(self.runs.running)

    def start(self, episodes: Sequence[ExampleState]) -> None:
        """Start the agent on these episodes, beside any that are running."""
        self.runs.start(episodes)

    def play(self, episodes: Sequence[ExampleState], stream: Stream) -> list[Sample]:
        """Run these episodes to their end, and return a scored sample for each. in_flight/ has its own loop."""
        self.start(episodes)
        while self.is_busy:
            self.poll(stream, wait=not self.in_engine)
            requests = self.take_requests()
            if self.in_engine:
                with self.timer("sample"):
                    finished = stream(requests)
                self.answer(finished)
        return self.score(episodes)

    def poll(self, stream: Stream, wait: bool) -> list[ExampleState]:
        """Take in the agents' new requests, and return the episodes that have ended since the last call.

        With `wait`, this blocks briefly if there is nothing for the engine to do.
        """
        calls = []
        if wait and not self._has_turns_to_send:
            with self.timer("tools"), contextlib.suppress(queue.Empty):
                calls.append(self.server.calls.get(timeout=WAIT_SECONDS))
        calls += [self.server.calls.get() for _ in range(self.server.calls.qsize())]

        ended, replaced = self.runs.poll()
        keys_to_free = []
        for run in (*ended, *replaced):
            for call, open_turns in self.open_calls.pop(run, {}).items():
                call.deliver(dead_key_error())
                self._withdraw(open_turns)
            keys_to_free += self.engine_keys.release(run)
        for call in calls:
            keys_to_free += self._take_call(call)
        if keys_to_free:
            stream.pause(set(keys_to_free))
        self.ended |= {run.session.episode: run for run in ended}
        return [run.session.episode for run in ended]

    def take_requests(self) -> dict[int, Request]:
        """Return the requests that the engine is to get now, by their keys."""
        if not self._has_turns_to_send:
            return {}
        waiting = list(self.unsent)
        if self.options.lock_step:  # The order of arrival must not decide the order in the batch.
            waiting.sort(key=lambda open_turn: open_turn.turn.seed)
        requests = {}
        for open_turn in itertools.islice(waiting, self.batch_size - len(self.in_engine)):
            turn = open_turn.turn
            key = self.engine_keys.take(open_turn.run, turn, busy_keys=self.in_engine)
            open_turn.engine_key = key
            self.in_engine[key] = open_turn
            del self.unsent[open_turn]
            request = Request(turn.sample.prompt_ids, turn.seed, open_turn.max_new_tokens)
            requests[key] = request_for_rest(request, turn.sample, open_turn.sampling)
        return requests

    def answer(self, finished: Mapping[int, Completion]) -> dict[int, Completion]:
        """Send the agents those of the engine's finished completions that are theirs, and return the others."""
        others = {}
        for key, completion in finished.items():
            if key in self.in_engine:
                open_turn = self._take_from_engine(key)
                self._add_tokens(open_turn, completion)
                self._finish(open_turn)
            else:
                others[key] = completion
        return others

    def pause(self, stream: Stream) -> None:
        """Take all turns out of the engine. They keep their tokens, and their agents go on waiting."""
        for key, completion in stream.pause(set(self.in_engine)).items():
            open_turn = self._take_from_engine(key)
            if self._add_tokens(open_turn, completion):
                self._finish(open_turn)
            else:
                self.unsent = {open_turn: None} | self.unsent  # It goes on before any that have not begun.

    def score(self, episodes: Sequence[ExampleState]) -> list[Sample]:
        """Return a scored sample for each of these ended episodes, and forget them."""
        with self.timer("score"):
            return score_runs(self.spec, [self.ended.pop(episode) for episode in episodes])

    @property
    def _has_turns_to_send(self) -> bool:
        """Whether turns wait for the engine. In lock step, it must be empty, and all agents must have asked."""
        if self.unsent and self.options.lock_step:
            return not self.in_engine and all(self.open_calls.get(run) for run in self.runs.running.values())
        return bool(self.unsent)

    def _take_call(self, call: ModelCall) -> list[int]:
        """Queue, refuse or withdraw the turns that a call asks for. Returns any keys that the engine must then drop."""
        run = self.runs.running.get(call.session)
        if run is None:
            call.deliver(dead_key_error())
            return []
        open_calls = self.open_calls.setdefault(run, {})
        if call.future.cancelled():
            return self._withdraw(open_calls.pop(call, ()))
        try:
            self._check_request(run, call.request)
            open_calls[call] = [self._open_turn(run, call) for _ in range(call.request.choices)]
        except ApiError as error:
            call.deliver(error)
        else:
            self.unsent |= dict.fromkeys(open_calls[call])
            run.limit_reached = None
        return []

    def _check_request(self, run: AgentRun, request: ChatRequest) -> None:
        """Note the request's ignored fields. Raises `ApiError` if it has too many turns, or tools that cannot work."""
        for note in request.notes_on_ignored_fields():
            run.note(note)
        turns_so_far = len(run.histories.turns) + sum(map(len, self.open_calls[run].values()))
        if turns_so_far + request.choices > self.options.turns:
            run.limit_reached = "turns"
            run.note("note: an agent has asked for more replies than rollout.turns allows, and was refused.")
            message = f"This request is over the episode's limit on replies, rollout.turns={self.options.turns}."
            raise ApiError(message, code="turn_limit_exceeded")
        if request.tools:
            check_tools_can_be_served(self.spec.chat)

    def _open_turn(self, run: AgentRun, call: ModelCall) -> _OpenTurn:
        """Tokenize a request, and work out its limits. Raises `ApiError` if its prompt cannot be used."""
        request = call.request
        try:
            turn = run.histories.begin_turn(request.chat_messages(), request.tools or None)
        except UserError as error:
            raise ApiError(str(error), param="messages") from None
        except ApiError:
            run.limit_reached = "context"
            raise

        room = min(self.options.max_new_tokens, self.spec.max_model_len - len(turn.sample.stored.prompt_ids))
        max_new_tokens = min(room, request.token_limit or room)
        sampling = replace(self.sampling, stop_strings=self.sampling.stop_strings + request.stop_strings)
        return _OpenTurn(call, run, turn, sampling, max_new_tokens, is_agents_limit=max_new_tokens < room)

    def _add_tokens(self, open_turn: _OpenTurn, completion: Completion) -> bool:
        """Append the engine's tokens to a turn. Returns whether a stop string spans the last pause."""
        sample = open_turn.turn.sample
        sample.trainer_state = open_turn.run.session.episode.trainer_state  # The tokens get this step as their version.
        open_turn.turn.sample, has_stopped = add_stretch(sample, completion, self.network, open_turn.sampling)
        self.tokens_written += open_turn.turn.sample.length - sample.length
        return has_stopped

    def _finish(self, open_turn: _OpenTurn) -> None:
        """Read a finished turn's reply, and send it to the agent once the request's other choices are finished too.

        The turns are recorded, and so trained on, only if the agent was still waiting.
        """
        call, run, sample = open_turn.call, open_turn.run, open_turn.turn.sample
        open_turn.reply = read_reply(self.spec.chat, open_turn.turn, call.request, is_cut_off=sample.truncated)
        if open_turn.is_agents_limit:  # The agent has asked for no more, so objectives must not treat it as overlong.
            sample.truncated = False
        choices = self.open_calls[run][call]
        replies = [choice.reply for choice in choices if choice.reply]
        if len(replies) < len(choices):
            return
        del self.open_calls[run][call]
        if call.deliver(replies):
            for choice, reply in zip(choices, replies, strict=True):
                run.histories.add(choice.turn, reply.message)

    def _take_from_engine(self, key: int) -> _OpenTurn:
        """Return the turn that has this key, and record that the engine no longer writes it."""
        open_turn = self.in_engine.pop(key)
        open_turn.engine_key = None
        return open_turn

    def _withdraw(self, open_turns: Sequence[_OpenTurn]) -> list[int]:
        """Forget turns that nobody waits for, and return the keys of those that the engine must drop."""
        keys = [open_turn.engine_key for open_turn in open_turns if open_turn.engine_key is not None]
        for key in keys:
            self._take_from_engine(key)
        for open_turn in open_turns:
            self.unsent.pop(open_turn, None)
        return keys
