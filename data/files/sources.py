"""Rows of a user's data: a file or a hub data set, whole or a slice of it."""

import itertools
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any, TypeVar

from pydantic import BeforeValidator

from oneloop.data.files.arrow_rows import read_data_set, read_parquet
from oneloop.data.files.json_rows import MAX_DEPTH, read_json, too_deep
from oneloop.data.files.sizes import Budget, check_text_file
from oneloop.data.files.table_rows import read_table
from oneloop.data.files.text_lines import MAX_ROW_CHARACTERS, NOT_TEXT, too_large
from oneloop.runtime.errors import UserError
from oneloop.settings import paths

T = TypeVar("T")
READERS: dict[str, Callable[[str], Iterator[tuple[str, dict[str, Any]]]]] = {
    ".jsonl": read_json,
    ".ndjson": read_json,
    ".json": read_json,
    ".csv": read_table,
    ".tsv": read_table,
    ".parquet": read_parquet,
}
# The columns that may hold images, and what takes those out of a row, given its origin.
ImageColumns = tuple[Collection[str], Callable[[str, dict[str, Any]], dict[str, Any]]]
_SLICE = re.compile(r"\[ *(-?\d{1,18}%?)? *: *(-?\d{1,18}%?)? *\]$")
_DATA_SET = re.compile(r"(?P<name>.+?)(:(?P<subset>[\w.-]+))?:(?P<split>[\w.]+)")


def read_rows(
    source: str, expected: Sequence[str] = (), held: bool = True, images: ImageColumns | None = None
) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each row of a `DataSource`, behind the words that name it in a message. `expected` columns find a header.

    Rows that the caller keeps are `held`, and must fit in memory together, once their `images` are set aside.
    """
    name, bounds = cut_slice(source)
    budget, (bulky, set_aside) = Budget(source) if held else None, images or ((), lambda _, row: row)
    for origin, row in within(bounds, lambda: _all_rows(name, expected, None if bounds else budget, bulky)):
        row = set_aside(origin, row)
        if (size := _checked_size(row, origin)) > MAX_ROW_CHARACTERS:
            raise too_large(origin)
        if budget:
            budget.add_row(size)
        yield origin, row


def folder_of(source: str) -> Path:
    """To which the paths in its rows are relative: a file's folder, a data set's own, or else the working one."""
    name = cut_slice(source)[0]
    data_set = None if Path(name).exists() else _DATA_SET.fullmatch(name)
    if not data_set:
        return Path(name).parent
    return Path(data_set["name"]) if Path(data_set["name"]).is_dir() else Path.cwd()


def _resolve(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    name, bounds = cut_slice(value)
    if found := paths.find(name, value):
        if Path(found).is_dir():
            raise ValueError(f"'{name}' is a folder. Name a file in it, or a split as in {name}:train")
        return found + (bounds[0] if bounds else "")
    if data_set := _DATA_SET.fullmatch(name):
        folder = paths.find(data_set["name"], value)
        if folder and not Path(folder).is_dir():
            raise ValueError(f"'{data_set['name']}' is a file, and has no splits. A slice is written [33:163]")
        if folder or paths.HUB_NAME.fullmatch(data_set["name"]):
            return (folder or data_set["name"]) + value[data_set.end("name") :]
    hint = ""
    if name.endswith("]"):
        hint = ". A slice is written [33:163], [-100:] or [:90%]"
    elif paths.HUB_NAME.fullmatch(name) and _suffix(name) not in READERS:
        hint = f". A hub data set needs its split, as in {name}:train"
    raise ValueError(f"'{name}' is not in the working directory or beside the config{hint}")


DataSource = Annotated[str, BeforeValidator(_resolve)]
"""A file, made absolute, or a data set as `NAME:SPLIT` or `NAME:SUBSET:SPLIT`. Either may end in a slice."""


def cut_slice(source: str) -> tuple[str, re.Match[str] | None]:
    bounds = _SLICE.search(source)
    return source[: bounds.start() if bounds else None], bounds


def within(bounds: re.Match[str] | None, read: Callable[[], Iterable[T]]) -> Iterable[T]:
    """Slice as Python does. Only a bound from the end or in percent needs a first pass, to count."""
    if not bounds:
        return read()
    total = sum(1 for _ in read()) if re.search("[-%]", bounds[0]) else 0

    def position(bound: str) -> int:
        number = int(bound.removesuffix("%"))
        if bound.endswith("%"):
            return max(0, number + 100 if number < 0 else number) * total // 100
        return max(0, number + total if number < 0 else number)

    return itertools.islice(read(), position(bounds[1] or "0"), position(bounds[2]) if bounds[2] else None)


def _suffix(name: str) -> str:
    return Path(name.lower().removesuffix(".gz")).suffix


def _all_rows(
    name: str, expected: Sequence[str], budget: Budget | None, bulky: Collection[str]
) -> Iterator[tuple[str, dict[str, Any]]]:
    """A file that is sure to pass `budget` is refused before its first row."""
    if (data_set := _DATA_SET.fullmatch(name)) and not Path(name).exists():
        return read_data_set(data_set["name"], data_set["subset"], data_set["split"], bulky)
    if _suffix(name) not in READERS:
        raise UserError(f"{name}: a data file's name must end in one of {', '.join(READERS)}. Text may add .gz.")
    if (reader := READERS[_suffix(name)]) is read_parquet:
        return read_parquet(name, budget, bulky)
    if budget:
        check_text_file(name, reader is read_table, budget)
    return read_table(name, expected) if reader is read_table else reader(name)


def _checked_size(value: Any, origin: str, depth: int = 1) -> int:
    """The characters in a value. Refuses deep nesting, and text that a tokenizer would fail on."""
    if isinstance(value, str):
        if ("\0" in value or not value.isascii()) and (found := NOT_TEXT.search(value)):
            what = "a NUL character" if found[0] == "\0" else "half of a surrogate pair"
            near = value[max(0, found.start() - 20) : found.end() + 20]
            raise UserError(f"{origin}: the text {near!r} holds {what}, {found[0]!r}. Remove it.")
        return len(value)
    if not isinstance(value, dict | list | tuple):
        return len(value) if isinstance(value, bytes) else 1
    if depth > MAX_DEPTH:
        raise too_deep(origin)
    size = 0
    for item in (*value, *value.values()) if isinstance(value, dict) else value:
        size += _checked_size(item, origin, depth + 1)
    return size
