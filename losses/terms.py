"""The loss: a few terms, each sum(weight * token loss) / denominator. An objective's rows bring weights and counts."""

from collections.abc import Sequence

import torch
from torch import Tensor

from oneloop.losses.balancing import balancing_loss
from oneloop.losses.objective import Objective
from oneloop.losses.own_loss import own_losses
from oneloop.records import TERMS, Row, Tokens
from oneloop.runtime.errors import UserError
from oneloop.runtime.logs.metrics import MetricSums


def denominators(rows: Sequence[Row]) -> dict[str, float]:
    """Each term's count over all rows, forwarded or not. So ranks and micro-batches cannot change the gradient."""
    return {name: sum(term.count for row in rows if (term := getattr(row, name))) for name in TERMS}


def micro_batch_loss(objective: Objective, tokens: Tokens, counts: dict[str, float], sums: MetricSums) -> Tensor:
    """One micro-batch's part of the loss whose `denominators` are `counts`."""
    logp = tokens.logp
    losses = trained_losses(objective, tokens) if tokens.rows else {}
    terms = {name: (tokens.weights[name] / (counts[name] or 1) * loss).sum() for name, loss in losses.items()}
    loss = torch.stack(list(terms.values()) or [0 * logp.sum()]).sum()  # every rank runs each backward pass
    if tokens.experts:
        sums.sum("aux_loss", balance := balancing_loss(tokens.experts))
        loss = loss + objective.run.train.router_aux_loss_coef * balance
    sums.sum("loss", loss)
    for name in (name for name in TERMS if counts[name]):
        sums.sum(f"loss/{name}", terms.get(name, logp.new_zeros(())))
    return loss


def trained_losses(objective: Objective, tokens: Tokens) -> dict[str, Tensor]:
    """`token_losses`, for the terms in which these rows have weight."""
    trained = [name for name in TERMS if any(row.trains(name) for row in tokens.rows)]
    losses = own_losses(objective, tokens, trained) if objective.has_own_loss else objective.token_losses(tokens)
    for name in trained if torch.is_grad_enabled() else ():
        if not losses[name].requires_grad:
            raise UserError(
                f"The `{name}` loss of {type(objective).__name__} is without a gradient, and trains nothing. It must "
                "depend on tokens.logp, entropy or divergence. To drop tokens, multiply it by a mask."
            )
    return {name: losses[name] for name in trained}
