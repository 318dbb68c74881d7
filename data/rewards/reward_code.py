"""A reward's function, loaded in this process or in one of its own, behind one way to call it."""

import asyncio
import contextlib
import dataclasses
import dis
import inspect
import os
import signal
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from oneloop.data.rewards import built_in
from oneloop.runtime import ranks, redaction
from oneloop.runtime.errors import UserError, text_of
from oneloop.runtime.faults import watchdog
from oneloop.runtime.faults.async_calls import Background
from oneloop.runtime.faults.time_limits import Limit, TimeLimit, call_within
from oneloop.runtime.logs.json_text import plain_data
from oneloop.settings import plugins
from oneloop.settings.own_code import names_in

GIVEN = ("prompts", "completions", "completion_ids")
ON_REQUEST = "completion_answers"  # not among the **kwargs of a function written for TRL
OF_THE_RUN = ("trainer_state", "log_metric", "log_extra")  # one value for a whole call
RELOAD_FACTOR = 3  # a new process may take this many times as long to load as the first, and one call's limit


class Source(NamedTuple):
    key: str
    reference: str
    args: dict[str, Any]
    columns: Sequence[str]


class Logged:
    """What one call logs, through the two functions that TRL passes."""

    def __init__(self) -> None:
        self.metrics, self.extra = defaultdict[str, list[float]](list), defaultdict[str, list[Any]](list)

    def log_metric(self, name: str, value: float) -> None:
        self.metrics[str(name)].append(float(value))

    def log_extra(self, column: str, values: Sequence[Any]) -> None:
        self.extra[str(column)].extend(map(plain_data, values.tolist() if hasattr(values, "tolist") else values))


class Signature(NamedTuple):
    is_required: dict[str, bool]  # by named parameter
    takes_any: bool
    reads_any: bool
    is_async: bool
    is_made: bool  # by a factory, which has had the `args`
    of_the_run: list[str]  # those that its code names. Code that names none may take all its **kwargs for lists.


class PendingCall(Protocol):
    def result(self) -> Any: ...

    def cancel(self) -> None: ...


class Returned(NamedTuple):
    value: Any

    def result(self) -> Any:
        return self.value

    def cancel(self) -> None:
        pass


class InProcess:
    def __init__(self, source: Source) -> None:
        key, reference, args, _ = source
        self.function = plugins.load(key, reference, built_in.BUILT_IN)
        if not callable(self.function):
            raise UserError(f"{key}: {reference} is not a function.")
        if is_made := _is_factory(self.function, source):
            with blamed(key, reference):
                self.function = self.function(**args)
            if not callable(self.function):
                raise UserError(
                    f"{key}: {reference} takes no `completions`, so it was called with its args to make a reward "
                    f"function. It returned {self.function!r:.80}."
                )
        self.signature = _signature(self.function, is_made)

    def start(self, arguments: dict[str, Any], logged: Logged, limit: Limit) -> PendingCall:
        values = call_within(limit, lambda: self.function(**arguments))
        return Background(limit, values) if inspect.isawaitable(values) else Returned(values)


class Isolated:
    """The process lasts for the whole run. One that is late or has crashed is killed, and the next call starts anew."""

    def __init__(self, source: Source) -> None:
        self.source, self.key, self.reference, self.is_busy = source, source.key, source.reference, False
        started = time.monotonic()
        self._open(None)
        self.load_seconds = time.monotonic() - started

    def start(self, arguments: dict[str, Any], logged: Logged, limit: Limit) -> PendingCall:
        if self.process.poll() is not None:
            self._open(limit.left and limit.left + RELOAD_FACTOR * self.load_seconds)
        self.limit, self.is_busy = dataclasses.replace(limit), True  # loading a model again is no part of the call
        with contextlib.suppress(ConnectionError):  # `result` says how it died
            self.connection.send((arguments, logged))  # in one pickle, so that they stay bound to each other
        self.logged = logged
        return self

    def result(self) -> Any:
        if not self.connection.poll(self.limit.left):
            self.cancel()
            raise TimeLimit(self.limit)
        values, (self.logged.metrics, self.logged.extra) = self._receive()
        return values

    def cancel(self) -> None:
        if self.is_busy:
            self._kill()

    def _kill(self) -> None:
        if self.process.poll() is None:
            watchdog.end_children(self.process.pid)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)  # which also has the orphans of a crash
        self.process.wait()
        self.is_busy = False

    def _open(self, seconds: float | None) -> None:
        self.connection, theirs = Pipe()
        code = f"import sys; sys.path.append(sys.argv[1]); from {__name__} import serve; serve(*sys.argv[2:])"
        arguments = [str(Path(__file__).parents[3]), str(theirs.fileno())]
        with theirs:
            command = [sys.executable, "-P", "-u", "-c", code, *arguments]
            self.process = subprocess.Popen(
                command, pass_fds=[theirs.fileno()], env=_environment(), start_new_session=True
            )
        self.connection.send((self.source, redaction.registered()))
        if not self.connection.poll(seconds):
            self._kill()
            raise UserError(
                f"{self.key}: {self.reference} did not load again within {seconds:.0f} s. "
                f"Raise {self.key}.timeout_seconds."
            )
        self.signature: Signature = self._receive()

    def _receive(self) -> Any:
        try:
            value, problem = self.connection.recv()
        except (EOFError, ConnectionError):
            status = self.process.wait()
            self._kill()
            how = f"signal {-status}, {signal.strsignal(-status)}" if status < 0 else f"exit status {status}"
            value, problem = None, f"{self.key}: the process of {self.reference} died ({how})."
        self.is_busy = False
        if problem:
            raise UserError(problem)
        return value


