"""Call a user's `token_losses`, and name what is wrong with its result."""

import inspect
from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor

from oneloop.losses.objective import Objective
from oneloop.records import ON_REQUEST, TERMS, Tokens
from oneloop.runtime.errors import UserError, nearest
from oneloop.settings.plugins import blame

NOT_REQUESTED = "add it to the class's `token_inputs`"
NO_TEACHER = "let the objective's Config subclass oneloop.DistillOptions too"


def own_losses(objective: Objective, tokens: Tokens, trained: Sequence[str]) -> Mapping[str, Tensor]:
    method, shape = f"{type(objective).__name__}.token_losses", tokens.row.shape
    missing = "".join(f"\ntokens.{name} is None: {why}." for name, why in _why_none(objective, tokens))
    # It may change them in place, and later passes read them again.
    tokens.old_logp = tokens.old_logp.clone()
    tokens.reference_logp = None if tokens.reference_logp is None else tokens.reference_logp.clone()
    try:
        losses = objective.token_losses(tokens)
    except (UserError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        file = inspect.unwrap(objective.token_losses).__code__.co_filename
        raise UserError(f"{method} raised {blame(error, file)}{missing * ('None' in str(error))}") from None
    if not isinstance(losses, Mapping):
        raise UserError(f'{method} must return a dict such as {{"policy": loss}}, not a {type(losses).__name__}.')
    for name in losses.keys() - {*TERMS}:
        raise UserError(f"{method} returned a loss for '{name}', which is no term. {nearest(str(name), TERMS)}")
    for name in (objective.idle_terms & losses.keys()) - {*trained}:
        raise UserError(
            f"{method} returned a loss for `{name}`, a term that none of its rows has, so it trains nothing. "
            f"Add it to the `{trained[0]}` loss, or give rows that term."
        )
    for name in trained:
        if (loss := losses.get(name)) is None:
            cause = "objective.entropy_bonus needs" if name == "entropy" else "its rows have a weight in"
            raise UserError(
                f"{method} returned no loss for `{name}`, which {cause}. `super().token_losses(tokens)` has them all."
            )
        if not isinstance(loss, Tensor) or loss.shape != shape:
            found = f"the shape {list(loss.shape)}" if isinstance(loss, Tensor) else f"a {type(loss).__name__}"
            raise UserError(
                f"{method} returned {found} for `{name}`, and not a tensor with a loss for each of the {shape[0]} "
                "tokens. The loop takes the mean, over the whole step and not over a micro-batch."
            )
    return losses


def _why_none(objective: Objective, tokens: Tokens) -> Iterator[tuple[str, str]]:
    if tokens.advantage is None:
        yield "advantage", "a row with a policy term has none"
    absent = [name for name in ON_REQUEST if getattr(tokens, name) is None]
    # One that its code names is missing for want of a teacher, and is the likelier cause.
    for name in sorted(objective.named_inputs.intersection(absent)) or absent:
        if name in objective.named_inputs or objective.distill_options or name not in ("teacher_logp", "divergence"):
            yield name, NO_TEACHER if name in objective.named_inputs else NOT_REQUESTED
