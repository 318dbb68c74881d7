"""Lay rows end to end without padding, with each distinct prompt once, and the start that all prompts share once.

A pack is a tree of segments, each right before its descendants. A token attends to all of its segment's ancestors,
and causally to its own segment. An episode's turns lie on one path, which branches where a history was rewritten.
"""

import functools
import itertools
import operator
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from oneloop.records import Ids, Pair, pairs_of
from oneloop.runtime.ranks import upload

Path = tuple[range, ...]  # places in the pack
Extend = Callable[[Path, Sequence[int]], Path]  # adds a segment of these ids behind a path
MIN_COMMON_START = 16


class Segment(NamedTuple):
    path: Path  # where its ancestors' tokens are in the pack, and then its own
    queries: int  # so many of its last tokens attend

    @property
    def seen(self) -> int:
        return sum(map(len, self.path))


class Picked(NamedTuple):
    """The pack as its last layer needs it. Shapes: P tokens whose states are read, I inner ones, N all."""

    picked_P: Tensor
    inner_I: Tensor
    order_N: Tensor  # from the inner tokens and then the picked ones, to the pack's order
    segments: list[Segment]  # with queries at picked tokens only


@dataclass
class Pack:
    """Shapes: N packed tokens, T completion tokens."""

    tokens_N: Tensor
    positions_N: Tensor
    picks_T: Tensor  # where each completion token is predicted
    segments: list[Segment]
    paths: list[Path]  # where each pair's tokens are
    tokens: np.ndarray  # these three are on the host
    positions: np.ndarray
    is_picked_N: np.ndarray

    @functools.cached_property
    def picked(self) -> Picked:
        """In each segment the picked tokens are the last ones, so attention stays causal, aligned bottom-right."""
        picked, inner = np.flatnonzero(self.is_picked_N), np.flatnonzero(~self.is_picked_N)
        indices = (upload(index, self.tokens_N.device) for index in (picked, inner, np.argsort(np.r_[inner, picked])))
        segments = [
            Segment(path, int(self.is_picked_N[path[-1].start : path[-1].stop].sum())) for path, _ in self.segments
        ]
        return Picked(next(indices), next(indices), next(indices), segments)


def pack(rows: Sequence[Ids], share_prefix: bool, device: torch.device) -> Pack:
    """A completion's last token predicts nothing, so it is left out."""
    tokens, segments, pairs = list[int](), list[Segment](), [pair for row in rows for pair in pairs_of(row)]

    def extend(path: Path, ids: Sequence[int]) -> Path:
        if ids:
            path += (range(len(tokens), len(tokens) + len(ids)),)
            tokens.extend(ids)
            segments.append(Segment(path, len(ids)))
        return path

    if has_turns := any(isinstance(row, list) for row in rows):
        paths = [path for own in ([pairs] if share_prefix else map(pairs_of, rows)) for path in _as_trie(own, extend)]
    else:
        paths = _by_prompt(pairs, share_prefix, extend)
    picks = np.concatenate([places(path)[len(prompt) - 1 :] for path, (prompt, _) in zip(paths, pairs, strict=True)])
    is_picked = np.bincount(picks, minlength=len(tokens)) > 0
    for (*_, own), _ in segments if has_turns else ():  # see `Pack.picked`: what lies between two turns goes along
        np.logical_or.accumulate(is_picked[own.start : own.stop], out=is_picked[own.start : own.stop])
    positions = np.concatenate([np.arange(segment.seen - segment.queries, segment.seen) for segment in segments])
    ids = np.array(tokens)
    tokens_N, positions_N, picks_T = (upload(values, device) for values in (ids, positions, picks))
    return Pack(tokens_N, positions_N, picks_T, segments, paths, ids, positions, is_picked)


def _by_prompt(pairs: Sequence[Pair], share_prefix: bool, extend: Extend) -> list[Path]:
    """Three levels: the common start, the prompts, the completions."""
    families: dict[object, dict[tuple[int, ...], list[int]]] = defaultdict(lambda: defaultdict(list))
    for number, (prompt, completion) in enumerate(pairs):
        families[tuple(prompt) if share_prefix else number][tuple(completion[:-1])].append(number)
    prompts = [pairs[next(iter(family.values()))[0]][0] for family in families.values()]
    common = common_start(prompts) if share_prefix and len(prompts) > 1 else 0
    root, paths = extend((), prompts[0][:common]), [Path()] * len(pairs)
    for prompt, family in zip(prompts, families.values(), strict=True):
        shared, own = (prompt[common:], ()) if len(family) > 1 else ((), prompt[common:])
        stem = extend(root, shared)
        for completion in sorted(family, key=len):  # kernels take neighbours of one shape together
            path = extend(stem, (*own, *completion))
            for number in family[completion]:
                paths[number] = path
    return paths


def _as_trie(pairs: Sequence[Pair], extend: Extend) -> list[Path]:
    """A segment ends only where pairs part ways, so a turn that a later one continues ends within a segment."""
    ids, paths = list(map(forwarded, pairs)), [Path()] * len(pairs)
    left = [(Path(), 0, list(range(len(pairs))))]
    while left:
        stem, start, members = left.pop()
        longest = max((ids[number] for number in members), key=len)
        agreed = [(start + shared_length(ids[n][start:], longest[start:]), len(ids[n])) for n in members]
        stop = min((length for length, whole in agreed if length < whole), default=len(longest))
        path, branches = extend(stem, longest[start:stop].tolist()), defaultdict[int, list[int]](list)
        for number in members:
            if len(ids[number]) > stop:
                branches[ids[number][stop]].append(number)
            else:
                paths[number] = (*stem, path[-1][: len(ids[number]) - start])
        left += [(path, stop, branch) for branch in branches.values()]
    return paths


def forwarded(pair: Pair) -> np.ndarray:
    return np.concatenate([np.asarray(part, np.int32) for part in pair])[:-1]


def shared_length(one: np.ndarray, other: np.ndarray) -> int:
    differs = one[: len(other)] != other[: len(one)]
    return int(differs.argmax()) if differs.any() else len(differs)


def added_tokens(pairs: Sequence[Pair]) -> list[int]:
    """How many each turn adds to the one before it. A pack holds no more than their sum."""
    ids = itertools.chain([np.zeros(0)], map(forwarded, pairs))
    return [len(own) - shared_length(before, own) for before, own in itertools.pairwise(ids)]


def stretches(pairs: Sequence[Pair]) -> list[list[Pair]]:
    """The runs of turns in which each prompt goes on from the whole turn before it."""
    runs = [[pairs[0]]]
    for before, pair in itertools.pairwise(pairs):
        if shared_length(written := np.concatenate(before), np.asarray(pair[0])) < len(written):
            runs.append([])
        runs[-1].append(pair)
    return runs


def places(ranges: Sequence[range]) -> np.ndarray:
    return np.concatenate([np.arange(part.start, part.stop) for part in ranges])


def common_start(prompts: Sequence[Sequence[int]]) -> int:
    """The length of a system prompt or instructions that all have, if that is worth a segment."""
    start = prompts[0]
    for prompt in prompts:
        if prompt[: len(start)] != start:
            start = start[: sum(1 for _ in itertools.takewhile(bool, map(operator.eq, start, prompt)))]
    return len(start) if len(start) >= MIN_COMMON_START else 0
