"""Reads the rows of a user's data source, which is a file or a Hugging Face data set, with an optional slice."""

import itertools
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any, NamedTuple, TypeVar

from pydantic import BeforeValidator

from oneloop.data.files.arrow_rows import read_data_set, read_parquet
from oneloop.data.files.json_rows import MAX_DEPTH, read_json, row_too_deep
from oneloop.data.files.sizes import MemoryBudget, check_text_file
from oneloop.data.files.table_rows import read_table
from oneloop.data.files.text_lines import MAX_ROW_CHARACTERS, NOT_TEXT, row_too_large
from oneloop.runtime.errors import UserError
from oneloop.settings import paths

T = TypeVar("T")
FORMATS = {  # by suffix
    ".jsonl": "json",
    ".ndjson": "json",
    ".json": "json",
    ".csv": "table",
    ".tsv": "table",
    ".parquet": "parquet",
}
_SLICE = re.compile(r"\[ *(-?\d{1,18}%?)? *: *(-?\d{1,18}%?)? *\]$")
_DATA_SET = re.compile(r"(?P<name>.+?)(:(?P<subset>[\w.-]+))?:(?P<split>[\w.]+)")


class ImageColumns(NamedTuple):
    """The columns that may hold images, and a function of `(origin, row)` that moves a row's images to disk."""

    names: Collection[str]
    move_to_disk: Callable[[str, dict[str, Any]], dict[str, Any]]


def read_rows(
    source: str, expected_columns: Sequence[str] = (), keeps_rows: bool = True, images: ImageColumns | None = None
) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield `(origin, row)` for each row of a data file or Hugging Face data set, which may end in a slice like `[:9]`.

    `origin`, such as "a.csv, line 3", is for error messages. `expected_columns` help to find a CSV file's header. With
    `images`, a row's embedded images are moved to disk. Raises `UserError` for a row that is too large, too deeply
    nested or not valid text. `keeps_rows` says that the caller keeps all rows in memory, so the source is also refused
    unless they fit there.
    """
    name, bounds = split_slice(source)
    budget = MemoryBudget(source) if keeps_rows else None
    whole_file_budget = None if bounds else budget  # A slice may fit even if the whole file does not.
    image_columns = images.names if images else ()
    for origin, row in apply_slice(
        bounds, lambda: _read_all_rows(name, expected_columns, whole_file_budget, image_columns)
    ):
        if images:
            row = images.move_to_disk(origin, row)
        size = _check_and_count_characters(row, origin)
        if size > MAX_ROW_CHARACTERS:
            raise row_too_large(origin)
        if budget:
            budget.add_row(size)
        yield origin, row


def folder_of(source: str) -> Path:
    """Return the folder to which paths in a source's rows are relative.

    That is a file's folder, a local data set's own folder, or for a hub data set the working directory.
    """
    name, _ = split_slice(source)
    data_set = None if Path(name).exists() else _DATA_SET.fullmatch(name)
    if not data_set:
        return Path(name).parent
    return Path(data_set["name"]) if Path(data_set["name"]).is_dir() else Path.cwd()


def _resolve_source(value: Any) -> Any:
    """Return a config value that names a data file or a data set, with any local path in it made absolute.

    Suffixes such as `:train` and `[:100]` are kept. Raises `ValueError` if the string names no file or data set. A
    value that is no string is returned unchanged.
    """
    if not isinstance(value, str):
        return value
    name, bounds = split_slice(value)
    path = paths.find(name, value)
    if path:
        if Path(path).is_dir():
            raise ValueError(f"'{name}' is a folder. Name a file in it, or a split as in {name}:train")
        return path + (bounds[0] if bounds else "")

    data_set = _DATA_SET.fullmatch(name)
    if data_set:
        folder = paths.find(data_set["name"], value)
        if folder and not Path(folder).is_dir():
            raise ValueError(f"'{data_set['name']}' is a file, and has no splits. A slice is written [33:163]")
        if folder or paths.HUB_NAME.fullmatch(data_set["name"]):
            split_and_slice = value[data_set.end("name") :]
            return (folder or data_set["name"]) + split_and_slice

    hint = ""
    if name.endswith("]"):
        hint = ". A slice is written [33:163], [-100:] or [:90%]"
    elif paths.HUB_NAME.fullmatch(name) and _suffix(name) not in FORMATS:
        hint = f". A hub data set needs its split, as in {name}:train"
    raise ValueError(f"'{name}' is not in the working directory or beside the config{hint}")


DataSource = Annotated[str, BeforeValidator(_resolve_source)]
"""A file, made absolute, or a data set as `NAME:SPLIT` or `NAME:SUBSET:SPLIT`. Either may end in a slice."""


def split_slice(source: str) -> tuple[str, re.Match[str] | None]:
    """Split a source such as `a.jsonl[:100]` into its name and the match of its slice, which is None without one."""
    bounds = _SLICE.search(source)
    name = source[: bounds.start()] if bounds else source
    return name, bounds


def apply_slice(bounds: re.Match[str] | None, read: Callable[[], Iterable[T]]) -> Iterable[T]:
    """Return the items of `read()` that lie within a slice such as `[10:-5]` or `[:90%]`, or all if `bounds` is None.

    `bounds` is the regular expression match of the slice. If a bound is negative or a percentage, `read` is called
    twice, since the items must be counted first.
    """
    if not bounds:
        return read()
    needs_total = re.search("[-%]", bounds[0])
    total = sum(1 for _ in read()) if needs_total else 0

    def index_of(bound: str) -> int:
        """Convert a slice's bound, such as `10`, `-5` or `90%`, to an index from the start."""
        number = int(bound.removesuffix("%"))
        if bound.endswith("%"):
            percent = number + 100 if number < 0 else number
            return max(0, percent) * total // 100
        return max(0, number + total if number < 0 else number)

    start = index_of(bounds[1] or "0")
    stop = index_of(bounds[2]) if bounds[2] else None
    return itertools.islice(read(), start, stop)


