"""A mix of two tasks of single replies and one of episodes, and the plain computation of its loss."""

import itertools
from pathlib import Path

import torch

from oneloop.engines.engine import Engine
from tests.support import callers, plain
from tests.support.runs import REWARDS, write_jsonl

HERE = Path(__file__)
OTHER_ROWS = [{"question": f"What is {n} doubled?", "answer": str(2 * n), "number": 10 + n} for n in range(3)]
SHORT = {
    "name": "prompts",
    "train_file": "train.jsonl",
    "system_prompt": "Be brief.",
    "rewards": {"accuracy": f"{REWARDS}:noise"},
    "rollout": {"max_new_tokens": 2},
}
LONG = {
    "name": "prompts",
    "weight": 2,
    "train_file": "other.jsonl",
    "columns": {"prompt": "question", "completion": "answer"},
    "rewards": {"accuracy": f"{HERE}:only_for_doubling"},
}
BOX = {"name": "prompts", "train_file": "train.jsonl"} | callers.BOX["task"]
BOX["rollout"] = callers.BOX["rollout"] | {"lock_step": True}
THREE = {"short": SHORT, "long": LONG, "box": BOX}


def only_for_doubling(prompts, completion_ids, **_):
    assert all("doubled" in prompt for prompt in prompts)
    return [5 + sum(ids) % 7 / 7 for ids in completion_ids]


def print_each_engine_call():
    sample = Engine.sample
    Engine.sample = lambda *arguments: print(f"<{len(arguments[2])} requests>") or sample(*arguments)


def mix_trial(trial, tasks, *layers, model=None):
    run = trial({"task": {"name": "mix", "tasks": tasks}, "train": {"prompts_per_step": 8}}, *layers, model=model)
    write_jsonl(run.folder / "other.jsonl", OTHER_ROWS)
    return run


def of_task(lines, name):
    return [line for line in lines if line["task"] == name]


def whole_samples(lines):
    """Each sample as the list of its turns. A single reply is a list of one."""
    numbered = [line | {"episode": line.get("episode", -number)} for number, line in enumerate(lines, 1)]
    return callers.episodes(numbered)


def grpo_loss(model, lines):
    terms = []
    for _, group in itertools.groupby(whole_samples(lines), lambda turns: turns[0]["example_id"]):
        samples = list(group)
        advantages = plain.advantages([turns[-1] | {"turn": 0} for turns in samples])
        terms += [-a * callers.transcript_logprobs(model, turns) for turns, a in zip(samples, advantages, strict=True)]
    return torch.cat(terms).mean()
