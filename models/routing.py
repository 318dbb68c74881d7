"""Where a mixture of experts sends a pass's tokens, for the balancing loss.

Shapes: N forwarded tokens, E experts.
"""

import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from oneloop.models import parts


def obstacle(model: Any) -> str | None:
    """Why this model has no balancing loss."""
    text = parts.language_model(model)
    if not parts.experts(model):
        return "has no experts"
    if not hasattr(sys.modules[type(text).__module__], "load_balancing_loss_func"):
        return "has no such loss in transformers. Its router is balanced in another way, such as by a bias"
    return None


class Routing:
    """Sums over the tokens of one pass, and over the layers. A token that rows share counts once for each."""

    probability_E: Tensor  # with gradient
    chosen_E: Tensor

    def __init__(self, model: Any) -> None:
        self.top_k = parts.experts_per_token(model)

    def add_up(self, router_logits: Sequence[Tensor], rows_N: Tensor) -> None:
        """`rows_N` is the number of rows that have each token."""
        probabilities, counts = [], []
        for logits in router_logits:
            p_NE = logits.reshape(len(rows_N), -1).softmax(-1, dtype=torch.float32)
            chosen_NE = torch.zeros_like(p_NE).scatter_(1, p_NE.topk(self.top_k).indices, 1.0)
            probabilities.append((rows_N[:, None] * p_NE).sum(0))
            counts.append((rows_N[:, None] * chosen_NE).sum(0))
        self.probability_E, self.chosen_E = torch.stack(probabilities).sum(0), torch.stack(counts).sum(0)