def _suffix(name: str) -> str:
    """Return a file name's suffix in lower case, ignoring a final `.gz`."""
    return Path(name.lower().removesuffix(".gz")).suffix


def _read_all_rows(
    name: str, expected_columns: Sequence[str], budget: MemoryBudget | None, image_columns: Collection[str]
) -> Iterator[tuple[str, dict[str, Any]]]:
    """Return an iterator of `(location, row)` over a JSON, CSV or Parquet file, or over a Hugging Face data set.

    Raises `UserError` for an unknown suffix, or for a file whose rows are sure to exceed the memory `budget`.
    """
    data_set = _DATA_SET.fullmatch(name)
    if data_set and not Path(name).exists():
        return read_data_set(data_set["name"], data_set["subset"], data_set["split"], image_columns)
    file_format = FORMATS.get(_suffix(name))
    if file_format is None:
        raise UserError(f"{name}: a data file's name must end in one of {', '.join(FORMATS)}. Text may add .gz.")
    if file_format == "parquet":
        return read_parquet(name, budget, image_columns)
    is_table = file_format == "table"
    if budget:
        check_text_file(name, is_table, budget)
    return read_table(name, expected_columns) if is_table else read_json(name)


def _check_and_count_characters(value: Any, origin: str, depth: int = 1) -> int:
    """Return about how many characters a nested value holds, including its dicts' keys.

    Raises `UserError`, naming the row `origin`, for nesting beyond `MAX_DEPTH`, a NUL character or a lone surrogate.
    """
    if isinstance(value, str):
        if "\0" in value or not value.isascii():
            _check_characters(value, origin)
        return len(value)
    if not isinstance(value, dict | list | tuple):
        return len(value) if isinstance(value, bytes) else 1
    if depth > MAX_DEPTH:
        raise row_too_deep(origin)
    items = (*value.keys(), *value.values()) if isinstance(value, dict) else value
    size = 0
    for item in items:
        size += _check_and_count_characters(item, origin, depth + 1)
    return size


def _check_characters(text: str, origin: str) -> None:
    """Raise `UserError` if the text holds a NUL character or a lone surrogate."""
    match = NOT_TEXT.search(text)
    if match:
        description = "a NUL character" if match[0] == "\0" else "half of a surrogate pair"
        excerpt = text[max(0, match.start() - 20) : match.end() + 20]
        raise UserError(f"{origin}: the text {excerpt!r} holds {description}, {match[0]!r}. Remove it.")
