"""Call the configured reward functions, check what they return, and add it up."""

import importlib.util
import inspect
import math
from collections.abc import Collection, Sequence
from typing import Any

from pydantic import Field, model_validator

from oneloop.configs import plugins
from oneloop.configs.paths import CodeReference
from oneloop.configs.schema import Section
from oneloop.data import rewards
from oneloop.records import Sample, Score
from oneloop.runtime.errors import UserError

GIVEN = ("prompts", "completions", "completion_ids")


class RewardConfig(Section):
    function: CodeReference
    """A built-in reward, or `file.py:name`. A bare string stands for this key alone."""
    weight: float = 1.0
    """Its factor in the sum."""
    args: dict[str, Any] = Field(default_factory=dict)
    """Further keyword arguments."""

    @model_validator(mode="before")
    @classmethod
    def _from_name(cls, value: Any) -> Any:
        return {"function": value} if isinstance(value, str) else value


class RewardFunction:
    """One function with TRL's signature, `f(prompts, completions, **columns)`."""

    def __init__(self, name: str, config: RewardConfig, columns: Collection[str]) -> None:
        self.name, self.key, self.config = name, f"task.rewards.{name}", config
        self.function = plugins.load(self.key, config.function, rewards.BUILT_IN)
        if config.function == "math_answer" and not importlib.util.find_spec("math_verify"):
            raise UserError(f"{self.key}: math_answer needs `pip install math-verify`.")
        if not callable(self.function):
            raise UserError(f"{self.key}: {config.function} is not a function.")
        parameters = inspect.signature(self.function).parameters.values()
        named = [p for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)]
        takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters)
        self.wanted = [c for c in (*GIVEN, *columns) if takes_any or c in {p.name for p in named}]
        for parameter in named:
            if parameter.default is parameter.empty and parameter.name not in (*self.wanted, *config.args):
                raise UserError(
                    f"{self.key}: the function needs '{parameter.name}', which is neither a column "
                    f"({', '.join(sorted(columns))}) nor in its args. task.columns renames columns."
                )

    def __call__(self, samples: Sequence[Sample]) -> list[tuple[float | None, str | None]]:
        """A value and any feedback for each sample."""
        arguments = {name: [_argument(name, sample) for sample in samples] for name in self.wanted}
        try:
            values = self.function(**(arguments | self.config.args))
        except Exception as error:
            file = self.config.function.rpartition(":")[0]
            raise UserError(f"{self.key} raised {plugins.blame(error, file)}") from None
        if hasattr(values, "tolist"):
            values = values.tolist()
        if not isinstance(values, list | tuple) or len(values) != len(samples):
            raise UserError(f"{self.key} must return a list of {len(samples)} values, not {values!r:.80}.")
        return [self._checked(value, sample) for value, sample in zip(values, samples, strict=True)]

    def _checked(self, value: Any, sample: Sample) -> tuple[float | None, str | None]:
        feedback = None
        if isinstance(value, dict) and "reward" in value:
            value, feedback = value["reward"], value.get("feedback")
        elif isinstance(value, tuple) and len(value) == 2:
            value, feedback = value
        if value is not None and not (hasattr(value, "__float__") and math.isfinite(value)):
            raise UserError(
                f"{self.key} returned {value!r:.80} for {sample.example.origin}, completion {sample.text!r:.200}. "
                "A reward is a finite number (not NaN), or None where it does not apply."
            )
        if not isinstance(feedback, str | None):
            raise UserError(f"{self.key} returned the feedback {feedback!r:.80}. Feedback is text.")
        return None if value is None else float(value), feedback


def score_samples(functions: Sequence[RewardFunction], samples: Sequence[Sample]) -> list[Score]:
    scores = [Score(0.0) for _ in samples]
    for function in functions:
        for score, (value, feedback) in zip(scores, function(samples), strict=True):
            score.rewards[function.name] = value
            score.reward += function.config.weight * (value or 0.0)
            score.feedback = "\n".join(filter(None, (score.feedback, feedback))) or None
    return scores


def _argument(name: str, sample: Sample) -> Any:
    match name:
        case "prompts":
            return sample.prompt
        case "completions":  # as in TRL: messages for a prompt of messages
            return sample.text if isinstance(sample.prompt, str) else [{"role": "assistant", "content": sample.text}]
        case "completion_ids":
            return list(sample.completion_ids)
        case "completion":
            return sample.example.completion
        case _:
            return sample.example.info.get(name)
