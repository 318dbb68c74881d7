"""Solve and generate sudoku grids, and find the candidate digits of their empty cells.

A grid is a row-major string of digits, with 0 for an empty cell. A digit is a stage 1 candidate of a cell if it is
absent from the cell's row, column and box. It is a stage n candidate if, once it is placed, every other empty cell
still has a stage n-1 candidate.
"""

import functools
import math
import random

# This maps each empty cell to a bit mask of its stage 1 candidates, in which bit d stands for digit d.
CandidateMasks = dict[int, int]


def candidate_sets(grid: str, stage: int, solution: str | None = None) -> dict[int, tuple[int, ...]]:
    """Return the digits that each empty cell of a sudoku can still take, by the cell's index. `grid` has 0 for empty.

    `stage` is the depth of look-ahead. At 1, a digit must be absent from the cell's row, column and box. At n, placing
    it must also leave every other empty cell a digit that passes at n-1. A known `solution` only saves time, since its
    digits always pass.
    """
    masks = _candidate_masks(grid)
    return {
        cell: tuple(
            digit
            for digit in _digits_in(mask)
            if (solution and solution[cell] == str(digit)) or _is_candidate(len(grid), masks, cell, digit, stage)
        )
        for cell, mask in masks.items()
    }


def solve(grid: str, rng: random.Random) -> str | None:
    """Return a random solution of a sudoku, found by backtracking, or None if it has none.

    Both grids are row-major strings of digits, with 0 for an empty cell.
    """
    peers = _peers(len(grid))
    for cell, digit in enumerate(grid):
        if digit != "0" and any(grid[peer] == digit for peer in peers[cell]):
            return None
    filled = list(grid)

    def fill(masks: CandidateMasks) -> bool:
        """Fill the empty cells of `filled` in place by backtracking, and return whether that solved the sudoku.

        `masks` maps each empty cell to a bit mask of the digits that it can still take.
        """
        if not masks:
            return True
        cell = min(masks, key=lambda empty_cell: masks[empty_cell].bit_count())
        options = _digits_in(masks[cell])
        for digit in rng.sample(options, len(options)):
            filled[cell] = str(digit)
            if fill(_masks_after_placing(len(grid), masks, cell, digit)):
                return True
        return False

    is_solved = fill(_candidate_masks(grid))
    return "".join(filled) if is_solved else None


def random_puzzle(size: int, empties: int, rng: random.Random) -> tuple[str, str]:
    """Return a random `size`×`size` sudoku with `empties` empty cells, and the solved grid that it was made from.

    Both are row-major strings of digits, with 0 for an empty cell. The puzzle may have other solutions too.
    """
    solution = solve("0" * size**2, rng)
    assert solution is not None
    empty_cells = set(rng.sample(range(size**2), empties))
    puzzle = "".join("0" if cell in empty_cells else digit for cell, digit in enumerate(solution))
    return puzzle, solution


@functools.cache
def _peers(num_cells: int) -> tuple[tuple[int, ...], ...]:
    """Return, for each cell of a sudoku, the row-major indices of the other cells in its row, column and box."""
    size = math.isqrt(num_cells)
    box_size = math.isqrt(size)
    units = []
    for cell in range(num_cells):
        row, column = divmod(cell, size)
        units.append({("row", row), ("column", column), ("box", row // box_size, column // box_size)})
    return tuple(
        tuple(other for other in range(num_cells) if other != cell and units[cell] & units[other])
        for cell in range(num_cells)
    )


def _candidate_masks(grid: str) -> CandidateMasks:
    """Map each empty sudoku cell's index to a bit mask of the digits that are not yet in its row, column or box.

    Bit d stands for digit d. `grid` is a row-major string of digits, with 0 for an empty cell.
    """
    peers = _peers(len(grid))
    all_digits = (2 << math.isqrt(len(grid))) - 2  # Bits 1 to the grid's size are set.
    masks = {}
    for cell, digit in enumerate(grid):
        if digit == "0":
            used_by_peers = sum({1 << int(grid[peer]) for peer in peers[cell]})
            masks[cell] = all_digits & ~used_by_peers
    return masks


@functools.cache
def _digits_in(mask: int) -> tuple[int, ...]:
    """Return each digit d from 1 to 9 for which bit d of the mask is set, in ascending order."""
    return tuple(digit for digit in range(1, 10) if mask >> digit & 1)


def _masks_after_placing(num_cells: int, masks: CandidateMasks, cell: int, digit: int) -> CandidateMasks:
    """Return a copy of `masks` without `cell`, and with `digit` cleared for the cells in its row, column and box.

    `masks` maps each empty sudoku cell to a bit mask of the digits that it can still take.
    """
    remaining = dict(masks)
    del remaining[cell]
    for peer in _peers(num_cells)[cell]:
        if peer in remaining:
            remaining[peer] &= ~(1 << digit)
    return remaining


def _is_candidate(num_cells: int, masks: CandidateMasks, cell: int, digit: int, stage: int) -> bool:
    """Return whether `digit`, which is legal in the sudoku cell `cell`, survives a look-ahead of depth `stage`.

    At depth 1 it always does. At depth n, placing it must leave every other empty cell a digit that survives at depth
    n-1. `masks` maps each empty cell to a bit mask of the digits that are not yet in its row, column or box.
    """
    if stage == 1:
        return True
    remaining = _masks_after_placing(num_cells, masks, cell, digit)
    if not all(remaining.values()):
        return False
    if stage == 2:
        return True
    for other_cell, mask in remaining.items():
        if not any(_is_candidate(num_cells, remaining, other_cell, option, stage - 1) for option in _digits_in(mask)):
            return False
    return True