def isolated(source: Source) -> Isolated:
    """Phases share a function's process, as they share a module. A factory's holds its `args`, so those must agree."""
    running = _ISOLATED[source.key, source.reference]
    if not (found := next((i for i in running if not i.signature.is_made or i.source.args == source.args), None)):
        running.append(found := Isolated(source))
    return found


_ISOLATED = defaultdict[tuple[str, str], list[Isolated]](list)


def _environment() -> dict[str, str]:
    """It sees the rank's GPU alone, so that `cuda` means there what it means in the rank."""
    if (device := ranks.device()).type != "cuda":
        return dict(os.environ)
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    own = visible.split(",")[device.index].strip() if visible else str(device.index)
    return os.environ | {"CUDA_VISIBLE_DEVICES": own, "LOCAL_RANK": "0"}


def serve(descriptor: str) -> None:
    """The other end of `Isolated`."""
    for number in (signal.SIGTERM, signal.SIGUSR1):  # a scheduler's request to stop, and the step has yet to finish
        signal.signal(number, lambda *_: None)
    watchdog.end_with_parent(signal.SIGKILL)  # a call that hangs would outlive a rank that is killed
    connection, code = Connection(int(descriptor)), None
    os.set_inheritable(connection.fileno(), False)
    with contextlib.suppress(EOFError, ConnectionError):
        source, secrets = connection.recv()
        for secret in secrets:
            redaction.register(secret)
        redaction.redact_standard_streams()
        while True:
            arguments, logged = connection.recv() if code else (dict[str, Any](), Logged())
            try:
                with blamed(source.key, source.reference):
                    if code:
                        values = code.start(arguments, logged, Limit()).result()
                        values = values.tolist() if hasattr(values, "tolist") else values
                        connection.send(((values, (logged.metrics, logged.extra)), None))
                    else:
                        connection.send(((code := InProcess(source)).signature, None))
            except UserError as error:
                connection.send((None, str(error)))
                if not code:
                    return


@contextlib.contextmanager
def blamed(key: str, reference: str) -> Iterator[None]:
    """Whatever the function raises becomes a message that names it."""
    try:
        yield
    except (Exception, SystemExit, asyncio.CancelledError) as error:
        if isinstance(error, UserError) and str(error).startswith(key):
            raise
        hints = (
            f"\nTo be given {name}, name it as a parameter." for name in OF_THE_RUN if f"'{name}'" in text_of(error)
        )
        raise UserError(f"{key} raised {plugins.blame(error, plugins.file_of(reference))}{''.join(hints)}") from None


def _signature(function: Any, is_made: bool = False) -> Signature:
    parameters = inspect.signature(function).parameters.values()
    named = {p.name: p.default is p.empty for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)}
    takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters)
    is_async = any(map(inspect.iscoroutinefunction, (function, type(function).__call__)))
    reads_any = takes_any and reads_its_kwargs(function)
    of_the_run = [name for name in OF_THE_RUN if name in (names_in(function) if reads_any else named)]
    return Signature(named, takes_any, reads_any, is_async, is_made, of_the_run)


def _is_factory(function: Any, source: Source) -> bool:
    """A class, or a function with parameters that its args suffice for, and that would see nothing of the samples."""
    if inspect.isclass(function):
        return True
    named, _, reads_any, is_async, *_ = _signature(function)
    others = {name: is_required for name, is_required in named.items() if name not in source.args}
    sees_samples = reads_any or any(others.values()) or others.keys() & {*GIVEN, ON_REQUEST, *source.columns}
    return bool(named) and not (sees_samples or is_async)


def reads_its_kwargs(function: Any) -> bool:
    """Most functions take `**kwargs` only to ignore them."""
    function = inspect.unwrap(function)
    code = getattr(function, "__code__", None) or getattr(type(function).__call__, "__code__", None)
    if not code or not (name := inspect.getargs(code).varkw):
        return True
    used = (step.argval if isinstance(step.argval, tuple) else (step.argval,) for step in dis.get_instructions(code))
    return any(name in names for names in used)
