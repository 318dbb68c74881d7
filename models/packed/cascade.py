"""Attention over a tree of segments on the CPU, with no key copied: all who see a segment's keys read them at once.

Each block of keys gives a partial result, and these are merged by their log-sum-exps. Given the merged ones, the
kernel's backward pass is exact for each block. It all runs in fp32.

Shapes: Q queries, N packed tokens, H query heads, G key-value heads, D head size.
"""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from oneloop.models.packed.packing import Segment

attend_on_cpu = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu  # gives the log-sum-exps too


class KeyBlock(NamedTuple):
    """`repeats` neighbours of one shape. A causal one aligns top-left, so the queries past its keys see them all."""

    queries: range
    keys: range
    is_causal: bool
    repeats: int = 1

    def cut(self, tensor: Tensor, span: range) -> Tensor:
        """[tokens, heads, ...] to [repeats, heads, length, ...]"""
        rows = tensor[span.start : span.start + self.repeats * len(span)]
        return rows.unflatten(0, (self.repeats, -1)).transpose(1, 2)

    def is_followed_by(self, other: "KeyBlock") -> bool:
        spans = (self.queries, other.queries), (self.keys, other.keys)
        is_next = all(len(a) == len(b) and a.start + self.repeats * len(a) == b.start for a, b in spans)
        return is_next and self.is_causal == other.is_causal


def blocks_for(segments: Sequence[Segment]) -> list[KeyBlock]:
    bounds = [0, *itertools.accumulate(segment.queries for segment in segments)]
    ends = {part: end for segment, end in zip(segments, bounds[1:], strict=True) for part in segment.path}
    blocks: list[KeyBlock] = []
    for ((*_, own), count), start in zip(segments, bounds, strict=False):
        queries, before = range(start, ends[own]), len(own) - count  # its descendants' queries follow its own
        parts = [(own, False)] if count == 1 and before else [(own[:before], False), (own[before:], True)]
        for block in (KeyBlock(queries, keys, is_causal) for keys, is_causal in parts if keys and queries):
            if blocks and blocks[-1].is_followed_by(block):
                blocks[-1] = blocks[-1]._replace(repeats=blocks[-1].repeats + 1)
            else:
                blocks.append(block)
    return blocks


class Cascade(torch.autograd.Function):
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
        query, key, value = query_QHD.float(), key_NGD.float(), value_NGD.float()
        output_QHD, total_QH = query.new_zeros(query.shape), query.new_full(query.shape[:2], -torch.inf)
        if sinks_H is not None:  # a first partial result, whose output is zero
            total_QH[:] = sinks_H
        for block in blocks:
            inputs = block.cut(query, block.queries), block.cut(key, block.keys), block.cut(value, block.keys)
            part, own = attend_on_cpu(*inputs, is_causal=block.is_causal, scale=scale)
            total = block.cut(total_QH, block.queries)
            block.cut(output_QHD, block.queries).lerp_(part, (own - total).sigmoid()[..., None])
            total.copy_(torch.logaddexp(total, own))
        ctx.save_for_backward(query_QHD, key_NGD, value_NGD, output_QHD, total_QH)
        ctx.blocks, ctx.scale, ctx.sinks_H = blocks, scale, None if sinks_H is None else sinks_H.float().clone()
        return output_QHD.to(query_QHD.dtype)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        gradient, query, key, value, output, total = (tensor.float() for tensor in (*gradients, *ctx.saved_tensors))
        sums = [torch.zeros_like(tensor) for tensor in (query, key, value)]
        for block in ctx.blocks:
            spans = block.queries, block.queries, block.keys, block.keys, block.queries, block.queries
            inputs = map(block.cut, (gradient, query, key, value, output, total), spans)
            parts = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward(
                *inputs, 0.0, block.is_causal, scale=ctx.scale
            )
            for whole, span, part in zip(sums, spans[1:4], parts, strict=True):
                block.cut(whole, span).add_(part)
        if ctx.sinks_H is None:
            return *sums, None, None, None
        return *sums, None, None, -((ctx.sinks_H - total).exp() * torch.linalg.vecdot(gradient, output)).sum(0)
