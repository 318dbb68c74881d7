"""A reward for any task whose answer is a set.

With prediction P, target T and k = |P ∩ T|:

    R = g·k(k+1)/2 − b·|P \\ T| − m·|T \\ P| + x·[P = T] − c·[|P| ≠ |T|] − empty·[P = ∅] − singleton·[|P| = 1 < |T|]

The form of the m, x and c terms is our own.
"""

from collections.abc import Set
from typing import Literal

from oneloop.settings.fields import Factor, Section


class SetReward(Section):
    """Penalties are positive numbers."""

    reward_good: Factor = 1.25
    """g: the k-th right element earns k times this."""
    penalty_bad: Factor = 1.0
    """b: for each wrong element."""
    penalty_malformed: Factor = 4.0
    """For an answer that does not parse; nothing else then applies."""
    penalty_empty: Factor = 0.5
    """For the empty set."""
    penalty_singleton: Factor = 1.5
    """For one element where the target has several. Sudoku applies it in stage 1 only."""
    penalty_missing: Factor = 0.75
    """m: for each element left out."""
    exact_match_bonus: Factor = 2.0
    """x: for exactly the target."""
    cardinality_mismatch_penalty: Factor = 1.0
    """c: for a set of the wrong size."""
    cardinality_mismatch: Literal["flat", "gap"] = "flat"
    """`gap` multiplies c by the difference in size."""

    def reward(self, predicted: Set[object] | None, target: Set[object], punish_singleton: bool = True) -> float:
        """`predicted` is None for a malformed answer."""
        if predicted is None:
            return -self.penalty_malformed
        hits, gap = len(predicted & target), abs(len(predicted) - len(target))
        return (
            self.reward_good * hits * (hits + 1) / 2
            - self.penalty_bad * len(predicted - target)
            - self.penalty_missing * len(target - predicted)
            + self.exact_match_bonus * (predicted == target)
            - self.cardinality_mismatch_penalty * (gap if self.cardinality_mismatch == "gap" else gap > 0)
            - self.penalty_empty * (not predicted)
            - self.penalty_singleton * (punish_singleton and len(predicted) == 1 < len(target))
        )
