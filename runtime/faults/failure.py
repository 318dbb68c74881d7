"""How a run ends: when one rank raises or dies, all save what they can and exit, and the cause is printed once."""

import contextlib
import multiprocessing
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable
from datetime import timedelta
from typing import NoReturn

import torch
import torch.distributed as dist

from oneloop.runtime import ranks, redaction
from oneloop.runtime.errors import UserError, text_of
from oneloop.runtime.faults import rescue, watchdog

# torchrun reports the earliest failure, to the second. Survivors of a killed rank wait, so that it is that rank's.
SURVIVOR_DELAY = 2.0
# Rank 0 may host the store, so it stays for up to this long, until the others have read the cause from it.
HOST_PATIENCE = 10.0
# It covers the write, and a rank that hears of the failure only when its own time limit frees the GIL.
RESCUE_TIMEOUT = timedelta(minutes=30)
FINISHED, FAILED = 0, 1
# Older children are the shell's: a logger behind `> >(...)`, or a server that was started before `exec`.
STARTED = watchdog.uptime()
CLEAN_UPS: list[Callable[[], None]] = []  # to call if the run fails while the main thread is elsewhere
CLEAN_UP_SECONDS = 10.0
_WATCHES: list["_Watch"] = []  # the process's one, once its group is up


def run_ranks(work: Callable[[], int]) -> NoReturn:
    """Run `work` inside the process group, and exit with the status that it returns."""
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    redaction.redact_standard_streams()
    os.environ[watchdog.RANK_VARIABLE] = _rank_mark()
    try:
        _WATCHES.append(_Watch(ranks.start()))
        status = work()
        _WATCHES[-1].finish()
    except BaseException as error:
        abort(_describe(error), ours=isinstance(error, UserError))
    _exit(status)


def abort(message: str, ours: bool = True) -> NoReturn:
    """End the run on all ranks, from any thread."""
    message = redaction.redact(message)
    if not _WATCHES:
        _say(message)
        watchdog.tell_torchrun(message)
        _exit(1)
    _WATCHES[-1].report(message, ours)


class _Watch:
    """Each rank waits on a word from its neighbour. The wait fails the moment that neighbour's process ends.

    This has a gloo group of its own, because a rank inside an NCCL collective notices nothing.
    """

    def __init__(self, store: dist.Store) -> None:
        self.store, self.world = store, ranks.world_size()
        self.leaving, self.alarmed = threading.Lock(), threading.Event()
        self.rescue_group: ranks.ProcessGroup = None
        if self.world > 1:
            self.group = dist.new_group(backend="gloo", timeout=timedelta(days=365))
            self.rescue_group = dist.new_group(backend="gloo", timeout=RESCUE_TIMEOUT)
            self.thread = threading.Thread(target=self._listen, daemon=True)
            self.thread.start()

    def finish(self) -> None:
        if self.world > 1:
            ranks.all_gather(None)
            dist.send(torch.tensor([FINISHED]), (ranks.rank() + 1) % self.world, group=self.group)
            self.thread.join()
            with contextlib.suppress(RuntimeError):  # a neighbour may leave before this rank reads its reply
                ranks.all_gather(None)

    def report(self, message: str, ours: bool) -> NoReturn:
        # A broken collective is only the echo of another rank's end, which the listener then reports.
        if not ours and self.world > 1 and self.alarmed.wait(1.0):
            threading.Event().wait()
        self._fail(message)

    def _listen(self) -> None:
        neighbour, word = (ranks.rank() - 1) % self.world, torch.tensor([FAILED])
        with contextlib.suppress(RuntimeError):
            dist.recv(word, neighbour, group=self.group)
        if word.item() == FAILED:
            self.alarmed.set()
            self._fail(f"error: rank {neighbour} died (killed, or out of host memory).", killed=True)

    def _fail(self, message: str, killed: bool = False) -> NoReturn:
        """The first message to reach the store is the run's cause."""
        self.leaving.acquire()  # for good: one thread speaks for this rank
        is_news = True
        with contextlib.suppress(RuntimeError):  # the store goes away if its host is killed
            is_news = self.store.add("failures", 1) == 1
            if is_news:
                self.store.add("informed", int(killed))  # the dead need no telling
                self.store.set("cause", message)
            message = self.store.get("cause").decode()
            self.store.add("informed", 1)
        if self.world > 1:
            with contextlib.suppress(RuntimeError):
                _pending = dist.isend(torch.tensor([FAILED]), (ranks.rank() + 1) % self.world, group=self.group)
        if not (killed and is_news):  # a dead rank's shards are gone
            watchdog.tell_torchrun(message)  # in case this rank does not live through the save
            rescue.save(self.rescue_group, _gist(message), _say if is_news else lambda _: None)
        _clean_up()
        if is_news:
            _say(message)
        if ranks.is_rank0() and self.world > 1:
            deadline = time.monotonic() + HOST_PATIENCE
            with contextlib.suppress(RuntimeError):
                while self.store.add("informed", 0) < self.world and time.monotonic() < deadline:
                    time.sleep(0.02)
        time.sleep(SURVIVOR_DELAY * (killed and is_news))
        watchdog.tell_torchrun(message)
        _exit(1)


def _clean_up() -> None:
    """On another thread, since a user's code may hang."""
    for work in list(CLEAN_UPS):
        thread = threading.Thread(target=work, daemon=True)
        thread.start()
        thread.join(CLEAN_UP_SECONDS)


def _describe(error: BaseException) -> str:
    if isinstance(error, UserError):
        return f"error: {error}"
    if isinstance(error, KeyboardInterrupt):
        return "Interrupted. The same command resumes."
    text = f"rank {ranks.rank()} failed:\n{''.join(traceback.format_exception(error)).rstrip()}"
    if isinstance(error, torch.OutOfMemoryError | MemoryError) or "can't allocate memory" in text_of(error):
        text += (
            "\nOut of memory. Lower train.micro_batch_tokens (it never changes the result), "
            "train.logit_chunk_tokens, rollout.batch_size or rollout.vllm.gpu_memory_utilization; set "
            "train.activation_checkpointing=true, train.sharding=full, rollout.vllm.sleep=true or model.lora; "
            "or use more GPUs. --dry-run prints the memory plan."
        )
    return text


def _gist(message: str) -> str:
    """Of a traceback, its exception."""
    lines = [line for line in message.splitlines() if not line.startswith((" ", "Traceback"))]
    return " ".join(lines[: 1 + message.startswith("rank ")]).removeprefix("error: ")[:200]


def _say(message: str) -> None:
    with contextlib.suppress(OSError):  # the log may be on the disk that is full
        print(f"\n{message}", file=sys.stderr, flush=True)


def _rank_mark() -> str:
    return f"{os.getpid()}-{STARTED}"


def _exit(status: int) -> NoReturn:
    """Skip the interpreter's teardown, where process groups can hang and vLLM's raise."""
    for worker in multiprocessing.active_children():  # a reward's pool would wait for work for ever
        worker.kill()
    watchdog.end_children(os.getpid(), STARTED)  # such as a tool's or a grader's, which nothing would end now
    watchdog.end(watchdog.marked(watchdog.RANK_VARIABLE, _rank_mark(), STARTED))
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError):
            stream.flush()
    os._exit(status)
