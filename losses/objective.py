"""What the loop needs from an objective."""

from collections.abc import Collection, Sequence
from typing import Any, ClassVar, NamedTuple

from oneloop.losses.options import DistillOptions, PolicyOptions
from oneloop.records import Author, Example, Group, Row
from oneloop.settings.schema import Config as RunConfig
from oneloop.settings.schema import ObjectiveConfig


class TaskFacts(NamedTuple):
    examples: Sequence[Example]
    has_rewards: bool
    reward_names: Collection[str]


class Objective:
    """Turns scored groups into rows, and does nothing else. Name a subclass in the config as `file.py:Class`.

    Every rank sees all of a step's groups, and must return the same rows.
    """

    Config: ClassVar[type[ObjectiveConfig]] = ObjectiveConfig
    """The keys of the `objective` section. Subclass `ObjectiveConfig` to add some."""

    authors: Sequence[Author] = ("student",)
    """Who may write the completions. A `reference` group holds the example's own answer, once."""

    needs_rewards = True
    """False if it can train on a task that has none. Evaluation can then report its loss."""

    needs_references = False
    """True if it reads `group.reference`."""

    def __init__(self, run: RunConfig) -> None:
        self.run = run
        self.config: Any = run.objective
        self.policy_options = self.config if isinstance(self.config, PolicyOptions) else PolicyOptions()
        self.distill_options = self.config if isinstance(self.config, DistillOptions) else None
        self.context_kind = "none"

    def prepare(self, task: TaskFacts) -> None:
        """Refuse a task that will not do, by raising `UserError`. No weights are loaded yet."""

    def author(self, seed: int) -> Author:
        """Who writes one example's completions. `seed` is that example's own."""
        return self.authors[0]

    def probe(self, group: Group) -> Row | None:
        """A row for the teacher to score before `rows` is called. The result is `group.teacher_gain`."""
        return None

    def rows(self, groups: Sequence[Group]) -> list[Row]:
        raise NotImplementedError(f"{type(self).__name__} must define rows(groups)")

    def metrics(self, groups: Sequence[Group], rows: Sequence[Row]) -> dict[str, float]:
        """Anything more to log for the step."""
        return {}
