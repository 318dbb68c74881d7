"""The `sudoku` task: name the digits that a cell can still take."""
