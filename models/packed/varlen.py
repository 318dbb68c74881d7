"""Attention over a tree of segments as plain causal attention, by listing each one's keys as ancestors-then-self.

Shapes: Q queries, N packed tokens, K gathered keys, H query heads, G key-value heads, D head size.
"""

import functools
import inspect
import itertools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import varlen as torch_varlen

from oneloop.models.packed.packing import Segment, places
from oneloop.models.recompute import Recipe, kept_as_recipes
from oneloop.runtime.ranks import upload

KEYS_PER_CALL = 2**16  # many short completions behind a long prompt would otherwise gather millions
WIDEST_HEAD = 256  # that FlashAttention takes. Gemma 4 has 512 in some layers.
# torch 2.11 hands grouped heads to its kernel without being asked. Later versions want this flag.
HAS_GQA_FLAG = "enable_gqa" in inspect.signature(torch_varlen.varlen_attn).parameters


class AttentionArgs(NamedTuple):
    """What a layer asks of its attention. `window` counts the token itself."""

    layer: int
    scale: float
    window: int | None
    softcap: float | None
    sinks_H: Tensor | None = None  # a score that joins each softmax, and has no value
    unknown: tuple[str, ...] = ()  # what else it asks for, and no kernel here does

    def weights(self, scores: Tensor, dim: int) -> Tensor:
        """The softmax of scores whose dimensions `dim` and `dim + 1` are the key-value heads and their query heads."""
        if self.sinks_H is None:
            return scores.softmax(-1)
        sinks = self.sinks_H.float().view(*scores.shape[dim : dim + 2], *[1] * (scores.dim() - dim - 2))
        return torch.cat([scores, sinks.expand(*scores.shape[:-1], 1)], -1).softmax(-1)[..., :-1]

    def scores(self, queries: Tensor, keys: Tensor) -> Tensor:
        """In fp32. With biases like Qwen2.5's, products reach tens of thousands, and bf16 rounds them by hundreds."""
        return self.scaled(queries.float() @ keys.float().mT)

    def scaled(self, dots: Tensor) -> Tensor:
        scores = dots * self.scale
        return torch.tanh(scores / self.softcap) * self.softcap if self.softcap else scores


class VarlenBatch(NamedTuple):
    """Consecutive segments, for one call of a kernel."""

    shapes: list[tuple[int, int]]  # each one's queries and keys. Of a padded pack, one upper bound for all.
    query_bounds: Tensor  # cumulative lengths, int32
    key_bounds: Tensor
    key_index_K: Tensor | None  # None if they are the pack's keys as they are


Kernel = Callable[
    [Tensor, Tensor, Tensor, VarlenBatch, AttentionArgs], Tensor
]  # [Q, H, D] and two [K, G, D] to [Q, H, D]


def kernel_for(backend: str, query: Tensor) -> Kernel:
    return KERNELS[backend if query.shape[-1] <= WIDEST_HEAD else "sdpa"]


