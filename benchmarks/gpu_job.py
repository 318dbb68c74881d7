"""What a GPU check is, what it returns, and how it starts its processes. This module does not import torch."""

import contextlib
import subprocess
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

import psutil

from .runs import ROOT

Status = Literal["ok", "FAILED", "not run"]


@dataclass
class Result:
    status: Status
    summary: str
    figures: dict[str, Any] = field(default_factory=dict)  # what the report's comparisons and targets read
    error: str = ""
    seconds: float = 0.0
    code_digest: str = ""  # of the checkout that gave this result

    @classmethod
    def judged(cls, faults: Sequence[str], summary: str, figures: Mapping[str, Any] | None = None) -> "Result":
        """The check has passed if it found no faults. A failed check keeps its figures."""
        text = "; ".join([*(f"**{fault}**" for fault in faults), summary])
        return cls("FAILED" if faults else "ok", text, dict(figures or {}))


class Stopped(Exception):
    """A job's processes were killed, because its deadline had passed or the run was interrupted."""


class ProcessFailed(Exception):
    """A job's process ended with an error. The message is the end of its output."""

    @property
    def ran_out_of_memory(self) -> bool:
        # The last is vLLM's refusal to start where less than its share of the GPU is free.
        signs = ("out of memory", "CUBLAS_STATUS_ALLOC_FAILED", "Free memory on device")
        return any(sign in str(self) for sign in signs)


class Job(NamedTuple):
    """One attempt at a check."""

    folder: Path  # it starts empty
    ranks: int
    environment: Mapping[str, str]
    deadline: float  # on the clock of time.monotonic
    interrupted: threading.Event

    def run(self, command: Sequence[str], environment: Mapping[str, str] | None = None) -> str:
        """Run the command to its end, and return its output. The output is also appended to the job's log."""
        log = self.folder / "output.log"
        variables = {**self.environment, **(environment or {})}
        with log.open("ab") as file:
            earlier_bytes = file.tell()
            with subprocess.Popen(command, cwd=ROOT, env=variables, stdout=file, stderr=file) as process:
                while process.poll() is None:
                    if self.interrupted.wait(0.05) or time.monotonic() > self.deadline:
                        _kill_with_descendants(process.pid)
                        raise Stopped
        output = log.read_bytes()[earlier_bytes:].decode(errors="replace")
        if process.returncode:
            raise ProcessFailed(f"Exit status {process.returncode}. {log} ends with:\n{output[-6000:]}")
        return output


class Check(NamedTuple):
    label: str
    run: Callable[[Job], Result]
    gib: float | None = None  # an estimate of its peak on each GPU. With None it has the machine to itself.
    ranks: int = 1
    packages: tuple[str, ...] = ()  # that it needs beside oneloop's dependencies
    why_gpu_only: str = ""  # set where the check cannot be rehearsed


def _kill_with_descendants(pid: int) -> None:
    """torchrun puts each rank into a session of its own, so a signal to the process group would miss the ranks."""
    parent = psutil.Process(pid)
    family = [*parent.children(recursive=True), parent]
    for process in family:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
