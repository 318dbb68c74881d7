"""Measure a step: sum and average metrics over micro-batches, ranks and agents, and record time and memory."""

import math
import resource
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from statistics import fmean
from typing import Any

import psutil
import torch

from oneloop.runtime import ranks
from oneloop.runtime.errors import UserError

Metrics = dict[str, float]
GIB = 2**30
# Dense bf16 TFLOP/s from the makers' data sheets. The first name that occurs in the GPU's name counts.
PEAK_TFLOPS = {"H100 PCIe": 756, "H100 NVL": 835, "H200 NVL": 835, "H100": 989, "H200": 989, "A100": 312, "B200": 2250}


class MetricSums:
    """Accumulates metrics, as sums or means, over all micro-batches of all ranks.

    The partial sums stay on the device until `total` reads them all at once, so adding to them never waits for the GPU.
    """

    def __init__(self) -> None:
        self._sums: dict[str, list[torch.Tensor]] = defaultdict(list)
        self._counts: dict[str, list[torch.Tensor]] = defaultdict(list)  # only for the metrics that are means

    def sum(self, name: str, values: torch.Tensor) -> None:
        """Add all of `values` to the metric `name`, which is reported as a sum."""
        self._sums[name].append(values.detach().sum(dtype=torch.float64))

    def mean(self, name: str, values: torch.Tensor, where: torch.Tensor | None = None) -> None:
        """Add the `values` at which the mask `where` is true to the metric `name`, which is reported as a mean.

        Pass a mask here and do not index by it, because boolean indexing waits for the GPU.
        """
        if where is None:
            where = torch.ones_like(values, dtype=torch.bool)
        self.sum(name, values.detach().where(where, False))  # False is a 0 that fits any dtype.
        self._counts[name].append(where.sum(dtype=torch.float64))

    def total(self) -> Metrics:
        """Return each metric's sum or mean over all ranks. A mean of no values is omitted. All ranks must call this."""
        gathered = ranks.all_gather(self._read_from_device())
        sums_by_rank = [sums for sums, _ in gathered]
        counts_by_rank = [counts for _, counts in gathered]
        names = dict.fromkeys(name for sums in sums_by_rank for name in sums)
        totals = {}
        for name in names:
            rank_counts = [counts[name] for counts in counts_by_rank if name in counts]
            divisor = sum(rank_counts) if rank_counts else 1  # A metric without counts is a sum.
            if divisor:
                totals[name] = sum(sums.get(name, 0.0) for sums in sums_by_rank) / divisor
        return totals

    def _read_from_device(self) -> tuple[Metrics, Metrics]:
        """Return this rank's sums and its counts as floats, with a single copy from the device."""
        tensor_lists = [*self._sums.values(), *self._counts.values()]
        values = torch.stack([torch.stack(tensors).sum() for tensors in tensor_lists]).tolist()
        num_sums = len(self._sums)
        sums = dict(zip(self._sums, values[:num_sums], strict=True))
        counts = dict(zip(self._counts, values[num_sums:], strict=True))
        return sums, counts


class Stopwatch:
    """Adds up the seconds that are spent in each part of a step. Use it as `with stopwatch("update"): ...`."""

    def __init__(self) -> None:
        self._seconds: Metrics = defaultdict(float)

    @contextmanager
    def __call__(self, part: str) -> Iterator[None]:
        """Add the block's duration to the metric `time/PART`, and label the block with that name in torch's profiler.

        At the end of the block, this waits for the GPU.
        """
        start = time.perf_counter()
        with torch.profiler.record_function(f"time/{part}"):
            yield
            if torch.cuda.is_available():
                torch.cuda.synchronize()
        self._seconds[f"time/{part}"] += time.perf_counter() - start

    def take(self) -> Metrics:
        """Return the `time/...` metrics that were measured since the last call, and reset them."""
        seconds = self._seconds
        self._seconds = defaultdict(float)
        return dict(seconds)


def mean_or_nan(values: Iterable[float]) -> float:
    """Return the mean of the values, or NaN if there are none or their sum cannot be computed."""
    try:
        return fmean(list(values) or [math.nan])
    except (OverflowError, ValueError):  # A user's metric may have both infinities, or a sum that no float holds.
        return math.nan


def mean_by_key(tables: Iterable[Mapping[str, float | None]]) -> dict[str, float]:
    """Average several dicts of metrics key by key. A dict in which a key is missing or None does not count for it."""
    values_by_name = defaultdict(list)
    for table in tables:
        for name, value in table.items():
            if value is not None:
                values_by_name[name].append(value)
    return {name: mean_or_nan(values) for name, values in values_by_name.items()}


def with_prefix(prefix: str, metrics: Metrics) -> Metrics:
    """Return the same metrics with `prefix/` before each name."""
    return {f"{prefix}/{name}": value for name, value in metrics.items()}


