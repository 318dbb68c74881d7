"""Every file of a run folder, emptied and cut in half: the run goes on as if nothing had happened, and says so."""

import json
import os
import re
import shutil

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.support import plain

pytestmark = pytest.mark.processes
RUN = {"task": {"eval_file": "train.jsonl"}, "train": {"steps": 2}, "eval": {"every": 1}, "checkpoint": {"every": 1}}
SMALL = {"rollout": {"max_new_tokens": 4, "group_size": 2}}
# Each start writes these anew from the config.
REWRITTEN = ("config.yaml", ".lock")


def damaged(run, share, wanted):
    """Puts the folder back, damages one file, and yields its path within the folder."""
    whole = run.folder / "whole"
    if not whole.exists():
        shutil.copytree(run.out, whole)
    names = [file.relative_to(whole) for file in sorted(whole.rglob("*")) if file.is_file()]
    for name in filter(wanted, names):
        shutil.rmtree(run.out)
        shutil.copytree(whole, run.out)
        os.truncate(run.out / name, int((whole / name).stat().st_size * share))
        yield name


def curve(folder):
    return [(e.step, e.value) for e in EventAccumulator(str(folder / "tensorboard")).Reload().Scalars("loss")]


def best_score(folder):
    return json.loads((folder / "best/score.json").read_text())


@pytest.mark.parametrize("share", [0, 0.5])
@pytest.mark.parametrize("part", ["checkpoints/step-2", "best", "final", ""])
def test_a_run_goes_on_past_any_damaged_file(trial, share, part):
    unbroken, run = trial(RUN, SMALL).run("train.steps=3", record=False), trial(RUN, SMALL).run(record=False)

    def wanted(name):
        return str(name.parent) == part if part else name.parts[0] not in ("checkpoints", "best", "final")

    names = []
    for name in damaged(run, share, wanted):
        names.append(name)
        output = run.run("train.steps=3", record=False).output
        assert plain.distance(run.weights(), unbroken.weights()) == 0, name
        assert curve(run.out) == curve(unbroken.out), name
        if name.parts[0] == "best" and name.name != "score.json":
            assert (run.out / "best-damaged").exists() and plain.load(run.out / "best"), name
        else:
            assert best_score(run.out) == best_score(unbroken.out), name
        is_named = re.search(rf"[ /]{re.escape(name.name)}\b", output) or f"{name.parent} was cut short" in output
        assert is_named or str(name) in REWRITTEN or part == "final", (name, output)  # going on replaces final/
    assert len(names) > 5


@pytest.mark.parametrize("share", [0, 0.5])
def test_a_finished_run_stays_finished_and_gets_its_export_back(trial, share):
    run = trial(RUN, SMALL).run(record=False)
    final, finished = run.weights(), (run.out / "finished.json").read_text()
    for name in damaged(run, share, lambda name: name.parts[0] == "final" or len(name.parts) == 1):
        output = run.run(record=False).output
        assert (f"{name} is damaged" if name.parts[0] == "final" else "already finished") in output, name
        assert plain.distance(run.weights(), final) == 0
        assert (run.out / "finished.json").read_text() == finished, name
        assert name.parts[0] != "final" or (run.out / name).read_bytes() == (run.folder / "whole" / name).read_bytes()


@pytest.mark.parametrize("share", [0, 0.5])
def test_a_later_phase_goes_on_past_damage_to_the_one_before(trial, share):
    layers = RUN, SMALL, {"eval": {"every": 0}, "phases": [{"name": "a"}, {"name": "b"}]}
    unbroken = trial(*layers).run("phases.b.train.steps=3", record=False)
    run = trial(*layers).run(record=False)
    chosen = ("config.yaml", "a/finished.json", "a/final/model.safetensors", "a/final/tokenizer.json")
    for name in damaged(run, share, lambda name: str(name) in chosen or name.parts[0] == "tensorboard"):
        run.run("phases.b.train.steps=3", record=False)
        assert plain.distance(run.weights("b/final"), unbroken.weights("b/final")) == 0, name
        assert curve(run.out) == curve(unbroken.out), name


def test_what_nothing_can_rebuild_is_named(trial):
    run = trial(RUN, SMALL, {"checkpoint": {"every": 0}}).run()
    (run.out / "final/model.safetensors").write_text("")
    run.attempt().refused("final/model.safetensors is damaged", "no checkpoint")
    for name in ("config.yaml", ".config.yaml"):
        (run.out / name).write_text("")
    run.attempt().refused("config.yaml is damaged")
