"""Refuses a data source whose rows would not fit in this rank's host memory, before that memory runs out."""

import contextlib
import os
import re
import resource
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import psutil

from oneloop.data.files.text_lines import BLOCK_CHARACTERS, MAX_ROW_CHARACTERS, open_as_text, too_much_space
from oneloop.runtime.device import host_memory
from oneloop.runtime.errors import UserError

SHARE = 0.75  # the fraction of the free memory that one source may take
MIN_BUDGET = 1 << 26  # bytes
ROW_BYTES = 400  # A row in memory takes about this much beside its text: 350 with one column, and 480 with three.
SAMPLE_CHARACTERS = 1 << 26  # After so much text, the start of a file is used to estimate the rest.


class MemoryBudget:
    """The host memory that the rows of one data source may take."""

    def __init__(self, source: str) -> None:
        """Set the budget for loading `source` to a fixed share of this rank's free host memory, at least 64 MiB."""
        self.source = source
        self.free_at_start = memory_left()
        self.limit_bytes = max(SHARE * self.free_at_start, MIN_BUDGET)
        self._estimated_bytes = 0
        self._estimate_at_last_measurement = 0

    def check(self, needed_bytes: float) -> None:
        """Raise `UserError` if so many bytes exceed the budget."""
        if needed_bytes > self.limit_bytes:
            raise UserError(
                f"{self.source}: its rows need more than {self.limit_bytes / 2**30:.2f} GiB, which is {SHARE:.0%} of "
                "the memory that this rank has left. Take fewer rows with a slice, such as [:100000] behind the name, "
                "or give each rank more memory."
            )

    def add_row(self, characters: int) -> None:
        """Add a data row of so many characters to the estimated memory use, and raise `UserError` if it is over budget.

        Many small values take several times the size of their text, so the real memory use is checked too now and then.
        """
        self._estimated_bytes += characters + ROW_BYTES
        self.check(self._estimated_bytes)
        if self._estimated_bytes - self._estimate_at_last_measurement > self.limit_bytes / 500:
            self._estimate_at_last_measurement = self._estimated_bytes
            self.check(self.free_at_start - memory_left())


def memory_left() -> float:
    """Return the bytes of host memory that this rank can still take.

    That is the unused part of its share of the machine or the cgroup, or what `ulimit -v` leaves if that is less.
    """
    usage = psutil.Process().memory_info()
    rank_share = host_memory() / int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    free_bytes = rank_share - usage.rss + getattr(usage, "shared", 0)  # The pages of mapped files can be evicted.
    address_space_limit, _ = resource.getrlimit(resource.RLIMIT_AS)
    if address_space_limit == resource.RLIM_INFINITY:
        return free_bytes
    return min(free_bytes, address_space_limit - usage.vms)


class _BlockCounts(NamedTuple):
    """A block of a text file, with estimates of the rows in it and of the characters that they will keep."""

    block: str
    rows: int
    characters: int


def check_text_file(path: str, is_table: bool, budget: MemoryBudget) -> None:
    """Raise `UserError` if the rows of a JSON or CSV (`is_table`) file are sure to exceed the host memory budget.

    It counts rows and characters without parsing them, and stops once the answer is clear. White space that is longer
    than a row may be is refused too. A damaged file passes, so that its parser can report the damage.
    """
    with contextlib.suppress(OSError, EOFError, zlib.error, UnicodeError):
        file_size = Path(path).stat().st_size  # This is 0 for a pipe, which can be read only once.
        max_compression_ratio = 1000 if path.lower().endswith(".gz") else 1
        if file_size * ROW_BYTES * max_compression_ratio < budget.limit_bytes:
            return
        with Path(path).open("rb") as file:
            stream = open_as_text(file)
            blocks = iter(lambda: stream.read(BLOCK_CHARACTERS), "")
            block_counts = _table_counts(blocks) if is_table else _json_counts(blocks)
            rows = 0
            kept_characters = 0
            position = 0  # This and the next two count characters from the start of the file.
            last_row_position = 0
            last_text_position = 0
            for block, new_rows, new_characters in block_counts:
                position += len(block)
                rows += new_rows
                kept_characters += new_characters
                if new_rows:
                    last_row_position = position
                if not block.isspace():
                    last_text_position = position

                if position - last_text_position > MAX_ROW_CHARACTERS:
                    raise too_much_space(path)
                bytes_so_far = rows * ROW_BYTES + kept_characters
                budget.check(bytes_so_far)
                if position - last_row_position > 2 * MAX_ROW_CHARACTERS:
                    return  # Either a row is too large, or the counting misses this file's rows.
                if position > SAMPLE_CHARACTERS:
                    scale = file_size / file.tell()
                    if bytes_so_far * scale < budget.limit_bytes:
                        return
                    # A gzipped file is assumed to be compressed only twofold, unless its start is compressed as well as
                    # only repetition can be.
                    total_characters = kept_characters * scale
                    is_repetitive = position > 100 * file.tell()
                    if not is_repetitive:
                        total_characters = min(total_characters, 2 * file_size)
                    budget.check(rows * ROW_BYTES + total_characters)


def _json_counts(blocks: Iterator[str]) -> Iterator[_BlockCounts]:
    """Yield each chunk of a JSON file's text with estimates of the rows and the characters in that chunk.

    Rows are counted by how often the file's first key appears. Indentation and most of each `\\u` escape do not count.
    """
    first_key = None
    for block in blocks:
        first_key = first_key or re.search(r'"[^"]*"\s*:', block)
        rows = block.count(first_key[0]) if first_key else 0
        characters = len(re.sub("\n +", "", block)) - 4 * block.count("\\u")
        yield _BlockCounts(block, rows, characters)


def _table_counts(blocks: Iterator[str]) -> Iterator[_BlockCounts]:
    """Yield each chunk of a CSV file's text with an estimate of the rows in that chunk, and with its length.

    Rows are counted by the line breaks outside quotes, without those of blank lines.
    """
    starts_in_quotes = False
    for block in blocks:
        parts = block.split('"')
        outside_quotes = '"'.join(parts[1::2] if starts_in_quotes else parts[0::2])
        rows = re.sub(r"\n[\s,;|]*\n", "\n", outside_quotes).count("\n")
        yield _BlockCounts(block, rows, len(block))
        quote_count = len(parts) - 1
        if quote_count % 2 == 1:
            starts_in_quotes = not starts_in_quotes
