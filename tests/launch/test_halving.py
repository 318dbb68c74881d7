"""Successive halving: where the cuts fall, who is dropped, and that a dropped run can go on."""

import json

import pytest

from oneloop import UserError
from oneloop.launch.halving import better_half, bracket, steps_of_cuts
from oneloop.launch.state import PhasePlan, SweepPlan, SweepRun
from tests.support.runs import read_jsonl, write_jsonl

SCORE = """
class Score:
    def __init__(self, quality):
        self.quality = quality

    def on_evaluate(self, step, metrics):
        metrics["eval/quality"] = self.quality[step // 2]
"""


@pytest.mark.parametrize(
    ("first_share", "lengths", "expected"),
    [
        (0.125, {"a": (800, 100)}, {"a": [100, 200, 400]}),
        (0.125, {"a": (100, 30)}, {"a": [30, 60]}),
        (0.4, {"a": (100, 10), "b": (50, 5)}, {"a": [40, 80], "b": [20, 40]}),
        (0.125, {"a": (80, 10), "b": (80, 40)}, {"a": [40], "b": [40]}),
    ],
)
def test_cuts_fall_on_evaluations(first_share, lengths, expected):
    assert steps_of_cuts(first_share, lengths) == expected


def test_halving_needs_an_evaluation_on_the_way():
    with pytest.raises(UserError, match=r"Lower eval\.every"):
        steps_of_cuts(0.125, {"a": (100, 100)})


def test_equal_scores_share_their_fate():
    assert better_half({"a": 0, "b": 0, "c": 0, "d": 0, "e": -1}) == ["a", "b", "c", "d"]
    assert better_half({"a": 1, "b": 3, "c": 2}) == ["b", "c"]


def test_a_cut_goes_by_the_mean_of_the_seeds_and_waits_for_no_failed_run(tmp_path):
    losses = {"lucky": [0.1, 9], "good": [2, 2], "fair": [3, 3], "diverged": [None, 0], "broken": [0, "never"]}
    phase = PhasePlan(name="", steps=8, has_gate=False, metric="eval/loss", minimize=True)
    runs = []
    for variant, of_seeds in losses.items():
        for seed, loss in enumerate(of_seeds):
            name = f"{variant},seed={seed}"
            runs.append(SweepRun(name=name, folder=name, phases=[phase], has_work=True, cuts=[2, 4]))
            if loss != "never":
                (tmp_path / name / "checkpoints/step-2").mkdir(parents=True)
                write_jsonl(tmp_path / name / "metrics.jsonl", [{"step": 2, "eval/loss": loss}])
    plan = SweepPlan(variants=runs, usual={}, ranks=1, slots=[], working_directory=".")
    assert bracket(tmp_path, plan, given_up=()) == ({"broken,seed=1": 2}, set())

    due, dropped = bracket(tmp_path, plan, given_up={"broken,seed=1"})
    assert due == {f"{variant},seed={seed}": None for variant in ("good", "fair") for seed in (0, 1)}
    assert {name.partition(",")[0] for name in dropped} == {"lucky", "diverged", "broken"}

    (tmp_path / "good,seed=0/checkpoints/step-2").rmdir()  # It was killed before its save, and will train again.
    assert bracket(tmp_path, plan, given_up={"broken,seed=1"}).due == {"good,seed=0": 2}


@pytest.mark.processes
def test_the_losers_stop_at_their_cuts_and_can_be_resumed(launcher):
    (launcher.home / "score.py").write_text(SCORE)
    # Each has a score for the steps 0, 2, 4, 6 and 8.
    qualities = {"a": [0, 1, 9, 9, 9], "b": [0, 5, 2, 9, 9], "c": [0, 4, 4, 4, 4], "d": [0, 3, 5, 5, 5], "e": [0] * 5}
    variants = {
        name: {"callbacks": [{"name": "score.py:Score", "args": {"quality": quality}}]}
        for name, quality in qualities.items()
    }
    overrides = {"task.eval_file": "train.jsonl[:1]", "eval": {"every": 2, "metric": "quality"}, "checkpoint.every": 0}
    train = {"train": {"steps": 8, "prompts_per_step": 1}, "rollout.max_new_tokens": 3}
    launcher.write(halving=True, halving_start=0.25, slots=2, overrides=overrides | train, variants=variants)

    output = launcher.start("--wait").succeeded().output
    finished, early = ("finished", "8/8"), ("dropped", "2/8")
    expected = {"d": finished, "c": finished, "b": ("dropped", "4/8"), "a": early, "e": early}
    assert list(launcher.table(output).items()) == list(expected.items()) and "Best: d," in output
    assert "Training" not in launcher.start().succeeded().output

    assert "Best: a," in launcher.start("--wait", "halving=false").succeeded().output
    unbroken = launcher.base.run(*(f"{key}={json.dumps(value)}" for key, value in train.items()), record=False)
    for name in "ad":  # The callback changes no weight.
        weights = (launcher.folder / name / "final/model.safetensors").read_bytes()
        assert weights == (unbroken.out / "final/model.safetensors").read_bytes()
        assert [line["step"] for line in read_jsonl(launcher.folder / name / "metrics.jsonl")] == list(range(9))
