"""Checksums of an object's attributes, by which a run notices state that no checkpoint holds."""

import contextlib
import functools
import inspect
import pickle
import sys
import sysconfig
import zlib
from typing import Any

import torch

# The content of these modules' objects is compared. Any other library's object, such as a tokenizer or an HTTP client,
# changes with use in ways that do not matter, and counts as changed only if it is replaced.
PLAIN_DATA_MODULES = ("builtins", "collections", "array", "random", "numpy")


def fingerprints(owner: Any) -> dict[str, int]:
    """Return a checksum of each attribute of a user's object, by name. A function's closure counts as attributes.

    A `functools.cached_property` is left out, and so is what a base class of oneloop's declares.
    """
    classes = type(owner).__mro__
    built_in_classes = [cls for cls in classes if cls.__module__.startswith("oneloop.")]
    attributes: dict[str, Any] = {}
    for cls in reversed(classes):
        if cls not in built_in_classes:  # A list or dict in the body of a class is state, too.
            attributes |= {name: value for name, value in vars(cls).items() if isinstance(value, list | dict | set)}
            slots = [name for name, value in vars(cls).items() if inspect.ismemberdescriptor(value)]
            attributes |= {name: getattr(owner, name, None) for name in slots}  # A `functools.partial` has these too.
    attributes |= getattr(owner, "__dict__", {})
    if inspect.isfunction(owner):
        with contextlib.suppress(ValueError):  # A variable of the closure has no value yet.
            attributes |= inspect.getclosurevars(owner).nonlocals

    checksums = {}
    for name, value in attributes.items():
        is_cached = isinstance(getattr(type(owner), name, None), functools.cached_property)
        if not (is_cached or name.startswith("__") or any(hasattr(cls, name) for cls in built_in_classes)):
            checksums[name] = _checksum(value, owner)
    return checksums


def _checksum(value: Any, owner: Any) -> int:
    """Return the CRC-32 of the value's pickle. For a value that cannot be pickled, return its identity."""
    sink = _ChecksumSink()
    try:
        _ContentPickler(sink, owner).dump(value)
    except Exception:
        return id(value)
    return sink.checksum


@functools.cache
def _is_users_module(name: str) -> bool:
    """Whether the module is a file of the user's, and not a part of oneloop, of Python or of an installed library."""
    file = getattr(sys.modules.get(name), "__file__", None)
    if not file or name.startswith("oneloop."):
        return False
    return not file.startswith(sysconfig.get_path("stdlib")) and "-packages/" not in file


class _ChecksumSink:
    """A file that keeps only the CRC-32 of what is written to it."""

    checksum = 0

    def write(self, data: Any) -> None:
        """Add the bytes to the checksum."""
        self.checksum = zlib.crc32(data, self.checksum)


class _ContentPickler(pickle.Pickler):
    """Pickles plain data and objects of the user's classes in full, a tensor by its sums, and all else by identity."""

    def __init__(self, sink: _ChecksumSink, owner: Any) -> None:
        super().__init__(sink, protocol=4)
        self.owner = owner
        self.owners_module = getattr(owner, "__module__", None)

    def reducer_override(self, value: Any) -> Any:
        """Return what to pickle in place of the value, or `NotImplemented` to pickle the value itself."""
        if value is tuple:  # Each replacement below is a call of this class.
            return NotImplemented
        if isinstance(value, torch.Tensor):
            return tuple, ([value.sum().item(), value.flatten()[::2].sum().item(), *value.shape],)
        if isinstance(value, torch.Generator):
            return tuple, (value.get_state().tolist(),)
        if isinstance(value, torch.nn.Module):
            return tuple, ([*value.parameters(), *value.buffers()],)
        if value is self.owner or inspect.isclass(value) or inspect.isfunction(value):
            return tuple, ([id(value)],)  # A lambda, as in a defaultdict, could not be pickled.
        module = type(value).__module__
        if module.partition(".")[0] in PLAIN_DATA_MODULES or module == self.owners_module or _is_users_module(module):
            return NotImplemented
        return tuple, ([id(value)],)
