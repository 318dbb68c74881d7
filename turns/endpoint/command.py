"""Runs `task.agent.command` for one episode."""

import contextlib
import os
import select
import signal
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import IO, Any

import pydantic_core

from oneloop.data.scoring import is_reward

OUTPUT_TAIL_BYTES = 600  # how much of a failed command's output is shown
MAX_REWARD_BYTES = 100
POLL_SECONDS = 0.1


class CommandFailed(Exception):
    """The agent's command has ended with an error, or has written something that is no reward."""


def run_command(command: Sequence[str], row: dict[str, Any], base_url: str, api_key: str, model: str) -> float | None:
    """Run the command with the row on its standard input, and return any reward that it has written.

    The reward comes in a file and not on the standard output, where a printed reply of the model could pass for it.
    When the command ends, so do the processes that it has started.
    """
    with tempfile.TemporaryDirectory(prefix="oneloop-agent-") as folder, tempfile.TemporaryFile() as stdin:
        stdin.write(pydantic_core.to_json(row, inf_nan_mode="null", serialize_unknown=True) + b"\n")
        stdin.seek(0)
        reward_file = Path(folder) / "reward"
        variables = {
            "OPENAI_BASE_URL": base_url,
            "OPENAI_API_BASE": base_url,  # LangChain and LiteLLM read this name, and it must not lead elsewhere.
            "OPENAI_API_KEY": api_key,
            "OPENAI_MODEL": model,
            "ONELOOP_REWARD_FILE": str(reward_file),
        }
        with subprocess.Popen(
            command,
            stdin=stdin,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env=os.environ | variables,
            start_new_session=True,
        ) as process:
            try:
                assert process.stdout
                output = _read_until_exit(process, process.stdout)
            finally:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
        if process.returncode:
            raise CommandFailed(f"ended with the status {process.returncode}. Its output ends in:\n{output}")
        return _read_reward(reward_file)


def _read_until_exit(process: subprocess.Popen[bytes], pipe: IO[bytes]) -> str:
    """Wait for the process to end, and return the end of its output. A child of it may still hold the pipe open."""
    poller = select.poll()
    poller.register(pipe, select.POLLIN)
    tail = b""
    has_ended = False
    while not has_ended:
        has_ended = process.poll() is not None  # One more read follows the end.
        if poller.poll(0 if has_ended else 1000 * POLL_SECONDS):
            output = os.read(pipe.fileno(), 1 << 20)
            if not output:
                break
            tail = (tail + output)[-OUTPUT_TAIL_BYTES:]
    process.wait()
    return tail.decode(errors="replace").strip()


def _read_reward(file: Path) -> float | None:
    """Return the number in the file, or None if the command has not written the file."""
    if not file.exists():
        return None
    with file.open("rb") as stream:
        text = stream.read(MAX_REWARD_BYTES)
    with contextlib.suppress(ValueError):
        if is_reward(float(text)):
            return float(text)
    raise CommandFailed(f"wrote {text!r} to ONELOOP_REWARD_FILE, and a reward is one finite number.")
