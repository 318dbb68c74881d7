"""A sample's ids as the loop stores them, and as the lists that users' code reads."""

from array import array
from collections.abc import Sequence
from typing import Any

_ONE_OF_EACH: dict[int, int] = {}


def id_list(ids: Sequence[int]) -> list[int]:
    """A new list. All such lists share one object for each id, so an entry takes 8 bytes and not 40."""
    return list(map(_ONE_OF_EACH.setdefault, ids, ids))


def list_when_read(name: str) -> Any:
    def read(sample: Any) -> Any:
        if isinstance(value := vars(sample)[name], array):
            value = vars(sample)[name] = value.tolist() if value.typecode == "f" else id_list(value)
        elif name == "prompt_ids" and hasattr(value, "tolist"):
            return id_list(value.tolist())  # not kept: each turn would hold its whole history
        return value

    return property(read, lambda sample, value: vars(sample).update({name: value}))


class ProcessorIds(list[int]):
    """A prompt with images as users' code gets it. A sample that is given these takes `own`, which say which images."""

    def __init__(self, own: Sequence[int], token: int) -> None:
        super().__init__(token if one < 0 else int(one) for one in own)
        self.own, self.token = own, token


def _read_prompt(sample: Any) -> list[int]:
    token = sample.image_token_id
    return OWN_PROMPT.fget(sample) if token is None else ProcessorIds(OWN_PROMPT.fget(sample), token)


def _write_prompt(sample: Any, value: Any) -> None:
    is_unchanged = isinstance(value, ProcessorIds) and value == ProcessorIds(value.own, value.token)
    OWN_PROMPT.fset(sample, value.own if is_unchanged else value)


OWN_PROMPT = list_when_read("prompt_ids")  # in which an image's ids are negative
USERS_PROMPT: Any = property(_read_prompt, _write_prompt)
