import functools
import json
import math
import os
import resource
import shutil
import signal
from pathlib import Path

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from oneloop.runtime.folder import lock
from tests.support import kills, plain
from tests.support.fixture import FORMAT_1, fixture_trial
from tests.support.runs import REWARDS

SAVING = {"checkpoint": {"every": 1}, "train": {"steps": 2}}


def steps_kept(run):
    return sorted(path.name for path in (run.out / "checkpoints").iterdir())


@pytest.mark.processes
def test_a_killed_run_ends_bit_for_bit_like_an_unbroken_one(trial):
    """The short form of benchmarks/kills.py, with one of its cases in each phase.

    The kills fall inside a save, between the phases, and inside a step of the second.
    """
    layers = kills.RUN, {"phases": [{"name": "a"} | kills.GRPO, {"name": "b"} | kills.SELF_DISTILL]}
    unbroken = trial(*layers).run("checkpoint.every=0", world=2, record=False)
    run = trial(*layers, {"checkpoint": {"every": 2}})
    moments = [("_checksums", "call", 2, 1), ("mark_finished", "call", 1, 0), ("step", "return", 3, 0)]
    assert len(kills.run_with_kills(run, (functools.partial(kills.die_at, *m) for m in moments), 3)) == 3
    assert "b/checkpoints/step-2." in run.output
    kills.assert_same_run(run, unbroken)
    board = EventAccumulator(str(run.out / "a/tensorboard")).Reload()
    assert [event.step for event in board.Scalars("loss")] == [1, 2, 3, 4]


@pytest.mark.parametrize(("lora", "world"), [(None, 3), ({"rank": 3}, 1)])
@pytest.mark.processes
def test_a_checkpoint_of_two_ranks_resumes_on_one_and_three(trial, lora, world):
    layer = {"model": {"lora": lora}, "objective": {"kl_beta": 0.5}}
    unbroken = trial(layer).run("train.steps=3", world=2)
    saved = trial(layer, {"train": {"steps": 2}, "checkpoint": {"every": 2}}).run(world=2, record=False)
    assert all("lora_" in name for name in saved.checkpoint_weights(2, "")) == bool(lora)
    saved.out = saved.out.rename(saved.folder / "moved")
    assert "Resuming from" in saved.run("train.steps=3", f"output_dir={saved.out}", world=world).output
    assert plain.distance(saved.gradient(1), unbroken.gradient(3)) < 1e-4
    assert plain.distance(saved.weights(), unbroken.weights()) < 1e-4


def signal_self_in_second_step(number):
    from oneloop import train

    update, calls = train.update, iter(range(1, 99))

    def interrupted(*arguments):
        if next(calls) == 2 and os.environ["RANK"] == "1":
            os.kill(os.getpid(), number)
        return update(*arguments)

    train.update = interrupted


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1])
@pytest.mark.processes
def test_a_signal_to_one_rank_saves_and_exits(trial, number):
    run = trial({"train": {"steps": 3}})
    outcome = run.attempt(world=2, setup=[functools.partial(signal_self_in_second_step, number)])
    assert outcome.codes == [128 + number] * 2
    assert steps_kept(run) == ["step-2"] and not (run.out / "final").exists()
    assert [line["step"] for line in run.run().metrics()] == [1, 2, 3]


def limit_file_size():
    """Writes past this size fail, as on a full disk."""
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))


@pytest.mark.processes
def test_a_full_disk_costs_no_checkpoint(trial):
    run = trial(SAVING, {"checkpoint": {"keep": 1}}).run()
    run.attempt("train.steps=3", world=2, setup=[limit_file_size], record=False).refused("Cannot write", "intact")
    assert steps_kept(run) == ["step-2"]
    assert "step-2" in run.run("train.steps=3").output
    assert steps_kept(run) == ["step-3"]


