"""Train the policy only on the tokens of each sample that have the highest entropy.

TRL's `top_entropy_quantile` takes its threshold from the micro-batch. Here each sample has its own threshold, so
that no setting for speed, such as the micro-batch size, can change the result.

objective: {name: examples/high_entropy.py:HighEntropy}
"""

import math

import torch
from torch import Tensor

from oneloop import Grpo, Tokens


class HighEntropy(Grpo):
    """GRPO on the `share` of each sample's tokens about which the model is least certain."""

    class Config(Grpo.Config):
        share: float = 0.2

    skips_zero_advantage = True

    def token_losses(self, tokens: Tokens) -> dict[str, Tensor]:
        """Set the advantage of all other tokens to 0, and return GRPO's losses."""
        kept = []
        for entropy in tokens.by_row(tokens.entropy.detach()):
            place = entropy.argsort(descending=True, stable=True).argsort()  # 0 for the highest entropy
            kept.append(place < math.ceil(round(self.config.share * len(entropy), 6)))
        tokens.advantage = tokens.advantage * torch.cat(kept)
        return super().token_losses(tokens)
