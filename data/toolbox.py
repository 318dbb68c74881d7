"""Load, describe and check a task's tools and environments before any weights load. They follow TRL's contract.

A tool is a function with type hints and a docstring. An environment is an object of which each episode gets its own.
Its `reset` begins the episode, it may have `get_reward` and `close`, and its other public methods are tools.
"""

import contextlib
import copy
import inspect
from collections.abc import Callable, Iterator
from typing import Any

from transformers.utils import get_json_schema

from oneloop.data.image_rows import open_images
from oneloop.data.rewards.errors import blamed
from oneloop.data.tool_values import MEDIA, text_of_parts
from oneloop.records import Example, Message, Prompt, Tools, as_messages
from oneloop.runtime import ranks
from oneloop.runtime.errors import Note, UserError, did_you_mean
from oneloop.runtime.faults.async_calls import call_and_await
from oneloop.runtime.faults.time_limits import Limit, TimeLimitExceeded
from oneloop.settings import plugins
from oneloop.settings.schema import TaskConfig, ToolConfig

ToolFunctions = dict[str, Callable[..., Any]]  # by the name under which the model calls each
CLOSE_SECONDS = 60.0  # the time limit of an environment's `close`


def close_method(instance: Any) -> Callable[[], Any] | None:
    """Return the `close()` method that cleans up this environment instance, or None if it has none.

    A `close` that needs arguments or documents any, as in `close(door)`, is a tool for the model instead.
    """
    close = getattr(instance, "close", None)
    try:
        inspect.signature(close).bind()  # type: ignore[arg-type]
    except (TypeError, ValueError):
        return None
    return None if "Args:" in (inspect.getdoc(close) or "") else close


class EnvironmentFactory:
    """One entry of `task.environment`: a class or function that makes instances, and what is known about those.

    `key` is the config key, for messages, and `reference` is its value, such as `file.py:Class`. If the task has
    several environments, `selector_column` is the column that chooses one, and `reset` does not get that column.
    The constructor makes one instance, to inspect its methods.
    """

    def __init__(self, key: str, reference: str, selector_column: str | None) -> None:
        """Import an RL environment's class or factory, and inspect a temporary instance for its tools and its reward.

        `key` is the config key, for errors, and `reference` is the import path, such as `file.py:Class`.
        `selector_column` is the data column that chooses among several environments. Raises `UserError` if the instance
        has no `reset`, or if a tool's JSON schema cannot be built.
        """
        self.key = key
        self.reference = reference
        self.selector_column = selector_column
        self.make = plugins.load(key, reference, {})
        with self.temporary_instance() as instance:
            self.name = type(instance).__name__
            if not callable(getattr(instance, "reset", None)):
                raise UserError(f"{key}: {self.name} needs a method `reset(self, **row)`, which begins an episode.")
            self.reset_signature = inspect.signature(instance.reset)
            self.reset_takes_kwargs = any(
                parameter.kind is parameter.VAR_KEYWORD for parameter in self.reset_signature.parameters.values()
            )
            self.has_reward = callable(getattr(instance, "get_reward", None))
            self.schemas = [
                _json_schema(key, f"{self.name}.{name}", name, method)
                for name, method in self.tool_methods(instance).items()
            ]

    @contextlib.contextmanager
    def temporary_instance(self) -> Iterator[Any]:
        """Make an instance of the environment for use outside any episode, and close it when the context ends.

        Errors in `close` are ignored, since it may rely on a `reset` that was never called.
        """
        with blamed(self.key, self.reference):
            instance = self.make()
        try:
            yield instance
        finally:
            with contextlib.suppress(Exception, TimeLimitExceeded):
                close = close_method(instance)
                if close:
                    call_and_await(Limit(CLOSE_SECONDS), close)

    @staticmethod
    def tool_methods(instance: Any) -> ToolFunctions:
        """Return the instance's methods that are tools: all public ones but `reset`, `get_reward` and `close()`."""
        hooks = ["reset", "get_reward"]
        if close_method(instance):
            hooks.append("close")
        names = [name for name, _ in inspect.getmembers(type(instance), inspect.isfunction)]
        return {name: getattr(instance, name) for name in names if not name.startswith("_") and name not in hooks}

    def reset_arguments(self, example: Example) -> dict[str, Any]:
        """Return the keyword arguments for the environment's `reset`: the example's columns that its signature accepts.

        `prompt` is given as messages, and images are opened. The column that chooses the environment is left out.
        """
        columns: dict[str, Any] = {}
        prompt = as_messages(example.prompt) if example.prompt else example.prompt
        for name, value in (("prompt", prompt), ("completion", example.completion)):
            if value not in (None, ""):
                columns[name] = value
        columns |= example.info

        arguments = {}
        for name, value in columns.items():
            is_accepted = self.reset_takes_kwargs or name in self.reset_signature.parameters
            if is_accepted and name != self.selector_column:
                arguments[name] = open_images(value)
        return arguments

    def reset(self, instance: Any, example: Example) -> Any:
        """Call the instance's `reset` with deep copies of the example's columns that it accepts. Return its result."""
        return instance.reset(**copy.deepcopy(self.reset_arguments(example)))

    def observation_text(self, reset_result: Any, prompt: Prompt, example: Example) -> str:
        """Return the result of an environment's `reset` as text, with "" for None and "?" for each lone surrogate.

        Raises `UserError` if the result is not text, or if it is blank and the prompt is empty too.
        """
        text = "" if reset_result is None else text_of_parts(reset_result)
        if not isinstance(text, str):
            raise UserError(f"{self.key}: {self.name}.reset must return text or None, not {reset_result!r:.80}.")
        if not (prompt or text.strip()):
            raise UserError(
                f"{example.origin or 'An example'} has no prompt, and {self.name}.reset returned none. It has "
                f"{', '.join(example.info) or 'no columns':.300}. task.columns.prompt names the prompt's column."
            )
        return replace_lone_surrogates(text)


