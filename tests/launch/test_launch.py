"""The sweep and the Slurm script, over real trainers and the real torchrun."""

import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import time

import psutil
import pytest

from oneloop.launch.state import Attempt, Pids, ProcessIdentity, is_live, try_lock
from oneloop.launch.variants import folder_name
from oneloop.runtime.progress import read_metrics
from tests.support.ranks import ROOT, free_port
from tests.support.sweeps import ODD_NAME, until

pytestmark = pytest.mark.processes


def graded_by(function):
    return {"task.rewards.accuracy": f"grader.py:{function}"}


def test_five_variants_on_two_slots_with_a_failure_and_a_kill(launcher):
    variants = {
        "victim": graded_by("waits"),
        "broken": graded_by("breaks"),
        "twin": None,
        ODD_NAME: {"seed": 1},
        "frozen": {"train.lr": 0.0},
    }
    launcher.write(overrides=graded_by("notes") | {"task.eval_file": "train.jsonl"}, variants=variants)
    (launcher.home / "hold").touch()
    launcher.start(gpus=("GPU-a", "GPU-b"), env={"RANK": "3", "WORLD_SIZE": "4"}).succeeded()

    pids = until(lambda: (found := Pids.read(launcher.folder)).variants and found)
    assert os.getsid(pids.supervisor.pid) == pids.supervisor.pid
    assert "already running" in launcher.shell(launcher.file).stderr
    until((launcher.home / "held").exists)
    assert launcher.table()["victim"] == ("running", "2/4")
    until(lambda: "frozen" in Pids.read(launcher.folder).variants)
    pids.variants["victim"].processes[0].send(signal.SIGKILL)

    ended = launcher.shell(launcher.file, "status", "--wait")
    assert ended.returncode == 1
    table = dict.fromkeys(("twin", ODD_NAME, "frozen"), ("finished", "4/4")) | {"broken": ("failed", "0/4")}
    assert launcher.table(ended.stdout) == table | {"victim": ("killed", "2/4")}
    assert "the grader broke" in (launcher.folder / "broken" / "train.log").read_text()
    places = {line["pid"]: line["CUDA_VISIBLE_DEVICES"] for line in launcher.seen()}
    assert places.pop(pids.variants["victim"].processes[0].pid) == "GPU-a"
    assert list(places.values()) == ["GPU-b"] * 3

    (launcher.home / "hold").unlink()
    second = launcher.start("--wait", "slots=2")
    assert second.codes == [1]
    assert launcher.table(second.output) == table | {"victim": ("finished", "4/4")}
    assert set(Pids.read(launcher.folder).variants) == {"victim", "broken"}
    assert "Resuming from" in (launcher.folder / "victim" / "train.log").read_text()
    weights = [(launcher.folder / name / "final" / "model.safetensors").read_bytes() for name in ("victim", "twin")]
    assert weights[0] == weights[1]

    def last(name):
        return read_metrics(launcher.folder / folder_name(name) / "metrics.jsonl")[-1][metric]

    leader, metric, value = re.search(r"Best: (.*?), with (\S+) (\S+)", second.output).groups()
    assert last(leader) == max(last(name) for name in variants if name != "broken")
    assert value == f"{last(leader):.4g}"
    assert (launcher.folder / folder_name(ODD_NAME) / "final").is_dir()
    assert not list(launcher.home.parent.rglob("pwned"))

    launcher.write(overrides=graded_by("notes") | {"task.eval_file": "train.jsonl"}, variants={"twin": None})
    assert "Best: twin" in launcher.start("--wait").succeeded().output


def test_stop_has_every_rank_save_and_leaves_the_queue_unstarted(launcher):
    launcher.write(gpus_per_variant=2, overrides=graded_by("notes") | {"train.steps": 10**6}, grid={"seed": [1, 2]})
    launcher.start("checkpoint.every=0", gpus=("GPU-a", "GPU-b", "GPU-c")).succeeded()
    run = launcher.folder / "seed=1"
    until(lambda: read_metrics(run / "metrics.jsonl"))
    assert [state for state, _ in launcher.table().values()] == ["running", "queued"]

    table = launcher.table(launcher.shell(launcher.file, "stop").stdout)
    step = read_metrics(run / "metrics.jsonl")[-1]["step"]
    assert table == {"seed=1": ("stopped", f"{step}/1000000"), "seed=2": ("not started", "0/1000000")}
    assert (run / "checkpoints" / f"step-{step}").is_dir()
    pids, seen = Pids.read(launcher.folder), launcher.seen()
    assert {line["pid"] for line in seen} == {rank.pid for rank in pids.variants["seed=1"].processes[1:]}
    assert {(line["RANK"], line["CUDA_VISIBLE_DEVICES"]) for line in seen} == {(r, "GPU-a,GPU-b") for r in "01"}
    assert int(seen[0]["TORCH_ELASTIC_SHUTDOWN_TIMEOUT"]) > 30
    assert not is_live(launcher.folder)


