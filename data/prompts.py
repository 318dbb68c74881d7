"""A user's own file of prompts, or a mix of files, scored by their own reward functions."""

import random
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from pydantic import Field, TypeAdapter, ValidatorFunctionWrapHandler, field_validator

from oneloop.data.eval_sets import EvalSources, each_set, one_or_named
from oneloop.data.examples import ExampleFile
from oneloop.data.files.sources import DataSource
from oneloop.data.image_rows import ImageExampleFile
from oneloop.data.rewards.numbers import in_doubt, may_be_negative
from oneloop.data.rewards.reward_code import GIVEN
from oneloop.data.rewards.reward_functions import RewardConfig, RewardFunction, score_samples
from oneloop.data.rewards.reward_model import RewardModel
from oneloop.data.task import Split, Task
from oneloop.models.loading import compute_dtype
from oneloop.records import Example, Prompt, Sample, Score
from oneloop.runtime import ranks
from oneloop.runtime.errors import UserError
from oneloop.runtime.ranks import derive_seed
from oneloop.settings.fields import PositiveFactor, Shorthand
from oneloop.settings.schema import Config as RunConfig
from oneloop.settings.schema import TaskConfig

MAX_REPEATS = 10_000_000


class MixPart(Shorthand):
    file: DataSource
    """A file or data set of the mix. A bare string stands for this key alone."""
    weight: PositiveFactor | None = None
    """Its share of the training examples, relative to the others. Unset on all: each example once per epoch."""
    columns: dict[str, str] = Field(default_factory=dict)
    """Renaming for this file, over `task.columns`."""


class PromptsConfig(TaskConfig):
    train_file: DataSource | list[MixPart] | None = None
    """Rows with a `prompt` or `messages`, a `completion` where one is needed, and any other columns. A list mixes.
    Required, unless an environment makes up the problems."""
    eval_file: EvalSources = None
    """Held-out rows, or several sets by name, such as `{easy: a.jsonl, hard: b.jsonl}`. Unset: no evaluation."""
    columns: dict[str, str] = Field(default_factory=dict)
    """Our name to the file's, such as `{prompt: question, completion: answer}`. `a.b` names a key within a column."""
    rewards: dict[str, RewardConfig | None] = Field(default_factory=dict)
    """Reward functions by name. The reward is their weighted sum. Null removes an inherited one."""

    @field_validator("train_file", mode="wrap")
    @classmethod
    def _one_form(cls, value: Any, _: ValidatorFunctionWrapHandler) -> Any:
        """Checks the form that was given, so that a message does not describe the other one too."""
        if value is None:
            return None
        if isinstance(value, str):
            return TypeAdapter(DataSource).validate_python(value)
        if not isinstance(value, list) or not value:
            raise ValueError("give a file, or a list such as [{file: a.jsonl, weight: 3}, {file: b.csv, weight: 1}]")
        parts = TypeAdapter(list[MixPart]).validate_python(value)
        if len({part.weight is None for part in parts}) > 1:
            raise ValueError("give a weight to every file of the mix, or to none")
        return parts


