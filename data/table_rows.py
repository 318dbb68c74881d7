"""Rows of CSV and TSV. Every cell stays text, so `007` keeps its zeros."""

import csv
import itertools
import re
from collections import Counter
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

from oneloop.data.text_lines import MAX_ROW_CHARACTERS, read_lines, too_large
from oneloop.runtime import ranks
from oneloop.runtime.errors import UserError

DELIMITERS = "\t;,|"
HEADER_WITHIN = 50  # lines
QUOTING = 'Put a cell that holds quotes in quotes, and double those inside: "say ""hi""".'


class Header(NamedTuple):
    line: int  # from 1
    delimiter: str
    spaced: bool  # spaces behind the delimiter are layout only where the header has them too
    quoted: bool

    def reader(self, lines: Any, strict: bool = False) -> Any:
        return csv.reader(lines, delimiter=self.delimiter, skipinitialspace=self.spaced, strict=strict)


class Record(NamedTuple):
    line: int
    cells: list[str]
    lines: list[str]


def column_name(header: str) -> str:
    """` Final Answer` is `final_answer`."""
    return "_".join(header.lower().split())


def read_table(path: str, expected: Collection[str] = ()) -> Iterator[tuple[str, dict[str, Any]]]:
    """`expected` are names that tell the header from a title above it. An empty cell is None."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    if not (
        layout := _find_header(path, {column_name(part) for name in expected for part in (name, name.split(".")[0])})
    ):
        return
    records = _records(path, layout)
    first, header, _ = next(records, Record(0, [], []))
    names = [column_name(cell) for cell in header]
    for name, count in Counter(filter(None, names)).items():
        if count > 1:
            raise UserError(f"{path}, line {first}: {count} columns are named {name!r:.80}. Rename all but one.")
    # Unnamed columns in front are an index or a margin. Text in any other has slipped out of its cell.
    named = [index for index, name in enumerate(names) if name]
    unnamed = [index for index, name in enumerate(names) if not name and index > named[0]]
    is_warned = False
    for record in records:
        origin, cells = f"{path}, line {record.line}", record.cells
        stray = [*cells[len(names) :], *(cells[index] for index in unnamed if index < len(cells))]
        if len(cells) <= named[-1] or any(cell.strip() for cell in stray):
            raise UserError(
                f"{origin}: its {len(cells)} cells do not fit the header on line {first} "
                f"({', '.join(filter(None, names)):.200}). Put quotes around text that holds the delimiter, name every "
                "column, and remove notes below the header. Below a title, a header is found by task.columns."
            )
        if cells == header:
            raise UserError(f"{origin}: this row repeats the header. Remove it.")
        if not is_warned and _may_be_several_rows(record, layout):
            _report_stray_quote(path, layout, record)
            is_warned = True
        yield origin, {names[index]: cells[index] or None for index in named}


def _find_header(path: str, expected: set[str]) -> Header | None:
    """The line that has the most of the expected names, else the first that is not blank."""
    usual, hinted = "\t" if ".tsv" in path.lower()[-7:] else ",", None
    found: list[tuple[int, Header]] = []
    after_blank, quotes = False, 0
    for number, line in enumerate(read_lines(path), 1):
        if hint := re.fullmatch(r'"?sep=([\t;,|])"?\s*', line, re.IGNORECASE):  # Excel's own note
            hinted = hint[1]
        elif not line.replace('"', "").strip(DELIMITERS + " \n\xa0"):
            after_blank = True
        else:
            unquoted = re.sub(r'"[^"]*"', '""', line)
            delimiter = hinted or max(usual + DELIMITERS, key=unquoted.count)
            spaced = delimiter != "\t" and 0 < unquoted.count(delimiter) == unquoted.count(f"{delimiter} ")
            header = Header(number, delimiter, spaced, line.startswith('"'))
            cells = next(header.reader([line]))
            best, known = max((count for count, _ in found), default=0), len(expected & set(map(column_name, cells)))
            # A title may be one of the names. A line within a quoted cell may be anything.
            is_wider = known and known == best and after_blank and len(found) == 1 and len(cells) > 1
            is_better = known > best and not (best and quotes % 2)
            found.append((known + bool(is_wider) if is_better or is_wider or not found else -1, header))
            after_blank = False
        quotes += line.count('"')
        if len(found) == (HEADER_WITHIN if expected else 1):
            break
    if not found:
        return None
    header = max(found, key=lambda pair: pair[0])[1]
    if header is not found[0][1]:
        ranks.print0_once(f"note: {path}: the header is line {header.line}, and what stands above it is left out.")
    return header


def _records(path: str, header: Header) -> Iterator[Record]:
    """The header, and the rows below it that are not blank."""
    start, size, lines = header.line, 0, list[str]()

    def measured() -> Iterator[str]:
        nonlocal size
        for line in itertools.islice(read_lines(path), header.line - 1, None):
            if (size := size + len(line)) > MAX_ROW_CHARACTERS:
                raise too_large(f"{path}, line {start}")
            lines.append(line)
            yield line

    try:
        for cells in header.reader(measured(), strict=True):
            if any(map(str.strip, cells)):
                yield Record(start, cells, lines)
            start, size, lines = start + len(lines), 0, []
    except csv.Error as error:
        raise UserError(f"{path}, line {start}: the quotes of this row do not pair up ({error}). {QUOTING}") from None


def _may_be_several_rows(record: Record, header: Header) -> bool:
    """A quote at a cell's start and one at a later cell's end make one cell of all between, and that is valid CSV.

    It shows in that each of the lines, without those two quotes, is a row of the same width.
    """
    if len(record.lines) == 1 or header.quoted:
        return False
    first, *middle, last = record.lines
    lines = ["".join(first.rsplit('"', 1)), *filter(str.strip, middle), last.replace('"', "", 1)]
    is_prose = not header.spaced and header.delimiter != "\t"
    if is_prose and any(f"{header.delimiter} " in cell for cell in record.cells if "\n" in cell):
        return False
    return all(len(next(header.reader([line]), [])) == len(record.cells) for line in lines)


def _report_stray_quote(path: str, header: Header, record: Record) -> None:
    """Other cells that surely hold line breaks speak for this one. In a single column nothing can tell."""
    message = (
        f"{path}, line {record.line}: a quote here makes one row of {len(record.lines)} lines, each of which could be "
        f"a row of its own. If it is a stray one: {QUOTING}"
    )
    others = (other for other in _records(path, header) if len(other.lines) > 1)
    if len(record.cells) > 1 and all(_may_be_several_rows(other, header) for other in others):
        raise UserError(f"{message} If the cell does hold line breaks, put the header's names in quotes to say so.")
    ranks.print0_once(f"warning: {message}")
