"""What the loop needs from an objective."""

from collections.abc import Sequence
from typing import Any, ClassVar

from oneloop.configs.schema import Config as RunConfig
from oneloop.configs.schema import ObjectiveConfig
from oneloop.losses.options import PolicyOptions
from oneloop.records import Author, Group, Row


class Objective:
    """Turns scored groups into rows, and does nothing else. Name a subclass in the config as `file.py:Class`.

    Every rank sees all of a step's groups, and must return the same rows.
    """

    Config: ClassVar[type[ObjectiveConfig]] = ObjectiveConfig
    """The keys of the `objective` section. Subclass `ObjectiveConfig` to add some."""

    authors: Sequence[Author] = ("student",)
    """Who may write the completions. A `reference` group holds the example's own answer, once."""

    needs_rewards = True
    """False if it can train on a task that has none. Evaluation then also reports its loss."""

    def __init__(self, run: RunConfig) -> None:
        self.run = run
        self.config: Any = run.objective
        self.policy_options = self.config if isinstance(self.config, PolicyOptions) else PolicyOptions()

    def author(self, seed: int) -> Author:
        """Who writes one example's completions. `seed` is that example's own."""
        return self.authors[0]

    def rows(self, groups: Sequence[Group]) -> list[Row]:
        raise NotImplementedError(f"{type(self).__name__} must define rows(groups)")
