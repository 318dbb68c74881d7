"""GRPO and its variants: advantages from each group's rewards, and each variant's denominator."""

from collections.abc import Sequence
from statistics import fmean, stdev
from typing import Any, Literal

from pydantic import field_validator

from oneloop.losses.objective import Objective
from oneloop.losses.options import PolicyOptions
from oneloop.records import Group, Row, Sample, Term
from oneloop.runtime.errors import UserError
from oneloop.settings.schema import Config as RunConfig
from oneloop.settings.schema import ObjectiveConfig

Scale = Literal["group", "batch", "none"]
EPSILON = 1e-4


class GrpoConfig(ObjectiveConfig, PolicyOptions):
    scale_rewards: Scale | None = None
    """Whose standard deviation divides the advantage. Unset: `none` for `dr_grpo`, else `group`."""
    mask_truncated: bool = False
    """Leave samples that hit the length limit out of the loss. Their rewards still enter the baseline."""

    @field_validator("scale_rewards", mode="before")
    @classmethod
    def _from_flag(cls, value: Any) -> Any:
        return ("group" if value else "none") if isinstance(value, bool) else value


class Grpo(Objective):
    Config = GrpoConfig

    def __init__(self, run: RunConfig) -> None:
        super().__init__(run)
        if run.rollout.group_size < 2:
            raise UserError("rollout.group_size: GRPO compares the samples of a prompt, so it needs at least 2.")

    def rows(self, groups: Sequence[Group]) -> list[Row]:
        scale: Scale = self.config.scale_rewards or ("none" if self.config.loss == "dr_grpo" else "group")
        values = advantages([[s.reward if s.graded else None for s in group.samples] for group in groups], scale)
        return [
            Row(sample, policy=self._term(sample, advantage), advantage=advantage)
            for group, group_values in zip(groups, values, strict=True)
            for sample, advantage in zip(group.samples, group_values, strict=True)
        ]

    def _term(self, sample: Sample, advantage: float) -> Term | None:
        if sample.truncated and self.config.mask_truncated:
            return None
        length = sample.length
        weight = 1.0 if advantage or self.config.kl_beta else 0.0
        match self.config.loss:
            case "grpo" | "gspo":  # the mean over samples of each one's mean
                return Term(weight / length, count=1)
            case "dr_grpo":  # a constant denominator
                return Term(weight, count=self.run.rollout.max_new_tokens)
            case _:
                return Term(weight, count=length)


def advantages(rewards: Sequence[Sequence[float | None]], scale: Scale) -> list[list[float]]:
    """(reward - group mean) / (sample standard deviation + 1e-4). Equal rewards give exactly zero, as does None."""
    everything = [reward for group in rewards for reward in group if reward is not None]
    batch_deviation = stdev(everything) if scale == "batch" and len(everything) > 1 else 0.0
    result = []
    for group in rewards:
        graded = [reward for reward in group if reward is not None]
        if len(set(graded)) < 2:
            result.append([0.0] * len(group))
            continue
        divisor = 1.0 if scale == "none" else (stdev(graded) if scale == "group" else batch_deviation) + EPSILON
        mean = fmean(graded)
        result.append([0.0 if reward is None else (reward - mean) / divisor for reward in group])
    return result
