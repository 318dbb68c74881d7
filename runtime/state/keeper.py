"""Saves and restores the state of one object of a user's, through its `state_dict` and `load_state_dict`."""

import io
import pickle
from typing import Any, Protocol

import torch

from oneloop.runtime import ranks
from oneloop.runtime.errors import UserError, reporting_errors_of, summarize_error
from oneloop.runtime.state.fingerprints import fingerprints

# Every `torch.nn.Module` has a `state_dict`, also a frozen judge that must not be copied after each step. So the
# inherited method counts only for a module of up to this many bytes.
MAX_INHERITED_STATE_BYTES = 64 * 2**20


class Keeper(Protocol):
    """What a phase needs from the keeper of an object's state. An isolated reward's object is in another process."""

    has_state: bool

    def save(self) -> bytes:
        """Return the object's state. It must have one."""

    def load(self, state: bytes) -> None:
        """Give the object a state that `save` has returned, in this run or an earlier one."""

    def watch(self) -> None:
        """Remember the object's attributes as they are now."""

    def changed_attributes(self) -> list[str]:
        """Return the names of the attributes that have changed since `watch` was called."""


class ObjectKeeper:
    """The `Keeper` of an object in this process. `label` names the object in messages."""

    def __init__(self, label: str, owner: Any) -> None:
        """Raise `UserError` if the object has only one of `state_dict` and `load_state_dict`."""
        self.label = label
        self.owner = owner
        self.has_state = hasattr(owner, "state_dict") and not _is_a_large_plain_module(owner)
        if hasattr(owner, "state_dict") != hasattr(owner, "load_state_dict"):
            raise UserError(f"{label}: it needs both state_dict() and load_state_dict(state), and has only one.")
        self._watched: dict[str, int] = {}

    def save(self) -> bytes:
        """Call `state_dict`, and return its result as `torch.save` writes it. Later changes do not affect that copy."""
        with reporting_errors_of(self.owner.state_dict, f"{self.label}: state_dict"):
            state = self.owner.state_dict()
        if state is None:
            raise UserError(f"{self.label}: state_dict returned None. It must return the state.")
        buffer = io.BytesIO()
        try:
            torch.save(state, buffer, pickle_protocol=pickle.HIGHEST_PROTOCOL)
        except Exception as error:
            raise UserError(
                f"{self.label}: what state_dict returned cannot be saved ({summarize_error(error)}). "
                "Return tensors and values that pickle can write, and no lambda, open file or connection."
            ) from None
        return buffer.getvalue()

    def load(self, state: bytes) -> None:
        """Call `load_state_dict` with a saved state. Tensors that were on any GPU arrive on this rank's device."""
        with reporting_errors_of(self.owner.load_state_dict, f"{self.label}: loading its state"):
            self.owner.load_state_dict(torch.load(io.BytesIO(state), _to_own_device, weights_only=False))

    def watch(self) -> None:
        """Remember a checksum of each of the object's attributes."""
        self._watched = fingerprints(self.owner)

    def changed_attributes(self) -> list[str]:
        """Return the sorted names of the attributes that were changed, added or removed since `watch` was called."""
        return sorted({name for name, _ in self._watched.items() ^ fingerprints(self.owner).items()})


def _is_a_large_plain_module(owner: Any) -> bool:
    """Whether the object's `state_dict` is torch's own method, of a module of over 64 MiB."""
    method = owner.state_dict
    if getattr(method, "__func__", None) is not torch.nn.Module.state_dict:
        return False
    module = method.__self__  # The object may be a wrapper that passes attributes on.
    return sum(tensor.nbytes for tensor in (*module.parameters(), *module.buffers())) > MAX_INHERITED_STATE_BYTES


def _to_own_device(storage: Any, saved_on: str) -> Any:
    """The `map_location` of `torch.load`, which passes each storage on the CPU, with the device it was saved on."""
    return storage if saved_on == "cpu" else storage.to(device=ranks.device())
