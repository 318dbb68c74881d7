"""The watchdog, a small process beside each rank that enforces its time limits, and helpers that kill processes.

A thread could not enforce the limits, since native code may hold the GIL. The watchdog reads the rank's active limits
from stdin, as one line of JSON for each change. Once a limit's deadline has passed, it escalates:

1. It sends the rank the signal `INTERRUPT`, again and again.
2. After half of the limit's grace period, it asks a thread of the rank to kill the processes that the call started.
3. After the whole grace period, it asks that thread to end the run.
4. After twice the grace period, it kills the rank.

This file runs as a script, so it must import neither oneloop nor torch. The watchdog ends when its rank does.
"""

import contextlib
import ctypes
import json
import os
import select
import signal
import sys
import time
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import psutil

# math-verify uses SIGALRM, and the trainer uses SIGTERM and SIGUSR1. SIGURG is ignored where it has no handler.
INTERRUPT = signal.SIGURG
PR_SET_PDEATHSIG = 1
# Every process that a rank starts inherits this environment variable, so that it can be killed when the rank ends.
RANK_VARIABLE = "ONELOOP_STARTED_BY_RANK"
TICK_SECONDS = 0.1
# The watchdog's two requests to the rank. It prints each to stdout, in a line with the limit's number.
END_PROCESSES = "processes"
END_RUN = "run"
# A process with one of these in its command line is never killed. It exits with its parent, and has work to do then.
SELF_ENDING = ("wandb-core", "resource_tracker", __file__)
# The clock by which the system records when a process started. Every `since` below is a reading of this clock.
PROCESS_CLOCK = time.CLOCK_BOOTTIME if sys.platform == "linux" else time.CLOCK_REALTIME


class WatchedLimit(NamedTuple):
    """One active time limit, as the rank sends it to the watchdog."""

    number: int
    deadline: float  # by `time.monotonic`
    grace_seconds: float
    kill_message: str  # what the watchdog prints if it has to kill the rank


def end_children(parent: int, since: float = 0.0) -> None:
    """Kill the child processes that the process `parent` has started since the time `since`, and their descendants.

    On Linux, `since` is in seconds after boot. Helpers that exit by themselves, such as W&B's service, are spared.
    """
    kill_with_descendants(children_started_since(parent, since))


def children_started_since(parent: int, since: float) -> list[psutil.Process]:
    """Return the direct children of the pid `parent` that started at or after `since` (on Linux, seconds from boot)."""
    return [child for child in psutil.Process(parent).children() if _has_started_since(child, since)]


def processes_with_variable(variable: str, value: str, since: float) -> list[psutil.Process]:
    """Return the other processes that have this value in this environment variable, and started at `since` or later.

    Processes inherit their environment, so this also finds the descendants whose parent has ended.
    """
    matches = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if _has_started_since(process, since) and process.environ().get(variable) == value:
                matches.append(process)
    return [process for process in matches if process.pid != os.getpid()]


def kill_with_descendants(processes: list[psutil.Process]) -> None:
    """Send SIGKILL to these processes and all their descendants.

    W&B's service, multiprocessing's resource tracker and the time limits' watchdog are spared, since they exit by
    themselves.
    """
    targets = []
    for process in processes:
        with contextlib.suppress(psutil.Error):
            targets += [process, *process.children(recursive=True)]
    for process in targets:
        with contextlib.suppress(psutil.Error):
            command_line = " ".join(process.cmdline())
            if not any(name in command_line for name in SELF_ENDING):
                process.kill()


def _has_started_since(process: psutil.Process, since: float) -> bool:
    """Whether the process started at or after the time `since`, which on Linux is in seconds after boot.

    A process that has gone, or cannot be inspected, gives False.
    """
    try:
        start_time = process.create_time()
        if sys.platform == "linux":  # There, `PROCESS_CLOCK` counts from boot.
            start_time -= psutil.boot_time()
    except psutil.Error:
        return False
    return start_time >= since - 0.02  # The margin is there because the kernel counts start times in ticks.


def end_with_parent(number: signal.Signals) -> None:
    """Have Linux send this process the signal `number` when its parent ends, however it ends."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, number)


def write_torchrun_error_file(message: str) -> None:
    """Write the message as JSON to the path in TORCHELASTIC_ERROR_FILE, for torchrun to quote as a failure's cause.

    Nothing happens if that variable is unset, and an `OSError` is ignored.
    """
    path = os.environ.get("TORCHELASTIC_ERROR_FILE")
    if not path:
        return
    details = {"py_callstack": message, "timestamp": str(int(time.time()))}
    with contextlib.suppress(OSError):  # A full disk must not keep the rank alive.
        draft = Path(f"{path}.draft")
        draft.write_text(json.dumps({"message": {"message": message, "extraInfo": details}}))
        draft.replace(path)


def enforce_limits(rank_pid: int, rank_start_time: float) -> None:
    """Run the watchdog's loop until the rank's process ends: read its time limits from stdin, and act on overdue ones.

    While a limit is overdue, the rank gets SIGURG every 0.1 seconds. After half the limit's grace period, a line on
    stdout asks the rank to kill the call's subprocesses, and after the whole period, to end the run. After twice the
    period, this reports the limit's error message, and kills the rank and its children since `rank_start_time`.
    """
    stdin = 0
    buffer = b"\n"  # the last complete line that was read, and then any start of the next line
    limits: list[WatchedLimit] = []
    # The delay is counted in ticks and not by the clock, because the clock runs on while a job is suspended.
    ticks_overdue = Counter[int]()
    while os.getppid() == rank_pid:
        readable, _, _ = select.select([stdin], [], [], TICK_SECONDS if limits else 1.0)
        if readable:
            new_bytes = os.read(stdin, 1 << 16)
            if not new_bytes:
                return
            *_, last_line, partial_line = (buffer + new_bytes).split(b"\n")
            buffer = last_line + b"\n" + partial_line
            limits = [WatchedLimit(*fields) for fields in json.loads(last_line or "[]")]
            continue

        for limit in limits:
            if time.monotonic() < limit.deadline:
                continue
            os.kill(rank_pid, INTERRUPT)
            ticks_overdue[limit.number] += 1
            grace_ticks = round(limit.grace_seconds / TICK_SECONDS)
            if ticks_overdue[limit.number] == grace_ticks // 2:
                print(END_PROCESSES, limit.number, flush=True)
            if ticks_overdue[limit.number] == grace_ticks:
                print(END_RUN, limit.number, flush=True)
            if ticks_overdue[limit.number] == 2 * grace_ticks:
                print(f"\n{limit.kill_message}", file=sys.stderr, flush=True)
                write_torchrun_error_file(limit.kill_message)
                end_children(rank_pid, rank_start_time)
                os.kill(rank_pid, signal.SIGKILL)
                return


def main() -> None:
    """Enforce a training process's time limits until it ends, then kill the processes that it has left behind.

    The command-line arguments are that process's pid and its start time.
    """
    rank_pid = int(sys.argv[1])
    rank_start_time = float(sys.argv[2])
    enforce_limits(rank_pid, rank_start_time)
    if RANK_VARIABLE in os.environ:  # A rank that was killed could not kill its own processes.
        kill_with_descendants(processes_with_variable(RANK_VARIABLE, os.environ[RANK_VARIABLE], rank_start_time))


if __name__ == "__main__":
    main()
