"""Bidirectional attention among the tokens of one image, as in Gemma 3.

Any causal attention kernel runs first. The output at each image's tokens is then computed again, without causality.

Shapes: N packed tokens, K tokens of an image, S tokens that they attend to, H query heads, G key-value heads,
D head size.
"""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from oneloop.models.packed.attention import Attend, PackedAttention
from oneloop.models.packed.packing import Pack, indices_in
from oneloop.models.packed.varlen import AttentionArgs
from oneloop.runtime.ranks import upload


class ImageBlock(NamedTuple):
    """One image's run of tokens in a packed sequence."""

    num_tokens: int  # K
    visible_S: Tensor  # the indices of all tokens that the image attends to. The last K are the image's own.


@dataclass
class BidirectionalImageAttention(PackedAttention):
    """A `PackedAttention` in which each image's tokens also attend to the later tokens of the same image."""

    blocks: Sequence[ImageBlock] = ()

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, args: AttentionArgs) -> Tensor:
        """Compute one layer's causal attention over the packed sequence, then redo each image's tokens bidirectionally.

        The output is [1, queries, heads, head size]. The second step is left out if the last layer runs only on the
        tokens that predict a completion token.
        """
        output = super().__call__(query, key, value, args)
        if (
            self.inner_keys_and_values
        ):  # In the last layer, only the tokens that predict a completion token have queries.
            return output
        return _recompute_image_tokens(output, query, key, value, args, self.blocks)


def with_bidirectional_images(attend: Attend, packed: Pack) -> Attend:
    """Wrap a causal attention function for this packed sequence, so that it is bidirectional within each image."""
    blocks = _find_image_blocks(packed)
    if isinstance(attend, PackedAttention):  # The last layer skips tokens only for an instance of this class.
        field_values = {field.name: getattr(attend, field.name) for field in fields(attend)}
        return BidirectionalImageAttention(**field_values, blocks=blocks)

    def attend_bidirectionally(query: Tensor, key: Tensor, value: Tensor, args: AttentionArgs) -> Tensor:
        return _recompute_image_tokens(attend(query, key, value, args), query, key, value, args, blocks)

    return attend_bidirectionally


def _find_image_blocks(packed: Pack) -> list[ImageBlock]:
    """For each image in the packed sequence, return its number of tokens and the indices of all tokens it attends to.

    An image is a stretch of consecutive negative ids. It attends to the earlier tokens of its sample, and to all its
    own.
    """
    blocks = []
    for segment in packed.segments:
        *ancestors, span = segment.path
        is_image = packed.tokens[span.start : span.stop] < 0
        edges = np.flatnonzero(np.diff(is_image, prepend=False, append=False))  # Starts and stops alternate.
        for start, stop in edges.reshape(-1, 2).tolist():
            visible = indices_in([*ancestors, span[:stop]])
            blocks.append(ImageBlock(stop - start, upload(visible, packed.tokens_N.device)))
    return blocks


def _recompute_image_tokens(
    output: Tensor, query: Tensor, key: Tensor, value: Tensor, args: AttentionArgs, blocks: Sequence[ImageBlock]
) -> Tensor:
    """Return a copy of the causal attention's `output`, in which each image's tokens have bidirectional attention.

    Each of `blocks` has one image's number of tokens, and the indices of all tokens that it attends to. `output` is [1,
    tokens, heads, head size], and the other tensors are [1, heads, tokens, head size]. A sliding window limits only how
    far back a token attends.
    """
    queries_per_kv_head = query.shape[1] // key.shape[1]
    image_indices = []
    image_outputs = []
    for num_tokens, visible_S in blocks:
        mask_KS = None
        if args.window and args.window < len(visible_S):
            visible_S = visible_S[-(args.window + num_tokens - 1) :]
            first_visible = len(visible_S) - num_tokens - args.window + 1  # for the image's first token
            mask_KS = query.new_ones(num_tokens, len(visible_S), dtype=torch.bool).triu(first_visible)
        image_K = visible_S[-num_tokens:]
        keys = key.index_select(2, visible_S).repeat_interleave(queries_per_kv_head, 1)
        values = value.index_select(2, visible_S).repeat_interleave(queries_per_kv_head, 1)
        queries = query.index_select(2, image_K)
        image_output = F.scaled_dot_product_attention(queries, keys, values, mask_KS, scale=args.scale)
        image_indices.append(image_K)
        image_outputs.append(image_output.transpose(1, 2))
    return output.index_copy(1, torch.cat(image_indices), torch.cat(image_outputs, 1))
