"""Reads the rows of a JSON file: one object on each line, objects that span several lines, or one array of objects."""

import itertools
import json
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

from oneloop.data.files.text_lines import (
    MAX_ROW_CHARACTERS,
    read_lines,
    row_too_large,
    starts_multiline_json,
    too_much_space,
)
from oneloop.runtime.errors import UserError

MAX_DEPTH = 32
# The most characters to buffer for one row. With the margin, a row that is cut here fails to parse at a position beyond
# the limit, even if the cut is within `-Infinity`.
_WINDOW = MAX_ROW_CHARACTERS + 16
_SPACE = re.compile(r"\s*")


def read_json(path: str) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield `(origin, row)` for each object in a JSON file, where `origin` names the row in error messages.

    The file may be JSON Lines, one array of objects, or a series of objects that span several lines. Its first line
    tells which, and its suffix does not matter.
    """
    lines = read_lines(path, json_in_blocks=True)
    first_number = 1
    for first_line in lines:
        if first_line.strip():
            break
        first_number += 1
    else:
        return
    remaining = itertools.chain([first_line], lines)
    if starts_multiline_json(first_line):
        yield from _read_multiline_json(_Buffer(path, remaining, first_number))
    else:
        yield from _read_json_lines(path, remaining, first_number)


def _read_json_lines(path: str, lines: Iterator[str], first_number: int) -> Iterator[tuple[str, dict[str, Any]]]:
    """Parse each line that is not blank as one JSON object, and yield `("PATH, line N", object)`.

    `first_number` is the line number of the first of `lines`. Raises `UserError` for a line that is anything else.
    """
    for number, line in enumerate(lines, first_number):
        text = line.strip()
        if not text:
            continue
        origin = f"{path}, line {number}"
        row, end = _parse_row(text, 0, origin)
        if end < len(text):
            raise UserError(f"{origin}: text follows the object, at column {end + 1}. Put one object on each line.")
        yield origin, row


class _Buffer:
    """A sliding window on a file that is read in blocks, with a cursor whose line number is known."""

    def __init__(self, path: str, blocks: Iterator[str], first_line: int) -> None:
        """Start an empty read buffer over `blocks`, the chunks of a file's text from line number `first_line` on."""
        self.path = path
        self.blocks = blocks
        self.first_line = first_line
        self.text = ""
        self.position = 0  # the cursor, as an index into `text`
        self.column_offset = 0  # how many characters of its first line `text` lacks
        self.line = first_line  # the line number at `_counted_until`
        self._counted_until = 0

    @property
    def next_character(self) -> str:
        """The character at the cursor. It is empty at the end of the buffered text."""
        return self.text[self.position : self.position + 1]

    def location(self) -> str:
        """Return the file and the cursor's line number, for an error message."""
        self._count_lines()
        return f"{self.path}, line {self.line}"

    def read_more(self) -> bool:
        """Drop the buffered text before the cursor, and append more of the file. Return whether any text was added.

        The text grows fourfold, up to `_WINDOW` characters, so that a long row is parsed only a few times.
        """
        self._count_lines()
        last_newline = self.text.rfind("\n", 0, self.position)
        if last_newline < 0:
            self.column_offset += self.position
        else:
            self.column_offset = self.position - last_newline - 1

        parts = [self.text[self.position :]]
        kept_size = len(parts[0])
        size = kept_size
        while size <= min(4 * kept_size, _WINDOW) and (block := next(self.blocks, None)) is not None:
            parts.append(block)
            size += len(block)
        self.text = "".join(parts)
        self.position = 0
        self._counted_until = 0
        return size > kept_size

    def skip_space_from(self, start: int) -> None:
        """Move the cursor to the first character from `start` on that is not white space, or to the end of the file.

        It reads more of the file as needed. Raises `UserError` if the white space is longer than a row may be.
        """
        skipped = 0
        while True:
            space = _SPACE.match(self.text, start)
            assert space is not None
            self.position = space.end()
            if self.position < len(self.text):
                return
            skipped += self.position - start
            if skipped > MAX_ROW_CHARACTERS:
                raise too_much_space(self.location())
            if not self.read_more():
                return
            start = 0

    def consume(self, character: str) -> bool:
        """If this character is at the cursor, move past it and any white space after it. Return whether it was."""
        if self.next_character != character:
            return False
        self.skip_space_from(self.position + 1)
        return True

    def _count_lines(self) -> None:
        """Advance `self.line` to the line that the cursor is on."""
        self.line += self.text.count("\n", self._counted_until, self.position)
        self._counted_until = self.position


