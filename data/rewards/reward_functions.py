"""Call the configured reward functions, check what they return, and add it up."""

import copy
import functools
import time
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from statistics import fmean
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import Field, PositiveFloat, model_validator

from oneloop.data.image_rows import opened
from oneloop.data.rewards import built_in, reward_code
from oneloop.data.rewards.reward_code import GIVEN, OF_THE_RUN, ON_REQUEST, Logged, PendingCall, Returned, Source
from oneloop.data.rewards.reward_model import RewardModel, RewardModelConfig
from oneloop.data.scoring import WHAT_A_REWARD_IS, is_reward
from oneloop.records import Sample, Score, id_list
from oneloop.runtime.errors import UserError, nearest
from oneloop.runtime.faults.time_limits import Limit, TimeLimit, call_within
from oneloop.runtime.logs.metrics import mean_or_nan
from oneloop.settings.fields import FLOAT32, Share, Shorthand
from oneloop.settings.paths import CodeReference

LONGEST_PAUSE = 60.0
OUR_METRICS = ("reward", "loss", "length", "truncated")  # under `eval/`, where a function's own go too


class RewardConfig(Shorthand):
    function: CodeReference | None = None
    """A built-in reward, `file.py:name` or `package.module.name`. A bare string stands for this key alone."""
    model: RewardModelConfig | None = None
    weight: Annotated[float, Field(ge=-FLOAT32, le=FLOAT32)] = 1.0
    """Its factor in the sum."""
    args: dict[str, Any] = Field(default_factory=dict)
    """Further keyword arguments. A factory is called with them, and returns the function."""
    timeout_seconds: PositiveFloat | None = 600.0
    """Limit on one call, which scores a rank's share of a step or an evaluation. Past it the call fails. Null: none."""
    retries: Annotated[int, Field(ge=0, le=1000)] = 0
    """Further tries of a call that fails: it raises, is late, or returns what is no reward."""
    retry_seconds: Annotated[float, Field(ge=0, le=LONGEST_PAUSE)] = 1.0
    """The pause before the first retry. It doubles each time, up to a minute."""
    on_error: Literal["stop", "ungraded"] = "stop"
    """After the last try: save the last step and stop, or go on with that call's samples ungraded."""
    max_failed_share: Share = 0.25
    """With `ungraded`: the run stops once it has failed on more than this share of 20 steps' samples."""
    isolated: bool = False
    """Run it in a process of its own, which survives any hang or crash but shares no state with the trainer."""

    @model_validator(mode="after")
    def _has_one_source(self) -> Self:
        if (self.function is None) == (self.model is None):
            raise ValueError("give either `function` or `model`")
        for key in ("args", "isolated") if self.model else ():
            if getattr(self, key):
                raise ValueError(f"`{key}` is for a function, and can have no effect on a model")
        return self


class Grades(NamedTuple):
    values: list[tuple[float | None, str | None]]  # with any feedback
    logged: Logged
    failure: str | None = None


class Started(NamedTuple):
    call: PendingCall | UserError
    logged: Logged