class Toolbox:
    """The tools in `task.tools` with their JSON schemas, and the environments in `task.environment`."""

    def __init__(self, config: TaskConfig) -> None:
        """Import the configured tools and environments, and build the tools' JSON schemas.

        Raises `UserError` if two tools that one prompt offers have the same name.
        """
        self.functions: ToolFunctions = {}
        self.schemas: list[dict[str, Any]] = []
        for tool in config.tools:
            name, function = _load_tool(tool)
            self.functions[name] = function
            self.schemas.append(_json_schema("task.tools", name, name, function))

        references = config.environment or {}
        if not isinstance(references, dict):
            references = {"": references}
        self.environments: dict[str, EnvironmentFactory] = {}  # A single environment has the name "".
        for name, reference in references.items():
            key = f"task.environment.{name}".rstrip(".")
            self.environments[name] = EnvironmentFactory(key, reference, "environment" if name else None)

        if not self.environments:
            _check_names_are_unique(self.schemas)
        for environment in self.environments.values():
            _check_names_are_unique(self.schemas + environment.schemas)

    @property
    def has_tools(self) -> bool:
        """Whether there is anything for the model to call: a function, or a method of an environment."""
        return bool(self.schemas) or any(environment.schemas for environment in self.environments.values())

    @property
    def reward_names(self) -> list[str]:
        """The names of the environments' rewards, which are the names of the classes that have `get_reward`."""
        names = [environment.name for environment in self.environments.values() if environment.has_reward]
        return list(dict.fromkeys(names))

    @property
    def named_columns(self) -> set[str]:
        """The columns that an environment's `reset` names as parameters, and the column that chooses an environment."""
        columns: set[str] = set()
        for environment in self.environments.values():
            columns.update(environment.reset_signature.parameters)
            if environment.selector_column:
                columns.add(environment.selector_column)
        return columns

    def environment(self, example: Example) -> EnvironmentFactory | None:
        """Return the task's single environment, or the one that the example's column `environment` names, or None."""
        return self.environments.get("") or self.environments.get(str(example.info.get("environment")))

    def tools(self, example: Example) -> Tools:
        """Return the tool schemas for the example's prompt, or None if there are none.

        The configured tools and the environment's methods come first, and then any others in `example.tools`.
        """
        schemas = self._callable_schemas(example) + self._schemas_without_function(example)
        return schemas or None

    def check_example(self, example: Example, is_played: bool) -> None:
        """Raise `UserError` if the example names no known environment, or if its columns do not fit that `reset`.

        Prints a note if the example lists a tool that has no function. `is_played` is false if the example is only
        trained on its reference answer. Then it must have a prompt, and `reset` and the tools are not checked.
        """
        environment = self.environment(example)
        if self.environments and not environment:
            name = str(example.info.get("environment"))
            raise UserError(f"its `environment` is {name:.80}. {did_you_mean(name, self.environments)}")
        if not is_played:
            if not example.prompt:
                raise UserError("it has no prompt, and a reference gets none from `reset`. See task.columns.prompt.")
            return
        if environment:
            try:
                environment.reset_signature.bind(**environment.reset_arguments(example))
            except TypeError as error:
                raise UserError(
                    f"{environment.name}.reset cannot take this row ({error}). It has "
                    f"{', '.join(['prompt', *example.info]):.300}. task.columns renames columns."
                ) from None
        uncallable = self._schemas_without_function(example)
        if uncallable:
            name = _tool_name(uncallable[0])
            text = f"a row has the schema of {name}, and no function has that name, so a call gets an error."
            ranks.print0_once(Note(text, example.origin))

    def _callable_schemas(self, example: Example) -> list[dict[str, Any]]:
        """Return the schemas of `task.tools`, and then those of the methods of the example's environment."""
        environment = self.environment(example)
        return self.schemas + (environment.schemas if environment else [])

    def _schemas_without_function(self, example: Example) -> list[dict[str, Any]]:
        """Return the schemas in the example's own `tools` for which there is no function or method to call."""
        callable_names = {schema["function"]["name"] for schema in self._callable_schemas(example)}
        return [schema for schema in example.tools or () if _tool_name(schema) not in callable_names]


