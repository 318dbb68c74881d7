"""Callbacks, through the real trainer."""

import json
import re

import pytest

from tests.support.runs import NO_EXPORT

HOOKS = """
import os

class Trace:
    def __init__(self, run, label="trace"):
        self.label = f"{label}-{run.phase}-rank{os.environ.get('RANK', 0)}"
    def on_train_begin(self):
        print(f"<{self.label} begin>", flush=True)
    def on_step_end(self, step, metrics):
        print(f"<{self.label} step {step}>", flush=True)
        metrics["twice"] = 2 * metrics.pop("reward/mean") + int(os.environ.get("RANK", 0))
        metrics["seconds"] = metrics["time/step"]
    def on_evaluate(self, step, metrics):
        print(f"<{self.label} evaluate {step}>", flush=True)
        metrics["eval/mine"] = metrics["eval/reward"] + 9 * (step == 2 + int(os.environ.get("RANK", 0)))
    def on_train_end(self):
        print(f"<{self.label} end>", flush=True)

class Stop:
    def __init__(self, hook, at):
        self.hook, self.at = hook, at
    def on_step_end(self, step, metrics):
        return self.on_evaluate(step, metrics, "on_step_end")
    def on_evaluate(self, step, metrics, hook="on_evaluate"):
        is_last_rank = int(os.environ.get("RANK", 0)) == int(os.environ.get("WORLD_SIZE", 1)) - 1
        return "stop" if (hook, step) == (self.hook, self.at) and is_last_rank else None
"""
EVALUATED = {"task": {"eval_file": "train.jsonl"}, "train": {"steps": 3}, "eval": {"every": 2}}


def with_hooks(trial, *layers, code=HOOKS):
    run = trial(*layers)
    (run.folder / "hooks.py").write_text(code)
    return run


def test_every_rank_calls_the_hooks_in_order_and_rank_0s_metrics_count(trial):
    callbacks = ["hooks.py:Trace", {"name": "hooks.py:Trace", "args": {"label": "second"}}]
    run = with_hooks(trial, NO_EXPORT, EVALUATED, {"callbacks": callbacks, "eval": {"metric": "mine"}})
    output = run.run(world=2, record=False).output
    expected = ["begin", "evaluate 0", "step 1", "step 2", "evaluate 2", "step 3", "evaluate 3", "end"]
    for label in ("trace-None-rank0", "trace-None-rank1", "second-None-rank0"):
        assert re.findall(rf"<{label} (.*?)>", output) == expected
    assert all(line["twice"] == 2 * line["reward/mean"] for line in run.metrics()[1:])
    assert all(line["seconds"] == line["time/step"] for line in run.metrics()[1:])
    assert json.loads((run.out / "best/score.json").read_text())["best_step"] == 2


@pytest.mark.parametrize(("hook", "step"), [("on_step_end", 1), ("on_evaluate", 2)])
def test_stop_on_one_rank_ends_the_phase_as_a_gate_does(trial, hook, step):
    stop = {"name": "hooks.py:Stop", "args": {"hook": hook, "at": step}}
    phases = [{"name": "a", "callbacks": [stop]}, {"name": "b", "train": {"steps": 1}}]
    run = with_hooks(trial, EVALUATED, {"phases": phases, "checkpoint": {"every": 50}})
    assert f"a was stopped by the callback Stop at step {step}" in run.run(world=2, record=False).output
    last = run.metrics("a")[-1]
    assert last["step"] == step and "eval/reward" in last and (run.out / f"a/checkpoints/step-{step}").exists()
    assert run.metrics("b")[-1]["step"] == 1 and "already finished" in run.run(record=False).output


def test_an_added_metric_can_meet_a_gate_beside_named_sets(trial):
    layer = {"task": {"eval_file": {"a": "train.jsonl"}}, "train": {"gate": {"at_least": {"eval/mine": 2}}}}
    code = "class Hook:\n def on_evaluate(self, step, metrics): metrics['eval/mine'] = step"
    run = with_hooks(trial, NO_EXPORT, EVALUATED, layer, {"callbacks": ["hooks.py:Hook"]}, code=code)
    assert "met its gate at step 2" in run.run(record=False).output


def test_a_stopped_run_goes_on_without_the_callback_that_stopped_it(trial):
    callbacks = [{"name": "hooks.py:Stop", "args": {"hook": "on_step_end", "at": at}} for at in (1, 9)]
    run = with_hooks(trial, EVALUATED, {"callbacks": callbacks, "checkpoint": {"every": 50}}).run(record=False)
    assert "already finished" in run.run("train.steps=4", record=False).output
    assert run.run(f"callbacks={json.dumps(callbacks[1:])}", record=False).metrics()[-1]["step"] == 3


@pytest.mark.processes
@pytest.mark.parametrize(
    ("body", "words", "trains"),
    [
        ("def on_step_end(self, args, state, control, **kwargs): pass", ["(self, step, metrics)", "TRL"], False),
        ("def on_save(self): pass", ["has none of the methods"], False),
        ("async def on_train_end(self): pass", ["async"], False),
        ("def __init__(self, patience): pass", ["Hook raised TypeError", "patience"], False),
        ("def on_step_end(self, step, metrics): return True", ['Return "stop"'], True),
        ("def on_step_end(self, step, metrics): metrics['x'] = '1'", ["metric x", "no number"], True),
        ("def on_step_end(self, step, metrics): metrics['step'] = 1", ["name 'step'"], True),
        ("def on_step_end(self, step, metrics): metrics['x']", ["on_step_end raised KeyError", "hooks.py:2"], True),
    ],
)
def test_a_mistake_is_named_and_costs_no_step(trial, body, words, trains):
    run = with_hooks(trial, {"callbacks": ["hooks.py:Hook"]}, code=f"class Hook:\n {body}")
    run.attempt().refused("callbacks: Hook", *words)
    assert (run.out / "checkpoints/step-1").exists() if trains else not run.out.exists()


def test_a_hook_that_is_never_called_gets_a_warning(trial):
    code = "class Hook:\n def on_train_end(self): pass\n def on_evaluation(self, step, metrics): pass"
    output = with_hooks(trial, {"callbacks": ["hooks.py:Hook"]}, code=code).run("--dry-run").output
    assert "does not call Hook.on_evaluation. Did you mean 'on_evaluate'?" in output
