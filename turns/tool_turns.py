"""Turns with tools: each episode's calls run beside the engine, and it goes on as soon as its own have returned."""

import functools
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from oneloop.data.chat.control_tokens import TooLong
from oneloop.data.chat.samples import encode_example_prompt, pending_sample
from oneloop.data.chat.tool_calls import ToolCall, result_message
from oneloop.data.scoring import WHAT_A_REWARD_IS, get_prompts, is_reward
from oneloop.data.toolbox import Environment, observed
from oneloop.plan.phase_spec import PhaseSpec
from oneloop.plan.screening import prompt_limit_message
from oneloop.records import Ending, Episode, Example, Message, Prompt, Sample
from oneloop.runtime import ranks
from oneloop.runtime.errors import Note, UserError
from oneloop.runtime.faults.time_limits import Limit, TimeLimit
from oneloop.runtime.faults.workers import Job, Outcome, Stranded, Workers
from oneloop.runtime.logs.metrics import Stopwatch
from oneloop.settings import plugins
from oneloop.turns.open_environments import OpenEnvironments
from oneloop.turns.responder import Ready, last_turn, next_prompt_ids
from oneloop.turns.tool_results import USE, Script, about_threads, result_of, shortened

ENVIRONMENT_SECONDS = 600.0  # for making, resetting or scoring one, unless task.timeout_seconds is set
TRIES_ON_A_BLOCKED_LOOP = 8
SHORTEST_RESULT = 64  # tokens to which a result may be cut


@dataclass
class Played:
    """What an episode leaves beside its turns."""

    messages: list[Message] = field(default_factory=list)  # behind the prompt
    environment: Any = None
    is_broken: bool = False  # it could not be asked for its reward
    rewards: dict[str, float | None] = field(default_factory=dict)  # the environment's own
    use: dict[str, float] = field(default_factory=lambda: dict.fromkeys(USE, 0.0))