def with_observation(prompt: Prompt, observation: str) -> list[Message]:
    """Return the prompt as messages, with the text from an environment's `reset` appended to the last user message.

    If the prompt has no user message, the text becomes one.
    """
    messages = as_messages(prompt)
    user_indices = [index for index, message in enumerate(messages) if message["role"] == "user"]
    if user_indices:
        last = user_indices[-1]
        messages[last] = messages[last] | {"content": messages[last]["content"] + observation}
    elif observation:
        messages.append({"role": "user", "content": observation})
    return messages


def replace_lone_surrogates(text: str) -> str:
    """Return the text with a question mark in place of each lone surrogate, which no tokenizer accepts."""
    return text.encode(errors="replace").decode()


def _load_tool(tool: ToolConfig) -> tuple[str, Callable[..., Any]]:
    """Import one entry of `task.tools`, and return its name and function. A class is instantiated with its `args`."""
    function = plugins.load("task.tools", tool.function, plugins.TOOLS)
    name = tool.function.replace(":", ".").rpartition(".")[2]
    if inspect.isclass(function):
        with blamed("task.tools", tool.function):
            function = function(**tool.args)
    elif tool.args:
        raise UserError(
            f"task.tools: `args` are for a class, and {name} is not a class. The model gives a call's arguments."
        )
    if not callable(function):
        raise UserError(
            f"task.tools: {name} cannot be called. A class whose methods are tools belongs in task.environment."
        )
    if hasattr(function, "__name__"):
        return function.__name__, function
    return name, function.__call__


def _json_schema(key: str, label: str, name: str, function: Callable[..., Any]) -> dict[str, Any]:
    """Return a tool's JSON schema under `name`, built from its type hints and docstring.

    Raises `UserError` if that fails, or if the tool's return type is media such as an image. The error cites the config
    key `key`, and calls the tool `label`.
    """
    try:
        schema = get_json_schema(function)
    except Exception as error:  # transformers has two exceptions for this, and evaluating a type hint may raise any.
        message = (
            f"{key}: the tool {label} cannot be described: {error!s:.300}\n"
            "A tool needs type hints, and a docstring with a line under `Args:` for each argument."
        )
        if "." in label:  # The tool is a method of an environment.
            message += " A method whose name starts with _ is no tool."
        raise UserError(message) from None
    return_type = schema["function"].get("return", {}).get("type")
    if isinstance(return_type, str) and MEDIA.fullmatch(return_type):
        raise UserError(f"{key}: the tool {label} returns an {return_type}, and a tool's result must be text.")
    return schema | {"function": schema["function"] | {"name": name}}


def _check_names_are_unique(schemas: list[dict[str, Any]]) -> None:
    """Raise `UserError` if two of these tools, which one prompt offers together, have the same name."""
    names = [schema["function"]["name"] for schema in schemas]
    for name in names:
        if names.count(name) > 1:
            raise UserError(f"task.tools: two tools are named {name}.")


def _tool_name(schema: dict[str, Any]) -> Any:
    """Return the name in a tool's JSON schema, with or without the `function` wrapper around it."""
    return schema.get("function", schema).get("name")
