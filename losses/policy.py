"""The policy-gradient term, token by token. Rows carry the weights that average it.

Unlike the papers, every variant is multiplied by a correction for the sampler, and the KL estimator's log-ratio
is clamped before its exponential.

Shapes: T is the completion tokens of all rows, end to end.
"""

import torch
from torch import Tensor

from oneloop.losses.importance import MAX_LOG_RATIO, ratio, sampler_weight
from oneloop.losses.options import PolicyOptions
from oneloop.records import Tokens

DPPO_RATIO_CAP = 20.0


def policy_loss(options: PolicyOptions, tokens: Tokens) -> Tensor:
    surrogate = {"cispo": cispo, "sapo": sapo, "dppo": dppo}.get(options.loss, clipped)
    loss_T, is_clipped_T = surrogate(options, tokens)
    loss_T = loss_T * sampler_weight(options, tokens)
    is_trained_T = tokens.weights["policy"] != 0
    tokens.log_metric("clipped", is_clipped_T, is_trained_T)
    if not options.kl_beta or tokens.reference_logp is None:  # `eval/loss` has no reference
        return loss_T
    kl_T = kl_estimate(tokens.logp, tokens.reference_logp)
    if options.kl_with_ratio:
        kl_T = kl_T * ratio(tokens.logp, tokens.old_logp)
    tokens.log_metric("kl", kl_T, is_trained_T)
    return loss_T + options.kl_beta * kl_T


def clipped(options: PolicyOptions, tokens: Tokens) -> tuple[Tensor, Tensor]:
    """Each token's surrogate loss, and whether clipping changed it. The three below return the same pair."""
    (low, high), logp_T, advantage_T = options.clips, tokens.logp, tokens.advantage
    if options.loss == "gspo":  # one ratio per sequence: the geometric mean of its tokens'
        # Each token keeps its own gradient, so that per-token weights mean what they do elsewhere.
        ratio_T = ratio(logp_T, logp_T.detach() - tokens.row_mean(logp_T.detach() - tokens.old_logp))
    else:
        ratio_T = ratio(logp_T, tokens.old_logp)
    clipped_T = ratio_T.clamp(1 - low, 1 + high)
    is_clipped_T = clipped_T * advantage_T < ratio_T * advantage_T
    return -torch.where(is_clipped_T, clipped_T, ratio_T) * advantage_T, is_clipped_T


def cispo(options: PolicyOptions, tokens: Tokens) -> tuple[Tensor, Tensor]:
    """It clips the weight, and keeps every token's gradient."""
    (low, high), ratio_T = options.clips, ratio(tokens.logp.detach(), tokens.old_logp)
    clipped_T = ratio_T.clamp(1 - low, 1 + high)
    return -clipped_T * tokens.advantage * tokens.logp, clipped_T != ratio_T


def sapo(options: PolicyOptions, tokens: Tokens) -> tuple[Tensor, Tensor]:
    """A sigmoid in place of the clip. Its slope is 1 at a ratio of 1, and below half of that counts as clipped."""
    tau_T = torch.where(tokens.advantage > 0, options.sapo_temperatures[0], options.sapo_temperatures[1])
    gate_T = (tau_T * (ratio(tokens.logp, tokens.old_logp) - 1)).sigmoid()
    return -tokens.advantage * gate_T * 4 / tau_T, 4 * gate_T * (1 - gate_T) < 0.5


def dppo(options: PolicyOptions, tokens: Tokens) -> tuple[Tensor, Tensor]:
    """The trust region is on the change of the token's probability (binary total variation), and not on its ratio."""
    (low, high), logp_T = options.clips, tokens.logp.detach()
    rise_T = logp_T.exp() - tokens.old_logp.exp()
    is_masked_T = torch.where(tokens.advantage > 0, rise_T > high, rise_T < -low)
    weight_T = ratio(logp_T, tokens.old_logp).clamp(max=DPPO_RATIO_CAP).masked_fill(is_masked_T, 0.0)
    return -tokens.advantage * weight_T * tokens.logp, is_masked_T


def kl_estimate(logp_T: Tensor, reference_logp_T: Tensor) -> Tensor:
    """Schulman's k3."""
    log_ratio_T = (reference_logp_T - logp_T).clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO)
    return log_ratio_T.expm1() - log_ratio_T
