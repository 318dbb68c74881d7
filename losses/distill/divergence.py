"""The one divergence that self-distillation, teacher distillation and routing share.

p is the student and q the teacher. alpha 0 is KL(q || p), alpha 1 is KL(p || q), and in between it is
(1 - alpha) KL(p || m) + alpha KL(q || m) with m = (1 - alpha) p + alpha q. The ends are special cases, not limits.

Shapes: C positions, V vocabulary, K kept entries.
"""

import math

import torch
from torch import Tensor

from oneloop.losses.options import DistillOptions
from oneloop.losses.policy import importance_weight, sampler_weight
from oneloop.records import Tokens

MAX_LOG_MASS = -1e-7  # keeps the tail's logarithm finite


def distill_loss(options: DistillOptions, tokens: Tokens) -> Tensor:
    """The divergence, corrected for weights that have moved since sampling, and for the sampler."""
    assert tokens.divergence is not None
    moved = importance_weight(options.importance_clip, tokens.logp, tokens.old_logp, tokens.sampled)
    return tokens.divergence * moved * sampler_weight(options, tokens)


def divergence(logp: Tensor, logq: Tensor, alpha: float) -> Tensor:
    """Summed over the last dimension."""
    if alpha == 0:
        return _kl(logq, logp)
    if alpha == 1:
        return _kl(logp, logq)
    logm = torch.logaddexp(logp + math.log1p(-alpha), logq + math.log(alpha))
    return (1 - alpha) * _kl(logp, logm) + alpha * _kl(logq, logm)


def with_tail(logp_CK: Tensor) -> Tensor:
    """Add a bucket for the mass that the entries leave."""
    log_mass = logp_CK.logsumexp(-1, keepdim=True).clamp(max=MAX_LOG_MASS)
    return torch.cat([logp_CK, (-log_mass.expm1()).log()], dim=-1)


def same_vocabulary_loss(options: DistillOptions, logp_CV: Tensor, logq_CV: Tensor, tokens_C: Tensor) -> Tensor:
    if options.sampled_token:  # its gradient is the reverse KL's in expectation; its value is no divergence
        logp_C, logq_C = (side.gather(1, tokens_C[:, None])[:, 0] for side in (logp_CV, logq_CV))
        return (logp_C - logq_C).detach() * logp_C
    if options.top_k is None or options.top_k >= logp_CV.shape[1]:
        return divergence(logp_CV, logq_CV, options.alpha)
    logp_CK, ids_CK = logp_CV.topk(options.top_k)
    logq_CK = logq_CV.gather(1, ids_CK)
    if options.add_tail:
        return divergence(with_tail(logp_CK), with_tail(logq_CK), options.alpha)
    return divergence(logp_CK.log_softmax(-1), logq_CK.log_softmax(-1), options.alpha)


def _kl(left: Tensor, right: Tensor) -> Tensor:
    return (left.exp() * (left - right)).sum(-1)
