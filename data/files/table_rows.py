"""Reads the rows of CSV and TSV files. Every cell stays text, so `007` keeps its zeros."""

import csv
import itertools
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from oneloop.data.files.text_lines import MAX_ROW_CHARACTERS, read_lines, row_too_large
from oneloop.runtime import ranks
from oneloop.runtime.errors import UserError

DELIMITERS = "\t;,|"
MAX_HEADER_CANDIDATES = 50  # The header must be among so many first lines that are not blank.
MAX_WARNINGS = 5
QUOTING_ADVICE = 'Put a cell that holds quotes in quotes, and double those inside: "say ""hi""".'
_LOOKS_LIKE_COLUMN_NAME = re.compile(r"[^\W\d][\w.-]*(?<![_\d]\d)|")


class TableLayout(NamedTuple):
    """Where a table's header is, and the CSV dialect that the header shows."""

    header_line: int  # counted from 1
    delimiter: str
    skips_spaces: bool  # Spaces after a delimiter are dropped only if the header has them too.
    header_is_quoted: bool

    def reader(self, lines: Any, strict: bool = False) -> Any:
        """Return a `csv.reader` over these lines, in the table's dialect."""
        return csv.reader(lines, delimiter=self.delimiter, skipinitialspace=self.skips_spaces, strict=strict)


class TableRecord(NamedTuple):
    """One row of a table, with the lines of the file that it was parsed from."""

    first_line: int
    cells: list[str]
    lines: list[str]


class _HeaderCandidate(NamedTuple):
    """A line near the start of a file, read as if it were the header."""

    layout: TableLayout
    names: list[str]
    follows_blank_line: bool


class _HeaderScore(NamedTuple):
    """How much a line is like the header. Scores compare as tuples, so an earlier field outweighs the later ones."""

    has_expected_names: list[bool]
    looks_like_names: bool
    is_set_apart: bool  # whether a blank line separates it from text above it


def column_name(header: str) -> str:
    """Normalize a column's name to lower case with underscores, so that ` Final Answer` becomes `final_answer`."""
    return "_".join(header.lower().split())


def read_table(path: str, expected_columns: Sequence[str] = ()) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield `("PATH, line N", row)` for each row of a CSV or TSV file. Cells stay text, and an empty one becomes None.

    Column names are put in lower case with underscores. `expected_columns`, with the most certain first, help to tell
    the header from a title above it. Raises `UserError` for a row that does not fit the header, and warns or raises if
    stray quotes seem to have merged rows.
    """
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    layout = _find_layout(path, expected_columns)
    if layout is None:
        return
    records = _read_records(path, layout)
    header = next(records, TableRecord(0, [], []))
    names = [column_name(cell) for cell in header.cells]
    for name, count in Counter(name for name in names if name).items():
        if count > 1:
            raise UserError(
                f"{path}, line {header.first_line}: {count} columns are named {name!r:.80}. Rename all but one."
            )

    # Unnamed columns in front are an index or a margin. Text in any other unnamed column has slipped out of its cell.
    named_indices = [index for index, name in enumerate(names) if name]
    unnamed_indices = [index for index, name in enumerate(names) if not name and index > named_indices[0]]
    warning_count = 0
    for record in records:
        origin = f"{path}, line {record.first_line}"
        cells = record.cells
        stray_cells = cells[len(names) :] + [cells[index] for index in unnamed_indices if index < len(cells)]
        if len(cells) <= named_indices[-1] or any(cell.strip() for cell in stray_cells):
            listed_names = ", ".join(name for name in names if name)
            raise UserError(
                f"{origin}: its {len(cells)} cells do not fit the header on line {header.first_line} "
                f"({listed_names:.200}). Put quotes around text that holds the delimiter, name every column, and "
                "remove notes below the header."
            )
        if cells == header.cells:
            raise UserError(f"{origin}: this row repeats the header. Remove it.")
        if warning_count < MAX_WARNINGS and _may_be_several_rows(record, layout):
            _report_stray_quote(path, layout, record)
            warning_count += 1
        yield origin, {names[index]: cells[index] or None for index in named_indices}


def _find_layout(path: str, expected_columns: Sequence[str]) -> TableLayout | None:
    """Return the line number of a CSV file's header and the CSV dialect, or None if the file is blank.

    The header is the first line that is not blank, unless a later one is more like a header with `expected_columns`. In
    that case a note is printed.
    """
    expected_names = []
    for column in expected_columns:
        expected_names.append(column_name(column))
        if "." in column:  # `a.b` may be the key `b` within the column `a`.
            expected_names.append(column_name(column.partition(".")[0]))

    scores: dict[TableLayout, _HeaderScore] = {}
    earlier_lines: list[list[str]] = []
    for layout, names, follows_blank_line in itertools.islice(_header_candidates(path), MAX_HEADER_CANDIDATES):
        is_first = not earlier_lines
        if is_first and (not expected_names or len(set(expected_names) & set(names)) > 1):
            return layout
        if names not in earlier_lines:
            scores[layout] = _HeaderScore(
                has_expected_names=[name in names for name in expected_names],
                looks_like_names=len(names) > 1 and all(_LOOKS_LIKE_COLUMN_NAME.fullmatch(name) for name in names),
                is_set_apart=follows_blank_line and not is_first,
            )
        earlier_lines.append(names)
    if not scores:
        return None

    best = max(scores, key=lambda layout: scores[layout])
    if best != next(iter(scores)):
        ranks.print0_once(f"note: {path}: the header is line {best.header_line}, and what stands above it is left out.")
    return best


def _header_candidates(path: str) -> Iterator[_HeaderCandidate]:
    """Yield each line of a CSV file parsed as a possible header, with its line number, guessed dialect and names.

    It skips blank lines, lines that continue a quoted cell, and Excel's `sep=` line, which sets the delimiter.
    """
    default_delimiter = "\t" if ".tsv" in path.lower()[-7:] else ","
    declared_delimiter = None
    follows_blank_line = False
    in_quoted_cell = False
    for number, line in enumerate(read_lines(path), 1):
        if in_quoted_cell:
            in_quoted_cell = line.count('"') % 2 == 0
            continue
        declaration = re.fullmatch(r'"?sep=([\t;,|])"?\s*', line, re.IGNORECASE)  # Excel's way to name the delimiter
        if declaration:
            declared_delimiter = declaration[1]
            continue
        if not line.replace('"', "").strip(DELIMITERS + " \n\xa0"):
            follows_blank_line = True
            continue
        unquoted = re.sub(r'"[^"]*"', "_", line)
        delimiter = declared_delimiter or max(default_delimiter + DELIMITERS, key=unquoted.count)
        skips_spaces = delimiter != "\t" and 0 < unquoted.count(delimiter) == unquoted.count(f"{delimiter} ")
        layout = TableLayout(number, delimiter, skips_spaces, header_is_quoted=line.startswith('"'))
        cells = next(layout.reader([line]))
        yield _HeaderCandidate(layout, [column_name(cell) for cell in cells], follows_blank_line)
        follows_blank_line = False
        in_quoted_cell = cells[-1].endswith("\n")


def _read_records(path: str, layout: TableLayout) -> Iterator[TableRecord]:
    """Yield a CSV file's header and then each row that is not blank, as its line number, its cells and its raw lines.

    Raises `UserError` if a row is too large, or if its quotes do not pair up.
    """
    # These three describe the record that is being parsed.
    first_line = layout.header_line
    size = 0
    lines: list[str] = []

    def recorded_lines() -> Iterator[str]:
        """Yield the file's lines from the header on, and add each to `lines` and `size`. Refuses too large a row."""
        nonlocal size
        for line in itertools.islice(read_lines(path), layout.header_line - 1, None):
            size += len(line)
            if size > MAX_ROW_CHARACTERS:
                raise row_too_large(f"{path}, line {first_line}")
            lines.append(line)
            yield line

    try:
        for cells in layout.reader(recorded_lines(), strict=True):
            if any(map(str.strip, cells)):
                yield TableRecord(first_line, cells, lines)
            first_line += len(lines)
            size = 0
            lines = []
    except csv.Error as error:
        raise UserError(
            f"{path}, line {first_line}: the quotes of this row do not pair up ({error}). {QUOTING_ADVICE}"
        ) from None


