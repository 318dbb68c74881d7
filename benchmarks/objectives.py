"""Whether each advantage, loss, example and optimizer raises a reward: python -m benchmarks.objectives [CASE ...]

A tiny random model must write three even token ids, and gets a little for low ones. The case `classifier` has
SmolLM2-135M-Instruct go on with film reviews, for a sentiment classifier's reward.
"""

import json
import sys
from statistics import fmean

from . import reward
from .runs import ROOT, RUNS, curve, train, write_rows

STEPS, SEEDS = 40, (0, 1, 2)
EXAMPLES, SKEWED = ROOT / "examples", f"name: {ROOT / 'benchmarks/skewed_sampler.py'}:SkewedSampler"
CASES = {
    "grpo": [],
    "rloo": ["objective.advantage=rloo"],
    "gdpo": ["objective.advantage=gdpo"],
    "maxrl": ["objective.advantage=maxrl"],
    "sapo": ["objective.loss=sapo"],
    "dppo": ["objective.loss=dppo"],
    "entropy_bonus": ["objective.entropy_bonus=0.05"],
    "kl_with_ratio": ["objective={kl_beta: 0.05, kl_with_ratio: true}"],
    "token_mask": [f"objective={{{SKEWED}, sampler_mask: token}}", "rollout.max_logprob_gap=9"],
    "sequence_mask": [f"objective={{{SKEWED}, sampler_mask: sequence}}", "rollout.max_logprob_gap=9"],
    "muon": ["train.optimizer=muon"],
    "rlsd": [f"objective={{name: {EXAMPLES}/rlsd.py:Rlsd, teacher: live}}"],
    "high_entropy": [f"objective.name={EXAMPLES}/high_entropy.py:HighEntropy"],
    "distill_advantage": [  # its teacher is the first case's result
        f"objective.name={EXAMPLES}/distill_advantage.py:DistillAdvantage",
        f"objective.teacher.path={RUNS}/objectives/grpo-0/final",
    ],
    "no_training": ["train.lr=0"],
}
FILMS = ["movie", "plot", "acting", "ending", "script", "music", "director's work", "first hour"]


def first_and_last(name: str, metric: str, count: int) -> tuple[float, float]:
    values = [value for _, value in curve(name, metric)]
    return values[0], fmean(values[-count:])


def toy(case: str) -> None:
    rows = write_rows("objectives/toy.jsonl", [{"prompt": text, "completion": "bdf"} for text in "ABCD"])
    rewards = {"even": f"{reward.__file__}:even_ids", "low": {"function": f"{reward.__file__}:low_ids", "weight": 0.1}}
    settings = {
        "model": {"path": str(ROOT / "configs/models/tiny.yaml")},
        "task": {"name": "prompts", "train_file": str(rows), "rewards": rewards},
        "rollout": {"group_size": 16, "max_new_tokens": 3},
        "train": {"steps": STEPS, "lr": 3e-3, "passes": 2},
        "checkpoint": {"every": 0},
    }
    (config := RUNS / "objectives/toy.yaml").write_text(json.dumps(settings))
    results = []
    for seed in SEEDS:
        train(config, name := f"objectives/{case}-{seed}", f"seed={seed}", *CASES[case])
        results.append(first_and_last(name, "rewards/even", 5))
    first, last = (", ".join(f"{value:.2f}" for value in column) for column in zip(*results, strict=True))
    print(f"| `{case}` | {first} | {last} |", flush=True)


def classifier() -> None:
    rows = write_rows("objectives/films.jsonl", [{"prompt": f"I thought that the {part} was"} for part in FILMS])
    model = {"path": "distilbert/distilbert-base-uncased-finetuned-sst-2-english", "label": "POSITIVE"}
    settings = {
        "model": {"path": "HuggingFaceTB/SmolLM2-135M-Instruct", "lora": {"rank": 8}},
        "task": {"name": "prompts", "train_file": str(rows), "chat_template": False},
        "rollout": {"max_new_tokens": 8},
        "train": {"steps": 15, "lr": 3e-4},
        "checkpoint": {"every": 0},
    }
    (config := RUNS / "objectives/films.yaml").write_text(json.dumps(settings))
    train(config, "objectives/classifier", f"task.rewards.positive.model={json.dumps(model)}")
    print("| `classifier` | {:.2f} | {:.2f} |".format(*first_and_last("objectives/classifier", "reward/mean", 5)))


if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - {*CASES, "classifier"}:
        sys.exit(f"There is no case {min(unknown)}. Known: {', '.join(CASES)}, classifier.")
    print("| Case | First step | Last five steps |\n|---|---|---|")
    for case in sys.argv[1:] or [*CASES, "classifier"]:
        classifier() if case == "classifier" else toy(case)
