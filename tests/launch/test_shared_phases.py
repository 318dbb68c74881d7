"""Phases that a sweep's runs have in common are trained once, and sweeps of a release go on."""

import json
import re
import shutil
import signal

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from oneloop.launch.plan import make_plan
from oneloop.launch.shared_phases import take_shared_phases
from oneloop.launch.state import Pids
from oneloop.launch.variants import Sweep
from oneloop.settings import yaml_text
from oneloop.settings.nested import merge
from tests.support.kills import assert_same_run
from tests.support.ranks import ROOT
from tests.support.runs import read_jsonl
from tests.support.sweeps import Launcher, until

PHASES = {
    "task": {"eval_file": "train.jsonl"},
    "train": {"steps": 3, "prompts_per_step": 2},
    "checkpoint": {"every": 1},
    "phases": [{"name": "a", "objective": {"name": "sft"}}, {"name": "b"}, {"name": "c"}],
}
RATES = [0.001, 0.003, 0.01, 0.03]
COUNTER = """
import pathlib, time

here = pathlib.Path(__file__).parent

class Count:
    def __init__(self, run):
        self.phase = run.phase

    def on_step_end(self, step, metrics):
        with (here / "steps.log").open("a") as file:
            print(f"{self.phase}{step}", file=file)
        while (here / f"hold-{self.phase}{step}").exists():
            (here / f"held-{self.phase}{step}").touch()
            time.sleep(0.05)
"""


@pytest.mark.processes
def test_four_variants_train_two_phases_once_through_a_stop_and_a_kill(trial, launcher):
    home = launcher.home
    (home / "config.yaml").write_text(yaml_text.dump(merge(launcher.base.settings, PHASES)))
    (home / "count.py").write_text(COUNTER)
    launcher.write(slots=2, overrides={"callbacks": ["count.py:Count"]}, grid={"phases.c.train.lr": RATES})
    names = [f"phases.c.train.lr={rate}" for rate in RATES]
    (home / "hold-a2").touch()
    (home / "hold-b2").touch()

    assert "The phase b is trained once for the 4 runs" in launcher.start().succeeded().output
    until((home / "held-a2").exists)
    assert [state for state, _ in launcher.table().values()] == ["running", *["queued"] * 3]
    Pids.read(launcher.folder).supervisor.send(signal.SIGTERM)  # as `stop` does
    until(lambda: Pids.read(launcher.folder).variants[names[0]].asked_to_stop)
    (home / "hold-a2").unlink()
    assert launcher.table(launcher.start("stop").output)[names[0]] == ("stopped", "a 2/3")

    launcher.start().succeeded()
    until((home / "held-b2").exists)
    Pids.read(launcher.folder).variants[names[0]].processes[0].send(signal.SIGKILL)
    (home / "hold-b2").unlink()
    table = launcher.table(launcher.start("status", "--wait").output)
    assert [table[name][0] for name in names] == ["killed", *["finished"] * 3]
    launcher.start("--wait").succeeded()

    steps = (home / "steps.log").read_text().split()
    assert [step for step in steps if step[0] != "c"] == ["a1", "a2", "a3", "b1", "b2", "b2", "b3"]  # b2 was killed.
    for name, rate in zip(names, RATES, strict=True):
        whole = trial(PHASES).run(f"phases.c.train.lr={rate}", record=False)
        launcher.base.out = folder = launcher.folder / name
        assert_same_run(launcher.base, whole, phases="abc")
        assert yaml_text.read(folder / "b/config.yaml")["model"]["path"] == str(folder / "a/final")
        curve = EventAccumulator(str(folder / "tensorboard")).Reload().Scalars("grad_norm")
        assert [point.step for point in curve] == list(range(1, 10))
    assert (folder / "b/final/model.safetensors").stat().st_nlink == 4


def histories(base, variants):
    launcher = Launcher(base)
    launcher.write(variants=variants)
    launcher.folder.mkdir(exist_ok=True)
    plan = make_plan(Sweep(launcher.file))
    return plan, {run.name: [phase.history for phase in run.phases] for run in plan.variants}


