"""The distillation term's weights, and the objective that trains it alone with another model as teacher.

That works on any mix of student samples, data-set answers and the teacher's own.
Unlike TRL's GOLD trainer, the author is drawn per example, and the denominator counts the tokens that
were really trained on, over the whole step.
"""

import random
from array import array
from collections.abc import Sequence
from statistics import fmean

from torch import Tensor

from oneloop.losses.distill.cross_tokenizer import VocabularyMatch, cross_tokenizer_loss, merge
from oneloop.losses.objective import Objective
from oneloop.losses.options import Aggregation, DistillOptions
from oneloop.records import Author, Context, Group, Row, Spans, Term, samples_of
from oneloop.runtime.errors import UserError
from oneloop.settings.fields import Share
from oneloop.settings.schema import Config as RunConfig
from oneloop.settings.schema import ObjectiveConfig


class DistillConfig(ObjectiveConfig, DistillOptions):
    on_policy_fraction: Share = 0.5
    """Chance that the student writes an example's completions."""
    seq_kd: bool | Share = False
    """Whether the teacher writes the others, in place of the data set. A number is the chance of that."""


class Distill(Objective):
    Config = DistillConfig
    needs_rewards = False
    built_in_terms = ("distill",)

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
        rows = [Row(sample, context=Context()) for sample in samples_of(groups)]
        add_distill_terms(rows, [1.0] * len(rows), self.config.aggregation, self.run.rollout.max_new_tokens)
        return rows

    def metrics(self, groups: Sequence[Group], rows: Sequence[Row]) -> dict[str, float]:
        authors = [group.samples[0].author for group in groups]
        return {f"distill/by_{author}": fmean(a == author for a in authors) for author in self.chances}


def add_distill_terms(rows: Sequence[Row], weights: Sequence[float], aggregation: Aggregation, limit: int) -> None:
    """Give each row that has a context its term. Across tokenizers, a span's loss sits on its last token."""
    span_ends = [row.sample.for_teacher.ends if row.context else () for row in rows]
    taught = sum(map(bool, span_ends))
    for row, weight, ends in zip(rows, weights, span_ends, strict=True):
        if not ends:
            row.distill = Term(0.0, count=1) if aggregation == "row_mean_with_masked" else None
            continue
        scale, count = {
            "token_mean": (1, len(ends)),
            "row_sum": (1, 1),
            "row_mean": (1 / len(ends), 1),
            "row_mean_with_masked": (1 / len(ends), 1),
            "sum_over_limit": (1, limit / taught),
        }[aggregation]
        if len(ends) == row.sample.length:
            row.distill = Term(weight * scale, count)
            continue
        token_weights = array("f", [0.0]) * row.sample.length
        for end in ends:
            token_weights[end - 1] = weight * scale
        row.distill = Term(token_weights, count)


def span_divergence(objective: Objective, match: VocabularyMatch | None, student: Spans, teacher: Spans) -> Tensor:
    """The part of the loss that needs whole distributions, and so sees a chunk at a time: `tokens.divergence`."""
    if match and objective.distill_options:
        return cross_tokenizer_loss(objective.distill_options, match, merge(*student), merge(*teacher))
    logp_CV, ids_C, _, last_S = student
    logp_SV = logp_CV if len(last_S) == len(ids_C) else logp_CV[last_S]
    divergence_S = objective.divergence(logp_SV, teacher.logp_CV, ids_C[last_S])
    if not isinstance(divergence_S, Tensor) or divergence_S.shape != last_S.shape:
        raise UserError(f"{type(objective).__name__}.divergence must return a tensor with one number for each token.")
    return divergence_S
