"""Handles `task.eval_file`, which is either one file or a mapping from the names of evaluation sets to files."""

import functools
import re
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, NamedTuple

from pydantic import Field, TypeAdapter, ValidatorFunctionWrapHandler, WrapValidator

from oneloop.data.files.sources import DataSource
from oneloop.records import Example
from oneloop.settings.fields import Section

# If a set had one of these names, its metrics `eval/NAME/...` would be mistaken for other metrics.
RESERVED_NAMES = re.compile(r"loss|rewards?|ungraded|failed|unmeasured|turn_\d+|eval")


class EvalFile(Section):
    """An evaluation set whose file has other column names than the training data."""

    file: DataSource
    """The file or data set."""
    columns: dict[str, str] = Field(default_factory=dict)
    """Renames this file's columns, in addition to `task.columns`."""


class EvalSet(NamedTuple):
    """One evaluation set of the config."""

    name: str  # empty if `task.eval_file` is a single file
    config_key: str  # within the `task` section
    source: str
    columns: Mapping[str, str]


def name_problem(name: object) -> str | None:
    """Return an error message if `name` cannot be the name of an evaluation set, or else None."""
    if isinstance(name, str) and re.fullmatch(r"\w[\w-]*", name) and not RESERVED_NAMES.fullmatch(name):
        return None
    return f"{name!r} cannot name an evaluation set. Use letters, digits, _ and -, and no metric's name, such as reward"


def _validate_eval_sources(takes_columns: bool, value: Any, _: ValidatorFunctionWrapHandler) -> Any:
    """Validate `task.eval_file`, which is None, one data source, or a mapping from evaluation sets' names to sources.

    With `takes_columns`, a source may be `{file, columns}`. Returns the value with absolute paths and without null
    entries. Only the form that was given is validated, so that an error does not describe several forms.
    """
    if isinstance(value, str | None):
        return TypeAdapter(DataSource | None).validate_python(value)
    if not isinstance(value, dict):
        raise ValueError("give a file, or sets by name, such as {easy: a.jsonl, hard: b.jsonl}")
    if takes_columns and isinstance(value.get("columns"), dict):
        return EvalFile.model_validate(value)
    sets: dict[str, str | EvalFile] = {}
    for name, source in value.items():
        problem = name_problem(name)
        if problem:
            raise ValueError(problem)
        if takes_columns and isinstance(source, dict):
            sets |= TypeAdapter(dict[str, EvalFile]).validate_python({name: source})
        elif source is not None:  # A null removes an inherited set.
            sets |= TypeAdapter(dict[str, DataSource]).validate_python({name: source})
    return sets or None


EvalSources = Annotated[str | dict[str, str] | None, WrapValidator(functools.partial(_validate_eval_sources, False))]
EvalSourcesWithColumns = Annotated[
    str | EvalFile | dict[str, str | EvalFile] | None, WrapValidator(functools.partial(_validate_eval_sources, True))
]


def list_eval_sets(sources: str | EvalFile | Mapping[str, str | EvalFile] | None) -> list[EvalSet]:
    """Return each evaluation set in `task.eval_file`. A lone file has the name ""."""
    by_name = {"": sources} if isinstance(sources, str | EvalFile) else sources or {}
    sets = []
    for name, source in by_name.items():
        key = f"eval_file.{name}" if name else "eval_file"
        if isinstance(source, str):
            sets.append(EvalSet(name, key, source, {}))
        else:
            sets.append(EvalSet(name, key, source.file, source.columns))
    return sets


def as_eval_examples(sets: Mapping[str, Sequence[Example]]) -> Sequence[Example] | Mapping[str, Sequence[Example]]:
    """Return the examples of the set named "" if there is one, or else the mapping of sets, or [] if it is empty."""
    if "" in sets:
        return sets[""]
    return sets or []


def eval_prefix(name: str) -> str:
    """Return the prefix of an evaluation set's metrics: `eval/NAME`, or `eval` if the name is empty."""
    return f"eval/{name}" if name else "eval"
