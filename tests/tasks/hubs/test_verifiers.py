"""The task `verifiers`, on the real package."""

import pytest

from oneloop import UserError
from oneloop.plan.prepare import prepare_run
from oneloop.settings.load import load_run
from tests.support import callers, plain
from tests.support.callers import episodes
from tests.support.ranks import ROOT
from tests.support.runs import NO_EXPORT, Trial

pytest.importorskip("verifiers", reason="`make test-hubs` runs these tests")
LOCAL = {"runtime": {"type": "subprocess"}}


@pytest.fixture
def digits(caller, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))  # verifiers keeps its runtimes' folders there.
    monkeypatch.syspath_prepend(ROOT / "tests/support")

    def written(env=None, **settings):
        task = {"name": "verifiers", "env": {"taskset": {"id": "digits-taskset"}, "agent": LOCAL} | (env or {})}
        task |= {"train_size": 4, "eval_size": 1, "train_file": None, "rewards": None} | settings
        layer = {"task": task, "rollout": {"max_new_tokens": 8, "max_model_len": 400}}
        run = Trial(tmp_path / "trial", caller(), NO_EXPORT, layer)
        text = run.config.read_text().replace("  train_file: null\n", "").replace("  rewards: null\n", "")
        run.config.write_text(text)
        return run

    return written


def test_a_taskset_trains_and_a_failed_episode_costs_itself(digits):
    run = digits()
    run.run("eval.every=1", env={"NEW": "process"})
    assert "task.env.agent runs the harness `digits-taskset` in the runtime `subprocess`" in run.output
    for *_, last in episodes(run.samples()):
        digit = str(last["info"]["position"])
        assert f"Say {digit}." in last["prompt"] and last["turn"] == 1
        if digit == "4":
            assert last["reward"] is None and "the grader is down" in last["extra"]["failure"]
        else:
            assert last["rewards"]["said"] == (digit in last["completion"])
            assert last["reward"] == pytest.approx(2 * last["rewards"]["said"] + last["rewards"]["noise"])

    model, lines = plain.load(run.model), run.samples()
    graded = [line for line in lines if line["reward"] is not None]
    loss = callers.grpo_loss(model, graded) * plain.tokens(graded) / plain.tokens(lines)
    assert plain.distance(run.gradient(), plain.gradient(model, loss)) < 1e-4
    metrics = run.metrics()[-1]
    assert (metrics["failed/agent"], metrics["agent/continued"], metrics["task/turns"]) == (0.25, 0.5, 2)
    assert metrics["eval/turns"] == 2 and "eval/rewards/said" in metrics


def test_an_episode_at_the_limit_on_turns_is_graded(digits):
    (metrics,) = digits(train_size=2, eval_size=0).run("rollout.turns=1", env={"NEW": "process"}).metrics()
    assert (metrics["failed/agent"], metrics["task/turns"]) == (0, 1)


def test_several_runs_on_the_trained_model_are_refused(digits):
    digits({"id": "best-of-n"}, train_size=2).attempt().refused("one run of one trainable agent", "agent, agent")


@pytest.mark.parametrize("overrides", [[], ["task.env.agent.harness.id=null"]])
def test_null_names_the_harness_without_a_shell(digits, overrides):
    run = digits({"agent": LOCAL | {"harness": {"id": "bash" if overrides else None}}})
    (spec,) = prepare_run(load_run(run.config, overrides))
    assert spec.task.env_config.agent.harness.id == "null"


@pytest.mark.parametrize(
    ("override", "words"),
    [
        ("task.train_size=null", "the taskset is endless"),
        ("task.env.taskset.id=no-such-taskset", "'no-such-taskset' not found"),
        ("task.env.agent.runtim=1", "agent.runtim"),
        ("task.agent.command=[ls]", "has its own agent"),
    ],
)
def test_a_mistake_is_reported_before_weights_load(digits, override, words):
    with pytest.raises(UserError, match=words):
        prepare_run(load_run(digits().config, [override]))