def calls_for(segments: Sequence[Segment], device: torch.device) -> list[VarlenBatch]:
    asking = [segment for segment in segments if segment.queries]
    ends = itertools.accumulate(segment.seen for segment in asking)
    is_flat = len(asking) == len(segments) and all(len(segment.path) == 1 for segment in segments)
    calls = []
    for _, run in itertools.groupby(zip(ends, asking, strict=True), lambda pair: is_flat or pair[0] // KEYS_PER_CALL):
        own = [segment for _, segment in run]
        shapes = [(segment.queries, segment.seen) for segment in own]
        bounds = (upload(np.cumsum([0, *side], dtype=np.int32), device) for side in zip(*shapes, strict=True))
        index = None if is_flat else upload(places([part for segment in own for part in segment.path]), device)
        calls.append(VarlenBatch(shapes, next(bounds), next(bounds), index))
    return calls


def attend(
    kernel: Kernel,
    calls: Sequence[VarlenBatch],
    query_QHD: Tensor,
    key_NGD: Tensor,
    value_NGD: Tensor,
    rule: AttentionArgs,
    lean: bool,
) -> Tensor:
    """If `lean`, the gathered keys and values are not kept for the backward pass, but gathered again."""
    if calls[0].key_index_K is None:
        return kernel(query_QHD, key_NGD, value_NGD, calls[0], rule)
    sources = [(t.float() if t.requires_grad else t, t.detach()) for t in (key_NGD, value_NGD)]
    queries = query_QHD.split([sum(own for own, _ in call.shapes) for call in calls]) if calls[1:] else [query_QHD]
    outputs = []
    for call, query in zip(calls, queries, strict=True):
        key, value = (_Gather.apply(wide, source, call.key_index_K) for wide, source in sources)
        if not lean:
            outputs.append(kernel(query, key, value, call, rule))
            continue
        recipes = {t.data_ptr(): _recipe(own, call) for t, (_, own) in zip((key, value), sources, strict=True)}
        with _kept_as(recipes):
            outputs.append(kernel(query, key, value, call, rule))
        recipes.clear()  # so that a tensor gathered again goes with the last node that needs it
    return torch.cat(outputs) if outputs[1:] else outputs[0]


class _Gather(torch.autograd.Function):
    """Rows of `source`, whose gradient is summed into `wide`, its fp32 twin. In bf16 a sum of 1,000 is 10% off."""

    @staticmethod
    def forward(ctx: Any, wide: Tensor, source: Tensor, index: Tensor) -> Tensor:
        ctx.shape, ctx.index = source.shape, index
        return source.index_select(0, index)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        gradient = gradients[0].float()
        return gradient.new_zeros(ctx.shape).index_add_(0, ctx.index, gradient), None, None


def _recipe(source: Tensor, call: VarlenBatch) -> Recipe:
    assert call.key_index_K is not None
    return functools.cache(functools.partial(source.index_select, 0, call.key_index_K))


def _kept_as(recipes: dict[int, Recipe]) -> AbstractContextManager:
    return kept_as_recipes(lambda tensor: recipes.get(tensor.data_ptr()))


def flash_attn(query_QHD: Tensor, key_KGD: Tensor, value_KGD: Tensor, call: VarlenBatch, rule: AttentionArgs) -> Tensor:
    from flash_attn import flash_attn_varlen_func

    window = (rule.window - 1, 0) if rule.window else (-1, -1)
    options = {"softmax_scale": rule.scale, "causal": True, "window_size": window, "softcap": rule.softcap or 0.0}

    def run(query: Tensor, key: Tensor, value: Tensor, with_totals: bool) -> Any:
        more = {"return_attn_probs": True} if with_totals else {}
        return flash_attn_varlen_func(query, key, value, *_lengths(call), **options | more)

    return _with_sinks(run, query_QHD, key_KGD, value_KGD, rule)


def varlen(query_QHD: Tensor, key_KGD: Tensor, value_KGD: Tensor, call: VarlenBatch, rule: AttentionArgs) -> Tensor:
    if rule.softcap:
        raise NotImplementedError("torch's varlen_attn has no soft-capping")
    options: dict[str, Any] = {"scale": rule.scale, "window_size": (rule.window - 1 if rule.window else -1, 0)}
    if HAS_GQA_FLAG and query_QHD.shape[1] > key_KGD.shape[1]:
        options["enable_gqa"] = True

    def run(query: Tensor, key: Tensor, value: Tensor, with_totals: bool) -> Any:
        more: dict[str, Any] = {"return_aux": torch_varlen.AuxRequest(lse=True)} if with_totals else {}
        return torch_varlen.varlen_attn(query, key, value, *_lengths(call), **options | more)

    return _with_sinks(run, query_QHD.contiguous(), key_KGD.contiguous(), value_KGD.contiguous(), rule)


def _with_sinks(
    run: Callable[..., Any], query_QHD: Tensor, key_KGD: Tensor, value_KGD: Tensor, rule: AttentionArgs
) -> Tensor:
    """A sink leaves the keys the share sigmoid(total - sink), where `total` is the log-sum-exp of their scores.

    FlashAttention gives that total without a gradient. The mean score under fixed weights has the same gradient, and
    is a second call with the keys as values.
    """
    if rule.sinks_H is None:
        return run(query_QHD, key_KGD, value_KGD, False)
    if rule.softcap:
        raise NotImplementedError("FlashAttention has no sinks under a soft cap")
    output_QHD, total_HQ, *_ = run(query_QHD, key_KGD, value_KGD, True)
    total_QH = total_HQ.detach().T
    if output_QHD.requires_grad:
        mean_key_QHD = run(query_QHD.detach(), key_KGD.detach(), key_KGD, False)
        mean_QH = (query_QHD * mean_key_QHD).sum(-1, dtype=torch.float32) * rule.scale
        total_QH = total_QH + (mean_QH - mean_QH.detach())
    return output_QHD * (total_QH - rule.sinks_H).sigmoid().to(output_QHD.dtype)[..., None]


def sdpa(query_QHD: Tensor, key_KGD: Tensor, value_KGD: Tensor, call: VarlenBatch, rule: AttentionArgs) -> Tensor:
    """The varlen call, as one batched SDPA call for each run of segments that have the same shape."""
    runs = [(len(list(run)), own, seen) for (own, seen), run in itertools.groupby(call.shapes)]
    queries = query_QHD.split([count * own for count, own, _ in runs])
    keys, values = (tensor.split([count * seen for count, _, seen in runs]) for tensor in (key_KGD, value_KGD))
    outputs = []
    for (count, own, seen), *inputs in zip(runs, queries, keys, values, strict=True):
        query, key, value = (tensor.unflatten(0, (count, -1)).transpose(1, 2) for tensor in inputs)
        window, by_hand = rule.window or seen, rule.softcap or rule.sinks_H is not None
        mask = None  # SDPA's own causal mask aligns top-left, which is right only without ancestors
        if own < seen or window < seen or by_hand:
            mask = torch.ones(own, seen, dtype=torch.bool, device=query.device)
            mask = mask.tril(seen - own).triu(seen - own - window + 1)
        outputs.append(_masked_attention(query, key, value, mask, rule).transpose(1, 2).flatten(0, 1))
    return torch.cat(outputs)


def sdpa_under_one_mask(
    query_QHD: Tensor, key_KGD: Tensor, value_KGD: Tensor, call: VarlenBatch, rule: AttentionArgs
) -> Tensor:
    """The varlen call from its bounds alone, as FlashAttention takes it. It scores all Q x K pairs, so it is slow."""
    place_Q = torch.arange(len(query_QHD), dtype=torch.int32, device=query_QHD.device)
    place_K = torch.arange(len(key_KGD), dtype=torch.int32, device=query_QHD.device)
    segment_Q = torch.searchsorted(call.query_bounds, place_Q, right=True) - 1
    first_key_Q = call.key_bounds[segment_Q]
    last_key_Q = place_Q + (call.key_bounds - call.query_bounds)[segment_Q + 1]
    if rule.window:
        first_key_Q = first_key_Q.maximum(last_key_Q - rule.window + 1)
    mask_QK = (first_key_Q[:, None] <= place_K) & (place_K <= last_key_Q[:, None])
    query, key, value = (tensor.transpose(0, 1)[None] for tensor in (query_QHD, key_KGD, value_KGD))
    return _masked_attention(query, key, value, mask_QK, rule)[0].transpose(0, 1)


def _masked_attention(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, rule: AttentionArgs) -> Tensor:
    """In SDPA's layout. Without a mask it is causal. SDPA itself has neither soft caps nor sinks."""
    if not rule.softcap and rule.sinks_H is None:
        return F.scaled_dot_product_attention(
            query, key, value, mask, is_causal=mask is None, scale=rule.scale, enable_gqa=True
        )
    assert mask is not None
    scores = rule.scores(query.unflatten(1, (key.shape[1], -1)), key.unsqueeze(2))
    weights = rule.weights(scores.masked_fill(~mask, -torch.inf), 1).to(value.dtype)
    return (weights @ value.unsqueeze(2)).flatten(1, 2)


def _lengths(call: VarlenBatch) -> tuple[Tensor, Tensor, int, int]:
    most_queries, most_keys = map(max, zip(*call.shapes, strict=True))
    return call.query_bounds, call.key_bounds, most_queries, most_keys


KERNELS: dict[str, Kernel] = {"flash-attn": flash_attn, "varlen": varlen, "sdpa": sdpa}
