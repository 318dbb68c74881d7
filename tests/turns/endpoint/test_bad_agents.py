"""A bad agent costs its own episode, and nothing of an agent outlives its run."""

import functools
import os
import signal
import socket
import threading
import time
from urllib.parse import urlparse

import psutil
import pytest

from oneloop import phase
from tests.support import callers, plain
from tests.support.callers import episodes
from tests.support.outside_agents import agent
from tests.support.runs import NO_EXPORT, write_jsonl

CAUSES = {
    "raises": "raised KeyError: 'no such parcel'\n  at ",
    "exits": "raised SystemExit: 3",
    "makes no call": "returned without a reply of the model",
    "hangs in a child": "neither called the model nor returned for 2 s",
    "spins": "neither called the model nor returned for 2 s",
    "floods": "made 104 requests that got no reply of the model",
    "sends a huge body": "The body has over 4,194,304 bytes",
    "sends a malformed body": "messages.0.role",
}


def with_faults(trial, caller, name, faults, *layers, **settings):
    """Each fault has a row, and so a group of two episodes."""
    sizes = {"rollout": {"group_size": 2}, "train": {"prompts_per_step": len(faults)}}
    run = trial(NO_EXPORT, agent(name, turns=3, **settings), sizes, *layers, model=caller())
    write_jsonl(run.data, [{"prompt": f"Box {n}", "number": n, "fault": fault} for n, fault in enumerate(faults)])
    return run


def last_lines(run):
    return [lines[-1] for lines in episodes(run.samples())]


def print_what_is_left_when_the_phase_finishes():
    finish = phase.Phase.finish

    @functools.wraps(finish)
    def look_and_finish(self):
        def left():
            threads = [thread.name for thread in threading.enumerate() if thread.name in ("tool", "endpoint")]
            children = [child for child in psutil.Process().children() if child.name() == "sleep"]
            return threads + [child.pid for child in children if child.status() != psutil.STATUS_ZOMBIE]

        finish(self)
        self.close()
        deadline = time.monotonic() + 10
        while left() and time.monotonic() < deadline:
            time.sleep(0.05)
        os.write(1, f"left: {left()}\n".encode())  # One write keeps the lines of two ranks apart.

    phase.Phase.finish = look_and_finish


@pytest.mark.processes
def test_each_bad_agent_costs_its_own_episode(trial, caller):
    run = with_faults(trial, caller, "bad_in_its_row", [*CAUSES, "none", "none"], timeout_seconds=2)
    run.run(world=2, setup=[print_what_is_left_when_the_phase_finishes])
    for line in last_lines(run):
        fault = line["info"]["fault"]
        if fault == "none":
            assert line["ended"] == "done" and line["reward"] is not None
        else:
            assert (line["ended"], line["reward"], line["advantage"]) == ("failed", None, 0)
            assert CAUSES[fault] in line["extra"]["failure"], line["extra"]
    (metrics,) = run.metrics()
    assert metrics["failed/agent"] == metrics["rollout/ended/failed"] == 0.8
    assert run.output.count("warning: task.agent") == 1 and run.output.count("left: []") == 2

    model, lines = plain.load(run.model), run.samples()
    sound = [line for line in lines if line["info"]["fault"] == "none"]
    loss = callers.grpo_loss(model, sound) * plain.tokens(sound) / plain.tokens(lines)
    assert plain.distance(run.gradient(), plain.gradient(model, loss)) < 1e-4


@pytest.mark.processes
@pytest.mark.parametrize("fault", ["hangs", "blocks"])
def test_an_async_agent_that_hangs_or_blocks_the_loop_costs_its_own_episode(trial, caller, fault):
    run = with_faults(trial, caller, "bad_and_async", ["none", fault, "none", "none"], timeout_seconds=1.5)
    run.run(setup=[print_what_is_left_when_the_phase_finishes])
    assert all((line["ended"] == "done") == (line["info"]["fault"] == "none") for line in last_lines(run))
    assert ("has blocked the event loop" in run.output) == (fault == "blocks") and "left: []" in run.output


