"""Gathering a step's numbers: over micro-batches and ranks, over agents, and from the clock."""

import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from statistics import fmean

import torch

from oneloop.runtime import ranks

Metrics = dict[str, float]


class MetricSums:
    """Sums and means over all micro-batches of all ranks."""

    def __init__(self) -> None:
        self._sums: dict[str, float] = defaultdict(float)
        self._counts: dict[str, int] = defaultdict(int)

    def sum(self, name: str, values: torch.Tensor) -> None:
        self._sums[name] += float(values.detach().sum())

    def mean(self, name: str, values: torch.Tensor) -> None:
        self.sum(name, values)
        self._counts[name] += values.numel()

    def total(self) -> Metrics:
        """A mean of no values is left out. Collective."""
        parts = ranks.all_gather((self._sums, self._counts))
        totals = {}
        for name in dict.fromkeys(name for sums, _ in parts for name in sums):
            counts = [counts[name] for _, counts in parts if name in counts]
            if count := sum(counts) if counts else 1:
                totals[name] = sum(sums.get(name, 0.0) for sums, _ in parts) / count
        return totals


class Stopwatch:
    """Seconds spent in each part of a step."""

    def __init__(self) -> None:
        self._seconds: Metrics = defaultdict(float)

    @contextmanager
    def __call__(self, part: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        self._seconds[f"time/{part}"] += time.perf_counter() - start

    def take(self) -> Metrics:
        seconds, self._seconds = self._seconds, defaultdict(float)
        return dict(seconds)


def means(tables: Iterable[Mapping[str, float | None]]) -> dict[str, float]:
    """Each key's mean over the tables that have a value for it."""
    values = defaultdict(list)
    for name, value in (item for table in tables for item in table.items()):
        if value is not None:
            values[name].append(value)
    return {name: fmean(column) for name, column in values.items()}


def under(prefix: str, metrics: Metrics) -> Metrics:
    return {f"{prefix}/{name}": value for name, value in metrics.items()}


def over_agents(results: Sequence[Metrics]) -> Metrics:
    """The means of the agents' updates, and each one's own."""
    if len(results) == 1:
        return results[0]
    metrics = means(results) | {"tokens/forwarded": sum(result["tokens/forwarded"] for result in results)}
    for agent, result in enumerate(results):
        metrics |= under(f"agent_{agent}", result)
    return metrics
