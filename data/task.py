"""What the loop needs from a task."""

from collections.abc import Sequence
from typing import Any, ClassVar, Literal

from oneloop.configs.schema import TaskConfig
from oneloop.records import Example, Sample, Score

Split = Literal["train", "eval"]


class Task:
    """Subclass this, and name the class in the config as `file.py:Class`.

    Every rank builds the task, and must get the same examples: draw from `self.seed`.
    """

    Config: ClassVar[type[TaskConfig]] = TaskConfig
    """The keys of the `task` section. Subclass `TaskConfig` to add some."""

    headline = "reward"
    """The evaluation metric that chooses `best/`, without its `eval/`."""

    uniform_prompts = False
    """True if prompts have about one length and all have references, so that start-up checks only a few."""

    def __init__(self, config: Any, seed: int) -> None:
        self.config = config
        self.seed = seed

    def examples(self, split: Split) -> Sequence[Example]:
        """The split's examples. An empty `eval` means that there is no evaluation."""
        raise NotImplementedError(f"{type(self).__name__} must define examples(split)")

    def score(self, samples: Sequence[Sample]) -> Sequence[float | Score]:
        """A reward for each sample. A call holds whole groups."""
        raise NotImplementedError(f"{type(self).__name__} must define score(samples)")

    def summarize(self, samples: Sequence[Sample]) -> dict[str, float]:
        """Metrics of a whole evaluation that are no mean over its samples."""
        return {}

    @property
    def has_rewards(self) -> bool:
        return type(self).score is not Task.score
