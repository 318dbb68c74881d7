"""Attention over a packed sequence through variable-length ("varlen") kernels, such as FlashAttention's.

Each segment of the pack (see packing.py) is one sequence for the kernel. Its keys are copied together: first its
ancestors' and then its own. What remains is plain causal attention, with the mask aligned bottom-right.

Shapes: Q queries, N packed tokens, K gathered keys, H query heads, G key-value heads, D head size.
"""

import functools
import inspect
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import varlen as torch_varlen

from oneloop.models.packed.packing import Segment, indices_in
from oneloop.models.recompute import Recipe, kept_as_recipes
from oneloop.runtime.ranks import upload

KEYS_PER_CALL = 2**16  # Without a limit, many short completions of a long prompt would gather millions of keys.
WIDEST_HEAD = 256  # FlashAttention takes no wider heads. Gemma 4 has 512 in some layers.
# torch 2.11 hands grouped heads to its kernel without being asked. Later versions want this flag.
HAS_GQA_FLAG = "enable_gqa" in inspect.signature(torch_varlen.varlen_attn).parameters


class AttentionArgs(NamedTuple):
    """The settings of one layer's attention, beside its queries, keys and values."""

    layer_id: int  # It tells the layers apart, and is not the layer's index.
    scale: float
    window: int | None  # the size of a sliding window, which includes the token itself
    softcap: float | None
    sinks_H: Tensor | None = None  # attention sinks: a score that joins each softmax, and has no value
    unknown: tuple[str, ...] = ()  # the names of further tensors that the layer passed, which no kernel here takes

    def weights(self, scores: Tensor, dim: int) -> Tensor:
        """Return the attention weights: the softmax of `scores`, with any sinks in its denominator.

        Dimension `dim` of `scores` is the key-value heads, and `dim + 1` is the query heads of each.
        """
        if self.sinks_H is None:
            return scores.softmax(-1)
        trailing_ones = [1] * (scores.dim() - dim - 2)
        sinks = self.sinks_H.float().view(*scores.shape[dim : dim + 2], *trailing_ones)
        return torch.cat([scores, sinks.expand(*scores.shape[:-1], 1)], -1).softmax(-1)[..., :-1]

    def scores(self, queries: Tensor, keys: Tensor) -> Tensor:
        """Return the attention scores `queries @ keys.mT` in fp32, with the softmax scale and any soft cap applied.

        With biases like Qwen2.5's, the dot products reach tens of thousands, and bf16 would round them by hundreds.
        """
        return self.scaled(queries.float() @ keys.float().mT)

    def scaled(self, dots: Tensor) -> Tensor:
        """Apply the scale and any soft cap to dot products of queries and keys."""
        scores = dots * self.scale
        return torch.tanh(scores / self.softcap) * self.softcap if self.softcap else scores


class VarlenBatch(NamedTuple):
    """Consecutive segments that one call of a kernel takes as its sequences."""

    shapes: list[tuple[int, int]]  # each segment's numbers of queries and keys. For a CUDA graph, one upper bound.
    query_bounds: Tensor  # cumulative lengths (FlashAttention's `cu_seqlens`), int32
    key_bounds: Tensor
    key_index_K: Tensor | None  # which keys of the pack to gather. None if the pack's keys serve as they are.


# It takes queries [Q, H, D], and keys and values [K, G, D]. It returns [Q, H, D].
Kernel = Callable[[Tensor, Tensor, Tensor, VarlenBatch, AttentionArgs], Tensor]


def kernel_for(backend: str, query: Tensor) -> Kernel:
    """Return the backend's varlen attention function, or the SDPA one if the head size is over FlashAttention's 256."""
    return KERNELS[backend if query.shape[-1] <= WIDEST_HEAD else "sdpa"]


