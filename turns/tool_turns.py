"""Turns with tools: each episode's calls run beside the engine, and it goes on as soon as its own have returned."""

import copy
import functools
import inspect
import json
import math
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from oneloop.data.control_tokens import TooLong
from oneloop.data.tool_calls import Call, result_message
from oneloop.data.toolbox import Environment, Functions, as_messages, text_of_parts, valid_text
from oneloop.plan.phase_spec import PhaseSpec
from oneloop.records import Ending, Episode, Message, Sample
from oneloop.runtime import ranks
from oneloop.runtime.errors import UserError, nearest
from oneloop.runtime.metrics import Stopwatch
from oneloop.runtime.time_limits import Limit, TimeLimit
from oneloop.runtime.workers import Job, Outcome, Workers
from oneloop.settings import plugins
from oneloop.turns.world import Ready, appended, blank, last_turn

ERRORS = ("raised", "timeout", "unknown_tool", "bad_arguments", "unreadable")
USE = ("calls", "errors", *(f"errors/{kind}" for kind in ERRORS), "cut", "seconds")
ENVIRONMENT_SECONDS = 600.0  # for making, resetting or scoring one, unless task.timeout_seconds is set
SHORTEST_RESULT = 64  # tokens to which a result may be cut
CHARACTERS_PER_TOKEN = 8  # more than a text's mean, so that megabytes are not tokenized
Script = Generator[Job | Sample, Any, Any]  # yields a job for its outcome, or a blank turn for the model to write


@dataclass
class Played:
    """What an episode leaves beside its turns."""

    messages: list[Message] = field(default_factory=list)  # behind the prompt
    environment: Any = None
    rewards: dict[str, float | None] = field(default_factory=dict)  # the environment's own
    use: dict[str, float] = field(default_factory=lambda: dict.fromkeys(USE, 0.0))


@dataclass(frozen=True)
class _Failure:
    """Said once for each tool, since one with a bug of its own would otherwise only look hard to use."""

    tool: str
    is_late: bool
    text: str = field(compare=False)

    def __str__(self) -> str:
        key = " rollout.tool_timeout_seconds sets the limit." * self.is_late
        return f"warning: the tool {self.text}\nThe model is shown that, and tools/errors counts all such.{key}"


