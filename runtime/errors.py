"""The one exception that is shown without a traceback, and the parts of messages."""

import difflib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from oneloop.runtime.redaction import redact


class UserError(ValueError):
    """A mistake in config or data. Its message names the cause and, where there is one, the way out."""


@dataclass(frozen=True)
class Note:
    """Equal to any note of the same text, so that `print0_once` says it for the first row alone."""

    text: str
    origin: str = field(compare=False)

    def __str__(self) -> str:
        return f"note: {self.text}" + (f" (First: {self.origin}.)" if self.origin else "")


@contextmanager
def located(origin: str) -> Iterator[None]:
    """Puts an example's file and row before a message."""
    try:
        yield
    except UserError as error:
        error.args = (f"{origin or 'An example'}: {error}",)
        raise


def nearest(wrong: str, known: Iterable[str]) -> str:
    """A hint to append to a message about an unknown name."""
    names = sorted(known)
    close = difflib.get_close_matches(wrong, names, n=1)
    return f"Did you mean '{close[0]}'?" if close else f"Known: {', '.join(names) or 'none'}."


def text_of(value: object) -> str:
    """`str(value)`, for a user's object or exception whose `__str__` may raise."""
    try:
        return str(value)
    except Exception:
        return f"({type(value).__name__}, whose __str__ raises)"


def brief(error: BaseException) -> str:
    """A library's exception as one line."""
    lines = redact(text_of(error)).strip().splitlines()
    return f"{type(error).__name__}: {lines[0][:300]}" if lines else type(error).__name__
