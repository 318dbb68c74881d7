"""Sudoku grids and their candidate sets. A grid is a row-major digit string with 0 for an empty cell."""

import functools
import math
import random


@functools.cache
def _peers(cells: int) -> tuple[tuple[int, ...], ...]:
    """For each cell, the others in its row, column and box."""
    size = math.isqrt(cells)
    box = math.isqrt(size)
    units = [{("row", i // size), ("column", i % size), (i // size // box, i % size // box)} for i in range(cells)]
    return tuple(tuple(j for j in range(cells) if j != i and units[i] & units[j]) for i in range(cells))


# An `Open` maps each empty cell to its stage-1 digits, with bit d standing for digit d.
Open = dict[int, int]


def _open_cells(grid: str) -> Open:
    peers, every = _peers(len(grid)), (2 << math.isqrt(len(grid))) - 2
    return {
        cell: every & ~sum({1 << int(grid[peer]) for peer in peers[cell]})
        for cell, digit in enumerate(grid)
        if digit == "0"
    }


@functools.cache
def _digits(bits: int) -> tuple[int, ...]:
    return tuple(digit for digit in range(1, 10) if bits >> digit & 1)


def _place(cells: int, state: Open, cell: int, digit: int) -> Open:
    after = dict(state)
    del after[cell]
    for peer in _peers(cells)[cell]:
        if peer in after:
            after[peer] &= ~(1 << digit)
    return after


def _survives(cells: int, state: Open, cell: int, digit: int, stage: int) -> bool:
    """Whether placing a stage-1 digit leaves every other empty cell a digit of the stage below."""
    if stage == 1:
        return True
    after = _place(cells, state, cell, digit)
    return all(after.values()) and (
        stage == 2
        or all(
            any(_survives(cells, after, other, d, stage - 1) for d in _digits(bits)) for other, bits in after.items()
        )
    )


def targets(grid: str, stage: int, solution: str | None = None) -> dict[int, tuple[int, ...]]:
    """The stage's candidate set of every empty cell. A known solution's digits survive without a search."""
    state = _open_cells(grid)
    return {
        cell: tuple(
            digit
            for digit in _digits(bits)
            if (solution and solution[cell] == str(digit)) or _survives(len(grid), state, cell, digit, stage)
        )
        for cell, bits in state.items()
    }


def solve(grid: str, rng: random.Random) -> str | None:
    """A random solution, by backtracking on the most constrained cell. None if there is none."""
    peers = _peers(len(grid))
    if any(digit != "0" and grid[peer] == digit for cell, digit in enumerate(grid) for peer in peers[cell]):
        return None
    filled = list(grid)

    def fill(state: Open) -> bool:
        if not state:
            return True
        cell = min(state, key=lambda c: state[c].bit_count())
        options = _digits(state[cell])
        for digit in rng.sample(options, len(options)):
            filled[cell] = str(digit)
            if fill(_place(len(grid), state, cell, digit)):
                return True
        return False

    return "".join(filled) if fill(_open_cells(grid)) else None


def random_puzzle(size: int, empties: int, rng: random.Random) -> tuple[str, str]:
    """A puzzle and the solved grid that it was cut from. It may have other solutions."""
    solution = solve("0" * size**2, rng)
    assert solution is not None
    blank = set(rng.sample(range(size**2), empties))
    return "".join("0" if cell in blank else digit for cell, digit in enumerate(solution)), solution
