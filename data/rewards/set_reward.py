"""A reward for any task whose answer is a set.

With prediction P, target T and k = |P ∩ T|:

    R = g·k(k+1)/2 − b·|P \\ T| − m·|T \\ P| + x·[P = T] − c·[|P| ≠ |T|] − empty·[P = ∅] − singleton·[|P| = 1 < |T|]

Here g is `reward_good`, b is `penalty_bad`, m is `penalty_missing`, x is `exact_match_bonus`, and c is
`cardinality_mismatch_penalty`. The form of the m, x and c terms is our own.
"""

from collections.abc import Set
from typing import Literal

from oneloop.settings.fields import Factor, Section


class SetReward(Section):
    """The config keys of a reward that compares a predicted set with a target set. Penalties are positive numbers."""

    reward_good: Factor = 1.25
    """The reward for correct elements. The k-th correct element earns k times this."""
    penalty_bad: Factor = 1.0
    """The penalty for each element of the answer that is not in the target."""
    penalty_malformed: Factor = 4.0
    """The penalty for an answer that cannot be parsed. No other term then applies."""
    penalty_empty: Factor = 0.5
    """The penalty for answering with the empty set."""
    penalty_singleton: Factor = 1.5
    """The penalty for answering with one element when the target has several. Sudoku applies it in stage 1 only."""
    penalty_missing: Factor = 0.75
    """The penalty for each element of the target that the answer lacks."""
    exact_match_bonus: Factor = 2.0
    """The bonus for an answer that equals the target."""
    cardinality_mismatch_penalty: Factor = 1.0
    """The penalty for an answer whose size differs from the target's."""
    cardinality_mismatch: Literal["flat", "gap"] = "flat"
    """`flat` applies `cardinality_mismatch_penalty` once. `gap` multiplies it by the difference in size."""

    def reward(self, predicted: Set[object] | None, target: Set[object], punish_singleton: bool = True) -> float:
        """Score a predicted set against the target set. None stands for an unparsable answer, and gets a fixed penalty.

        The k-th correct element earns k times `reward_good`, and an exact match earns a bonus. There are penalties for
        wrong and missing elements, a wrong size, an empty set, and, with `punish_singleton`, a single element where the
        target has several.
        """
        if predicted is None:
            return -self.penalty_malformed
        correct_count = len(predicted & target)
        total = self.reward_good * correct_count * (correct_count + 1) / 2
        total -= self.penalty_bad * len(predicted - target)
        total -= self.penalty_missing * len(target - predicted)
        if predicted == target:
            total += self.exact_match_bonus
        size_gap = abs(len(predicted) - len(target))
        if self.cardinality_mismatch == "gap":
            total -= self.cardinality_mismatch_penalty * size_gap
        elif size_gap:
            total -= self.cardinality_mismatch_penalty
        if not predicted:
            total -= self.penalty_empty
        if punish_singleton and len(predicted) == 1 and len(target) > 1:
            total -= self.penalty_singleton
        return total
