"""Reward functions that vary within a group, whatever a random model writes."""

import itertools
import os
import zlib


def noise(completion_ids, **_):
    return [zlib.crc32(repr(ids).encode()) % 1000 / 1000 for ids in completion_ids]


def only_first_prompt(completion_ids, number, **_):
    """All groups but one have equal rewards, so most ranks get no rows."""
    return [value if n == 0 else 0.35 for value, n in zip(noise(completion_ids), number, strict=True)]


def share_of_even_ids(completion_ids, **_):
    """One that can be learned."""
    return [sum(token % 2 == 0 for token in ids) / len(ids) for ids in completion_ids]


def constant(completions, **_):
    return [0.35] * len(completions)


def raises_on_last_rank(completions, **_):
    if int(os.environ.get("RANK", 0)) == int(os.environ.get("WORLD_SIZE", 1)) - 1:
        raise KeyError("the grader broke")
    return [0.0] * len(completions)


def not_a_number(completions, **_):
    return [float("nan")] * len(completions)


def too_few(completions, **_):
    return [1.0]


def by_prompt(completion_ids, number, **_):
    """Prompt 0 is sometimes right, and the others never are. Wrong samples differ a little, and get feedback."""
    values = [
        float(value > 0.5) if n == 0 else value / 4 for value, n in zip(noise(completion_ids), number, strict=True)
    ]
    return [
        (value, f"Try {len(ids)}." if n == 1 else None)
        for value, ids, n in zip(values, completion_ids, number, strict=True)
    ]


def negative_or_none(completion_ids, number, **_):
    """None for some samples of each prompt, and for all of the first."""
    return [None if n == 0 or value < 0.3 else -value for value, n in zip(noise(completion_ids), number, strict=True)]


CALLS = itertools.count(1)


def outage(completion_ids, **_):
    """`noise`, but for the calls that OUTAGE lists, such as `1:5,6` for the fifth and sixth on rank 1."""
    rank, _, calls = os.environ.get("OUTAGE", ":").partition(":")
    if str(next(CALLS)) in calls.split(",") and rank == os.environ.get("RANK", "0"):
        raise ConnectionError("the grader is down")
    return noise(completion_ids)


def by_trend(trend, **_):
    """The number of the call, times the row's `trend`."""
    call = next(CALLS)
    return [call * sign for sign in trend]


def none(completions, **_):
    return [None] * len(completions)


def step(completions, trainer_state, **_):
    return [trainer_state.global_step] * len(completions)


def equal_after_the_first_step(completion_ids, trainer_state, **_):
    return constant(completion_ids) if trainer_state.global_step else noise(completion_ids)


def raises_in_the_second_step(completions, trainer_state, **_):
    if trainer_state.global_step == 1:
        raise KeyError("the grader broke")
    return constant(completions)


def copies_of_the_prompt(number, **_):
    """How many of this call's samples are of the same row."""
    return [number.count(own) for own in number]


def noisy_and_rising(completion_ids, trainer_state, **_):
    return [trainer_state.global_step + value for value in noise(completion_ids)]
