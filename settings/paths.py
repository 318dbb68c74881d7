"""Finds the files that config values name, and makes their paths absolute.

A relative path is looked up in the working directory first, and then beside the YAML file that holds it.
"""

import os
import re
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator

ROOT = Path(__file__).resolve().parents[1]  # the checkout, or the installed package
HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


class DeletedModelPath(str):
    """The path of a start model that no longer exists. Validation accepts it, since the run has saved its own copy."""


def absolute(path: str | Path) -> str:
    """Return the absolute form of a path, with `~` expanded.

    Symbolic links are not followed, because a hub cache's files are links to blobs that have lost their suffix.
    """
    return os.path.abspath(_expand_home(path))  # noqa: PTH100


def _expand_home(path: str | Path) -> str:
    """Expand a leading `~`. As in a shell, `~name` stays as it is if there is no such user, where pathlib raises."""
    return os.path.expanduser(path)  # noqa: PTH111


def find(name: str, named_by: str | None = None) -> str | None:
    """Return the absolute path of `name` in the working directory, or else beside its YAML config, or else None.

    A string that was read from YAML carries its file's folder as an attribute, but a part cut from that string does
    not. So if `name` is such a part, pass the whole string as `named_by`.
    """
    config_folder = getattr(name if named_by is None else named_by, "folder", None)
    folders = [Path.cwd()]
    if config_folder:
        folders.append(config_folder)
    for folder in folders:
        path = folder / _expand_home(name)
        if name and os.path.exists(path):  # noqa: PTH110
            return absolute(path)
    return None


def require(name: str, named_by: str | None = None) -> str:
    """Return the absolute path of `name` in the working directory, or else beside its YAML config.

    Raises a ValueError if it is in neither. If `name` was cut from a longer config string, pass that string as
    `named_by`, since only it carries the config's folder.
    """
    path = find(name, named_by)
    if path is None:
        raise ValueError(f"'{name}' is not in the working directory or beside the config")
    return path


def _input_file(value: Any) -> Any:
    """Validate a config value that names a file: return its absolute path, or raise a ValueError if it is missing.

    The file is looked for in the working directory, and then beside the YAML config. A value that is not a `str` is
    returned unchanged.
    """
    return require(value) if isinstance(value, str) else value


def _model_path(value: Any) -> Any:
    """Return a config's model name as an absolute path if it exists locally, or unchanged if it could be a hub name.

    Any other string raises a ValueError, except a `DeletedModelPath`, which is returned as it is.
    """
    if isinstance(value, DeletedModelPath):
        return value
    if isinstance(value, str) and HUB_NAME.fullmatch(value) and not value.endswith((".yaml", ".yml")):
        return find(value) or value
    return _input_file(value)


def code_reference(value: Any) -> Any:
    """Return a config's name for a function or class in normal form. Nothing is imported.

    In `file.py:name`, the file's path is made absolute, and a missing file raises a ValueError. A built-in's short name
    is put in lower case. An import path stays as it is.
    """
    if isinstance(value, str) and ".py:" in value:
        file, _, name = value.rpartition(":")
        return f"{require(file, value)}:{name}"
    return built_in_name(value)


def command_word(word: Any) -> Any:
    """Return one word of a config's command: a number as text, and a file such as `agent.js` as its absolute path.

    A word without a dot or a slash is never taken for a file.
    """
    if type(word) in (int, float):
        return str(word)
    looks_like_a_file = isinstance(word, str) and ("." in word or "/" in word)
    path = find(word) if looks_like_a_file else None
    return path if path and Path(path).is_file() else word


def built_in_name(value: Any) -> Any:
    """Return a short name such as `GRPO` stripped and in lower case. A value with a dot or a slash stays as it is."""
    if isinstance(value, str) and "." not in value and "/" not in value:
        return value.strip().lower()
    return value


InputFile = Annotated[str, BeforeValidator(_input_file)]
ModelPath = Annotated[str, BeforeValidator(_model_path)]
CodeReference = Annotated[str, BeforeValidator(code_reference)]
