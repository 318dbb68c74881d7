"""Which variant a sweep names, and when it names none."""

import json
import re

import numpy as np
import pytest
from scipy import stats

from oneloop.launch import status
from oneloop.launch.results.ranking import tied_for_the_lead
from oneloop.launch.results.standings import standings
from oneloop.launch.state import Attempt, PhasePlan, Pids, ProcessIdentity, SweepPlan, SweepRun
from tests.support.runs import write_jsonl
from tests.support.simulated_sweeps import winners

SWEEPS = 200  # `python -m benchmarks.sweeps ranking` runs more.


@pytest.mark.parametrize(
    ("means", "deviations"), [([0] * 8, 1), ([0, 0, *[-20] * 6], [1, 1, *[0] * 6])], ids=["equal", "six collapsed"]
)
def test_equal_variants_seldom_have_a_winner(means, deviations):
    assert winners(means, deviations, sweeps=SWEEPS).count(None) >= 0.93 * SWEEPS


@pytest.mark.parametrize(
    "options",
    [{"means": [3, *[0] * 7], "seed_effect": 5}, {"means": [3, *[0] * 6, -100], "deviations": [*[1] * 7, 20]}],
    ids=["seeds matter", "one diverges"],
)
def test_a_lead_of_three_deviations_is_named_in_most_sweeps(options):
    named = winners(**options, sweeps=SWEEPS)
    assert named.count(0) >= 0.5 * SWEEPS and set(named) == {0, None}


def test_two_variants_get_the_paired_t_test():
    generator = np.random.default_rng(0)
    verdicts = set()
    for _ in range(100):
        first, second = generator.normal(size=(2, 4)) + np.array([[2], [0]])
        is_clear = stats.ttest_rel(first, second).pvalue < 0.05
        assert (len(tied_for_the_lead({"a": first, "b": second})) == 1) == is_clear
        verdicts.add(is_clear)
    assert verdicts == {True, False}


def test_scores_without_noise():
    assert tied_for_the_lead({"a": [0, 0, 0], "b": [1, 1, 1], "c": [0.5] * 3}) == ["b"]
    assert tied_for_the_lead({"a": [1, 1, 1], "b": [1, 1, 1], "c": [0.5] * 3}) == ["a", "b"]
    assert tied_for_the_lead({"a": [0.35, 0.65], "b": [0.3, 0.6]}) == ["a", "b"]  # They move in step by chance.
    assert tied_for_the_lead({"a": [0.1 + 0.2] * 3, "b": [0.3] * 3}) == ["a", "b"]


def report(folder, curves, minimize=False, unfinished=()):
    """The status of a sweep whose runs have logged these scores, which are given by the runs' names."""
    runs = []
    for name, scores in curves.items():
        (folder / name / "final").mkdir(parents=True)
        lines = [{"step": step, "eval/x": score} for step, score in enumerate(scores, 1)]
        write_jsonl(folder / name / "metrics.jsonl", lines)
        if name not in unfinished:
            (folder / name / "finished.json").write_text(json.dumps({"step": len(scores)}))
        phase = PhasePlan(name="", steps=len(scores), has_gate=False, metric="eval/x", minimize=minimize)
        runs.append(SweepRun(name=name, folder=name, phases=[phase], has_work=False))
    plan = SweepPlan(variants=runs, usual={}, ranks=1, slots=[], working_directory=".")
    return status.format_status(folder, plan, standings(folder, plan))


def with_seeds(**last_scores):
    return {f"{name},seed={seed}": [x] for name, scores in last_scores.items() for seed, x in enumerate(scores)}


CLEAR = with_seeds(low=[0.1, 0.22, 0.3], high=[0.7, 0.8, 0.9])


def test_variants_are_ranked_by_their_mean_with_students_interval(tmp_path):
    text = report(tmp_path, CLEAR)
    assert re.search(r"\* +high +3/3 +0.8 +0.5516 to 1.048\n +low ", text)  # 4.303 * 0.1 / sqrt(3) is 0.2484.
    assert f"Winner: high, with eval/x 0.8\nIts weights: {tmp_path}/high,seed=2/final" in text


def test_a_lower_score_may_be_the_better_one(tmp_path):
    assert f"Winner: low, with eval/x 0.2067\nIts weights: {tmp_path}/low,seed=0/" in report(tmp_path, CLEAR, True)


def test_a_lucky_evaluation_on_the_way_counts_for_nothing(tmp_path):
    often = {f"often,seed={seed}": [0.1, 5.0, 0.3, 0.2] for seed in range(3)}
    assert "Winner: high" in report(tmp_path, CLEAR | often)


def test_a_variant_that_has_failed_is_left_out_and_holds_up_no_verdict(tmp_path):
    broken = with_seeds(broken=[5, 5, 5])
    attempts = dict.fromkeys(broken, Attempt(exit_status=1))
    Pids(host="elsewhere", supervisor=ProcessIdentity(pid=1, started=0), variants=attempts).write(tmp_path)
    text = report(tmp_path, broken | CLEAR, unfinished=broken)
    assert "3 failed" in text and "Winner: high" in text and text.endswith("at the last step: broken")


@pytest.mark.parametrize(
    ("curves", "unfinished", "words"),
    [
        (with_seeds(a=[0.5, 0.9, 0.4], b=[0.6, 0.4, 0.5], c=[-9, -9, -9]), (), "noise of the seeds: a | b$"),
        ({"a": [0.9], "b": [0.1]}, (), "one seed cannot tell"),
        ({"seed=0": [0.9], "seed=1": [0.1]}, (), "Best: config, with eval/x 0.5\n.*\n.*needs two variants"),
        (CLEAR, ["low,seed=1"], "Best so far: high"),
        (with_seeds(diverged=[9, None, 9], steady=[1, 2, 1]), (), "Best: steady"),
        (CLEAR | with_seeds(diverged=[9, None, 9]), (), "Best: high.*\n.*\n.*could not be tested: diverged"),
    ],
)
def test_no_winner_is_named_without_the_evidence(tmp_path, curves, unfinished, words):
    text = report(tmp_path, curves, unfinished=unfinished)
    assert re.search(words.replace("|", r"\|"), text) and "Winner" not in text
