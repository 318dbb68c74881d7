"""Config values that name files. A relative path is looked up in the working directory, else beside its YAML."""

import os
import re
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator

ROOT = Path(__file__).resolve().parents[1]  # the checkout, or the installed package
HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


class Gone(str):
    """A start model that is no longer there, for a run that has saved its own copy."""


def absolute(path: str | Path) -> str:
    """Without following links: a hub cache's files are links to blobs that have lost their suffix."""
    return os.path.abspath(_expanded(path))  # noqa: PTH100


def _expanded(path: str | Path) -> str:
    """As in a shell, `~name` stays as it is if there is no such user. pathlib would raise."""
    return os.path.expanduser(path)  # noqa: PTH111


def find(name: str, named_by: str | None = None) -> str | None:
    """The absolute path of `name` if it exists. `named_by` is the YAML string that it was cut from."""
    beside = getattr(name if named_by is None else named_by, "folder", None)
    for folder in filter(None, (Path.cwd(), beside)):
        if name and os.path.exists(path := folder / _expanded(name)):  # noqa: PTH110
            return absolute(path)
    return None


def require(name: str, named_by: str | None = None) -> str:
    if found := find(name, named_by):
        return found
    raise ValueError(f"'{name}' is not in the working directory or beside the config")


def _input_file(value: Any) -> Any:
    return require(value) if isinstance(value, str) else value


def _model_path(value: Any) -> Any:
    if isinstance(value, Gone):
        return value
    if isinstance(value, str) and HUB_NAME.fullmatch(value) and not value.endswith((".yaml", ".yml")):
        return find(value) or value
    return _input_file(value)


def code_reference(value: Any) -> Any:
    """`file.py:name` gets an absolute path."""
    if isinstance(value, str) and ".py:" in value:
        file, _, name = value.rpartition(":")
        return f"{require(file, value)}:{name}"
    return built_in_name(value)


def built_in_name(value: Any) -> Any:
    """`GRPO` is `grpo`. A path of any kind stays as it is."""
    return value.strip().lower() if isinstance(value, str) and not {".", "/"} & {*value} else value


InputFile = Annotated[str, BeforeValidator(_input_file)]
ModelPath = Annotated[str, BeforeValidator(_model_path)]
CodeReference = Annotated[str, BeforeValidator(code_reference)]
