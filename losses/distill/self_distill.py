"""Self-distillation (SDPO): the student follows itself behind a prompt that holds more.

Unlike in lasgroup/SDPO, every sample is distilled by default, denominators cover the whole step, and a teacher
prompt that is too long loses context, never the question.
"""

from collections.abc import Sequence
from statistics import fmean
from typing import Literal

from pydantic import PositiveInt

from oneloop.losses.distill.contexts import choose_kind, contexts, feedback_of, is_success
from oneloop.losses.distill.distill import add_distill_terms
from oneloop.losses.objective import Objective, TaskFacts
from oneloop.losses.options import ContextKind, ContextOptions, DistillOptions
from oneloop.records import Context, Group, Row
from oneloop.settings.schema import ObjectiveConfig


class SelfDistillConfig(ObjectiveConfig, DistillOptions, ContextOptions):
    top_k: PositiveInt | None = 100
    """Compare only the student's most likely tokens. Null: the whole vocabulary."""
    mask: Literal["all", "with_context"] = "all"
    """Which samples are distilled."""


class SelfDistill(Objective):
    Config = SelfDistillConfig
    needs_rewards = False
    built_in_terms = ("distill",)
    context_kind: ContextKind

    def prepare(self, task: TaskFacts) -> None:
        defaults: list[ContextKind] = ["goals", "demonstration", "reference", "column"]
        self.context_kind = choose_kind(
            self.config, task, [*defaults, "none"] if self.config.teacher.path else defaults
        )

    def rows(self, groups: Sequence[Group]) -> list[Row]:
        otherwise = Context() if self.config.mask == "all" else None
        rows = [
            Row(sample, context=context or otherwise)
            for group in groups
            for sample, context in zip(group.samples, contexts(self.context_kind, self.config, group), strict=True)
        ]
        add_distill_terms(rows, [1.0] * len(rows), self.config.aggregation, self.run.rollout.max_new_tokens)
        return rows

    def metrics(self, groups: Sequence[Group], rows: Sequence[Row]) -> dict[str, float]:
        shown = [row.context.kinds if row.context else () for row in rows]
        metrics = {
            "reprompt_sample_fraction": fmean(row.context is not None for row in rows),
            "empty_target_batch": float(not any(row.active for row in rows)),
            "context_fraction": fmean(map(bool, shown)),
        }
        if self.context_kind == "demonstration":
            metrics |= {
                "success_group_fraction": fmean(any(is_success(self.config, s) for s in g.samples) for g in groups),
                "success_sample_fraction": fmean("demonstration" in kinds for kinds in shown),
                "feedback_available_fraction": fmean(bool(feedback_of(row.sample)) for row in rows),
                "feedback_used_fraction": fmean("feedback" in kinds for kinds in shown),
            }
        return {f"self_distillation/{name}": value for name, value in metrics.items()}
