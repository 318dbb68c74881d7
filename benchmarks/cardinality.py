"""Do the missing, exact-match and cardinality terms help? 4x4 with 11 empties, where most targets hold several digits.

For each seed, one SFT start is trained on with GRPO twice: with the three terms, and without.
"""

from .runs import RUNS, metrics, train

CONFIG = "configs/quickstart.yaml"
WITHOUT = ("task.penalty_missing=0", "task.exact_match_bonus=0", "task.cardinality_mismatch_penalty=0")
COLUMNS = ("exact_match", *(f"exact_match_size_{size}" for size in (1, 2, 3, 4)), "avg_set_size")
SFT = "{name: sft, objective: {name: sft}, train: {steps: 2500, prompts_per_step: 32, lr: 3e-3, warmup_steps: 20}}"

print("| Seed | Weights | " + " | ".join(COLUMNS) + " |\n" + "|---" * (len(COLUMNS) + 2) + "|")
for seed in range(2):
    name, common = f"cardinality/{seed}", (f"seed={seed}", "task.empties=11")
    train(CONFIG, name, *common, f"phases=[{SFT}]", "train.gate.at_least={eval/exact_match: 0.6}")
    start = ("start_phase=grpo", f"model.path={RUNS / name / 'sft/final'}")
    train(CONFIG, f"{name}-with", *common, *start)
    train(CONFIG, f"{name}-without", *common, *start, *WITHOUT)
    for label, run in {"SFT start": "/sft", "With m, x, c": "-with/grpo", "Without": "-without/grpo"}.items():
        last = metrics(name + run)[-1]
        print(f"| {seed} | {label} | " + " | ".join(f"{last[f'eval/{c}']:.3f}" for c in COLUMNS) + " |", flush=True)
print(f"Share of held-out targets with one digit: {last['eval/one_digit_exact_match']:.3f}")
