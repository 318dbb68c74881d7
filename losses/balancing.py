"""The routers' load-balancing loss of a mixture of experts (Fedus et al., 2021), as transformers computes it.

It is  experts * sum(f * P),  where f is how often a token chooses each expert and P is each expert's mean probability.
Both are taken over all layers, and over every token of the rows of one optimizer step, as if those rows
were one batch. If all experts are used equally, the loss is `top_k`.
"""

from torch import Tensor

from oneloop.records import ExpertUse


def balancing_loss(use: ExpertUse) -> Tensor:
    """Return one micro-batch's part of the mixture-of-experts load-balancing loss, experts * sum(f * P).

    f is how often a token chooses each expert, counted beforehand over the whole optimizer step. P is this
    micro-batch's part of each expert's mean router probability. So the micro-batches' parts add up to the step's loss.
    """
    token_count = (use.chosen_E.sum() / use.top_k).clamp(min=1)  # Each token counts once for each layer.
    return len(use.chosen_E) * (use.chosen_E / token_count * use.probability_E / token_count).sum()
