"""Sums and means over all micro-batches of all ranks."""

from collections import defaultdict

from torch import Tensor

from oneloop.runtime import ranks


class Tally:
    def __init__(self) -> None:
        self._sums: dict[str, float] = defaultdict(float)
        self._counts: dict[str, int] = defaultdict(int)

    def sum(self, name: str, values: Tensor) -> None:
        self._sums[name] += float(values.detach().sum())

    def mean(self, name: str, values: Tensor) -> None:
        self.sum(name, values)
        self._counts[name] += values.numel()

    def total(self) -> dict[str, float]:
        """A mean of no values is left out. Collective."""
        parts = ranks.all_gather((self._sums, self._counts))
        totals = {}
        for name in dict.fromkeys(name for sums, _ in parts for name in sums):
            counts = [counts[name] for _, counts in parts if name in counts]
            if count := sum(counts) if counts else 1:
                totals[name] = sum(sums.get(name, 0.0) for sums, _ in parts) / count
        return totals
