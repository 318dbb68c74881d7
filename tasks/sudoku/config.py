"""The keys of the `sudoku` task."""

from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveInt, model_validator

from oneloop.data.rewards.set_reward import SetReward
from oneloop.settings.paths import InputFile
from oneloop.settings.schema import TaskConfig


class SudokuConfig(TaskConfig, SetReward):
    """The keys of the `task` section for `sudoku`."""

    size: Literal[4, 9] = 9
    """The number of cells along one side of the grid."""
    empties: PositiveInt | None = None
    """The number of empty cells in a generated puzzle. If unset, it is 11 on 4×4 and 20 on 9×9."""
    stage: Annotated[int, Field(ge=1, le=3)] = 1
    """How far to look ahead. At stage 1, a digit is a candidate if the cell's row, column and box lack it. At a later
    stage, placing the digit must also leave every other empty cell a candidate of the stage before."""
    prompt_style: Literal["full", "compact"] = "full"
    """`full` explains the task in words. `compact`, for tiny models, gives only the stage, the grid with the cell
    marked, and two letters for the cell's row and column."""
    train_puzzles: Annotated[int, Field(gt=0, le=10**7)] = 10_000
    """The number of puzzles to generate for training."""
    eval_puzzles: Annotated[int, Field(ge=0, le=10**7)] = 100
    """The number of puzzles to generate for evaluation."""
    train_file: InputFile | None = None
    """A file of training puzzles to use in place of generated ones. Each line is one puzzle in row-major order, with
    0 or . for an empty cell."""
    eval_file: InputFile | None = None
    """A file of evaluation puzzles, in the format of `train_file`."""
    puzzle_seed: int = 0
    """The seed that generates the puzzles. It is separate from `seed`, so that runs share their evaluation set."""
    oversample: Annotated[int, Field(gt=0, le=1000)] = 1
    """How many times a training cell with several candidates appears in an epoch."""
    min_target_size: NonNegativeInt = 0
    """Train only on cells with at least this many candidates."""
    max_target_size: NonNegativeInt = 0
    """Train only on cells with at most this many candidates. 0 means no limit."""
    eval_min_target_size: NonNegativeInt = 0
    """Evaluate only on cells with at least this many candidates."""
    eval_max_target_size: NonNegativeInt = 0
    """Evaluate only on cells with at most this many candidates. 0 means no limit."""

    @model_validator(mode="after")
    def _check_empties_fit_grid(self) -> Self:
        """Raise unless `empties`, the number of empty cells in a puzzle, is below the number of cells in the grid."""
        if self.empties and self.empties >= self.size**2:
            raise ValueError(f"empties must be below {self.size**2} on this grid")
        return self

    def malformed_beats_empty(self, largest_target: int) -> int | None:
        """Return the smallest size of the correct set of digits at which a malformed answer outscores an empty list.

        An empty list is penalized for each digit that it misses. Sizes from 1 to `largest_target` are tried, and None
        means that none has this flaw.
        """
        for target_size in range(1, largest_target + 1):
            if self.reward(set(), set(range(target_size))) < -self.penalty_malformed:
                return target_size
        return None
