"""Makes the errors, warnings and notes about one task of a mix name that task, and its keys as the config has them.

The code that checks and scores a task does not know whether the task is part of a mix. It says `task.train_file`, and
within `naming_task("maths")` the user reads `task.tasks.maths.train_file`.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from oneloop.runtime.errors import UserError

# The keys of the `rollout` section that each task of a mix can set for itself.
ROLLOUT_KEYS_OF_A_TASK = (
    "max_new_tokens",
    "max_prompt_tokens",
    "max_model_len",
    "overlong_buffer",
    "overlong_penalty",
    "turns",
    "handoff",
    "turn_weights",
    "stop_reward",
    "lock_step",
    "tool_timeout_seconds",
    "tool_concurrency",
    "max_tool_result_tokens",
)
CURRENT_TASK: ContextVar[str | None] = ContextVar("current_task", default=None)

_START_OF_KEY = r"(?<![\w./-])"
_TASK_SECTION = re.compile(rf"^task(?=:| \()|{_START_OF_KEY}task(?=\.(?!py\b|tasks\.)[a-z])")
_ROLLOUT_KEY = re.compile(rf"{_START_OF_KEY}rollout\.({'|'.join(ROLLOUT_KEYS_OF_A_TASK)})\b")


@contextmanager
def naming_task(name: str | None) -> Iterator[None]:
    """Within this context, make each `UserError` and each printed warning or note name this task of a mix.

    With None, which is the name of a task that is in no mix, nothing is changed.
    """
    token = CURRENT_TASK.set(name)
    try:
        yield
    except UserError as error:
        error.args = (with_task_name(str(error)),)
        raise
    finally:
        CURRENT_TASK.reset(token)


def keys_in_mix(text: str, name: str | None) -> str:
    """Rewrite each config key in the text, such as `task.rewards`, to the key that the named task of a mix has."""
    if name is None:
        return text
    text = _TASK_SECTION.sub(f"task.tasks.{name}", text)
    return _ROLLOUT_KEY.sub(rf"task.tasks.{name}.\g<0>", text)


def key_outside_mix(key: str) -> str:
    """Return the dotted key that a setting of a mix's task would have if that task were trained on alone."""
    key = re.sub(r"^task\.tasks\.[\w-]+\.(?=rollout\.)", "", key)
    return re.sub(r"^task\.tasks\.[\w-]+", "task", key)


def with_task_name(message: str) -> str:
    """Return a message that begins with the key of the current task of a mix. Outside `naming_task` it is unchanged."""
    name = CURRENT_TASK.get()
    if name is None:
        return message
    label = next((label for label in ("warning: ", "note: ") if message.startswith(label)), "")
    text = keys_in_mix(message.removeprefix(label), name)
    if not text.startswith("task.tasks."):
        text = f"task.tasks.{name}: {text}"
    return label + text
