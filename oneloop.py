"""The public names: all that a user's own task, reward or objective imports.

In a checkout this file makes its own folder the `oneloop` package. In the wheel it is `__init__.py`.
"""

from pathlib import Path

__path__ = [str(Path(__file__).resolve().parent)]

from oneloop.configs.schema import ObjectiveConfig, TaskConfig
from oneloop.data.set_reward import SetReward
from oneloop.data.task import Task
from oneloop.losses.objective import Objective
from oneloop.records import Example, Group, JointAction, Row, Sample, Score, Term
from oneloop.runtime.errors import UserError

__all__ = [
    "Example",
    "Group",
    "JointAction",
    "Objective",
    "ObjectiveConfig",
    "Row",
    "Sample",
    "Score",
    "SetReward",
    "Task",
    "TaskConfig",
    "Term",
    "UserError",
]

if __name__ == "__main__":  # `-m oneloop` in a checkout
    from oneloop.train import main

    main()
