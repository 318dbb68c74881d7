"""Reads sudokus from files or generates them, and keeps the training and evaluation puzzles apart."""

import functools
import random

from oneloop.data.files.text_lines import read_lines
from oneloop.data.task import Split
from oneloop.runtime.errors import UserError
from oneloop.runtime.ranks import derive_seed
from oneloop.tasks.sudoku import rules
from oneloop.tasks.sudoku.config import SudokuConfig

Puzzles = dict[str, str]  # Each puzzle's grid maps to its solution.


def load_puzzles(config: SudokuConfig) -> dict[Split, Puzzles]:
    """Read or generate the training and evaluation sudokus, and return each split's map from puzzle to solution.

    No puzzle is in both splits. If the two files share one, this raises.
    """
    size = config.size
    default_empties = 11 if size == 4 else 20
    empties = config.empties or default_empties
    train = _read_puzzles(config.train_file, size) if config.train_file else {}
    if config.eval_file:
        held_out = _read_puzzles(config.eval_file, size)
    else:
        held_out = _generate_puzzles(size, empties, config.eval_puzzles, config.puzzle_seed, "eval", frozenset(train))
    in_both = train.keys() & held_out.keys()
    if in_both:
        raise UserError(f"task.train_file and task.eval_file share {len(in_both)} puzzles, such as {min(in_both)}.")
    if not train:
        train = _generate_puzzles(size, empties, config.train_puzzles, config.puzzle_seed, "train", frozenset(held_out))
    return {"train": train, "eval": held_out}


@functools.cache  # The phases of a run share their puzzles.
def _generate_puzzles(
    size: int, empties: int, count: int, seed: int, split: Split, excluded: frozenset[str]
) -> Puzzles:
    """Return a cached map from `count` different random sudokus, none of them in `excluded`, to their solutions.

    Each has `empties` empty cells. `seed` and `split` together seed the generator. If too few different puzzles are
    found, this raises.
    """
    rng = random.Random(derive_seed(seed, split))
    puzzles = Puzzles()
    repeats_in_a_row = 0
    while len(puzzles) < count:
        grid, solution = rules.random_puzzle(size, empties, rng)
        if grid in puzzles or grid in excluded:
            repeats_in_a_row += 1
        else:
            repeats_in_a_row = 0
            puzzles[grid] = solution
        if repeats_in_a_row > 1000:
            raise UserError(
                f"task.{split}_puzzles: found only {len(puzzles)} different {size}x{size} puzzles with "
                f"{empties} empties, not {count}. Ask for fewer puzzles."
            )
    return puzzles


def _read_puzzles(file: str, size: int) -> Puzzles:
    """Read a file with one sudoku on each line, and return a map from each puzzle to a solution.

    Blank lines and lines that start with # are skipped. A malformed, unsolvable or already full puzzle raises, and so
    does a file without puzzles.
    """
    puzzles = Puzzles()
    valid_digits = set("0123456789"[: size + 1])
    for number, line in enumerate(read_lines(file), 1):
        grid = "".join(line.split()).replace("/", "").replace(".", "0")
        if not grid or grid.startswith("#"):
            continue
        if len(grid) != size**2 or not valid_digits.issuperset(grid):
            raise UserError(f"{file}, line {number}: task.size={size} needs {size**2} digits from 0 to {size}.")
        solution = rules.solve(grid, random.Random(0))
        if solution is None:
            raise UserError(f"{file}, line {number}: this puzzle has no solution.")
        if solution == grid:
            raise UserError(f"{file}, line {number}: this puzzle has no empty cell.")
        puzzles[grid] = solution
    if not puzzles:
        raise UserError(f"{file} holds no puzzle.")
    return puzzles
