"""The forward pass on an ordinary padded batch, for `train.attention: padded` and models that cannot be packed.

Shapes: B sequences, L their padded length, T completion tokens, V vocabulary.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from oneloop.models.packed.packing import FILLER, indices_in, runs_of_turns
from oneloop.models.routing import Routing
from oneloop.records import Ids, pairs_of
from oneloop.runtime.ranks import upload

if TYPE_CHECKING:
    from oneloop.models.network import Network


def padded_logits(network: "Network", ids: Sequence[Ids], routing: Routing | None) -> Tensor:
    """Run the transformers model on a right-padded batch, and return the logits that predict the completion tokens.

    The result is [completion tokens, vocabulary]. `ids` has each sample's prompt and completion ids, and if it is empty
    a dummy sample is run. A multi-turn episode takes one sequence, plus one for each time that its history was
    rewritten.

    If `routing` is given, the MoE routers' statistics for the load-balancing loss are stored in it. A pass with
    gradient is added to the network's token and FLOP counters.
    """
    runs = [run for row in ids or [FILLER] for run in runs_of_turns(pairs_of(row))]
    sequences = []
    for run in runs:
        prompt, completion = run[-1]  # The last turn's prompt holds the run's earlier turns.
        sequences.append([*map(int, prompt), *completion[:-1]])
    width = max(map(len, sequences))
    tokens_BL = upload(np.array([sequence + [0] * (width - len(sequence)) for sequence in sequences]), network.device)

    predicting_spans = []  # in the flattened batch
    for index, run in enumerate(runs):
        for prompt, completion in run:
            start = index * width + len(prompt) - 1
            predicting_spans.append(range(start, start + len(completion)))
    picks_T = indices_in(predicting_spans)
    if ids and torch.is_grad_enabled():
        network.count_pass(np.tile(np.arange(width), len(sequences)), len(picks_T))

    options: dict[str, Any] = {"output_router_logits": True} if routing else {}
    options |= network.stock_inputs(tokens_BL)
    with network.unflattened():
        output = network.model(attention_mask=torch.ones_like(tokens_BL), use_cache=False, **options)
    if routing:
        lengths_B = np.array([len(sequence) if ids else 0 for sequence in sequences])  # The filler does not count.
        is_real_BL = np.arange(width) < lengths_B[:, None]
        routing.record(output.router_logits, upload(is_real_BL.flatten(), network.device))
    return output.logits.flatten(0, 1).index_select(0, upload(picks_T, network.device))
