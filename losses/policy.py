"""The policy-gradient term, token by token. Rows carry the weights that average it.

Unlike the papers, every variant is multiplied by a truncated correction for the sampler, and the KL
estimator's log-ratio is clamped before its exponential.

Shapes: T is the completion tokens of all rows, end to end.
"""

import torch
from torch import Tensor

from oneloop.losses.options import PolicyOptions
from oneloop.records import Tokens
from oneloop.runtime.metrics import MetricSums

MAX_LOG_RATIO = 20.0


def policy_loss(options: PolicyOptions, tokens: Tokens, sums: MetricSums) -> Tensor:
    loss_T, is_clipped_T = clipped_loss(options, tokens.logp, tokens.old_logp, tokens.advantage, tokens.row)
    loss_T = loss_T * importance_weight(
        options.sampler_correction, tokens.old_logp, tokens.sampler_logp, tokens.sampled
    )
    is_trained_T = tokens.weights["policy"] != 0
    sums.mean("policy/clipped", is_clipped_T, where=is_trained_T)
    if tokens.reference_logp is None:
        return loss_T
    kl_T = kl_estimate(tokens.logp, tokens.reference_logp)
    sums.mean("policy/kl", kl_T, where=is_trained_T)
    return loss_T + options.kl_beta * kl_T


def clipped_loss(
    options: PolicyOptions, logp_T: Tensor, old_logp_T: Tensor, advantage_T: Tensor, row_T: Tensor
) -> tuple[Tensor, Tensor]:
    """Each token's surrogate loss, and whether clipping changed it. `row_T` numbers the tokens' rows."""
    low, high = options.clip_range
    if options.loss == "gspo":  # one ratio per sequence: the geometric mean of its tokens'
        lengths = torch.zeros_like(logp_T).index_add(0, row_T, torch.ones_like(logp_T))
        mean = torch.zeros_like(logp_T).index_add(0, row_T, logp_T - old_logp_T) / lengths.clamp(min=1)
        # Each token keeps its own gradient, so that per-token weights mean what they do elsewhere.
        ratio_T = ratio(logp_T, logp_T.detach() - mean.detach()[row_T])
    else:
        ratio_T = ratio(logp_T, old_logp_T)
    clipped_T = ratio_T.clamp(low, high)
    if options.loss == "cispo":  # clips the weight, and keeps every token's gradient
        return -clipped_T.detach() * advantage_T * logp_T, clipped_T != ratio_T
    is_clipped_T = clipped_T * advantage_T < ratio_T * advantage_T
    return -torch.where(is_clipped_T, clipped_T, ratio_T) * advantage_T, is_clipped_T


def ratio(numerator_logp: Tensor, denominator_logp: Tensor) -> Tensor:
    return (numerator_logp - denominator_logp).clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO).exp()


def importance_weight(cap: float | None, logp_T: Tensor, behaviour_logp_T: Tensor, sampled_T: Tensor) -> Tensor | float:
    """Truncated, without gradient, and 1 for text that the student did not write.

    It is per token, since a product over the sequence would shrink with its length.
    """
    return 1.0 if cap is None else ratio(logp_T.detach(), behaviour_logp_T).clamp(max=cap).where(sampled_T, 1.0)


def kl_estimate(logp_T: Tensor, reference_logp_T: Tensor) -> Tensor:
    """Schulman's k3."""
    log_ratio_T = (reference_logp_T - logp_T).clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO)
    return log_ratio_T.expm1() - log_ratio_T
