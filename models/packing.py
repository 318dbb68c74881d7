"""Lay rows end to end without padding, with each distinct prompt once, and the start that all prompts share once.

A pack is made of segments. Each attends to all of its ancestors and causally to itself. Listing a
segment's keys as ancestors-then-self makes that plain causal attention, aligned bottom-right.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

Pair = tuple[Sequence[int], Sequence[int]]  # prompt ids, completion ids
Path = tuple[tuple[int, ...], ...]  # a segment, named by its ancestors' tokens and then its own
MIN_COMMON_START = 16


@dataclass
class Pack:
    """Shapes: N packed tokens, S segments, K gathered keys, T completion tokens."""

    tokens_N: Tensor
    positions_N: Tensor
    picks_T: Tensor  # where each completion token is predicted
    rows: list[Tensor]  # where each row's tokens are, on the CPU
    key_index_K: Tensor
    query_bounds: Tensor  # S + 1 cumulative lengths, int32
    key_bounds: Tensor
    shapes: list[tuple[int, int]]  # each segment's queries and keys; equal shapes are neighbours


def pack(pairs: Sequence[Pair], share_prefix: bool, device: torch.device) -> Pack:
    """A completion's last token predicts nothing, so it is left out."""
    common = common_start([prompt for prompt, _ in pairs]) if share_prefix else 0
    # Without sharing, a row's number keeps it apart from its twins.
    rows = [
        (0, tuple(tuple(part) for part in (prompt[:common], prompt[common:], completion[:-1]) if part))
        if share_prefix
        else (number, ((*prompt, *completion[:-1]),))
        for number, (prompt, completion) in enumerate(pairs)
    ]
    segments = dict.fromkeys((tag, path[: depth + 1]) for tag, path in rows for depth in range(len(path)))
    places: dict[tuple[int, Path], Tensor] = {}
    tokens: list[int] = []
    for tag, path in sorted(segments, key=lambda segment: _shape(segment[1])):
        places[tag, path] = torch.arange(len(tokens), len(tokens) + len(path[-1]))
        tokens += path[-1]

    keys = {(tag, path): torch.cat([places[tag, path[: n + 1]] for n in range(len(path))]) for tag, path in places}
    shapes = [_shape(path) for _, path in places]
    picks = [keys[row][len(prompt) - 1 :] for row, (prompt, _) in zip(rows, pairs, strict=True)]
    return Pack(
        tokens_N=torch.tensor(tokens, device=device),
        positions_N=torch.cat([torch.arange(seen - own, seen) for own, seen in shapes]).to(device),
        picks_T=torch.cat(picks).to(device),
        rows=[keys[row] for row in rows],
        key_index_K=torch.cat(list(keys.values())).to(device),
        query_bounds=_bounds([own for own, _ in shapes], device),
        key_bounds=_bounds([seen for _, seen in shapes], device),
        shapes=shapes,
    )


def common_start(prompts: Sequence[Sequence[int]]) -> int:
    """The length of a system prompt or instructions that all have, if that is worth a segment."""
    pairs = zip(min(map(tuple, prompts)), max(map(tuple, prompts)), strict=False)
    length = sum(1 for _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs))
    return length if length >= MIN_COMMON_START else 0


def _shape(path: Path) -> tuple[int, int]:
    return len(path[-1]), sum(map(len, path))


def _bounds(lengths: Sequence[int], device: torch.device) -> Tensor:
    return torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32, device=device)
