"""Importance weights, which the policy and the distillation term share. None has a gradient but `ratio`.

Shapes: T is the completion tokens of all rows, end to end.
"""

from torch import Tensor

from oneloop.losses.options import SamplerOptions
from oneloop.records import Tokens

MAX_LOG_RATIO = 20.0


def ratio(numerator_logp: Tensor, denominator_logp: Tensor) -> Tensor:
    return (numerator_logp - denominator_logp).clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO).exp()


def importance_weight(cap: float | None, logp_T: Tensor, behaviour_logp_T: Tensor, sampled_T: Tensor) -> Tensor | float:
    """Truncated, and 1 for text that the student did not write.

    It is per token, since a product over the sequence would shrink with its length.
    """
    return 1.0 if cap is None else ratio(logp_T.detach(), behaviour_logp_T).clamp(max=cap).where(sampled_T, 1.0)


def sampler_weight(options: SamplerOptions, tokens: Tokens) -> Tensor | float:
    """Corrects for an engine that computes other probabilities than the trainer does with the same weights."""
    if options.sampler_mask is None:
        return importance_weight(options.sampler_correction, tokens.old_logp, tokens.sampler_logp, tokens.sampled)
    logps = tokens.old_logp, tokens.sampler_logp
    if options.sampler_mask == "sequence":
        ratio_T = tokens.row_sum(logps[0] - logps[1]).clamp(max=MAX_LOG_RATIO).exp()
    else:
        ratio_T = ratio(*logps)
    low, high = options.mask_range
    is_masked_T = (ratio_T < low) | (ratio_T > high)
    tokens.log_metric("sampler_masked", is_masked_T, tokens.sampled)
    return ratio_T.masked_fill(is_masked_T, 0.0)
