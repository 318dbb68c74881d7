"""Odd values from a user's code give a message or valid logs, and never a traceback."""

import json

import pytest

from oneloop import Example, JointAction, Sample, Score, Task, UserError
from oneloop.data.scoring import checked_scores
from tests.support.runs import NO_EXPORT

FILE = """
import math
import numpy as np
import oneloop
from tests.support.rewards import noise

def logs(completion_ids, log_metric, log_extra, **_):
    log_metric("both", math.inf)
    log_metric("both", -math.inf)
    log_metric("huge", 1.7e308)
    cycle = []
    cycle.append(cycle)
    odd = {np.int64(1): np.float32("nan"), (1, 2): np.array([math.inf, 1]), "code": lambda: 0, "cycle": cycle}
    log_extra("odd", [odd] * len(completion_ids))
    return noise(completion_ids)

def huge(completions, **_):
    return [1.7e308 * (-1) ** n for n in range(len(completions))]

class Unspeakable(Exception):
    def __str__(self):
        raise RuntimeError

def mumbles(completions, **_):
    raise Unspeakable

class Failing(oneloop.Task):
    def examples(self, split):
        return [oneloop.Example(f"{split} {n}") for n in range(4)]
    def score(self, samples):
        failed = oneloop.Score(0.0, graded=False, failures={"judge": "It is down."})
        return [failed if n % 2 else oneloop.Score(n, extra={n: math.nan}) for n in range(len(samples))]
"""


@pytest.fixture
def own(trial):
    def written(task):
        run = trial(NO_EXPORT, {"task": task})
        (run.folder / "own.py").write_text(FILE)
        return run

    return written


def strict_lines(file):
    return [json.loads(line, parse_constant=pytest.fail) for line in file.read_text().splitlines()]


def test_whatever_a_reward_logs_is_valid_json(own):
    run = own({"rewards": {"accuracy": "own.py:logs"}, "eval_file": "train.jsonl"}).run(world=2)
    assert strict_lines(run.out / "metrics.jsonl")[1]["task/both"] is None
    odd = strict_lines(run.out / "rollouts/step-1.jsonl")[0]["extra"]["odd"]
    assert (odd["1"], odd["[1, 2]"]) == (None, [None, 1])


def test_a_task_may_name_its_own_failures(own):
    run = own({"name": "own.py:Failing"}).run()
    assert run.metrics()[1]["failed/judge"] > 0 and "It is down." in run.output
    assert strict_lines(run.out / "rollouts/step-1.jsonl")[0]["extra"] == {"0": None}


@pytest.mark.processes
@pytest.mark.parametrize(("name", "words"), [("huge", "at most 3e+38"), ("mumbles", "raised Unspeakable")])
def test_a_reward_that_cannot_be_used_is_named(own, name, words):
    own({"rewards": {"accuracy": f"own.py:{name}"}}).attempt().refused("task.rewards.accuracy", words)


@pytest.mark.parametrize(
    ("score", "words"),
    [
        (1.7e308, r"1\.7e\+308"),
        (Score("good"), "'good'"),
        (Score(1, rewards={"a": float("nan")}), "the rewards"),
        (Score(1, metrics={"a": "high"}), "the metrics"),
        (Score(1, failures=["down"]), "the failures"),
    ],
)
def test_a_tasks_score_that_cannot_be_used_is_named(score, words):
    class Mine(Task):
        def score(self, samples):
            return [score]

    with pytest.raises(UserError, match=rf"Mine\.score returned {words}"):
        checked_scores(Mine(None, 0), [JointAction(Example(""), [Sample(Example(""), "", [], [], "")])])
