"""Graders that work once and then hang. benchmarks/limits.py times them."""

import asyncio
import contextlib
import ctypes
import functools
import itertools
import os
import re
import subprocess
import time
from concurrent.futures import ProcessPoolExecutor

from oneloop import Example, Task

CALLS = itertools.count()


def is_due():
    """In the second step, on the last rank."""
    return next(CALLS) == 1 and int(os.environ.get("RANK", 0)) == int(os.environ.get("WORLD_SIZE", 1)) - 1


def grades(completions):
    return [float(number % 2) for number in range(len(completions))]


def second_call(hang):
    def grader(completions, **_):
        if is_due():
            hang()
        return grades(completions)

    return grader


@second_call
def sleep():
    time.sleep(1000)


@second_call
def loop():
    while True:
        pass


@second_call
def swallowed():
    while True:
        with contextlib.suppress(BaseException):
            time.sleep(1000)


@second_call
def regex():
    re.match(r"(a+)+$", "a" * 64 + "b")


@second_call
def power():
    eval("9 ** 9 ** 9")


@second_call
def child():
    subprocess.run(["sh", "-c", "sleep 1000 & sleep 1000"], check=False)


@second_call
def native():
    """It holds the GIL, and looks at no signal."""
    sum(range(10**15))


@second_call
def crash():
    ctypes.string_at(0)


async def coroutine(completions, **_):
    if is_due():
        await asyncio.sleep(0)
        time.sleep(1000)
    return grades(completions)


async def coroutine_regex(completions, **_):
    return regex(completions)


pool = functools.cache(ProcessPoolExecutor)


def pooled(completions, **_):
    """It does not hang, but its workers would outlive the run."""
    return list(pool(1).map(len, completions))


class Hanging(Task):
    def examples(self, split):
        return [Example(f"Problem {number}") for number in range(4)] if split == "train" else []

    def score(self, samples):
        return regex(samples)
