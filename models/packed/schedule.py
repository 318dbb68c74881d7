"""Divide a step's rows among ranks and micro-batches, by the tokens that each would forward.

A family is the rows of one prompt. A bundle is all or part of one, and pays for that prompt once.
"""

import heapq
import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from oneloop.models.packed.packing import added_tokens, common_start, stretches
from oneloop.records import Ids, Pair

WORTH_A_SPLIT = 0.95  # of the busiest rank's load, once no rank is idle


class Family(NamedTuple):
    prompt: int  # tokens behind the start that all prompts share
    rows: list[int]
    lengths: list[int]


class Bundle(NamedTuple):
    tokens: int
    rows: list[int]


def schedule(ids: Sequence[Ids], ranks: int, budget: int, share_prefix: bool, padded: bool) -> list[list[list[int]]]:
    """Deal rows out as [round][rank][row numbers], with about equal tokens on each rank.

    A micro-batch stays within `budget` tokens unless one row alone is over it. A prompt's rows stay together unless
    they are over it, or a rank would have to wait for them. Every rank has every round, some perhaps empty.
    """
    if not ids:
        return []
    pairs = [_of_its_size(row, budget, padded) if isinstance(row, list) else row for row in ids]
    members = _by_prompt([prompt for prompt, _ in pairs]) if share_prefix else [[row] for row in range(len(pairs))]
    start = common_start([pairs[rows[0]][0] for rows in members]) if share_prefix else 0
    families = [
        Family(len(pairs[rows[0]][0]) - start, rows, [len(pairs[row][1]) - 1 for row in rows]) for rows in members
    ]
    room = budget - start  # each micro-batch pays for the common start once
    batches = [_padded(own, room) if padded else _packed(own, room) for own in _per_rank(families, ranks, room)]
    batches += [[]] * (ranks - len(batches))
    return [[batch or [] for batch in one_round] for one_round in itertools.zip_longest(*batches)]


def _of_its_size(turns: list[Pair], budget: int, padded: bool) -> Pair:
    """A stand-in for an episode, with its first prompt. One that takes several padded rows fills a micro-batch."""
    prompt, tokens = np.asarray(turns[0][0]).tolist(), sum(added_tokens(turns))
    if padded and len(stretches(turns)) > 1:
        tokens = max(tokens, budget)
    return prompt, range(tokens - len(prompt) + 1)


def _by_prompt(prompts: Sequence[Sequence[int]]) -> list[list[int]]:
    """A prompt is read whole once for neighbours that share it, and not at all if a few tokens set it apart."""
    runs = [list(run) for _, run in itertools.groupby(range(len(prompts)), key=lambda row: id(prompts[row]))]
    sketches = [(len(prompts[rows[0]]), *prompts[rows[0]][::-64]) for rows in runs]
    counts, members = Counter(sketches), defaultdict[object, list[int]](list)
    for rows, sketch in zip(runs, sketches, strict=True):
        members[tuple(prompts[rows[0]]) if counts[sketch] > 1 else rows[0]] += rows
    return list(members.values())


def _per_rank(families: Sequence[Family], ranks: int, room: int) -> list[list[Bundle]]:
    """Families are split as the budget demands, then until no rank is idle, then while that evens the loads."""
    split = [_split(family, 1, room) for family in families]
    best, least = list[list[Bundle]](), math.inf
    count = sum(map(len, split))
    for wanted in (ranks, *(ranks * (count // ranks + more) for more in (1, 2))):
        _split_largest(families, split, wanted, room)
        bundles = [bundle for parts in split for bundle in parts]
        dealt = [[bundles[n] for n in own] for own in _deal([bundle.tokens for bundle in bundles], ranks, math.inf)]
        loads = [sum(bundle.tokens for bundle in own) for own in dealt]
        if max(loads) < WORTH_A_SPLIT * least:
            best, least = dealt, max(loads)
        if sum(loads) / ranks >= WORTH_A_SPLIT * least:  # splitting only adds to the sum
            break
    return best


def _split_largest(families: Sequence[Family], split: list[list[Bundle]], wanted: int, room: int) -> None:
    """Cut the family with the largest bundle into one more, in place, until there are `wanted` bundles."""
    count = sum(map(len, split))
    largest = [(-max(parts).tokens, number) for number, parts in enumerate(split) if count < wanted]
    heapq.heapify(largest)
    while largest and count < wanted:
        _, number = heapq.heappop(largest)
        if (had := len(split[number])) < len(families[number].rows):
            split[number] = _split(families[number], had + 1, room)
            count += len(split[number]) - had
            heapq.heappush(largest, (-max(split[number]).tokens, number))


def _split(family: Family, parts: int, room: int) -> list[Bundle]:
    if parts == 1 and (tokens := family.prompt + sum(family.lengths)) <= room:
        return [Bundle(tokens, family.rows)]
    return [
        Bundle(family.prompt + sum(family.lengths[n] for n in own), [family.rows[n] for n in sorted(own)])
        for own in _deal(family.lengths, parts, room - family.prompt)
    ]


def _packed(bundles: Sequence[Bundle], room: int) -> list[list[int]]:
    batches = _deal([bundle.tokens for bundle in bundles], 1, room)
    return [[row for number in batch for row in bundles[number].rows] for batch in batches]


def _padded(bundles: Sequence[Bundle], room: int) -> list[list[int]]:
    """Each bundle is one row. They come longest first, and every row is as wide as its micro-batch's first."""
    batches, left = [], iter(bundles)
    for first in left:
        others = itertools.islice(left, max(0, room // first.tokens - 1))
        batches.append([row for bundle in (first, *others) for row in bundle.rows])
    return batches


def _deal(sizes: Sequence[int], least: int, capacity: float) -> list[list[int]]:
    """Largest first, each to the emptiest of at least so many bins, or to a new one. No bin stays empty."""
    bins: list[list[int]] = [[] for _ in range(min(len(sizes), max(least, math.ceil(sum(sizes) / max(capacity, 1)))))]
    emptiest = [(0, 0, place) for place in range(len(bins))]  # load, items, place
    for number in sorted(range(len(sizes)), key=sizes.__getitem__, reverse=True):
        load, items, place = emptiest[0]
        if items and load + sizes[number] > capacity:
            heapq.heappush(emptiest, (sizes[number], 1, len(bins)))
            bins.append([number])
        else:
            heapq.heapreplace(emptiest, (load + sizes[number], items + 1, place))
            bins[place].append(number)
    return bins
