"""Append-only JSON Lines files, from which an interrupted step resumes.

A record counts once its line is complete, so a killed process loses at most the record that it was writing.
"""

import json
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from oneloop.runtime.errors import UserError

VERSION = 1
FIRST_BYTES = b'{"version": '  # Every journal starts with these bytes.
Record = dict[str, Any]


def read_journal(path: Path) -> Iterator[Record]:
    """Yield the records of an append-only JSON Lines file, skipping an incomplete last line. A missing file has none.

    A damaged line, or a record with another format version, raises.
    """
    if not path.exists():
        return
    with path.open("rb") as file:
        for number, line in enumerate(file, 1):
            if not line.endswith(b"\n"):
                return
            try:
                record = json.loads(line)
                version = record["version"]
            except (ValueError, TypeError, KeyError):
                raise UserError(f"{path}, line {number} is damaged. Remove it, and its work is done again.") from None
            if version != VERSION:
                raise UserError(f"{path}, line {number} has format {version!r}, and this oneloop reads {VERSION}.")
            yield record


class Journal:
    """Appends records to a journal. The caller must hold the folder's lock, so that there is no other writer.

    Opening a journal removes an incomplete last line, and refuses an existing file that is not a journal.
    """

    def __init__(self, path: Path) -> None:
        """Create a JSON Lines file to append to, or cut an incomplete last line off the existing one.

        This raises if an existing file does not start as this class's records do.
        """
        self.path = path
        with path.open("a+b") as file:
            file.seek(0)
            head = file.read(len(FIRST_BYTES)).rstrip(b"\0")
            if not FIRST_BYTES.startswith(head):
                raise UserError(f"output_dir: this step did not write {path}, and would change it. Move that away.")
            file.seek(0)
            complete_bytes = sum(len(line) for line in file if line.endswith(b"\n"))
            file.truncate(complete_bytes)

    def append(self, records: Iterable[Record]) -> None:
        """Append each record to the file as a line of JSON with a `version` key added, and fsync the file."""
        lines = [json.dumps({"version": VERSION} | record) + "\n" for record in records]
        with self.path.open("ab") as file:
            file.write("".join(lines).encode())
            file.flush()
            os.fsync(file.fileno())
