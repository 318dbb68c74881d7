"""What docs/architecture.md says of the tree. The order of imports is held by `make lint`."""

import importlib
import os
import pkgutil
import shutil
import subprocess
import sys
import tomllib
import traceback

from tests.support.ranks import ROOT, Ranks, run_from

PARTS = sorted(path for path in (ROOT / "oneloop").iterdir() if path.is_symlink())


def test_links_are_relative_and_in_the_sdist_and_configs_holds_only_yaml():
    assert PARTS and all(link.exists() and str(link.readlink()) == f"../{link.name}" for link in PARTS)
    sdist = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["hatch"]["build"]["targets"]["sdist"]
    assert set(sdist["only-include"]) == {"oneloop", *(link.name for link in PARTS if link.is_file())}
    assert {path.suffix for path in (ROOT / "configs").rglob("*.*")} == {".yaml"}


def test_without_tasks_a_run_on_ones_own_prompts_works(trial, tmp_path):
    copy, run = tmp_path / "checkout", trial({"task": {"eval_file": "train.jsonl"}})
    for name in ("oneloop", *(link.name for link in PARTS if link.name != "tasks")):
        if (ROOT / name).is_dir():
            shutil.copytree(ROOT / name, copy / name, symlinks=True)
        else:
            shutil.copy(ROOT / name, copy)
    Ranks(run_from, copy, "train.py", str(run.config), world=2).wait().succeeded()
    assert run.metrics()[1]["grad_norm"] > 0 and (run.out / "final/model.safetensors").exists()
    Ranks(run_from, copy, "train.py", "configs/quickstart.yaml", cwd=copy).wait().refused("unknown name 'sudoku'")


def test_a_users_neighbours_may_be_named_like_the_checkouts_parts(trial):
    run = trial({"task": {"rewards": {"accuracy": "grader.py:grade"}}})
    (run.folder / "tasks").mkdir()
    for name in ("settings", "tasks/helper", "phase", "data", "json"):
        (run.folder / f"{name}.py").write_text("VALUE = 0.125")
    values = "settings.VALUE + tasks.helper.VALUE + phase.VALUE + data.VALUE + json.loads('0')"
    grader = (
        f"import data, json, phase, settings, tasks.helper\ndef grade(prompts, **_): return [{values}] * len(prompts)"
    )
    (run.folder / "grader.py").write_text(grader)
    run.attempt().succeeded()
    assert run.metrics()[0]["reward/mean"] == 0.5


def import_everything_afresh():
    for name in [name for name in sys.modules if name.partition(".")[0] == "oneloop"]:
        del sys.modules[name]
    package, written = importlib.import_module("oneloop"), []
    os.environ.clear()  # so that `setdefault` shows too

    def note(event, arguments):
        if event == "os.putenv":
            callers = (frame.f_globals["__name__"] for frame, _ in traceback.walk_stack(None))
            if next(name for name in callers if name not in (__name__, "os", "collections.abc")).startswith("oneloop"):
                written.append(arguments[0])

    sys.addaudithook(note)
    names = [module.name for module in pkgutil.walk_packages(package.__path__, "oneloop.")]
    for name in set(names) - {"oneloop.__main__"}:
        importlib.import_module(name)
    assert "oneloop.models.linear" in names and written == []


def test_no_import_sets_an_environment_variable():
    Ranks(import_everything_afresh).wait().succeeded()


def test_the_public_names_need_no_torch():
    code = "import sys, oneloop, oneloop.launch.sweep; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], cwd=ROOT, check=True)
