"""The loss: three terms, each sum(weight * token loss) / denominator. An objective's rows bring weights and counts."""

from collections.abc import Sequence

import torch
from torch import Tensor

from oneloop.losses.distill import distill_loss
from oneloop.losses.objective import Objective
from oneloop.losses.policy import policy_loss
from oneloop.records import TERMS, Row, Tokens
from oneloop.runtime.metrics import MetricSums


def denominators(rows: Sequence[Row]) -> dict[str, float]:
    """Each term's count over all rows, forwarded or not. So ranks and micro-batches cannot change the gradient."""
    return {name: sum(term.count for row in rows if (term := getattr(row, name))) for name in TERMS}


def micro_batch_loss(objective: Objective, tokens: Tokens, counts: dict[str, float], sums: MetricSums) -> Tensor:
    """One micro-batch's part of the loss whose `denominators` are `counts`."""
    losses = {"policy": policy_loss(objective.policy_options, tokens, sums), "cross_entropy": -tokens.untempered_logp}
    if objective.distill_options:
        losses["distill"] = distill_loss(objective.distill_options, tokens)
    terms = {name: (tokens.weights[name] / (counts[name] or 1) * losses.get(name, 0)).sum() for name in TERMS}
    loss = torch.stack(list(terms.values())).sum()
    sums.sum("loss", loss)
    for name in (name for name in TERMS if counts[name]):
        sums.sum(f"loss/{name}", terms[name])
    return loss
