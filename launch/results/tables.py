"""Lay out tables for a terminal, in which users' names and texts have no effect."""

from collections.abc import Sequence

from oneloop.runtime.errors import printable


def aligned(table: Sequence[Sequence[str]]) -> list[str]:
    """Return a line for each row, with the cells made printable and padded to their column's width."""
    rows = [[printable(cell) for cell in row] for row in table]
    widths = [max(len(cell) for cell in column) for column in zip(*rows, strict=True)]
    return ["  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip() for row in rows]
