"""Throughput, peak memory and profiler traces."""

import resource
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from oneloop.runtime import ranks

# Dense bf16 TFLOP/s from the makers' data sheets. The first name that matches counts.
PEAK_TFLOPS = {"H100 PCIe": 756, "H100 NVL": 835, "H200 NVL": 835, "H100": 989, "H200": 989, "A100": 312, "B200": 2250}


def step_performance(metrics: dict[str, float], weights: Iterable[torch.Tensor]) -> dict[str, float]:
    """Over all ranks. FLOPs count matmuls with weights, and not attention or recomputation. Collective."""
    per_second = metrics["tokens/forwarded"] / metrics["time/update"]
    result = {
        "perf/update_tokens_per_second": per_second,
        "perf/peak_memory_gib": max(ranks.all_gather(_peak())) / 2**30,
    }
    if metrics.get("time/sample"):
        result["perf/sample_tokens_per_second"] = metrics["tokens/sampled"] / metrics["time/sample"]
    if torch.cuda.is_available():
        per_token = sum((6 if weight.requires_grad else 4) * weight.numel() for weight in weights)
        tflops = result["perf/tflops_per_gpu"] = per_token * per_second / ranks.world_size() / 1e12
        if peak := next((peak for name, peak in PEAK_TFLOPS.items() if name in torch.cuda.get_device_name()), None):
            result["perf/mfu"] = tflops / peak
    return result


def _peak() -> int:
    """Since the start: torch's allocations on CUDA, else the process's resident memory."""
    if torch.cuda.is_available():
        return torch.cuda.max_memory_allocated()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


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