def test_a_failure_can_have_a_reward_and_an_episode_without_a_reply_has_no_gradient(trial, caller):
    faults = ["raises", "makes no call", "none"]
    cut = {"rollout": {"top_k": 8}, "objective": {"entropy_bonus": 0.1}}
    run = with_faults(trial, caller, "bad_in_its_row", faults, cut, failure_reward=-2).run(env={"NEW": "process"})
    rewards = {line["info"]["fault"]: line["reward"] for line in last_lines(run)}
    assert (rewards["raises"], rewards["makes no call"]) == (-2, None) and rewards["none"] >= 0
    assert "an episode has failed, and gets task.agent.failure_reward" in run.output
    (metrics,) = run.metrics()
    assert metrics["rollout/logprob_gap"] < 1e-4 and (metrics["failed/agent"], metrics["rollout/turns"]) == (
        1 / 3,
        2 / 3,
    )

    twice = {"train": {"passes": 2}, "objective": {"kl_beta": 0.1}}
    silent = with_faults(trial, caller, "bad_in_its_row", ["makes no call"] * 2, twice, failure_reward=-2).run()
    assert silent.metrics()[0]["grad_norm"] == 0


def test_an_agent_that_always_fails_stops_the_run(trial, caller):
    run = with_faults(trial, caller, "bad_in_its_row", ["raises"], {"train": {"steps": 9}}, max_failed_share=0.1)
    run.attempt().refused("task.agent raised KeyError", "15% of 20 steps", "task.agent.max_failed_share is 0.1")


def test_a_score_is_taken_whole_and_checked(trial, caller):
    run = with_faults(trial, caller, "returns_a_score", ["none", "none"]).run()
    (metrics,) = run.metrics()
    assert metrics["task/number"] == 0.5 and metrics["reward/mean"] == pytest.approx(2 * metrics["rewards/half"])
    write_jsonl(run.data, [{"prompt": "Hi", "number": 0, "metric": "text"}])
    run.attempt("output_dir=other").refused("task.agent returned the metrics {'number': 'text'}")


def assert_nothing_is_left(run, at_least):
    traces = [line.split() for line in (run.folder / "traces").read_text().splitlines()]
    assert len(traces) >= at_least

    def is_alive(pid):
        try:
            return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    deadline = time.monotonic() + 10
    while any(is_alive(int(pid)) for pid, _ in traces):
        assert time.monotonic() < deadline, "a process of an agent is left"
        time.sleep(0.05)
    for base_url in {base_url for _, base_url in traces}:
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection(("127.0.0.1", urlparse(base_url).port))


@pytest.mark.processes
def test_nothing_is_left_after_a_failure(trial, caller):
    run = with_faults(trial, caller, "leaves_a_trace", ["waits", "stops the run"], timeout_seconds=None)
    run.attempt(world=2).refused("task.agent returned 'good'", "None leaves it to task.rewards")
    assert_nothing_is_left(run, at_least=1)


@pytest.mark.processes
def test_nothing_is_left_after_a_kill(trial, caller):
    run = with_faults(trial, caller, "leaves_a_trace", ["waits"], timeout_seconds=None)
    ranks, traces = run.start(), run.folder / "traces"
    deadline = time.monotonic() + 60
    while not (traces.exists() and traces.read_text().count("\n") == 2):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    ranks.signal(signal.SIGKILL)
    ranks.wait()
    assert_nothing_is_left(run, at_least=2)


@pytest.mark.processes
def test_agents_in_flight_are_stopped_with_their_phase_and_begin_again_after_a_resume(trial, caller):
    """The first step takes the two groups that do not wait, and a callback then ends the phase."""
    flight = {"rollout": {"in_flight": 2}, "train": {"steps": 2, "prompts_per_step": 2}, "checkpoint": {"every": 1}}
    run = with_faults(trial, caller, "leaves_a_trace", ["none", "waits", "none", "waits"], flight)
    (run.folder / "hooks.py").write_text("class Stop:\n    def on_step_end(self, step, metrics): return 'stop'")
    run.run("callbacks=[hooks.py:Stop]", setup=[print_what_is_left_when_the_phase_finishes])
    assert "left: []" in run.output and {line["info"]["fault"] for line in run.samples()} == {"none"}
    assert_nothing_is_left(run, at_least=8)

    run.run("task.agent.timeout_seconds=0.5", "task.agent.max_failed_share=1", world=2)
    assert "Of 4 samples in flight, 0 keep their tokens" in run.output
    assert [line["info"]["fault"] for line in run.samples(2)] == ["waits"] * 4
