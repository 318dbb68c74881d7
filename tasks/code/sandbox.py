"""Run generated programs against their tests: in parallel, within limits, and apart from the trainer."""

import contextlib
import json
import os
import re
import signal
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated, Any, Literal

from pydantic import Field, PositiveInt

from oneloop.runtime import ranks
from oneloop.runtime.errors import UserError
from oneloop.settings.fields import Section
from oneloop.tasks.code.isolation import Cell, SandboxError, open_cell, readable
from oneloop.tasks.code.suites import Step, Suite

Failures = tuple[str | None, ...]  # for each test, why it failed
MAX_STOPS = 3
# A scheduler may send its request to stop to every process. Sandboxes have these blocked, and finish the step.
STOP_SIGNALS = {signal.SIGTERM, signal.SIGUSR1}
PROBE = """
import decimal, os, signal, zlib

def processes(most):
    for count in range(1, most + 1):
        try:
            if os.fork() == 0:
                signal.pause()
        except BlockingIOError:
            return count
    return most + 1
"""


class SandboxConfig(Section):
    isolation: Literal["bubblewrap", "none"] = "bubblewrap"
    """`none` lets generated code use your files and the network. Only for a machine that you can throw away."""
    timeout: Annotated[float, Field(gt=0, le=86400)] = 10.0
    """Seconds for each test."""
    memory_mb: Annotated[int, Field(ge=64, le=2**20)] = 512
    """Address space of each process, in MiB."""
    processes: Annotated[int, Field(ge=1, le=256)] = 1
    """Processes and threads that a program may have at once, its own included."""
    output_kb: Annotated[int, Field(ge=1, le=2**20)] = 1024
    """What a program may print in one test, and the size of each returned value, in KiB."""
    scratch_mb: Annotated[int, Field(ge=1, le=2**20)] = 16
    """Size of the one folder that a program can write to, in MiB."""
    concurrency: PositiveInt | None = None
    """Programs that each rank tests at once. Unset: its share of the cores."""


class Sandbox:
    def __init__(self, config: SandboxConfig, key: str = "task.sandbox") -> None:
        self.config, self.key = config, key
        self.isolated = config.isolation != "none"
        share = max(1, (_cores() or 1) // int(os.environ.get("LOCAL_WORLD_SIZE", 1)))
        self.concurrency = config.concurrency or share

    def check(self) -> None:
        """Really run a program, which also finds out whether the kernel enforces the process limit."""
        most = self.config.processes if self.isolated else 0
        test = f"assert processes({most}) <= {max(most, 1)}, 'the process limit has no effect'"
        patient = Sandbox(self.config.model_copy(update={"timeout": 120}))
        try:
            (cause,) = patient._run(PROBE, Suite("processes", "candidate", "", (test,), (Step(0, test),)))
        except SandboxError as error:
            cause = error.cause
        if cause and self.isolated:
            raise UserError(
                f"{self.key}: generated code cannot be isolated here: {cause}\n"
                "Install bubblewrap 0.8 or later (`apt-get install bubblewrap`), and allow user namespaces.\n"
                f"On a machine that you can throw away, {self.key}.isolation=none runs the code without isolation."
            )
        if cause:
            raise SandboxError(cause)
        if not self.isolated:
            ranks.print0_once(f"warning: {self.key}.isolation=none lets generated code use your files and the network.")

    def run(self, jobs: Sequence[tuple[str, Suite]]) -> list[Failures]:
        """Test each program. Equal jobs run once."""
        distinct = list(dict.fromkeys(jobs))
        mask = (signal.SIG_BLOCK, STOP_SIGNALS)
        with ThreadPoolExecutor(self.concurrency, "sandbox", signal.pthread_sigmask, mask) as pool:
            results = dict(zip(distinct, pool.map(lambda job: self._run(*job), distinct), strict=True))
        return [results[job] for job in jobs]

    def _run(self, program: str, suite: Suite) -> Failures:
        """A program that had to be stopped starts afresh for the next test."""
        verdicts: list[str | None] = []
        for _ in range(MAX_STOPS):
            with self._cells(program, suite) as (candidate, checker):
                again = [step.code for step in suite.steps[: len(verdicts)] if step.is_setup]
                for step in suite.steps[len(verdicts) :]:
                    failure, must_stop = self._verdict("\n".join([*again, step.code]), candidate, checker)
                    is_fatal, again = failure and step.is_setup, []
                    verdicts += [failure] * (len(suite.steps) - len(verdicts) if is_fatal else 1)
                    if must_stop or is_fatal:
                        break
            if len(verdicts) == len(suite.steps):
                break
        skipped = f"not run: the program was stopped {MAX_STOPS} times"
        failures: list[str | None] = [None] * len(suite.tests)
        for step, failure in zip(suite.steps, verdicts + [skipped] * len(suite.steps), strict=False):
            failures[step.test] = failures[step.test] or failure
        return tuple(failures)

    def job(self, entry_point: str) -> dict[str, Any]:
        """What `inside.py` needs in any role."""
        config = self.config
        return {
            "isolated": self.isolated,
            "entry_point": entry_point,
            "memory_bytes": config.memory_mb << 20,
            "scratch_bytes": config.scratch_mb << 20,
            "output_bytes": config.output_kb << 10,
            "processes": config.processes,
        }

    @contextlib.contextmanager
    def _cells(self, program: str, suite: Suite) -> Iterator[tuple[Cell, Cell]]:
        common = self.job(suite.entry_point)
        with contextlib.ExitStack() as stack:
            calls, replies = os.pipe(), os.pipe()
            roles = (
                {"read": calls[0], "write": replies[1], "program": program},
                {"read": replies[0], "write": calls[1], "preamble": suite.preamble, "parameter": suite.parameter},
            )
            try:
                candidate, checker = (stack.enter_context(open_cell(common | role)) for role in roles)
            finally:
                for descriptor in (*calls, *replies):
                    os.close(descriptor)
            candidate.await_ready()
            checker.await_ready()
            yield candidate, checker

    def _verdict(self, code: str, candidate: Cell, checker: Cell) -> tuple[str | None, bool]:
        """Why the test failed, and whether the program must be stopped. Time and output are counted here, outside."""
        config = self.config
        checker.tell(code)
        deadline, watched = time.monotonic() + config.timeout, [candidate.output, checker.output]
        verdict, printed = b"", 0
        while True:
            ready = readable(watched, deadline - time.monotonic())
            if candidate.output in ready:  # first, so that what it printed counts against this test
                printed += (size := len(os.read(candidate.output, 1 << 16)))
                if not size:
                    watched.remove(candidate.output)
                if printed > config.output_kb << 10:
                    return f"output limit: the program printed more than {config.output_kb} KiB", True
            elif ready:
                if not (more := os.read(checker.output, 1 << 16)):
                    raise SandboxError("the process that runs the tests died. The machine may be out of memory.")
                if (verdict := verdict + more).endswith(b"\n"):
                    failure, must_stop = json.loads(verdict)
                    return failure and _printable(failure), must_stop
            if time.monotonic() > deadline:
                return f"time limit: no result within {config.timeout:g} seconds", True


def is_limit(failure: str | None) -> bool:
    return re.match(r"(time|memory|process|output|scratch) limit: ", failure or "") is not None


def _cores() -> int | None:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()


def _printable(text: str) -> str:
    """One line that a tokenizer and a log can take."""
    return "".join(character if character.isprintable() else " " for character in text)
