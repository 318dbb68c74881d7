"""How a run ends: when one rank raises or dies, all exit promptly and the cause is printed once."""

import contextlib
import json
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from typing import NoReturn

import torch
import torch.distributed as dist

from oneloop.runtime import ranks
from oneloop.runtime.errors import UserError

# torchrun reports the earliest failure, to the second. Bystanders wait so that it is the real one.
BYSTANDER_DELAY = 2.0


def run_ranks(work: Callable[[], int]) -> NoReturn:
    """Run `work` inside the process group, and exit with the status that it returns."""
    watch = None
    try:
        watch = _Watch(ranks.start())
        status = work()
        watch.finish()
    except BaseException as error:
        message = _describe(error)
        if watch is None:
            _fail(message)
        watch.report(message, ours=isinstance(error, UserError))
    _exit(status)


class StopRequest:
    """SIGTERM and SIGUSR1 ask the loop to save and exit after the step in hand."""

    def __init__(self) -> None:
        self._received = 0
        for number in (signal.SIGTERM, signal.SIGUSR1):
            signal.signal(number, lambda received, _: setattr(self, "_received", received))

    def agreed(self) -> int:
        """The signal that any rank has received, or 0. Collective."""
        return max(ranks.gather(self._received))


class _Watch:
    """Each rank waits on a message from its neighbour. The wait fails the moment that neighbour dies.

    This has a gloo group of its own, because a rank inside an NCCL collective notices nothing.
    """

    def __init__(self, store: dist.Store) -> None:
        self.store = store
        self.peer_lost = threading.Event()
        if ranks.world_size() > 1:
            self.group = dist.new_group(backend="gloo", timeout=timedelta(days=365))
            self.thread = threading.Thread(target=self._listen, daemon=True)
            self.thread.start()

    def _listen(self) -> None:
        neighbour = (ranks.rank() - 1) % ranks.world_size()
        try:
            dist.recv(torch.zeros(1), neighbour, group=self.group)
        except RuntimeError:
            self.peer_lost.set()
            self._follow(f"error: rank {neighbour} died without a message (killed, or out of host memory).")

    def finish(self) -> None:
        if ranks.world_size() > 1:
            ranks.gather(None)
            dist.send(torch.zeros(1), (ranks.rank() + 1) % ranks.world_size(), group=self.group)
            self.thread.join()
            with contextlib.suppress(RuntimeError):  # a neighbour may leave before this rank reads its reply
                ranks.gather(None)

    def report(self, message: str, ours: bool) -> NoReturn:
        # A broken collective is only the echo of another rank's end, which the listener then reports.
        if not ours and ranks.world_size() > 1 and self.peer_lost.wait(1.0):
            threading.Event().wait()
        if self._claim(message) is None:
            _fail(message)
        self._follow(message)

    def _claim(self, message: str) -> str | None:
        """Offer `message` as the run's cause. Returns the earlier cause if there is one."""
        with contextlib.suppress(RuntimeError):  # the store goes away with its host
            if self.store.add("failures", 1) > 1:
                return self.store.get("cause").decode()
            self.store.set("cause", message)
        return None

    def _follow(self, message: str) -> NoReturn:
        earlier = self._claim(message)
        if earlier is None:
            print(message, file=sys.stderr, flush=True)
        time.sleep(BYSTANDER_DELAY)
        _tell_torchrun(earlier or message)
        _exit(1)


def _describe(error: BaseException) -> str:
    if isinstance(error, UserError):
        return f"error: {error}"
    if isinstance(error, KeyboardInterrupt):
        return "Interrupted. The same command resumes from the last checkpoint."
    text = f"rank {ranks.rank()} failed:\n{''.join(traceback.format_exception(error)).rstrip()}"
    if isinstance(error, torch.OutOfMemoryError):
        text += (
            "\nOut of memory. Lower train.micro_batch_tokens (it never changes the result), "
            "train.logit_chunk_tokens or rollout.vllm.gpu_memory_utilization, or set model.lora."
        )
    return text


def _fail(message: str) -> NoReturn:
    print(f"\n{message}", file=sys.stderr)
    _tell_torchrun(message)
    _exit(1)


def _tell_torchrun(message: str) -> None:
    """torchrun closes with a summary of its own, and quotes this file in it as the root cause."""
    if path := os.environ.get("TORCHELASTIC_ERROR_FILE"):
        details = {"py_callstack": message, "timestamp": str(int(time.time()))}
        with contextlib.suppress(OSError):  # a full disk must not keep the rank alive
            draft = Path(f"{path}.{threading.get_ident()}")
            draft.write_text(json.dumps({"message": {"message": message, "extraInfo": details}}))
            draft.replace(path)


def _exit(status: int) -> NoReturn:
    """Skip the interpreter's teardown, where process groups can hang and vLLM's raise."""
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError):
            stream.flush()
    os._exit(status)