def batches_for(segments: Sequence[Segment], device: torch.device) -> list[VarlenBatch]:
    """Plan the varlen attention calls for a packed prefix tree, and return each call's `cu_seqlens` and key indices.

    Each of the tree's nodes (`segments`) that has queries is one sequence, whose keys are its ancestors' tokens and its
    own. A call gathers about `KEYS_PER_CALL` keys at most. If no keys need gathering, there is one call without
    indices.
    """
    needs_gather = any(len(segment.path) > 1 or not segment.queries for segment in segments)
    segments_by_call: dict[int, list[Segment]] = {}
    total_keys = 0
    for segment in segments:
        if segment.queries:
            total_keys += segment.num_keys
            call_number = total_keys // KEYS_PER_CALL if needs_gather else 0
            segments_by_call.setdefault(call_number, []).append(segment)

    batches = []
    for call_segments in segments_by_call.values():
        query_counts = [segment.queries for segment in call_segments]
        key_counts = [segment.num_keys for segment in call_segments]
        key_index_K = None
        if needs_gather:
            key_index_K = upload(indices_in([span for segment in call_segments for span in segment.path]), device)
        query_bounds = upload(np.cumsum([0, *query_counts], dtype=np.int32), device)
        key_bounds = upload(np.cumsum([0, *key_counts], dtype=np.int32), device)
        shapes = list(zip(query_counts, key_counts, strict=True))
        batches.append(VarlenBatch(shapes, query_bounds, key_bounds, key_index_K))
    return batches


def attend(
    kernel: Kernel,
    batches: Sequence[VarlenBatch],
    query_QHD: Tensor,
    key_NGD: Tensor,
    value_NGD: Tensor,
    args: AttentionArgs,
    regathers_keys: bool,
) -> Tensor:
    """Compute attention over a packed sequence with a varlen `kernel`, and return the output [queries, heads, size].

    Each of `batches` is one call, for which keys and values are gathered so that every sequence has a copy of its
    shared prefix. Their gradients are summed in fp32. If `regathers_keys`, the copies are not saved for the backward
    pass, which gathers them again.
    """
    if batches[0].key_index_K is None:
        return kernel(query_QHD, key_NGD, value_NGD, batches[0], args)
    key_fp32 = key_NGD.float() if key_NGD.requires_grad else key_NGD
    value_fp32 = value_NGD.float() if value_NGD.requires_grad else value_NGD
    key_source, value_source = key_NGD.detach(), value_NGD.detach()
    queries: Sequence[Tensor] = [query_QHD]
    if len(batches) > 1:
        queries = query_QHD.split([sum(num_queries for num_queries, _ in batch.shapes) for batch in batches])

    outputs = []
    for batch, query in zip(batches, queries, strict=True):
        key = _Gather.apply(key_fp32, key_source, batch.key_index_K)
        value = _Gather.apply(value_fp32, value_source, batch.key_index_K)
        if not regathers_keys:
            outputs.append(kernel(query, key, value, batch, args))
            continue
        recipes = {
            key.data_ptr(): _gather_recipe(key_source, batch),
            value.data_ptr(): _gather_recipe(value_source, batch),
        }
        with kept_as_recipes(functools.partial(_find_recipe, recipes)):
            outputs.append(kernel(query, key, value, batch, args))
        recipes.clear()  # A tensor that is gathered again is then freed with the last autograd node that needs it.
    return torch.cat(outputs) if len(outputs) > 1 else outputs[0]


class _Gather(torch.autograd.Function):
    """`index_select` with a backward pass that sums in fp32. In bf16, a sum of 1,000 gradients is 10% off."""

    @staticmethod
    def forward(ctx: Any, source_fp32: Tensor, source: Tensor, index: Tensor) -> Tensor:
        """Return `source[index]`. `source_fp32` is a copy of `source`, and is only there to receive the gradient."""
        ctx.shape = source.shape
        ctx.index = index
        return source.index_select(0, index)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        """Return the gradient of the gather's fp32 source, by adding each row's gradient at its index in fp32."""
        gradient = gradients[0].float()
        return gradient.new_zeros(ctx.shape).index_add_(0, ctx.index, gradient), None, None


def _gather_recipe(source: Tensor, batch: VarlenBatch) -> Recipe:
    """Return a function that computes `source[batch.key_index_K]` on its first call, and caches the result.

    The backward pass uses it to gather keys or values again, so that they need not be saved.
    """
    assert batch.key_index_K is not None
    return functools.cache(functools.partial(source.index_select, 0, batch.key_index_K))


