"""Runs that earlier releases left.

`format-1-rescue` is from commit 0177dda, after a failure: Muon, a trained vision tower, and `train.attention: plain`.
`format-1-state` has a mix on two ranks, with the state of a curriculum, of rewards and of a callback.
`format-1-in-flight` is from commit 53c7ef3, with paused replies, tool episodes and turns of a task, under top-k.
"""

import json
import shutil

import pytest
from safetensors.torch import load_file

from oneloop import UserError, read_samples, train
from oneloop.settings import yaml_text
from oneloop.settings.load import load_run
from tests.support.pool import in_pool
from tests.support.ranks import ROOT, Ranks
from tests.support.runs import read_jsonl


def copy_of(name, tmp_path):
    """A copy of the fixture, whose saved paths point into the copy."""
    folder = shutil.copytree(ROOT / "tests/fixtures" / name, tmp_path / "fixture")
    for file in (folder / "out").glob("*config.yaml"):
        file.write_text(file.read_text().replace("/tmp/fixture", str(folder)))
    return folder


@pytest.fixture
def released(tmp_path):
    return copy_of("format-1-rescue", tmp_path)


@pytest.mark.processes
def test_saved_state_goes_on_as_in_the_release_that_wrote_it(tmp_path):
    """`expected.json` has step 5 of an unbroken run. Its rewards follow from the state and the prompts alone."""
    folder = copy_of("format-1-state", tmp_path)
    output = Ranks(train.main, ["config.yaml", "train.steps=5"], world=2, cwd=folder).wait().succeeded().output
    assert "checkpoints/step-2" in output and "warning" not in output
    expected, last_step = (
        json.loads((folder / "expected.json").read_text()),
        read_jsonl(folder / "out/metrics.jsonl")[-1],
    )
    assert {name: last_step[name] for name in expected} == pytest.approx(expected)


def test_samples_in_flight_go_on_from_their_saved_tokens(tmp_path):
    """`expected.json` has the tokens that steps 1 and 2 wrote, of the turns that an unbroken run trained on later."""
    folder = copy_of("format-1-in-flight", tmp_path)
    output = in_pool(train.main, ["config.yaml"], 2, folder).succeeded().output
    assert "keep their tokens." in output and "start again" not in output
    carried = []
    for line in (line for step in (3, 4, 5) for line in read_samples(folder / f"out/rollouts/step-{step}.jsonl")):
        count = sum(version < 2 for version in line["versions"])
        if count:
            old_tokens = line["completion_ids"][:count], line["versions"][:count]
            carried.append([line["example_id"], line["task"], line["prompt"], *old_tokens])
    assert sorted(carried) == json.loads((folder / "expected.json").read_text())


def test_it_resumes_from_its_saved_config_on_two_ranks(released):
    """`expected.json` has what that release itself went on to compute in steps 3 and 4."""
    output = in_pool(train.main, ["out/config.yaml"], 2, released).succeeded().output
    assert "Resuming from" in output and "attention padded" in output
    assert "changed after step" not in output
    expected = json.loads((released / "expected.json").read_text())
    last_step = read_jsonl(released / "out/metrics.jsonl")[-1]
    assert {name: last_step[name] for name in expected["metrics"]} == pytest.approx(expected["metrics"], rel=1e-2)
    start, end = (load_file(released / name / "model.safetensors") for name in ("model", "out/final"))
    squares = [float((end[name] - start[name]).square().sum()) for name in start if "vision_model" in name]
    assert sum(squares) ** 0.5 == pytest.approx(expected["tower_moved"], rel=1e-2)


def test_the_old_value_is_migrated_in_each_saved_phase_and_refused_in_a_users_own_config(released):
    saved = yaml_text.read(released / "out/config.yaml")
    phases = [{"name": name, "train": dict(saved["train"])} for name in ("first", "second")]
    del saved["train"], saved["phase"]
    (released / "phases.yaml").write_text(json.dumps(saved | {"phases": phases}))
    assert [phase.train.attention for phase in load_run(released / "phases.yaml").phases] == ["padded", "padded"]
    with pytest.raises(UserError, match=r"train.attention: .*'padded', not 'plain'"):
        load_run(released / "config.yaml")
