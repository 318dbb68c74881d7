"""oneloop beside TRL: the same model, prompts, precision, lengths and threads. Needs `pip install trl`.

Every step trains on the same prompts. The first step warms up, and times are the medians of the others.
On a GPU both compute in bf16, and both sample with vLLM where it is installed.
"""

import argparse
import importlib.util
import json
import os
import sys
from pathlib import Path
from statistics import fmean, median
from typing import Any, NamedTuple

import torch
from torch.utils.benchmark import Timer

from oneloop.models.linear import linear

from . import workloads
from .runs import KEEP_MEMORY, ROOT, RUNS, Cost, export_commit, measure, metrics, train, write_rows

LR = 1e-7  # the models stay put, so both trainers sample the same distribution
COLUMNS = ("Workload", "Trainer", "Step, s", "Floor, s", "Sampling", "Update", "Peak GiB", "Length", "Speed", "Memory")
CONTEXT_TOKENS = 230  # that the teacher reads with each prompt, its template included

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


def run_ours(name: str, spec: dict[str, Any], label: str, tree: Path, overrides: list[str]) -> list[Figures]:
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
    run = f"speed/{name}-{label}"
    return timed_steps(run, train(config, run, *overrides, tree=tree))


def run_trl(name: str, spec: dict[str, Any], rows: int) -> list[Figures]:
    run = f"speed/{name}-trl-{rows}"
    (file := RUNS / f"{run}.json").write_text(json.dumps(spec | {"output": str(RUNS / run), "micro_batch": rows}))
    return timed_steps(run, measure([sys.executable, "-m", "benchmarks.trl_peer", str(file)], run))


def timed_steps(name: str, cost: Cost) -> list[Figures]:
    steps = metrics(name)[1:]
    assert all(step["grad_norm"] > 0 for step in steps), f"{name} skipped its work"
    peak = steps[-1]["perf/peak_memory_gib"] if torch.cuda.is_available() else cost.peak_mb / 1024
    return [step | {"peak": peak} for step in steps]


def summary(steps: list[Figures]) -> Figures:
    parts = {part: median(step.get(f"time/{part}", 0) for step in steps) for part in ("step", "sample", "update")}
    return parts | {"peak": max(step["peak"] for step in steps), "length": fmean(s["rollout/length"] for s in steps)}


def matmul_tflops() -> float:
    """The best of a few large matmuls, in the trainers' precision and by either library."""
    cuda = torch.cuda.is_available()
    square = torch.randn(8192, 8192, device="cuda").bfloat16() if cuda else torch.randn(2048, 2048)
    kernels = [torch.mm] + [linear] * (not cuda)
    timers = (
        Timer("kernel(x, x)", globals={"kernel": k, "x": square}, num_threads=torch.get_num_threads()) for k in kernels
    )
    return 2 * len(square) ** 3 / min(min(timer.blocked_autorange(min_run_time=2).times) for timer in timers) / 1e12


def needed_tflop(work: Workload, steps: list[Figures]) -> float:
    """With prompts shared. Sampling and a teacher each add a forward pass, which is a third of the update."""
    update, tokens = (fmean(step[name] for step in steps) for name in ("perf/update_tflop", "tokens/forwarded"))
    teacher = (work.objective == "self_distill") * (1 + work.prompts * CONTEXT_TOKENS / tokens)
    return update * (3 + (work.objective != "sft") + teacher) / 3


def show(name: str, trainer: str, own: Figures, floor: float, trl: Figures | None) -> None:
    """The last two cells are TRL's time over this row's, and this row's peak over TRL's."""
    values = own["step"], floor, own["sample"], own["update"], own["peak"], own["length"]
    cells = [f"{value:.2f}" if value else "" for value in values]
    cells += [f"{trl['step'] / own['step']:.1f}×", f"{own['peak'] / trl['peak']:.2f}"] if trl else ["", ""]
    print(f"| {name} | {trainer} | {' | '.join(cells)} |", flush=True)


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
    parser.add_argument("--model", default=workloads.MODEL, help="or `hybrid`, for a small Qwen3.5 with random weights")
    parser.add_argument("--steps", type=int, default=3, help="timed steps")
    parser.add_argument("--beside", metavar="COMMIT", help="also run this commit of oneloop")
    parser.add_argument("--rounds", type=int, default=1, help="runs of oneloop and of that commit")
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
    if args.model == "hybrid":
        args.model = str(workloads.write_hybrid(RUNS / "speed/hybrid"))
    engine = "vllm" if cuda and importlib.util.find_spec("vllm") else "torch"
    device = torch.cuda.get_device_name() if cuda else f"{torch.get_num_threads()} threads"
    trees = {args.beside: export_commit(args.beside, RUNS / "speed/commit")} if args.beside else {}
    trees, rate = {} if args.only == "TRL" else trees | {"oneloop": ROOT}, matmul_tflops()
    print(f"{args.model}, {device}, {engine} engine, matmuls at {rate:.3f} TFLOP/s\n")
    print(f"| {' | '.join(COLUMNS)} |\n" + "|---" * len(COLUMNS) + "|")
    results: dict[str, dict[str, Figures]] = {}
    for name in args.workloads:
        work = WORKLOADS[name]._replace(prompts=args.prompts or WORKLOADS[name].prompts)
        data = write_rows(f"speed/{name}.jsonl", rows_for(name, work.prompts, args.gsm8k))
        spec = work._asdict() | {"data": str(data), "model": args.model, "steps": args.steps + 1, "lr": LR}
        spec["engine"] = engine
        result = results[name] = {}
        steps: dict[str, list[Figures]] = {label: [] for label in trees}
        for _ in range(args.rounds):  # in turns, so that a machine's slow minutes fall on both
            for label, tree in trees.items():
                steps[label] += run_ours(name, spec, label, tree, args.set)
        floor = needed_tflop(work, steps["oneloop"]) / rate if trees else 0
        if args.only != "oneloop":
            sizes = args.trl_micro_batch or [work.prompts * work.group if cuda else work.trl_rows]
            tries = {rows: summary(run_trl(name, spec, rows)) for rows in sizes}
            for rows, figures in tries.items():
                show(name, f"TRL, micro-batches of {rows}", figures, floor, None)
            result["TRL"] = min(tries.values(), key=lambda figures: figures["step"])
        for label in trees:
            result[label] = summary(steps[label])
            show(name, label, result[label], floor, result.get("TRL"))
    if args.plot:
        plot(results)


if __name__ == "__main__":
    main()
