"""Warns of a list of training files that holds several tasks, which the same rewards cannot all grade."""

from collections.abc import Sequence

from oneloop.data.examples import ExampleFile
from oneloop.data.rewards.built_in import can_grade_against
from oneloop.data.rewards.reward_functions import RewardFunction
from oneloop.records import Example
from oneloop.runtime import ranks

ROWS_TRIED = 200  # at most about so many of each file, evenly spaced
MAX_UNREADABLE_SHARE = 0.05  # A few odd rows do not make a file another task.
WAY_OUT = "Every reward grades every file of the list. To give each file its own rewards, use `task.name: mix`."


def warn_of_rewards_that_miss_a_file(files: Sequence[ExampleFile], functions: Sequence[RewardFunction]) -> None:
    """Warn, for each of these files and rewards, if the reward needs a reference or column that the file lacks."""
    for file in files:
        rows = file.examples[:: 1 + len(file.examples) // ROWS_TRIED]
        for function in functions:
            problem = _why_reward_misses(function, rows, files)
            if problem:
                ranks.print0_once(f"warning: {function.key} grades the rows of {file.source}, {problem}. {WAY_OUT}")


def _why_reward_misses(function: RewardFunction, rows: Sequence[Example], files: Sequence[ExampleFile]) -> str | None:
    """Return a phrase on what the reward lacks in these rows of one of the `files`, or None if it lacks nothing."""
    if "completion" in function.columns_read and all(row.completion is None for row in rows):
        return "which has no reference answers (task.columns.completion)"
    if function.grades_answers:
        unreadable = sum(not can_grade_against(function.import_path, row.completion) for row in rows)
        if unreadable > MAX_UNREADABLE_SHARE * len(rows):
            return (
                f"and can read only {len(rows) - unreadable} of the {len(rows)} references tried there. "
                "It may misread those too"
            )
    for column in function.columns_read:
        is_in_a_file = any(column in file.examples[0].info for file in files)
        if is_in_a_file and all(row.info.get(column) is None for row in rows):
            return f"which has no column `{column}`, so the function gets None for it"
    return None
