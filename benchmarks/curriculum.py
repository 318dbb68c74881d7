"""Does the curriculum save samples, and what does it cost? `python -m benchmarks.curriculum samples` or `overhead`.

The task has 2,000 prompts, each a letter and four digits. A tiny model first learns by SFT what an answer looks like.
- `e` (45%) is too easy: the answer is always 0, which SFT has taught.
- `h` (45%) is too hard: the answer is five digits that follow from nothing.
- `m` (10%) can be learned: the answer is a function of the last digit. SFT has shown it in a third of its rows.
The target is a sampled accuracy of 0.9 on new `m` prompts. The defaults were chosen on seed 0.
"""

import argparse
import json
import math
import os
import random
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from statistics import median

from oneloop import Example, Sample, Score
from oneloop.data.curriculum.chooser import Chooser
from oneloop.records import ExampleState, Group, TrainerState
from oneloop.settings.schema import CurriculumConfig

from .learning import print_table
from .runs import ROOT, RUNS, metrics, resume, write_rows

SEEDS, TARGET = (1, 2, 3), 0.9
PROMPTS_PER_STEP, GROUP_SIZE, MAX_STEPS = 16, 8, 600
LEARNING_RATES = (3e-4, 1e-3, 2e-3, 4e-3)
METHODS = {
    "Neither": (),
    "Dynamic sampling": ("rollout.resample_rounds=8",),
    "Curriculum": ("train.curriculum={pass_rate: [0.1, 0.9]}",),
}
ANSWER_BY_LAST_DIGIT = "7304918625"


def rows(seed: int, split: str, letters: str, count: int) -> str:
    """Write a data file, and return its path. Held-out prompts begin with 9, and no others do."""
    rng = random.Random(f"{seed} {split}")
    drawn = []
    for letter in rng.choices(letters, k=count):
        digits = f"{rng.randrange(9000, 10000) if split == 'eval' else rng.randrange(9000):04}"
        is_noise = split == "sft" and rng.random() < 0.75
        learnable = str(rng.randrange(10)) if is_noise else ANSWER_BY_LAST_DIGIT[int(digits[-1])]
        answer = {"e": "0", "h": f"{rng.randrange(10**5):05}", "m": learnable}[letter]
        drawn.append({"prompt": letter + digits, "completion": answer})
    return str(write_rows(f"curriculum/{split}-{seed}.jsonl", drawn))


def start_config(seed: int) -> str:
    """Train the seed's start model unless it exists, and return the path of a config that goes on from it with GRPO."""
    sft = {
        "seed": seed,
        "model": {"path": str(ROOT / "configs/models/tiny.yaml")},
        "task": {"name": "prompts", "train_file": rows(seed, "sft", "ehmm", 40_000)},
        "objective": {"name": "sft"},
        "train": {"steps": 600, "prompts_per_step": 64, "lr": 2e-3, "schedule": "linear"},
    }
    resume(write_rows(f"curriculum/sft-{seed}.yaml", [sft]), f"curriculum/sft-{seed}")
    task = {
        "train_file": rows(seed, "train", "e" * 9 + "h" * 9 + "mm", 2000),
        "eval_file": rows(seed, "eval", "m", 200),
    }
    grpo = {
        "seed": seed,
        "model": {"path": str(RUNS / f"curriculum/sft-{seed}/final")},
        "task": {"name": "prompts", "rewards": {"accuracy": "exact_match"}} | task,
        "rollout": {"group_size": GROUP_SIZE, "max_new_tokens": 6},
        "train": {"steps": MAX_STEPS, "prompts_per_step": PROMPTS_PER_STEP, "gate": {"at_least": {"reward": TARGET}}},
        "eval": {"every": 2, "temperature": 1.0},
        "checkpoint": {"save_final": False},
        "log": {"rollouts_every": 0},
    }
    return str(write_rows(f"curriculum/grpo-{seed}.yaml", [grpo]))


def samples_to_target(config: str, seed: int, method: str, lr: float) -> float:
    """Run to the target, and return how many training samples were generated. That is infinite if it is missed."""
    name = f"curriculum/{method.split()[0].lower()}-{lr:g}-{seed}"
    resume(config, name, f"train.lr={lr}", *METHODS[method])
    lines = metrics(name)
    prompts = sum(PROMPTS_PER_STEP + line.get("rollout/resampled", 0) for line in lines[1:])
    has_met_target = json.loads((RUNS / name / "finished.json").read_text())["gated"]
    return prompts * GROUP_SIZE if has_met_target else math.inf


def describe(counts: Sequence[float]) -> str:
    """Return each seed's samples in thousands."""
    return ", ".join(f"{count / 1000:.1f}" if math.isfinite(count) else "missed" for count in counts)


def samples() -> None:
    with ThreadPoolExecutor(2) as pool:
        configs = dict(zip(SEEDS, pool.map(start_config, SEEDS), strict=True))
        runs = {
            (lr, method): [pool.submit(samples_to_target, configs[seed], seed, method, lr) for seed in SEEDS]
            for lr in LEARNING_RATES
            for method in METHODS
        }
    table = []
    for lr in LEARNING_RATES:
        counts = {method: [run.result() for run in runs[lr, method]] for method in METHODS}
        share = median(counts["Curriculum"]) / median(counts["Neither"])
        table.append((f"{lr:g}", *map(describe, counts.values()), f"{share:.2f}" if 0 < share < math.inf else ""))
    print_table(("`train.lr`", *METHODS, "Curriculum / neither, of medians"), table)


def overhead() -> None:
    """Times all that a step does for the curriculum: choosing, observing, counting, and two copies of its state."""
    examples = [Example(f"Prompt {index}") for index in range(100_000)]
    table = []
    for prompts_per_step, group_size in ((32, 8), (256, 8), (512, 16)):
        chooser = Chooser(CurriculumConfig(), examples, seed=0, reward_names=["accuracy"])
        keeper = chooser.keeper("train.curriculum", examples_checksum=0)
        rng = random.Random(0)
        chooser.choose(range(len(examples)), step=0)  # The cost is highest once every prompt has been seen.
        chooser.observe(scored(range(len(examples)), 2, rng))
        seconds = []
        for step in range(1, 51):
            ids = range(step * len(examples), step * len(examples) + prompts_per_step)
            states = scored(ids, group_size, rng)
            start = time.perf_counter()
            chooser.choose(ids, step)
            chooser.observe(states)
            chooser.metrics()
            keeper.save()
            keeper.save()
            seconds.append(time.perf_counter() - start)
        table.append((f"{prompts_per_step} × {group_size}", f"{1000 * median(seconds):.1f}"))
    print_table(("Prompts × samples in a step", "Median ms"), table)


def scored(ids: Sequence[int], group_size: int, rng: random.Random) -> list[ExampleState]:
    """Return a state for each id, with a group of samples that pass at random."""
    example, states = Example(""), []
    for example_id in ids:
        rewards = [float(rng.random() < 0.5) for _ in range(group_size)]
        group = [Sample(example, "", score=Score(reward, {"accuracy": reward})) for reward in rewards]
        states.append(ExampleState(example_id, example, 0, TrainerState(), groups=[Group(example_id, example, group)]))
    return states


if __name__ == "__main__":
    experiments = {function.__name__: function for function in (samples, overhead)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("name", choices=experiments)
    os.environ["OMP_NUM_THREADS"] = "1"  # Two runs go at once.
    experiments[parser.parse_args().name]()
