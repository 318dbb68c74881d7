"""What the loop needs from a task."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, ClassVar, Literal

from oneloop.records import Example, JointAction, Prompt, Sample, Score
from oneloop.settings.schema import Config as RunConfig
from oneloop.settings.schema import TaskConfig

Split = Literal["train", "eval"]
History = tuple[JointAction, ...]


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

    reward_names: Collection[str] = ()
    """The keys of its scores' `rewards`. `routed` needs one that says whether a sample is correct."""

    def __init__(self, config: Any, seed: int) -> None:
        self.config = config
        self.seed = seed

    def prepare(self, run: RunConfig, fits: Callable[[Prompt], bool]) -> None:
        """Called once, before `examples`. `fits` says whether a prompt is within the limit."""

    def examples(self, split: Split) -> Sequence[Example] | Mapping[str, Sequence[Example]]:
        """The split's examples. `eval` may be several sets by name, or empty, which means no evaluation."""
        raise NotImplementedError(f"{type(self).__name__} must define examples(split)")

    def contents_by_key(self) -> Mapping[str, Iterable[Any]] | None:
        """What was read for each config key that names data, such as `train_file`. A resume compares it.

        Items are plain data or dataclasses. With None, the examples themselves are compared.
        """
        return None

    def in_epoch(self, example: Example, epoch: int) -> Example:
        """A training example as this epoch sees it."""
        return example

    def prompt(self, example: Example, agent: int, history: History) -> Prompt:
        """What an agent sees, given the action that each earlier turn handed off."""
        return example.prompt

    def prompts(self, states: Sequence[tuple[Example, History]], agents: int) -> Sequence[list[Prompt]]:
        """`prompt` for each agent of each state. Override this one to work on a whole turn at once."""
        return [[self.prompt(example, agent, history) for agent in range(agents)] for example, history in states]

    def score(self, samples: Sequence[Sample]) -> Sequence[float | Score | None]:
        """A reward for each sample, or None for one that cannot be graded. A call holds whole groups."""
        raise NotImplementedError(f"{type(self).__name__} must define score(samples)")

    def score_joint(self, actions: Sequence[JointAction]) -> Sequence[float | Score | None]:
        """A reward that each action's agents share. Override this one, not `score`, to see agents and history."""
        return self.score([action.samples[-1] for action in actions])

    def summarize(self, samples: Sequence[Sample]) -> dict[str, float]:
        """Metrics of a whole evaluation that are no mean over its samples."""
        return {}

    def unload(self) -> None:
        """Called when its phase has finished, to free any model that it holds."""

    @property
    def has_rewards(self) -> bool:
        return type(self).score is not Task.score or type(self).score_joint is not Task.score_joint
