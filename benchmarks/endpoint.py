"""An outside agent: `learning` the box task, the tokens `forwarded`, and its `overhead` beside `task.environment`."""

import argparse
from collections.abc import Sequence
from statistics import fmean, median
from typing import Any

from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support import outside_agents
from tests.support.templates import FOLDER

from . import episodes, workloads
from .episodes import ASK, BOX, LABELS, NAMED, WORDS, run, taught_the_form, tiny
from .runs import ROOT, RUNS, curve, write_rows

AGENT = f"{ROOT}/examples/box_agent.py:run"
UNTRAINED = f"{ROOT}/benchmarks/endpoint_parts.py:Untrained"


def boxes() -> str:
    return str(write_rows("episodes/agent-boxes.jsonl", ({"prompt": ASK["content"], "label": x} for x in LABELS)))


def learning(seeds: Sequence[int]) -> None:
    """The model is that of `benchmarks.episodes learning`.

    Until it has learned to read the tool's result, its rate of calls drifts at random, and can end near 0. The KL
    penalty holds that rate.
    """
    for seed in seeds:
        model = taught_the_form(f"form-{seed}", tiny(seed, WORDS), (0, 1), 60, 32, 3e-3)
        task = {"train_file": boxes(), "eval_file": boxes(), "agent": AGENT}
        rollout = {"group_size": 32, "max_new_tokens": 4, "turns": 3, "lock_step": True}
        settings = {"train": {"steps": 200, "lr": 3e-4}, "eval": {"every": 20, "samples": 64}}
        run(f"agent-{seed}", model, task, seed=seed, rollout=rollout, objective={"kl_beta": 0.05}, **settings)
        rewards = curve(f"episodes/agent-{seed}", "eval/reward")
        first_above = next((step for step, reward in rewards if reward > 0.9), None)
        print(f"seed {seed}: reward {rewards[0][1]:.2f} to {rewards[-1][1]:.2f}, over 0.9 from step {first_above}")


def forwarded() -> None:
    task = {"train_file": boxes(), "agent": f"{outside_agents.__file__}:twenty_turns"}
    rollout = {"turns": 20, "group_size": 2, "max_new_tokens": 32}
    (step,) = run("agent-forwarded", tiny(0), task, rollout=rollout, train={"steps": 1, "prompts_per_step": 1})
    episodes.print_forwarded("agent-forwarded", step)


def overhead(engine: str, size: str) -> None:
    """256 episodes of the box task at once. The model has been taught to look twice, and then to answer.

    The update is not timed, so it is left out.
    """
    if size == "tiny":
        model = taught_the_form("twice", tiny(0, WORDS), (2,), 100, 4, 3e-3)
    else:
        tokenizer, start = AutoTokenizer.from_pretrained(workloads.MODEL), RUNS / "episodes/smollm"
        tokenizer.chat_template = (FOLDER / "qwen2_5.jinja").read_text()
        tokenizer.save_pretrained(start)
        AutoModelForCausalLM.from_pretrained(workloads.MODEL).save_pretrained(start)
        model = taught_the_form("smollm-twice", start, (2,), 30, 2, 1e-4)
    tasks: dict[str, dict[str, Any]] = {
        "`task.environment`": {"environment": BOX, "rewards": {"accuracy": NAMED}},
        "`task.agent`": {"agent": AGENT},
        "`task.agent`, with a new client in each episode": {"agent": "benchmarks.endpoint_parts.with_own_client"},
    }
    rollout = {"engine": engine, "group_size": 64, "turns": 3, "max_new_tokens": 48, "max_model_len": 512}
    rollout |= {"temperature": 0.7, "vllm": {"args": {"enforce_eager": True}}}
    print("| Through | Rollout, s | Turns | Tokens sampled | Decoding iterations |\n|---|---|---|---|---|")
    for label, task in tasks.items():
        settings = {"rollout": rollout, "train": {"steps": 3, "lr": 0}, "objective": {"name": UNTRAINED}}
        steps = run("agent-overhead", model, {"train_file": boxes()} | task, **settings)
        seconds = median(step["time/step"] - step["time/update"] - step.get("time/sync", 0) for step in steps)
        means = [fmean(step[name] for step in steps) for name in ("rollout/turns", "tokens/sampled")]
        iterations = fmean(step["rollout/decode_steps"] for step in steps)
        print(f"| {label} | {seconds:.2f} | {means[0]:.2f} | {means[1]:.0f} | {iterations:.0f} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=["learning", "forwarded", "overhead"])
    parser.add_argument("--engine", choices=["torch", "vllm"], default="torch", help="for `overhead`")
    parser.add_argument("--model", choices=["smollm", "tiny"], default="smollm", help="for `overhead`")
    parser.add_argument("--seeds", type=int, nargs="+", default=episodes.SEEDS, help="for `learning`")
    args = parser.parse_args()
    if args.name == "learning":
        learning(args.seeds)
    elif args.name == "forwarded":
        forwarded()
    else:
        overhead(args.engine, args.model)
