"""A small process beside each rank that keeps its time limits. No thread can, since native code may hold the GIL.

It reads the rank's present limits, as one line of JSON for each change. Past a deadline it interrupts the rank again
and again. After half of the limit's grace it asks a thread of the rank to end the call's processes, and after all of
it to end the run. After twice the grace it kills the rank. It runs as a script, without oneloop and torch, and ends
with the rank.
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

import psutil

# math-verify uses SIGALRM, and the trainer SIGTERM and SIGUSR1. This one is ignored where it has no handler.
INTERRUPT = signal.SIGURG
PR_SET_PDEATHSIG = 1
RANK_VARIABLE = "ONELOOP_STARTED_BY_RANK"  # All that a rank starts inherits it, so that it can be ended with the rank.
TICK = 0.1  # seconds
END_PROCESSES, END_RUN = "processes", "run"  # what it asks of the rank, in a line with the limit's number
SELF_ENDING = ("wandb-core", "resource_tracker", __file__)  # these end with their parent, and have work to do then


def end_children(parent: int, since: float = 0.0) -> None:
    """Kill the processes that `parent` has started since that `uptime()`, and all below them."""
    end(children(parent, since))


def children(parent: int, since: float) -> list[psutil.Process]:
    return [child for child in psutil.Process(parent).children() if _has_started_since(child, since)]


def marked(variable: str, value: str, since: float) -> list[psutil.Process]:
    """The processes that have inherited this environment variable. That finds those whose parent has ended."""
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if _has_started_since(process, since) and process.environ().get(variable) == value:
                found.append(process)
    return [process for process in found if process.pid != os.getpid()]


def end(processes: list[psutil.Process]) -> None:
    """Kill these, and all below them."""
    doomed = []
    for process in processes:
        with contextlib.suppress(psutil.Error):
            doomed += [process, *process.children(recursive=True)]
    for process in doomed:
        with contextlib.suppress(psutil.Error):
            if not any(name in " ".join(process.cmdline()) for name in SELF_ENDING):
                process.kill()


def _has_started_since(process: psutil.Process, since: float) -> bool:
    try:
        return process.create_time() - psutil.boot_time() >= since - 0.02  # the kernel counts in ticks
    except psutil.Error:
        return False


def end_with_parent(number: signal.Signals) -> None:
    """Have Linux send this process that signal when its parent ends, however it ends."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, number)


def uptime() -> float:
    return time.clock_gettime(time.CLOCK_BOOTTIME) if sys.platform == "linux" else time.time() - psutil.boot_time()


def tell_torchrun(message: str) -> None:
    """torchrun closes with a summary of its own, and quotes this file in it as the root cause."""
    if path := os.environ.get("TORCHELASTIC_ERROR_FILE"):
        details = {"py_callstack": message, "timestamp": str(int(time.time()))}
        with contextlib.suppress(OSError):  # a full disk must not keep the rank alive
            draft = Path(f"{path}.draft")
            draft.write_text(json.dumps({"message": {"message": message, "extraInfo": details}}))
            draft.replace(path)


def watch(rank: int, started: float) -> None:
    received, late = b"\n", Counter[int]()  # in ticks, and not by the clock, which runs on while a job is suspended
    limits: list[tuple[int, float, float, str]] = []
    while os.getppid() == rank:
        if select.select([0], [], [], TICK if limits else 1.0)[0]:
            if not (more := os.read(0, 1 << 16)):
                return
            *_, last, rest = (received + more).split(b"\n")
            received, limits = last + b"\n" + rest, json.loads(last or "[]")
            continue
        for number, deadline, grace, message in limits:
            if time.monotonic() >= deadline:
                os.kill(rank, INTERRUPT)
                late[number] += 1
                if late[number] == round(grace / TICK) // 2:
                    print(END_PROCESSES, number, flush=True)
                if late[number] == round(grace / TICK):
                    print(END_RUN, number, flush=True)
                if late[number] == 2 * round(grace / TICK):
                    print(f"\n{message}", file=sys.stderr, flush=True)
                    tell_torchrun(message)
                    end_children(rank, started)
                    os.kill(rank, signal.SIGKILL)
                    return


if __name__ == "__main__":
    watch(int(sys.argv[1]), float(sys.argv[2]))
    if RANK_VARIABLE in os.environ:  # The rank has ended, and if it was killed, it could not do this itself.
        end(marked(RANK_VARIABLE, os.environ[RANK_VARIABLE], float(sys.argv[2])))
