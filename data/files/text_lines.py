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
BLOCK_CHARACTERS = 1 << 16
NOT_TEXT = re.compile("[\0\ud800-\udfff]")
BOM = "\N{ZERO WIDTH NO-BREAK SPACE}"


def read_lines(path: str, documents: bool = False) -> Iterator[str]:
    """Every line, with `\\n` for its ending. A file in any other encoding is refused, not guessed at.

    With `documents`, a file whose first text `opens_document` comes in blocks from there on, which end anywhere.
    """
    number = 0
    try:
        with Path(path).open("rb") as file:
            text = decoded(file)
            while line := text.readline(BLOCK_CHARACTERS):
                if line[-1] != "\n" and not (documents and re.match(rf"{BOM}*\s*\[", line)):
                    line += text.readline(MAX_ROW_CHARACTERS + 2 - len(line))
                if documents and line.lstrip(BOM).strip():
                    if opens_document(line.lstrip(BOM)):
                        break
                    documents = False
                number += 1
                if len(line) > MAX_ROW_CHARACTERS + 1:
                    raise too_large(f"{path}, line {number}")
                if "\0" in line or not line.isascii():
                    _check_text(line, path, number)
                yield line.lstrip(BOM)  # files joined with `cat` have several
            block, last = line, "\n"
            while block:
                if "\0" in block or not block.isascii():
                    _check_text(block, path, number + 1)
                    block = re.sub(f"\n{BOM}+", "\n", last + block)[1:]
                yield block
                number, last = number + block.count("\n"), block[-1:] or last
                block = text.read(BLOCK_CHARACTERS)
    except (EOFError, zlib.error, gzip.BadGzipFile, UnicodeError) as error:
        raise UserError(f"{path} is damaged or cut short, after line {number} ({brief(error)}).") from None
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from None


def opens_document(line: str) -> bool:
    """Whether JSON that starts with this line is an array, or spreads its objects over several lines."""
    return line.lstrip().startswith("[") or line.rstrip().endswith(("{", "[", ","))


def decoded(file: io.BufferedReader) -> io.TextIOWrapper:
    stream = unzipped(file)
    encoding = json.detect_encoding(stream.peek(4)[:4])
    # Undecodable bytes become surrogates, so that they are found on their own line.
    return io.TextIOWrapper(stream, encoding, "surrogateescape" if encoding.startswith("utf-8") else "surrogatepass")


def unzipped(file: io.BufferedReader) -> io.BufferedReader | gzip.GzipFile:
    """The content tells whether it is gzipped, whatever the name."""
    return gzip.GzipFile(fileobj=file) if file.peek(2).startswith(b"\x1f\x8b") else file


def too_large(origin: str) -> UserError:
    return UserError(f"{origin}: a row may hold {MAX_ROW_CHARACTERS:,} characters. Shorten or remove this one.")


def too_blank(origin: str) -> UserError:
    return UserError(f"{origin}: white space goes on for over {MAX_ROW_CHARACTERS:,} characters. Remove it.")


def _check_text(text: str, path: str, first_line: int) -> None:
    if found := NOT_TEXT.search(text):
        number = first_line + text.count("\n", 0, found.start())
        problem = "holds a NUL byte" if "\0" in text[found.start() :].partition("\n")[0] else "is not UTF-8 or UTF-16"
        raise UserError(f"{path}, line {number}: this line {problem}. Save the file as UTF-8 text.")
