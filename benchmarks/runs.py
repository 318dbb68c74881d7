"""Start the trainer as a user would, and read and plot what it logged."""

import json
import subprocess
import sys
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
RUNS = ROOT / "runs" / "benchmarks"
Curve = list[tuple[int, float]]


def train(config: str | Path, name: str, *overrides: str) -> float:
    """Train into `RUNS / name`, with the output in a log beside it. Returns the seconds that it took."""
    log = RUNS / f"{name}.log"
    log.parent.mkdir(parents=True, exist_ok=True)
    command = [sys.executable, "train.py", str(config), f"output_dir={RUNS / name}", *overrides]
    start = time.monotonic()
    with log.open("a") as file:
        if subprocess.run(command, cwd=ROOT, stdout=file, stderr=file).returncode:
            sys.exit(f"{name} failed:\n{log.read_text()[-2000:]}")
    return time.monotonic() - start


def metrics(name: str) -> list[dict[str, Any]]:
    return [json.loads(line) for line in (RUNS / name / "metrics.jsonl").read_text().splitlines()]


def curve(name: str, metric: str) -> Curve:
    return [(line["step"], line[metric]) for line in metrics(name) if metric in line]


def plot(file: str, panels: Mapping[str, Mapping[str, Curve]]) -> None:
    """One panel per title and one line per label, into docs/figures."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(4.5 * len(panels), 3), layout="constrained")
    for axes, (title, curves) in zip(figure.subplots(1, len(panels), squeeze=False)[0], panels.items(), strict=True):
        for label, points in curves.items():
            axes.plot(*zip(*points, strict=True), label=label, marker=".")
        axes.set(title=title, xlabel="step")
        axes.grid(alpha=0.3)
        axes.legend()
    (ROOT / "docs" / "figures").mkdir(exist_ok=True)
    figure.savefig(ROOT / "docs" / "figures" / file, dpi=90)