class ToolTurns:
    """A `World` for this rank's own episodes."""

    def __init__(self, spec: PhaseSpec, clock: Stopwatch) -> None:
        assert spec.toolbox
        self.spec, self.toolbox, self.options, self.clock = spec, spec.toolbox, spec.config.rollout, clock
        self.workers = Workers[Episode](self.options.tool_concurrency)
        self.scripts: dict[Episode, Script] = {}
        self.played: dict[Episode, Played] = {}
        self.ready: dict[Episode, Sample] = {}
        self.first_ids: dict[tuple[int, str], np.ndarray] = {}

    @property
    def is_busy(self) -> bool:
        return self.workers.is_busy

    def begin(self, episodes: Sequence[Episode]) -> Ready:
        self.played = {episode: Played() for episode in episodes}
        self.scripts = {episode: self._script(episode, played) for episode, played in self.played.items()}
        return self.respond(episodes, wait=True)

    def respond(self, answered: Sequence[Episode], wait: bool) -> Ready:
        for episode in answered:
            self._advance(episode, None)
        self._collect(wait=False)
        while self.workers.is_busy and (self.options.lock_step or (wait and not self.ready)):
            with self.clock("tools"):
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
            return self.workers.release(episode)
        if isinstance(wanted, Job):
            self.workers.submit(episode, wanted)
        else:
            self.ready[episode] = wanted

    def _script(self, episode: Episode, played: Played) -> Script:
        """One episode from its start to its end."""
        spec, example, functions = self.spec, episode.example, self.toolbox.functions
        prompt = as_messages(spec.task.prompt(example, 0, ()))
        if kind := self.toolbox.environment(example):
            played.environment = instance = yield from self._needed(kind, "__init__", episode, kind.make)
            observation = yield from self._needed(kind, "reset", episode, lambda: kind.reset(instance, example))
            prompt, functions = kind.observed(prompt, observation), functions | kind.methods(instance)
        ids = self._first_ids(episode, prompt)
        while not episode.ended:
            yield blank(spec, episode, [*prompt, *played.messages], ids)
            turn = last_turn(episode)
            message, calls = spec.read_turn(turn)
            played.messages.append(message)
            if ending := self._ending(turn, calls):
                episode.ended = ending
                break
            results, room = [], spec.max_model_len - len(ids) - turn.length
            most = max(SHORTEST_RESULT, min(self.options.max_tool_result_tokens, room // (2 * len(calls))))
            for call in calls:
                error, text = yield from self._result(call, functions, played.use)
                text = self._within(text, most, played.use)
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
            reward = yield from self._needed(kind, "get_reward", episode, instance.get_reward)
            played.rewards[kind.name] = _number(reward, kind)

    def _ending(self, turn: Sample, calls: Sequence[Call]) -> Ending | None:
        if turn.truncated:
            return "truncated" if turn.length == self.options.max_new_tokens else "context"
        return "reply" if not calls else "turns" if turn.turn + 1 == self.options.turns else None

    def _first_ids(self, episode: Episode, prompt: list[Message]) -> np.ndarray:
        if (key := (id(episode.example), repr(prompt))) not in self.first_ids:
            self.first_ids[key] = ids = np.array(self.spec.encode(prompt, episode.example), np.int32)
            if len(ids) > self.spec.later_prompt_limit:
                raise UserError(
                    f"{episode.example.origin or 'An example'}: with the text from `reset`, the prompt has {len(ids)} "
                    f"tokens, and the context is {self.spec.max_model_len}. Raise rollout.max_model_len."
                )
        return self.first_ids[key]

    def _next_ids(self, turn: Sample, calls: Sequence[Call], results: Sequence[Message]) -> Any:
        chat = self.spec.chat
        try:
            between = functools.partial(chat.between_turns, turn.raw_ids[-1], tools=chat.tools(turn.example))
            if (more := between([call.name for call in calls], results)) is None:  # some take one call a turn
                together = "\n".join(result["content"] for result in results)
                more = between([calls[0].name], [result_message(calls[0].name, together)])
        except TooLong:
            return range(self.spec.max_model_len)
        if more is None:
            raise UserError(f"The chat template cannot write the results of {[call.name for call in calls]!r:.200}.")
        return appended(turn, more)

    def _result(self, call: Call, functions: Functions, use: dict[str, float]) -> Script:
        """The kind of error, if any, and the text for the model. Whatever goes wrong costs this call alone."""
        if call.flaw:
            return "unreadable", f"The call cannot be read ({call.flaw})."
        if not (function := functions.get(call.name)):
            return "unknown_tool", f"There is no tool {call.name}. {nearest(call.name, functions)}"
        try:
            inspect.signature(function).bind(**call.arguments)
        except TypeError as error:
            return "bad_arguments", f"{call.name}: {error}"
        late = f"{call.name} did not finish within {(seconds := self.options.tool_timeout_seconds) or 0:g} s."
        way_out = "With rollout.tool_concurrency=1, a signal can interrupt most such calls."
        limit = Limit(seconds, "rollout", late, way_out, owns_processes=self.options.tool_concurrency == 1)
        outcome = yield Job(
            functools.partial(function, **copy.deepcopy(call.arguments)), limit, lambda v: str(text_of_parts(v))
        )
        use["seconds"] += outcome.seconds
        if (raised := outcome.error) is None:
            return None, outcome.value
        if isinstance(raised, UserError):  # its own way to stop the run
            raise raised
        is_late = isinstance(raised, TimeLimit)
        file = getattr(getattr(function, "__code__", None), "co_filename", "")
        said = late if is_late else f"{call.name} raised {plugins.blame(raised, file)}"
        ranks.print0_once(_Failure(call.name, is_late, said))
        return ("timeout", late) if is_late else ("raised", str(raised) or type(raised).__name__)

    def _within(self, text: str, most: int, use: dict[str, float]) -> str:
        """Without as much of its middle as it takes to have at most so many tokens."""
        control, kept = self.spec.chat.control, min(len(text), most * CHARACTERS_PER_TOKEN)
        while True:
            gap = f"\n[{len(text) - kept} characters cut]\n" * (kept < len(text))
            shown = valid_text(text[: kept - kept // 2] + gap + text[len(text) - kept // 2 :])
            size = len(shown.encode())
            if (
                size <= most
                or (size := len(control.encode(control.as_text(shown, True), wholly=True))) <= most
                or not kept
            ):
                use["cut"] += bool(gap)
                return shown
            kept = min(kept - 1, kept * most // size)

    def _needed(self, kind: Environment, method: str, episode: Episode, function: Callable[[], Any]) -> Script:
        """A call without which there is no episode, or no reward. If it fails, the run stops."""
        seconds = self.spec.config.task.built_in("timeout_seconds") or ENVIRONMENT_SECONDS
        where = f"{kind.key}: for {episode.example.origin or 'an example'}, {kind.name}.{method}"
        late = f"{where} did not finish within {seconds:g} s. Raise task.timeout_seconds, or make it faster."
        outcome = yield Job(function, Limit(seconds, "task", late, owns_processes=False))
        if isinstance(outcome.error, TimeLimit):
            raise UserError(late)
        if outcome.error is not None:
            raise UserError(f"{where} raised {plugins.blame(outcome.error, plugins.file_of(kind.reference))}")
        return outcome.value


def _number(reward: Any, kind: Environment) -> float | None:
    if reward is None or (hasattr(reward, "__float__") and math.isfinite(reward)):
        return None if reward is None else float(reward)
    raise UserError(
        f"{kind.key}: {kind.name}.get_reward returned {reward!r:.80}. A reward is a finite number, or None."
    )
