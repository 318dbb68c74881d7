"""Settings of the loss terms, which several objectives share."""

from typing import Annotated, Literal

from pydantic import Field, NonNegativeFloat

from oneloop.configs.schema import Section, Share

# (below, above): the papers' values, but for CISPO's cap, which is ours.
CLIP_RANGES = {
    "grpo": (0.2, 0.2),
    "dapo": (0.2, 0.28),
    "dr_grpo": (0.2, 0.2),
    "gspo": (3e-4, 4e-4),
    "cispo": (1.0, 4.0),
}


class PolicyOptions(Section):
    loss: Literal["grpo", "dapo", "dr_grpo", "gspo", "cispo"] = "dapo"
    """The surrogate and its denominator. The default is the mean over all the step's tokens."""
    clip_low: Share | None = None
    """Ratios are clipped at 1 minus this. Unset: the loss's own."""
    clip_high: NonNegativeFloat | None = None
    """Ratios are clipped at 1 plus this. Unset: the loss's own."""
    kl_beta: NonNegativeFloat = 0.0
    """Weight of the KL to the phase's start weights."""
    sampler_correction: Annotated[float, Field(ge=1)] | None = 2.0
    """Cap on the per-token ratio of trainer to sampler probability. Null: no correction."""

    @property
    def clip_range(self) -> tuple[float, float]:
        low, high = CLIP_RANGES[self.loss]
        return 1 - (low if self.clip_low is None else self.clip_low), 1 + (
            high if self.clip_high is None else self.clip_high
        )
