"""Cascade attention over a packed sequence on the CPU: all completions of a prompt read its keys in one call.

No key is copied. Attention is computed for one block of keys at a time, and the partial results are merged by their
log-sum-exps, as in FlashAttention. Given the merged output and log-sum-exp, the kernel's backward pass is exact for
each block. It all runs in fp32. packing.py explains packs and segments.

Shapes: Q queries, N packed tokens, H query heads, G key-value heads, D head size.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from oneloop.models.packed.packing import Segment

# The kernels behind SDPA on the CPU. Unlike SDPA, the first also returns the log-sum-exp of each query's scores.
attend_on_cpu = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
_attend_on_cpu_backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward


class KeyBlock(NamedTuple):
    """One call of the kernel: consecutive keys, and all the queries that attend to them.

    The causal mask is aligned top-left, so the queries beyond the number of keys see all keys. If `batch_size` is over
    1, further blocks of the same shape follow directly behind `queries` and `keys`, and run in the same call.
    """

    queries: range
    keys: range
    is_causal: bool
    batch_size: int = 1

    def at_queries(self, tensor: Tensor) -> Tensor:
        """Return a view [batch, heads, queries, ...] of this block's queries in a tensor [queries, heads, ...]."""
        return self._batched_view(tensor, self.queries)

    def at_keys(self, tensor: Tensor) -> Tensor:
        """Return this block's key positions of a tensor [tokens, heads, ...], viewed as [batch, heads, keys, ...]."""
        return self._batched_view(tensor, self.keys)

    def can_batch_with(self, other: "KeyBlock") -> bool:
        """Whether the attention block `other` can join this block's kernel call, as one more entry of its batch.

        It must have the same shape and causality, and its queries and keys must begin where this block's batch ends.
        """
        return (
            self.is_causal == other.is_causal
            and len(self.queries) == len(other.queries)
            and len(self.keys) == len(other.keys)
            and self.queries.start + self.batch_size * len(self.queries) == other.queries.start
            and self.keys.start + self.batch_size * len(self.keys) == other.keys.start
        )

    def _batched_view(self, tensor: Tensor, span: range) -> Tensor:
        """View `batch_size * len(span)` rows of `tensor`, from `span.start` on, as [batch, heads, len(span), ...]."""
        tokens = tensor[span.start : span.start + self.batch_size * len(span)]
        return tokens.unflatten(0, (self.batch_size, -1)).transpose(1, 2)


def blocks_for(segments: Sequence[Segment]) -> list[KeyBlock]:
    """Plan cascade attention over a packed prefix tree, and return the ranges of queries and keys for each kernel call.

    `segments` are the tree's nodes in depth-first order. Each node's keys are paired with its own queries and all of
    its descendants'. Adjacent blocks of the same shape are merged into one batched call.
    """
    # A segment's keys are read by its own queries and its descendants', which follow directly in depth-first order.
    first_query: dict[range, int] = {}
    end_of_queries: dict[range, int] = {}
    num_queries = 0
    for segment in segments:
        first_query[segment.span] = num_queries
        num_queries += segment.queries
        for span in segment.path:
            end_of_queries[span] = num_queries

    blocks: list[KeyBlock] = []
    for segment in segments:
        span = segment.span
        queries = range(first_query[span], end_of_queries[span])
        for block in _blocks_of_segment(segment, queries):
            if not block.keys or not block.queries:
                continue
            if blocks and blocks[-1].can_batch_with(block):
                blocks[-1] = blocks[-1]._replace(batch_size=blocks[-1].batch_size + 1)
            else:
                blocks.append(block)
    return blocks


def _blocks_of_segment(segment: Segment, queries: range) -> list[KeyBlock]:
    """Return the attention blocks for one prefix-tree node's keys: one without a mask, and one with a causal mask.

    `queries` are those of the node and its descendants. The first block has the node's leading tokens that have no
    query, and may be empty. If only the last of several tokens has a query, one block without a mask has all keys.
    """
    span = segment.span
    skipped = len(span) - segment.queries  # Only in the last layer do a segment's first tokens have no query.
    if skipped and segment.queries == 1:  # The segment's last token sees all of its keys.
        return [KeyBlock(queries, span, is_causal=False)]
    return [KeyBlock(queries, span[:skipped], is_causal=False), KeyBlock(queries, span[skipped:], is_causal=True)]


class Cascade(torch.autograd.Function):
    """Attention over the blocks that `blocks_for` returns, with its backward pass."""

    @staticmethod
    def forward(
        ctx: Any,
        query_QHD: Tensor,
        key_NGD: Tensor,
        value_NGD: Tensor,
        blocks: Sequence[KeyBlock],
        scale: float,
        sinks_H: Tensor | None = None,
    ) -> Tensor:
        """Compute attention on the CPU in fp32, one block of keys at a time, and merge the results by log-sum-exp.

        Each of `blocks` pairs a range of keys with the queries that attend to them. `sinks_H` is each head's attention
        sink logit. The output is [queries, heads, head size], in the query's dtype.
        """
        query, key, value = query_QHD.float(), key_NGD.float(), value_NGD.float()
        output_QHD = query.new_zeros(query.shape)
        logsumexp_QH = query.new_full(query.shape[:2], -torch.inf)
        if sinks_H is not None:  # An attention sink is a first partial result, whose output is zero.
            logsumexp_QH[:] = sinks_H
        for block in blocks:
            block_output, block_logsumexp = attend_on_cpu(
                block.at_queries(query),
                block.at_keys(key),
                block.at_keys(value),
                is_causal=block.is_causal,
                scale=scale,
            )
            logsumexp_so_far = block.at_queries(logsumexp_QH)
            block_share = (block_logsumexp - logsumexp_so_far).sigmoid()  # of the softmax over the keys so far
            block.at_queries(output_QHD).lerp_(block_output, block_share[..., None])
            logsumexp_so_far.copy_(torch.logaddexp(logsumexp_so_far, block_logsumexp))
        ctx.save_for_backward(query_QHD, key_NGD, value_NGD, output_QHD, logsumexp_QH)
        ctx.blocks = blocks
        ctx.scale = scale
        ctx.sinks_H = None if sinks_H is None else sinks_H.float().clone()
        return output_QHD.to(query_QHD.dtype)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        """Return the gradients of the queries, keys, values and any sinks, summed over the blocks."""
        grad_output = gradients[0].float()
        query, key, value, output, logsumexp = (tensor.float() for tensor in ctx.saved_tensors)
        grad_query, grad_key, grad_value = torch.zeros_like(query), torch.zeros_like(key), torch.zeros_like(value)
        for block in ctx.blocks:
            block_grad_query, block_grad_key, block_grad_value = _attend_on_cpu_backward(
                block.at_queries(grad_output),
                block.at_queries(query),
                block.at_keys(key),
                block.at_keys(value),
                block.at_queries(output),
                block.at_queries(logsumexp),
                dropout_p=0.0,
                is_causal=block.is_causal,
                scale=ctx.scale,
            )
            block.at_queries(grad_query).add_(block_grad_query)
            block.at_keys(grad_key).add_(block_grad_key)
            block.at_keys(grad_value).add_(block_grad_value)
        grad_sinks_H = None
        if ctx.sinks_H is not None:
            sink_share_QH = (ctx.sinks_H - logsumexp).exp()
            grad_sinks_H = -(sink_share_QH * torch.linalg.vecdot(grad_output, output)).sum(0)
        return grad_query, grad_key, grad_value, None, None, grad_sinks_H
