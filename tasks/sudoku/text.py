"""The text of the `sudoku` task: its prompts, and the JSON form of its answers."""

import json
from collections.abc import Sequence

from oneloop.tasks.sudoku.config import SudokuConfig

STAGE_RULES = (
    "A digit is a stage 1 candidate if it is absent from the cell's row, column and box.",
    "It is a stage 2 candidate if, once it is placed, every other empty cell still has a stage 1 candidate.",
    "It is a stage 3 candidate if, once it is placed, every other empty cell still has a stage 2 candidate.",
)


def format_answer(digits: Sequence[int]) -> str:
    """Return the digits as the JSON that the model should write, such as `{"values":[2,4]}`."""
    return json.dumps({"values": list(digits)}, separators=(",", ":"))


def parse_answer(text: str, size: int) -> set[int] | None:
    """Return the digits of an answer of the form `{"values": [...]}`, or None if the answer is malformed.

    `"3"` and `3.0` both count as 3. Any text around the JSON, any other key, a repeated digit, or a value that is not a
    digit from 1 to `size` makes the answer malformed.
    """
    try:
        # With this hook an object becomes a tuple of pairs, so a repeated key does not match either.
        match json.loads(text.strip(), object_pairs_hook=tuple):
            case tuple([("values", list(values))]):
                pass
            case _:
                return None
    except (ValueError, RecursionError):
        return None
    digits = {
        digit
        for digit in range(1, size + 1)
        for value in values
        if not isinstance(value, bool) and value in (digit, str(digit))
    }
    return digits if len(digits) == len(values) else None


def build_prompt(config: SudokuConfig, grid: str, cell: int) -> str:
    """Return the prompt that shows a sudoku with `cell` marked "?", and asks which digits that cell can still take.

    With `prompt_style: compact`, it has only the look-ahead depth, the grid and two letters for the cell's position.
    """
    size = config.size
    row, column = divmod(cell, size)
    marked = f"{grid[:cell]}?{grid[cell + 1 :]}".replace("0", ".")
    if config.prompt_style == "compact":
        return f"{config.stage}:{marked}{'abcdefghi'[row]}{'ABCDEFGHI'[column]}"
    board = "\n".join(" ".join(marked[start : start + size]) for start in range(0, len(grid), size))
    return (
        f"Here is a {size}x{size} sudoku. Dots are empty cells, and so is the question mark.\n"
        f"{' '.join(STAGE_RULES[: config.stage])}\n"
        'Reply with JSON alone, in the form {"values":[2,4]}, with as many digits as qualify.\n\n'
        f"{board}\n\n"
        f"List every stage {config.stage} candidate of the question mark, in row {row + 1}, column {column + 1}."
    )
