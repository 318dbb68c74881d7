"""Do sweeps answer the question? `python -m benchmarks.sweeps ranking`, or `halving`."""

import argparse
import os
import re
import subprocess
import sys
from collections import Counter

import numpy as np

from oneloop.runtime.progress import read_metrics
from oneloop.settings import yaml_text
from tests.support.simulated_sweeps import winners

from .runs import ROOT, RUNS

SWEEPS = 1000
SIMULATIONS = {  # each variant's true mean, and the standard deviation of its runs. The first is never worse.
    "8 equal": ([0] * 8, [1] * 8),
    "One of 8 is better by 3 deviations": ([3, *[0] * 7], [1] * 8),
    "The same, and one diverges": ([3, *[0] * 6, -100], [*[1] * 7, 20]),
    "2 equal": ([0, 0], [1, 1]),
    "2 equal, and 6 collapsed": ([0, 0, *[-20] * 6], [1, 1, *[0] * 6]),
    "2 equal, and 6 worse with a third of the noise": ([0, 0, *[-20] * 6], [1, 1, *[1 / 3] * 6]),
}
RATES = [1e-5, 3e-5, 1e-4, 3e-4, 1e-3, 3e-3, 1e-2, 3e-2]


def ranking() -> None:
    """How often a winner is named, with 3 seeds, beside the rule that always names the variant of the best run."""
    print("| Variants | Names a winner | Names the first | The best run is the first's |\n|---|---|---|---|")
    for name, (means, deviations) in SIMULATIONS.items():
        counts = Counter(winners(means, deviations, sweeps=SWEEPS))
        noise = np.random.default_rng(0).normal(size=(SWEEPS, len(means), 3))
        scores = np.array(means)[:, None] + np.array(deviations)[:, None] * noise
        best_run = (scores.max(axis=2).argmax(axis=1) == 0).mean()
        print(f"| {name} | {1 - counts[None] / SWEEPS:.1%} | {counts[0] / SWEEPS:.1%} | {best_run:.1%} |")


def halving() -> None:
    """Eight rates for the tiny model's SFT with three seeds, first with halving, and then resumed to the full sweep."""
    folder = RUNS / "sweeps" / "halving"
    folder.mkdir(parents=True, exist_ok=True)
    train = {"steps": 400, "prompts_per_step": 16, "warmup_steps": 20}
    phases = [{"name": "sft", "objective": {"name": "sft"}, "train": train}]
    overrides = {"phases": phases, "task.eval_puzzles": 40, "eval.every": 50, "log.rollouts_every": 0}
    settings = {"config": str(ROOT / "configs/quickstart.yaml"), "output_dir": str(folder), "overrides": overrides}
    file = folder.with_suffix(".yaml")
    file.write_text(yaml_text.dump(settings | {"grid": {"train.lr": RATES}, "seeds": [0, 1, 2]}))
    for option in ("halving=true", "halving=false"):
        command = [str(ROOT / "launch/sweep.sh"), str(file), "--wait", option]
        done = subprocess.run(command, env=os.environ | {"PYTHON": sys.executable}, stdout=subprocess.PIPE, text=True)
        steps = sum(read_metrics(path)[-1]["step"] for path in folder.glob("*/sft/metrics.jsonl"))
        print(f"{option}: {steps} steps", *re.split(r"\n\n", done.stdout)[1:], sep="\n", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["ranking", "halving"])
    globals()[parser.parse_args().part]()
