"""Reads the lines of a text file as people save it: gzipped or not, in UTF-8, -16 or -32, with any line ending."""

import gzip
import io
import json
import re
import zlib
from collections.abc import Iterator
from pathlib import Path

from oneloop.runtime.errors import UserError, summarize_error

MAX_ROW_CHARACTERS = 1 << 24
BLOCK_CHARACTERS = 1 << 16
NOT_TEXT = re.compile("[\0\ud800-\udfff]")  # NUL and surrogates
BOM = "\N{ZERO WIDTH NO-BREAK SPACE}"


def read_lines(path: str, json_in_blocks: bool = False) -> Iterator[str]:
    """Yield each line of a text file, gzipped or not, with `\\n` as its ending and without byte order marks.

    With `json_in_blocks`, a file that starts as a JSON array or as an object of several lines is yielded in chunks that
    may end anywhere, so one huge line is never in memory at once. Raises `UserError` if the file is unreadable, damaged
    or not in UTF-8, -16 or -32, or if a line is too long.
    """
    line_count = 0
    may_switch_to_blocks = json_in_blocks
    try:
        with Path(path).open("rb") as file:
            stream = open_as_text(file)
            while line := stream.readline(BLOCK_CHARACTERS):
                starts_array = may_switch_to_blocks and re.match(rf"{BOM}*\s*\[", line)
                if line[-1] != "\n" and not starts_array:  # Read the rest of a long line.
                    line += stream.readline(MAX_ROW_CHARACTERS + 2 - len(line))
                if may_switch_to_blocks and line.lstrip(BOM).strip():
                    if starts_multiline_json(line.lstrip(BOM)):
                        break
                    may_switch_to_blocks = False
                line_count += 1
                if len(line) > MAX_ROW_CHARACTERS + 1:
                    raise row_too_large(f"{path}, line {line_count}")
                if "\0" in line or not line.isascii():
                    _check_encoding(line, path, line_count)
                yield line.lstrip(BOM)  # Files that were joined with `cat` have several byte order marks.

            # `line` is empty at the end of the file. After the `break` above, it is the first block.
            block = line
            previous_character = "\n"
            while block:
                if "\0" in block or not block.isascii():
                    _check_encoding(block, path, line_count + 1)
                    block = re.sub(f"\n{BOM}+", "\n", previous_character + block)[1:]
                yield block
                line_count += block.count("\n")
                if block:
                    previous_character = block[-1]
                block = stream.read(BLOCK_CHARACTERS)
    except (EOFError, zlib.error, gzip.BadGzipFile, UnicodeError) as error:
        raise UserError(
            f"{path} is damaged or cut short, after line {line_count} ({summarize_error(error)})."
        ) from None
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from None


def starts_multiline_json(line: str) -> bool:
    """Whether a file's first line shows that it is not JSON Lines: it starts with `[` or ends in `{`, `[` or `,`."""
    return line.lstrip().startswith("[") or line.rstrip().endswith(("{", "[", ","))


def open_as_text(file: io.BufferedReader) -> io.TextIOWrapper:
    """Wrap a binary file in a text stream, which unzips it if need be and detects which UTF encoding it has."""
    stream = unzipped(file)
    encoding = json.detect_encoding(stream.peek(4)[:4])
    # Undecodable bytes become surrogates, so that the error can name the line that they are on.
    error_handler = "surrogateescape" if encoding.startswith("utf-8") else "surrogatepass"
    return io.TextIOWrapper(stream, encoding, error_handler)


def unzipped(file: io.BufferedReader) -> io.BufferedReader | gzip.GzipFile:
    """Return a decompressing reader if the file's content is gzipped, whatever its name, or else the file itself."""
    return gzip.GzipFile(fileobj=file) if file.peek(2).startswith(b"\x1f\x8b") else file


def row_too_large(origin: str) -> UserError:
    """Return the error for a row of more than `MAX_ROW_CHARACTERS` characters."""
    return UserError(f"{origin}: a row may hold {MAX_ROW_CHARACTERS:,} characters. Shorten or remove this one.")


def too_much_space(origin: str) -> UserError:
    """Return the error for a run of white space that is longer than a row may be."""
    return UserError(f"{origin}: white space goes on for over {MAX_ROW_CHARACTERS:,} characters. Remove it.")


def _check_encoding(text: str, path: str, first_line: int) -> None:
    """Raise `UserError` with the line number if the text holds a NUL, or a byte that could not be decoded."""
    match = NOT_TEXT.search(text)
    if not match:
        return
    line_number = first_line + text.count("\n", 0, match.start())
    rest_of_line = text[match.start() :].partition("\n")[0]
    problem = "holds a NUL byte" if "\0" in rest_of_line else "is not UTF-8 or UTF-16"
    raise UserError(f"{path}, line {line_number}: this line {problem}. Save the file as UTF-8 text.")
