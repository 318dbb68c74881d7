"""How the built-in engine draws a token, and when a sample ends.

Shapes: B live samples, V vocabulary.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from oneloop.engines.engine import Sampling
from oneloop.models.network import Network


def choose(logits_BV: Tensor, uniforms: list[float], sampling: Sampling) -> tuple[Tensor, Tensor]:
    """A token for each row, by inverting the cumulative distribution, and its log-probability."""
    logits_BV = logits_BV / (sampling.temperature or 1.0)
    if sampling.top_k and sampling.top_k < logits_BV.shape[1]:
        logits_BV = logits_BV.masked_fill(logits_BV < logits_BV.topk(sampling.top_k).values[:, -1:], -torch.inf)
    if sampling.top_p < 1:
        ranked, order = logits_BV.softmax(-1).sort(descending=True)
        outside = ranked.cumsum(-1) - ranked >= sampling.top_p
        logits_BV = logits_BV.masked_fill(outside.scatter(1, order, outside), -torch.inf)
    logp_BV = logits_BV.log_softmax(-1)
    if sampling.temperature == 0:
        tokens_B1 = logp_BV.argmax(-1, keepdim=True)
    else:
        total_BV = logp_BV.exp().cumsum(-1, dtype=torch.float64)
        point_B1 = total_BV.new_tensor(uniforms)[:, None] * total_BV[:, -1:]
        tokens_B1 = torch.searchsorted(total_BV, point_B1, right=True).clamp(max=logp_BV.shape[1] - 1)
    return tokens_B1[:, 0], logp_BV.gather(1, tokens_B1)[:, 0]


def has_stopped(ids: Sequence[int], network: Network, sampling: Sampling) -> bool:
    if ids[-1] in sampling.stop_ids:
        return True
    if not sampling.stop_strings:
        return False
    reach = max(len(stop.encode()) for stop in sampling.stop_strings) + 1  # a token is at least a byte
    tail = network.spec.tokenizer.decode(list(ids[-reach:]), clean_up_tokenization_spaces=False)
    return any(stop in tail for stop in sampling.stop_strings)
