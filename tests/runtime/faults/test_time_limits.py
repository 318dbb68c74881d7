"""Whatever a user's code is stuck in, its limit ends it, names it, and leaves no process behind."""

import contextlib
import functools
import os
import subprocess
import sys
import time
import uuid
from unittest import mock

import psutil
import pytest
import torch

from oneloop import UserError
from tests.support.ranks import ROOT
from tests.support.reward_tasks import score, totals, write_task

pytestmark = pytest.mark.processes
HANGS = ROOT / "tests/support" / "hangs.py"
TWO_STEPS = {"train": {"steps": 2}}


@pytest.fixture
def build(tmp_path):
    return functools.partial(write_task, tmp_path)


def hanging(name, **settings):
    return {"task": {"rewards": {"accuracy": {"function": f"{HANGS}:{name}", "timeout_seconds": 0.5} | settings}}}


def shorten_the_grace():
    from oneloop.runtime.faults import failure, time_limits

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


def test_an_isolated_function_keeps_its_state_and_its_crash_is_an_error(build):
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


def test_a_blocked_coroutine_does_not_hold_up_the_next_try(build):
    code = """
        pauses = [0, 1000]

        async def own():
            time.sleep(pauses.pop())
            return [1, 2]
    """
    assert totals(build(code, own={"timeout_seconds": 0.5, "retries": 1, "retry_seconds": 0})) == [1, 2]


def test_the_pause_between_tries_doubles_up_to_a_minute(build, monkeypatch):
    task, pauses = build("def own(): 1 / 0", own={"retries": 4, "retry_seconds": 10}), []
    monkeypatch.setattr(time, "sleep", functools.partial(list.append, pauses))
    with pytest.raises(UserError, match="the last of 5 tries"):
        score(task)
    assert pauses == [10, 20, 40, 60]


def has_ended(pid):
    with contextlib.suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    return True


def test_a_failed_run_spares_what_its_shell_had_started(tmp_path):
    script = f'sleep 1000 >/dev/null 2>&1 & echo $!; exec "$0" {ROOT}/train.py no-such.yaml'
    done = subprocess.run(["bash", "-c", script, sys.executable], cwd=tmp_path, capture_output=True, text=True)
    try:
        assert done.returncode == 1 and "no-such.yaml" in done.stderr and not has_ended(int(done.stdout))
    finally:
        os.kill(int(done.stdout), 9)


@pytest.mark.parametrize("late", ["plain", "waiting"])
def test_a_late_call_spares_another_rewards_process(build, late):
    code = f"""
        import subprocess
        pauses = {{"plain": [0, 0], "waiting": [0, 0]}} | {{"{late}": [0, 1000]}}

        def plain():
            time.sleep(pauses["plain"].pop())
            global worker
            worker = subprocess.Popen(["sleep", "1.5"])
            return [0, 0]

        async def waiting():
            await asyncio.sleep(pauses["waiting"].pop())
            own = worker if "{late}" == "waiting" else await asyncio.to_thread(subprocess.Popen, ["sleep", "1.5"])
            return [await asyncio.to_thread(own.wait)] * 2
    """
    settings = {name: {"timeout_seconds": 20} for name in ("plain", "waiting")}
    settings[late] = {"timeout_seconds": 1, "retries": 1, "retry_seconds": 0}
    assert totals(build(code, **settings)) == [0, 0]  # its exit status


def test_an_isolated_function_that_crashes_leaves_no_child_and_cannot_hang_in_loading_again(build, tmp_path):
    code = f"""
        import os, pathlib, subprocess
        if (mark := pathlib.Path("{tmp_path}/child")).exists():
            time.sleep(1000)

        def own():
            mark.write_text(str(subprocess.Popen(["sleep", "1000"]).pid))
            os.kill(os.getpid(), 9)
    """
    task = build(code, own={"isolated": True, "timeout_seconds": 0.5, "retries": 1, "retry_seconds": 0})
    with (
        mock.patch("oneloop.data.rewards.isolated.RELOAD_FACTOR", 1.5),
        pytest.raises(UserError, match="did not load again"),
    ):
        score(task)
    assert has_ended(int((tmp_path / "child").read_text()))


def test_an_isolated_function_sees_its_ranks_gpu_alone(build, monkeypatch):
    monkeypatch.setattr("oneloop.runtime.ranks.device", lambda: torch.device("cuda", 1))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,6")
    monkeypatch.setenv("LOCAL_RANK", "1")
    code = "import os\ndef own(): return [int(os.environ[name]) for name in ('CUDA_VISIBLE_DEVICES', 'LOCAL_RANK')]"
    assert totals(build(code, own={"isolated": True})) == [6, 0]


def test_a_finished_run_leaves_no_worker_of_a_rewards_pool(trial):
    config = trial(hanging("pooled", timeout_seconds=None)).config
    with subprocess.Popen(
        [sys.executable, ROOT / "train.py", config], stdout=subprocess.PIPE, start_new_session=True
    ) as run:
        try:
            run.communicate(timeout=120)  # as `| tee` does, it waits for all that hold the pipe
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(run.pid, 9)
    assert run.returncode == 0
