"""From the rows that an objective returns to those that train. A row that can have no effect is an error."""

import math
from array import array
from collections.abc import Sequence
from typing import Any

import numpy as np

from oneloop.losses.grpo import Grpo
from oneloop.losses.objective import Objective
from oneloop.records import TERMS, Row, Sample, Term, is_nonzero
from oneloop.runtime import ranks
from oneloop.runtime.errors import UserError
from oneloop.settings.own_code import is_own, names_in


def checked_rows(objective: Objective, rows: Sequence[Row]) -> list[Row]:
    """Also adds the entropy bonus, and takes the weight off a policy term that can have no gradient."""
    name, options = type(objective).__name__, objective.policy_options
    if not isinstance(rows, Sequence) or not all(isinstance(row, Row) for row in rows):
        raise UserError(f"{name}.rows must return a list of oneloop.Row.")
    skips_zeros = objective.skips_zero_advantage if objective.has_own_loss else isinstance(objective, Grpo)
    skips_zeros &= not options.kl_beta
    for row in rows:
        _check_images(name, row.sample)
        _make_plain(name, row)
        if row.distill and row.distill.active and not objective.distill_options:
            raise UserError(
                f"{name}.rows gave a row a `distill` term, but there is no teacher. "
                "Let the objective's Config subclass oneloop.DistillOptions."
            )
        if not row.policy:
            continue
        if options.entropy_bonus and not row.entropy:
            row.entropy = _mean_where_weighted(row.policy, row.sample.length)
        if row.advantage is None and not objective.has_own_loss:
            continue
        if (weight if isinstance(weight := row.policy.weight, float) else np.min(weight)) < 0:
            _move_the_sign(objective, row)
        if skips_zeros and row.advantage is not None and not is_nonzero(row.advantage):
            row.policy = Term(0.0, row.policy.count)
    _check_some_term(objective, rows)
    if not objective.has_own_loss:
        _check_advantages(objective, [row for row in rows if row.trains("policy")])
    return list(rows)


def _check_images(name: str, sample: Sample) -> None:
    """Inside the loop an image's ids are negative, and users' code reads the processor's."""
    if sample.example.images and not sample.turns and min(sample.stored.prompt_ids) >= 0:
        raise UserError(f"{name}.rows changed the `prompt_ids` of a sample with images, which loses the images.")


def _make_plain(name: str, row: Row) -> None:
    length = row.sample.length
    if row.advantage is not None:
        row.advantage = _plain(row.advantage, length, name, "an advantage")
    for key in TERMS:
        if (term := getattr(row, key)) is None:
            continue
        if not isinstance(term, Term):
            raise UserError(f"{name} gave a row {term!r:.80} as its `{key}`, and not a oneloop.Term(weight, count).")
        weight, count = _plain(term.weight, length, name, f"a `{key}` weight"), float(term.count)
        if not 0 <= count < math.inf:
            raise UserError(f"{name} gave a row's `{key}` term the count {count}.")
        if weight is not term.weight or not isinstance(term.count, int | float):
            setattr(row, key, Term(weight, count))  # rows may share a term


def _plain(value: Any, length: int, name: str, what: str) -> Any:
    """A float, or one for each token. A tensor becomes a numpy array."""
    if type(value) is float and math.isfinite(value):
        return value
    try:
        numbers = np.asarray(value.tolist() if hasattr(value, "detach") else value, np.float64)
    except (TypeError, ValueError):
        raise UserError(f"{name} gave a row {what} of {value!r:.80}. Give a number, or one for each token.") from None
    if numbers.shape not in ((), (length,)):
        raise UserError(f"{name} gave a row {what} of the shape {list(numbers.shape)}, for its {length} tokens.")
    if not np.isfinite(numbers).all():
        raise UserError(
            f"{name} gave a row {what} that is not finite. A group of equal rewards has a deviation of 0, for example."
        )
    if not numbers.ndim:
        return float(numbers)
    return value if isinstance(value, list | tuple | array | np.ndarray) else numbers.astype(np.float32)


def _mean_where_weighted(policy: Term, length: int) -> Term:
    """A mean over tokens, however the policy term is averaged."""
    if not isinstance(policy.weight, float | int):
        return Term(mask := array("f", map(bool, policy.weight)), count=sum(mask))
    return Term(float(policy.active), count=length * policy.active)


def _move_the_sign(objective: Objective, row: Row) -> None:
    """A negative weight would flip the side that is clipped, and reward the KL."""
    assert row.policy
    said = f"warning: {type(objective).__name__} gave a row a negative `policy` weight. Signs belong in `advantage`"
    if objective.has_own_loss:
        ranks.print0_once(f"{said}: on a weight, they make a clipped loss clip the wrong side.")
        return
    ranks.print0_once(f"{said}, and are moved there, so that the right side is clipped.")
    weight, length = np.asarray(row.policy.weight), row.sample.length
    row.policy = Term(_plain(abs(weight), length, "", ""), row.policy.count)
    row.advantage = _plain(np.where(weight < 0, -1, 1) * np.asarray(row.advantage), length, "", "")


def _check_advantages(objective: Objective, rows: Sequence[Row]) -> None:
    """Of the rows with a policy term. An objective that mostly gives one may have a step in which it gives none."""
    if not (lacking := [row for row in rows if row.advantage is None]):
        return
    options, cls = objective.policy_options, type(objective)
    said = f"{cls.__name__}.rows gave a row a `policy` term and no `advantage`"
    never_does = not rows[0].sample.trainer_state.global_step or "advantage" not in names_in(cls)
    if not (options.kl_beta or options.entropy_bonus):
        if len(lacking) == len(rows) and never_does:
            raise UserError(f"{said}, so it trains nothing.")
        ranks.print0_once(f"warning: {said}. Such rows only add to the denominator, as with an advantage of 0.")
    for row in lacking:
        row.advantage = 0.0


def _check_some_term(objective: Objective, rows: Sequence[Row]) -> None:
    """One step may have nothing to teach. Code that never makes a term has nothing in any."""
    cls = type(objective)
    if rows and not any(getattr(row, name) for row in rows for name in TERMS):
        if is_own(cls, "rows") and not names_in(cls) & {"rows", "Term", *TERMS}:
            raise UserError(
                f"{cls.__name__}.rows gave no row a term, so nothing trains. "
                "Give each one, such as policy=Term(1.0, count=sample.length)."
            )
