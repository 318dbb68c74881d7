"""Handles `task.eval_file`, which is either one file or a mapping from the names of evaluation sets to files."""

import re
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, NamedTuple

from pydantic import TypeAdapter, ValidatorFunctionWrapHandler, WrapValidator

from oneloop.data.files.sources import DataSource
from oneloop.records import Example

# If a set had one of these names, its metrics `eval/NAME/...` would be mistaken for other metrics.
RESERVED_NAMES = re.compile(r"loss|rewards?|ungraded|failed|unmeasured|turn_\d+|eval")


class EvalSet(NamedTuple):
    """One evaluation set of the config."""

    name: str  # empty if `task.eval_file` is a single file
    config_key: str  # within the `task` section
    source: str


def name_problem(name: object) -> str | None:
    """Return an error message if `name` cannot be the name of an evaluation set, or else None."""
    if isinstance(name, str) and re.fullmatch(r"\w[\w-]*", name) and not RESERVED_NAMES.fullmatch(name):
        return None
    return f"{name!r} cannot name an evaluation set. Use letters, digits, _ and -, and no metric's name, such as reward"


def _validate_eval_sources(value: Any, _: ValidatorFunctionWrapHandler) -> Any:
    """Validate `task.eval_file`, which is None, one data source, or a mapping from evaluation sets' names to sources.

    Returns it with absolute paths and without null entries. Only the form that was given is validated, so that an error
    does not describe both forms.
    """
    if isinstance(value, str | None):
        return TypeAdapter(DataSource | None).validate_python(value)
    if not isinstance(value, dict):
        raise ValueError("give a file, or sets by name, such as {easy: a.jsonl, hard: b.jsonl}")
    for name in value:
        problem = name_problem(name)
        if problem:
            raise ValueError(problem)
    sets = {name: file for name, file in value.items() if file is not None}  # A null removes an inherited set.
    return TypeAdapter(dict[str, DataSource]).validate_python(sets) or None


EvalSources = Annotated[str | dict[str, str] | None, WrapValidator(_validate_eval_sources)]


def list_eval_sets(sources: str | Mapping[str, str] | None) -> list[EvalSet]:
    """Return `(name, config key, source)` for each evaluation set in `task.eval_file`. A lone file has the name ""."""
    if isinstance(sources, str):
        return [EvalSet("", "eval_file", sources)]
    return [EvalSet(name, f"eval_file.{name}", source) for name, source in (sources or {}).items()]


def as_eval_examples(sets: Mapping[str, Sequence[Example]]) -> Sequence[Example] | Mapping[str, Sequence[Example]]:
    """Return the examples of the set named "" if there is one, or else the mapping of sets, or [] if it is empty."""
    if "" in sets:
        return sets[""]
    return sets or []


def eval_prefix(name: str) -> str:
    """Return the prefix of an evaluation set's metrics: `eval/NAME`, or `eval` if the name is empty."""
    return f"eval/{name}" if name else "eval"
