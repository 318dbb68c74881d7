"""`oneloop.run`: train from a notebook or a script, and return.

The ranks are processes of their own. vLLM cannot be torn down within a process, a failed rank ends its process, and
only a new one sees a user's edited file. So each call starts afresh, and leaves the GPUs as it found them.
"""

import codecs
import contextlib
import itertools
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

from oneloop.runtime.errors import UserError
from oneloop.runtime.faults import watchdog
from oneloop.settings import secrets, yaml_text
from oneloop.settings.load import load_run

STOPS = (signal.SIGTERM, signal.SIGUSR1)
_CALLS = itertools.count(1)


def run(config: str | os.PathLike[str] | Mapping[str, Any], *overrides: str, ranks: int | None = None) -> Path:
    """Train as `train.py config key=value ...` does, and return the run folder. `config` is a file, or its settings.

    `ranks` starts so many on this machine, as torchrun would. Under torchrun, every process makes the same call.
    A mistake raises `UserError`, and any other failure `RuntimeError`.
    """
    for override in (override for override in overrides if not isinstance(override, str)):
        raise UserError(f"An override is text such as 'train.lr=1e-5', and not {override!r:.80}.")
    with tempfile.TemporaryDirectory(prefix="oneloop-") as name:
        scratch = Path(name)
        arguments = [str(scratch), _config_file(config, scratch), *overrides]
        environments = _environments(ranks)
        reports = [scratch / f"report-{number}.json" for number in range(len(environments))]
        statuses = _wait_for(_start(arguments, environments, reports), (scratch / "joined").exists)
        if not any(statuses):
            return Path(os.fsdecode((scratch / "folder").read_bytes()))
        causes = [json.loads(file.read_bytes())["message"]["message"] for file in reports if file.exists()]
    if not causes and statuses[0] - 128 in STOPS:  # it has saved, and the script must not go on to its next run
        raise SystemExit(statuses[0])
    if causes and causes[0].startswith("error: ") and min(statuses) >= 0:
        raise UserError(causes[0].removeprefix("error: "))
    if causes and causes[0].startswith("Interrupted"):
        raise KeyboardInterrupt
    ends = (signal.strsignal(-status) if status < 0 else f"exit status {status}" for status in statuses)
    raise RuntimeError(causes[0] if causes else f"The ranks ended with: {', '.join(map(str, ends))}.")


def _config_file(config: Any, scratch: Path) -> str:
    try:
        if not isinstance(config, Mapping):
            return os.fspath(config)
        settings = json.loads(json.dumps(dict(config), default=os.fspath))
    except TypeError as error:
        raise UserError(
            f"The config is a path, or a dict of plain values. Name code as 'file.py:name' ({error})."
        ) from None
    (file := scratch / "run.yaml").write_text(yaml_text.dump(secrets.without_secrets(settings)), encoding="utf-8")
    return str(file)


def _environments(ranks: int | None) -> list[dict[str, str]]:
    common = dict(os.environ) | secrets.variables() | {"ONELOOP_CALL": str(next(_CALLS))}
    if ranks is not None and (not isinstance(ranks, int) or ranks < 1 or "RANK" in os.environ):
        raise UserError("ranks: give a positive whole number, and none under torchrun, which has started the ranks.")
    if not ranks or ranks == 1:
        return [common]
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        common |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1])}
    common = {"OMP_NUM_THREADS": "1"} | common | dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(ranks))
    return [common | dict.fromkeys(("RANK", "LOCAL_RANK"), str(rank)) for rank in range(ranks)]


def _start(arguments: list[str], environments: list[dict[str, str]], reports: list[Path]) -> list[Any]:
    """In sessions of their own, so that Ctrl-C reaches them once, through this process."""
    code = (
        f"import json, sys; sys.path[:] = json.loads(sys.argv[1]); from {__name__} import serve; serve(*sys.argv[2:])"
    )
    path = [os.path.abspath(entry) for entry in (*sys.path, str(Path(__file__).parents[2]))]  # noqa: PTH100
    is_shown = sys.stdout is sys.__stdout__  # a notebook shows only what is written to its own `sys.stdout`
    output: dict[str, Any] = {} if is_shown else {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    sys.stdout.flush()
    return [
        subprocess.Popen(
            [sys.executable, "-P", "-u", "-c", code, json.dumps(path), *arguments],
            env=environment | {"TORCHELASTIC_ERROR_FILE": str(report)},
            start_new_session=True,
            **output,
        )
        for environment, report in zip(environments, reports, strict=True)
    ]


def _wait_for(processes: Sequence[subprocess.Popen], have_joined: Callable[[], bool]) -> list[int]:
    """At Ctrl-C the ranks save their last step. A second one kills them."""
    relays = [threading.Thread(target=_relay, args=(p.stdout,), daemon=True) for p in processes if p.stdout]
    try:
        for relay in relays:
            relay.start()
        with _passing_on_stops(processes):
            try:
                while not have_joined():  # until then, the ranks would not notice that one of them has died
                    if ended := [status for process in processes if (status := process.poll()) is not None]:
                        return ended
                    time.sleep(0.1)
                return [process.wait() for process in processes]
            except KeyboardInterrupt:
                for process in processes:
                    process.send_signal(signal.SIGINT)
                for process in processes:
                    process.wait()
                raise
    finally:
        for process in processes:
            process.kill()
            process.wait()
        for relay in relays:
            relay.join(2)  # a process that a reward left behind may hold the pipe open


def _relay(pipe: Any) -> None:
    with pipe:
        for text in codecs.iterdecode(iter(pipe.read1, b""), "utf-8", "replace"):
            print(text, end="", flush=True)


@contextlib.contextmanager
def _passing_on_stops(processes: Sequence[subprocess.Popen]) -> Iterator[None]:
    def pass_on(number: int, _: object) -> None:
        for process in processes:
            process.send_signal(number)

    is_main = threading.current_thread() is threading.main_thread()
    handlers = {number: signal.signal(number, pass_on) for number in STOPS * is_main}
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)


def serve(scratch: str, config: str, *overrides: str) -> NoReturn:
    """One rank. If the caller is killed, it saves and stops."""
    watchdog.end_with_parent(signal.SIGTERM)
    from oneloop.runtime.faults.failure import run_ranks
    from oneloop.train import train

    def work() -> int:
        Path(scratch, "joined").touch()
        settings = load_run(config, overrides)
        Path(scratch, "folder").write_bytes(os.fsencode(settings.folder))
        return train(settings)

    run_ranks(work)