def _may_be_several_rows(record: TableRecord, layout: TableLayout) -> bool:
    """Whether a parsed CSV row that spans several lines may really be several rows, merged by two stray quotes.

    It may if its first and its last line, without those quotes, each have as many cells as the whole row.
    """
    if len(record.lines) == 1:
        return False
    first_without_quote = "".join(record.lines[0].rsplit('"', 1))
    last_without_quote = record.lines[-1].replace('"', "", 1)
    return all(
        len(next(layout.reader([line]), [])) == len(record.cells) for line in (first_without_quote, last_without_quote)
    )


def _is_surely_several_rows(record: TableRecord, layout: TableLayout) -> bool:
    """Whether a CSV record of several lines is almost surely several rows that two stray quotes have merged.

    It must look like several rows, and no prose, `1,200` or `f(a,b)` may explain the delimiters within its cells.
    """
    explained = re.compile(rf"[,;] |\d,\d{{3}}|[(\[{{][^\n)\]}}]*{re.escape(layout.delimiter)}")
    multiline_cells = [cell for cell in record.cells if "\n" in cell]
    return _may_be_several_rows(record, layout) and not any(explained.search(cell) for cell in multiline_cells)


def _report_stray_quote(path: str, layout: TableLayout, record: TableRecord) -> None:
    """Warn that stray quotes may have merged CSV rows into this record, or raise `UserError` if that is almost sure.

    It is only a warning if the file has real cells of several lines elsewhere, quotes its header, or has a single
    column.
    """
    message = (
        f"{path}, line {record.first_line}: a quote here makes one row of {len(record.lines)} lines, which could be "
        f"rows of their own. If it is a stray one: {QUOTING_ADVICE}"
    )
    if len(record.cells) > 1 and not layout.header_is_quoted and _is_surely_several_rows(record, layout):
        multiline_records = (other for other in _read_records(path, layout) if len(other.lines) > 1)
        if all(_is_surely_several_rows(other, layout) for other in multiline_records):
            raise UserError(f"{message} If the cell does hold line breaks, put the header's names in quotes to say so.")
    ranks.print0_once(f"warning: {message}")
