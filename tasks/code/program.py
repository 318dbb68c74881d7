"""A function in a sandbox that the trainer calls itself, with no tests between them."""

import contextlib
import json
import os
import signal
import time
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from oneloop.tasks.code import inside
from oneloop.tasks.code.isolation import Cell, open_cell, readable
from oneloop.tasks.code.sandbox import STOP_SIGNALS, Sandbox


class Reply(NamedTuple):
    value: Any
    printed: str
    failure: str | None = None  # after one, the program cannot be called again


class Program:
    def __init__(self, cell: Cell, calls: int, replies: int, output_kb: int) -> None:
        self.cell, self.calls, self.replies, self.output_kb = cell, calls, replies, output_kb

    def call(self, seconds: float, *arguments: Any) -> Reply:
        """Time and output are counted here, outside. Nothing that comes back is trusted."""
        data = json.dumps(inside.encode((arguments, {}))).encode() + b"\n"
        with contextlib.suppress(BrokenPipeError):  # the read finds out
            while data:
                data = data[os.write(self.calls, data) :]
        deadline, read = time.monotonic() + seconds, {self.cell.output: bytearray(), self.replies: bytearray()}
        watched, failure = list(read), None
        while not failure:
            has_replied = read[self.replies].endswith(b"\n")
            if not (ready := readable(watched, 0 if has_replied else deadline - time.monotonic())) and has_replied:
                break
            for descriptor in ready:
                read[descriptor] += (more := os.read(descriptor, 1 << 16))
                if not more:
                    watched.remove(descriptor)
            if max(map(len, read.values())) > self.output_kb << 10:
                failure = f"output limit: the program printed more than {self.output_kb} KiB"
            elif self.replies not in watched and not has_replied:
                failure = "the program ended early"
            elif time.monotonic() > deadline:
                failure = f"time limit: no result within {seconds:g} seconds"
        printed = read[self.cell.output].decode(errors="replace")
        if failure:
            return Reply(None, printed, failure)
        try:
            kind, *parts = json.loads(read[self.replies])
            return (
                Reply(inside.decode(parts[0]), printed)
                if kind == "returned"
                else Reply(None, printed, ": ".join(parts))
            )
        except Exception:
            return Reply(None, printed, "bad result: it cannot be read")


@contextlib.contextmanager
def loaded(sandbox: Sandbox, source: str, entry_point: str, folders: Sequence[str] = ()) -> Iterator[Program]:
    """It can read `folders`, beside the standard library. It ends with the thread that loads it, at the latest."""
    with contextlib.ExitStack() as stack:
        calls, replies = os.pipe(), os.pipe()
        for descriptor in (calls[1], replies[0]):
            stack.callback(os.close, descriptor)
        own = {"read": calls[0], "write": replies[1], "program": source, "folders": list(folders)}
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        try:
            cell = stack.enter_context(open_cell(sandbox.job(entry_point) | own))
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            os.close(calls[0])
            os.close(replies[1])
        cell.await_ready()
        yield Program(cell, calls[1], replies[0], sandbox.config.output_kb)
