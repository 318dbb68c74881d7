"""Record which experts a mixture-of-experts model sends its tokens to, for the load-balancing loss.

Shapes: N tokens in the forward pass, E experts.
"""

import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from oneloop.models import parts
from oneloop.models.packed.packing import Pack, indices_in, runs_of_turns
from oneloop.records import Ids, pairs_of
from oneloop.runtime.ranks import upload

if TYPE_CHECKING:
    from oneloop.models.network import Network


def why_no_balancing_loss(model: Any) -> str | None:
    """Return why this model cannot have an MoE load-balancing loss, such as "has no experts", or None if it can."""
    text_model = parts.language_model(model)
    if not parts.experts(model):
        return "has no experts"
    if not hasattr(sys.modules[type(text_model).__module__], "load_balancing_loss_func"):
        return "has no such loss in transformers. Its router is balanced in another way, such as by a bias"
    return None


class Routing:
    """How much the routers use each expert in one forward pass, summed over tokens and layers.

    A token that several rows share, as in a prompt, counts once for each of them.
    """

    probability_E: Tensor  # the sum of the routers' probabilities, with gradient
    chosen_E: Tensor  # how often the expert was among a token's top k

    def __init__(self, model: Any) -> None:
        """Start an empty record of MoE router statistics, and note how many experts the model picks for each token."""
        self.top_k = parts.experts_per_token(model)

    def packed_states(self, network: "Network", ids: Sequence[Ids], packed: Pack) -> Tensor:
        """Run the model on a packed sequence, and return the final hidden states that predict its completion tokens.

        This also stores the MoE routers' summed probabilities and top-k counts for each expert in this object. `packed`
        is made from the samples `ids`. A token that several samples share counts once for each.
        """
        output = network.run_pack(packed, last_layer_skips_inner=False, output_router_logits=True)
        self.record(output.router_logits, upload(_count_rows_per_token(ids, packed), network.device))
        return output.last_hidden_state.squeeze(0).index_select(0, packed.picks_T)

    def record(self, router_logits: Sequence[Tensor], rows_N: Tensor) -> None:
        """Store each expert's router probability and top-k count, summed over all tokens and MoE layers.

        They overwrite `probability_E` and `chosen_E`. `router_logits` has a tensor for each layer. `rows_N` is each
        token's weight in the sums: the number of samples that share the token, or 0 for padding.
        """
        probabilities, counts = [], []
        for logits in router_logits:
            p_NE = logits.reshape(len(rows_N), -1).softmax(-1, dtype=torch.float32)
            chosen_NE = torch.zeros_like(p_NE).scatter_(1, p_NE.topk(self.top_k).indices, 1.0)
            probabilities.append((rows_N[:, None] * p_NE).sum(0))
            counts.append((rows_N[:, None] * chosen_NE).sum(0))
        self.probability_E = torch.stack(probabilities).sum(0)
        self.chosen_E = torch.stack(counts).sum(0)


def _count_rows_per_token(ids: Sequence[Ids], packed: Pack) -> np.ndarray:
    """Return, for each token of the packed sequence, how many sequences would contain it if no prefix were shared.

    `packed` is made from the samples `ids`. A multi-turn episode counts as one sequence, plus one for each time that
    its history was rewritten. With no samples, all counts are 0.
    """
    if not ids:  # The pack holds only the filler row.
        return np.zeros(len(packed.tokens), np.int64)
    # In a run of turns that continue each other, the last turn's path holds all the tokens.
    run_lengths = [len(run) for row in ids for run in runs_of_turns(pairs_of(row))]
    last_turns = np.cumsum(run_lengths) - 1
    return np.bincount(indices_in([span for turn in last_turns for span in packed.paths[turn]]))
