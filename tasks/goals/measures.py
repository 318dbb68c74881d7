"""The judge's numbers: win rates with their intervals, and the measures that need no model."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np

from oneloop.runtime.ranks import derive_seed
from oneloop.tasks.goals.arms import Item
from oneloop.tasks.goals.prompts import words
from oneloop.tasks.goals.rendering import goals_in

ECHOED_SHARE = 0.8
NGRAM, REPEATED_SHARE, MIN_WORDS = 8, 0.6, 80
POINTS = {1: 1.0, 2: 0.0, 3: 0.5, 4: 0.5}  # of the reply that is shown first
STRATA: dict[str, Callable[[Item], bool]] = {
    "turns 1-2": lambda item: item.turn <= 2,
    "turns 3-4": lambda item: 3 <= item.turn <= 4,
    "turns 5+": lambda item: item.turn >= 5,
    "within the prompt limit": lambda item: not item.is_long,
    "over the prompt limit": lambda item: item.is_long,
}


class Judged(NamedTuple):
    """An item's verdicts with the pair's first arm shown first, and shown second."""

    item: Item
    forward: int | None
    backward: int | None


def pair_summary(judged: Sequence[Judged], resamples: int, seed: int) -> dict[str, Any]:
    """An item with one unreadable verdict is left out whole, since the other would carry the judge's bias."""
    scored = [(item, POINTS[there], 1 - POINTS[back]) for item, there, back in judged if there and back]

    def rate(belongs: Callable[[Item], bool]) -> dict[str, Any]:
        points = [(item.conversation.id, (one + other) / 2) for item, one, other in scored if belongs(item)]
        return win_rate(points, resamples, seed)

    return rate(lambda item: True) | {
        "unreadable": len(judged) - len(scored),
        "order_flips": fmean(one != other for _, one, other in scored) if scored else None,
        "ties": fmean(points == 0.5 for _, *both in scored for points in both) if scored else None,
        "strata": {name: stratum for name, belongs in STRATA.items() if (stratum := rate(belongs))["items"]},
    }


def win_rate(points: Sequence[tuple[str, float]], resamples: int, seed: int) -> dict[str, Any]:
    """The mean over items, with a 95% percentile interval from resampling whole conversations, given two or more."""
    by_conversation = defaultdict(list)
    for name, value in points:
        by_conversation[name].append(value)
    interval = None
    if (count := len(by_conversation)) > 1:
        sums, sizes = np.array([(sum(values), len(values)) for values in by_conversation.values()]).T
        draws = np.random.default_rng(derive_seed(seed, "bootstrap")).integers(count, size=(resamples, count))
        interval = np.quantile(sums[draws].sum(1) / sizes[draws].sum(1), [0.025, 0.975]).tolist()
    return {"win_rate": fmean(v for _, v in points) if points else None, "interval": interval, "items": len(points)}


def reply_summary(items: Sequence[Item], replies: Sequence[str]) -> dict[str, float | None]:
    """Every arm's echo is of the real context, so the base arm shows how much of it is only the topic."""
    echoes = [goal_echo(item.context, reply) for item, reply in zip(items, replies, strict=True)]
    measurable = [echo for echo in echoes if echo is not None]
    return {
        "words": fmean(len(words(reply)) for reply in replies),
        "goal_echo": fmean(measurable) if measurable else None,
        "degenerate": fmean(map(is_degenerate, replies)),
    }


def goal_echo(context: str, reply: str) -> float | None:
    """The share of the context's bullets that have most of their words in the reply."""
    said, goals = set(words(reply)), [set(parts) for parts in map(words, goals_in(context)) if parts]
    return fmean(len(goal & said) / len(goal) >= ECHOED_SHARE for goal in goals) if goals else None


def is_degenerate(reply: str) -> bool:
    parts = words(reply)
    ngrams = [tuple(parts[start : start + NGRAM]) for start in range(len(parts) - NGRAM + 1)]
    return len(parts) >= MIN_WORDS and 1 - len(set(ngrams)) / len(ngrams) > REPEATED_SHARE
