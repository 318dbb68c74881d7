"""What runs in the sandbox for the task `reasoning_gym`. It is loaded as text, and imports nothing of oneloop.

Some scorers evaluate the model's answer as Python, so each answer is scored in a process of its own.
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


def serve(what: str, *arguments: Any) -> Any:
    return {"start": start, "problems": problems, "score": score}[what](*arguments)  # type: ignore[operator]


def start(folders: list[str]) -> list[str]:
    """Returns the names of the data sets."""
    sys.path += folders
    os.environ.update(OPENBLAS_NUM_THREADS="1", OMP_NUM_THREADS="1")
    from reasoning_gym.factory import DATASETS

    return list(DATASETS)


@functools.cache
def dataset(description: str) -> Any:
    from reasoning_gym import create_dataset

    random.seed(description)
    return create_dataset(**json.loads(description))


@functools.cache
def entry(description: str, number: int) -> dict[str, Any]:
    generator = dataset(description)
    random.seed(f"{description} {number}")  # some draw from the global generator
    return generator[number]


def problems(description: str, first: int, stop: int) -> list[tuple[str, str | None]]:
    entries = (entry(description, number) for number in range(first, stop))
    return [(str(own["question"]), None if own["answer"] is None else str(own["answer"])) for own in entries]


def score(description: str, number: int, answer: str, seconds: float) -> float | None:
    """None if the scorer raised, died or was late."""
    generator, problem, (ours, theirs) = dataset(description), entry(description, number), os.pipe()
    if not (child := os.fork()):
        try:
            os.setsid()
            os.dup2(theirs, 0)
            os.closerange(1, 1024)
            sys.stdout = sys.stderr = open(os.devnull, "w")  # noqa: PTH123, SIM115
            os.write(0, repr(float(generator.score_answer(answer, problem))).encode())
        finally:
            os._exit(0)
    os.close(theirs)
    written = os.read(ours, 64) if select.select([ours], [], [], seconds)[0] else b""
    os.close(ours)
    for kill in (os.kill, os.killpg):
        with contextlib.suppress(ProcessLookupError):
            kill(child, signal.SIGKILL)
    os.waitpid(child, 0)
    with contextlib.suppress(ValueError):
        return value if 0 <= (value := float(written)) <= 1 else None
    return None