class RewardFunction:
    """One function with TRL's signature, `f(prompts, completions, **columns)`, which may be `async`. Or a model."""

    def __init__(self, name: str, config: RewardConfig, columns: Sequence[str]) -> None:
        self.name, self.key, self.config = name, f"task.rewards.{name}", config
        self.reference = config.model.path if config.model else config.function or ""
        self.model = RewardModel(f"{self.key}.model", config.model) if config.model else None
        self.is_async = self.is_built_in = self.grades_answers = False
        self.read, self._needed = list[str](), list[str]()
        if not self.model:
            self._load_function(columns)

    def _load_function(self, columns: Sequence[str]) -> None:
        config, source = self.config, Source(self.key, self.reference, self.config.args, columns)
        self.code = (reward_code.isolated if config.isolated else reward_code.InProcess)(source)
        named, takes_any, reads_any, self.is_async, is_made, of_the_run = self.code.signature
        is_built_in, self.args = self.reference in built_in.BUILT_IN, {} if is_made else config.args
        for argument in self.args:
            if argument not in named and (is_built_in or not takes_any):
                raise UserError(f"{self.key}.args: the function takes no '{argument}'. {nearest(argument, named)}")
        if is_built_in and (problem := built_in.setup_problem(self.reference, config.args)):
            raise UserError(f"{self.key}: {problem}")
        self.wanted = [c for c in (*GIVEN, *columns) if c in named or (takes_any and not is_built_in)]
        if config.isolated and "environments" not in named:  # they may not pickle
            self.wanted = [c for c in self.wanted if c != "environments"]
        self.is_built_in = is_built_in
        self.wanted += [ON_REQUEST] * (ON_REQUEST in named)
        self.wanted_of_run = [name for name in of_the_run if name not in columns]
        self.read = self.wanted if reads_any else list(named)
        self.grades_answers = config.function in built_in.OF_ANSWERS
        supplied = (*GIVEN, ON_REQUEST, *self.wanted_of_run, *self.args)
        self._needed = [name for name, is_required in named.items() if is_required and name not in supplied]
        self.require_columns(columns, "the data")

    def require_columns(self, columns: Collection[str], source: str) -> None:
        for name in self._needed:
            if name not in columns:
                raise UserError(
                    f"{self.key}: the function needs '{name}', which is neither a column of {source} "
                    f"({', '.join(sorted(columns)) or 'it has only prompts'}) nor in its args. "
                    "task.columns renames columns."
                )

    def start(self, samples: Sequence[Sample], is_alone: bool) -> Started:
        """A plain function in this process has run by the time this returns. `is_alone`: no other call overlaps."""
        config, key, logged = self.config, self.key, Logged()
        if self.model:
            self.model.load()  # which is no part of the call
        arguments = {} if self.model else self._arguments(samples, logged)
        late = (
            f"{key} did not finish within {config.timeout_seconds or 0:g} s, in {self.reference}. "
            f"Raise {key}.timeout_seconds, or make it faster."
            + " A blocking call in one async function holds up all of them."
            * (self.is_async and not config.isolated)
        )
        is_fatal = config.on_error == "stop" and not config.retries
        way_out = f"With {key}.isolated=true, such a call is killed alone." * (not self.model)
        limit = Limit(config.timeout_seconds, key, late, way_out, owns_processes=is_alone or is_fatal)
        try:
            with self._blamed():
                if self.model:
                    values, were_cut = call_within(limit, functools.partial(self.model, samples))
                    logged.log_metric(f"{self.name}/cut", fmean(were_cut))
                    return Started(Returned(values), logged)
                return Started(self.code.start(arguments, logged, limit), logged)
        except UserError as error:
            if is_fatal:
                raise
            return Started(error, logged)

    def _arguments(self, samples: Sequence[Sample], logged: Logged) -> dict[str, Any]:
        arguments: dict[str, Any] = {name: [_argument(name, sample) for sample in samples] for name in self.wanted}
        for name in arguments.keys() & {*self.read} - {*GIVEN, ON_REQUEST}:
            distinct = {id(cell): cell for cell in arguments[name]}  # a group's samples have the same one
            distinct = {key: _own_copy(opened(cell)) for key, cell in distinct.items()}
            arguments[name] = [distinct[id(cell)] for cell in arguments[name]]
        if self.grades_answers:  # In a plain-text prompt too, the text may begin inside a think block.
            arguments["completions"] = [sample.open_tag + sample.text for sample in samples]
        elif self.is_built_in:
            arguments["completions"] = [sample.whole_text for sample in samples]
        of_run = dict(zip(OF_THE_RUN, (samples[0].trainer_state, logged.log_metric, logged.log_extra), strict=True))
        return arguments | {name: of_run[name] for name in self.wanted_of_run} | self.args

    def finish(self, started: Started, samples: Sequence[Sample], is_alone: bool) -> Grades:
        config, tries = self.config, 1
        while True:
            try:
                return Grades(self._values(started, samples), started.logged)
            except UserError as error:
                failure = str(error) + f"\nThat was the last of {tries} tries." * (tries > 1)
                if tries > config.retries:
                    break
                print(f"warning: trying again, since {str(error).splitlines()[0]}", flush=True)
            time.sleep(min(config.retry_seconds * 2 ** min(tries - 1, 30), LONGEST_PAUSE))
            started, tries = self.start(samples, is_alone), tries + 1
        if config.on_error == "stop":
            raise UserError(failure)
        return Grades([(None, None)] * len(samples), Logged(), failure)

    def _values(self, started: Started, samples: Sequence[Sample]) -> list[tuple[float | None, str | None]]:
        if isinstance(call := started.call, UserError):
            raise call
        with self._blamed():
            values = call.result()
        if hasattr(values, "tolist"):
            values = values.tolist()
        if callable(values):
            raise UserError(
                f"{self.key} returned a function. A factory is known by named parameters, and no use of **kwargs. "
                "Or call it in your file, `reward = factory()`, and name the result."
            )
        for column, entries in started.logged.extra.items():
            if len(entries) != len(samples):
                raise UserError(f"{self.key} gave log_extra {len(entries)} values of {column}, not {len(samples)}.")
        if not isinstance(values, list | tuple) or len(values) != len(samples):
            raise UserError(f"{self.key} must return a list of {len(samples)} values, not {values!r:.80}.")
        return [self._checked(value, sample) for value, sample in zip(values, samples, strict=True)]

    @contextmanager
    def _blamed(self) -> Iterator[None]:
        try:
            with reward_code.blamed(self.key, self.reference):
                yield
        except TimeLimit as error:
            if error.limit and error.limit.key != self.key:  # task.timeout_seconds, around all rewards
                raise
            raise UserError(error.limit.message if error.limit else f"{self.key} was interrupted.") from None

    def _checked(self, value: Any, sample: Sample) -> tuple[float | None, str | None]:
        feedback = None
        if isinstance(value, dict) and "reward" in value:
            value, feedback = value["reward"], value.get("feedback")
        elif isinstance(value, tuple) and len(value) == 2:
            value, feedback = value
        if value is not None and not is_reward(value):
            raise UserError(
                f"{self.key} returned {value!r:.80} for {sample.example.origin}, completion {sample.text!r:.200}. "
                f"{WHAT_A_REWARD_IS}, or None where it does not apply."
            )
        if not isinstance(feedback, str | None):
            raise UserError(f"{self.key} returned the feedback {feedback!r:.80}. Feedback is text.")
        return None if value is None else float(value), feedback


