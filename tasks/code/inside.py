"""The program inside a sandbox. It runs as a script, with the standard library alone.

It plays one of two roles, each in a sandbox of its own. The candidate loads the generated code and answers
calls. The checker runs the tests, with a stand-in that sends each call to the candidate. Only plain values pass
between them, so the candidate sees no expected value and takes no part in a comparison.

The first line on standard input is the job. When standard input closes, the sandbox ends.
"""

from __future__ import annotations

import builtins
import contextlib
import ctypes
import errno
import json
import os
import random
import reprlib
import resource
import select
import signal
import sys

TYPE_CHECKING = False  # importing `typing` would slow every start
if TYPE_CHECKING:
    from typing import IO, Any, NoReturn

    Job = dict[str, Any]

READY = b"ready\n"
NOBODY = 65534
CLONE_NEWUSER = 0x10000000
CAPABILITY_VERSION = 0x20080522
OPEN_FILES = 64
MESSAGE_CHARACTERS = 200
CONTAINERS = {kind.__name__: kind for kind in (list, tuple, set, frozenset)}


def encode(value: Any) -> Any:
    """As JSON that keeps Python's types apart. A subclass, such as Counter, goes as its base."""
    if value is None or isinstance(value, bool | float | str):
        return value
    if isinstance(value, int):
        return ["int", hex(value)]  # decimal text has a limit on its length
    if isinstance(value, complex):
        return ["complex", [value.real, value.imag]]
    if isinstance(value, bytes):
        return ["bytes", value.hex()]
    if isinstance(value, dict):
        return ["dict", [[encode(key), encode(item)] for key, item in value.items()]]
    for name, kind in CONTAINERS.items():
        if isinstance(value, kind):
            return [name, [encode(item) for item in value]]
    raise TypeError(f"an object of type {type(value).__name__} is not a plain value")


def decode(data: Any) -> Any:
    """Whatever `data` holds, this builds plain values or raises."""
    match data:
        case None | bool() | float() | str():
            return data
        case ["int", str(digits)]:
            return int(digits, 16)
        case ["complex", [float(real), float(imaginary)]]:
            return complex(real, imaginary)
        case ["bytes", str(digits)]:
            return bytes.fromhex(digits)
        case ["dict", list(pairs)]:
            return {decode(key): decode(item) for key, item in pairs}
        case [str(name), list(items)] if name in CONTAINERS:
            return CONTAINERS[name](map(decode, items))
    raise ValueError("not an encoded value")


def send(file: IO[bytes], message: Any) -> None:
    file.write(json.dumps(message).encode() + b"\n")
    file.flush()


def serve_calls(job: Job) -> None:
    """The candidate's role. The program loads at the first call, so that it does so within a test's limits."""
    function, replies = None, os.fdopen(job["write"], "wb")
    for line in os.fdopen(job["read"], "rb"):
        arguments, keywords = decode(json.loads(line))
        try:
            if function is None:
                scope: dict[str, Any] = {"__name__": "candidate"}
                exec(job["program"], scope)
                function = scope[job["entry_point"]]
            value = function(*arguments, **keywords)
            try:
                reply = ["returned", encode(value)]
            except TypeError as error:
                reply = ["failed", f"bad result: {error}"]
            send(replies, reply)
        except BaseException as error:
            error.__traceback__ = None  # its frames may hold all the memory that there is
            reason = _limit_behind(error)
            kind = next(base for base in type(error).__mro__ if base.__module__ == "builtins")
            send(replies, ["failed", reason] if reason else ["raised", kind.__name__, _message(error)])


def _limit_behind(error: BaseException) -> str | None:
    number = error.errno if isinstance(error, OSError) else None
    if isinstance(error, MemoryError) or number == errno.ENOMEM:
        return "memory limit: the program asked for too much memory"
    if number == errno.EAGAIN or (isinstance(error, RuntimeError) and "start new thread" in str(error)):
        return "process limit: the program started too many processes or threads"
    if number in (errno.ENOSPC, errno.EFBIG):
        return "scratch limit: the program wrote too much to its folder"
    return None


def _message(error: BaseException) -> str:
    return str(error)[:MESSAGE_CHARACTERS]


