"""Rows of a user's data file."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from oneloop.runtime.errors import UserError


def read_rows(path: str) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each row of a JSON Lines file, behind the words that name it in a message."""
    with Path(path).open("rb") as file:
        for number, line in enumerate(file, 1):
            if not line.strip():
                continue
            origin = f"{path}, line {number}"
            try:
                row = json.loads(line)
            except ValueError as error:
                raise UserError(f"{origin}: not JSON ({error}).") from None
            if not isinstance(row, dict):
                raise UserError(f"{origin}: a row must be a JSON object.")
            yield origin, row
