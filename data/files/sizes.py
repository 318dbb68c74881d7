"""Whether the rows of a source fit in this rank's memory."""

import contextlib
import os
import re
import resource
import zlib
from collections.abc import Iterator
from pathlib import Path

import psutil

from oneloop.data.files.text_lines import BLOCK_CHARACTERS, MAX_ROW_CHARACTERS, decoded, too_blank
from oneloop.runtime.device import host_memory
from oneloop.runtime.errors import UserError

SHARE = 0.75  # of the memory that is left, for one source
MIN_BUDGET = 1 << 26
ROW_BYTES = 400  # what a held row takes beside its text: 350 with one column, 480 with three
SAMPLE_CHARACTERS = 1 << 26


class Budget:
    def __init__(self, source: str) -> None:
        self.source, self.left = source, memory_left()
        self.bytes = max(SHARE * self.left, MIN_BUDGET)
        self.counted = self.measured_at = 0

    def check(self, needed: float) -> None:
        if needed > self.bytes:
            raise UserError(
                f"{self.source}: its rows need more than {self.bytes / 2**30:.2f} GiB, which is {SHARE:.0%} of the "
                "memory that this rank has left. Take fewer rows with a slice, such as [:100000] behind the name, "
                "or give each rank more memory."
            )

    def add_row(self, characters: int) -> None:
        """Many small values take several times their text, so the memory itself is looked at now and then."""
        self.counted += characters + ROW_BYTES
        self.check(self.counted)
        if self.counted - self.measured_at > self.bytes / 500:
            self.measured_at = self.counted
            self.check(self.left - memory_left())


def memory_left() -> float:
    """Of this rank's part of the machine or of its cgroup, or under `ulimit -v` if that leaves less."""
    used = psutil.Process().memory_info()
    part = host_memory() / int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    left = part - used.rss + getattr(used, "shared", 0)  # mapped files give way
    cap, _ = resource.getrlimit(resource.RLIMIT_AS)
    return left if cap == resource.RLIM_INFINITY else min(left, cap - used.vms)


def check_text_file(path: str, is_table: bool, budget: Budget) -> None:
    """Count rows and text without parsing, until it is clear whether they fit. Damage is the reader's to name."""
    with contextlib.suppress(OSError, EOFError, zlib.error, UnicodeError):
        size = Path(path).stat().st_size  # 0 for a pipe, which can be read only once
        if size * ROW_BYTES * (1000 if path.lower().endswith(".gz") else 1) < budget.bytes:
            return
        with Path(path).open("rb") as file:
            stream = decoded(file)
            read = rows = text = last_row = last_text = 0
            blocks = iter(lambda: stream.read(BLOCK_CHARACTERS), "")
            for block, new_rows, new_text in (_table_counts if is_table else _json_counts)(blocks):
                read, rows, text = read + len(block), rows + new_rows, text + new_text
                last_row, last_text = read if new_rows else last_row, last_text if block.isspace() else read
                if read - last_text > MAX_ROW_CHARACTERS:
                    raise too_blank(path)
                budget.check(rows * ROW_BYTES + text)
                if read - last_row > 2 * MAX_ROW_CHARACTERS:
                    return  # a row that is too large, or rows that are not counted
                if read > SAMPLE_CHARACTERS:
                    scale = size / file.tell()
                    if (rows * ROW_BYTES + text) * scale < budget.bytes:
                        return
                    # Of gzip, the rest is taken to pack just twofold, unless the start packs as only repetition does.
                    whole = text * scale if read > 100 * file.tell() else min(text * scale, 2 * size)
                    budget.check(rows * ROW_BYTES + whole)


def _json_counts(blocks: Iterator[str]) -> Iterator[tuple[str, int, int]]:
    """Each block, its rows by the file's first key, and its text without indentation and escapes."""
    key = None
    for block in blocks:
        key = key or re.search(r'"[^"]*"\s*:', block)
        yield block, block.count(key[0]) if key else 0, len(re.sub("\n +", "", block)) - 4 * block.count("\\u")


def _table_counts(blocks: Iterator[str]) -> Iterator[tuple[str, int, int]]:
    """Each block, its rows by the lines outside quotes that are not blank, and its text."""
    in_cell = 0
    for block in blocks:
        parts = block.split('"')
        yield block, re.sub(r"\n[\s,;|]*\n", "\n", '"'.join(parts[in_cell::2])).count("\n"), len(block)
        in_cell = (in_cell + len(parts) - 1) % 2
