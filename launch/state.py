"""The files in which a sweep keeps its state: its plan (sweep.json), its processes (pids.json) and its lock.

This module imports no torch, so that `status`, `stop` and the supervisor start at once and take little memory.
"""

import contextlib
import fcntl
import os
import socket
from pathlib import Path
from typing import IO, ClassVar, Self

import psutil
from pydantic import BaseModel, Field, ValidationError

from oneloop.runtime.errors import UserError

VARIANT_CONFIG = "variant.yaml"  # in each variant's folder
VARIANT_LOG = "train.log"  # in each variant's folder
SUPERVISOR_LOG = "sweep.log"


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
    """What `status` must know about one phase of a variant: when it is complete, and by which metric it is ranked."""

    name: str  # empty in a run without phases
    steps: int
    has_gate: bool  # whether the phase stops early at a held-out score, `train.gate`
    metric: str
    minimize: bool
    max_unmeasured_share: float = 0.0
    requires_gate: bool = False
    callbacks: list[str] = []  # their names. Any of them may end the phase early.


class Variant(BaseModel):
    """One run of a sweep, with one combination of settings."""

    name: str
    folder: str  # relative to the sweep's folder
    phases: list[PhasePlan]
    has_work: bool  # whether the run was unfinished when the sweep was last started
    differences: dict[str, str] = Field(default_factory=dict)  # the settings that set it apart, by dotted key


class SweepPlan(SweepFile):
    """A sweep's variants, and how they share the machine. Each command that starts the sweep writes it anew."""

    FILE = "sweep.json"
    variants: list[Variant]
    usual: dict[str, str]  # for keys in which the variants differ, the value that most variants have
    ranks: int  # of each variant
    slots: list[dict[str, str]]  # for each slot, the environment variables that confine a variant to its GPUs and cores
    working_directory: str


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


class VariantAttempt(BaseModel):
    """The processes and the exit status of one start of a variant."""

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
    """The processes of a sweep's supervisor and of each started variant. The supervisor keeps the file up to date."""

    FILE = "pids.json"
    host: str
    supervisor: ProcessIdentity
    variants: dict[str, VariantAttempt] = Field(default_factory=dict)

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
