"""The config reference, generated from the schema. `make docs` writes it to docs/config.md."""

import json
import types
import typing
from collections.abc import Iterator
from typing import Any

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from oneloop.data.mix.config import MixEntry
from oneloop.settings import plugins
from oneloop.settings.schema import Config, ObjectiveConfig, TaskConfig
from oneloop.settings.validate import sections_in
from oneloop.tasks.goals.settings import GoalsConfig

INTRODUCTION = """# Config reference

Generated from the schema by `make docs`. [Runs](runs.md) explains `extends`, `phases` and `start_phase`.
"""
NAMES = {str: "text", int: "integer", float: "number", bool: "boolean", type(None): "null", Any: "any"}


def _type(annotation: Any) -> str:
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is typing.Annotated:
        return _type(arguments[0])
    if origin is typing.Literal:
        return ", ".join(f"`{argument}`" for argument in arguments)
    if origin in (typing.Union, types.UnionType):
        return ", ".join(dict.fromkeys(map(_type, arguments)))
    return {list: "list", dict: "mapping"}.get(origin) or NAMES.get(annotation, "section")


def _most(part: Any) -> str:
    """The upper bound, wherever in a field or an annotation it stands."""
    if (bound := getattr(part, "le", None)) is not None:
        return f"; up to {bound:,}" if isinstance(bound, int) and bound < 10**9 else f"; up to {bound:.2g}"
    inner = [*part.metadata, part.annotation] if isinstance(part, FieldInfo) else typing.get_args(part)
    return next(filter(None, map(_most, inner)), "")


def _rows(schema: type[BaseModel], prefix: str = "", skip: type[BaseModel] | None = None) -> Iterator[str]:
    schema.model_rebuild()
    for name, field in schema.model_fields.items():
        if skip and name in skip.model_fields:
            continue
        if field.description:
            value = json.dumps(field.get_default(call_default_factory=True), default=lambda _: {})
            default = "" if field.is_required() else f"`{value.strip(chr(34))}`"
            meaning = " ".join(field.description.split()).replace("|", "\\|")
            yield f"| `{prefix}{name}` | {_type(field.annotation)}{_most(field)} | {default} | {meaning} |"
        if schema is MixEntry and name == "task":  # Its keys stand directly in the entry, and are those of any task.
            continue
        for section in dict.fromkeys(sections_in(field.annotation)):
            yield from _rows(section, f"{prefix}{name}.{'NAME.' * (typing.get_origin(field.annotation) is dict)}")


def reference() -> str:
    tables = {"Every run": _rows(Config)}
    for kind, table, base in (("task", plugins.TASKS, TaskConfig), ("objective", plugins.OBJECTIVES, ObjectiveConfig)):
        for name in table:
            tables[f"The {kind} `{name}`"] = _rows(plugins.load(kind, name, table).Config, f"{kind}.", skip=base)
    tables["The settings of `goal_contexts.py`"] = _rows(GoalsConfig)
    parts = [INTRODUCTION]
    for title, rows in tables.items():
        body = "\n".join(rows)
        parts.append(
            f"## {title}\n\n"
            + (f"| Key | Type | Default | Meaning |\n|---|---|---|---|\n{body}\n" if body else "No keys of its own.\n")
        )
    return "\n".join(parts)


if __name__ == "__main__":
    print(reference(), end="")