def _read_multiline_json(buffer: _Buffer) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield `(origin, row)` for each object of a JSON array, or of a series of objects, without loading the whole file.

    `origin` names the file, line and row for error messages. Raises `UserError` for malformed JSON.
    """
    buffer.skip_space_from(0)
    is_array = buffer.consume("[")
    number = 1
    while buffer.next_character and not (is_array and buffer.next_character == "]"):
        origin = f"{buffer.location()} (row {number})"
        follows_other_lines = buffer.line > buffer.first_line
        try:
            row, end = _parse_row(buffer.text, buffer.position, origin, buffer.column_offset, follows_other_lines)
        except UserError:
            if buffer.read_more():  # The buffer may have ended within the row.
                continue
            raise
        yield origin, row
        number += 1
        buffer.skip_space_from(end)
        buffer.consume(",")
    if is_array:
        origin = buffer.location()
        is_closed = buffer.consume("]")
        if not is_closed or buffer.next_character:
            raise UserError(f"{origin}: the array must end with ], and nothing may follow it.")


def _parse_row(
    text: str, start: int, origin: str, column_offset: int = 0, follows_other_lines: bool = False
) -> tuple[dict[str, Any], int]:
    """Parse the JSON object at `start`, and return it with the position at which it ends.

    Raises `UserError` if it is malformed, too large or no object, or if it repeats a key. The last three arguments only
    give that error its location: the row's name, how many characters of its first line `text` lacks, and whether the
    row starts below the file's first line of text.
    """
    try:
        row, end = _DECODER.raw_decode(text, start)
    except json.JSONDecodeError as error:
        reached = len(text) if error.msg.startswith("Unterminated") else error.pos
        if reached - start > MAX_ROW_CHARACTERS:
            raise row_too_large(origin) from None
        column = error.colno + (column_offset if error.lineno == 1 else 0)
        place = f"column {column}"
        if follows_other_lines or "\n" in text:
            line_in_row = text.count("\n", start, error.pos) + 1
            place = f"line {line_in_row} of the row, {place}"
        raise UserError(f"{origin}: not JSON ({error.msg.removesuffix(' at')} at {place}).") from None
    except ValueError as error:
        raise UserError(f"{origin}: {error}.") from None
    except RecursionError:
        raise row_too_deep(origin) from None
    if end - start > MAX_ROW_CHARACTERS:
        raise row_too_large(origin)
    if not isinstance(row, dict):
        raise UserError(f'{origin}: a row must be a JSON object, such as {{"prompt": "..."}}.')
    return row, end


def row_too_deep(origin: str) -> UserError:
    """Return the error for a row that is nested more than `MAX_DEPTH` levels deep."""
    return UserError(f"{origin}: a row may nest {MAX_DEPTH} levels deep. Flatten or remove this one.")


def unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Build a dict, and raise `ValueError` if a key appears twice. This is an `object_pairs_hook` for `json`."""
    result = dict(pairs)
    if len(result) < len(pairs):
        repeated_key, _ = Counter(key for key, _ in pairs).most_common(1)[0]
        raise ValueError(f"the key {repeated_key!r:.80} appears twice. Remove one")
    return result


_DECODER = json.JSONDecoder(object_pairs_hook=unique_keys)
