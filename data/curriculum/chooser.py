"""Builds the curriculum that a config names, and stands between it and the loop."""

import operator
from collections.abc import Collection, Sequence
from typing import Any

from oneloop.data.curriculum.curriculum import Curriculum
from oneloop.data.curriculum.pass_rate import PassRateCurriculum
from oneloop.data.scoring import check_reward_name
from oneloop.records import WHOLE_REWARD, Example, ExampleState, samples_of
from oneloop.runtime import ranks
from oneloop.runtime.errors import UserError, reporting_errors_of
from oneloop.runtime.logs.metrics import Metrics, as_metrics, with_prefix
from oneloop.runtime.state.keeper import Keeper, ObjectKeeper
from oneloop.settings import plugins
from oneloop.settings.schema import CurriculumConfig

KEY = "train.curriculum"


class Chooser:
    """Calls one task's curriculum, checks what it returns, and shows it the samples of the examples that it chose."""

    def __init__(
        self, config: CurriculumConfig, examples: Sequence[Example], seed: int, reward_names: Collection[str]
    ) -> None:
        """Build the user's curriculum or the built-in one. `reward_names` are those of the task's rewards."""
        self.curriculum: Curriculum
        if config.name:
            cls = plugins.load(f"{KEY}.name", config.name, {})
            if not (isinstance(cls, type) and issubclass(cls, Curriculum) and cls.choose is not Curriculum.choose):
                raise UserError(f"{KEY}.name: {config.name} must subclass oneloop.Curriculum, and define `choose`.")
            with reporting_errors_of(cls, f"{KEY}: {cls.__name__}"):
                self.curriculum = cls(examples, seed, **config.args)
        else:
            self.curriculum = PassRateCurriculum(examples, seed, config, _reward_that_passes(config, reward_names))
        self.examples = examples
        self.label = f"{KEY}: {type(self.curriculum).__name__}"
        self.index_by_id: dict[int, int] = {}  # of the examples that are being sampled

    def choose(self, example_ids: Sequence[int], step: int) -> list[int]:
        """Return the index of the example that is to get each of these ids. All ranks must call this."""
        with reporting_errors_of(self.curriculum.choose, f"{self.label}.choose"):
            indices = [operator.index(index) for index in self.curriculum.choose(len(example_ids), step)]
        if len(indices) != len(example_ids) or not all(0 <= index < len(self.examples) for index in indices):
            raise UserError(
                f"{self.label}.choose must return {len(example_ids)} indices from 0 to {len(self.examples) - 1}, "
                f"and returned {indices!r:.120}."
            )
        if any(of_rank != indices for of_rank in ranks.all_gather(indices)):
            raise UserError(
                f"{self.label}.choose gives the ranks different examples. Derive any random choice from self.seed and "
                "the step."
            )
        self.index_by_id.update(zip(example_ids, indices, strict=True))
        return indices

    def observe(self, states: Sequence[ExampleState]) -> None:
        """Show the curriculum the samples of each of these examples, which it has chosen."""
        with reporting_errors_of(self.curriculum.observe, f"{self.label}.observe"):
            for state in states:
                self.curriculum.observe(self.index_by_id.pop(state.example_id), samples_of(state.groups))

    def metrics(self) -> Metrics:
        """Return the curriculum's metrics under `curriculum/`."""
        with reporting_errors_of(self.curriculum.metrics, f"{self.label}.metrics"):
            metrics = self.curriculum.metrics()
        return with_prefix("curriculum", as_metrics(metrics, f"{self.label}.metrics"))

    def keeper(self, label: str, examples_checksum: int) -> Keeper:
        """Return the keeper of the curriculum's state. `label` names the curriculum in messages."""
        keeper = ObjectKeeper(label, self.curriculum)
        if not keeper.has_state:
            return keeper
        return ObjectKeeper(label, _StateWithItsExamples(label, self.curriculum, examples_checksum))


class _StateWithItsExamples:
    """Saves a curriculum's state with a checksum of its examples. Its indices mean nothing for other examples."""

    def __init__(self, label: str, curriculum: Any, checksum: int) -> None:
        self.label = label
        self.curriculum = curriculum
        self.checksum = checksum

    def state_dict(self) -> dict[str, Any]:
        """Return the curriculum's state, and the checksum."""
        return {"examples": self.checksum, "curriculum": self.curriculum.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Give the curriculum its state, or print a warning if that was saved for other examples."""
        if state["examples"] == self.checksum:
            self.curriculum.load_state_dict(state["curriculum"])
        else:
            ranks.print0(f"warning: the training examples have changed, so {self.label} starts afresh.")


def _reward_that_passes(config: CurriculumConfig, reward_names: Collection[str]) -> str:
    """Return the name of the reward that says whether a sample passes. Raise `UserError` if the task lacks it."""
    if config.reward is None:
        return "accuracy" if "accuracy" in reward_names else WHOLE_REWARD
    check_reward_name(f"{KEY}.reward", config.reward, reward_names)
    return config.reward
