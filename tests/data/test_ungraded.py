"""A sample that nothing could grade teaches nothing, and only a correct one is shown as correct."""

from statistics import fmean

import pytest

from oneloop import Example, Group, JointAction, Sample, Score, Task
from oneloop.data.scoring import score_actions
from oneloop.losses.distill.contexts import contexts_for_group
from oneloop.losses.options import ContextOptions
from tests.support import plain
from tests.support.objectives import advantages
from tests.support.runs import NO_EXPORT, reward


def test_advantages_leave_it_out():
    rewards = [[-1, -3, None], [None, 5, None], [None, None]]
    assert advantages(rewards, "group") == [
        pytest.approx([1 / (2**0.5 + 1e-4), -1 / (2**0.5 + 1e-4), 0]),
        [0] * 3,
        [0] * 2,
    ]
    assert advantages(rewards, "batch")[0][0] == pytest.approx(1 / ((52 / 3) ** 0.5 + 1e-4))


def test_grpo_trains_as_if_it_were_not_there(trial):
    layer = {"task": {"eval_file": "train.jsonl"}, "eval": {"samples": 4}, "rollout": {"overlong_buffer": 4}}
    run = trial(NO_EXPORT, reward("negative_or_none"), layer).run(world=2)
    samples, model = run.samples(), plain.load(run.model)
    graded = [sample for sample in samples if sample["rewards"]["accuracy"] is not None]
    left_out = [sample for sample in samples if sample not in graded]
    assert len(left_out) > 4 and all((sample["reward"], sample["advantage"]) == (None, 0) for sample in left_out)
    pairs = [s for s in graded if sum(other["example_id"] == s["example_id"] for other in graded) > 1]
    loss = plain.grpo_loss(model, pairs) * plain.tokens(pairs) / plain.tokens(samples)
    assert plain.distance(run.gradient(), plain.gradient(model, loss)) < 1e-4
    before, metrics = run.metrics()
    assert metrics["reward/mean"] == pytest.approx(fmean(sample["reward"] for sample in graded))
    assert metrics["reward/ungraded"] == len(left_out) / 16
    assert (
        before["eval/reward"] == pytest.approx(before["eval/rewards/accuracy"]) and before["eval/reward/ungraded"] > 0
    )


def test_it_takes_no_route(trial):
    objective = {"name": "routed", "mode": "rlsd", "per_completion_opsd": True}
    run = trial(NO_EXPORT, reward("negative_or_none"), {"objective": objective}).run()
    samples = run.samples()
    assert all(("route" in sample) == (sample["reward"] is not None) for sample in samples)
    assert 0 < run.metrics()[0]["route/sft"] == sum(sample["reward"] is not None for sample in samples) / 16 < 0.75


def test_a_task_may_return_none_and_its_own_objective_sees_the_groups_mean(monkeypatch):
    class Picky(Task):
        def score(self, samples):
            return [None if sample.text == "?" else float(sample.text) for sample in samples]

    monkeypatch.setattr("oneloop.runtime.ranks.world_size", lambda: 1)
    monkeypatch.setattr("oneloop.runtime.ranks.rank", lambda: 0)
    samples = [Sample(Example(""), "", [], [], text) for text in ("-1", "?", "-3")]
    score_actions(Picky(None, 0), [[JointAction(sample.example, [sample]) for sample in samples]])
    assert [(sample.reward, sample.graded) for sample in samples] == [(-1, True), (-2, False), (-3, True)]


@pytest.mark.parametrize(
    ("score", "options", "is_shown"),
    [
        (Score(1, {"accuracy": 0, "style": 1}), {}, False),
        (Score(1, {"accuracy": None, "style": 1}), {}, False),
        (Score(0, {"accuracy": 1, "style": -1}), {}, True),
        (Score(1, {"right": 0, "style": 1}), {"accuracy_reward": "right"}, False),
        (Score(2, {"accuracy": 1}), {"success_threshold": 3}, False),
        (Score(3, {"accuracy": 1}), {"success_threshold": 3}, True),
        (Score(1, graded=False), {}, False),
    ],
)
def test_accuracy_says_what_a_teacher_is_shown_as_correct(score, options, is_shown):
    group = Group(0, example := Example("Q"), [Sample(example, "Q", [0], [0], "A", score=score)])
    (context,) = contexts_for_group("demonstration", ContextOptions(own_demonstration=True, **options), group)
    assert (context is not None) == is_shown
