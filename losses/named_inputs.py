"""Find out which of the four on-request inputs a user's loss names, such as `tokens.reference_logp`.

The passes of a reference and a teacher involve all ranks and come before the loss, so they cannot wait until the loss
reads their result. This is the only place where oneloop looks into users' compiled code. A name too many costs a pass
and changes no result. A name that is missed leaves the input None, and the error then points to `token_inputs`.
"""

import contextlib
import functools
import sys
import sysconfig
from collections.abc import Iterator
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from oneloop.records import ON_REQUEST

LIBRARY_FOLDERS = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
LONGEST_TABLE = 1000  # A longer dict or list holds data, and is not searched for functions.


def inputs_named_by(objective_class: type) -> frozenset[str]:
    """Return which optional loss inputs, such as `reference_logp` or `divergence`, a user's objective class mentions.

    This searches the compiled code of the class's methods, and of the user's code that they refer to, for the names in
    `ON_REQUEST`. None of that code is run.
    """
    home_package = objective_class.__module__.partition(".")[0]
    names: set[str] = set()
    visited: dict[int, Any] = {}  # It holds the objects too, so that no id is used again.
    to_visit: list[Any] = [objective_class]
    while to_visit:
        item = to_visit.pop()
        if id(item) in visited:
            continue
        visited[id(item)] = item
        if isinstance(item, FunctionType):
            to_visit += _wrapped_by(item)
            if _is_users_code(item, home_package):
                function_names = set(_names_in(item.__code__))
                names |= function_names
                to_visit += _globals_named(item, function_names)
        elif isinstance(item, type):
            to_visit += _users_members(item, home_package)
        else:
            to_visit += _contents(item, home_package)
    return frozenset(names.intersection(ON_REQUEST))


def _is_users_code(item: Any, home_package: str) -> bool:
    """Whether a function or class is the user's: in `home_package`, or in a file outside the installed libraries.

    `home_package` is the top-level package of the user's objective. oneloop's own code never counts.
    """
    module = getattr(item, "__module__", None) or "builtins"
    package = module.partition(".")[0]
    if package == "oneloop":
        return False
    file = getattr(sys.modules.get(module), "__file__", None)
    return package == home_package or (file is not None and not file.startswith(LIBRARY_FOLDERS))


def _names_in(part: Any) -> Iterator[str]:
    """Yield the attribute names, global names and strings of a code object, and of the functions nested in it."""
    if isinstance(part, str):
        yield part
    elif isinstance(part, CodeType):
        yield from _names_in((*part.co_names, *part.co_consts))
    elif isinstance(part, tuple | frozenset):
        for item in part:
            yield from _names_in(item)


def _wrapped_by(function: FunctionType) -> list[Any]:
    """Return the function's `__wrapped__` (or None) and its closure's values, which include any decorated function."""
    values = [vars(function).get("__wrapped__")]
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        if name != "__class__":
            with contextlib.suppress(ValueError):  # The cell is empty.
                values.append(cell.cell_contents)
    return values


def _globals_named(function: FunctionType, names: set[str]) -> list[Any]:
    """Return the values of the function's global variables that have these names. A missing name gives None.

    For each value that is a module, the module's attributes of these names are added.
    """
    values = [function.__globals__.get(name) for name in names]
    modules = [value for value in values if isinstance(value, ModuleType)]
    return values + [vars(module).get(name) for module in modules for name in names]


def _users_members(cls: type, home_package: str) -> list[Any]:
    """Return the methods and other attribute values of the class and its bases, skipping oneloop's and libraries'.

    Nested classes are left out. So is the `divergence` method, which computes a loss input and does not read one.
    `home_package` is the top-level package of the user's objective, whose classes count even if it is installed.
    """
    members = []
    for base in cls.__mro__:
        if _is_users_code(base, home_package):
            members += [
                item for name, item in vars(base).items() if name != "divergence" and not isinstance(item, type)
            ]
    return members


def _contents(item: Any, home_package: str) -> list[Any]:
    """Return the objects inside `item` that a search for a user's functions should visit next.

    These are a container's items, the function and any bound arguments of a method, partial, property or decorator, or
    the class and `__dict__` of a user's object. A container of over `LONGEST_TABLE` items gives none.
    """
    if isinstance(item, dict | list | tuple):
        if len(item) > LONGEST_TABLE:
            return []
        return list(item.values() if isinstance(item, dict) else item)
    if isinstance(item, MethodType):
        return [item.__func__, item.__self__]
    if isinstance(item, functools.partial):
        return [item.func, *item.args, item.keywords]
    if isinstance(item, functools.cached_property):
        return [item.func]
    if isinstance(item, property):
        return [item.fget]
    if isinstance(item, staticmethod | classmethod):
        return [item.__func__]
    if _is_users_code(type(item), home_package):
        return [type(item), getattr(item, "__dict__", {})]
    if callable(item):  # A library's decorator, such as functools.cache, may have wrapped a user's function.
        return [getattr(item, "__dict__", {}).get("__wrapped__")]
    return []
