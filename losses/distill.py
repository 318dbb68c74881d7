"""Distillation from another model, on any mix of student samples, data-set answers and the teacher's own.

Unlike TRL's GOLD trainer, the author is drawn per example, and the denominator counts the tokens that
were really trained on, over the whole step.
"""

import random
from collections.abc import Sequence
from statistics import fmean

from oneloop.losses.objective import Objective
from oneloop.losses.options import Aggregation, DistillOptions
from oneloop.records import Author, Group, Row, Term
from oneloop.runtime.errors import UserError
from oneloop.settings.schema import Config as RunConfig
from oneloop.settings.schema import ObjectiveConfig, Share


class DistillConfig(ObjectiveConfig, DistillOptions):
    on_policy_fraction: Share = 0.5
    """Chance that the student writes an example's completions."""
    seq_kd: bool | Share = False
    """Whether the teacher writes the others, in place of the data set. A number is the chance of that."""


class Distill(Objective):
    Config = DistillConfig
    needs_rewards = False

    def __init__(self, run: RunConfig) -> None:
        super().__init__(run)
        if not self.config.teacher.path:
            raise UserError("objective.teacher.path: `distill` needs a teacher. For the model's own, use self_distill.")
        own, taught = self.config.on_policy_fraction, float(self.config.seq_kd)
        self.chances: dict[Author, float] = {
            "student": own,
            "teacher": (1 - own) * taught,
            "reference": (1 - own) * (1 - taught),
        }
        self.authors = [author for author, chance in self.chances.items() if chance]

    def author(self, seed: int) -> Author:
        return random.Random(seed).choices(list(self.chances), list(self.chances.values()))[0]

    def rows(self, groups: Sequence[Group]) -> list[Row]:
        rows = [Row(sample, lesson=self.tools.lesson(sample, None)) for group in groups for sample in group.samples]
        add_distill_terms(rows, [1.0] * len(rows), self.config.aggregation, self.run.rollout.max_new_tokens)
        return rows

    def metrics(self, groups: Sequence[Group], rows: Sequence[Row]) -> dict[str, float]:
        authors = [group.samples[0].author for group in groups]
        return {f"distill/by_{author}": fmean(a == author for a in authors) for author in self.chances}


def add_distill_terms(rows: Sequence[Row], weights: Sequence[float], aggregation: Aggregation, limit: int) -> None:
    """Give each row that has a lesson its term. Across tokenizers, a span's loss sits on its last token."""
    taught = sum(1 for row in rows if row.lesson and row.lesson.ends)
    for row, weight in zip(rows, weights, strict=True):
        if not (row.lesson and row.lesson.ends):
            row.distill = Term(0.0, count=1) if aggregation == "row_mean_with_masked" else None
            continue
        spans = len(row.lesson.ends)
        scale, count = {
            "token_mean": (1, spans),
            "row_sum": (1, 1),
            "row_mean": (1 / spans, 1),
            "row_mean_with_masked": (1 / spans, 1),
            "sum_over_limit": (1, limit / taught),
        }[aggregation]
        token_weights = [0.0] * len(row.sample.completion_ids)
        for end, _ in row.lesson.ends:
            token_weights[end - 1] = weight * scale
        row.distill = Term(token_weights, count)
