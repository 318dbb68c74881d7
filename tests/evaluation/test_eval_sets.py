"""Several held-out sets by name."""

import json

import pytest

from oneloop import evaluate
from tests.support.pool import in_pool
from tests.support.runs import ROWS, read_jsonl, reward, write_jsonl

SETS = {"task": {"eval_file": {"easy": "easy.jsonl", "hard": "hard.jsonl"}}, "eval": {"every": 1}}


def two_sets(trial, *layers):
    """One set's score rises with each evaluation, and the other's falls."""
    run = trial(SETS, reward("by_trend"), {"train": {"steps": 2}, "checkpoint": {"every": 2}}, *layers)
    write_jsonl(run.data, [row | {"trend": 0} for row in ROWS])
    for name, trend, rows in (("easy", 1, ROWS[:3]), ("hard", -1, ROWS[3:])):
        write_jsonl(run.folder / f"{name}.jsonl", [row | {"trend": trend} for row in rows])
    return run


@pytest.mark.parametrize(("metric", "step"), [(None, 2), ("reward", 2), ("hard/reward", 0), ("eval/hard/reward", 0)])
def test_each_set_is_logged_by_name_and_one_chooses_the_best(trial, metric, step):
    run = two_sets(trial, {"eval": {"metric": metric}}).run()
    assert [(line["eval/easy/reward"], line["eval/hard/reward"]) for line in run.metrics()] == [
        (1, -2),
        (4, -5),
        (7, -8),
    ]
    assert json.loads((run.out / "best/score.json").read_text())["best_step"] == step
    assert [line["set"] for line in read_jsonl(run.out / "eval_rollouts/step-0.jsonl")] == ["easy"] * 3 + ["hard"]


def test_a_gate_and_evaluate_py_know_the_sets(trial):
    run = two_sets(trial, {"train": {"gate": {"at_most": {"eval/hard/reward": -5}}}}).run()
    assert "met its gate at step 1" in run.output
    in_pool(evaluate.main, [str(run.config), "--output=out/eval"], 1, run.folder).succeeded()
    results = json.loads((run.out / "eval/results.json").read_text())
    assert results["examples"] == 4
    assert [results["metrics"]["greedy"][f"eval/{name}/reward"] for name in ("easy", "hard")] == [1, -2]


def test_a_set_may_be_added_on_a_resume_but_not_put_first_unnoticed(trial):
    run = two_sets(trial).run()
    assert "eval/more/reward" in run.run("train.steps=3", "task.eval_file.more=easy.jsonl").metrics()[-1]
    run.attempt("train.steps=4", "task.eval_file.easy=null").refused("eval.metric", "eval/hard/reward")


@pytest.mark.parametrize("sets", ["{reward: train.jsonl}", "{a/b: train.jsonl}", "[train.jsonl]", "{a: gone.jsonl}"])
def test_a_wrong_set_is_refused_by_its_key(trial, sets):
    trial().attempt(f"task.eval_file={sets}").refused("task.eval_file")


def test_one_file_may_become_the_first_of_several_sets(trial):
    run = two_sets(trial, {"task": {"eval_file": "hard.jsonl"}}).run()
    run.attempt("train.steps=3", "task.eval_file={a: easy.jsonl, z: hard.jsonl}").refused("eval.metric")
    run.run("train.steps=3", "task.eval_file={z: hard.jsonl, a: easy.jsonl}")
    assert json.loads((run.out / "best/score.json").read_text()) == {"best": -1, "best_step": 0}
