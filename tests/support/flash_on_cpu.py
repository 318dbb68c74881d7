"""FlashAttention's two operators for the CPU, so that torch's real `varlen_attn` runs without a GPU.

Like the real kernel, they leave unwritten what lies outside the segments or beyond the stated longest one: it is NaN.
"""

import itertools

import torch

LIBRARY = []  # its kernels stay registered for as long as it lives


def install():
    LIBRARY.append(torch.library.Library("aten", "IMPL"))
    LIBRARY[0].impl("_flash_attention_forward", forward, "CPU")
    LIBRARY[0].impl("_flash_attention_backward", backward, "CPU")


def segments(query, key, value, query_bounds, key_bounds, most_queries, most_keys, scale, left):
    """Each one's places, and its inputs and masked scores with the heads first."""
    for (a, b), (c, d) in zip(*(itertools.pairwise(side.tolist()) for side in (query_bounds, key_bounds)), strict=True):
        if b - a > most_queries or d - c > most_keys:
            continue
        q = query[a:b].transpose(0, 1)
        k, v = (side[c:d].repeat_interleave(len(q) // side.shape[1], 1).transpose(0, 1) for side in (key, value))
        distance = torch.arange(d - c - (b - a), d - c)[:, None] - torch.arange(d - c)
        is_hidden = (distance < 0) | (distance > left if left >= 0 else False)
        yield slice(a, b), slice(c, d), q, k, v, (scale * q @ k.mT).masked_fill(is_hidden, -torch.inf)


def forward(query, key, value, *arguments, scale, window_size_left, **_):
    output, totals = torch.full_like(query, torch.nan), torch.full((query.shape[1], len(query)), torch.nan)
    for queries, _, _, _, v, scores in segments(query, key, value, *arguments[:4], scale, window_size_left):
        output[queries], totals[:, queries] = (scores.softmax(-1) @ v).transpose(0, 1), scores.logsumexp(-1)
    return output, totals, torch.zeros(2), torch.zeros(0), torch.zeros(0)


def backward(gradient, query, key, value, output, totals, *arguments, scale, window_size_left, **_):
    d_query, d_key, d_value = (torch.full_like(tensor, torch.nan) for tensor in (query, key, value))
    for queries, keys, q, k, v, scores in segments(query, key, value, *arguments[:4], scale, window_size_left):
        weights, d_output = scores.softmax(-1), gradient[queries].transpose(0, 1)
        d_weights = d_output @ v.mT
        d_scores = scale * weights * (d_weights - (d_weights * weights).sum(-1, keepdim=True))
        d_query[queries] = (d_scores @ k).transpose(0, 1)
        for target, per_head in ((d_key, d_scores.mT @ q), (d_value, weights.mT @ d_output)):
            target[keys] = per_head.unflatten(0, (key.shape[1], -1)).sum(1).transpose(0, 1)
    return d_query, d_key, d_value
