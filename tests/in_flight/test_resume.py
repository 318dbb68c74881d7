"""Checkpoints with samples in flight."""

import functools
import re
import shutil

import pytest

from tests.support import kills, mixes
from tests.support.callers import BOX, ENVIRONMENTS, TALK
from tests.support.on_gpu import TWO_RANKS
from tests.support.runs import ROWS, write_jsonl
from tests.support.stale import EVERY_STEP, in_flight, trained

WITHOUT_ENVIRONMENTS = {
    "long": mixes.LONG,
    "tools": mixes.BOX | {"environment": None, "tools": [f"{ENVIRONMENTS}:look"]},
    "talk": TALK["task"] | {"rollout": TALK["rollout"]},
}


def samples_kept(output):
    return tuple(map(int, re.search(r"Of (\d+) samples in flight, (\d+) keep their tokens", output).groups()))


def go_back_to(run, step):
    """As after a kill. The checkpoints of later steps are lost."""
    (run.out / "finished.json").unlink()
    for folder in run.out.glob("checkpoints/step-*"):
        if int(folder.name.removeprefix("step-")) > step:
            shutil.rmtree(folder)


@pytest.mark.processes
def test_a_killed_or_failed_run_resumes_bit_for_bit(trial, caller):
    """Checkpoints are every second step. The failure in step 4 leaves an emergency checkpoint of step 3."""
    extras = {"train": {"curriculum": {"reward": "reward", "pass_threshold": 0.5}}, "checkpoint": {"every": 2}}
    layers = in_flight(6, multiple=2.5, prompts=3, resample_rounds=1, top_p=0.9), extras
    unbroken, run = (mixes.mix_trial(trial, WITHOUT_ENVIRONMENTS, *layers, model=caller()) for _ in range(2))
    unbroken.run(world=2, record=False)

    killed = run.attempt(world=2, setup=[functools.partial(kills.die_at, "step", "call", 3, 1)], record=False)
    assert "<killed at " in killed.output
    failed = run.attempt(world=2, setup=[fail_in_the_second_step], record=False)
    assert all(failed.codes) and "checkpoints/step-2" in failed.output and samples_kept(failed.output)[1] > 0
    run.run(world=2, record=False)
    assert "checkpoints/step-3" in run.output and samples_kept(run.output) == (20, 20)
    kills.assert_same_run(run, unbroken, phases=("",))


def fail_in_the_second_step():
    """When the step has drawn, written and scored, so that the pool is no longer as the last step left it."""
    from oneloop.in_flight.stream import InFlight

    sample_and_score, steps = InFlight.sample_and_score, []

    def failing(self, draw, step):
        result = sample_and_score(self, draw, step)
        steps.append(step)
        assert len(steps) < 2
        return result

    InFlight.sample_and_score = failing


def test_environments_start_again_on_another_number_of_ranks(trial, caller):
    run = trial(EVERY_STEP, in_flight(4), BOX, model=caller()).run(record=False)
    go_back_to(run, 2)
    run.run(world=TWO_RANKS, record=False)
    assert samples_kept(run.output) == (8, 0)
    episodes = [(line["example_id"], line["episode"]) for line in trained(run) if line["turn"] == 0]
    assert sorted(episodes) == [(example_id, index) for example_id in range(8) for index in range(4)]
    assert min(run.samples(3)[0]["versions"]) == 2


def test_samples_of_other_data_start_again(trial):
    run = trial(EVERY_STEP, in_flight(3)).run(record=False)
    go_back_to(run, 1)
    write_jsonl(run.data, [row | {"prompt": f"New {row['number']}"} for row in ROWS[:3]])
    for _ in range(2):  # The second time, the folder has the new data's checksums, and the checkpoint the old.
        run.run("checkpoint.allow_changed_data=true", record=False)
        assert samples_kept(run.output) == (8, 0)
        assert all(f"New {line['info']['number']}" in line["prompt"] for line in run.samples(2) + run.samples(3))
        go_back_to(run, 1)


def test_a_group_with_a_secret_is_saved_without_its_tokens(trial, monkeypatch):
    monkeypatch.setenv("SHOP_API_KEY", "sk-0123456789abcdef")
    run = trial(EVERY_STEP, in_flight(2), {"task": {"system_prompt": "Use the key ${env:SHOP_API_KEY}."}})
    run.attempt(record=False).succeeded()
    assert len((run.out / "checkpoints/step-1/in_flight.pkl").read_bytes()) < 300
    go_back_to(run, 1)
    assert samples_kept(run.attempt(record=False).succeeded().output) == (8, 0)
