"""Episodes: `learning` from a final reward, the tokens `forwarded`, `waiting` for tools, and a step beside `trl`."""

import argparse
import json
import os
import random
import sys
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean, median
from typing import Any

from transformers import AutoModelForCausalLM, AutoTokenizer

from oneloop import read_samples
from oneloop.models.hf.scratch import byte_tokenizer
from tests.support import callers
from tests.support.models import write_model
from tests.support.templates import FOLDER

from . import speed, workloads
from .runs import KEEP_MEMORY, ROOT, RUNS, curve, measure, metrics, plot, train, write_rows

BOX, NAMED = f"{ROOT}/examples/box.py:Box", f"{ROOT}/examples/box.py:named"
ASK = {"role": "user", "content": "What is on the box?"}
LOOK = {"type": "function", "function": {"name": "look", "arguments": {"side": "top"}}}
LABELS, RULE = "1234", " Answer with the digit alone."
WORDS = f"<tool_call>{json.dumps(LOOK['function'])}</tool_call>", ASK["content"], RULE, "top: "
SEEDS = (2, 3, 4)  # the settings were chosen on 0 and 1


def run(name: str, model: Path, task: dict[str, Any], *overrides: str, **settings: Any) -> list[dict[str, Any]]:
    settings |= {"model": {"path": str(model)}, "task": {"name": "prompts"} | task, "checkpoint": {"every": 0}}
    train(write_rows(f"episodes/{name}.yaml", [settings]), f"episodes/{name}", *overrides)
    return metrics(f"episodes/{name}")


def tiny(seed: int, words: Sequence[str] = ()) -> Path:
    tokenizer = byte_tokenizer(list(words))
    tokenizer.chat_template = callers.TEMPLATE
    sizes = {"initializer_range": 0.1, "padding_rows": 0, "max_position_embeddings": 4096}
    return write_model(RUNS / f"episodes/tiny-{seed}", "wide", seed, tokenizer, (), **sizes)


def taught_the_form(name: str, model: Path, looks: Sequence[int], steps: int, prompts: int, lr: float) -> Path:
    """SFT on episodes that look so many times. Their answer is drawn at random, so it teaches nothing of the label."""
    rng, rows = random.Random(0), []
    for _ in range(steps * prompts):
        result = {"role": "tool", "name": "look", "content": f"top: {rng.choice(LABELS)}"}
        looking = [{"role": "assistant", "content": "", "tool_calls": [LOOK]}, result] * rng.choice(looks)
        ask = ASK | {"content": ASK["content"] + RULE}
        rows.append({"messages": [ask, *looking, {"role": "assistant", "content": rng.choice(LABELS)}]})
    task = {"train_file": str(write_rows(f"episodes/{name}.jsonl", rows)), "environment": BOX, "train_turns": "all"}
    run(name, model, task, objective={"name": "sft"}, train={"steps": steps, "prompts_per_step": prompts, "lr": lr})
    return RUNS / f"episodes/{name}/final"


def boxes() -> str:
    return str(write_rows("episodes/boxes.jsonl", ({"prompt": [ASK], "label": label} for label in LABELS)))


def learning() -> None:
    rewards, looks = {}, {}
    for seed in SEEDS:
        model = taught_the_form(f"form-{seed}", tiny(seed, WORDS), (0, 1), 60, 32, 3e-3)
        task = {"train_file": boxes(), "eval_file": boxes(), "environment": BOX, "rewards": {"accuracy": NAMED}}
        rollout = {"group_size": 32, "max_new_tokens": 4, "turns": 3, "lock_step": True}
        settings = {"train": {"steps": 300, "lr": 3e-4}, "eval": {"every": 20, "samples": 64}}
        run(name := f"box-{seed}", model, task, seed=seed, rollout=rollout, **settings)
        rewards[f"seed {seed}"] = own = curve(f"episodes/{name}", "eval/reward")
        looks[f"seed {seed}"] = calls = curve(f"episodes/{name}", "eval/tools/calls")
        print(f"seed {seed}: reward {own[0][1]:.2f} to {own[-1][1]:.2f}, calls {calls[0][1]:.2f} to {calls[-1][1]:.2f}")
    plot("episodes.png", {"Reward": rewards, "Calls per episode": looks})


def forwarded() -> None:
    talk = {"name": f"{callers.ENVIRONMENTS}:Talk", "least_turns": 20}
    rollout = {"turns": 20, "handoff": "none", "group_size": 2, "max_new_tokens": 32}
    (step,) = run("forwarded", tiny(0), talk, rollout=rollout, train={"steps": 1, "prompts_per_step": 1})
    print_forwarded("forwarded", step)


