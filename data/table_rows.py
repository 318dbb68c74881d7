"""Rows of CSV and TSV. Every cell stays text, so `007` keeps its zeros."""

import csv
import itertools
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

from oneloop.data.text_lines import MAX_ROW_CHARACTERS, read_lines, too_large
from oneloop.runtime.errors import UserError

DELIMITERS = "\t;,|"


def column_name(header: str) -> str:
    """` Final Answer` is `final_answer`."""
    return "_".join(header.lower().split())


def read_table(path: str) -> Iterator[tuple[str, dict[str, Any]]]:
    """The first row that is not blank is the header. An empty cell is None."""
    records = _records(path)
    first, header = next(records, (0, []))
    names = [column_name(cell) for cell in header]
    for name, count in Counter(filter(None, names)).items():
        if count > 1:
            raise UserError(f"{path}, line {first}: {count} columns are named {name!r:.80}. Rename all but one.")
    # Unnamed columns in front are an index or a margin. Text in any other has slipped out of its cell.
    named = [index for index, name in enumerate(names) if name]
    unnamed = [index for index, name in enumerate(names) if not name and index > named[0]]
    for number, cells in records:
        origin = f"{path}, line {number}"
        stray = [*cells[len(names) :], *(cells[index] for index in unnamed if index < len(cells))]
        if len(cells) <= named[-1] or any(cell.strip() for cell in stray):
            raise UserError(
                f"{origin}: its {len(cells)} cells do not fit the header on line {first} "
                f"({', '.join(filter(None, names)):.200}). Put quotes around text that holds the delimiter, "
                "name every column, and remove titles and notes."
            )
        if cells == header:
            raise UserError(f"{origin}: this row repeats the header. Remove it.")
        yield origin, {names[index]: cells[index] or None for index in named}


def _records(path: str) -> Iterator[tuple[int, list[str]]]:
    """The rows that are not blank, each with the line that it starts on."""
    lines, skipped, delimiter = read_lines(path), 0, None
    for header in lines:
        if hint := re.fullmatch(r'"?sep=([\t;,|])"?\s*', header, re.IGNORECASE):  # Excel's own note
            delimiter = hint[1]
        elif header.strip().strip(DELIMITERS):
            break
        skipped += 1
    else:
        return
    unquoted = re.sub(r'"[^"]*"', '""', header)
    if delimiter is None:
        usual = "\t" if ".tsv" in path.lower()[-7:] else ","
        delimiter = max(usual + DELIMITERS, key=unquoted.count)
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    size = 0

    def measured() -> Iterator[str]:
        nonlocal size
        for line in itertools.chain([header], lines):
            if (size := size + len(line)) > MAX_ROW_CHARACTERS:
                raise too_large(f"{path}, line {start}")
            yield line

    # Spaces behind the delimiter are layout only where the header has them too.
    spaced = delimiter != "\t" and 0 < unquoted.count(delimiter) == unquoted.count(f"{delimiter} ")
    reader, start = csv.reader(measured(), delimiter=delimiter, skipinitialspace=spaced, strict=True), skipped + 1
    try:
        for cells in reader:
            if any(map(str.strip, cells)):
                yield start, cells
            start, size = skipped + reader.line_num + 1, 0
    except csv.Error as error:
        raise UserError(
            f"{path}, line {start}: the quotes of this row do not pair up ({error}). "
            'Put a cell that holds quotes in quotes, and double those inside: "say ""hi""".'
        ) from None