class StandIn:
    """What the tests call in place of the candidate's function. It trusts nothing that it reads."""

    def __init__(self, job: Job) -> None:
        self.calls, self.replies = os.fdopen(job["write"], "wb"), os.fdopen(job["read"], "rb")
        self.limit = job["output_bytes"]
        self.failure: str | None = None  # fails the test even if the test catches the exception
        self.broken = False  # the candidate cannot take another call
        self.last: list[Any] = []

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        try:
            send(self.calls, encode((arguments, keywords)))
            line = self.replies.readline(self.limit)
        except TypeError as error:
            self._fail(f"bad argument: {error}")
        except BrokenPipeError:
            line = b""
        if not line.endswith(b"\n"):
            is_long = len(line) == self.limit
            self._fail("output limit: the result is too large" if is_long else "the program ended early", broken=True)
        try:
            kind, *parts = json.loads(line)
            if kind == "returned":
                self.last = [decode(parts[0])]
                return self.last[0]
            name, *details = map(str, parts)
        except Exception:
            self._fail("bad result: it cannot be read", broken=True)
        base = getattr(builtins, name, None) if kind == "raised" else None
        # Tests may expect an exception. StopIteration would end their loops as if all were well.
        if isinstance(base, type) and issubclass(base, Exception) and base is not StopIteration:
            raise type(name, (base,), {"__init__": Exception.__init__, "__str__": Exception.__str__})(*details)
        self._fail(": ".join(filter(None, [name, *details])) or "bad result: it is empty")

    def _fail(self, reason: str, broken: bool = False) -> NoReturn:
        self.failure, self.broken = self.failure or reason, self.broken or broken
        raise RuntimeError(reason)


def run_tests(job: Job, verdicts: IO[bytes]) -> None:
    """The checker's role. Each line of input is a step of the suite, and gets a verdict: why it failed, or null."""
    stand_in, scope = StandIn(job), None
    for line in sys.stdin.buffer:
        stand_in.failure, stand_in.last, failure = None, [], None
        try:
            if scope is None:
                exec(job["preamble"], fresh := {"__name__": "tests", job["entry_point"]: stand_in})
                scope = fresh
                scope[job["parameter"]] = stand_in
            exec(json.loads(line), scope)
        except BaseException as error:
            failure = type(error).__name__
            with contextlib.suppress(ValueError, MemoryError):  # an integer can be too long to print
                failure += f": {_message(error)}" if _message(error) else ""
                if type(error) is AssertionError and stand_in.last:
                    failure += f" (the call returned {reprlib.repr(stand_in.last[0])})"
        failure = stand_in.failure or failure
        send(verdicts, [failure and failure[: 2 * MESSAGE_CHARACTERS], stand_in.broken])


def confine(job: Job) -> None:
    """Set the limits that bubblewrap does not, in a way that this process cannot undo."""
    os.setsid()
    if job["isolated"]:
        _give_up_privileges()
    limits = {
        resource.RLIMIT_AS: job["memory_bytes"],
        resource.RLIMIT_NPROC: job["processes"],
        resource.RLIMIT_FSIZE: job["scratch_bytes"],
        resource.RLIMIT_NOFILE: OPEN_FILES,
        resource.RLIMIT_CORE: 0,
    }
    for kind, limit in limits.items():
        hard = resource.getrlimit(kind)[1]
        resource.setrlimit(kind, (limit if hard == resource.RLIM_INFINITY else min(limit, hard),) * 2)


def _give_up_privileges() -> None:
    """The kernel exempts root from the process limit, and counts processes by user and user namespace."""
    if os.getuid() == 0:
        # A rootless container may have no second user. Its root is not exempt, which start-up checks.
        with contextlib.suppress(OSError):
            os.setgroups([])
            os.setgid(NOBODY)
            os.setuid(NOBODY)
    libc = ctypes.CDLL(None, use_errno=True)
    header, no_capabilities = (ctypes.c_uint32 * 2)(CAPABILITY_VERSION, 0), (ctypes.c_uint32 * 6)()
    # The new namespace maps no user, so no further one can be made from it.
    if libc.unshare(CLONE_NEWUSER) or libc.capset(header, no_capabilities):
        raise OSError(f"cannot enter a user namespace: {os.strerror(ctypes.get_errno())}")


def supervise(worker: int, job: Job) -> None:
    """Wait until the trainer closes standard input or dies. As process 1, leaving ends all the others."""
    for descriptor in (1, 2, job["read"], job["write"]):  # so that the worker's end is seen at once
        os.close(descriptor)
    watch = select.poll()
    watch.register(0, select.POLLHUP)
    watch.poll()
    if not job["isolated"]:
        for kill in (os.kill, os.killpg):
            with contextlib.suppress(ProcessLookupError):
                kill(worker, signal.SIGKILL)
        os.waitpid(worker, 0)


def main() -> None:
    job = json.loads(sys.stdin.buffer.readline())
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # process 1 gets only the signals that it handles
    if worker := os.fork():
        supervise(worker, job)
        return
    try:
        nothing, output = os.open(os.devnull, os.O_RDWR), os.fdopen(os.dup(1), "wb", buffering=0)
        confine(job)
        random.seed(0)
        for descriptor in (0,) if "program" in job else (1, 2):
            os.dup2(nothing, descriptor)
    except Exception as error:
        print(error)
        return
    output.write(READY)
    if "program" in job:
        serve_calls(job)
    else:
        run_tests(job, output)


if __name__ == "__main__":
    main()
    os._exit(0)
