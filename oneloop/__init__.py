"""The public names: all that a user's own task, reward or objective imports.

The other entries of this folder are links to the top of the checkout, where the code is.
"""

from oneloop.data.set_reward import SetReward
from oneloop.data.task import Task
from oneloop.losses.objective import Objective
from oneloop.losses.options import DistillOptions
from oneloop.records import Context, Example, Group, JointAction, Row, Sample, Score, Term
from oneloop.runtime.errors import UserError
from oneloop.settings.schema import ObjectiveConfig, TaskConfig

__all__ = [
    "Context",
    "DistillOptions",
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
