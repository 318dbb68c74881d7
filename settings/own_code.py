"""What a user's class or function overrides and names. That tells which inputs and keys it can use, without a call."""

import contextlib
import dis
import functools
import itertools
import re
import sys
import sysconfig
from collections.abc import Iterator
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

SETTINGS = re.compile("config|cfg|options|objective")
LIBRARIES = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
LONGEST_TABLE = 1000  # a longer one holds data, and not functions


def is_built_in(item: Any) -> bool:
    return str(item.__module__).startswith("oneloop.")


def is_own(cls: type, method: str) -> bool:
    return not is_built_in(next(base for base in cls.__mro__ if method in vars(base)))


def reaches_built_in(cls: type, method: str) -> bool:
    """Whether the built-in method can run: it is inherited, or an override calls a method of that name."""
    return not is_own(cls, method) or f".{method}" in names_in(cls)


def names_in(root: Any, but: str = "") -> frozenset[str]:
    """The parameters, attributes, globals and strings in its code, and in the user's code that this leads to.

    An attribute is also there as `.NAME`, and one of what looks like settings as `config.NAME`. Of a library's
    functions only the parameters count. `but` is a method to leave out.
    """
    names, seen, left = set[str](), dict[int, Any](), [root]
    home = str(getattr(root, "__module__", "")).partition(".")[0]

    def is_users(item: Any) -> bool:
        module = getattr(item, "__name__" if isinstance(item, ModuleType) else "__module__", None) or "builtins"
        file = getattr(sys.modules.get(module), "__file__", None)
        package = module.partition(".")[0]
        return package != "oneloop" and (package == home or not (file or LIBRARIES[0]).startswith(LIBRARIES))

    while left:
        if id(item := left.pop()) in seen:
            continue
        seen[id(item)] = item
        if isinstance(item, FunctionType):
            code = item.__code__
            names |= (
                {*code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]} if not is_built_in(item) else set()
            )
            left += [*_enclosed(item), vars(item).get("__wrapped__")]
            if is_users(item):
                names |= (own := set(_names(code)))
                left += (found := [item.__globals__.get(name) for name in own])
                left += [vars(m).get(name) for m in found if isinstance(m, ModuleType) for name in own]
        elif isinstance(item, type):
            members = (pair for base in filter(is_users, item.__mro__) for pair in vars(base).items())
            left += [member for name, member in members if name != but and not isinstance(member, type)]
        else:
            left += _held(item, is_users(type(item)))
    return frozenset(names)


def _enclosed(function: FunctionType) -> Iterator[Any]:
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # it is empty
            yield from [cell.cell_contents] * (name != "__class__")


def _held(item: Any, is_users: bool) -> list[Any]:
    """What may be code within a value."""
    if isinstance(item, dict | list | tuple):
        return list(item.values() if isinstance(item, dict) else item) if len(item) <= LONGEST_TABLE else []
    if isinstance(item, MethodType):
        return [item.__func__, item.__self__]
    if isinstance(item, functools.partial | functools.cached_property):
        return [item.func, *getattr(item, "args", ()), getattr(item, "keywords", None)]
    if isinstance(item, property | staticmethod | classmethod):
        return [item.fget if isinstance(item, property) else item.__func__]
    attributes = getattr(item, "__dict__", {}) if is_users or callable(item) else {}
    return [type(item), attributes] if is_users else [attributes.get("__wrapped__")] * bool(attributes)


def _names(part: Any) -> Iterator[str]:
    if isinstance(part, str):
        yield part
    elif isinstance(part, CodeType):
        yield from _names((*part.co_names, *part.co_consts))
        for owner, step in itertools.pairwise(dis.get_instructions(part)):
            if step.opname.startswith(("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR")):
                yield f".{step.argval}"
                yield from [f"config.{step.argval}"] * bool(SETTINGS.search(str(owner.argval)))
    elif isinstance(part, tuple | frozenset):
        for item in part:
            yield from _names(item)
