"""The code that generates and scores reasoning-gym's problems inside the sandbox.

The task sends this file to the sandbox as text, so it cannot import anything from oneloop. Some scorers evaluate the
model's answer as Python, so each answer is scored in a process of its own.

A `description` is the JSON text of the arguments of `reasoning_gym.create_dataset`.
"""

import contextlib
import functools
import json
import os
import random
import select
import signal
import sys
from typing import Any


def serve(command: str, *arguments: Any) -> Any:
    """Call this module's function `start`, `problems` or `score`, as `command` says, and return its result."""
    functions: dict[str, Any] = {"start": start, "problems": problems, "score": score}
    return functions[command](*arguments)


def start(folders: list[str]) -> list[str]:
    """Add `folders` to `sys.path`, import reasoning-gym, and return the names of its data sets.

    This also limits OpenBLAS and OpenMP to one thread.
    """
    sys.path += folders
    os.environ.update(OPENBLAS_NUM_THREADS="1", OMP_NUM_THREADS="1")
    from reasoning_gym.factory import DATASETS

    return list(DATASETS)


@functools.cache
def dataset(description: str) -> Any:
    """Create and cache a reasoning-gym data set. `description` is the JSON text of `create_dataset`'s arguments.

    The global `random` generator is first seeded with that text.
    """
    from reasoning_gym import create_dataset

    random.seed(description)
    return create_dataset(**json.loads(description))


@functools.cache
def entry(description: str, number: int) -> dict[str, Any]:
    """Generate and cache the problem at index `number` of a reasoning-gym data set, as the package's dict.

    `description` is the JSON text of `create_dataset`'s arguments. The global `random` generator is seeded first, since
    some data sets draw from it.
    """
    generator = dataset(description)
    random.seed(f"{description} {number}")
    return generator[number]


def problems(description: str, first: int, stop: int) -> list[tuple[str, str | None]]:
    """Return the question and reference answer (or None) of each reasoning-gym problem in `range(first, stop)`.

    `description` is the JSON text of the arguments that create the data set.
    """
    pairs = []
    for number in range(first, stop):
        problem = entry(description, number)
        answer = None if problem["answer"] is None else str(problem["answer"])
        pairs.append((str(problem["question"]), answer))
    return pairs


def score(description: str, number: int, answer: str, seconds: float) -> float | None:
    """Score an answer to problem `number` of a reasoning-gym data set in a forked process, which is then killed.

    The score is from 0 to 1. None means that the scorer raised, died, took longer than `seconds`, or gave a value
    outside that range. `description` is the JSON text of the arguments that create the data set.
    """
    generator = dataset(description)
    problem = entry(description, number)
    read_end, write_end = os.pipe()
    child_pid = os.fork()
    if child_pid == 0:
        try:
            os.setsid()
            # The child keeps the pipe as descriptor 0, and closes the others, such as those that lead to the trainer.
            os.dup2(write_end, 0)
            os.closerange(1, 1024)
            sys.stdout = sys.stderr = open(os.devnull, "w")  # noqa: PTH123, SIM115
            os.write(0, repr(float(generator.score_answer(answer, problem))).encode())
        finally:
            os._exit(0)
    os.close(write_end)
    is_readable = bool(select.select([read_end], [], [], seconds)[0])
    written = os.read(read_end, 64) if is_readable else b""
    os.close(read_end)
    for kill in (os.kill, os.killpg):
        with contextlib.suppress(ProcessLookupError):
            kill(child_pid, signal.SIGKILL)
    os.waitpid(child_pid, 0)
    try:
        value = float(written)
    except ValueError:
        return None
    return value if 0 <= value <= 1 else None
