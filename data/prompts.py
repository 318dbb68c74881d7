"""A user's own file of prompts, scored by their own reward functions."""

from collections.abc import Sequence
from typing import Any

from pydantic import Field

from oneloop.configs.paths import InputFile
from oneloop.configs.schema import TaskConfig
from oneloop.data.files import read_rows
from oneloop.data.reward_functions import GIVEN, RewardConfig, RewardFunction, score_samples
from oneloop.data.task import Split, Task
from oneloop.records import Example, Sample, Score
from oneloop.runtime.errors import UserError


class PromptsConfig(TaskConfig):
    train_file: InputFile
    """Rows with a `prompt` (text or messages), a `completion` where one is needed, and any other columns."""
    eval_file: InputFile | None = None
    """Held-out rows. Unset: no evaluation."""
    columns: dict[str, str] = Field(default_factory=dict)
    """Our name to the file's, such as `{prompt: question, completion: answer}`."""
    rewards: dict[str, RewardConfig | None] = Field(default_factory=dict)
    """Reward functions by name. The reward is their weighted sum. Null removes an inherited one."""


class PromptsTask(Task):
    Config = PromptsConfig
    config: PromptsConfig

    def __init__(self, config: PromptsConfig, seed: int) -> None:
        super().__init__(config, seed)
        self._examples = {"train": self._read(config.train_file), "eval": self._read(config.eval_file)}
        train = self._examples["train"]
        columns = {name for example in train for name in example.info} - set(GIVEN)
        if any(example.completion is not None for example in train):
            columns.add("completion")
        self.functions = [RewardFunction(name, reward, columns) for name, reward in config.rewards.items() if reward]

    def examples(self, split: Split) -> Sequence[Example]:
        return self._examples[split]

    def score(self, samples: Sequence[Sample]) -> list[Score]:
        return score_samples(self.functions, samples)

    @property
    def has_rewards(self) -> bool:
        return bool(self.functions)

    def _read(self, file: str | None) -> list[Example]:
        examples = [self._example(origin, row) for origin, row in read_rows(file)] if file else []
        if file and not examples:
            raise UserError(f"{file} is empty: it holds no example.")
        return examples

    def _example(self, origin: str, row: dict[str, Any]) -> Example:
        for ours, theirs in ({"prompt": "prompt"} | self.config.columns).items():
            if theirs not in row:
                raise UserError(
                    f"{origin}: no column '{theirs}'. It has {', '.join(row)}. Set task.columns.{ours} to one of them."
                )
        row |= {ours: row[theirs] for ours, theirs in self.config.columns.items()}
        prompt, completion = row.pop("prompt"), row.pop("completion", None)
        is_chat = isinstance(prompt, list) and all(
            isinstance(m, dict) and {"role", "content"} <= m.keys() for m in prompt
        )
        if not prompt or not (is_chat or isinstance(prompt, str)):
            raise UserError(f"{origin}: the prompt must be text, or messages with a role and content.")
        return Example(prompt, None if completion is None else str(completion), row, origin)