def without_prefix(prefix: str, metrics: Mapping[str, float]) -> Metrics:
    """Return the metrics whose names begin with `prefix/`, by the rest of their names."""
    start = f"{prefix}/"
    return {name.removeprefix(start): value for name, value in metrics.items() if name.startswith(start)}


def as_metrics(values: Any, source: str) -> Metrics:
    """Return the metrics that a user's code gave, with each tensor or NumPy scalar as a float.

    Raises `UserError`, with a message that begins with `source`, unless they are numbers by name.
    """
    if not isinstance(values, Mapping):
        raise UserError(f"{source} gave {values!r:.80}, and not a dict of metrics.")
    metrics = {}
    for name, value in values.items():
        if not isinstance(name, str) or name == "step":
            raise UserError(f"{source} gave a metric the name {name!r:.80}. A name is any text but `step`.")
        try:
            metrics[name] = value if type(value) is int else value.__float__()
        except (AttributeError, TypeError, ValueError, RuntimeError):
            raise UserError(f"{source} gave the metric {name} the value {value!r:.80}, which is no number.") from None
    return metrics


def merge_agent_metrics(results: Sequence[Metrics]) -> Metrics:
    """Average the update metrics of several trained models (agents), and keep each one's own under `agent_N/`.

    The counts of tokens and of FLOPs are summed and not averaged. A single agent's metrics are returned as they are.
    """
    if len(results) == 1:
        return results[0]
    metrics = mean_by_key(results)
    for name in ("tokens/forwarded", "perf/update_tflop"):
        if name in metrics:
            metrics[name] = sum(result[name] for result in results)
    for agent, result in enumerate(results):
        metrics |= with_prefix(f"agent_{agent}", result)
    return metrics


def step_performance(metrics: Metrics, engine_memory: int) -> Metrics:
    """Return a step's `perf/...` metrics: tokens per second, and the highest peak memory of any rank so far.

    On a GPU, TFLOP/s and reserved memory are added, and MFU if the GPU's model is known. `engine_memory` is the bytes
    that the sampling engine holds, which are subtracted to give the trainer's own peak. All ranks must call this.
    """
    peak_bytes = peak_memory()
    peaks_by_rank = ranks.all_gather((peak_bytes, peak_bytes - engine_memory))
    performance = {
        "perf/update_tokens_per_second": metrics["tokens/forwarded"] / metrics["time/update"],
        "perf/peak_memory_gib": max(total_bytes for total_bytes, _ in peaks_by_rank) / GIB,
        "perf/trainer_memory_gib": max(trainer_bytes for _, trainer_bytes in peaks_by_rank) / GIB,
    }
    if torch.cuda.is_available():  # Between replays, a CUDA graph's activations are reserved but not allocated.
        performance["perf/reserved_memory_gib"] = max(ranks.all_gather(torch.cuda.max_memory_reserved())) / GIB
    if metrics.get("time/sample"):
        tokens = metrics.get("tokens/written", metrics["tokens/sampled"])  # They differ in a partial rollout.
        performance["perf/sample_tokens_per_second"] = tokens / metrics["time/sample"]
    if torch.cuda.is_available():
        tflops_per_gpu = metrics["perf/update_tflop"] / metrics["time/update"] / ranks.world_size()
        performance["perf/tflops_per_gpu"] = tflops_per_gpu
        peak_tflops = _peak_tflops_of_gpu()
        if peak_tflops:
            performance["perf/mfu"] = tflops_per_gpu / peak_tflops
    return performance


def _peak_tflops_of_gpu() -> int | None:
    """Return the current GPU's peak dense bf16 TFLOP/s from a table of known GPUs, or None if it is not listed."""
    gpu_name = torch.cuda.get_device_name()
    for name, tflops in PEAK_TFLOPS.items():
        if name in gpu_name:
            return tflops
    return None


@contextmanager
def profiled(folder: Path, step: int, step_to_profile: int | None) -> Iterator[None]:
    """Run the block under torch's profiler if `step` is `step_to_profile`, and otherwise run it plainly.

    Each rank writes a Chrome trace to `folder/profile/step-N-rank-R.json`.
    """
    if step != step_to_profile:
        yield
        return
    with torch.profiler.profile(record_shapes=True) as profiler:
        yield
    (folder / "profile").mkdir(parents=True, exist_ok=True)
    profiler.export_chrome_trace(str(folder / "profile" / f"step-{step}-rank-{ranks.rank()}.json"))


def memory_in_use() -> int:
    """Return the bytes that torch has allocated on the GPU, or without a GPU the process's resident memory."""
    return torch.cuda.memory_allocated() if torch.cuda.is_available() else psutil.Process().memory_info().rss


def peak_memory() -> int:
    """Return the peak so far of the bytes that torch has allocated on the GPU, or without a GPU of resident memory."""
    if torch.cuda.is_available():
        return torch.cuda.max_memory_allocated()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
