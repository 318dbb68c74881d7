"""Measuring a step: sums over micro-batches, ranks and agents, seconds, throughput, memory and profiler traces."""

import math
import resource
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from statistics import fmean

import psutil
import torch

from oneloop.runtime import ranks

Metrics = dict[str, float]
# Dense bf16 TFLOP/s from the makers' data sheets. The first name that matches counts.
PEAK_TFLOPS = {"H100 PCIe": 756, "H100 NVL": 835, "H200 NVL": 835, "H100": 989, "H200": 989, "A100": 312, "B200": 2250}


class MetricSums:
    """Sums and means over all micro-batches of all ranks. They stay on the device until `total` reads them at once."""

    def __init__(self) -> None:
        self._sums: dict[str, list[torch.Tensor]] = defaultdict(list)
        self._counts: dict[str, list[torch.Tensor]] = defaultdict(list)

    def sum(self, name: str, values: torch.Tensor) -> None:
        self._sums[name].append(values.detach().sum(dtype=torch.float64))

    def mean(self, name: str, values: torch.Tensor, where: torch.Tensor | None = None) -> None:
        """Pass a mask as `where`: indexing by it would wait for the device."""
        where = torch.ones_like(values, dtype=torch.bool) if where is None else where
        self.sum(name, values.detach().where(where, False))
        self._counts[name].append(where.sum(dtype=torch.float64))

    def total(self) -> Metrics:
        """A mean of no values is left out. Collective."""
        tables = self._sums, self._counts
        read = iter(torch.stack([torch.stack(own).sum() for table in tables for own in table.values()]).tolist())
        parts = ranks.all_gather([{name: next(read) for name in table} for table in tables])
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
        with torch.profiler.record_function(f"time/{part}"):
            yield
            if torch.cuda.is_available():
                torch.cuda.synchronize()
        self._seconds[f"time/{part}"] += time.perf_counter() - start

    def take(self) -> Metrics:
        seconds, self._seconds = self._seconds, defaultdict(float)
        return dict(seconds)


def mean_or_nan(values: Iterable[float]) -> float:
    try:
        return fmean(list(values) or [math.nan])
    except (OverflowError, ValueError):  # A user's metric may have both infinities, or a sum that no float holds.
        return math.nan


def means(tables: Iterable[Mapping[str, float | None]]) -> dict[str, float]:
    """Each key's mean over the tables that have a value for it."""
    values = defaultdict(list)
    for name, value in (item for table in tables for item in table.items()):
        if value is not None:
            values[name].append(value)
    return {name: mean_or_nan(column) for name, column in values.items()}


def under(prefix: str, metrics: Metrics) -> Metrics:
    return {f"{prefix}/{name}": value for name, value in metrics.items()}


def over_agents(results: Sequence[Metrics]) -> Metrics:
    """The means of the agents' updates, and each one's own."""
    if len(results) == 1:
        return results[0]
    metrics = means(results) | {
        name: sum(own[name] for own in results) for name in ("tokens/forwarded", "perf/update_tflop")
    }
    for agent, result in enumerate(results):
        metrics |= under(f"agent_{agent}", result)
    return metrics


def step_performance(metrics: Metrics, engine_memory: int) -> Metrics:
    """Over all ranks. Collective."""
    peaks = ranks.all_gather((peak_memory(), peak_memory() - engine_memory))
    result = {
        "perf/update_tokens_per_second": metrics["tokens/forwarded"] / metrics["time/update"],
        "perf/peak_memory_gib": max(whole for whole, _ in peaks) / 2**30,
        "perf/trainer_memory_gib": max(own for _, own in peaks) / 2**30,
    }
    if torch.cuda.is_available():  # between replays, a CUDA graph's activations are reserved but not allocated
        result["perf/reserved_memory_gib"] = max(ranks.all_gather(torch.cuda.max_memory_reserved())) / 2**30
    if metrics.get("time/sample"):
        result["perf/sample_tokens_per_second"] = metrics["tokens/sampled"] / metrics["time/sample"]
    if torch.cuda.is_available():
        result["perf/tflops_per_gpu"] = metrics["perf/update_tflop"] / metrics["time/update"] / ranks.world_size()
        if peak := next((peak for name, peak in PEAK_TFLOPS.items() if name in torch.cuda.get_device_name()), None):
            result["perf/mfu"] = result["perf/tflops_per_gpu"] / peak
    return result


@contextmanager
def profiled(folder: Path, step: int, wanted: int | None) -> Iterator[None]:
    """Write a trace for Perfetto of the wanted step, one per rank."""
    if step != wanted:
        yield
        return
    with torch.profiler.profile(record_shapes=True) as profiler:
        yield
    (folder / "profile").mkdir(parents=True, exist_ok=True)
    profiler.export_chrome_trace(str(folder / "profile" / f"step-{step}-rank-{ranks.rank()}.json"))


def memory_in_use() -> int:
    """torch's allocations on CUDA, else the process's resident memory."""
    return torch.cuda.memory_allocated() if torch.cuda.is_available() else psutil.Process().memory_info().rss


def peak_memory() -> int:
    """The most of `memory_in_use` so far."""
    if torch.cuda.is_available():
        return torch.cuda.max_memory_allocated()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
