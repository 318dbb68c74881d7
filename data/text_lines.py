"""The lines of a text file as people save it: gzipped or not, in UTF-8, -16 or -32, with any line ending."""

import gzip
import io
import json
import re
import zlib
from collections.abc import Iterator
from pathlib import Path

from oneloop.runtime.errors import UserError, brief

MAX_ROW_CHARACTERS = 1 << 24
NOT_TEXT = re.compile("[\0\ud800-\udfff]")
BOM = "\N{ZERO WIDTH NO-BREAK SPACE}"


def read_lines(path: str, whole_arrays: bool = False) -> Iterator[str]:
    """Every line, with `\\n` for its ending. A file in any other encoding is refused, not guessed at.

    With `whole_arrays`, a first line that opens a JSON array may have any length, as it holds many rows.
    """
    number = 0
    try:
        with Path(path).open("rb") as file:
            stream = unzipped(file)
            encoding = json.detect_encoding(stream.peek(4)[:4])
            # Undecodable bytes become surrogates, so that they are found on their own line.
            errors = "surrogateescape" if encoding.startswith("utf-8") else "surrogatepass"
            text = io.TextIOWrapper(stream, encoding, errors)
            while line := text.readline(MAX_ROW_CHARACTERS + 2):
                number += 1
                if len(line) > MAX_ROW_CHARACTERS + 1:
                    if not (whole_arrays and number == 1 and re.match(r"\s*\[\s*{", line)):
                        raise too_large(f"{path}, line {number}")
                    line += "" if line.endswith("\n") else text.readline()
                if "\0" in line or (not line.isascii() and NOT_TEXT.search(line)):
                    problem = "holds a NUL byte" if "\0" in line else "is not UTF-8 or UTF-16"
                    raise UserError(f"{path}, line {number}: this line {problem}. Save the file as UTF-8 text.")
                yield line.lstrip(BOM)  # files joined with `cat` have several
    except (EOFError, zlib.error, gzip.BadGzipFile, UnicodeError) as error:
        raise UserError(f"{path} is damaged or cut short, after line {number} ({brief(error)}).") from None
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from None


def unzipped(file: io.BufferedReader) -> io.BufferedReader | gzip.GzipFile:
    """The content tells whether it is gzipped, whatever the name."""
    return gzip.GzipFile(fileobj=file) if file.peek(2).startswith(b"\x1f\x8b") else file


def too_large(origin: str) -> UserError:
    return UserError(f"{origin}: a row may hold {MAX_ROW_CHARACTERS:,} characters. Shorten or remove this one.")