def flip_a_bit(folder):
    content = bytearray((folder / "__0_0.distcp").read_bytes())
    content[len(content) // 2] ^= 1
    (folder / "__0_0.distcp").write_bytes(content)


@pytest.mark.parametrize("damage", [flip_a_bit, lambda folder: (folder / "checkpoint.json").write_text("{")])
def test_a_damaged_newest_checkpoint_gives_way_to_the_one_before(trial, damage):
    run = trial(SAVING).run()
    expected = run.weights()
    damage(run.out / "checkpoints/step-2")
    run.run("train.steps=3", "checkpoint.keep=3")
    assert "step-2 is damaged" in run.output and "checkpoints/step-1." in run.output
    assert steps_kept(run) == ["damaged-step-2", "step-1", "step-2", "step-3"]
    assert plain.distance(run.checkpoint_weights(2), expected) == 0


def test_a_changed_config_is_compared_key_by_key(trial, tiny):
    run = trial(SAVING).run()
    before = (run.out / "metrics.jsonl").read_bytes()
    assert "already finished" in run.run("log.rollouts_every=5").output
    run.attempt(f"model.path={tiny('qwen3')}", "train.steps=3", world=2).refused("model.path", tiny("qwen3"))
    run.attempt("model.lora.rank=32").refused("model.lora.rank", "other settings")  # a section of defaults alone
    penalty = f"task.rewards.timeout_penalty={REWARDS}:constant"
    run.attempt(penalty).refused("timeout_penalty", "other settings")  # time limits may change, and this is none
    edited = trial()
    edited.config = run.out / "config.yaml"
    edited.config.write_text(edited.config.read_text().replace("group_size: 4", "group_size: 5"))
    edited.attempt("train.steps=3").refused("rollout.group_size", "5 now")
    with lock(run.out):
        run.attempt("train.steps=3", world=2).refused("another run", os.getpid())
    manifest = run.out / "checkpoints/step-2/checkpoint.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format": 2}))
    run.attempt("train.steps=3").refused("format 2")
    assert (run.out / "metrics.jsonl").read_bytes() == before


def test_a_moved_run_goes_on_but_not_without_one_of_its_phases(trial):
    run = trial({"objective": {"name": "sft"}, "phases": [{"name": name} for name in "abc"]}).run()
    moved = f"output_dir={run.out.rename(run.folder / 'moved')}"
    assert "already finished" in run.run(moved).output
    run.attempt(moved, "phases=[{name: a}, {name: c}]").refused("model.path", "b/final")


def test_a_run_that_goes_on_past_its_gate_is_no_longer_gated(trial):
    gate = {"at_least": {"reward": -1e9}, "min_steps": 1}
    run = trial(SAVING, {"task": {"eval_file": "train.jsonl"}, "eval": {"every": 1}, "train": {"gate": gate}})
    assert "met its gate at step 1" in run.run().output
    assert "finished at step 2" in run.run("train.gate=null").output


@pytest.mark.parametrize(("lora", "world"), [(None, 3), ({"rank": 3}, 1)])
def test_a_checkpoint_serves_as_start_weights(trial, lora, world):
    first = trial(SAVING, {"model": {"lora": lora}}).run("checkpoint.every=2", world=2)
    second = trial({"train": {"lr": 0}}, model=first.out / "checkpoints/step-2").run(world=world)
    assert plain.distance(second.weights(), first.weights()) == 0


def test_a_replayed_step_cannot_replace_a_better_best(trial):
    run = trial(SAVING, {"task": {"eval_file": "train.jsonl"}}).run()
    (run.out / "best/score.json").write_text('{"best": 9.0, "best_step": 3}')  # as if saved just before a kill
    assert "(best 9 at step 3)" in run.run("train.steps=3").output


def report_scores(*scores):
    from oneloop.data import reports

    values = iter(scores)
    reports.eval_metrics = lambda *_: {"eval/score": next(values)}


def test_a_score_that_is_not_a_number_does_not_stay_the_best(trial):
    run = trial(SAVING, {"task": {"eval_file": "train.jsonl"}, "eval": {"every": 1, "metric": "score"}})
    run.run(setup=[functools.partial(report_scores, math.nan, 0.5, math.nan)])
    assert json.loads((run.out / "best/score.json").read_text()) == {"best": 0.5, "best_step": 1}


def keep_nodes_apart():
    from oneloop.runtime import folder

    folder.SHARED_FOLDER_PATIENCE = 0
    os.makedirs(os.environ["RANK"])  # noqa: PTH103
    os.chdir(os.environ["RANK"])


def test_a_folder_that_ranks_do_not_share_is_refused(trial):
    trial().attempt("output_dir=out", world=2, setup=[keep_nodes_apart]).refused("rank 1", "must share")


def test_format_1_still_resumes(tmp_path):
    """The committed run stopped at step 2. `expected.json` holds what its own release then did in step 3."""
    folder = Path(shutil.copytree(FORMAT_1, tmp_path / "format-1"))
    config = folder / "out/config.yaml"
    config.write_text(config.read_text().replace("FOLDER", str(folder)))
    run = fixture_trial(folder).run("train.steps=3", world=3)
    assert "Resuming from" in run.output
    expected = json.loads((folder / "expected.json").read_text())
    assert {name: run.metrics()[-1][name] for name in expected} == pytest.approx(expected, rel=1e-3)