def _find_recipe(recipes_by_address: dict[int, Recipe], tensor: Tensor) -> Recipe | None:
    """Look up, by the tensor's `data_ptr`, the function that recomputes it in the backward pass. Else return None."""
    return recipes_by_address.get(tensor.data_ptr())


def flash_attn(
    query_QHD: Tensor, key_KGD: Tensor, value_KGD: Tensor, batch: VarlenBatch, args: AttentionArgs
) -> Tensor:
    """Compute causal varlen attention with the flash-attn package, with any sliding window, soft cap or sinks.

    `batch` has the sequences' `cu_seqlens`. The inputs and the output are [tokens, heads, head size].
    """
    from flash_attn import flash_attn_varlen_func

    window = (args.window - 1, 0) if args.window else (-1, -1)
    options = {"softmax_scale": args.scale, "causal": True, "window_size": window, "softcap": args.softcap or 0.0}

    def run(query: Tensor, key: Tensor, value: Tensor, with_logsumexp: bool) -> Any:
        extra = {"return_attn_probs": True} if with_logsumexp else {}
        return flash_attn_varlen_func(query, key, value, *_bounds_and_maxima(batch), **options, **extra)

    return _run_with_sinks(run, query_QHD, key_KGD, value_KGD, args)


def varlen(query_QHD: Tensor, key_KGD: Tensor, value_KGD: Tensor, batch: VarlenBatch, args: AttentionArgs) -> Tensor:
    """Compute causal varlen attention with torch's own FlashAttention, `varlen_attn`, with any window or sinks.

    `batch` has the sequences' `cu_seqlens`. A soft cap raises NotImplementedError.
    """
    if args.softcap:
        raise NotImplementedError("torch's varlen_attn has no soft-capping")
    window = (args.window - 1, 0) if args.window else (-1, 0)
    options: dict[str, Any] = {"scale": args.scale, "window_size": window}
    if HAS_GQA_FLAG and query_QHD.shape[1] > key_KGD.shape[1]:
        options["enable_gqa"] = True

    def run(query: Tensor, key: Tensor, value: Tensor, with_logsumexp: bool) -> Any:
        extra: dict[str, Any] = {"return_aux": torch_varlen.AuxRequest(lse=True)} if with_logsumexp else {}
        return torch_varlen.varlen_attn(query, key, value, *_bounds_and_maxima(batch), **(options | extra))

    return _run_with_sinks(run, query_QHD.contiguous(), key_KGD.contiguous(), value_KGD.contiguous(), args)


def _run_with_sinks(
    run: Callable[..., Any], query_QHD: Tensor, key_KGD: Tensor, value_KGD: Tensor, args: AttentionArgs
) -> Tensor:
    """Return the output of the FlashAttention kernel `run`, with any attention sinks applied afterwards.

    A sink scales the output by sigmoid(logsumexp - sink). Sinks together with a soft cap raise NotImplementedError.

    FlashAttention's log-sum-exp has no gradient. So if one is needed, a second call with the keys as values gives the
    attention-weighted mean score, which has the same gradient.
    """
    if args.sinks_H is None:
        return run(query_QHD, key_KGD, value_KGD, with_logsumexp=False)
    if args.softcap:
        raise NotImplementedError("FlashAttention has no sinks under a soft cap")
    output_QHD, logsumexp_HQ, *_ = run(query_QHD, key_KGD, value_KGD, with_logsumexp=True)
    logsumexp_QH = logsumexp_HQ.detach().T
    if output_QHD.requires_grad:
        mean_key_QHD = run(query_QHD.detach(), key_KGD.detach(), key_KGD, with_logsumexp=False)
        mean_score_QH = (query_QHD * mean_key_QHD).sum(-1, dtype=torch.float32) * args.scale
        logsumexp_QH = logsumexp_QH + (mean_score_QH - mean_score_QH.detach())
    return output_QHD * (logsumexp_QH - args.sinks_H).sigmoid().to(output_QHD.dtype)[..., None]


def _bounds_and_maxima(batch: VarlenBatch) -> tuple[Tensor, Tensor, int, int]:
    """Return FlashAttention's `cu_seqlens_q`, `cu_seqlens_k`, `max_seqlen_q` and `max_seqlen_k`."""
    query_counts, key_counts = zip(*batch.shapes, strict=True)
    return batch.query_bounds, batch.key_bounds, max(query_counts), max(key_counts)


