"""Supervised fine-tuning."""

from collections.abc import Sequence

from oneloop.losses.objective import Objective
from oneloop.records import Group, Row, Term, samples_of


class Sft(Objective):
    """Cross-entropy on each example's reference answer and its end token, as a mean over the step's tokens."""

    authors = ("reference",)
    needs_rewards = False
    built_in_terms = ("cross_entropy",)

    def rows(self, groups: Sequence[Group]) -> list[Row]:
        """Return a `Row` for each sample, a ground-truth answer, with cross-entropy weight 1 on every token."""
        return [Row(sample, cross_entropy=Term(1.0, count=sample.length)) for sample in samples_of(groups)]
