"""Pad a packed micro-batch to one of a few sizes, since a CUDA graph needs tensors of fixed shapes.

packed/packing.py explains packs and segments.

The padding consists of extra segments, which no real token attends to and whose states nobody reads. It must lie
inside segments, since FlashAttention leaves the gradient of keys beyond the last bound unwritten. It is spread evenly
over the extra segments, since the longest segment sets the kernel's grid for all.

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
from oneloop.models.packed.packing import Pack, indices_in
from oneloop.models.packed.varlen import AttentionArgs
from oneloop.runtime.ranks import upload

MOST_SIZES = 4  # A rank keeps graphs for at most this many sizes.
HEADROOM = 1.04  # A new size has this many times the tokens of the pack that it is made for.
LAST_HEADROOM = 1.25  # The last size gets more, so that growing packs seldom need another.
WORTH_A_SIZE = 1.3  # A pack that would be padded to more than this many times its tokens gets a smaller size.
TOKEN_MULTIPLE = 64  # the size of a matmul's tile


class PackSize(NamedTuple):
    """The dimensions of a pack, or those that a CUDA graph pads packs to."""

    tokens: int
    keys: int  # the tokens of each segment and its ancestors, summed over the segments
    segments: int
    longest: int  # the most keys that any segment has

    @staticmethod
    def of(pack: Pack) -> "PackSize":
        """Return a packed sequence's numbers of tokens, attention keys and segments, and the most keys of any segment.

        A segment is a node of the sequence's prefix tree. Its keys are its own tokens and those of its ancestors.
        """
        keys = [segment.num_keys for segment in pack.segments]
        return PackSize(len(pack.tokens), sum(keys), len(keys), max(keys))

    def with_room(self, headroom: float) -> "PackSize":
        """Return a larger size to pad packed sequences to, so that one CUDA graph serves this one and similar ones.

        The tokens grow by at least the factor `headroom`, and are rounded up to a multiple of 64. The numbers of
        attention keys and of segments (subsequences) cost little, and get more room.
        """
        spare_segments = 8 + self.segments // 2
        tokens = _round_up(max(headroom * self.tokens, self.tokens + spare_segments), TOKEN_MULTIPLE)
        keys = _round_up(1.5 * self.keys * tokens / self.tokens, TOKEN_MULTIPLE)
        longest = _round_up(2 * max(self.longest, keys / (self.segments + spare_segments)), TOKEN_MULTIPLE)
        return PackSize(tokens, keys, self.segments + spare_segments, longest)

    def holds(self, pack: "PackSize") -> bool:
        """Whether a packed sequence of the size `pack` can be padded to exactly this size, as a CUDA graph needs.

        The padding takes at least one extra segment (subsequence), so a size does not hold itself.
        """
        spare_segments = self.segments - pack.segments
        spare_tokens = self.tokens - pack.tokens
        spare_keys = self.keys - pack.keys
        # Each segment of padding needs a query, at least as many keys as queries, and at most `longest` keys.
        can_spread = 0 < spare_segments <= spare_tokens <= spare_keys <= spare_segments * self.longest
        return can_spread and pack.longest <= self.longest


def smallest_for(pack: PackSize, sizes: Iterable[PackSize]) -> PackSize | None:
    """Return the smallest of `sizes` that a packed sequence of the size `pack` can be padded to, or None."""
    return min((size for size in sizes if size.holds(pack)), default=None)


class GraphSizes:
    """Chooses the sizes to capture graphs for. It adds them as packs arrive, since samples' lengths are not known."""

    def __init__(self, most_tokens: int) -> None:
        """Start with no CUDA graph sizes. None will be added for a packed sequence of over `most_tokens` tokens."""
        self.most_tokens = most_tokens
        self.known: list[PackSize] = []

    def choose(self, pack: PackSize) -> PackSize | None:
        """Return the CUDA graph size to pad a packed sequence of the size `pack` to, or None to run without a graph.

        A known size is reused if it wastes little. Otherwise a new size is added to `self.known`, unless the sequence
        is too large for a graph. Once that list is full, only a size larger than all others is added, and replaces the
        smallest.
        """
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


class PaddedPack(NamedTuple):
    """A padded pack as the input tensors of a CUDA graph. Nothing else differs between two packs of one size."""

    tokens_N: Tensor
    positions_N: Tensor
    key_index_K: Tensor
    query_bounds: Tensor  # S + 1 cumulative lengths, int32
    key_bounds: Tensor


def pad(pack: Pack | None, size: PackSize, device: torch.device) -> PaddedPack:
    """Pad a packed sequence to exactly `size`, and return it as the input tensors of a CUDA graph, on `device`.

    They are the token ids, the positions, the indices of the keys to gather, and the cumulative lengths of queries and
    keys. The padding forms extra subsequences that no real token attends to. If `pack` is None, all of it is padding.
    """
    if pack:
        segments, tokens, positions = pack.segments, pack.tokens, pack.positions
        key_index = indices_in([span for segment in segments for span in segment.path])
    else:
        segments = []
        tokens = positions = key_index = np.zeros(0, np.int64)
    spare_segments = size.segments - len(segments)
    spare_tokens = size.tokens - len(tokens)
    spare_keys = size.keys - len(key_index)

    def padded_bounds(lengths: list[int], spare: int) -> np.ndarray:
        padding_lengths = np.full(spare_segments, spare // spare_segments)
        padding_lengths[: spare % spare_segments] += 1
        return np.cumsum([0, *lengths, *padding_lengths], dtype=np.int32)

    padding_keys = len(tokens) + np.arange(spare_keys) % spare_tokens  # They cycle through the padding tokens.
    return PaddedPack(
        tokens_N=upload(np.pad(tokens, (0, spare_tokens)), device),
        positions_N=upload(np.pad(positions, (0, spare_tokens)), device),
        key_index_K=upload(np.concatenate([key_index, padding_keys]), device),
        query_bounds=upload(padded_bounds([segment.queries for segment in segments], spare_tokens), device),
        key_bounds=upload(padded_bounds([segment.num_keys for segment in segments], spare_keys), device),
    )


@dataclass
class FixedShapeAttention:
    """Attention over a padded pack. It reads nothing on the host, so it can be compiled and captured with its layer."""

    batch: varlen.VarlenBatch
    backend: str
    regathers_keys: bool  # whether the backward pass gathers keys and values again: see `varlen.attend`

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, args: AttentionArgs) -> Tensor:
        """Compute one layer's varlen attention over a packed sequence padded to fixed shapes, as a CUDA graph needs.

        The inputs are [1, heads, tokens, head size], and the output is [1, tokens, heads, head size].
        """
        query, key, value = (tensor.squeeze(0).transpose(0, 1) for tensor in (query, key, value))
        kernel = varlen.kernel_for(self.backend, query)
        if kernel is varlen.sdpa:  # That kernel splits the pack by lengths that it has from the host.
            kernel = varlen.sdpa_under_one_mask
        return varlen.attend(kernel, [self.batch], query, key, value, args, self.regathers_keys).unsqueeze(0)


def _round_up(value: float, multiple: int) -> int:
    return multiple * math.ceil(value / multiple)
