"""A failure costs the step in hand and no more, and a reward may be told to outlast one."""

import functools
import itertools
import json
import os
import pkgutil
import shutil

import pytest

from oneloop import evaluate
from tests.support import kills, plain
from tests.support.ranks import Ranks
from tests.support.runs import REWARDS, read_jsonl, reward
from tests.support.tasks import RELAY

pytestmark = pytest.mark.processes

HELD_OUT = {"task": {"eval_file": "train.jsonl"}, "eval": {"every": 2}}


def grader(**settings):
    return {"task": {"rewards": {"accuracy": {"function": f"{REWARDS}:outage"} | settings}}}


def saved(run):
    return sorted(path.name for path in run.out.glob("checkpoints/*"))


def test_a_reward_that_raises_in_step_5_on_one_rank_leaves_step_4(trial):
    layers = reward("outage"), {"train": {"steps": 6, "schedule": "linear"}, "objective": {"kl_beta": 0.1}}
    unbroken, run = trial(*layers).run(world=2, record=False), trial(*layers)
    outcome = run.attempt(world=2, env={"OUTAGE": "1:5"}, record=False)
    outcome.refused("task.rewards.accuracy raised ConnectionError: the grader is down", "rewards.py")
    assert saved(run) == ["step-4"]
    assert "the grader is down" in outcome.output.partition("Saving step 4")[0]  # in case it dies in the save
    assert "checkpoints/step-4" in run.run(world=2, record=False).output
    kills.assert_same_run(run, unbroken, [""])


def test_the_saved_step_pushes_out_no_regular_checkpoint(trial):
    run = trial(reward("outage"), {"train": {"steps": 4}, "checkpoint": {"every": 2, "keep": 1}})
    run.attempt(env={"OUTAGE": "0:4"}).refused("the grader is down")
    assert saved(run) == ["step-2", "step-3"]
    run.attempt("train.steps=6", "checkpoint.every=0", env={"OUTAGE": "0:3"}).refused("the grader is down")
    assert saved(run) == ["step-2", "step-5"]
    assert saved(run.run("train.steps=6")) == ["step-6"]


def fail_at(owner, function, visit, rank):
    owner = pkgutil.resolve_name(owner)
    original, visits = getattr(owner, function), itertools.count(1)

    def failing(*arguments, **options):
        if next(visits) == visit:
            raise OSError("it broke")
        return original(*arguments, **options)

    if os.environ.get("RANK", "0") == str(rank):
        setattr(owner, function, failing)


def test_failures_all_over_a_step_each_leave_the_step_before(trial):
    """The KL reference and the EMA teacher trade places with the weights, and may be in their place at the time."""
    objective = {"name": "routed", "mode": "grpo_opsd_joint", "kl_beta": 0.1, "teacher": {"update_rate": 0.3}}
    layers = (
        HELD_OUT,
        reward("by_prompt"),
        {"objective": objective, "train": {"steps": 5}, "log": {"rollouts_every": 2}},
    )
    unbroken, run = trial(*layers).run(world=2, record=False), trial(*layers)
    faults = [
        (
            ("oneloop.engines.builtin.torch_engine:TorchEngine", "generate", 3, 0),
            1,
        ),  # the first call is the evaluation's
        (("oneloop.data.reports", "eval_metrics", 1, 1), 2),  # step 2 is trained, but not yet evaluated or logged
        (("oneloop.plan.learners", "span_divergence", 1, 1), 2),
        (("oneloop.engines.builtin.torch_engine:TorchEngine", "sync", 3, 1), 3),
    ]
    for fault, step in faults:
        outcome = run.attempt(world=2, setup=[functools.partial(fail_at, *fault)], record=False)
        assert all(outcome.codes) and outcome.output.strip().endswith("OSError: it broke"), outcome.output
        assert saved(run)[-1] == f"step-{step}", outcome.output
    kills.assert_same_run(run.run(world=2, record=False), unbroken, [""])


def test_a_failure_in_the_second_agents_turn_saves_each_agents_own_weights(trial):
    layers = RELAY, {"rollout": {"turns": 1}, "train": {"steps": 2}}
    unbroken, run = trial(*layers).run(record=False), trial(*layers)
    fault = functools.partial(fail_at, "oneloop.engines.builtin.torch_engine:TorchEngine", "generate", 4, 0)
    assert "Saved" in run.attempt(setup=[fault], record=False).output
    assert saved(run) == ["step-1"]
    kills.assert_same_run(run.run(record=False), unbroken, [""])


