"""Rows of CSV and TSV. Every cell stays text, so `007` keeps its zeros."""

import csv
import itertools
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from oneloop.data.files.text_lines import MAX_ROW_CHARACTERS, read_lines, too_large
from oneloop.runtime import ranks
from oneloop.runtime.errors import UserError

DELIMITERS = "\t;,|"
HEADER_WITHIN = 50  # lines
MAX_WARNINGS = 5
QUOTING = 'Put a cell that holds quotes in quotes, and double those inside: "say ""hi""".'


class Header(NamedTuple):
    line: int  # from 1
    delimiter: str
    spaced: bool  # spaces behind the delimiter are layout only where the header has them too
    quoted: bool

    def reader(self, lines: Any, strict: bool = False) -> Any:
        return csv.reader(lines, delimiter=self.delimiter, skipinitialspace=self.spaced, strict=strict)


class TableRecord(NamedTuple):
    line: int
    cells: list[str]
    lines: list[str]


def column_name(header: str) -> str:
    """` Final Answer` is `final_answer`."""
    return "_".join(header.lower().split())


def read_table(path: str, expected: Sequence[str] = ()) -> Iterator[tuple[str, dict[str, Any]]]:
    """`expected` names, the surest first, tell the header from a title above it. An empty cell is None."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    if not (layout := _find_header(path, expected)):
        return
    records = _records(path, layout)
    first, header, _ = next(records, TableRecord(0, [], []))
    names = [column_name(cell) for cell in header]
    for name, count in Counter(filter(None, names)).items():
        if count > 1:
            raise UserError(f"{path}, line {first}: {count} columns are named {name!r:.80}. Rename all but one.")
    # Unnamed columns in front are an index or a margin. Text in any other has slipped out of its cell.
    named = [index for index, name in enumerate(names) if name]
    unnamed = [index for index, name in enumerate(names) if not name and index > named[0]]
    warnings = 0
    for record in records:
        origin, cells = f"{path}, line {record.line}", record.cells
        stray = [*cells[len(names) :], *(cells[index] for index in unnamed if index < len(cells))]
        if len(cells) <= named[-1] or any(cell.strip() for cell in stray):
            raise UserError(
                f"{origin}: its {len(cells)} cells do not fit the header on line {first} "
                f"({', '.join(filter(None, names)):.200}). Put quotes around text that holds the delimiter, name every "
                "column, and remove notes below the header."
            )
        if cells == header:
            raise UserError(f"{origin}: this row repeats the header. Remove it.")
        if warnings < MAX_WARNINGS and _may_be_several_rows(record, layout):
            _report_stray_quote(path, layout, record)
            warnings += 1
        yield origin, {names[index]: cells[index] or None for index in named}


def _find_header(path: str, expected: Sequence[str]) -> Header | None:
    """The first line that is not blank, unless one below it is more like the header that is expected."""
    names = [column_name(part) for name in expected for part in dict.fromkeys((name, name.split(".")[0]))]
    likeness: dict[Header, tuple[Any, ...]] = {}
    seen: list[list[str]] = []
    for header, cells, after_blank in itertools.islice(_first_lines(path), HEADER_WITHIN):
        has = [name in cells for name in names]
        if not likeness and (len(set(names) & set(cells)) > 1 or not names):
            return header
        if cells not in seen:
            is_wordy = all(re.fullmatch(r"[^\W\d][\w.-]*(?<![_\d]\d)|", cell) for cell in cells)
            likeness[header] = has, len(cells) > 1 and is_wordy, after_blank and bool(seen)
        seen.append(cells)
    best = max(likeness, key=likeness.__getitem__, default=None)
    if best and best != next(iter(likeness)):
        ranks.print0_once(f"note: {path}: the header is line {best.line}, and what stands above it is left out.")
    return best


def _first_lines(path: str) -> Iterator[tuple[Header, list[str], bool]]:
    """Each line read as if it were the header, and whether a blank one is above it. Not those within a quoted cell."""
    usual, hinted = "\t" if ".tsv" in path.lower()[-7:] else ",", None
    after_blank = in_cell = False
    for number, line in enumerate(read_lines(path), 1):
        if in_cell:
            in_cell = line.count('"') % 2 == 0
        elif hint := re.fullmatch(r'"?sep=([\t;,|])"?\s*', line, re.IGNORECASE):  # Excel's own note
            hinted = hint[1]
        elif not line.replace('"', "").strip(DELIMITERS + " \n\xa0"):
            after_blank = True
        else:
            unquoted = re.sub(r'"[^"]*"', "_", line)
            delimiter = hinted or max(usual + DELIMITERS, key=unquoted.count)
            spaced = delimiter != "\t" and 0 < unquoted.count(delimiter) == unquoted.count(f"{delimiter} ")
            header = Header(number, delimiter, spaced, line.startswith('"'))
            cells = next(header.reader([line]))
            yield header, [column_name(cell) for cell in cells], after_blank
            after_blank, in_cell = False, cells[-1].endswith("\n")


def _records(path: str, header: Header) -> Iterator[TableRecord]:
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
                yield TableRecord(start, cells, lines)
            start, size, lines = start + len(lines), 0, []
    except csv.Error as error:
        raise UserError(f"{path}, line {start}: the quotes of this row do not pair up ({error}). {QUOTING}") from None


def _may_be_several_rows(record: TableRecord, header: Header) -> bool:
    """A quote at a cell's start and one at a later cell's end make one cell of all between, and that is valid CSV.

    It shows in that the first and the last line, without those two quotes, are rows of the same width.
    """
    if len(record.lines) == 1:
        return False
    lines = "".join(record.lines[0].rsplit('"', 1)), record.lines[-1].replace('"', "", 1)
    return all(len(next(header.reader([line]), [])) == len(record.cells) for line in lines)


def _is_surely_several_rows(record: TableRecord, header: Header) -> bool:
    """Nothing else explains the delimiters within its cell: no sentence, no 1,200, no f(a,b)."""
    explained = re.compile(rf"[,;] |\d,\d{{3}}|[(\[{{][^\n)\]}}]*{re.escape(header.delimiter)}")
    cells = (cell for cell in record.cells if "\n" in cell)
    return _may_be_several_rows(record, header) and not any(map(explained.search, cells))


def _report_stray_quote(path: str, header: Header, record: TableRecord) -> None:
    """Other cells that hold line breaks speak for this one. In a single column nothing can tell."""
    message = (
        f"{path}, line {record.line}: a quote here makes one row of {len(record.lines)} lines, which could be "
        f"rows of their own. If it is a stray one: {QUOTING}"
    )
    if len(record.cells) > 1 and not header.quoted and _is_surely_several_rows(record, header):
        if all(_is_surely_several_rows(other, header) for other in _records(path, header) if len(other.lines) > 1):
            raise UserError(f"{message} If the cell does hold line breaks, put the header's names in quotes to say so.")
    ranks.print0_once(f"warning: {message}")
