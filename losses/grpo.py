"""GRPO and its variants: an advantage for each sample, and each loss's weights and denominator."""

import math
from collections.abc import Collection, Sequence
from typing import Any, ClassVar, Literal

from pydantic import field_validator

from oneloop.losses import advantages
from oneloop.losses.advantages import Scale
from oneloop.losses.objective import Objective
from oneloop.losses.options import PolicyOptions
from oneloop.records import Group, PerToken, Row, Sample, Term, samples_of
from oneloop.runtime.errors import UserError
from oneloop.settings.own_code import reaches_built_in
from oneloop.settings.schema import Config as RunConfig
from oneloop.settings.schema import ObjectiveConfig


class GrpoConfig(ObjectiveConfig, PolicyOptions):
    advantage: Literal["grpo", "rloo", "gdpo", "maxrl"] = "grpo"
    """How a group's rewards become advantages."""
    scale_rewards: Scale | None = None
    """Whose rewards' standard deviation divides the advantage.
    Unset: `group` for the advantage `grpo`, and `none` for the others and for the loss `dr_grpo`."""
    mask_truncated: bool = False
    """Leave samples that hit the length limit out of the loss. Their rewards still enter the baseline."""

    @field_validator("scale_rewards", mode="before")
    @classmethod
    def _from_flag(cls, value: Any) -> Any:
        return ("group" if value else "none") if isinstance(value, bool) else value


class Grpo(Objective):
    Config = GrpoConfig
    built_in_terms: ClassVar[Collection[str]] = ("policy",)

    def __init__(self, run: RunConfig) -> None:
        super().__init__(run)
        if not isinstance(self.config, GrpoConfig):
            raise UserError(f"objective.name: the Config of {type(self).__name__} must subclass Grpo.Config.")
        if run.rollout.group_size < 2 and self.needs_rewards and self.compares_samples:
            raise UserError("rollout.group_size: GRPO compares the samples of a prompt, so it needs at least 2.")

    @property
    def compares_samples(self) -> bool:
        """Whether the built-in advantages are in use."""
        return reaches_built_in(type(self), "advantages") and reaches_built_in(type(self), "rows")

    def rows(self, groups: Sequence[Group]) -> list[Row]:
        values = self.advantages(groups)
        if [len(own) if hasattr(own, "__len__") else None for own in values] != [len(g.samples) for g in groups]:
            raise UserError(f"{type(self).__name__}.advantages must return a list for each group, of one per sample.")
        return [
            Row(sample, policy=self._term(sample), advantage=advantage)
            for group, own in zip(groups, values, strict=True)
            for sample, advantage in zip(group.samples, own, strict=True)
        ]

    def advantages(self, groups: Sequence[Group]) -> Sequence[Sequence[PerToken]]:
        """For each sample of each group: a number, or one for each of its tokens."""
        config = self.config
        rewards = [[sample.reward if sample.graded else None for sample in group.samples] for group in groups]
        match config.advantage:
            case "grpo":
                values = list(map(advantages.grpo, rewards))
            case "rloo":
                values = list(map(advantages.rloo, rewards))
            case "maxrl":
                _refuse_negative_rewards(samples_of(groups))
                values = list(map(advantages.maxrl, rewards))
            case "gdpo":
                values = advantages.gdpo([list(map(_weighted_rewards, group.samples)) for group in groups])
                # Equal totals can have unequal parts, so any further scaling is by the advantages' own deviation.
                pairs = zip(values, rewards, strict=True)
                rewards = [[None if r is None else a for a, r in zip(*pair, strict=True)] for pair in pairs]
            case other:
                raise UserError(f"objective.advantage: Grpo.advantages does not know `{other}`.")
        is_scaled = config.advantage == "grpo" and config.loss != "dr_grpo"
        return advantages.scaled(values, rewards, config.scale_rewards or ("group" if is_scaled else "none"))

    def _term(self, sample: Sample) -> Term | None:
        if sample.truncated and self.config.mask_truncated:
            return None
        match self.config.loss:
            case "grpo" | "gspo" | "sapo":  # the mean over samples of each one's mean
                return Term(1 / sample.length, count=1)
            case "dr_grpo":  # a constant denominator
                return Term(1.0, count=self.run.rollout.max_new_tokens)
            case _:
                return Term(1.0, count=sample.length)


def _weighted_rewards(sample: Sample) -> advantages.Parts | None:
    if not (sample.score and sample.graded):
        return None
    rewards, weights = sample.score.rewards, sample.score.weights or {}
    if rewards.keys() <= {"overlong"}:  # the task names no parts
        rewards = rewards | {"": sample.reward - (rewards.get("overlong") or 0.0)}
    # A task's named rewards need not be the parts of its reward, and GDPO would then train on something else.
    total = sum(value or 0.0 for value in rewards.values())
    if not weights and not math.isclose(total, sample.reward, rel_tol=1e-6, abs_tol=1e-6):
        raise UserError(
            f"objective.advantage: `gdpo` trains on the named rewards {rewards}, whose sum is not the reward "
            f"{sample.reward:g}. Give the task's scores `weights`, or use another advantage."
        )
    return {name: (value, weights.get(name, 1.0)) for name, value in rewards.items() if value is not None}


def _refuse_negative_rewards(samples: Sequence[Sample]) -> None:
    for sample in (sample for sample in samples if sample.graded and sample.reward < 0):
        raise UserError(
            f"objective.advantage: `maxrl` divides by the mean reward, so none may be negative. A sample of "
            f"{sample.example.origin or 'an example'} got {sample.reward:g} ({sample.score and sample.score.rewards}). "
            "Remove the penalty, or use another advantage."
        )