class _EqualSegments(NamedTuple):
    """Consecutive segments that all have the same numbers of queries and keys."""

    segments: int
    queries: int
    keys: int


def sdpa(query_QHD: Tensor, key_KGD: Tensor, value_KGD: Tensor, batch: VarlenBatch, args: AttentionArgs) -> Tensor:
    """Compute causal varlen attention with SDPA, batching consecutive sequences of equal lengths into one call.

    `batch.shapes` has each sequence's numbers of queries and keys. The causal mask is aligned bottom-right, and
    includes any sliding window. With a soft cap or sinks, the scores are computed explicitly.
    """
    runs = [_EqualSegments(len(list(equal_shapes)), *shape) for shape, equal_shapes in itertools.groupby(batch.shapes)]
    queries = query_QHD.split([run.segments * run.queries for run in runs])
    keys = key_KGD.split([run.segments * run.keys for run in runs])
    values = value_KGD.split([run.segments * run.keys for run in runs])
    needs_explicit_scores = args.softcap or args.sinks_H is not None
    outputs = []
    for run, *inputs in zip(runs, queries, keys, values, strict=True):
        query, key, value = (tensor.unflatten(0, (run.segments, -1)).transpose(1, 2) for tensor in inputs)
        window = args.window or run.keys
        earlier_keys = run.keys - run.queries
        mask = None  # SDPA's own causal mask is aligned top-left, which is right only if there are no earlier keys.
        if earlier_keys > 0 or window < run.keys or needs_explicit_scores:
            mask = torch.ones(run.queries, run.keys, dtype=torch.bool, device=query.device)
            mask = mask.tril(earlier_keys).triu(earlier_keys - window + 1)
        outputs.append(_masked_attention(query, key, value, mask, args).transpose(1, 2).flatten(0, 1))
    return torch.cat(outputs)


def sdpa_under_one_mask(
    query_QHD: Tensor, key_KGD: Tensor, value_KGD: Tensor, batch: VarlenBatch, args: AttentionArgs
) -> Tensor:
    """Compute causal varlen attention with one SDPA call under a [queries, keys] mask. It is slow: it scores all pairs.

    The mask includes any sliding window. It is built on the device from `cu_seqlens`, so a CUDA graph can capture it.
    """
    query_index_Q = torch.arange(len(query_QHD), dtype=torch.int32, device=query_QHD.device)
    key_index_K = torch.arange(len(key_KGD), dtype=torch.int32, device=query_QHD.device)
    segment_Q = torch.searchsorted(batch.query_bounds, query_index_Q, right=True) - 1
    first_key_Q = batch.key_bounds[segment_Q]
    last_key_Q = query_index_Q + (batch.key_bounds - batch.query_bounds)[segment_Q + 1]
    if args.window:
        first_key_Q = first_key_Q.maximum(last_key_Q - args.window + 1)
    mask_QK = (first_key_Q[:, None] <= key_index_K) & (key_index_K <= last_key_Q[:, None])
    query, key, value = (tensor.transpose(0, 1)[None] for tensor in (query_QHD, key_KGD, value_KGD))
    return _masked_attention(query, key, value, mask_QK, args)[0].transpose(0, 1)


def _masked_attention(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, args: AttentionArgs) -> Tensor:
    """Compute attention on tensors [batch, heads, length, head size], under a boolean `mask`, or causal if it is None.

    SDPA has neither soft caps nor sinks. With either, the scores are computed explicitly, and a mask is required.
    """
    if not args.softcap and args.sinks_H is None:
        return F.scaled_dot_product_attention(
            query, key, value, mask, is_causal=mask is None, scale=args.scale, enable_gqa=True
        )
    assert mask is not None
    scores = args.scores(query.unflatten(1, (key.shape[1], -1)), key.unsqueeze(2))
    weights = args.weights(scores.masked_fill(~mask, -torch.inf), 1).to(value.dtype)
    return (weights @ value.unsqueeze(2)).flatten(1, 2)


KERNELS: dict[str, Kernel] = {"flash-attn": flash_attn, "varlen": varlen, "sdpa": sdpa}
