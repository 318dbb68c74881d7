"""A sweep's supervisor: the background process that starts each run when a slot is free, and records its end.

A slot is the share of the machine's GPUs and cores on which one run trains.
"""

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

from oneloop.launch import halving, shared_phases
from oneloop.launch.state import (
    SUPERVISOR_LOG,
    VARIANT_CONFIG,
    VARIANT_LOG,
    Attempt,
    Pids,
    ProcessIdentity,
    SweepPlan,
    SweepRun,
)
from oneloop.runtime.errors import UserError

ROOT = Path(__file__).resolve().parents[1]
POLL_SECONDS = 0.2
SAVE_SECONDS = 3600  # how long torchrun waits for its ranks after a signal, in place of its default of 30
# A machine that is itself one rank of a job exports these variables, and every run would try to join that job.
OUTER_JOB_VARIABLES = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")


def start_in_background(folder: Path, lock: IO[str], secret_variables: dict[str, str]) -> None:
    """Start the detached process that schedules the sweep in `folder`, and return once it has written pids.json.

    The process logs to sweep.log, and inherits the open `lock` file. It gets `secret_variables` in its environment, and
    passes them on to the training runs. Raise `UserError` if it fails at start-up.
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
class LiveRun:
    """A run that occupies a slot. `child` is its trainer, or its torchrun if it has several ranks."""

    run: SweepRun
    child: subprocess.Popen[bytes]
    attempt: Attempt


class Supervisor:
    """Runs a sweep's unfinished runs, one in each slot at a time, and keeps pids.json up to date."""

    def __init__(self, folder: Path, plan: SweepPlan) -> None:
        """Queue the sweep's unfinished training runs, and note this process's identity. Nothing is started yet."""
        self.folder = folder
        self.plan = plan
        self.running_by_slot: dict[int, LiveRun] = {}
        self.pids = Pids(host=socket.gethostname(), supervisor=ProcessIdentity.of(psutil.Process()))
        self.is_stopping = False
        self.started: set[tuple[str, int | None]] = set()  # each start's run, and the step at which it was to pause
        self.queue: dict[str, int | None] = {}  # the runs to start, each with the step at which it is to pause
        self._refill_queue()

    def run(self) -> None:
        """Start each queued training run of the sweep when GPUs or cores come free, and return when all have ended.

        The runs' pids and exit statuses are kept up to date in pids.json. This installs handlers for SIGTERM, SIGINT
        and SIGUSR1. After one of those signals, the running runs are asked to save and exit, and no other starts.
        """
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1):
            signal.signal(number, self._on_stop_signal)
        self.pids.write(self.folder)
        pids_on_disk = self.pids.model_copy(deep=True)
        while self.running_by_slot or (self.queue and not self.is_stopping):
            for slot, running in list(self.running_by_slot.items()):
                self._poll(running)
                if running.attempt.exit_status is not None and not running.attempt.live_processes():
                    del self.running_by_slot[slot]
                    self._refill_queue()
            for slot in range(len(self.plan.slots)):
                if slot not in self.running_by_slot and self.queue and not self.is_stopping:
                    self._fill_slot(slot)
            if self.pids != pids_on_disk:
                # On a full disk the runs go on, and the next round tries to write the file again.
                with contextlib.suppress(OSError):
                    self.pids.write(self.folder)
                    pids_on_disk = self.pids.model_copy(deep=True)
            time.sleep(POLL_SECONDS)

    def _on_stop_signal(self, _number: int, _frame: object) -> None:
        """Handle a signal by setting `is_stopping`, at which the main loop has the sweep's runs save and exit."""
        self.is_stopping = True

    def _refill_queue(self) -> None:
        """Queue the runs that may train now. With halving, a run that ends may complete a cut, and let others go on."""
        due = halving.bracket(self.folder, self.plan, self.pids.given_up()).due
        self.queue = {name: pause_at for name, pause_at in due.items() if (name, pause_at) not in self.started}

    def _fill_slot(self, slot: int) -> None:
        """Start the first queued run that is not waiting for a phase which a live run will share with it."""
        live_runs = [running.run for running in self.running_by_slot.values()]
        in_training = shared_phases.histories_in_training(self.folder, live_runs)
        for run in self.plan.variants:
            is_ready = run.name in self.queue and run not in live_runs
            if is_ready and not shared_phases.must_wait(self.folder, run, in_training):
                self._start_run(run, slot, self.queue.pop(run.name))
                return

    def _start_run(self, run: SweepRun, slot: int, pause_at: int | None) -> None:
        """Launch train.py for one run of the sweep, on the share of GPUs and cores with the index `slot`.

        The run first gets the phases that other runs have trained for it. Its output goes to its train.log. Its process
        is recorded, and the start is logged. If any of that fails, the run is recorded with exit status 1.
        """
        folder = self.folder / run.folder
        attempt = Attempt()
        self.pids.variants[run.name] = attempt
        self.started.add((run.name, pause_at))
        script = [str(ROOT / "train.py"), str(folder / VARIANT_CONFIG)]
        if pause_at:
            script.append(f"--pause-at={pause_at}")
        try:
            for line in shared_phases.take_shared_phases(self.folder, self.plan, run):
                _log(line)
            with (folder / VARIANT_LOG).open("a") as log:
                child = subprocess.Popen(
                    [sys.executable, "-u", *self._torchrun_arguments(), *script],
                    cwd=self.plan.working_directory,
                    env=self._environment(slot),
                    stdout=log,
                    stderr=log,
                    start_new_session=True,
                )
        except (OSError, ValueError, UserError) as error:
            attempt.exit_status = 1
            _log(f"{run.name!r} could not start: {error}")
            with contextlib.suppress(OSError), (folder / VARIANT_LOG).open("a") as log:
                print(f"error: the sweep could not start this run: {error}", file=log)
            self._refill_queue()
            return
        attempt.processes.append(ProcessIdentity.of(psutil.Process(child.pid)))
        self.running_by_slot[slot] = LiveRun(run, child, attempt)
        _log(f"{run.name!r} started as process {child.pid} in slot {slot}: {self.plan.slots[slot]}")

    def _poll(self, running: LiveRun) -> None:
        """Check on one training run of the sweep, without blocking.

        If its process has just exited, record and log the exit status, and send SIGTERM to any ranks that it left
        behind. If it is still running, record the pids of its ranks under torchrun. If the sweep is also stopping, send
        the run SIGTERM, once, so that it saves and exits.
        """
        attempt = running.attempt
        if attempt.exit_status is None and running.child.poll() is not None:
            attempt.exit_status = running.child.returncode
            _log(f"{running.run.name!r} exited with status {attempt.exit_status}")
            for rank in attempt.live_processes():  # A killed torchrun leaves its ranks behind, on the slot's GPUs.
                rank.send(signal.SIGTERM)
        if attempt.exit_status is not None:
            return
        # With torchrun itself, a run has one process more than it has ranks. With fewer, some ranks are not known.
        if self.plan.ranks > 1 and len(attempt.live_processes()) <= self.plan.ranks:
            with contextlib.suppress(psutil.Error):
                children = psutil.Process(running.child.pid).children()
                if children:
                    attempt.processes[1:] = [ProcessIdentity.of(child) for child in children]
        if self.is_stopping and not attempt.asked_to_stop:
            attempt.ask_to_stop(signal.SIGTERM)

    def _torchrun_arguments(self) -> list[str]:
        """Return the `-m torch.distributed.run ...` arguments for a run of the sweep, or [] if a run has one rank."""
        if self.plan.ranks == 1:
            return []
        return [
            "-m",
            "torch.distributed.run",
            f"--nproc-per-node={self.plan.ranks}",
            "--standalone",  # With this, torchrun binds a port that the system picks.
            "--local-addr=127.0.0.1",
            "--signals-to-handle=SIGTERM,SIGINT,SIGHUP,SIGQUIT,SIGUSR1",
        ]

    def _environment(self, slot: int) -> dict[str, str]:
        """Return the environment variables for a training run on the share of GPUs and cores with the index `slot`.

        They are this process's, without those of an outer torchrun job, and with that share's GPUs and thread count.
        The W&B group and torchrun's shutdown timeout get defaults.
        """
        environment = {"TORCH_ELASTIC_SHUTDOWN_TIMEOUT": str(SAVE_SECONDS), "WANDB_RUN_GROUP": self.folder.name}
        for name, value in os.environ.items():
            # torchrun reads its options from the variables that start with PET_.
            if name not in OUTER_JOB_VARIABLES and not name.startswith("PET_"):
                environment[name] = value
        return environment | self.plan.slots[slot]


def _log(line: str) -> None:
    """Print a line with the time to the supervisor's log, and ignore any error in writing it."""
    with contextlib.suppress(OSError):
        print(time.strftime("%Y-%m-%d %H:%M:%S"), line)


if __name__ == "__main__":
    sweep_folder = Path(sys.argv[1])
    sweep_plan = SweepPlan.read(sweep_folder)
    assert sweep_plan
    Supervisor(sweep_folder, sweep_plan).run()
