"""From rewards to advantages, group by group. None is a sample without that reward: it enters no mean, and gets 0.

Equal rewards give exactly 0, so that their rows need not be forwarded.
"""

from collections.abc import Callable, Mapping, Sequence
from statistics import fmean, stdev
from typing import Literal

Rewards = Sequence[float | None]
Parts = Mapping[str, tuple[float, float]]  # a sample's rewards by name, each with its weight
Scale = Literal["group", "batch", "none"]
EPSILON = 1e-4


def grpo(rewards: Rewards) -> list[float]:
    """The reward less the group's mean."""
    return _from_mean(rewards, lambda excess, mean, count: excess)


def rloo(rewards: Rewards) -> list[float]:
    """The reward less the mean of the others."""
    return _from_mean(rewards, lambda excess, mean, count: excess * count / (count - 1))


def maxrl(rewards: Rewards) -> list[float]:
    """For rewards that are not negative. The rarer a prompt's success, the more it weighs."""
    return _from_mean(rewards, lambda excess, mean, count: excess / mean if mean else 0.0)


def gdpo(groups: Sequence[Sequence[Parts | None]]) -> list[list[float]]:
    """Each named reward's z-score in its group, their weighted sum, and that sum's z-score over the batch."""
    sums: list[list[float | None]] = []
    for group in groups:
        scores = {}
        for name in {name for parts in group for name in parts or ()}:
            rewards = [parts[name][0] if parts and name in parts else None for parts in group]
            (scores[name],) = scaled([grpo(rewards)], [rewards], "group")
        sums.append(
            [
                None if parts is None else sum(weight * scores[name][n] for name, (_, weight) in parts.items())
                for n, parts in enumerate(group)
            ]
        )
    return scaled([[total or 0.0 for total in group] for group in sums], sums, "batch")  # their mean is 0 already


def scaled(advantages: Sequence[Sequence[float]], rewards: Sequence[Rewards], scale: Scale) -> list[list[float]]:
    """Divided by the rewards' sample standard deviation plus 1e-4."""

    def divisor(values: Rewards) -> float:
        graded = [value for value in values if value is not None]
        return (stdev(graded) if len(graded) > 1 else 0.0) + EPSILON

    common = divisor([reward for group in rewards for reward in group]) if scale == "batch" else 1.0
    divisors = [
        divisor(own) if scale == "group" and any(a) else common for a, own in zip(advantages, rewards, strict=True)
    ]
    return [[value / by for value in group] for group, by in zip(advantages, divisors, strict=True)]


def _from_mean(rewards: Rewards, advantage: Callable[[float, float, int], float]) -> list[float]:
    graded = [reward for reward in rewards if reward is not None]
    if len(set(graded)) < 2:
        return [0.0] * len(rewards)
    mean = fmean(graded)
    return [0.0 if reward is None else advantage(reward - mean, mean, len(graded)) for reward in rewards]
