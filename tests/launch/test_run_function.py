"""`oneloop.run`, from this very process and from scripts."""

import contextlib
import io
import os
import signal
import subprocess
import sys
import time

import psutil
import pytest

import oneloop
from tests.support import plain
from tests.support.ranks import ROOT

pytestmark = pytest.mark.processes
GRADER = "def grade(completion_ids, **_): return [{} * (ids[0] % 2) for ids in completion_ids]"
LONG = ["train.steps=100000", "log.rollouts_every=0"]


def test_calls_follow_each_other_and_a_mistake_leaves_the_process_as_it_was(trial, monkeypatch):
    """The second call has the settings as a dict, two ranks, an edited file, and a notebook's kind of output."""
    run = trial({"task": {"rewards": {"accuracy": "grader.py:grade"}}})
    monkeypatch.chdir(run.folder)
    before = signal.getsignal(signal.SIGTERM), dict(os.environ), psutil.Process().children()
    (run.folder / "grader.py").write_text(GRADER.format("1 / 0"))
    with pytest.raises(oneloop.UserError, match=r"^task\.rewards\.accuracy raised ZeroDivisionError"):
        oneloop.run(run.config)
    (run.folder / "grader.py").write_text(GRADER.format(7))
    with contextlib.redirect_stdout(io.StringIO()) as shown:
        assert oneloop.run(run.settings | {"output_dir": run.out}, "train.steps=2", ranks=2) == run.out
    assert "2 ranks on cpu" in shown.getvalue() and {sample["reward"] for sample in run.samples(2)} == {0, 7}
    assert (signal.getsignal(signal.SIGTERM), dict(os.environ), psutil.Process().children()) == before

    usual = trial({"task": {"rewards": {"accuracy": f"{run.folder}/grader.py:grade"}}}).run("train.steps=2", world=2)
    assert plain.distance(run.weights(), usual.weights()) == 0


@pytest.mark.parametrize(
    ("arguments", "options", "words"),
    [
        (["configs/quickstart.yaml", ["train.lr=1"]], {}, "An override is text"),
        ([{"task": {"rewards": {"mine": print}}}], {}, "file.py:name"),
        (["configs/quickstart.yaml"], {"ranks": 0}, "ranks"),
    ],
)
def test_a_mistake_in_the_call_raises(arguments, options, words):
    with pytest.raises(oneloop.UserError, match=words):
        oneloop.run(*arguments, **options)


def test_a_rank_that_dies_before_the_ranks_have_met_ends_the_call(trial, monkeypatch, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import os\nif os.environ['RANK'] == '1': os._exit(3)")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    with pytest.raises(RuntimeError, match="exit status 3"):
        oneloop.run(trial().config, ranks=2)


def test_under_torchrun_every_process_makes_the_same_calls(trial):
    run = trial()
    (script := run.folder / "script.py").write_text(
        "import oneloop\noneloop.run('config.yaml')\nprint('Returned', oneloop.run('config.yaml', 'train.lr=0.02', "
        "'output_dir=second').name)"
    )
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local_addr=127.0.0.1", "--nproc_per_node=2"]
    done = subprocess.run(
        [sys.executable, *torchrun, script], cwd=run.folder, capture_output=True, text=True, timeout=200
    )
    assert (done.stdout.count("2 ranks on cpu"), done.stdout.count("Returned second")) == (2, 2), done.stderr


@pytest.mark.parametrize(("number", "raised"), [(signal.SIGINT, "KeyboardInterrupt"), (signal.SIGTERM, "SystemExit")])
def test_a_signal_to_the_caller_stops_the_ranks_and_then_the_script(trial, number, raised):
    run = trial()
    code = (
        "import oneloop, psutil, signal, sys\nsignal.signal(signal.SIGINT, signal.default_int_handler)\n"
        "try: oneloop.run(*sys.argv[1:])\n"
        "except BaseException as error: print(type(error).__name__, len(psutil.Process().children()))"
    )
    with subprocess.Popen([sys.executable, "-c", code, run.config, *LONG], cwd=ROOT, stdout=subprocess.PIPE) as script:
        while script.poll() is None and not ((file := run.out / "metrics.jsonl").exists() and file.stat().st_size):
            time.sleep(0.05)
        script.send_signal(number)
        assert script.communicate(timeout=100)[0].decode().endswith(f"{raised} 0\n")
    assert number == signal.SIGINT or any(run.out.glob("checkpoints/step-*"))
