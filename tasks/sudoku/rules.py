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
    """Return the candidate digits of every empty cell at this stage, by the cell's index.

    A `solution` saves time, since its digits are candidates at every stage and need no search.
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
    """Return a random solution of the grid, or None if it has none. It backtracks on the most constrained cell."""
    peers = _peers(len(grid))
    for cell, digit in enumerate(grid):
        if digit != "0" and any(grid[peer] == digit for peer in peers[cell]):
            return None
    filled = list(grid)

    def fill(masks: CandidateMasks) -> bool:
        """Write digits into the remaining cells of `filled`, and return whether that solved the grid."""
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
    """Return a random puzzle and the solved grid that it was made from. The puzzle may have other solutions too."""
    solution = solve("0" * size**2, rng)
    assert solution is not None
    empty_cells = set(rng.sample(range(size**2), empties))
    puzzle = "".join("0" if cell in empty_cells else digit for cell, digit in enumerate(solution))
    return puzzle, solution


@functools.cache
def _peers(num_cells: int) -> tuple[tuple[int, ...], ...]:
    """Return, for each cell, the other cells in its row, column and box."""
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
    """Return the stage 1 candidates of each empty cell as a bit mask."""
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
    """Return the digits whose bits are set in the mask, in ascending order."""
    return tuple(digit for digit in range(1, 10) if mask >> digit & 1)


def _masks_after_placing(num_cells: int, masks: CandidateMasks, cell: int, digit: int) -> CandidateMasks:
    """Return the masks of the cells that are still empty once `digit` is placed in `cell`."""
    remaining = dict(masks)
    del remaining[cell]
    for peer in _peers(num_cells)[cell]:
        if peer in remaining:
            remaining[peer] &= ~(1 << digit)
    return remaining


def _is_candidate(num_cells: int, masks: CandidateMasks, cell: int, digit: int, stage: int) -> bool:
    """Return whether `digit`, which is a stage 1 candidate of `cell`, is also a candidate at this stage."""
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
