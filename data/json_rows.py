"""Rows of JSON: an object per line, objects spread over several lines, or one array of objects."""

import itertools
import json
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

from oneloop.data.text_lines import MAX_ROW_CHARACTERS, read_lines, too_large
from oneloop.runtime.errors import UserError

MAX_DEPTH = 32
_SPACE = re.compile(r"\s*")


def read_json(path: str) -> Iterator[tuple[str, dict[str, Any]]]:
    """The first line tells the layout, since `.json` and `.jsonl` are used for either."""
    lines = read_lines(path, whole_arrays=True)
    number, line = next(((number, line) for number, line in enumerate(lines, 1) if line.strip()), (0, ""))
    rest = itertools.chain([line], lines)
    if line.lstrip().startswith("[") or line.rstrip().endswith(("{", "[", ",")):
        yield from _document(path, "".join(rest), number)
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


def _document(path: str, text: str, line: int) -> Iterator[tuple[str, dict[str, Any]]]:
    counted = 0

    def skip_space(position: int) -> int:
        return _SPACE.match(text, position).end()  # type: ignore[union-attr]

    def line_at(position: int) -> str:
        nonlocal line, counted
        line, counted = line + text.count("\n", counted, position), position
        return f"{path}, line {line}"

    position = skip_space(0)
    if is_array := text.startswith("[", position):
        position = skip_space(position + 1)
    for number in itertools.count(1):
        if position == len(text) or (is_array and text[position] == "]"):
            break
        origin = f"{line_at(position)} (row {number})"
        row, end = _decode(text, position, origin)
        yield origin, row
        position = skip_space(end)
        if text.startswith(",", position):
            position = skip_space(position + 1)
    if is_array and text[position:].strip() != "]":
        raise UserError(f"{line_at(position)}: the array must end with ], and nothing may follow it.")


def _decode(text: str, start: int, origin: str) -> tuple[dict[str, Any], int]:
    try:
        row, end = _DECODER.raw_decode(text, start)
    except json.JSONDecodeError as error:
        place = f"line {text.count(chr(10), start, error.pos) + 1} of the row, " if "\n" in text else ""
        raise UserError(
            f"{origin}: not JSON ({error.msg.removesuffix(' at')} at {place}column {error.colno})."
        ) from None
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
