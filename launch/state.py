"""The files in which a sweep keeps its state: its plan (sweep.json), its processes (pids.json) and its lock.

This module imports no torch, so that `status`, `stop` and the supervisor start at once and take little memory.
"""

import contextlib
import fcntl
import os
import re
import socket
from collections.abc import Sequence
from pathlib import Path
from typing import IO, Any, ClassVar, Self

import psutil
from pydantic import BaseModel, Field, ValidationError

from oneloop.runtime.errors import UserError
from oneloop.runtime.progress import Progress, evaluations_in
from oneloop.runtime.scores import valid_score

VARIANT_CONFIG = "variant.yaml"  # in each run's folder
VARIANT_LOG = "train.log"  # in each run's folder
SUPERVISOR_LOG = "sweep.log"
SEED_IN_NAME = re.compile(r"seed=-?\d+")  # the part of a run's name that `seeds`, or `seed` in a grid, has added
UNNAMED_VARIANT = "config"  # the one variant of a sweep that has only `seeds`


class SweepFile(BaseModel):
    """A record that is stored as JSON in the sweep's folder, under the name `FILE`."""

    FILE: ClassVar[str]

    @classmethod
    def read(cls, folder: Path) -> Self | None:
        """Load this class's JSON file from the sweep's folder. Return None if it is missing, and raise if damaged."""
        try:
            return cls.model_validate_json((folder / cls.FILE).read_bytes())
        except (FileNotFoundError, NotADirectoryError):
            return None
        except ValidationError:
            raise UserError(
                f"{folder / cls.FILE} is damaged, or is no sweep's. Remove it, or choose another output_dir."
            ) from None

    def write(self, folder: Path) -> None:
        """Write this object as JSON to its class's file in the sweep's folder, atomically."""
        draft = folder / f".{self.FILE}.{os.getpid()}"
        with draft.open("w", encoding="utf-8") as file:
            print(self.model_dump_json(indent=1), file=file, flush=True)
            os.fsync(file.fileno())
        draft.replace(folder / self.FILE)


class PhasePlan(BaseModel):
    """What `status` must know about one phase of a run: when it is complete, and by which metric it is ranked."""

    name: str  # empty in a run without phases
    steps: int
    has_gate: bool  # whether the phase stops early at a held-out score, `train.gate`
    metric: str
    minimize: bool
    max_unmeasured_share: float = 0.0
    requires_gate: bool = False
    callbacks: list[str] = []  # their names. Any of them may end the phase early.
    history: int | None = None  # the same in all runs that share this phase. It is None if no other run does.

    def is_finished(self, run_folder: Path) -> bool:
        """Whether the phase has ended, after all its planned steps or early by its gate or a callback."""
        progress = Progress.at_finish(run_folder / self.name)
        return progress is not None and progress.is_complete(self.steps, self.has_gate, self.callbacks)

    def last_score(self, lines: Sequence[dict[str, Any]]) -> float | None:
        """Return the score of the latest evaluation in these lines of metrics.jsonl, or None if that is not valid."""
        evaluations = evaluations_in(lines)
        return valid_score(evaluations[-1], self.metric, self.max_unmeasured_share) if evaluations else None


class SweepRun(BaseModel):
    """One run of a sweep: a variant, which is one combination of settings, with one seed."""

    name: str
    folder: str  # relative to the sweep's folder
    phases: list[PhasePlan]
    has_work: bool  # whether the run was unfinished when the sweep was last started
    differences: dict[str, str] = Field(default_factory=dict)  # the settings that set it apart, by dotted key
    cuts: list[int] = []  # With `halving`, these are the steps of its last phase at which it may be dropped.

    @property
    def variant(self) -> str:
        """The name of the run's variant, which is the run's name without its seed."""
        parts = [part for part in self.name.split(",") if not SEED_IN_NAME.fullmatch(part)]
        return ",".join(parts) or UNNAMED_VARIANT

    @property
    def seed_label(self) -> str:
        """The seed as the run's name has it, such as `seed=1`. It is empty if the sweep does not vary the seed."""
        return ",".join(part for part in self.name.split(",") if SEED_IN_NAME.fullmatch(part))


