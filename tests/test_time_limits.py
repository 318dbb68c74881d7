"""Whatever a user's code is stuck in, its limit ends it, names it, and leaves no process behind."""

import contextlib
import functools
import os
import time
import uuid
from pathlib import Path

import psutil
import pytest

from oneloop import UserError
from tests.test_reward_functions import build, score, totals  # noqa: F401

HANGS = Path(__file__).parent / "support" / "hangs.py"
TWO_STEPS = {"train": {"steps": 2}}


def hanging(name, **settings):
    return {"task": {"rewards": {"accuracy": {"function": f"{HANGS}:{name}", "timeout_seconds": 0.5} | settings}}}


def shorten_the_grace():
    from oneloop.runtime import failure, time_limits

    time_limits.LEAST_GRACE, failure.SURVIVOR_DELAY = 0.5, 0


def attempt(run, **options):
    """Every process that it starts inherits a mark, and all that bear it must end."""
    mark = uuid.uuid4().hex
    outcome = run.attempt(env={"MARK": mark}, setup=[shorten_the_grace], record=False, **options)

    def marked():
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if process.environ().get("MARK") == mark:
                    yield process.cmdline()

    deadline = time.monotonic() + 20
    while (left := list(marked())) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert not left
    return outcome


@pytest.mark.parametrize("name", ["sleep", "loop", "swallowed", "regex", "power", "coroutine", "child"])
def test_a_hang_is_named_and_costs_one_step(trial, name):
    run = trial(TWO_STEPS, hanging(name))
    attempt(run, world=2 if name == "swallowed" else 1).refused("rewards.accuracy.timeout_seconds", f"hangs.py:{name}")
    assert (run.out / "checkpoints/step-1").exists()


def test_a_tasks_score_has_a_limit(trial):
    run = trial(TWO_STEPS, {"task": {"name": f"{HANGS}:Hanging", "timeout_seconds": 0.5}})
    attempt(run, world=2).refused("task.timeout_seconds", "hangs.py:Hanging.score")
    assert (run.out / "checkpoints/step-1").exists()


@pytest.mark.parametrize("name", ["native", "coroutine_regex"])
def test_code_that_holds_the_gil_is_killed_with_its_rank(trial, name):
    outcome = attempt(trial(TWO_STEPS, hanging(name)))
    outcome.refused("rewards.accuracy.timeout_seconds", f"hangs.py:{name}", "rewards.accuracy.isolated=true")


def test_an_isolated_function_is_killed_alone_and_starts_anew(trial):
    run = trial(TWO_STEPS, hanging("native", isolated=True, retries=1, retry_seconds=0))
    assert "trying again, since task.rewards.accuracy did not finish" in attempt(run).succeeded().output
    assert [line["reward/mean"] for line in run.metrics()] == [0.5, 0.5]


def test_an_isolated_function_keeps_its_state_and_its_crash_is_an_error(build):  # noqa: F811
    code = """
        import os
        calls = []

        async def own(level):
            calls.append(level)
            return [len(calls), os.getpid()] if len(calls) < 3 else os.kill(os.getpid(), 9)
    """
    task = build(code, own={"isolated": True})
    (first, process), second = totals(task), totals(task)
    assert first == 1 and second == [2, process] and process != os.getpid()
    with pytest.raises(UserError, match=r"task.rewards.own: the process of .*mine.py:own died \(signal 9"):
        score(task)


def test_a_blocked_coroutine_does_not_hold_up_the_next_try(build):  # noqa: F811
    code = """
        pauses = [0, 1000]

        async def own():
            time.sleep(pauses.pop())
            return [1, 2]
    """
    assert totals(build(code, own={"timeout_seconds": 0.5, "retries": 1, "retry_seconds": 0})) == [1, 2]


def test_the_pause_between_tries_doubles_up_to_a_minute(build, monkeypatch):  # noqa: F811
    task, pauses = build("def own(): 1 / 0", own={"retries": 4, "retry_seconds": 10}), []
    monkeypatch.setattr(time, "sleep", functools.partial(list.append, pauses))
    with pytest.raises(UserError, match="the last of 5 tries"):
        score(task)
    assert pauses == [10, 20, 40, 60]
