"""oneloop beside TRL: the same model, prompts, precision, lengths and threads. Needs `pip install trl`.

Every step trains on the same prompts. The first step warms up and is not counted. On a GPU both compute in
bf16, and both sample with vLLM where it is installed.
"""

import argparse
import importlib.util
import json
import os
import sys
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import torch

from . import workloads
from .runs import ROOT, RUNS, Cost, measure, metrics, train, write_rows

LR = 1e-7  # the models stay put, so both trainers sample the same distribution
TRL_ROWS_ON_CPU = 2  # per pass; faster than 8 on the `short` shape


class Workload(NamedTuple):
    objective: str
    prompts: int
    group: int
    new_tokens: int


WORKLOADS = {
    "short": Workload("grpo", 4, 8, 24),
    "long": Workload("grpo", 2, 8, 256),
    "self-distill": Workload("self_distill", 4, 8, 24),
    "sft": Workload("sft", 16, 1, 256),
    "short-distinct": Workload("grpo", 4, 8, 24),
}


def rows_for(name: str, count: int, gsm8k: Path) -> list[dict[str, Any]]:
    if name in ("long", "sft"):
        return workloads.gsm8k(gsm8k, count, range(22, 27) if name == "long" else range(1000))
    return workloads.sudoku(count, common_start=name != "short-distinct")


def run_ours(name: str, spec: dict[str, Any]) -> Cost:
    objective = {"name": spec["objective"]}
    if spec["objective"] == "self_distill":
        objective |= {"context": "column", "context_column": "privileged_context"}
    settings = {
        "model": {"path": spec["model"]},
        "task": {"name": "prompts", "train_file": spec["data"], "rewards": {"varied": workloads.REWARD}},
        "objective": objective,
        "rollout": {"engine": spec["engine"], "group_size": spec["group"], "max_new_tokens": spec["new_tokens"]},
        "train": {
            "steps": spec["steps"],
            "prompts_per_step": spec["prompts"],
            "lr": LR,
            "activation_checkpointing": False,
        },
        "checkpoint": {"every": 0, "save_final": False},
    }
    (config := RUNS / f"speed/{name}.yaml").write_text(json.dumps(settings))
    return train(config, f"speed/{name}-oneloop", *spec["overrides"])


def run_trl(name: str, spec: dict[str, Any]) -> Cost:
    (file := RUNS / f"speed/{name}.json").write_text(json.dumps(spec | {"output": str(RUNS / f"speed/{name}-trl")}))
    return measure([sys.executable, "-m", "benchmarks.trl_peer", str(file)], f"speed/{name}-trl")


def summary(name: str, cost: Cost) -> dict[str, float]:
    steps = metrics(name)[1:]
    assert all(step["grad_norm"] > 0 for step in steps), f"{name} skipped its work"
    parts = {
        part: fmean(step.get(f"time/{part}", 0) for step in steps) for part in ("step", "sample", "update", "sync")
    }
    peak = steps[-1]["perf/peak_memory_gib"] if torch.cuda.is_available() else cost.peak_mb / 1024
    return parts | {"peak": peak, "length": fmean(step["rollout/length"] for step in steps)}


def plot(results: dict[str, dict[str, dict[str, float]]]) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 3), layout="constrained")
    axes = figure.subplots()
    for shift, trainer, colour in ((-0.2, "TRL", "0.6"), (0.2, "oneloop", "C0")):
        seconds = [result[trainer]["step"] for result in results.values()]
        bars = axes.barh([place + shift for place in range(len(results))], seconds, 0.4, label=trainer, color=colour)
        axes.bar_label(bars, fmt="%.1f", padding=2)
    axes.set(yticks=range(len(results)), yticklabels=list(results), xlabel="seconds per step (less is better)")
    axes.margins(x=0.1)
    axes.invert_yaxis()
    axes.legend()
    figure.savefig(ROOT / "docs/figures/speed.png", dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS)[:4], help=", ".join(WORKLOADS))
    parser.add_argument("--gsm8k", type=Path, default=Path(os.environ.get("ONELOOP_TEST_DATA", "."), "gsm8k"))
    parser.add_argument("--model", default=workloads.MODEL)
    parser.add_argument("--steps", type=int, default=2, help="timed steps")
    parser.add_argument("--prompts", type=int, help="per step, in place of the workload's")
    parser.add_argument("--only", choices=["oneloop", "TRL"])
    parser.add_argument("--trl-micro-batch", type=int, help="rows per pass (default: 2; on a GPU, all)")
    parser.add_argument("--set", action="append", default=[], metavar="key=value", help="override a key of ours")
    parser.add_argument("--plot", action="store_true", help="write docs/figures/speed.png")
    args, cuda = parser.parse_args(), torch.cuda.is_available()
    engine = "vllm" if cuda and importlib.util.find_spec("vllm") else "torch"
    device = torch.cuda.get_device_name() if cuda else f"{torch.get_num_threads()} threads"
    print(f"{args.model}, {device}, {engine} engine\n")
    print("| Workload | Trainer | Step, s | Sampling | Update | Sync | Peak GiB | Mean length |\n" + "|---" * 8 + "|")
    results: dict[str, dict[str, dict[str, float]]] = {}
    for name in args.workloads:
        work = WORKLOADS[name]._replace(prompts=args.prompts or WORKLOADS[name].prompts)
        data = write_rows(f"speed/{name}.jsonl", rows_for(name, work.prompts, args.gsm8k))
        spec = work._asdict() | {"data": str(data), "model": args.model, "steps": args.steps + 1, "lr": LR}
        rows = args.trl_micro_batch or (work.prompts * work.group if cuda else TRL_ROWS_ON_CPU)
        spec |= {"engine": engine, "micro_batch": rows, "overrides": args.set}
        results[name] = {}
        for trainer, run in (("oneloop", run_ours), ("TRL", run_trl)):
            if args.only in (None, trainer):
                row = results[name][trainer] = summary(f"speed/{name}-{trainer.lower()}", run(name, spec))
                label = f"TRL, {rows} rows a pass" if trainer == "TRL" else trainer
                print(
                    f"| {name} | {label} | " + " | ".join(f"{value:.2f}" for value in row.values()) + " |", flush=True
                )
        if not args.only:
            ours, theirs = results[name].values()
            speed, memory = theirs["step"] / ours["step"], ours["peak"] / theirs["peak"]
            print(f"| {name} | **ratio** | **{speed:.1f}×** | | | | {memory:.2f} | |", flush=True)
    if args.plot:
        plot(results)


if __name__ == "__main__":
    main()
