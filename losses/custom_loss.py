"""Call a `token_losses` that a user wrote, and say plainly what is wrong if it fails or returns the wrong thing."""

import inspect
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from oneloop.records import ON_REQUEST, TERMS, Tokens
from oneloop.runtime import ranks
from oneloop.runtime.errors import UserError, describe_error, did_you_mean

if TYPE_CHECKING:
    from oneloop.losses.objective import Objective

TEACHER_INPUTS = ("teacher_logp", "divergence")


def call_custom_loss(objective: "Objective", tokens: Tokens, trained_terms: Sequence[str]) -> Mapping[str, Tensor]:
    """Call a user's `token_losses`, and return its dict of per-token losses by loss term, such as `policy`.

    Raises `UserError` if the call fails, if any of `trained_terms` lacks one loss per token, or if a loss is for an
    unknown term or one that the objective never trains. Before the call, `tokens.old_logp` and `tokens.reference_logp`
    are replaced by clones.
    """
    method = f"{type(objective).__name__}.token_losses"
    shape = tokens.row.shape
    about_missing_inputs = _explain_missing_inputs(objective, tokens)
    # The user's code may change these in place, and later passes over the batch read them again.
    tokens.old_logp = tokens.old_logp.clone()
    if tokens.reference_logp is not None:
        tokens.reference_logp = tokens.reference_logp.clone()

    try:
        losses = objective.token_losses(tokens)
    except (UserError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        file = inspect.unwrap(objective.token_losses).__code__.co_filename
        hint = about_missing_inputs if "None" in str(error) else _explain_missing_term(error)
        raise UserError(f"{method} raised {describe_error(error, file)}{hint}") from None

    if not isinstance(losses, Mapping):
        raise UserError(f'{method} must return a dict such as {{"policy": loss}}, not a {type(losses).__name__}.')
    for name, loss in losses.items():
        if name not in TERMS:
            raise UserError(
                f"{method} returned a loss for '{name}', which is no term. {did_you_mean(str(name), TERMS)}"
            )
        if name not in objective.possible_terms and _is_meant_to_train(name, loss):
            raise UserError(
                f"{method} returned a loss for `{name}`, a term that none of its rows has, so it trains nothing. "
                f"Add it to the `{trained_terms[0]}` loss, or give rows that term."
            )
    for name in trained_terms:
        _check_loss(method, name, losses.get(name), shape)
    return losses


def warn_of_terms_without_rows(
    objective: "Objective", losses: Mapping[str, Tensor], terms_without_rows: Sequence[str]
) -> None:
    """Warn, once, of each loss that a user's `token_losses` has returned for a term that no row of the step has.

    Terms that `super().token_losses` has returned are left out, since it computes all that the rows might have.
    """
    for name in terms_without_rows:
        if name not in objective.terms_from_built_in_loss and _is_meant_to_train(name, losses.get(name)):
            ranks.print0_once(
                f"warning: {type(objective).__name__}.token_losses returned a loss for `{name}`, but no row of this "
                "step has that term, so it trains nothing. Add it to another term's loss, or give rows that term."
            )


def _is_meant_to_train(term: str, loss: Any) -> bool:
    """Whether a user's loss for this term is neither None nor an entropy loss of zeros, as with `entropy_bonus: 0`."""
    if loss is None:
        return False
    return term != "entropy" or bool(torch.as_tensor(loss).any())


def _explain_missing_term(error: Exception) -> str:
    """Return a hint to append to an error message if the error is a `KeyError` for a loss term's name, or else ""."""
    if not isinstance(error, KeyError) or not error.args or error.args[0] not in TERMS:
        return ""
    return (
        "\n`super().token_losses(tokens)` has only the terms that the objective's rows can have. Compute another from "
        "`tokens`, such as `-tokens.logp` for the cross-entropy."
    )


def _check_loss(method: str, term: str, loss: Any, shape: torch.Size) -> None:
    """Raise `UserError` if the loss that a user's `method` returned for `term` is None, or no tensor of `shape`."""
    if loss is None:
        cause = "objective.entropy_bonus needs" if term == "entropy" else "its rows have a weight in"
        raise UserError(
            f"{method} returned no loss for `{term}`, which {cause}. `super().token_losses(tokens)` has them all."
        )
    if not isinstance(loss, Tensor) or loss.shape != shape:
        found = f"the shape {list(loss.shape)}" if isinstance(loss, Tensor) else f"a {type(loss).__name__}"
        raise UserError(
            f"{method} returned {found} for `{term}`, and not a tensor with a loss for each of the {shape[0]} "
            "tokens. The loop takes the mean, over the whole step and not over a micro-batch."
        )


def _explain_missing_inputs(objective: "Objective", tokens: Tokens) -> str:
    """Return hints to append to an error message: which optional fields of `tokens` are None, and how to get them.

    If the user's loss code mentions some of the fields that are None, only those and `advantage` get a hint.
    """
    hints = {}
    if tokens.advantage is None:
        hints["advantage"] = "a row with a policy term has none"
    missing = [name for name in ON_REQUEST if getattr(tokens, name) is None]
    # An input that the code names can be missing only for want of a teacher, and is then the likeliest cause.
    named = sorted(objective.named_inputs.intersection(missing))
    for name in named:
        hints[name] = "let the objective's Config subclass oneloop.DistillOptions too"
    if not named:
        for name in missing:
            if objective.distill_options or name not in TEACHER_INPUTS:
                hints[name] = "add it to the class's `token_inputs`"
    return "".join(f"\ntokens.{name} is None: {hint}." for name, hint in hints.items())
