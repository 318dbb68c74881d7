"""From merged settings to a typed `Config`, with errors that name the key."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar, get_args

from pydantic import BaseModel, ValidationError

from oneloop.runtime.errors import UserError, nearest
from oneloop.settings import environment, paths, plugins, yaml_text
from oneloop.settings.schema import Config, ObjectiveConfig, TaskConfig

M = TypeVar("M", bound=BaseModel)
MAX_PROBLEMS = 5
PLUGGED = {"task": (plugins.TASKS, TaskConfig), "objective": (plugins.OBJECTIVES, ObjectiveConfig)}
SCALARS: dict[str, tuple[type, ...]] = {"int_type": (int, float), "float_type": (int, float), "bool_type": (bool,)}
RUN_KEYS = ("extends", "phases", "start_phase")  # the loader consumes these


def section_name(section: str, settings: dict[str, Any]) -> Any:
    name = settings.get("name", "grpo" if section == "objective" else None)
    return paths.built_in_name(environment.expand(name, (section, "name")))


def section_schema(section: str, settings: Any) -> type[BaseModel]:
    """The `Config` class of the task or objective that these settings name."""
    built_in, base = PLUGGED[section]
    name = section_name(section, settings) if isinstance(settings, dict) else None
    if not isinstance(name, str):
        raise UserError(f"{section}.name: required. One of {', '.join(built_in)}, or file.py:Class.")
    try:
        reference = paths.code_reference(name)
    except ValueError as error:
        raise UserError(f"{section}.name: {error}.") from None
    schema = getattr(plugins.load(f"{section}.name", reference, built_in), "Config", None)
    if not (isinstance(schema, type) and issubclass(schema, base)):
        raise UserError(
            f"{section}.name: {name} must subclass oneloop.{section.title()}, and its Config oneloop.{base.__name__}."
        )
    return schema


def build_config(settings: dict[str, Any]) -> Config:
    for key in settings:
        if key not in Config.model_fields:
            raise UserError(f"{key}: unknown key. {nearest(key, [*Config.model_fields, *RUN_KEYS])}")
    references = environment.references_in(settings)
    settings = {"model": {}, "task": {}, "objective": {}} | environment.expand(settings)
    for section in PLUGGED:
        settings[section] = validate(section_schema(section, settings[section]), settings[section], section)
    _check_inherited_keys(settings["task"])
    config = validate(Config, settings)
    config._references = references
    config.as_written()  # It registers any secret among the defaults of a user's own Config.
    return config


def _check_inherited_keys(task: TaskConfig) -> None:
    """Refuse a task whose Config declares one of the loop's keys again, with a value that the loop cannot use."""
    for key in TaskConfig.model_fields:
        value = getattr(task, key)
        try:
            is_usable = getattr(TaskConfig.model_validate({"name": task.name, key: value}), key) == value
        except ValidationError:
            is_usable = False
        if not is_usable:
            raise UserError(
                f"task.{key}: oneloop reads this key of every task, and the Config of {task.name} gives it another "
                "type. Rename it in that class and in your config."
            )


def validate(schema: type[M], settings: Any, prefix: str = "", root: type[BaseModel] = Config) -> M:
    """`root` is the whole file's schema, whose sections a hint may point to."""
    try:
        return schema.model_validate(settings)
    except ValidationError as error:
        if (respelled := _respelled(schema, settings, error)) is not None:
            return validate(schema, respelled, prefix, root)
        problems: dict[str, list[str]] = {}
        for problem in error.errors():
            path, owner = _follow(schema, settings, problem["loc"], problem["type"] == "missing")
            key = ".".join(filter(None, [prefix, *path]))
            if problem["type"] == "extra_forbidden":
                text = f"unknown key. {_hint(path[-1], owner, root)}"
            elif problem["type"] == "missing":
                text = "required."
            elif problem["type"] == "value_error":
                text = problem["msg"].removeprefix("Value error, ") + "."
            else:
                wanted = "Input should be a mapping" if problem["type"] == "model_type" else problem["msg"]
                text = f"{wanted.removeprefix('Input ')}, not {problem['input']!r:.80}."
            problems.setdefault(key, []).append(text)
        lines = [f"{key}: {' Or '.join(texts)}" for key, texts in problems.items()]
        raise UserError("\n".join(lines[:MAX_PROBLEMS])) from None


def _respelled(schema: type[BaseModel], settings: Any, error: ValidationError) -> Any:
    """The settings with one refused value as it was meant: `LINEAR`, `"1e-5"`, `"true"`, or `1e3` for a count."""
    for problem in error.errors():
        given, kind = problem["input"], problem["type"]
        meant: Any = None
        if isinstance(given, str) and kind == "literal_error" and repr(given.strip().lower()) in problem["msg"]:
            meant = given.strip().lower()
        elif isinstance(given, str) and kind in SCALARS:
            with contextlib.suppress(UserError):
                meant = value if type(value := yaml_text.parse(given, "")) in SCALARS[kind] else None
        elif isinstance(given, float) and kind == "int_type" and given.is_integer():
            meant = int(given)
        if meant is not None:
            changed = _replaced(settings, _follow(schema, settings, problem["loc"], False)[0], given, meant)
            if repr(changed) != repr(settings):
                return changed
    return None


def _replaced(settings: Any, path: Sequence[str], given: Any, meant: Any) -> Any:
    if path and isinstance(settings, dict):
        return settings | {path[0]: _replaced(settings[path[0]], path[1:], given, meant)}
    if path and isinstance(settings, list):
        return [_replaced(x, path[1:], given, meant) if str(n) == path[0] else x for n, x in enumerate(settings)]
    return meant if settings == given else settings


def _hint(key: str, owner: type[BaseModel], root: type[BaseModel]) -> str:
    """The same key in another section beats a similar key in this one."""
    for section, field in root.model_fields.items():
        if key != "name" and any(key in model.model_fields for model in sections_in(field.annotation)):
            return f"Did you mean '{section}.{key}'?"
    return nearest(key, owner.model_fields)


def _follow(
    schema: type[BaseModel], value: Any, location: Sequence[int | str], missing: bool
) -> tuple[list[str], type[BaseModel]]:
    """The keys in a pydantic location, without its labels for union members, and the last key's section."""
    path, owner = [], schema
    for part in location:
        if (isinstance(value, dict) and part in value) or (isinstance(value, list) and isinstance(part, int)):
            value = value[part]  # type: ignore[index]
        elif not (missing and part == location[-1]):
            continue
        path.append(str(part))
        owner = schema
        if field := schema.model_fields.get(str(part)):
            schema = next(sections_in(field.annotation), schema)
    return path, owner


def sections_in(annotation: Any) -> Iterator[type[BaseModel]]:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation
    for argument in get_args(annotation):
        yield from sections_in(argument)