def test_a_variant_outlives_its_supervisor_and_can_still_be_stopped(launcher):
    launcher.write(slots=1, overrides={"train.steps": 10**6}, grid={"seed": [1, 2]})
    for ending, words in (("stopped", ["stop"]), ("killed", ["stop", "--force"])):
        launcher.start(warm=False).succeeded()
        pids = until(lambda: (found := Pids.read(launcher.folder)).variants and found)
        if ending == "stopped":
            pids.supervisor.send(signal.SIGKILL)
            until(lambda pids=pids: not pids.supervisor.find())
            assert [state for state, _ in launcher.table().values()] == ["running", "not started"]
            assert "lost its supervisor" in launcher.shell(launcher.file).stderr
        else:
            pids.variants["seed=1"].processes[0].find().suspend()  # hung: only SIGKILL can end it
        assert launcher.table(launcher.shell(*words, launcher.file).stdout)["seed=1"][0] == ending
        assert not pids.running()


def test_stop_spares_a_process_that_took_over_an_id(launcher):
    launcher.write(variants={"a": None})
    assert "No sweep has been started" in launcher.shell("stop", launcher.file).stderr
    launcher.start(warm=False).succeeded()
    launcher.shell("stop", "--force", launcher.file)

    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as bystander:
        earlier = ProcessIdentity(
            pid=bystander.pid, started=ProcessIdentity.of(psutil.Process(bystander.pid)).started - 60
        )
        pids = Pids(host=socket.gethostname(), supervisor=earlier, variants={"a": Attempt(processes=[earlier])})
        pids.write(launcher.folder)
        assert launcher.table(launcher.shell("stop", "--force", launcher.file).stdout)["a"][0] == "killed"

        pids.host = "elsewhere"
        pids.write(launcher.folder)
        with try_lock(launcher.folder):
            assert launcher.table()["a"][0] == "running"
            assert "runs on elsewhere" in launcher.shell("stop", launcher.file).stderr
        assert launcher.table()["a"][0] == "killed"
    assert bystander.returncode == 0


def test_the_entry_takes_python_from_the_active_environment(tmp_path):
    def run(**env):
        command = [ROOT / "launch" / "sweep.sh", "--help"]
        return subprocess.run(command, cwd=tmp_path, env={"PATH": os.defpath} | env, capture_output=True, text=True)

    (tmp_path / "argparse.py").write_text("raise SystemExit('the working directory is on the path')")
    assert "usage: sweep.sh" in run(VIRTUAL_ENV=sys.prefix).stdout
    assert "no Python at /nowhere" in run(VIRTUAL_ENV=sys.prefix, PYTHON="/nowhere").stderr


SRUN = """#!/usr/bin/env bash
while [[ $1 == --* ]]; do shift; done
tasks=()
trap 'kill -USR1 "${tasks[@]}"' USR1
for ((node = 0; node < SLURM_JOB_NUM_NODES; node++)); do
    SLURM_NODEID=$node "$@" &
    tasks+=($!)
done
status=0
for task in "${tasks[@]}"; do
    while kill -0 "$task" 2>/dev/null; do wait "$task"; done
    wait "$task" || status=$?
done
exit $status
"""
SCONTROL = """#!/usr/bin/env bash
case "$*" in
    "show hostnames node[1-2]") printf 'node1\\nnode2\\n' ;;
    "show node node1") printf 'NodeName=node1\\n   NodeAddr=127.0.0.1 NodeHostName=other\\n' ;;
    "show job 77") echo "   PreemptEligibleTime=2030-01-01T00:00:00 PreemptTime=${PREEMPTED:-None}" ;;
    *) echo "$*" >>"$0.calls" ;;
esac
"""
COUNTING_SRUN = """#!/usr/bin/env bash
trap 'echo USR1 >>"$0.signals"' USR1
printf '%s\\n' "$@" >"$0.arguments"
until [[ -e $0.end ]]; do sleep 0.1; done
exit 3
"""


