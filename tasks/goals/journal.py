"""JSON Lines that only grow. A record counts once its line is whole, so a kill loses at most the one being written."""

import json
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from oneloop.runtime.errors import UserError

VERSION = 1
FIRST_BYTES = b'{"version": '
Record = dict[str, Any]


def read_journal(path: Path) -> Iterator[Record]:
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
    """The one writer of a file. Its owner holds the folder's lock."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with path.open("a+b") as file:
            file.seek(0)
            if not FIRST_BYTES.startswith(file.read(len(FIRST_BYTES)).rstrip(b"\0")):
                raise UserError(f"output_dir: this step did not write {path}, and would change it. Move that away.")
            file.seek(0)
            file.truncate(sum(len(line) for line in file if line.endswith(b"\n")))

    def append(self, records: Iterable[Record]) -> None:
        with self.path.open("ab") as file:
            file.write("".join(json.dumps({"version": VERSION} | record) + "\n" for record in records).encode())
            file.flush()
            os.fsync(file.fileno())
