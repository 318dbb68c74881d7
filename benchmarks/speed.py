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
# For both trainers: glibc keeps freed memory, so that page faults on new tensors do not decide the result.
KEEP_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**40)}
COLUMNS = ("Workload", "Trainer", "Step, s", "Sampling", "Update", "Sync", "Peak GiB", "Length", "Speed", "Memory")
CHECKPOINTING = {"oneloop": "false", "oneloop, selective": "selective"}

Figures = dict[str, float]


class Workload(NamedTuple):
    objective: str
    prompts: int
    group: int
    new_tokens: int
    trl_rows: int  # per pass on the CPU: the fastest of the sizes tried


WORKLOADS = {
    "short": Workload("grpo", 4, 8, 24, 8),
    "long": Workload("grpo", 2, 8, 256, 4),
    "self-distill": Workload("self_distill", 4, 8, 24, 8),
    "sft": Workload("sft", 16, 1, 256, 2),
    "short-distinct": Workload("grpo", 4, 8, 24, 8),
}


def rows_for(name: str, count: int, gsm8k: Path) -> list[dict[str, Any]]:
    if name in ("long", "sft"):
        return workloads.gsm8k(gsm8k, count, range(22, 27) if name == "long" else range(1000))
    return workloads.sudoku(count, common_start=name != "short-distinct")


def run_ours(name: str, spec: dict[str, Any], checkpointing: str, overrides: list[str]) -> Figures:
    objective = {"name": spec["objective"]}
    if spec["objective"] == "self_distill":
        objective |= {"context": "column", "context_column": "privileged_context"}
    settings = {
        "model": {"path": spec["model"]},
        "task": {"name": "prompts", "train_file": spec["data"], "rewards": {"varied": workloads.REWARD}},
        "objective": objective,
        "rollout": {"engine": spec["engine"], "group_size": spec["group"], "max_new_tokens": spec["new_tokens"]},
        "train": {"steps": spec["steps"], "prompts_per_step": spec["prompts"], "lr": LR},
        "checkpoint": {"every": 0, "save_final": False},
    }
    (config := RUNS / f"speed/{name}.yaml").write_text(json.dumps(settings))
    run = f"speed/{name}-oneloop-{checkpointing}"
    return summary(run, train(config, run, f"train.activation_checkpointing={checkpointing}", *overrides))


def run_trl(name: str, spec: dict[str, Any], rows: int) -> Figures:
    run = f"speed/{name}-trl-{rows}"
    (file := RUNS / f"{run}.json").write_text(json.dumps(spec | {"output": str(RUNS / run), "micro_batch": rows}))
    return summary(run, measure([sys.executable, "-m", "benchmarks.trl_peer", str(file)], run))


def summary(name: str, cost: Cost) -> Figures:
    steps = metrics(name)[1:]
    assert all(step["grad_norm"] > 0 for step in steps), f"{name} skipped its work"
    parts = {
        part: fmean(step.get(f"time/{part}", 0) for step in steps) for part in ("step", "sample", "update", "sync")
    }
    peak = steps[-1]["perf/peak_memory_gib"] if torch.cuda.is_available() else cost.peak_mb / 1024
    return parts | {"peak": peak, "length": fmean(step["rollout/length"] for step in steps)}


def show(name: str, trainer: str, figures: Figures, trl: Figures | None = None) -> Figures:
    """The last two cells are TRL's time over this row's, and this row's peak over TRL's."""
    cells = [f"{value:.2f}" if value else "" for value in figures.values()]
    cells += [f"**{trl['step'] / figures['step']:.1f}×**", f"{figures['peak'] / trl['peak']:.2f}"] if trl else ["", ""]
    print(f"| {name} | {trainer} | {' | '.join(cells)} |", flush=True)
    return figures


def plot(results: dict[str, dict[str, Figures]]) -> None:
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
    parser.add_argument("--steps", type=int, default=3, help="timed steps")
    parser.add_argument("--prompts", type=int, help="per step, in place of the workload's")
    parser.add_argument("--only", choices=["oneloop", "TRL"])
    parser.add_argument("--trl-micro-batch", type=int, nargs="+", help="rows per pass to try (on a GPU, default: all)")
    parser.add_argument("--set", action="append", default=[], metavar="key=value", help="override a key of ours")
    parser.add_argument("--plot", action="store_true", help="write docs/figures/speed.png")
    args, cuda = parser.parse_args(), torch.cuda.is_available()
    if unknown := set(args.workloads) - set(WORKLOADS):
        parser.error(f"no workload {', '.join(sorted(unknown))}; there are {', '.join(WORKLOADS)}")
    if args.plot and args.only:
        parser.error("--plot needs both trainers; leave out --only")
    if args.only != "oneloop" and not importlib.util.find_spec("trl"):
        parser.error("TRL is not installed: pip install trl, or pass --only oneloop")
    os.environ.update(KEEP_MEMORY)
    engine = "vllm" if cuda and importlib.util.find_spec("vllm") else "torch"
    device = torch.cuda.get_device_name() if cuda else f"{torch.get_num_threads()} threads"
    print(f"{args.model}, {device}, {engine} engine\n\n| {' | '.join(COLUMNS)} |\n" + "|---" * len(COLUMNS) + "|")
    results: dict[str, dict[str, Figures]] = {}
    for name in args.workloads:
        work = WORKLOADS[name]._replace(prompts=args.prompts or WORKLOADS[name].prompts)
        data = write_rows(f"speed/{name}.jsonl", rows_for(name, work.prompts, args.gsm8k))
        spec = work._asdict() | {"data": str(data), "model": args.model, "steps": args.steps + 1, "lr": LR}
        spec["engine"] = engine
        result = results[name] = {}
        if args.only != "oneloop":
            sizes = args.trl_micro_batch or [work.prompts * work.group if cuda else work.trl_rows]
            tries = [show(name, f"TRL, passes of {rows}", run_trl(name, spec, rows)) for rows in sizes]
            result["TRL"] = min(tries, key=lambda figures: figures["step"])
        if args.only != "TRL":
            for label, checkpointing in CHECKPOINTING.items():
                result[label] = show(name, label, run_ours(name, spec, checkpointing, args.set), result.get("TRL"))
    if args.plot:
        plot(results)


if __name__ == "__main__":
    main()
