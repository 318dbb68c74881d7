"""From a name in the config to the class or function: a built-in, or `file.py:name`."""

import contextlib
import functools
import importlib.machinery
import importlib.util
import pkgutil
import sys
import traceback
from collections.abc import Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from oneloop.runtime.errors import UserError, brief, nearest
from oneloop.settings.paths import ROOT

TASKS = {"prompts": "oneloop.data.prompts:PromptsTask"}
with contextlib.suppress(ImportError, AttributeError):  # tasks/ may be deleted, or emptied
    TASKS |= pkgutil.resolve_name("oneloop.tasks:BUILT_IN")
OBJECTIVES = {
    "grpo": "oneloop.losses.grpo:Grpo",
    "sft": "oneloop.losses.sft:Sft",
    "self_distill": "oneloop.losses.self_distill:SelfDistill",
    "distill": "oneloop.losses.distill:Distill",
    "routed": "oneloop.losses.routed:Routed",
}


def load(key: str, reference: str, built_in: Mapping[str, str]) -> Any:
    """`key` is the config key that holds `reference`, for messages."""
    if reference in built_in:
        return pkgutil.resolve_name(built_in[reference])
    if ".py:" not in reference:
        raise UserError(f"{key}: unknown name '{reference}'. {nearest(reference, built_in)} Or give file.py:name.")
    file, _, name = reference.rpartition(":")
    try:
        module = _import_file(Path(file))
    except Exception as error:
        raise UserError(f"{key}: importing {file} raised {blame(error, file)}") from None
    if not hasattr(module, name):
        public = [item for item, value in vars(module).items() if callable(value) and item[0] != "_"]
        raise UserError(f"{key}: {file} defines no '{name}'. {nearest(name, public)}")
    return getattr(module, name)


def blame(error: BaseException, file: str) -> str:
    """An exception in one line, with the last line of the user's `file` that it passed through."""
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename == file]
    return brief(error) + (f"\n  at {file}:{frames[-1].lineno}: {frames[-1].line}" if frames else "")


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
