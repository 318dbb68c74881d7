"""The divergence between student and teacher that all distillation objectives use: KL or generalised Jensen-Shannon.

p is the student and q the teacher. alpha 0 is KL(q || p), alpha 1 is KL(p || q), and in between it is
(1 - alpha) KL(p || m) + alpha KL(q || m) with m = (1 - alpha) p + alpha q. The values at 0 and 1 are special cases,
and not the limits of that formula.

Shapes: C positions, V vocabulary, K vocabulary entries that are kept.
"""

import math

import torch
from torch import Tensor

from oneloop.losses.options import DistillOptions
from oneloop.losses.policy import importance_weight, sampler_weight
from oneloop.records import Tokens

MAX_LOG_MASS = -1e-7  # The kept entries' probabilities must sum to less than 1, or the tail's logarithm is infinite.


def distill_loss(options: DistillOptions, tokens: Tokens) -> Tensor:
    """Return each token's distillation loss: its divergence from the teacher, times two importance weights.

    One corrects for optimizer steps since the sample was drawn. The other corrects for the gap between the sampling
    engine's and the trainer's probabilities. With `sampler_mask`, this also logs the share of masked tokens.
    """
    assert tokens.divergence is not None
    off_policy_weight = importance_weight(options.importance_clip, tokens.logp, tokens.old_logp, tokens.sampled)
    return tokens.divergence * off_policy_weight * sampler_weight(options, tokens)


def divergence(logp: Tensor, logq: Tensor, alpha: float) -> Tensor:
    """Return the divergence between the student's (p) and the teacher's (q) distributions over the last dimension.

    `alpha` 0 gives the forward KL, 1 the reverse KL, and any other value the generalised Jensen-Shannon divergence.
    """
    if alpha == 0:
        return _kl(logq, logp)
    if alpha == 1:
        return _kl(logp, logq)
    logm = torch.logaddexp(logp + math.log1p(-alpha), logq + math.log(alpha))
    return (1 - alpha) * _kl(logp, logm) + alpha * _kl(logq, logm)


def with_tail(logp_CK: Tensor) -> Tensor:
    """Append the log-probability of all tokens other than these K, so that the probabilities sum to 1."""
    log_mass = logp_CK.logsumexp(-1, keepdim=True).clamp(max=MAX_LOG_MASS)
    return torch.cat([logp_CK, (-log_mass.expm1()).log()], dim=-1)


def same_vocabulary_loss(options: DistillOptions, logp_CV: Tensor, logq_CV: Tensor, tokens_C: Tensor) -> Tensor:
    """Return each position's divergence between a student (p) and a teacher (q) that share a vocabulary.

    It is taken over the whole vocabulary, or over the student's `top_k` tokens, which are renormalised or get a bucket
    for the rest. With `sampled_token`, the result is instead a surrogate at `tokens_C` alone, whose expected gradient
    is the reverse KL's.
    """
    if options.sampled_token:
        # The value of this surrogate is not a divergence.
        logp_C = logp_CV.gather(1, tokens_C[:, None])[:, 0]
        logq_C = logq_CV.gather(1, tokens_C[:, None])[:, 0]
        return (logp_C - logq_C).detach() * logp_C
    if options.top_k is None or options.top_k >= logp_CV.shape[1]:
        return divergence(logp_CV, logq_CV, options.alpha)
    logp_CK, ids_CK = logp_CV.topk(options.top_k)
    logq_CK = logq_CV.gather(1, ids_CK)
    if options.add_tail:
        return divergence(with_tail(logp_CK), with_tail(logq_CK), options.alpha)
    return divergence(logp_CK.log_softmax(-1), logq_CK.log_softmax(-1), options.alpha)


def _kl(log_a: Tensor, log_b: Tensor) -> Tensor:
    """Return KL(a || b) over the last dimension, from the log-probabilities of both distributions."""
    return (log_a.exp() * (log_a - log_b)).sum(-1)
