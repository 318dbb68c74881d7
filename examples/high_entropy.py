"""The policy loss on each sample's most uncertain tokens alone.

TRL's `top_entropy_quantile` takes its threshold from the micro-batch. Here it is each sample's own, so that no
setting for speed can change it.

objective: {name: examples/high_entropy.py:HighEntropy}
"""

import math

import torch
from torch import Tensor

from oneloop import Grpo, Tokens


class HighEntropy(Grpo):
    class Config(Grpo.Config):
        share: float = 0.2

    skips_zero_advantage = True

    def token_losses(self, tokens: Tokens) -> dict[str, Tensor]:
        kept = []
        for entropy in tokens.by_row(tokens.entropy.detach()):
            place = entropy.argsort(descending=True, stable=True).argsort()
            kept.append(place < math.ceil(round(self.config.share * len(entropy), 6)))
        tokens.advantage = tokens.advantage * torch.cat(kept)
        return super().token_losses(tokens)