def test_a_phase_is_shared_only_with_all_that_came_before_it(trial):
    variants = {
        "plain": None,
        "twin": None,
        "other_b": {"phases.b.train.lr": 0.5},
        "other_b_and_c": {"phases.b.train.lr": 0.5, "phases.c.train.lr": 0.5},
        "other_a": {"phases.a.train.lr": 0.5},
        "other_seed": {"seed": 1},
    }
    _, numbers = histories(trial(PHASES), variants)
    assert list(numbers.values()) == [[0, 1, None]] * 2 + [[0, 2, None]] * 2 + [[None] * 3] * 2


def test_a_phase_that_has_trained_with_other_settings_or_code_is_not_passed_on(trial):
    base = trial(PHASES, {"task": {"rewards": {"accuracy": "grader.py:notes"}}, "train": {"steps": 1}})
    variants = {"first": None, "second": {"phases.c.train.lr": 0.5}, "third": {"phases.c.train.lr": 0.25}}
    plan, _ = histories(base, variants)
    base.config = base.folder / "sweep/first/variant.yaml"
    base.run(record=False)
    assert histories(base, variants)[1]["first"] == [0, 1, None]

    shutil.copytree(base.folder / "sweep/first/a", base.folder / "sweep/second/a")
    (base.folder / "sweep/second/a/final/model.safetensors").write_bytes(b"as if it had trained on a GPU")
    assert list(take_shared_phases(base.folder / "sweep", plan, plan.variants[1])) == []
    shutil.rmtree(base.folder / "sweep/second")

    changed_b = {name: (settings or {}) | {"phases.b.checkpoint.keep": 3} for name, settings in variants.items()}
    assert list(histories(base, changed_b)[1].values()) == [[0, None, None], [0, 1, None], [0, 1, None]]
    with (base.folder / "grader.py").open("a") as file:
        file.write("# edited\n")
    plan = make_plan(Sweep(base.folder / "my sweep.yaml"))
    assert [run.phases[0].history for run in plan.variants] == [None, 0, 0]


def test_a_copied_adapter_names_the_base_in_its_own_run(trial):
    base = trial(PHASES, {"train": {"steps": 1}})
    lora = {"phases.b.model.lora.rank": 2, "phases.c.model.lora.rank": 2}
    plan, _ = histories(base, {"first": lora, "second": lora | {"phases.c.train.lr": 0.5}})
    folder = base.folder / "sweep"
    base.config = folder / "first/variant.yaml"
    base.run(record=False)
    assert len(list(take_shared_phases(folder, plan, plan.variants[1]))) == 2
    for name in ("first", "second"):
        adapter = json.loads((folder / name / "b/final/adapter_config.json").read_text())
        assert adapter["base_model_name_or_path"] == str(folder / name / "a/final")
    shutil.rmtree(folder / "first")
    base.config = folder / "second/variant.yaml"
    assert "c finished" in base.run(record=False).output and "a finished" not in base.output


@pytest.mark.processes
def test_a_sweep_of_0177dda_gives_its_status_and_resumes(launcher):
    """That release finished one run, was stopped in the second, and did not start the other two."""
    fixture = ROOT / "tests/fixtures/sweep-0177dda"
    shutil.copytree(fixture, launcher.home, dirs_exist_ok=True)
    launcher.file, launcher.folder = launcher.home / "sweep.yaml", launcher.home / "out"
    for file in [*launcher.folder.glob("*/*.yaml"), *launcher.folder.glob("*/*/*.yaml")]:
        file.write_text(file.read_text().replace("/tmp/fixture", str(launcher.home)))
    names = [f"phases.rl.train.lr={rate},seed={seed}" for rate in (0.01, 0.03) for seed in (0, 1)]

    shown = launcher.start("status").succeeded().output
    states = [("finished", "rl 4/4"), ("stopped", "rl 3/4"), *[("not started", "sft 0/1")] * 2]
    assert launcher.table(shown) == dict(zip(names, states, strict=True))
    assert re.search(r"\* +phases.rl.train.lr=0.01 +2/2 +0.5148 ", shown)  # the mean of 0.6222 and 0.4074

    launcher.start("--wait").succeeded()
    assert "rl/checkpoints/step-3" in (launcher.folder / names[1] / "train.log").read_text()
    for name, kept in ((names[0], 5), (names[1], 4)):
        lines = read_jsonl(launcher.folder / name / "rl/metrics.jsonl")
        assert len(lines) == 5 and lines[:kept] == read_jsonl(fixture / "out" / name / "rl/metrics.jsonl")
