"""GRPO moves the reward, and in the direction of the advantage."""

from statistics import fmean

import pytest

from tests.support.callers import ENVIRONMENTS
from tests.support.runs import NO_EXPORT, reward

FLIPPED = """
from oneloop.losses.grpo import Grpo

class Flipped(Grpo):
    def rows(self, groups):
        rows = super().rows(groups)
        for row in rows:
            row.advantage = -row.advantage
        return rows
"""


@pytest.mark.parametrize(("objective", "goal"), [("grpo", 1), ("flipped.py:Flipped", 0)])
def test_grpo_raises_the_reward_and_lowers_it_with_the_advantage_flipped(trial, objective, goal):
    settings = {"rollout": {"group_size": 8, "max_new_tokens": 2}, "train": {"steps": 20}, "log": {"rollouts_every": 0}}
    run = trial(reward("share_of_even_ids"), settings, {"objective": {"name": objective}})
    (run.folder / "flipped.py").write_text(FLIPPED)
    rewards = [line["reward/mean"] for line in run.run(record=False).metrics()]
    assert rewards[0] == pytest.approx(0.5, abs=0.15)
    assert fmean(rewards[-3:]) == pytest.approx(goal, abs=0.1)


def test_a_reward_at_the_end_reaches_the_turn_that_calls_the_tool(trial, caller):
    """Each turn's own text would earn nothing. benchmarks/episodes.py learns to use the result too."""
    task = {"environment": f"{ENVIRONMENTS}:Box", "rewards": {"accuracy": None}}
    settings = {"task": task, "rollout": {"turns": 2, "max_new_tokens": 2, "group_size": 16}, "train": {"steps": 30}}
    lines = trial(NO_EXPORT, settings, {"log": {"rollouts_every": 0}}, model=caller()).run(record=False).metrics()
    assert lines[0]["tools/calls"] < 0.3 and lines[-1]["tools/calls"] > 0.9
