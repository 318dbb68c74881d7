"""The figures of a timed run, worked out in the same way from oneloop's metrics and from TRL's."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import median
from typing import Any

from .gpu_report import Figures

Line = Mapping[str, Any]  # of a metrics.jsonl


def median_of(steps: Sequence[Line], name: str) -> float:
    return median(step[name] for step in steps)


def median_times(steps: Sequence[Line]) -> Figures:
    """Seconds for the step and its parts. SFT neither samples nor syncs, and oneloop's last step does not sync.

    Medians pass over a step that captured a CUDA graph for a pack of a new size.
    """
    figures: Figures = {"timed_steps": len(steps)}
    for part in ("step", "sample", "update", "sync"):
        timed = [step for step in steps if f"time/{part}" in step]
        figures[part] = median_of(timed, f"time/{part}") if timed else 0.0
    return figures


def describe_times(figures: Figures, first_step: Line) -> str:
    parts = [f"{name} {1000 * figures[name]:,.1f}" for name in ("sample", "update", "sync") if figures[name]]
    return (
        f"step {1000 * figures['step']:,.1f} ms ({', '.join(parts)}), the median of {figures['timed_steps']}; "
        f"the first took {first_step['time/step']:.1f} s"
    )


def prompt_figures(prompt_ids: Sequence[Sequence[int]]) -> Figures:
    """Of the rows of one step. The digest does not depend on their order."""
    digest = hashlib.sha256(json.dumps(sorted(map(list, prompt_ids))).encode()).hexdigest()
    return {"rows": len(prompt_ids), "prompt_tokens": sum(map(len, prompt_ids)), "prompts_digest": digest}


def busy_seconds(trace: Path) -> float:
    """For how long kernels computed during the update. Tracing slows the host, so compare with an untraced step."""
    events = [event for event in json.loads(trace.read_bytes())["traceEvents"] if "dur" in event]
    (update,) = (event for event in events if (event["name"], event.get("cat")) == ("time/update", "user_annotation"))
    kernels = [event for event in events if event.get("cat") == "kernel" and not event["name"].startswith("nccl")]
    busy, reached = 0.0, update["ts"]
    for kernel in sorted(kernels, key=lambda event: event["ts"]):
        end = min(kernel["ts"] + kernel["dur"], update["ts"] + update["dur"])
        busy += max(0, end - max(kernel["ts"], reached))
        reached = max(reached, end)
    return busy / 1e6
