"""Read each held-out example's score from a file of samples, under a key by which other runs' files have it too."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from oneloop.runtime.logs.sample_files import Record, read_samples

KEPT_CHARACTERS = 2000  # of the end of a prompt, and of the start of a completion


class ScoredExample(NamedTuple):
    """One held-out example in one evaluation. The texts are those of its first sample."""

    set_name: str  # It is "" if the task has a single set.
    example_hash: str | None  # Files of earlier releases have none.
    prompt_hash: int
    source: str | None
    reference: object
    prompt: str
    completion: str
    scores: dict[str, float]  # means over its samples, by the names that `eval.metric` takes, such as `rewards/format`


class ExampleKey(NamedTuple):
    """What tells a held-out example from all others, in any run."""

    set_name: str
    identity: str | int | None
    repeat: int  # how often the set has had the same example before


def read_examples(file: Path, decoding: str | None) -> list[ScoredExample]:
    """Return the examples in a file of held-out samples. `decoding` selects among the samples of evaluate.py."""
    records = (record for record in read_samples(file) if record.get("decoding") == decoding)
    examples: dict[tuple[str, int], ScoredExample] = {}
    values: dict[tuple[str, int], dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for first, last in _first_and_last_turns(records):
        place = (first.get("set", ""), first["example_id"])
        if place not in examples:
            examples[place] = ScoredExample(
                set_name=place[0],
                example_hash=first.get("example_hash"),
                prompt_hash=hash(first["prompt"]),
                source=first.get("source"),
                reference=first.get("reference"),
                prompt=first["prompt"][-KEPT_CHARACTERS:],
                completion=last["completion"][:KEPT_CHARACTERS],
                scores={},
            )
        named_rewards = {f"rewards/{name}": value for name, value in last["rewards"].items()}
        for name, value in ({"reward": last["reward"]} | last.get("metrics", {}) | named_rewards).items():
            if value is not None and math.isfinite(value):
                values[place][name].append(value)
    for place, example in examples.items():
        example.scores.update({name: fmean(of_samples) for name, of_samples in values[place].items()})
    return list(examples.values())


def by_key(examples: Iterable[ScoredExample], has_hashes: bool) -> dict[ExampleKey, ScoredExample]:
    """Key the examples by their content. Unless all files that are compared have hashes, that is the prompt's text."""
    repeats = Counter[tuple[str, str | int | None]]()
    keyed = {}
    for example in examples:
        content = (example.set_name, example.example_hash if has_hashes else example.prompt_hash)
        keyed[ExampleKey(*content, repeats[content])] = example
        repeats[content] += 1
    return keyed


def _first_and_last_turns(records: Iterable[Record]) -> Iterator[tuple[Record, Record]]:
    """Yield the first and the last line of each sample. The lines of one sample come in the order of turn and agent."""

    def position(record: Record) -> tuple[int, int]:
        return record.get("turn", 0), record.get("agent", 0)

    first: Record = {}
    last: Record = {}
    for record in records:
        if last and position(record) <= position(last):
            yield first, last
            first = {}
        first = first or record
        last = record
    if last:
        yield first, last