class PromptsTask(Task):
    Config = PromptsConfig
    config: PromptsConfig
    reader: type[ExampleFile] = ExampleFile

    @classmethod
    def reading_images(cls) -> type["PromptsTask"]:
        """The same task, for a model that has a vision tower."""
        return type(cls.__name__, (cls,), {"reader": ImageExampleFile, "__module__": cls.__module__})

    def __init__(self, config: PromptsConfig, seed: int) -> None:
        super().__init__(config, seed)
        self._files: dict[str, ExampleFile] = {}  # by key
        self._train = self._training_set()
        self._eval = {name: self._read(key, file, config.columns) for name, key, file in each_set(config.eval_file)}
        columns = {"task.train_file": _columns(self._train)}
        columns |= {f"task.{key}": _columns(self._eval[name]) for name, key, _ in each_set(config.eval_file)}
        columns = {key: names | ({"environments"} if config.environment else set()) for key, names in columns.items()}
        self.columns = known = sorted(set().union(*columns.values()))
        self.reward_names = [name for name, reward in config.rewards.items() if reward]
        self.functions = [RewardFunction(name, reward, known) for name, reward in config.rewards.items() if reward]
        if any(function.config.function in ("final_number", "math_answer") for function in self.functions):
            for file in self._files.values():
                _warn_of_doubtful_numbers(file.examples)
        for function in self.functions:
            for key, names in columns.items():
                function.require_columns(names, key)

    def prepare(self, run: RunConfig, fits: Callable[[Prompt], bool]) -> None:
        if not (self.config.train_file or run.train.steps):
            raise UserError("train.steps: without task.train_file there are no epochs to count. Give the steps.")
        for model in reward_models(self).values():
            model.dtype = compute_dtype(run.train)

    def unload(self) -> None:
        for model in reward_models(self).values():
            model.unload()

    def examples(self, split: Split) -> Sequence[Example] | Mapping[str, Sequence[Example]]:
        return self._train if split == "train" else one_or_named(self._eval)

    def contents_by_key(self) -> Mapping[str, Sequence[Example]]:
        return {key: file.examples for key, file in self._files.items()}

    def score(self, samples: Sequence[Sample]) -> list[Score]:
        return score_samples(self.functions, samples)

    @property
    def has_rewards(self) -> bool:
        return bool(self.functions)

    def unread_columns(self, read_elsewhere: Collection[str]) -> dict[str, list[str]]:
        """By file, the columns that no prompt holds and that no reward function reads."""
        read = {*read_elsewhere, *(name for function in self.functions for name in function.read)}
        files = self._files.values()
        return {file.source: [key for key, names in file.unread.items() if not names & read] for file in files}

    def count_untrained_turns(self) -> int:
        """The training examples in whose prompt a turn asks to be trained on."""
        chats = (example.prompt for example in self._train if not isinstance(example.prompt, str))
        return sum(any(turn.get("weight") and turn["role"] == "assistant" for turn in chat) for chat in chats)

    def _read(self, key: str, source: str, columns: Mapping[str, str]) -> list[Example]:
        self._files[key] = self.reader(source, columns, needs_prompt=not self.config.environment)
        return self._files[key].examples

    def _training_set(self) -> list[Example]:
        files, columns = self.config.train_file, self.config.columns
        if files is None and not self.config.environment:
            raise UserError("task.train_file: required.")
        if files is None:
            return [Example("", origin="The empty row")]
        if isinstance(files, str):
            return self._read("train_file", files, columns)
        parts = [self._read(f"train_file.{n}.file", part.file, columns | part.columns) for n, part in enumerate(files)]
        return mix(parts, [part.weight or len(rows) for part, rows in zip(files, parts, strict=True)], self.seed)


def reward_models(task: Task) -> dict[str, RewardModel]:
    """By config key."""
    functions = task.functions if isinstance(task, PromptsTask) else []
    return {model.key: model for function in functions if (model := function.model)}


def _warn_of_doubtful_numbers(examples: Sequence[Example]) -> None:
    if bracketed := next((example for example in examples if may_be_negative(example.completion or "")), None):
        ranks.print0_once(
            f"warning: {bracketed.origin}: {bracketed.completion} is not read as negative. If the brackets mean "
            "that, write a minus sign."
        )
    if places := in_doubt([example.completion or "" for example in examples]):
        comma, doubtful = (examples[place] for place in places)
        ranks.print0_once(
            f"warning: {doubtful.origin}: {doubtful.completion} is read as in English, where a comma separates "
            f"thousands, though {comma.origin} has the decimal comma {comma.completion}. If that is not what it "
            "means, write the references with a decimal point and no separators."
        )


def _columns(examples: Sequence[Example]) -> set[str]:
    """What a reward function can ask for by name."""
    columns = {name for example in examples for name in example.info} - set(GIVEN)
    if any(example.completion is not None for example in examples):
        columns.add("completion")
    return columns


def mix(parts: Sequence[Sequence[Example]], weights: Sequence[float], seed: int) -> list[Example]:
    """The shortest epoch that holds every item and gives each part its share. The loop shuffles it.

    Within a part, items are repeated equally often, give or take one; the seed picks those that get one more.
    """
    shares = [weight / max(weights) for weight in weights]
    scale = max(len(part) / share for part, share in zip(parts, shares, strict=True))
    if scale * sum(shares) - sum(map(len, parts)) > MAX_REPEATS:
        raise UserError(
            f"task.train_file: with these weights an epoch repeats over {MAX_REPEATS:,} examples. "
            "Raise the weight of the largest file, or take a slice of it, such as [:10000]."
        )
    mixed: list[Example] = []
    for number, (part, share) in enumerate(zip(parts, shares, strict=True)):
        copies, rest = divmod(round(scale * share), len(part))
        mixed += list(part) * copies + random.Random(derive_seed(seed, "mix", number)).sample(part, rest)
    return mixed