def score_samples(functions: Sequence[RewardFunction], samples: Sequence[Sample]) -> list[Score]:
    """Async and isolated functions start first, and run while the others take their turns on this thread."""
    started, is_alone = {}, len(functions) == 1 or not any(f.is_async and not f.config.isolated for f in functions)
    try:
        for function in sorted(functions, key=lambda function: not (function.is_async or function.config.isolated)):
            started[function] = function.start(samples, is_alone)
        results = [function.finish(started[function], samples, is_alone) for function in functions]
    finally:
        for call, _ in started.values():
            if not isinstance(call, UserError):
                call.cancel()
    weights, metrics = {function.name: function.config.weight for function in functions}, _metrics(functions, results)
    scores = [Score(0.0, metrics=dict(metrics), weights=weights) for _ in samples]
    for function, result in zip(functions, results, strict=True):
        for column, entries in result.logged.extra.items():
            for score, entry in zip(scores, entries, strict=True):
                score.extra = (score.extra or {}) | {column: entry}
        for score, (value, feedback) in zip(scores, result.values, strict=True):
            score.rewards[function.name] = value
            score.reward += function.config.weight * (value or 0.0)
            score.feedback = "\n".join(filter(None, (score.feedback, feedback))) or None
    counted = [function.name for function in functions if function.config.weight] or [f.name for f in functions]
    failures = {f.name: r.failure for f, r in zip(functions, results, strict=True) if f.config.on_error == "ungraded"}
    is_whole = not any(map(failures.get, counted))  # the sum of the others is not the reward that the user meant
    can_read = functools.cache(built_in.can_read)
    for score, sample in zip(scores, samples, strict=True):
        score.graded, score.failures = is_whole and any(score.rewards[name] is not None for name in counted), failures
        unanswered = (f for f in functions if f.grades_answers and score.rewards[f.name] is None)
        score.no_reference = [f.name for f in unanswered if not can_read(f.reference, sample.example.completion)]
    return scores


def _metrics(functions: Sequence[RewardFunction], results: Sequence[Grades]) -> dict[str, float]:
    """Every sample of the call carries their means, so that the step's mean weights each rank by its samples."""
    values = defaultdict[str, list[float]](list)
    for function, result in zip(functions, results, strict=True):
        for name, own in result.logged.metrics.items():
            values[f"{function.name}/{name}" if name in OUR_METRICS else name] += own
    return {name: mean_or_nan(own) for name, own in values.items()}


def _own_copy(cell: Any) -> Any:
    """A function that pops from a row's list must not change the row for the next epoch."""
    if isinstance(cell, dict):
        return {key: _own_copy(value) for key, value in cell.items()}
    return [_own_copy(item) for item in cell] if isinstance(cell, list) else cell


def _argument(name: str, sample: Sample) -> Any:
    match name:
        case "prompts":
            return copy.deepcopy(sample.prompt)  # a judge may append to the messages
        case "completions" if sample.messages:
            return copy.deepcopy(sample.messages)
        case "completion_ids" if sample.messages:  # as in TRL: with the tools' results
            prompt, completion = sample.turns[-1].stored.pair
            return id_list([*map(int, prompt[len(sample.stored.prompt_ids) :]), *completion])
        case "environments" if sample.environment is not None:
            return sample.environment
        case "completions":  # as in TRL: messages for a prompt of messages
            text = sample.whole_text
            return text if isinstance(sample.prompt, str) else [{"role": "assistant", "content": text}]
        case "completion_ids":
            return id_list(sample.stored.completion_ids)
        case "completion_answers":
            return sample.answer.strip()
        case "completion":
            return sample.example.completion
        case _:
            return sample.example.info.get(name)
