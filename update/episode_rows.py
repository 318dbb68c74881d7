"""An episode is one row, and so stays in one micro-batch. Here it takes its turns' weights, and is cut if too large."""

import copy
import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np

from oneloop.models.packed.packing import added_tokens, stretches
from oneloop.records import TERMS, Row, Term, join_turns
from oneloop.runtime.errors import UserError


def fitted(row: Row, most_tokens: int) -> list[Row]:
    """Only a history that was rewritten can be over the context's size, and is then cut where it was."""
    turns = row.sample.turns
    if not all(map(np.array_equal, row.sample.stored.pair, join_turns(turns).stored.pair)):
        raise UserError(
            "A row's sample is an episode, and has other ids than its turns. To leave tokens out, give them a weight "
            "of 0. To change ids, make rows of the samples in its `turns`."
        )
    if any(turn.weight != 1 for turn in turns):
        weights = np.repeat([turn.weight for turn in turns], [turn.length for turn in turns])
        for name, term in _terms(row):
            setattr(row, name, Term(np.asarray(term.weight) * weights, term.count))
    pairs, starts, size, first = [turn.stored.pair for turn in turns], [0], 0, 0
    added = added_tokens(pairs)
    for run in stretches(pairs):
        size, alone = size + sum(added[first : first + len(run)]), sum(map(len, run[-1])) - 1
        if size > max(most_tokens, alone):
            starts, size = [*starts, first], alone
        first += len(run)
    return [_part(row, *ends) for ends in zip(starts, [*starts[1:], len(turns)], strict=True)] if starts[1:] else [row]


def _part(row: Row, first: int, stop: int) -> Row:
    """The first part has the whole row's counts."""
    whole, own = row.sample, join_turns(row.sample.turns[first:stop])
    sample, start = copy.copy(whole), sum(turn.length for turn in whole.turns[:first])
    sample.turns, sample.alignment = own.turns, own.alignment
    sample.completion_ids, sample.logprobs = own.stored.completion_ids, own.stored.logprobs

    def cut(value: Any) -> Any:
        return value if value is None or isinstance(value, float | int) else value[start : start + own.length]

    terms: dict[str, Any] = {name: Term(cut(term.weight), term.count * (first == 0)) for name, term in _terms(row)}
    return dataclasses.replace(row, sample=sample, advantage=cut(row.advantage), **terms)


def _terms(row: Row) -> Iterator[tuple[str, Term]]:
    return ((name, term) for name in TERMS if (term := getattr(row, name)))
