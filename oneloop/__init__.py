"""The public names: all that a user's own task, reward or objective imports.

The other entries of this folder are links to the top of the checkout, where the code is.
"""

import pkgutil
from typing import TYPE_CHECKING, Any

from oneloop.data.curriculum.curriculum import Curriculum
from oneloop.data.rewards.set_reward import SetReward
from oneloop.data.task import Task
from oneloop.launch.call import run
from oneloop.losses.options import DistillOptions
from oneloop.records import Context, Example, Group, JointAction, Row, Sample, Score, Term, Tokens
from oneloop.runtime.errors import UserError
from oneloop.runtime.logs.sample_files import read_samples
from oneloop.settings.schema import ObjectiveConfig, TaskConfig

if TYPE_CHECKING:
    from oneloop.losses.grpo import Grpo
    from oneloop.losses.objective import Objective

# These load torch, which a sweep's `status`, an isolated reward and the caller of `run` do without.
_WITH_TORCH = {"Grpo": "oneloop.losses.grpo", "Objective": "oneloop.losses.objective"}

__all__ = [
    "Context",
    "Curriculum",
    "DistillOptions",
    "Example",
    "Group",
    "Grpo",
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
    "Tokens",
    "UserError",
    "read_samples",
    "run",
]


def __getattr__(name: str) -> Any:
    if name not in _WITH_TORCH:
        raise AttributeError(f"module 'oneloop' has no attribute '{name}'")
    return pkgutil.resolve_name(f"{_WITH_TORCH[name]}:{name}")
