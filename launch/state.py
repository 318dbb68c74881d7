"""What a sweep's folder says about it: the plan, the processes and the lock.

Nothing here imports torch, so that `status`, `stop` and the supervisor start at once and stay small.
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

VARIANT_CONFIG, VARIANT_LOG, SUPERVISOR_LOG = "variant.yaml", "train.log", "sweep.log"


class Stored(BaseModel):
    FILE: ClassVar[str]

    @classmethod
    def read(cls, folder: Path) -> Self | None:
        try:
            return cls.model_validate_json((folder / cls.FILE).read_bytes())
        except (FileNotFoundError, NotADirectoryError):
            return None
        except ValidationError:
            raise UserError(
                f"{folder / cls.FILE} is damaged, or is no sweep's. Remove it, or choose another output_dir."
            ) from None

    def write(self, folder: Path) -> None:
        draft = folder / f".{self.FILE}.{os.getpid()}"
        with draft.open("w", encoding="utf-8") as file:
            print(self.model_dump_json(indent=1), file=file, flush=True)
            os.fsync(file.fileno())
        draft.replace(folder / self.FILE)


class PhasePlan(BaseModel):
    name: str  # empty in a run without phases
    steps: int
    has_gate: bool
    metric: str
    minimize: bool
    max_unmeasured_share: float = 0.0
    requires_gate: bool = False


class Variant(BaseModel):
    name: str
    folder: str  # inside the sweep's
    phases: list[PhasePlan]
    has_work: bool
    differences: dict[str, str] = Field(default_factory=dict)


class SweepPlan(Stored):
    """Written by each call that starts the sweep."""

    FILE = "sweep.json"
    variants: list[Variant]
    usual: dict[str, str]  # of the keys that differ, the values that most variants have
    ranks: int
    slots: list[dict[str, str]]  # the environment that confines a variant to each
    working_directory: str


class Process(BaseModel):
    """An id alone may since have gone to another process, so the start time goes with it."""

    pid: int
    started: float  # in seconds after boot, which setting the clock does not move

    @classmethod
    def of(cls, process: psutil.Process) -> Self:
        return cls(pid=process.pid, started=round(process.create_time() - psutil.boot_time(), 2))

    def find(self) -> psutil.Process | None:
        with contextlib.suppress(psutil.Error):
            process = psutil.Process(self.pid)
            if self.of(process) == self and process.status() != psutil.STATUS_ZOMBIE:
                return process
        return None

    def send(self, signal: int) -> None:
        if process := self.find():
            with contextlib.suppress(psutil.NoSuchProcess):
                process.send_signal(signal)


class VariantAttempt(BaseModel):
    """One start of one variant."""

    processes: list[Process] = Field(default_factory=list)  # the trainer, or torchrun and then its ranks
    exit_status: int | None = None  # negative for a signal
    asked_to_stop: bool = False

    def alive(self) -> list[Process]:
        return [process for process in self.processes if process.find()]

    def ask_to_stop(self, signal: int) -> None:
        """Past torchrun where its ranks are known, so that no time limit of its own applies to their save."""
        self.asked_to_stop = True
        for process in [rank for rank in self.processes[1:] if rank.find()] or self.processes[:1]:
            process.send(signal)


class Pids(Stored):
    """Kept up to date by the supervisor."""

    FILE = "pids.json"
    host: str
    supervisor: Process
    variants: dict[str, VariantAttempt] = Field(default_factory=dict)

    @property
    def is_local(self) -> bool:
        return self.host == socket.gethostname()

    def supervised(self, folder: Path) -> bool:
        if self.is_local:
            return self.supervisor.find() is not None
        file = try_lock(folder)  # another machine's processes show only through the lock
        if file:
            file.close()
        return file is None

    def running(self) -> list[str]:
        """The variants that have a process on this machine. They outlive a supervisor that is killed."""
        return [name for name, attempt in self.variants.items() if self.is_local and attempt.alive()]


def try_lock(folder: Path) -> IO[str] | None:
    """None if it is taken. The lock lasts until every process that holds the file has closed it or ended."""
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
    pids = Pids.read(folder)
    return pids is not None and (pids.supervised(folder) or bool(pids.running()))
