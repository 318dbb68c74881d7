"""The policy-gradient loss of each token: a clipped surrogate, importance weights and the KL penalty.

The rows' weights then average these losses (grpo.py). This differs from the papers in two ways. Every variant is
multiplied by an importance weight that corrects for the sampling engine, and each log-ratio is clamped before `exp`.

Shapes: T is the completion tokens of all rows, end to end.
"""

import torch
from torch import Tensor

from oneloop.losses.options import PolicyOptions, SamplerOptions
from oneloop.records import Tokens

MAX_LOG_RATIO = 20.0
DPPO_RATIO_CAP = 20.0
# Each loss's default (clip_low, clip_high). These are the papers' values, except for CISPO's cap, which is ours.
CLIP_RANGES = {
    "grpo": (0.2, 0.2),
    "dapo": (0.2, 0.28),
    "dr_grpo": (0.2, 0.2),
    "gspo": (3e-4, 4e-4),
    "cispo": (1.0, 4.0),
    "dppo": (0.2, 0.2),
}
MASK_RANGES = {"token": (0.5, 5.0), "sequence": (0.0, 3.0)}  # IcePop's default, and TRL's


def policy_loss(options: PolicyOptions, tokens: Tokens) -> Tensor:
    """Return each token's policy loss: the configured surrogate times an importance weight, plus any KL penalty.

    The importance weight corrects for the gap between the sampling engine's and the trainer's probabilities. The
    penalty is left out if `tokens` has no reference log-probabilities. This also logs the share of clipped tokens, and
    the mean KL if there is a penalty.
    """
    # dapo (the default), grpo, dr_grpo and gspo all use `clipped_loss`.
    surrogate = {"cispo": cispo_loss, "sapo": sapo_loss, "dppo": dppo_loss}.get(options.loss, clipped_loss)
    loss_T, is_clipped_T = surrogate(options, tokens)
    loss_T = loss_T * sampler_weight(options, tokens)
    is_trained_T = tokens.weights["policy"] != 0
    tokens.log_metric("clipped", is_clipped_T, where=is_trained_T)
    if not options.kl_beta or tokens.reference_logp is None:  # `eval/loss` is computed without the reference.
        return loss_T
    kl_T = kl_estimate(tokens.logp, tokens.reference_logp)
    if options.kl_with_ratio:
        kl_T = kl_T * ratio(tokens.logp, tokens.old_logp)
    tokens.log_metric("kl", kl_T, where=is_trained_T)
    return loss_T + options.kl_beta * kl_T


def clipped_loss(options: PolicyOptions, tokens: Tokens) -> tuple[Tensor, Tensor]:
    """Return PPO's loss  -min(ratio * A, clip(ratio) * A)  for each token, and whether the token was clipped.

    With `loss: gspo`, the ratio is the sequence's: the geometric mean of its tokens' ratios.
    """
    low, high = clip_range(options)
    logp_T = tokens.logp
    if options.loss == "gspo":
        # Each token keeps its own gradient, so that per-token weights mean what they do in the other losses.
        ratio_T = ratio(logp_T, logp_T.detach() - tokens.row_mean(logp_T.detach() - tokens.old_logp))
    else:
        ratio_T = ratio(logp_T, tokens.old_logp)
    clipped_ratio_T = ratio_T.clamp(1 - low, 1 + high)
    is_clipped_T = clipped_ratio_T * tokens.advantage < ratio_T * tokens.advantage
    return -torch.where(is_clipped_T, clipped_ratio_T, ratio_T) * tokens.advantage, is_clipped_T


def cispo_loss(options: PolicyOptions, tokens: Tokens) -> tuple[Tensor, Tensor]:
    """Return CISPO's loss  -clip(ratio) * A * logp  for each token, and whether the token's ratio was clipped.

    The ratio is detached, so clipped tokens keep their gradient.
    """
    low, high = clip_range(options)
    ratio_T = ratio(tokens.logp.detach(), tokens.old_logp)
    clipped_ratio_T = ratio_T.clamp(1 - low, 1 + high)
    return -clipped_ratio_T * tokens.advantage * tokens.logp, clipped_ratio_T != ratio_T


