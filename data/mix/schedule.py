"""Which task of a mix each position in the stream of training prompts belongs to.

A task with the share s makes its draw j = 0, 1, ... at the time (j + 1/2) / s, and the stream has all draws in order of
time. This is the Sainte-Laguë method of apportionment. It gives every step nearly the exact shares, and needs no state
but the position.
"""

import math
from collections.abc import Mapping
from fractions import Fraction
from typing import NamedTuple

HALF = Fraction(1, 2)


class Draws(NamedTuple):
    """The draws that one task has within a stretch of the mix's stream."""

    positions: list[int]  # in the mix's stream
    own_positions: range  # in the task's own stream of shuffled epochs


class Schedule:
    """Assigns the positions of the stream to the tasks, in proportion to their weights."""

    def __init__(self, weights: Mapping[str, float]) -> None:
        """Keep each share as an exact fraction, in order of name, so that the order in the config does not matter."""
        total = sum(map(Fraction, weights.values()))
        self.shares = {name: Fraction(weights[name]) / total for name in sorted(weights) if weights[name]}

    def assign(self, positions: range) -> dict[str, Draws]:
        """Return the draws within these consecutive positions, for each task that has any."""
        # By this time at most `positions.start` draws have been made, and at most one for each task is missing.
        counts = self._draws_until(max(Fraction(0), positions.start - HALF * len(self.shares)))
        next_times = {name: (counts[name] + HALF) / share for name, share in self.shares.items()}
        assigned: dict[str, list[int]] = {name: [] for name in self.shares}
        for position in range(sum(counts.values()), positions.stop):
            name = min(next_times, key=next_times.__getitem__)
            counts[name] += 1
            next_times[name] += 1 / self.shares[name]
            if position >= positions.start:
                assigned[name].append(position)
        return {name: Draws(own, range(counts[name] - len(own), counts[name])) for name, own in assigned.items() if own}

    def epoch_size(self, sizes: Mapping[str, int]) -> int:
        """Return after how many positions each task has had as many draws as it has examples, which `sizes` gives."""
        end = max((sizes[name] - HALF) / share for name, share in self.shares.items())
        return sum(self._draws_until(end).values())

    def _draws_until(self, time: Fraction) -> dict[str, int]:
        """Return how many draws each task has made up to and including this time."""
        return {name: math.floor(time * share + HALF) for name, share in self.shares.items()}
