"""Rows of JSON: an object per line, objects spread over several lines, or one array of objects."""

import itertools
import json
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

from oneloop.data.files.text_lines import MAX_ROW_CHARACTERS, opens_document, read_lines, too_blank, too_large
from oneloop.runtime.errors import UserError

MAX_DEPTH = 32
_WINDOW = MAX_ROW_CHARACTERS + 16  # a row that is cut here fails to parse beyond the limit, even within `-Infinity`
_SPACE = re.compile(r"\s*")


def read_json(path: str) -> Iterator[tuple[str, dict[str, Any]]]:
    """The first line tells the layout, since `.json` and `.jsonl` are used for either."""
    lines = read_lines(path, documents=True)
    number, line = next(((number, line) for number, line in enumerate(lines, 1) if line.strip()), (0, ""))
    rest = itertools.chain([line], lines)
    if opens_document(line):
        yield from _document(path, rest, number)
        return
    for place, line in enumerate(rest, number):
        if line := line.strip():
            origin = f"{path}, line {place}"
            row, end = _decode(line, 0, origin)
            if end < len(line):
                raise UserError(f"{origin}: text follows the object, at column {end + 1}. Put one object on each line.")
            yield origin, row


def too_deep(origin: str) -> UserError:
    return UserError(f"{origin}: a row may nest {MAX_DEPTH} levels deep. Flatten or remove this one.")


def _document(path: str, blocks: Iterator[str], first_line: int) -> Iterator[tuple[str, dict[str, Any]]]:
    """`text` is a window on the file, which starts behind `column` characters of a line."""
    text, position, column = "", 0, 0
    line, counted = first_line, 0

    def here() -> str:
        nonlocal line, counted
        line, counted = line + text.count("\n", counted, position), position
        return f"{path}, line {line}"

    def read_on() -> bool:
        """Move the window to `position` and widen it fourfold, so that a long row is parsed only a few times."""
        nonlocal text, position, column, counted
        here()
        newline = text.rfind("\n", 0, position)
        column = position - newline - 1 + (column if newline < 0 else 0)
        parts = [text[position:]]
        size = kept = len(parts[0])
        while size <= min(4 * kept, _WINDOW) and (block := next(blocks, None)) is not None:
            parts.append(block)
            size += len(block)
        text, position, counted = "".join(parts), 0, 0
        return size > kept

    def skip_space(start: int) -> None:
        nonlocal position
        skipped = 0
        while (position := _SPACE.match(text, start).end()) == len(text):  # type: ignore[union-attr]
            start, skipped = 0, skipped + position - start
            if skipped > MAX_ROW_CHARACTERS:
                raise too_blank(here())
            if not read_on():
                break

    skip_space(0)
    if is_array := text.startswith("[", position):
        skip_space(position + 1)
    number = 1
    while position < len(text) and not (is_array and text[position] == "]"):
        origin = f"{here()} (row {number})"
        try:
            row, end = _decode(text, position, origin, column, line > first_line)
        except UserError:
            if read_on():  # the window may have cut the row
                continue
            raise
        yield origin, row
        number += 1
        skip_space(end)
        if text.startswith(",", position):
            skip_space(position + 1)
    if is_array:
        origin = here()
        if is_closed := text.startswith("]", position):
            skip_space(position + 1)
        if not is_closed or position < len(text):
            raise UserError(f"{origin}: the array must end with ], and nothing may follow it.")


def _decode(text: str, start: int, origin: str, column: int = 0, has_lines: bool = False) -> tuple[dict[str, Any], int]:
    """`column` and `has_lines` tell of what came before `text`."""
    try:
        row, end = _DECODER.raw_decode(text, start)
    except json.JSONDecodeError as error:
        if (len(text) if error.msg.startswith("Unterminated") else error.pos) - start > MAX_ROW_CHARACTERS:
            raise too_large(origin) from None
        place = f"line {text.count(chr(10), start, error.pos) + 1} of the row, " if has_lines or "\n" in text else ""
        column = error.colno + (column if error.lineno == 1 else 0)
        raise UserError(f"{origin}: not JSON ({error.msg.removesuffix(' at')} at {place}column {column}).") from None
    except ValueError as error:
        raise UserError(f"{origin}: {error}.") from None
    except RecursionError:
        raise too_deep(origin) from None
    if end - start > MAX_ROW_CHARACTERS:
        raise too_large(origin)
    if not isinstance(row, dict):
        raise UserError(f'{origin}: a row must be a JSON object, such as {{"prompt": "..."}}.')
    return row, end


def unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result = dict(pairs)
    if len(result) < len(pairs):
        ((key, _),) = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"the key {key!r:.80} appears twice. Remove one")
    return result


_DECODER = json.JSONDecoder(object_pairs_hook=unique_keys)