def sapo_loss(options: PolicyOptions, tokens: Tokens) -> tuple[Tensor, Tensor]:
    """Return SAPO's loss for each token, which has a sigmoid of the ratio in place of the clip, and a clipped mask.

    The sigmoid's slope is 1 at a ratio of 1. A token counts as clipped where the slope is below 0.5.
    """
    tau_T = torch.where(tokens.advantage > 0, options.sapo_temperatures[0], options.sapo_temperatures[1])
    gate_T = (tau_T * (ratio(tokens.logp, tokens.old_logp) - 1)).sigmoid()
    return -tokens.advantage * gate_T * 4 / tau_T, 4 * gate_T * (1 - gate_T) < 0.5


def dppo_loss(options: PolicyOptions, tokens: Tokens) -> tuple[Tensor, Tensor]:
    """Return DPPO's loss  -ratio * A * logp  for each token, and whether the token was masked to a loss of 0.

    A token is masked if its probability has moved in its advantage's direction by more than `clip_high` (up) or
    `clip_low` (down). That limit is on the difference of the probabilities, and not on their ratio. The ratio is
    detached and capped.
    """
    low, high = clip_range(options)
    logp_T = tokens.logp.detach()
    rise_T = logp_T.exp() - tokens.old_logp.exp()
    is_masked_T = torch.where(tokens.advantage > 0, rise_T > high, rise_T < -low)
    weight_T = ratio(logp_T, tokens.old_logp).clamp(max=DPPO_RATIO_CAP).masked_fill(is_masked_T, 0.0)
    return -tokens.advantage * weight_T * tokens.logp, is_masked_T


def clip_range(options: PolicyOptions) -> tuple[float, float]:
    """Return `clip_low` and `clip_high` (TRL's two epsilons), with the loss's default for one that is not set."""
    default_low, default_high = CLIP_RANGES[options.loss]
    low = default_low if options.clip_low is None else options.clip_low
    high = default_high if options.clip_high is None else options.clip_high
    return low, high


def kl_estimate(logp_T: Tensor, reference_logp_T: Tensor) -> Tensor:
    """Estimate the KL divergence from the reference model at each sampled token, with Schulman's estimator k3."""
    log_ratio_T = (reference_logp_T - logp_T).clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO)
    return log_ratio_T.expm1() - log_ratio_T


def ratio(numerator_logp: Tensor, denominator_logp: Tensor) -> Tensor:
    """Return the ratio of two probabilities from their logarithms, clamped so that it cannot overflow."""
    return (numerator_logp - denominator_logp).clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO).exp()


def sampler_weight(options: SamplerOptions, tokens: Tokens) -> Tensor | float:
    """Return each token's importance weight: the trainer's probability at sampling time over the sampling engine's.

    By default the ratio is capped at `options.sampler_correction`, and a cap of None gives 1.0 for all. With
    `options.sampler_mask`, the weight is instead the token's or its sequence's ratio, or 0 if that is out of range, and
    the masked share is logged. A token that the engine did not sample gets 1.
    """
    if options.sampler_mask is None:
        return importance_weight(options.sampler_correction, tokens.old_logp, tokens.sampler_logp, tokens.sampled)
    if options.sampler_mask == "sequence":
        ratio_T = tokens.row_sum(tokens.old_logp - tokens.sampler_logp).clamp(max=MAX_LOG_RATIO).exp()
    else:
        ratio_T = ratio(tokens.old_logp, tokens.sampler_logp)
    low, high = options.sampler_mask_range or MASK_RANGES[options.sampler_mask]
    is_masked_T = (ratio_T < low) | (ratio_T > high)
    tokens.log_metric("sampler_masked", is_masked_T, where=tokens.sampled)
    return ratio_T.masked_fill(is_masked_T, 0.0)


def importance_weight(cap: float | None, logp_T: Tensor, behaviour_logp_T: Tensor, sampled_T: Tensor) -> Tensor | float:
    """Return the truncated importance weight  min(p / p_behaviour, cap)  of each token, without gradient.

    It is 1 for text that the student did not write, and everywhere if `cap` is None. It is per token, since a product
    over the sequence would shrink with the sequence's length.
    """
    if cap is None:
        return 1.0
    return ratio(logp_T.detach(), behaviour_logp_T).clamp(max=cap).where(sampled_T, 1.0)