def print_forwarded(name: str, step: dict[str, Any]) -> None:
    lines = list(read_samples(RUNS / f"episodes/{name}/rollouts/step-1.jsonl"))
    sizes = [(len(line["prompt_ids"]) + len(line["completion_ids"]), "ended" in line) for line in lines]
    whole = sum(size for size, is_last in sizes if is_last)
    print(f"{len(lines)} turns in transcripts of {whole} tokens. As multiples of that:")
    print(f"each turn on its own {sum(size for size, _ in sizes) / whole:.2f}")
    print(f"the trainer          {step['tokens/forwarded'] / whole:.2f}")
    print(f"the built-in engine  {(step['tokens/prefilled'] + step['tokens/sampled'] - len(lines)) / whole:.2f}")


def waiting(engine: str) -> None:
    """A call is one token, so nearly all of an episode's own time is its tools'."""
    model = taught_the_form("always", tiny(0, WORDS), (5,), 100, 4, 3e-3)
    print("| `lock_step` | Rollout, s | Of that in the engine | Slowest episode's tools | Sum of each turn's slowest |")
    print("|---|---|---|---|---|")
    for lock_step in (False, True):
        log = write_rows("episodes/times.jsonl", [])
        rows = write_rows("episodes/slow.jsonl", [{"prompt": ASK["content"] + RULE, "log": str(log)}])
        task = {"train_file": str(rows), "environment": f"{ROOT}/benchmarks/slow_box.py:SlowBox"}
        rollout = {"engine": engine, "turns": 5, "max_new_tokens": 4, "temperature": 0.1, "lock_step": lock_step}
        rollout["tool_concurrency"] = 32
        rollout |= {"vllm": {"args": {"enforce_eager": True}}}
        steps = run("waiting", model, task, rollout=rollout, train={"steps": 6, "lr": 0})[1:]
        times = list(map(json.loads, log.read_text().splitlines()))[32:]
        assert {len(own) for own in times} == {4}, "the model did not call in every turn"
        by_step = [times[first : first + 32] for first in range(0, len(times), 32)]
        figures = (
            fmean(step["time/step"] - step["time/update"] - step["time/sync"] for step in steps),
            fmean(step["time/sample"] for step in steps),
            fmean(max(map(sum, own)) for own in by_step),
            fmean(sum(map(max, zip(*own, strict=True))) for own in by_step),
        )
        print(f"| {str(lock_step).lower()} | {' | '.join(f'{figure:.2f}' for figure in figures)} |")


def beside_trl() -> None:
    os.environ.update(KEEP_MEMORY)
    tokenizer, start = AutoTokenizer.from_pretrained(workloads.MODEL), RUNS / "episodes/smollm"
    tokenizer.chat_template = (FOLDER / "qwen2_5.jinja").read_text()
    tokenizer.save_pretrained(start)
    AutoModelForCausalLM.from_pretrained(workloads.MODEL).save_pretrained(start)
    model = taught_the_form("smollm-form", start, (1, 2, 3), 30, 4, 1e-4)
    task = {"train_file": boxes(), "environment": BOX, "rewards": {"accuracy": NAMED, "varied": workloads.REWARD}}
    rollout = {"turns": 4, "max_new_tokens": 48, "group_size": 8}
    results = {"oneloop": run("ours", model, task, rollout=rollout, train={"steps": 4, "lr": speed.LR})}
    spec = {"objective": "grpo", "model": str(model), "data": boxes(), "prompts": 4, "group": 8, "steps": 4}
    spec |= {"lr": speed.LR, "new_tokens": 4 * 48 + 3 * 32, "engine": "torch", "tool_rounds": 3}
    for rows in (4, 8):
        name = f"episodes/trl-{rows}"
        file = write_rows(f"{name}.json", [spec | {"output": str(RUNS / name), "micro_batch": rows}])
        measure([sys.executable, "-m", "benchmarks.trl_peer", str(file)], name)
        results[f"TRL, micro-batches of {rows}"] = metrics(name)
    print("| Trainer | Step, s | Update | Calls per episode |\n|---|---|---|---|")
    for label, (_, *steps) in results.items():
        assert all(step["grad_norm"] > 0 for step in steps), f"{label} skipped its work"
        times = " | ".join(f"{median(step[name] for step in steps):.1f}" for name in ("time/step", "time/update"))
        print(f"| {label} | {times} | {fmean(step['tools/calls'] for step in steps):.1f} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=["learning", "forwarded", "waiting", "trl"])
    parser.add_argument("--engine", choices=["torch", "vllm"], default="torch", help="for `waiting`")
    args = parser.parse_args()
    {"learning": learning, "forwarded": forwarded, "waiting": lambda: waiting(args.engine), "trl": beside_trl}[
        args.name
    ]()
