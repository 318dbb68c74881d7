"""In Gemma 3 an image's tokens see each other, later ones too. Their attention is done again, behind any causal kernel.

Shapes: N packed tokens, K of an image, S that they see, H query heads, G key-value heads, D head size.
"""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from oneloop.models.packed.attention import Attend, PackedAttention
from oneloop.models.packed.packing import Pack, places
from oneloop.models.packed.varlen import AttentionArgs
from oneloop.runtime.ranks import upload


class ImageBlock(NamedTuple):
    size: int
    seen_S: Tensor  # places in the pack, which end with its own


@dataclass
class BidirectionalImageAttention(PackedAttention):
    blocks: Sequence[ImageBlock] = ()

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, rule: AttentionArgs) -> Tensor:
        output = super().__call__(query, key, value, rule)
        return output if self.inner else _mended(output, query, key, value, rule, self.blocks)  # see last_layer.py


def within_images(attend: Attend, rows: Pack) -> Attend:
    blocks = []
    for (*ancestors, own), _ in rows.segments:
        edges = np.flatnonzero(np.diff(rows.tokens[own.start : own.stop] < 0, prepend=False, append=False))
        for start, stop in edges.reshape(-1, 2).tolist():
            blocks.append(ImageBlock(stop - start, upload(places([*ancestors, own[:stop]]), rows.tokens_N.device)))
    if isinstance(attend, PackedAttention):
        return BidirectionalImageAttention(
            **{own.name: getattr(attend, own.name) for own in fields(attend)}, blocks=blocks
        )
    return lambda query, key, value, rule: _mended(attend(query, key, value, rule), query, key, value, rule, blocks)


def _mended(
    output: Tensor, query: Tensor, key: Tensor, value: Tensor, rule: AttentionArgs, blocks: Sequence[ImageBlock]
) -> Tensor:
    """`output` is [1, N, H, D], and the others are [1, H or G, N, D]. A window limits only how far back they see."""
    parts, repeats = [], query.shape[1] // key.shape[1]
    for size, seen_S in blocks:
        mask_KS = None
        if rule.window and rule.window < len(seen_S):
            seen_S = seen_S[-(rule.window + size - 1) :]
            mask_KS = query.new_ones(size, len(seen_S), dtype=torch.bool).triu(len(seen_S) - size - rule.window + 1)
        keys, values = (tensor.index_select(2, seen_S).repeat_interleave(repeats, 1) for tensor in (key, value))
        queries = query.index_select(2, seen_S[-size:])
        parts.append(F.scaled_dot_product_attention(queries, keys, values, mask_KS, scale=rule.scale).transpose(1, 2))
    return output.index_copy(1, torch.cat([seen_S[-size:] for size, seen_S in blocks]), torch.cat(parts, 1))