class ToolTurns:
    """A `Responder` for this rank's own episodes. Leaving it as a context closes their environments."""

    def __init__(self, spec: PhaseSpec, timer: Stopwatch) -> None:
        assert spec.toolbox
        self.spec, self.toolbox, self.options, self.timer = spec, spec.toolbox, spec.config.rollout, timer
        self.workers = Workers[Episode](self.options.tool_concurrency)
        self.scripts: dict[Episode, Script] = {}
        self.played: dict[Episode, Played] = {}
        self.ready: dict[Episode, Sample] = {}
        self.first_ids: dict[tuple[int, str], np.ndarray] = {}
        self.environments = OpenEnvironments(self.workers)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.environments.close_all()

    @property
    def is_busy(self) -> bool:
        return self.workers.is_busy

    def begin(self, episodes: Sequence[Episode]) -> Ready:
        prompts = get_prompts(self.spec.task, episodes, agents=1)
        self.played = {episode: Played() for episode in episodes}
        self.scripts = {
            e: self._script(e, prompt, self.played[e]) for e, (prompt,) in zip(episodes, prompts, strict=True)
        }
        return self.respond(episodes, wait=True)

    def respond(self, answered: Sequence[Episode], wait: bool) -> Ready:
        for episode in answered:
            self._advance(episode, None)
        self._collect(wait=False)
        while self.workers.is_busy and (self.options.lock_step or (wait and not self.ready)):
            with self.timer("tools"):
                self._collect(wait=True)
        return [
            (episode, [self.ready.pop(episode)]) for episode in self.scripts if self.ready and episode in self.ready
        ]

    def _collect(self, wait: bool) -> None:
        for episode, outcome in self.workers.finished(wait):
            self._advance(episode, outcome)

    def _advance(self, episode: Episode, outcome: Outcome | None) -> None:
        try:
            wanted = self.scripts[episode].send(outcome)
        except StopIteration:
            return
        if isinstance(wanted, Job):
            self.workers.submit(episode, wanted)
        else:
            self.ready[episode] = wanted

    def _script(self, episode: Episode, given: Prompt, played: Played) -> Script:
        """One episode from its start to its end."""
        spec, example, functions, observation = self.spec, episode.example, self.toolbox.functions, ""
        if kind := self.toolbox.environment(example):
            make = functools.partial(self.environments.open, kind, episode)
            played.environment = instance = yield from self._needed(kind, "__init__", episode, make)
            returned = yield from self._needed(kind, "reset", episode, lambda: kind.reset(instance, example))
            observation, functions = kind.observation(returned, given, example), functions | kind.methods(instance)
        prompt, ids = self._first_prompt(example, given, observation, played.use)
        while not episode.ended:
            yield pending_sample(spec.chat, self.options, episode, [*prompt, *played.messages], ids)
            turn = last_turn(episode)
            message, calls = self._read_turn(turn)
            played.messages.append(message)
            if ending := self._ending(turn, calls):
                episode.ended = ending
                break
            results, room = [], spec.max_model_len - len(ids) - turn.length
            most = max(SHORTEST_RESULT, min(self.options.max_tool_result_tokens, room // (2 * len(calls))))
            for call in calls:
                error, text = yield from result_of(call, functions, self.options, played.use)
                text = shortened(self.spec.chat.control, text, most, played.use)
                for name in ("calls", "errors", f"errors/{error}") if error else ("calls",):
                    played.use[name] += 1
                results.append(
                    result_message(call.name, json.dumps({"error": text}, ensure_ascii=False) if error else text)
                )
            if len(ids := self._next_ids(turn, calls, results)) > spec.later_prompt_limit:
                episode.ended = "context"
            else:
                played.messages += results
        if kind and kind.has_reward:
            try:
                reward = yield from self._needed(kind, "get_reward", episode, instance.get_reward)
            except UserError as error:
                if not played.use["errors/timeout"]:
                    raise
                reward, played.is_broken = None, True  # the late call may still be running in it
                ranks.print0_once(Note("an episode whose get_reward fails after a late call is ungraded.", str(error)))
            played.rewards[kind.name] = _number(reward, kind)

    def _read_turn(self, turn: Sample) -> tuple[Message, list[ToolCall]]:
        """Return what the model wrote as an assistant message, and the tool calls in it."""
        if not self.spec.call_reader:
            return {"role": "assistant", "content": turn.text}, []
        return self.spec.call_reader.read(turn.open_tag + turn.text, self.spec.chat.tools(turn.example))

    def _ending(self, turn: Sample, calls: Sequence[ToolCall]) -> Ending | None:
        if turn.truncated:
            return "truncated" if turn.length == self.options.max_new_tokens else "context"
        return "reply" if not calls else "turns" if turn.turn + 1 == self.options.turns else None

    def _first_prompt(
        self, example: Example, given: Prompt, observation: str, use: dict[str, float]
    ) -> tuple[list[Message], np.ndarray]:
        """Start-up has measured the row. The text from `reset` gives way if it leaves no room for a turn."""

        def encoded(text: str) -> tuple[list[Message], np.ndarray]:
            if (key := (id(example), repr(prompt := observed(given, text)))) not in self.first_ids:
                self.first_ids[key] = np.array(encode_example_prompt(self.spec.chat, prompt, example), np.int32)
            return prompt, self.first_ids[key]

        room = self.spec.max_model_len - self.options.max_new_tokens - len(encoded("")[1])
        if (shown := shortened(self.spec.chat.control, observation, max(0, room), use)) != observation:
            said = "the text from `reset` is too long for rollout.max_model_len, and loses its middle (tools/cut)."
            ranks.print0_once(Note(said, example.origin))
        prompt, ids = encoded(shown)
        if len(ids) > self.spec.later_prompt_limit:
            raise UserError(prompt_limit_message(self.spec, len(ids), example))
        return prompt, ids

    def _next_ids(self, turn: Sample, calls: Sequence[ToolCall], results: Sequence[Message]) -> Any:
        chat = self.spec.chat
        try:
            between = functools.partial(
                chat.between_turns, turn.stored.completion_ids[-1], tools=chat.tools(turn.example)
            )
            if (more := between([call.name for call in calls], results)) is None:  # some take one call a turn
                together = "\n".join(result["content"] for result in results)
                more = between([calls[0].name], [result_message(calls[0].name, together)])
        except TooLong:
            return range(self.spec.max_model_len)
        if more is None:
            raise UserError(f"The chat template cannot write the results of {[call.name for call in calls]!r:.200}.")
        return next_prompt_ids(turn, more)

    def _needed(self, kind: Environment, method: str, episode: Episode, function: Callable[[], Any]) -> Script:
        """A call without which there is no episode, or no reward. If it fails, the run stops."""
        seconds = self.spec.config.task.timeout_seconds or ENVIRONMENT_SECONDS
        where = f"{kind.key}: for {episode.example.origin or 'an example'}, {kind.name}.{method}"
        late = f"{where} did not finish within {seconds:g} s. Raise task.timeout_seconds, or make it faster."
        for _ in range(TRIES_ON_A_BLOCKED_LOOP):
            outcome = yield Job(function, Limit(seconds, "task", late))
            if not isinstance(outcome.error, Stranded):
                break
        if isinstance(outcome.error, TimeLimit):
            raise UserError(late)
        if outcome.error is not None:
            cause = plugins.blame(outcome.error, plugins.file_of(kind.reference))
            raise UserError(f"{where} raised {cause}{about_threads(cause, self.options)}")
        return outcome.value


def _number(reward: Any, kind: Environment) -> float | None:
    if reward is None or is_reward(reward):
        return None if reward is None else float(reward)
    raise UserError(f"{kind.key}: {kind.name}.get_reward returned {reward!r:.80}. {WHAT_A_REWARD_IS}, or None.")
