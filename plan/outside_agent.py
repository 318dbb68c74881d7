"""`task.agent` as start-up sees it: the function or command, its checks, and the row that it gets for an example.

The code that runs the agent is in turns/endpoint/.
"""

import copy
import functools
import importlib.util
import inspect
import shutil
from collections.abc import Callable
from typing import Any

from oneloop.data.chat.chat_format import ChatFormat
from oneloop.data.task import Task
from oneloop.records import Example
from oneloop.runtime.errors import UserError
from oneloop.settings import plugins
from oneloop.settings.schema import AgentConfig

AGENT_KEY = "task.agent"
AGENT_REWARD = "agent"  # the name under which the reward that an agent returns, and its failures, are logged
PROCESSES_AT_ONCE = 32  # the default of `task.agent.concurrency` where each episode takes a process or a session
PARAMETERS = ("base_url", "api_key", "model")  # These follow the row.


class OutsideAgent:
    """A program that plays episodes through the endpoint: the user's function or command, or a task's own agent."""

    def __init__(self, config: AgentConfig, task: Task) -> None:
        """Import the agent's function or find its command. Raises `UserError` if it or the endpoint could not run."""
        self.config = config
        self.function: Callable[..., Any] | None = task.run_agent
        self.file = ""  # the user's file that has the function, for error messages
        self.concurrency = config.concurrency or (None if config.function else PROCESSES_AT_ONCE)
        if not importlib.util.find_spec("oneloop.turns.endpoint"):
            raise UserError(f"{AGENT_KEY}: it needs the folder turns/endpoint/, which this checkout lacks.")
        if not importlib.util.find_spec("aiohttp"):
            raise UserError(f"{AGENT_KEY}: the endpoint needs `pip install aiohttp`.")

        is_given = bool(config.function or config.command)
        if is_given and task.run_agent:
            raise UserError(f"{AGENT_KEY}: the task {task.config.name} has its own agent. Remove this one.")
        if not is_given and not task.run_agent:
            raise UserError(f"{AGENT_KEY}: give a `function`, such as agent.py:run, or a `command`.")
        if config.command and not shutil.which(config.command[0]):
            raise UserError(f"{AGENT_KEY}.command: '{config.command[0]}' is no program that can be run.")
        if config.function:
            self.function = plugins.load(AGENT_KEY, config.function, {})
            self.file = plugins.file_of(config.function)
        self._takes_keywords = self.function is not None and _takes_keywords(self.function)

    def bind(self, row: dict[str, Any], base_url: str, api_key: str, model: str) -> Callable[[], Any]:
        """Return the call of the agent's function for one episode. Arguments go by name if it has those names."""
        assert self.function
        if self._takes_keywords:
            return functools.partial(self.function, row, base_url=base_url, api_key=api_key, model=model)
        return functools.partial(self.function, row, base_url, api_key, model)

    @staticmethod
    def check_example(example: Example, is_played: bool) -> None:
        """Raise `UserError` if an example that the agent plays has images, or one that it does not has no prompt."""
        if is_played and example.images:
            raise UserError(f"it has images, and the endpoint of {AGENT_KEY} serves only text.")
        if not is_played and not example.prompt:
            raise UserError("it has no prompt, and a reference gets none from the agent. See task.columns.prompt.")


def row_for_agent(example: Example, chat: ChatFormat) -> dict[str, Any]:
    """Return a copy of the example's columns, with any prompt both as `prompt` and as a list of `messages`."""
    row = dict(example.info)
    if example.prompt:
        row["prompt"] = example.prompt
        row["messages"] = chat.messages(example.prompt, example)
    if example.completion is not None:
        row["completion"] = example.completion
    if example.tools:
        row["tools"] = example.tools
    return {name: copy.deepcopy(value) for name, value in row.items()}


def _takes_keywords(function: Any) -> bool:
    """Whether the agent's function takes `PARAMETERS` by name. Raises `UserError` if it cannot take them in order."""
    expected = f"{AGENT_KEY}: give a function such as run(row, {', '.join(PARAMETERS)})."
    if inspect.isclass(function) or not callable(function):
        raise UserError(f"{expected} This is {function!r:.80}.")
    signature = inspect.signature(function)
    try:
        signature.bind({}, **dict.fromkeys(PARAMETERS))
    except TypeError:
        pass
    else:
        return True
    try:
        signature.bind({}, *PARAMETERS)
    except TypeError as error:
        raise UserError(f"{expected} This one cannot take those arguments: {error}.") from None
    return False
