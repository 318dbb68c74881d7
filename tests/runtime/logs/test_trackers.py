"""TensorBoard's HParams tab and Weights & Biases, read back through their own clients."""

import functools
import importlib.util
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
from tensorboard.backend.event_processing import data_provider, plugin_event_multiplexer
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugins import base_plugin
from tensorboard.plugins.hparams import hparams_plugin
from werkzeug.test import Client

from oneloop.plan.prepare import prepare_run
from oneloop.runtime.errors import UserError
from oneloop.runtime.logs import wandb_run
from oneloop.runtime.logs.logs import Logs, TensorBoardLog
from oneloop.settings.load import load_run
from tests.support.ranks import Ranks
from tests.support.wandb_server import StalledWandbServer

pytestmark = pytest.mark.processes

OFFLINE = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}


def test_one_board_compares_runs_by_their_hyperparameters(trial, tmp_path):
    slow = trial({"train": {"lr": 1e-3}, "checkpoint": {"every": 1}}).run().run("train.steps=2")
    fast = trial({"train": {"lr": 1e-2, "steps": 2}}).run(env=OFFLINE)
    assert not (fast.out / "wandb").exists()  # it is off by default

    events = plugin_event_multiplexer.EventMultiplexer(tensor_size_guidance={"scalars": 0})
    events.AddRunsFromDirectory(str(tmp_path)).Reload()
    assert sorted(events.Runs()) == ["trial-0/out/tensorboard", "trial-1/out/tensorboard"]
    assert [event.step for event in events.Tensors("trial-0/out/tensorboard", "loss")] == [1, 2]

    context = base_plugin.TBContext(data_provider=data_provider.MultiplexerDataProvider(events, str(tmp_path)))
    routes = hparams_plugin.HParamsPlugin(context).get_plugin_apps()
    request = {"allowedStatuses": ["STATUS_UNKNOWN"], "sliceSize": 10}
    groups = Client(routes["/session_groups"]).post("/", json=request).json["sessionGroups"]
    shown = {group["name"]: group for group in groups}
    assert len(shown) == 2
    for run, rate in ((slow, 1e-3), (fast, 1e-2)):
        group = shown[str(run.out)]
        assert group["hparams"]["train.lr"] == rate
        assert group["hparams"]["objective.name"] == "grpo"
        assert group["hparams"]["train.betas"] == "[0.9, 0.999]"
        last = {metric["name"]["tag"]: metric["value"] for metric in group["metricValues"]}
        assert last["reward/mean"] == pytest.approx(run.metrics()[-1]["reward/mean"])


def recorded(file, what, *options):
    """What `wandb leet` runs, without the seconds that its Python half takes to start."""
    core = Path(importlib.util.find_spec("wandb").origin).with_name("bin") / "wandb-core"
    command = [core, "leet", what, "--no-observability", *options, "--run-file", file, file.parents[1]]
    homes = dict.fromkeys(("WANDB_CACHE_DIR", "WANDB_CONFIG_DIR"), str(file.parent))
    return json.loads(subprocess.run(command, env=os.environ | OFFLINE | homes, capture_output=True, check=True).stdout)


def test_wandb_goes_on_with_the_same_run_and_stays_in_the_run_folder(trial, tmp_path):
    home = tmp_path / "home"
    home.mkdir()
    env = OFFLINE | {"HOME": str(home), "WANDB_PROJECT": "mine", "WANDB_ENTITY": "my-team"}
    run = trial({"log": {"wandb": True}, "train": {"steps": 2}, "checkpoint": {"every": 1}})
    run.run(env=env).run("train.steps=3", env=env)

    first, second = sorted(run.out.glob("wandb/offline-run-*/*.wandb"))
    assert first.name == second.name == f"run-{(run.out / 'wandb' / 'id').read_text()}.wandb"
    summary = recorded(second, "summary")
    assert (summary["entity"], summary["project"], summary["state"]) == ("my-team", "mine", "finished")
    assert summary["config"]["train"]["steps"] == 3
    rows = [row for file in (first, second) for row in recorded(file, "history", "--keys=loss")["rows"]]
    assert [(row["_step"], row["loss"]) for row in rows] == [(line["step"], line["loss"]) for line in run.metrics()]
    assert not [path for path in home.rglob("*") if path.is_file()]
    assert not (run.folder / "wandb").exists()


