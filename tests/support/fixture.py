"""The run behind tests/fixtures/format-1. Its checkpoint holds weights, Adam, a KL reference and an EMA teacher.

Every release must resume it, so its files are never written again.
"""

from pathlib import Path

from tests.support.runs import Trial

FORMAT_1 = Path(__file__).parents[1] / "fixtures" / "format-1"


def fixture_trial(folder):
    objective = {"name": "routed", "mode": "grpo_opsd_joint", "kl_beta": 0.1, "teacher": {"update_rate": 0.3}}
    task = {"eval_file": "train.jsonl", "rewards": {"accuracy": f"{folder / 'rewards.py'}:by_prompt"}}
    settings = {"objective": objective, "task": task, "train": {"steps": 2}, "checkpoint": {"every": 2}}
    return Trial(folder, folder / "model", settings, {"log": {"rollouts_every": 0}, "eval": {"loss": True}})