def test_weights_between_two_minibatches_are_no_step_and_are_not_saved(trial):
    run = trial({"train": {"steps": 2, "minibatches": 2}})
    output = run.attempt(
        setup=[functools.partial(fail_at, "oneloop.update.forward_backward", "denominators", 4, 0)]
    ).output
    assert "The weights were being updated" in output and saved(run) == []


def test_a_run_that_starts_over_leaves_a_better_best_alone(trial):
    run = trial(HELD_OUT, reward("share_of_even_ids"), {"train": {"steps": 4}}).run()
    best, score = run.weights("best"), json.loads((run.out / "best/score.json").read_text())
    assert score["best_step"] > 0
    shutil.rmtree(run.out / "final")
    (run.out / "finished.json").unlink()  # as after SIGKILL, with no checkpoint yet
    run.run("train.steps=1", "train.lr=0")
    assert plain.distance(run.weights("best"), best) == 0
    assert json.loads((run.out / "best/score.json").read_text()) == score


def test_retries_outlast_an_outage_and_change_nothing(trial):
    layers = grader(retries=2, retry_seconds=0), {"train": {"steps": 2}}
    unbroken, run = trial(*layers).run(), trial(*layers)
    run.attempt(env={"OUTAGE": "0:1,2,3"}).refused("the grader is down", "the last of 3 tries")
    assert run.run(env={"OUTAGE": "0:2,3"}).output.count("warning: trying again") == 2
    kills.assert_same_run(run, unbroken, [""])


def test_a_failed_call_counts_as_ungraded_up_to_a_cap(trial, tiny):
    run = trial(grader(on_error="ungraded", max_failed_share=0.05), {"train": {"steps": 9}})
    outcome = run.attempt(world=2, env={"OUTAGE": "1:1,3,4"})
    outcome.refused("the grader is down", "task.rewards.accuracy.max_failed_share is 0.05")
    assert [line["failed/accuracy"] for line in run.metrics()] == [0.5, 0, 0.5, 0.5]
    assert saved(run) == ["step-4"]

    samples, model = run.samples(1), plain.load(tiny())
    graded = [sample for sample in samples if sample["reward"] is not None]
    assert len(graded) == 8
    loss = -sum(a * plain.logprobs(model, s).sum() for s, a in zip(graded, plain.advantages(graded), strict=True))
    assert plain.distance(run.gradient(1), plain.gradient(model, loss / plain.tokens(samples))) < 1e-4


@pytest.mark.parametrize("gate", [None, {"at_least": {"reward": 0}}])
def test_an_evaluation_in_which_a_reward_failed_decides_nothing(trial, gate):
    run = trial(HELD_OUT, grader(on_error="ungraded"), {"train": {"gate": gate}}).run(world=2, env={"OUTAGE": "1:1"})
    assert "step 0: this evaluation cannot choose best/" in run.output
    assert [line["eval/failed/accuracy"] for line in run.metrics()] == [0.5, 0]
    assert json.loads((run.out / "best/score.json").read_text())["best_step"] == 1


def test_a_reward_without_a_weight_fails_and_the_evaluation_still_decides(trial):
    monitor = {"function": f"{REWARDS}:too_few", "weight": 0, "on_error": "ungraded"}
    layers = HELD_OUT, {"task": {"rewards": {"monitor": monitor}}, "train": {"gate": {"at_least": {"reward": 0}}}}
    run = trial(*layers).run()
    assert "met its gate at step 0" in run.output and (run.out / "best").exists()
    run = trial(*layers, {"eval": {"metric": "rewards/monitor"}}).run()
    assert "cannot choose best/" in run.output and not (run.out / "best").exists()


def test_dynamic_sampling_hides_no_failure(trial):
    run = trial(grader(on_error="ungraded", max_failed_share=0), {"rollout": {"resample_rounds": 2}})
    run.attempt(env={"OUTAGE": "0:1"}).refused("the grader is down", "max_failed_share")
    assert [(line["failed/accuracy"], line["rollout/resampled"]) for line in run.metrics()] == [(1, 0)]


def test_evaluate_py_gives_no_scores_that_a_failure_has_made_wrong(trial):
    run = trial(HELD_OUT, grader(on_error="ungraded"))
    ranks = Ranks(evaluate.main, [str(run.config), "--output=scores"], cwd=run.folder, world=2, env={"OUTAGE": "1:1"})
    ranks.wait().refused("the grader is down", "would be wrong")
    assert len(read_jsonl(run.folder / "scores/samples.jsonl")) == 4
    assert not (run.folder / "scores/results.json").exists()
