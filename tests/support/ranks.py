"""Run real ranks quickly: each is forked from a server that has already imported torch and oneloop."""

import contextlib
import faulthandler
import multiprocessing
import os
import random
import runpy
import signal
import socket
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import torch

from tests.support import on_gpu

ROOT = Path(__file__).parents[2]
TIME_LIMIT = 240
CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["tests.support.preload"])


@dataclass
class Outcome:
    codes: list[int]
    output: str

    def succeeded(self):
        assert not any(self.codes), self.output
        return self

    def refused(self, *words):
        """Every rank failed, with one short message that holds the words."""
        assert all(self.codes), self.output
        assert "Traceback" not in self.output, self.output
        assert self.output.count("error: ") == 1, self.output
        message = self.output[self.output.index("error: ") :]
        assert len(message.strip().splitlines()) <= 7, message
        for word in words:
            assert str(word) in message, message
        return self


def free_port():
    """Below the ports that Linux hands out, one of which another connection could take before a server has started."""
    while True:
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind(("127.0.0.1", random.SystemRandom().randrange(10_000, 32_768)))
            return probe.getsockname()[1]


def _never_preempt_on_waking():
    """gloo's socket thread spins while another thread holds its lock. With more ranks than cores, it would take the
    core from that very thread at each message. Threads and processes that start later inherit the policy.
    """
    with contextlib.suppress(AttributeError, OSError):  # Only Linux has the policy, and a container may refuse it.
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def _rank(environment, log, cwd, setup, function, arguments):
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(cwd)
    descriptor = os.open(log, os.O_WRONLY | os.O_APPEND)
    os.dup2(descriptor, 1)
    os.dup2(descriptor, 2)
    sys.stdout.reconfigure(line_buffering=True)
    faulthandler.enable(2)  # a crash in native code then shows where each thread was
    torch.set_num_threads(1)
    _never_preempt_on_waking()
    for prepare in setup:
        prepare()
    function(*arguments)


class Ranks:
    """`function(*arguments)` on `world` processes, with the environment that torchrun would give them.

    Each callable in `setup` runs first in every rank. All must be picklable.
    """

    def __init__(self, function, *arguments, world=1, setup=(), env=None, cwd=ROOT):
        if world > 1:
            on_gpu.skip_in_gpu_suite("it needs several ranks, and the GPU suite runs one")
        self.log = tempfile.NamedTemporaryFile(suffix=".log")  # noqa: SIM115
        shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": str(world)}
        self.processes = []
        for rank in range(world):
            of_torchrun = shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)} if world > 1 else {}
            environment = dict(os.environ) | of_torchrun | (env or {})
            process = CONTEXT.Process(target=_rank, args=(environment, self.log.name, cwd, setup, function, arguments))
            process.start()
            self.processes.append(process)

    def signal(self, number, rank=None):
        for process in self.processes if rank is None else [self.processes[rank]]:
            if process.is_alive():
                os.kill(process.pid, number)

    def wait(self, timeout=TIME_LIMIT):
        deadline = time.monotonic() + timeout
        for process in self.processes:
            process.join(max(0, deadline - time.monotonic()))
        hung = any(process.is_alive() for process in self.processes)
        self.signal(signal.SIGKILL)
        output = Path(self.log.name).read_text(errors="replace")
        assert not hung, f"a rank hung:\n{output}"
        return Outcome([process.exitcode for process in self.processes], output)


def run_from(tree, script, *arguments):
    """`python tree/script`, with that tree's oneloop in place of the one that is loaded."""
    for name in [name for name in sys.modules if name.partition(".")[0] == "oneloop"]:
        del sys.modules[name]
    sys.path[:] = [str(tree), *(entry for entry in sys.path if Path(entry).resolve() != ROOT)]
    sys.argv = [script, *arguments]
    runpy.run_path(str(tree / script), run_name="__main__")


def _in_group(function, arguments):
    from oneloop.runtime.faults.failure import run_ranks

    run_ranks(lambda: function(*arguments) or 0)


def in_group(function, *arguments, **options):
    """Run assertions inside a process group."""
    on_gpu.skip_in_gpu_suite("its assertions run inside the rank, and take its tensors to be on the CPU")
    return Ranks(_in_group, function, arguments, **options).wait().succeeded()