class SweepPlan(SweepFile):
    """A sweep's runs, and how they share the machine. Each command that starts the sweep writes it anew."""

    FILE = "sweep.json"
    variants: list[SweepRun]  # one for each variant and seed
    usual: dict[str, str]  # for keys in which the runs differ, the value that most runs have
    ranks: int  # of each run
    slots: list[dict[str, str]]  # for each slot, the environment variables that confine a run to its GPUs and cores
    working_directory: str

    @property
    def runs_by_variant(self) -> dict[str, list[SweepRun]]:
        """Each variant's runs, which differ only in their seeds."""
        by_variant: dict[str, list[SweepRun]] = {}
        for run in self.variants:
            by_variant.setdefault(run.variant, []).append(run)
        return by_variant


class ProcessIdentity(BaseModel):
    """Identifies a process by its pid and its start time, since the pid alone may later go to another process."""

    pid: int
    started: float  # in seconds after boot, so that setting the clock does not change it

    @classmethod
    def of(cls, process: psutil.Process) -> Self:
        """Return a running process's pid and start time, which identify it even if the pid is later reused."""
        return cls(pid=process.pid, started=round(process.create_time() - psutil.boot_time(), 2))

    def find(self) -> psutil.Process | None:
        """Return the live process that has this pid and this start time, or None if it has ended or is a zombie."""
        with contextlib.suppress(psutil.Error):
            process = psutil.Process(self.pid)
            if self.of(process) == self and process.status() != psutil.STATUS_ZOMBIE:
                return process
        return None

    def send(self, signal: int) -> None:
        """Send the process a signal, if it is still running."""
        process = self.find()
        if process:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.send_signal(signal)


class Attempt(BaseModel):
    """The processes and the exit status of one start of a run."""

    processes: list[ProcessIdentity] = Field(default_factory=list)  # the trainer, or torchrun and then its ranks
    exit_status: int | None = None  # negative if a signal ended the process
    asked_to_stop: bool = False

    def live_processes(self) -> list[ProcessIdentity]:
        """Return the recorded processes of this training run that are still running."""
        return [process for process in self.processes if process.find()]

    def ask_to_stop(self, signal: int) -> None:
        """Send this training run a signal that asks it to save and exit, and set `asked_to_stop`.

        Where its ranks are known, they get the signal directly, so that no time limit of torchrun's cuts their save
        short. Otherwise the signal goes to the process that was launched.
        """
        self.asked_to_stop = True
        live_ranks = [rank for rank in self.processes[1:] if rank.find()]
        recipients = live_ranks or self.processes[:1]
        for process in recipients:
            process.send(signal)


class Pids(SweepFile):
    """The processes of a sweep's supervisor and of each started run. The supervisor keeps the file up to date."""

    FILE = "pids.json"
    host: str
    supervisor: ProcessIdentity
    variants: dict[str, Attempt] = Field(default_factory=dict)  # each run's latest attempt, by the run's name

    @property
    def is_local(self) -> bool:
        """Whether the sweep was started on this machine."""
        return self.host == socket.gethostname()

    def has_live_supervisor(self, folder: Path) -> bool:
        """Whether the background process that schedules the sweep in `folder` is still running.

        For a sweep that was started on another machine, this tries to take the folder's lock, and releases it at once.
        """
        if self.is_local:
            return self.supervisor.find() is not None
        lock = try_lock(folder)  # A supervisor on another machine shows only through the lock that it holds.
        if lock is None:
            return True
        lock.close()
        return False

    def running(self) -> list[str]:
        """Return the names of the sweep's runs that have a live process, or [] if the sweep is on another machine."""
        if not self.is_local:
            return []
        return [name for name, attempt in self.variants.items() if attempt.live_processes()]

    def given_up(self) -> set[str]:
        """Return the names of the runs that have failed or were killed. They wait for the sweep's next start."""
        return {name for name, attempt in self.variants.items() if attempt.exit_status and not attempt.asked_to_stop}


def try_lock(folder: Path) -> IO[str] | None:
    """Create and lock the sweep's folder, and return the open lock file, or None if another process holds the lock.

    The lock lasts until every process that has the file open has closed it or ended. Raise `UserError` if the folder
    cannot be written to or locked at all.
    """
    try:
        folder.mkdir(parents=True, exist_ok=True)
        file = (folder / "sweep.lock").open("a")
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        file.close()
        return None
    except OSError as error:
        raise UserError(f"output_dir: cannot write to and lock {folder} ({error.strerror}). Choose another.") from None
    return file


def is_live(folder: Path) -> bool:
    """Whether the sweep in `folder` is still running: either its scheduling process, or any of its training runs."""
    pids = Pids.read(folder)
    return pids is not None and (pids.has_live_supervisor(folder) or bool(pids.running()))
