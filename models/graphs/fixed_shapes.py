"""Pad a pack to one of a few sizes, so that a pass takes all that it needs to know from tensors of fixed shapes.

The padding is segments like any other, which no real token attends to and whose states nobody reads. It must lie
inside segments, since FlashAttention leaves the gradient of keys beyond the last bound unwritten. It is spread evenly
over the spare segments, since the longest segment sets the kernel's grid for all.

Shapes: N tokens, K gathered keys, S segments. All three include the padding.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from oneloop.models.packed import varlen
from oneloop.models.packed.packing import Pack, places
from oneloop.models.packed.varlen import AttentionArgs
from oneloop.runtime.ranks import upload

MOST_SIZES = 4  # at a time, on each rank
HEADROOM = 1.04  # a new size's tokens, over those of the pack that calls for it
LAST_HEADROOM = 1.25  # once the sizes are used up, growing packs should seldom call for another
WORTH_A_SIZE = 1.3  # a pack that would be padded to more than so many times its tokens gets a smaller size
TOKEN_MULTIPLE = 64  # a tile of the matmuls


class PackSize(NamedTuple):
    tokens: int
    keys: int  # each segment's ancestors and itself, summed over the segments
    segments: int
    longest: int  # no segment has more keys

    @staticmethod
    def of(pack: Pack) -> "PackSize":
        keys = [segment.seen for segment in pack.segments]
        return PackSize(len(pack.tokens), sum(keys), len(keys), max(keys))

    def with_room(self, headroom: float) -> "PackSize":
        """A size for this pack and others like it. Spare keys and segments cost little, so those get more room."""
        spare_segments = 8 + self.segments // 2
        tokens = _round_up(max(headroom * self.tokens, self.tokens + spare_segments), TOKEN_MULTIPLE)
        keys = _round_up(1.5 * self.keys * tokens / self.tokens, TOKEN_MULTIPLE)
        longest = _round_up(2 * max(self.longest, keys / (self.segments + spare_segments)), TOKEN_MULTIPLE)
        return PackSize(tokens, keys, self.segments + spare_segments, longest)

    def holds(self, pack: "PackSize") -> bool:
        """Each spare segment needs a query, and at least as many keys as queries."""
        spare_segments = self.segments - pack.segments
        spare_tokens, spare_keys = self.tokens - pack.tokens, self.keys - pack.keys
        can_spread = 0 < spare_segments <= spare_tokens <= spare_keys <= spare_segments * self.longest
        return can_spread and pack.longest <= self.longest


def smallest_for(pack: PackSize, sizes: Iterable[PackSize]) -> PackSize | None:
    return min((size for size in sizes if size.holds(pack)), default=None)


class Sizes:
    """The sizes of a phase. They follow the packs as those come, since nobody knows how long samples will be."""

    def __init__(self, most_tokens: int) -> None:
        self.most_tokens, self.known = most_tokens, list[PackSize]()

    def choose(self, pack: PackSize) -> PackSize | None:
        """A known size if it wastes little, or else a new one. None if the pack cannot have a size."""
        best = smallest_for(pack, self.known)
        if pack.tokens > self.most_tokens or pack.keys > varlen.KEYS_PER_CALL:
            return best
        is_last = len(self.known) >= MOST_SIZES - 1
        headroom = min(LAST_HEADROOM if is_last else HEADROOM, self.most_tokens / pack.tokens)
        new = pack.with_room(headroom)
        if best and (is_last or best.tokens <= max(new.tokens, WORTH_A_SIZE * pack.tokens)):
            return best
        if len(self.known) == MOST_SIZES:
            # Only a larger size replaces another, so that packs of many shapes cannot cause captures without end.
            if new.tokens <= max(self.known).tokens:
                return None
            self.known.remove(min(self.known))
        self.known.append(new)
        return new


class Padded(NamedTuple):
    """All that differs between two packs of one size."""

    tokens_N: Tensor
    positions_N: Tensor
    key_index_K: Tensor
    query_bounds: Tensor  # S + 1 cumulative lengths, int32
    key_bounds: Tensor


def pad(pack: Pack | None, size: PackSize, device: torch.device) -> Padded:
    """The pack's tokens keep their places. Without a pack, all is padding."""
    segments = pack.segments if pack else []
    nothing = np.zeros(0, np.int64)
    tokens, positions = (pack.tokens, pack.positions) if pack else (nothing, nothing)
    key_index = places([part for segment in segments for part in segment.path]) if pack else nothing
    spare_segments = size.segments - len(segments)
    spare_tokens, spare_keys = size.tokens - len(tokens), size.keys - len(key_index)

    def bounds(lengths: list[int], spare: int) -> np.ndarray:
        spread = spare // spare_segments + (np.arange(spare_segments) < spare % spare_segments)
        return np.cumsum([0, *lengths, *spread], dtype=np.int32)

    arrays = (
        np.pad(tokens, (0, spare_tokens)),
        np.pad(positions, (0, spare_tokens)),
        np.concatenate([key_index, len(tokens) + np.arange(spare_keys) % spare_tokens]),
        bounds([segment.queries for segment in segments], spare_tokens),
        bounds([segment.seen for segment in segments], spare_keys),
    )
    return Padded(*(upload(array, device) for array in arrays))


@dataclass
class FixedShapeAttention:
    """An `Attend` that reads nothing on the host, so that it can be compiled with its layer, and captured."""

    call: varlen.VarlenBatch
    backend: str
    lean: bool  # see `varlen.attend`

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, rule: AttentionArgs) -> Tensor:
        query, key, value = (tensor.squeeze(0).transpose(0, 1) for tensor in (query, key, value))
        kernel = varlen.kernel_for(self.backend, query)
        if kernel is varlen.sdpa:  # it cuts the pack by lengths that it has from the host
            kernel = varlen.sdpa_under_one_mask
        return varlen.attend(kernel, [self.call], query, key, value, rule, self.lean).unsqueeze(0)


def _round_up(value: float, multiple: int) -> int:
    return multiple * math.ceil(value / multiple)
