"""Supervised fine-tuning: cross-entropy on the reference answer and its end token, as a mean over tokens."""

from collections.abc import Sequence

from oneloop.losses.objective import Objective
from oneloop.records import Group, Row, Term, samples_of


class Sft(Objective):
    authors = ("reference",)
    needs_rewards = False
    built_in_terms = ("cross_entropy",)

    def rows(self, groups: Sequence[Group]) -> list[Row]:
        return [Row(sample, cross_entropy=Term(1.0, count=sample.length)) for sample in samples_of(groups)]
