"""The routers' balancing loss of a mixture of experts (Fedus et al., 2021), as transformers computes it for one batch.

It is  experts * sum(f * P),  where f is how often a token chooses each expert and P is each one's mean probability.
Both are taken over all layers, and over every token of the rows of one optimizer step. Even use gives `top_k`.
"""

from torch import Tensor

from oneloop.records import ExpertUse


def balancing_loss(use: ExpertUse) -> Tensor:
    """One micro-batch's part. With f known, the loss is a plain sum over tokens, so the parts add up."""
    tokens = (use.chosen_E.sum() / use.top_k).clamp(min=1)  # once for each layer
    return len(use.chosen_E) * (use.chosen_E / tokens * use.probability_E / tokens).sum()
