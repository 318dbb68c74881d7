"""Lay rows end to end without padding, with each distinct prompt once, and the start that all prompts share once.

A pack is a tree of segments, each right before its descendants. A token attends to all of its segment's ancestors,
and causally to its own segment.
"""

import functools
import itertools
import operator
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from oneloop.runtime.device import upload

Pair = tuple[Sequence[int], Sequence[int]]  # prompt ids, completion ids
MIN_COMMON_START = 16


class Segment(NamedTuple):
    path: tuple[range, ...]  # where its ancestors' tokens are in the pack, and then its own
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
    paths: list[tuple[range, ...]]  # where each row's tokens are
    positions: np.ndarray  # these two are on the host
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


def pack(pairs: Sequence[Pair], share_prefix: bool, device: torch.device) -> Pack:
    """A completion's last token predicts nothing, so it is left out."""
    families: dict[object, dict[tuple[int, ...], list[int]]] = defaultdict(lambda: defaultdict(list))
    for number, (prompt, completion) in enumerate(pairs):
        families[tuple(prompt) if share_prefix else number][tuple(completion[:-1])].append(number)
    prompts = [pairs[next(iter(family.values()))[0]][0] for family in families.values()]
    common = common_start(prompts) if share_prefix and len(prompts) > 1 else 0
    tokens, segments = list[int](), list[Segment]()

    def extend(path: tuple[range, ...], ids: Sequence[int]) -> tuple[range, ...]:
        if ids:
            path += (range(len(tokens), len(tokens) + len(ids)),)
            tokens.extend(ids)
            segments.append(Segment(path, len(ids)))
        return path

    root, paths = extend((), prompts[0][:common]), [tuple[range, ...]()] * len(pairs)
    for prompt, family in zip(prompts, families.values(), strict=True):
        shared, own = (prompt[common:], ()) if len(family) > 1 else ((), prompt[common:])
        stem = extend(root, shared)
        for completion in sorted(family, key=len):  # kernels take neighbours of one shape together
            path = extend(stem, (*own, *completion))
            for number in family[completion]:
                paths[number] = path

    picks = np.concatenate([places(path)[len(prompt) - 1 :] for path, (prompt, _) in zip(paths, pairs, strict=True)])
    positions = np.concatenate([np.arange(segment.seen - segment.queries, segment.seen) for segment in segments])
    tokens_N, positions_N, picks_T = (upload(values, device) for values in (np.array(tokens), positions, picks))
    return Pack(
        tokens_N, positions_N, picks_T, segments, paths, positions, np.bincount(picks, minlength=len(tokens)) > 0
    )


def places(ranges: Sequence[range]) -> np.ndarray:
    return np.concatenate([np.arange(part.start, part.stop) for part in ranges])


def common_start(prompts: Sequence[Sequence[int]]) -> int:
    """The length of a system prompt or instructions that all have, if that is worth a segment."""
    start = prompts[0]
    for prompt in prompts:
        if prompt[: len(start)] != start:
            start = start[: sum(1 for _ in itertools.takewhile(bool, map(operator.eq, start, prompt)))]
    return len(start) if len(start) >= MIN_COMMON_START else 0
