"""The background process that hands a sweep's variants to its slots, and records how each one ends."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import psutil

from oneloop.launch.state import (
    SUPERVISOR_LOG,
    VARIANT_CONFIG,
    VARIANT_LOG,
    Pids,
    Process,
    SweepPlan,
    Variant,
    VariantAttempt,
)
from oneloop.runtime.errors import UserError

ROOT = Path(__file__).resolve().parents[1]
POLL_SECONDS = 0.2
SAVE_SECONDS = 3600  # how long a signalled torchrun waits for its ranks, in place of its own 30
# A machine that is itself one rank of a job exports these, and every variant would try to join that job.
OUTER_JOB = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")


def detach(folder: Path, lock: IO[str], secret_variables: dict[str, str]) -> None:
    """Start the supervisor without a terminal, hand it the lock, and return once it has recorded itself.

    No variant's config holds a secret, so the variants inherit theirs in the environment.
    """
    with (folder / SUPERVISOR_LOG).open("a") as log:
        child = subprocess.Popen(
            [sys.executable, "-u", "-m", "oneloop.launch.supervisor", str(folder)],
            cwd=ROOT,
            env=os.environ | secret_variables,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            pass_fds=[lock.fileno()],
            start_new_session=True,
        )
    while child.poll() is None and Pids.read(folder) is None:
        time.sleep(POLL_SECONDS)
    if child.returncode:
        raise UserError(f"The sweep's supervisor failed. See {folder / SUPERVISOR_LOG}.")


@dataclass
class Running:
    name: str
    child: subprocess.Popen[bytes]
    attempt: VariantAttempt


class Supervisor:
    def __init__(self, folder: Path, plan: SweepPlan) -> None:
        self.folder, self.plan = folder, plan
        self.queue = [variant for variant in plan.variants if variant.has_work]
        self.busy: dict[int, Running] = {}  # by slot
        self.pids = Pids(host=socket.gethostname(), supervisor=Process.of(psutil.Process()))
        self.stopping = False

    def run(self) -> None:
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1):
            signal.signal(number, lambda *_: setattr(self, "stopping", True))
        self.pids.write(self.folder)
        written = self.pids.model_copy(deep=True)
        while self.busy or (self.queue and not self.stopping):
            self.busy = {slot: running for slot, running in self.busy.items() if self._tend(running)}
            for slot in range(len(self.plan.slots)):
                if slot not in self.busy and self.queue and not self.stopping:
                    self._start(self.queue.pop(0), slot)
            if self.pids != written:
                with contextlib.suppress(OSError):  # on a full disk the variants go on, and the next round tries again
                    self.pids.write(self.folder)
                    written = self.pids.model_copy(deep=True)
            time.sleep(POLL_SECONDS)

    def _start(self, variant: Variant, slot: int) -> None:
        folder = self.folder / variant.folder
        attempt = self.pids.variants[variant.name] = VariantAttempt()
        try:
            with (folder / VARIANT_LOG).open("a") as log:
                child = subprocess.Popen(
                    [sys.executable, "-u", *self._torchrun(), str(ROOT / "train.py"), str(folder / VARIANT_CONFIG)],
                    cwd=self.plan.working_directory,
                    env=self._environment(slot),
                    stdout=log,
                    stderr=log,
                    start_new_session=True,
                )
        except OSError as error:
            attempt.exit_status = 1
            _note(f"{variant.name!r} could not start: {error}")
            return
        attempt.processes.append(Process.of(psutil.Process(child.pid)))
        self.busy[slot] = Running(variant.name, child, attempt)
        _note(f"{variant.name!r} started as process {child.pid} in slot {slot}: {self.plan.slots[slot]}")

    def _tend(self, running: Running) -> bool:
        """Whether the variant still holds its slot."""
        attempt = running.attempt
        if attempt.exit_status is None and running.child.poll() is not None:
            attempt.exit_status = running.child.returncode
            _note(f"{running.name!r} exited with status {attempt.exit_status}")
            for rank in attempt.alive():  # a killed torchrun leaves them behind, on the slot's GPUs
                rank.send(signal.SIGTERM)
        if attempt.exit_status is not None:
            return bool(attempt.alive())
        if self.plan.ranks > 1 and len(attempt.alive()) <= self.plan.ranks:
            with contextlib.suppress(psutil.Error):
                children = psutil.Process(running.child.pid).children()
                attempt.processes[1:] = [Process.of(child) for child in children] or attempt.processes[1:]
        if self.stopping and not attempt.asked_to_stop:
            attempt.ask_to_stop(signal.SIGTERM)
        return True

    def _torchrun(self) -> list[str]:
        if self.plan.ranks == 1:
            return []
        return [
            *("-m", "torch.distributed.run", f"--nproc-per-node={self.plan.ranks}"),
            *("--standalone", "--local-addr=127.0.0.1"),  # binds a port that the system picks
            "--signals-to-handle=SIGTERM,SIGINT,SIGHUP,SIGQUIT,SIGUSR1",
        ]

    def _environment(self, slot: int) -> dict[str, str]:
        defaults = {"TORCH_ELASTIC_SHUTDOWN_TIMEOUT": str(SAVE_SECONDS), "WANDB_RUN_GROUP": self.folder.name}
        callers = {key: value for key, value in os.environ.items() if key not in OUTER_JOB and key[:4] != "PET_"}
        return defaults | callers | self.plan.slots[slot]


def _note(line: str) -> None:
    with contextlib.suppress(OSError):
        print(time.strftime("%Y-%m-%d %H:%M:%S"), line)


if __name__ == "__main__":
    sweep_folder = Path(sys.argv[1])
    sweep_plan = SweepPlan.read(sweep_folder)
    assert sweep_plan
    Supervisor(sweep_folder, sweep_plan).run()
