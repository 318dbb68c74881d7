"""`task.eval_file` as one file, or as several held-out sets by name."""

import re
from collections.abc import Mapping, Sequence
from typing import Annotated, Any

from pydantic import TypeAdapter, ValidatorFunctionWrapHandler, WrapValidator

from oneloop.data.files.sources import DataSource
from oneloop.records import Example

# With one of these names, `eval/NAME/...` would be read as another metric.
TAKEN = re.compile(r"loss|rewards?|ungraded|failed|unmeasured|turn_\d+|eval")


def name_problem(name: object) -> str | None:
    if isinstance(name, str) and re.fullmatch(r"\w[\w-]*", name) and not TAKEN.fullmatch(name):
        return None
    return f"{name!r} cannot name an evaluation set. Use letters, digits, _ and -, and no metric's name, such as reward"


def _one_form(value: Any, _: ValidatorFunctionWrapHandler) -> Any:
    """Checks the form that was given, so that a message does not describe the other one too."""
    if isinstance(value, str | None):
        return TypeAdapter(DataSource | None).validate_python(value)
    if not isinstance(value, dict):
        raise ValueError("give a file, or sets by name, such as {easy: a.jsonl, hard: b.jsonl}")
    if problem := next(filter(None, map(name_problem, value)), None):
        raise ValueError(problem)
    sets = {name: file for name, file in value.items() if file is not None}  # null removes an inherited one
    return TypeAdapter(dict[str, DataSource]).validate_python(sets) or None


EvalSources = Annotated[str | dict[str, str] | None, WrapValidator(_one_form)]


def each_set(sources: str | Mapping[str, str] | None) -> list[tuple[str, str, str]]:
    """Each set's name, its key in the `task` section, and its file. A single file has an empty name."""
    if isinstance(sources, str):
        return [("", "eval_file", sources)]
    return [(name, f"eval_file.{name}", file) for name, file in (sources or {}).items()]


def one_or_named(sets: Mapping[str, Sequence[Example]]) -> Sequence[Example] | Mapping[str, Sequence[Example]]:
    """What `Task.examples("eval")` returns."""
    return sets.get("", sets or [])


def eval_prefix(name: str) -> str:
    return f"eval/{name}" if name else "eval"
