"""Call the configured reward functions, check what they return, and add it up."""

import asyncio
import copy
import dis
import inspect
import math
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Annotated, Any

from pydantic import Field

from oneloop.data import rewards
from oneloop.data.time_limits import Background, TimeLimit, call_within
from oneloop.records import Sample, Score, id_list
from oneloop.runtime.errors import UserError, nearest
from oneloop.settings import plugins
from oneloop.settings.paths import CodeReference
from oneloop.settings.schema import Shorthand

GIVEN = ("prompts", "completions", "completion_ids")
ON_REQUEST = "completion_answers"  # not among the **kwargs of a function written for TRL


class RewardConfig(Shorthand):
    function: CodeReference
    """A built-in reward, or `file.py:name`. A bare string stands for this key alone."""
    weight: float = 1.0
    """Its factor in the sum."""
    args: dict[str, Any] = Field(default_factory=dict)
    """Further keyword arguments."""
    timeout_seconds: Annotated[float, Field(gt=0, le=1e6)] | None = 600.0
    """Limit on one call, which scores a rank's share of a step or an evaluation. Past it the run stops. Null: none."""


class RewardFunction:
    """One function with TRL's signature, `f(prompts, completions, **columns)`. It may be `async`."""

    def __init__(self, name: str, config: RewardConfig, columns: Collection[str]) -> None:
        self.name, self.key, self.config = name, f"task.rewards.{name}", config
        self.function = plugins.load(self.key, config.function, rewards.BUILT_IN)
        if not callable(self.function):
            raise UserError(f"{self.key}: {config.function} is not a function.")
        self.is_async = any(map(inspect.iscoroutinefunction, (self.function, type(self.function).__call__)))
        parameters = inspect.signature(self.function).parameters.values()
        named = {p.name: p for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)}
        takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters)
        is_built_in = config.function in rewards.BUILT_IN
        for argument in config.args:
            if argument not in named and (is_built_in or not takes_any):
                raise UserError(f"{self.key}.args: the function takes no '{argument}'. {nearest(argument, named)}")
        if is_built_in and (problem := rewards.setup_problem(config.function, config.args)):
            raise UserError(f"{self.key}: {problem}")
        self.wanted = [c for c in (*GIVEN, *columns) if c in named or (takes_any and not is_built_in)]
        self.wanted += [ON_REQUEST] * (ON_REQUEST in named)
        self.read = self.wanted if takes_any and _reads_its_kwargs(self.function) else list(named)
        self.grades_answers = config.function in rewards.OF_ANSWERS
        supplied = (*GIVEN, ON_REQUEST, *config.args)
        self._needed = [name for name, p in named.items() if p.default is p.empty and name not in supplied]
        self.require_columns(columns, "the data")

    def require_columns(self, columns: Collection[str], source: str) -> None:
        for name in self._needed:
            if name not in columns:
                raise UserError(
                    f"{self.key}: the function needs '{name}', which is neither a column of {source} "
                    f"({', '.join(sorted(columns)) or 'it has only prompts'}) nor in its args. "
                    "task.columns renames columns."
                )

    def start(self, samples: Sequence[Sample]) -> Any:
        """What the function returns, or a `Background` where that is still to be awaited."""
        arguments = {name: [_argument(name, sample) for sample in samples] for name in self.wanted}
        if self.grades_answers:  # the text alone does not show that it began inside a think block
            arguments["completions"] = [sample.open_tag + sample.text for sample in samples]
        seconds = self.config.timeout_seconds
        with self._blamed():
            values = call_within(seconds, lambda: self.function(**(arguments | self.config.args)))
        return Background(seconds, values) if inspect.isawaitable(values) else values

    def finish(self, values: Any, samples: Sequence[Sample]) -> list[tuple[float | None, str | None]]:
        """A value and any feedback for each sample."""
        if isinstance(values, Background):
            with self._blamed():
                values = values.result()
        if hasattr(values, "tolist"):
            values = values.tolist()
        if not isinstance(values, list | tuple) or len(values) != len(samples):
            raise UserError(f"{self.key} must return a list of {len(samples)} values, not {values!r:.80}.")
        return [self._checked(value, sample) for value, sample in zip(values, samples, strict=True)]

    @contextmanager
    def _blamed(self) -> Iterator[None]:
        try:
            yield
        except TimeLimit:
            hint = " A blocking call in one async function holds up all of them." if self.is_async else ""
            raise UserError(
                f"{self.key} did not finish within {self.config.timeout_seconds:g} s. "
                f"Raise {self.key}.timeout_seconds, or make it faster.{hint}"
            ) from None
        except (Exception, SystemExit, asyncio.CancelledError) as error:
            file = self.config.function.rpartition(":")[0]
            raise UserError(f"{self.key} raised {plugins.blame(error, file)}") from None

    def _checked(self, value: Any, sample: Sample) -> tuple[float | None, str | None]:
        feedback = None
        if isinstance(value, dict) and "reward" in value:
            value, feedback = value["reward"], value.get("feedback")
        elif isinstance(value, tuple) and len(value) == 2:
            value, feedback = value
        if value is not None and not _is_finite(value):
            raise UserError(
                f"{self.key} returned {value!r:.80} for {sample.example.origin}, completion {sample.text!r:.200}. "
                "A reward is a finite number (not NaN), or None where it does not apply."
            )
        if not isinstance(feedback, str | None):
            raise UserError(f"{self.key} returned the feedback {feedback!r:.80}. Feedback is text.")
        return None if value is None else float(value), feedback


def score_samples(functions: Sequence[RewardFunction], samples: Sequence[Sample]) -> list[Score]:
    """Async functions start first, and run while the others take their turns on this thread."""
    started = {}
    try:
        for function in sorted(functions, key=lambda function: not function.is_async):
            started[function] = function.start(samples)
        results = [function.finish(started[function], samples) for function in functions]
    finally:
        for values in started.values():
            if isinstance(values, Background):
                values.cancel()
    scores = [Score(0.0) for _ in samples]
    for function, result in zip(functions, results, strict=True):
        for score, (value, feedback) in zip(scores, result, strict=True):
            score.rewards[function.name] = value
            score.reward += function.config.weight * (value or 0.0)
            score.feedback = "\n".join(filter(None, (score.feedback, feedback))) or None
    counted = [function.name for function in functions if function.config.weight] or [f.name for f in functions]
    for score in scores:
        score.graded = any(score.rewards[name] is not None for name in counted)
    return scores


def _reads_its_kwargs(function: Any) -> bool:
    """Most functions take `**kwargs` only to ignore them."""
    function = inspect.unwrap(function)
    code = getattr(function, "__code__", None) or getattr(type(function).__call__, "__code__", None)
    if not code or not (name := inspect.getargs(code).varkw):
        return True
    used = (step.argval if isinstance(step.argval, tuple) else (step.argval,) for step in dis.get_instructions(code))
    return any(name in names for names in used)


def _is_finite(value: Any) -> bool:
    try:
        return math.isfinite(value)
    except (TypeError, ValueError, OverflowError, RuntimeError):  # text, or an array of several numbers
        return False


def _argument(name: str, sample: Sample) -> Any:
    match name:
        case "prompts":
            return copy.deepcopy(sample.prompt)  # a judge may append to the messages
        case "completions":  # as in TRL: messages for a prompt of messages
            return sample.text if isinstance(sample.prompt, str) else [{"role": "assistant", "content": sample.text}]
        case "completion_ids":
            return id_list(sample.raw_ids)
        case "completion_answers":
            return sample.answer.strip()
        case "completion":
            return sample.example.completion
        case _:
            return sample.example.info.get(name)
