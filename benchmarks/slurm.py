"""Take launch/slurm.sh through a private two-node Slurm. Needs root, iproute2, and Debian's slurm-wlm and munge."""

import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from benchmarks.runs import ROOT

WEIGHTS = "final/model.safetensors"
CONF = """
ClusterName=oneloop
SlurmctldHost={host}(127.0.0.1)
AuthInfo=socket={home}/socket,cred_expire=10  # a requeued job waits this long
StateSaveLocation={home}/state
SlurmctldPidFile={home}/slurmctld.pid
SlurmdPidFile={home}/%n.pid
SlurmdSpoolDir={home}/%n
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
MailProg=/bin/true
MinJobAge=86400
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SchedulerParameters=sched_interval=2
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
NodeName=node[1-2] NodeHostname={host} NodeAddr=127.0.0.1 Port=[7001-7002]
PartitionName=low Nodes=ALL Default=YES GraceTime=60
PartitionName=high Nodes=ALL PriorityTier=2
"""
CONFIG = """
model: {{path: {root}/configs/models/tiny.yaml}}
task: {{name: prompts, train_file: {home}/train.jsonl, rewards: {{accuracy: "{home}/reward.py:slow"}}}}
rollout: {{group_size: 4, max_new_tokens: 8}}
train: {{steps: 60, prompts_per_step: 2, lr: 1e-3}}
checkpoint: {{every: 0}}  # so only a signal saves
"""
REWARD = """
import os, time
from benchmarks.reward import varied

def slow(**columns):
    time.sleep(0 if "SLURM_RESTART_COUNT" in os.environ else float(os.environ["PAUSE"]))
    return varied(**columns)
"""


def call(*command: str | Path) -> str:
    return subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, text=True, check=True).stdout.strip()


def idle() -> bool:
    return not call("squeue", "-h")


def until(condition: Callable[[], object], what: str, limit: float = 600) -> None:
    deadline = time.monotonic() + limit
    while not condition():
        if time.monotonic() > deadline:
            sys.exit(f"error: waited {limit} s for {what}.")
        time.sleep(1)


@contextmanager
def cluster(home: Path) -> Iterator[None]:
    def start(*command: str) -> None:
        daemon = stack.enter_context(subprocess.Popen(command, stdout=log, stderr=log, start_new_session=True))
        stack.callback(daemon.terminate)

    call("ip", "link", "set", "lo", "up")
    call("ip", "address", "add", "127.0.0.2/8", "dev", "lo")  # with 127.0.0.1 alone, Slurm's getaddrinfo finds no IPv4
    home.chmod(0o711)  # munged insists
    call("mungekey", "--create", f"--keyfile={home}/key-file")
    (home / "slurm.conf").write_text(CONF.format(home=home, host=socket.gethostname().split(".")[0]))
    (home / "config.yaml").write_text(CONFIG.format(home=home, root=ROOT))
    (home / "train.jsonl").write_text("".join(f'{{"prompt": "Count to {n}."}}\n' for n in range(16)))
    (home / "reward.py").write_text(REWARD)
    os.environ |= {"SLURM_CONF": str(home / "slurm.conf"), "PYTHON": sys.executable, "RANKS_PER_NODE": "1"}
    os.environ |= {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo"}
    with (home / "daemons.log").open("w") as log, ExitStack() as stack:
        start("munged", "-F", *(f"--{key}={home}/{key}" for key in ("socket", "key-file", "pid-file", "seed-file")))
        stack.push(lambda failure, *_: print(Path(log.name).read_text()[-2000:]) if failure else None)
        until((home / "socket").exists, "munged", 30)
        start("slurmctld", "-D")
        for node in ("node1", "node2"):
            start("slurmd", "-D", "-N", node)
        until(lambda: call("sinfo", "-h", "-p", "low", "-o", "%D %t") == "2 idle", "two idle nodes", 60)
        try:
            yield
        finally:
            call("scancel", "--me")
            until(idle, "the jobs to end", 120)


class Job:
    def __init__(self, home: Path, name: str, *options: str, pause: float = 3, setting: str = "seed=0") -> None:
        self.name, self.out, self.log = name, home / name, home / f"{name}.log"
        os.environ["PAUSE"] = str(pause)
        sbatch = ["sbatch", "--parsable", "--gpus-per-node=0", f"--output={self.log}", *options]
        self.id = call(*sbatch, "launch/slurm.sh", home / "config.yaml", f"output_dir={self.out}", setting)

    def training(self) -> "Job":
        until(lambda: any(log.stat().st_size for log in self.out.glob("metrics.jsonl")) or idle(), "a first step")
        return self

    def check(self, state: str, restarts: int, says: str, like: "Job | None" = None) -> None:
        until(idle, f"the end of {self.name}")
        found = call("squeue", "-h", "--states=all", "-j", self.id, "-O", "State,RestartCnt").split()
        log = self.log.read_text()
        if found != [state, str(restarts)] or says not in log:
            sys.exit(f"{log[-4000:]}\nerror: {self.name} ended as {found}, not {state}, {restarts} and {says!r}.")
        if like and (self.out / WEIGHTS).read_bytes() != (like.out / WEIGHTS).read_bytes():
            sys.exit(f"error: the weights of {self.name} differ from those of {like.name}.")
        saved = [path.name for path in self.out.glob("checkpoints/step-*")]
        print(f"{self.name}: {state}, Restarts={restarts}, saved {saved}{', equal weights' * bool(like)}", flush=True)


def main(home: Path) -> None:
    plain = Job(home, "uninterrupted", pause=0)
    plain.check("COMPLETED", 0, "2 ranks")
    Job(home, "time-limit", "--time=3", "--signal=B:USR1@60").check("COMPLETED", 1, "Resuming from", plain)
    job = Job(home, "pre-empted").training()
    call("sbatch", "--partition=high", "--nodes=2", "--output=/dev/null", "--wrap=true")
    job.check("COMPLETED", 1, "Resuming from", plain)
    call("scontrol", "requeue", (job := Job(home, "requeued").training()).id)
    job.check("COMPLETED", 1, "Resuming from", plain)
    call("scancel", (job := Job(home, "cancelled").training()).id)
    job.check("CANCELLED", 0, "Saved and stopped")
    Job(home, "failing", setting="train.nonsense=1").check("FAILED", 0, "nonsense")


if __name__ == "__main__":
    if os.geteuid() or not all(map(shutil.which, ("unshare", "ip", "munged", "slurmctld", "slurmd", "sbatch"))):
        sys.exit("error: this needs root, and `apt-get install slurm-wlm munge iproute2`.")
    # torchrun listens on every address, so all runs in a network namespace: only loopback, and every port free.
    if os.environ.get("ISOLATED_PID") != str(os.getpid()):
        env = {key: value for key, value in os.environ.items() if not key.startswith(("SLURM_", "SBATCH_"))}
        env["ISOLATED_PID"] = str(os.getpid())
        os.execvpe("unshare", ["unshare", "--net", sys.executable, *sys.orig_argv[1:]], env)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with tempfile.TemporaryDirectory() as scratch, cluster(Path(scratch)):
        main(Path(scratch))
