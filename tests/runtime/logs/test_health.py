"""What a run says and shows while it trains."""

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from oneloop.runtime.logs.health import Health
from tests.support import plain
from tests.support.runs import ROWS, read_jsonl, reward

LONG = {"train": {"steps": 12, "prompts_per_step": 2, "lr": 1e-4}, "rollout": {"max_new_tokens": 40}}


def warnings(run):
    return [line[line.index("warning: ") :] for line in run.output.splitlines() if "warning: " in line]


@pytest.mark.parametrize(
    ("layer", "words"),
    [
        (reward("none"), ["every reward is None", "task.columns"]),
        (reward("constant"), ["step 10: no group has had differing rewards", "rollout.group_size"]),
        ({"rollout": {"max_new_tokens": 2}}, ["step 5", "were cut off at 2 tokens", "rollout.max_new_tokens"]),
        (
            {"train": {"lr": 0.5, "steps": 20, "prompts_per_step": 4}, "rollout": {"max_new_tokens": 4}},
            ["entropy has collapsed", "train.lr"],
        ),
    ],
)
def test_a_run_that_earns_a_warning_gets_it_once(trial, layer, words):
    found = warnings(trial(LONG, layer).run(record=False))
    assert sum(all(word in line for word in words) for line in found) == 1, found
    assert len(found) == 1 or "entropy" in words[0]  # that run earns others too


@pytest.mark.parametrize("objective", [{"name": "grpo"}, {"name": "routed"}, {"name": "sft"}])
def test_a_run_that_learns_gets_none(trial, objective):
    """Equal rewards stop only those objectives that learn from nothing else."""
    layer = {"objective": objective} | ({} if objective["name"] == "grpo" else reward("constant"))
    assert warnings(trial(LONG, layer).run(record=False)) == []


def test_entropy_is_compared_with_that_before_a_resume(capsys):
    for history, warns in (([], False), ([{"rollout/entropy": 1.0}] * 5, True)):
        health = Health(history, 10, {})
        for step in range(5):
            health.watch(step, {"rollout/entropy": 0.02}, True, True)
        assert ("entropy has collapsed" in capsys.readouterr().out) == warns


def test_samples_are_logged_at_both_ends_and_at_each_evaluation(trial):
    run = trial({"task": {"eval_file": "train.jsonl"}, "train": {"steps": 5}, "eval": {"every": 3}})
    run.run("log.rollouts_every=50")
    assert sorted(file.stem for file in (run.out / "rollouts").iterdir()) == ["step-1", "step-3", "step-5"]
    for line in (line for line in run.metrics() if line["step"] in (0, 3, 5)):
        samples = read_jsonl(run.out / f"eval_rollouts/step-{line['step']}.jsonl")
        assert line["eval/reward"] == pytest.approx(sum(sample["reward"] for sample in samples) / len(ROWS))
    surprise = -sum(sum(sample["logprobs"]) for sample in run.samples(1)) / plain.tokens(run.samples(1))
    assert run.metrics()[1]["rollout/entropy"] == pytest.approx(surprise)
    board = EventAccumulator(str(run.out / "tensorboard")).Reload()
    assert [event.step for event in board.Tensors("eval_samples/text_summary")] == [0, 3, 5]


def test_a_curriculum_is_one_curve(trial):
    gate = {"at_least": {"reward": 0}, "min_steps": 2}
    phases = [{"name": "a", "train": {"steps": 9, "gate": gate}}, {"name": "b"}]
    run = trial(
        {"task": {"eval_file": "train.jsonl"}, "eval": {"every": 2}, "checkpoint": {"every": 1}, "phases": phases}
    )
    run.run().run("phases.b.train.steps=3")
    board = EventAccumulator(str(run.out / "tensorboard")).Reload()
    losses = [line["loss"] for phase in "ab" for line in run.metrics(phase)[1:]]
    assert [event.step for event in board.Scalars("loss")] == [1, 2, 3, 4, 5]
    assert [event.value for event in board.Scalars("loss")] == pytest.approx(losses)
    assert [event.value for event in board.Scalars("phase")] == [0, 0, 0, 1, 1, 1]


def test_held_out_data_that_no_reward_grades_is_not_taken_for_the_training_data(trial):
    files = {"train_file": "train.jsonl[1:]", "eval_file": "train.jsonl[:1]"}
    run = trial(reward("negative_or_none"), {"task": files}).run()
    (warning,) = warnings(run)
    assert "every reward is None on held-out data" in warning