def signal_everything_at_step(step):
    """As Slurm and torchrun do: W&B's helper process gets the signal too, and has ended before the step is logged."""
    original = Logs.log_metrics

    def metrics(self, now, values):
        if now == step:
            helpers = psutil.Process().children()
            assert helpers
            for helper in helpers:
                helper.terminate()
            psutil.wait_procs(helpers)
            os.kill(os.getpid(), signal.SIGTERM)
        original(self, now, values)

    Logs.log_metrics = metrics


def test_losing_the_wandb_service_does_not_cost_the_checkpoint(trial, tmp_path):
    run = trial({"log": {"wandb": True}, "train": {"steps": 5}})
    setup = [functools.partial(signal_everything_at_step, 2)]
    outcome = run.start(env=OFFLINE | {"HOME": str(tmp_path)}, setup=setup).wait()
    assert outcome.codes == [128 + signal.SIGTERM], outcome.output
    assert (run.out / "checkpoints" / "step-2").is_dir()
    assert outcome.output.count("warning: W&B has stopped logging") == 1


def log_one_step(folder):
    wandb_run.FINISH_SECONDS = 0.1
    run = wandb_run.WandbRun(folder, {"phase": ""})
    run.log_metrics(1, {"loss": 0.5})
    run.close()


def test_a_stalled_upload_is_given_up_and_the_rest_can_be_sent_later(tmp_path):
    with StalledWandbServer() as server:
        outcome = Ranks(log_one_step, tmp_path, env=server.environment | {"HOME": str(tmp_path)}).wait().succeeded()
    (file,) = tmp_path.glob("wandb/run-*/*.wandb")
    assert f"To upload the rest, run: wandb sync --include-online {file.parent}\n" in outcome.output
    assert [row["loss"] for row in recorded(file, "history", "--keys=loss")["rows"]] == [0.5]


def test_a_wandb_without_a_limit_on_its_upload_is_refused(monkeypatch):
    monkeypatch.setattr("importlib.metadata.version", lambda name: "0.26.1")
    with pytest.raises(UserError, match=r"wandb 0\.26\.1 is too old"):
        wandb_run.check_wandb()


def test_the_absence_of_wandb_is_explained(trial, monkeypatch):
    run = trial()
    monkeypatch.setitem(sys.modules, "wandb", None)  # what the import system takes as not installed
    prepare_run(load_run(run.config))
    with pytest.raises(UserError, match=r"log\.wandb.*pip install wandb"):
        prepare_run(load_run(run.config, ["log.wandb=true"]))


def test_each_phase_is_a_wandb_run_of_its_own(trial, tmp_path):
    run = trial({"log": {"wandb": True}, "phases": [{"name": "first"}, {"name": "second"}]})
    run.run(env=OFFLINE | {"HOME": str(tmp_path), "WANDB_PROJECT": ""})
    files = sorted(run.out.glob("*/wandb/offline-run-*/*.wandb"))
    assert len({file.name for file in files}) == 2
    shown = [(own["name"], own["project"], own["state"]) for own in (recorded(file, "summary") for file in files)]
    assert shown == [("out/first", "oneloop", "finished"), ("out/second", "oneloop", "finished")]


def test_a_resume_within_the_same_second_on_another_host_keeps_its_curve(tmp_path):
    first = TensorBoardLog(tmp_path, first_step=0, read_history=list)
    first.log_scalars(1, {"loss": 1.0})
    first.writer.close()
    time.sleep(1.01 - time.time() % 1)  # A second has just begun, so the next writer opens within it.
    (file,) = tmp_path.iterdir()
    file.rename(tmp_path / f"events.out.tfevents.{int(time.time())}.~host.1.0")
    second = TensorBoardLog(tmp_path, first_step=2, read_history=list)
    second.log_scalars(2, {"loss": 2.0})
    second.writer.close()
    assert [event.step for event in EventAccumulator(str(tmp_path)).Reload().Scalars("loss")] == [1, 2]
