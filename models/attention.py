"""Attention over a pack, plugged into stock models through transformers' attention interface.

A model call carries an `attend` keyword argument, and every layer hands its queries, keys and values to it.

Shapes: B batch, H query heads, G key-value heads, R = H / G, D head size, N packed tokens, K gathered keys.
"""

import inspect
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AttentionInterface

from oneloop.models.packing import Pack

IMPLEMENTATION = "oneloop"


class Rule(NamedTuple):
    """What a layer asks of its attention. `window` counts the token itself."""

    layer: int
    scale: float
    window: int | None
    softcap: float | None

    def scores(self, dots: Tensor) -> Tensor:
        scores = dots.float() * self.scale
        return torch.tanh(scores / self.softcap) * self.softcap if self.softcap else scores


Attend = Callable[[Tensor, Tensor, Tensor, Rule], Tensor]  # [B, H or G, length, D] to [B, length, H, D]
Kernel = Callable[[Tensor, Tensor, Tensor, Pack, Rule], Tensor]  # [N, H, D] and two [K, G, D] to [N, H, D]


def _dispatch(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **kwargs: Any
) -> tuple[Tensor, None]:
    scale = kwargs.get("scaling") or query.shape[-1] ** -0.5
    rule = Rule(id(module), scale, kwargs.get("sliding_window"), kwargs.get("softcap"))
    return kwargs["attend"](query, key, value, rule), None


AttentionInterface.register(IMPLEMENTATION, _dispatch)


def over_pack(pack: Pack, kernel: Kernel) -> Attend:
    def attend(query: Tensor, key: Tensor, value: Tensor, rule: Rule) -> Tensor:
        query_NHD, key_KGD, value_KGD = (tensor.squeeze(0).transpose(0, 1) for tensor in (query, key, value))
        if len(pack.key_index_K) > len(pack.tokens_N):  # otherwise no segment has an ancestor
            key_KGD, value_KGD = (tensor.index_select(0, pack.key_index_K) for tensor in (key_KGD, value_KGD))
        return kernel(query_NHD, key_KGD, value_KGD, pack, rule).unsqueeze(0)

    return attend


def flash_attn(query_NHD: Tensor, key_KGD: Tensor, value_KGD: Tensor, pack: Pack, rule: Rule) -> Tensor:
    from flash_attn import flash_attn_varlen_func

    return flash_attn_varlen_func(
        query_NHD,
        key_KGD,
        value_KGD,
        *_lengths(pack),
        softmax_scale=rule.scale,
        causal=True,
        window_size=(rule.window - 1, 0) if rule.window else (-1, -1),
        softcap=rule.softcap or 0.0,
    )


def varlen(query_NHD: Tensor, key_KGD: Tensor, value_KGD: Tensor, pack: Pack, rule: Rule) -> Tensor:
    from torch.nn.attention.varlen import varlen_attn

    if rule.softcap:
        raise NotImplementedError("torch's varlen_attn has no soft-capping")
    options: dict[str, Any] = {"scale": rule.scale, "window_size": (rule.window - 1 if rule.window else -1, 0)}
    if "enable_gqa" in inspect.signature(varlen_attn).parameters:
        options["enable_gqa"] = True
    else:  # older torch
        repeats = query_NHD.shape[1] // key_KGD.shape[1]
        key_KGD, value_KGD = (tensor.repeat_interleave(repeats, dim=1) for tensor in (key_KGD, value_KGD))
    output = varlen_attn(
        query_NHD.contiguous(), key_KGD.contiguous(), value_KGD.contiguous(), *_lengths(pack), **options
    )
    assert isinstance(output, Tensor)
    return output


def sdpa(query_NHD: Tensor, key_KGD: Tensor, value_KGD: Tensor, pack: Pack, rule: Rule) -> Tensor:
    """The varlen call, as one batched SDPA call for each run of segments that have the same shape."""
    runs = [(len(list(run)), own, seen) for (own, seen), run in itertools.groupby(pack.shapes)]
    queries = query_NHD.split([count * own for count, own, _ in runs])
    keys, values = (tensor.split([count * seen for count, _, seen in runs]) for tensor in (key_KGD, value_KGD))
    outputs = []
    for (count, own, seen), *inputs in zip(runs, queries, keys, values, strict=True):
        query, key, value = (tensor.unflatten(0, (count, -1)).transpose(1, 2) for tensor in inputs)
        window = rule.window or seen
        mask = None  # SDPA's own causal mask aligns top-left, which is right only without ancestors
        if own < seen or window < seen or rule.softcap:
            mask = torch.ones(own, seen, dtype=torch.bool, device=query.device)
            mask = mask.tril(seen - own).triu(seen - own - window + 1)
        if rule.softcap:
            assert mask is not None
            scores = rule.scores(query.unflatten(1, (key.shape[1], -1)) @ key.unsqueeze(2).mT)
            weights = scores.masked_fill(~mask, -torch.inf).softmax(-1).to(value.dtype)
            output = (weights @ value.unsqueeze(2)).flatten(1, 2)
        else:
            output = F.scaled_dot_product_attention(
                query, key, value, mask, is_causal=mask is None, scale=rule.scale, enable_gqa=True
            )
        outputs.append(output.transpose(1, 2).flatten(0, 1))
    return torch.cat(outputs)


def _lengths(pack: Pack) -> tuple[Tensor, Tensor, int, int]:
    most_queries, most_keys = map(max, zip(*pack.shapes, strict=True))
    return pack.query_bounds, pack.key_bounds, most_queries, most_keys


KERNELS: dict[str, Kernel] = {"flash-attn": flash_attn, "varlen": varlen, "sdpa": sdpa}
