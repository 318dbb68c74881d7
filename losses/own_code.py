"""What a user's subclass overrides and names. That tells, before weights load, which inputs and keys it can use."""

import dis
import inspect
import itertools
import re
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import Any

SETTINGS = re.compile("config|cfg|options|objective")


def is_built_in(cls: type) -> bool:
    return cls.__module__.startswith("oneloop.")


def is_own(cls: type, method: str) -> bool:
    return not is_built_in(next(base for base in cls.__mro__ if method in vars(base)))


def reaches_built_in(cls: type, method: str) -> bool:
    """Whether the built-in method can run: it is inherited, or an override calls a method of that name."""
    return not is_own(cls, method) or method in names_in(cls)


def names_in(cls: type) -> frozenset[str]:
    """The attributes, globals and strings in its own methods, and in what those name of their own modules.

    An attribute of what looks like settings is also there as `config.NAME`.
    """
    names, seen = set[str](), set[int]()
    left: list[Any] = [base for base in cls.__mro__ if not is_built_in(base)]
    while left:
        if id(item := left.pop()) in seen:
            continue
        seen.add(id(item))
        if isinstance(item, type):
            left += [member for member in vars(item).values() if not isinstance(member, type)]
        elif isinstance(item, FunctionType):
            names |= (own := set(_names(item.__code__)))
            neighbours = (item.__globals__.get(name) for name in own)
            left += [other for other in neighbours if getattr(other, "__module__", None) == item.__module__]
        for holder in ("__wrapped__", "__func__", "fget", "func"):  # decorators, properties and partials
            left += [getattr(item, holder, None)] * (inspect.getattr_static(item, holder, None) is not None)
    return frozenset(names)


def _names(part: Any) -> Iterator[str]:
    if isinstance(part, str):
        yield part
    elif isinstance(part, CodeType):
        yield from _names((*part.co_names, *part.co_consts))
        steps = itertools.pairwise(dis.get_instructions(part))
        yield from (f"config.{key.argval}" for owner, key in steps if SETTINGS.search(str(owner.argval)))
    elif isinstance(part, tuple | frozenset):
        for item in part:
            yield from _names(item)