def submit(home, *arguments, srun=SRUN, **variables):
    """Runs a copy of the script, as sbatch does."""
    for name, text in (("srun", srun), ("scontrol", SCONTROL)):
        (home / name).write_text(text)
        (home / name).chmod(0o755)
    env = os.environ | {"PATH": f"{home}:{os.environ['PATH']}", "PYTHON": sys.executable, "PYTHONPATH": ""}
    env |= {"SLURM_JOB_ID": "77", "SLURM_JOB_NUM_NODES": "2", "SLURM_JOB_NODELIST": "node[1-2]"}
    env |= {"RANKS_PER_NODE": "1", "MASTER_PORT": str(free_port()), "MIN_RUN_SECONDS": "0"} | variables
    script = shutil.copy(ROOT / "launch" / "slurm.sh", home / "slurm_script")
    with (home / "job.log").open("w") as log:
        return subprocess.Popen([script, *arguments], cwd=ROOT, env=env, stdout=log, stderr=log)


def test_slurm_warning_makes_both_nodes_save_and_requeues(launcher):
    base, home = launcher.base, launcher.home
    out = home / "a $(touch pwned) b"
    settings = [f"output_dir={out}", f"task.rewards.accuracy={home}/grader.py:notes", "train.shard_group_size=node"]
    job = submit(home, base.config, *settings, "train.steps=1000000", "checkpoint.every=0")
    try:
        until(lambda: job.poll() is not None or read_metrics(out / "metrics.jsonl"))
    finally:
        job.send_signal(signal.SIGUSR1)
    assert job.wait(600) == 0, (home / "job.log").read_text()
    assert (home / "scontrol.calls").read_text() == "requeue 77\n"
    seen = {
        (line["RANK"], line["LOCAL_WORLD_SIZE"], line["TORCH_ELASTIC_SHUTDOWN_TIMEOUT"]) for line in launcher.seen()
    }
    assert seen == {("0", "1", "540"), ("1", "1", "540")}

    step = read_metrics(out / "metrics.jsonl")[-1]["step"]
    assert f"Resuming from {out}/checkpoints/step-{step}." in base.run(*settings, f"train.steps={step + 1}").output


@pytest.mark.parametrize(("sent", "status"), [(None, 0), (None, 3), (signal.SIGUSR1, 0), (signal.SIGTERM, 3)])
def test_slurm_does_not_requeue_a_job_that_finished_failed_or_was_cancelled(tmp_path, sent, status):
    waiting = f"trap 'exit {status}' USR1; touch \"$0.ready\"; while sleep 0.1; do :; done"
    job = submit(tmp_path, "run.yaml", srun=f"#!/usr/bin/env bash\n{waiting if sent else f'exit {status}'}\n")
    if sent:
        until((tmp_path / "srun.ready").exists)
        job.send_signal(sent)
    assert job.wait(600) == status
    assert not (tmp_path / "scontrol.calls").exists()


@pytest.mark.parametrize(("status", "requeued"), [(1, True), (0, False)])
def test_slurm_requeues_when_pre_emption_signals_only_the_ranks(tmp_path, status, requeued):
    job = submit(tmp_path, "run.yaml", srun=f"#!/usr/bin/env bash\nexit {status}\n", PREEMPTED="2030-01-01T01:00:00")
    assert job.wait(600) == 0
    assert (tmp_path / "scontrol.calls").exists() == requeued


def test_slurm_gives_the_tasks_the_first_nodes_address_and_the_whole_environment(tmp_path):
    (tmp_path / "srun.end").touch()
    submit(tmp_path, "run.yaml", srun=COUNTING_SRUN).wait(600)
    assert {"--master-addr=127.0.0.1", "--export=ALL"} <= set((tmp_path / "srun.arguments").read_text().splitlines())


def test_slurm_ignores_a_warning_that_comes_at_the_start(tmp_path):
    job = submit(tmp_path, "run.yaml", srun=COUNTING_SRUN, MIN_RUN_SECONDS="")
    try:
        until((tmp_path / "srun.arguments").exists)
        job.send_signal(signal.SIGUSR1)
        until(lambda: "raise --time" in (tmp_path / "job.log").read_text(), limit=30)
    finally:
        (tmp_path / "srun.end").touch()
    assert job.wait(600) == 3
    assert not (tmp_path / "srun.signals").exists()
    assert not (tmp_path / "scontrol.calls").exists()


def test_slurm_cancelled_during_the_save_signals_no_more_and_stays_cancelled(tmp_path):
    job = submit(tmp_path, "run.yaml", srun=COUNTING_SRUN, PREEMPTED="2030-01-01T01:00:00")
    try:
        until((tmp_path / "srun.arguments").exists)
        job.send_signal(signal.SIGUSR1)
        until((tmp_path / "srun.signals").exists, limit=30)
        job.send_signal(signal.SIGTERM)
        time.sleep(1)
    finally:
        (tmp_path / "srun.end").touch()
    assert job.wait(600) == 3
    assert (tmp_path / "srun.signals").read_text() == "USR1\n"
    assert not (tmp_path / "scontrol.calls").exists()
