"""Run checks in order, and side by side as far as memory and cores allow. A timed check runs alone."""

import math
import re
import shutil
import threading
import time
import traceback
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from pathlib import Path

from .gpu_job import Check, Job, ProcessFailed, Result, Stopped

NO_TIME = "no time was left; the same command goes on from here"
INTERRUPTED = "the run was interrupted; the same command goes on from here"
CROWDED_OUT = "it ran out of memory beside other checks"


@dataclass
class Scheduler:
    folder: Path  # each check gets a folder inside it
    environment: Mapping[str, str]
    gib: float  # that checks may take together on each GPU
    ranks: int  # that the cores and the host's memory can serve at once
    seconds_per_check: float  # a check that takes longer has failed
    end: float = math.inf  # of the whole run, on the clock of time.monotonic
    least_seconds: float = 0.0  # no check starts with less time left, since it could not finish
    interrupted: threading.Event = field(default_factory=threading.Event)

    def run(self, checks: Sequence[Check]) -> Iterator[tuple[Check, Result]]:
        """Yield each check with its result, as soon as it has one."""
        waiting = list(checks)
        running: dict[Future[Result], Check] = {}
        repeated: set[str] = set()
        with ThreadPoolExecutor(max_workers=self.ranks) as threads:
            while running or (waiting and self._has_time()):
                check = self._next_to_start(waiting, list(running.values()))
                if check:
                    waiting.remove(check)
                    running[threads.submit(self._attempt, check)] = check
                    continue
                finished, _ = wait(running, return_when=FIRST_COMPLETED)
                for future in finished:
                    check, result = running.pop(future), future.result()
                    if result.summary == CROWDED_OUT:
                        waiting.insert(_first_exclusive(waiting), check._replace(gib=None))
                        repeated.add(check.label)
                        continue
                    if check.label in repeated:
                        result.summary += f"; run alone, after {CROWDED_OUT}"
                    yield check, result
        for check in waiting:
            yield check, Result("not run", INTERRUPTED if self.interrupted.is_set() else NO_TIME)

    def _has_time(self) -> bool:
        return time.monotonic() + self.least_seconds < self.end and not self.interrupted.is_set()

    def _next_to_start(self, waiting: Sequence[Check], running: Sequence[Check]) -> Check | None:
        """The first that fits beside those that are running. No check overtakes one that runs alone."""
        if not waiting or any(check.gib is None for check in running):
            return None
        if not running:
            return waiting[0]
        if not self._has_time():
            return None
        free_gib = self.gib - sum(check.gib or 0 for check in running)
        free_ranks = self.ranks - sum(check.ranks for check in running)
        for check in waiting:
            if check.gib is None:
                return None
            if check.gib <= free_gib and check.ranks <= free_ranks:
                return check
        return None

    def _attempt(self, check: Check) -> Result:
        start = time.monotonic()
        folder = self.folder / re.sub(r"\W+", "-", check.label)
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        environment = dict(self.environment)
        if check.gib is not None:
            environment["OMP_NUM_THREADS"] = "1"  # the other cores belong to the checks beside it
        job = Job(folder, check.ranks, environment, min(self.end, start + self.seconds_per_check), self.interrupted)
        try:
            result = check.run(job)
        except Stopped:
            if job.deadline == self.end:
                result = Result("not run", NO_TIME)
            else:
                result = Result("FAILED", f"it had not ended after {self.seconds_per_check:.0f} s; see {folder}")
        except ProcessFailed as failure:
            is_crowded_out = failure.ran_out_of_memory and check.gib is not None
            result = Result("FAILED", CROWDED_OUT if is_crowded_out else "its error is below", error=str(failure))
        except Exception:
            result = Result("FAILED", "its error is below", error=traceback.format_exc())
        if self.interrupted.is_set() and result.status != "ok":  # Ctrl-C reaches the check's processes too
            result = Result("not run", INTERRUPTED)
        result.seconds = time.monotonic() - start
        return result


def _first_exclusive(checks: Sequence[Check]) -> int:
    """The index of the first check that runs alone, or the length if there is none."""
    return next((index for index, check in enumerate(checks) if check.gib is None), len(checks))
