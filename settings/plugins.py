"""From a name in the config to the class or function: a built-in, `file.py:name` or `package.module.name`."""

import contextlib
import functools
import importlib.machinery
import importlib.util
import pkgutil
import re
import sys
import traceback
from collections.abc import Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from oneloop.runtime.errors import UserError, brief, nearest
from oneloop.settings.paths import ROOT

TASKS = {"prompts": "oneloop.data.prompts:PromptsTask"}
TOOLS: dict[str, str] = {}
with contextlib.suppress(ImportError, AttributeError):  # tasks/ may be deleted, or emptied
    TASKS |= pkgutil.resolve_name("oneloop.tasks:BUILT_IN")
    TOOLS |= pkgutil.resolve_name("oneloop.tasks:TOOLS")
OBJECTIVES = {
    "grpo": "oneloop.losses.grpo:Grpo",
    "sft": "oneloop.losses.sft:Sft",
    "self_distill": "oneloop.losses.distill.self_distill:SelfDistill",
    "distill": "oneloop.losses.distill.distill:Distill",
    "routed": "oneloop.losses.routed:Routed",
}
IMPORT_PATH = re.compile(r"\w+(\.\w+)*[.:]\w+")


def load(key: str, reference: str, built_in: Mapping[str, str]) -> Any:
    """`key` is the config key that holds `reference`, for messages."""
    if reference in built_in:
        return pkgutil.resolve_name(built_in[reference])
    if IMPORT_PATH.fullmatch(reference) and ".py:" not in reference and not reference.endswith(".py"):
        return _import_path(key, reference)
    if ".py:" not in reference:
        is_model = key.startswith("task.rewards.") and "/" in reference and not reference.endswith(".py")
        other = "a reward model as {model: NAME}" if is_model else "file.py:name"
        raise UserError(f"{key}: unknown name '{reference}'. {nearest(reference, built_in)} Or give {other}.")
    file, _, name = reference.rpartition(":")
    try:
        module = _import_file(Path(file))
    except Exception as error:
        raise UserError(f"{key}: importing {file} raised {blame(error, file)}") from None
    return _member(key, module, file, name)


def _import_path(key: str, reference: str) -> Any:
    """Of an installed package, or one in the working directory."""
    path, _, name = reference.replace(":", ".").rpartition(".")
    if path.partition(".")[0] == "__main__":
        raise UserError(
            f"{key}: the ranks cannot import a script or a notebook. Put {name} into a file: file.py:{name}."
        )
    if str(Path.cwd()) not in sys.path:
        _add_to_path(Path.cwd())
    try:
        module = importlib.import_module(path)
    except Exception as error:
        raise UserError(f"{key}: importing {path} raised {blame(error, '')}") from None
    return _member(key, module, path, name)


def _member(key: str, module: ModuleType, file: str, name: str) -> Any:
    if not hasattr(module, name):
        public = [item for item, value in vars(module).items() if callable(value) and item[0] != "_"]
        raise UserError(f"{key}: {file} defines no '{name}'. {nearest(name, public)}")
    return getattr(module, name)


def blame(error: BaseException, file: str) -> str:
    """An exception in one line, with the last line of the user's `file` that it passed through."""
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename == file]
    return brief(error) + (f"\n  at {file}:{frames[-1].lineno}: {frames[-1].line}" if frames else "")


def file_of(reference: str) -> str:
    """The file of something that `load` has loaded, for `blame`."""
    if ".py:" in reference:
        return reference.rpartition(":")[0]
    return getattr(sys.modules.get(reference.replace(":", ".").rpartition(".")[0]), "__file__", None) or ""


@functools.cache
def _import_file(path: Path) -> ModuleType:
    name = f"oneloop_user_{len(sys.modules)}_{path.stem}"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec and spec.loader
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    _add_to_path(path.parent)
    spec.loader.exec_module(module)
    return module


def _add_to_path(folder: Path) -> None:
    """A user's file finds its neighbours. They shadow no library, and the checkout's own `tasks/` shadows none."""
    sys.path.append(str(folder))
    others = [entry for entry in sys.path if Path(entry).resolve() != ROOT]
    sys.path.sort(key=lambda entry: entry not in others)
    for part in ROOT.glob("oneloop/*/__init__.py"):  # a folder without that file would lose, wherever it stands
        if (spec := importlib.machinery.PathFinder.find_spec(part.parent.name, others)) and not spec.origin:
            sys.modules.setdefault(spec.name, importlib.util.module_from_spec(spec))
