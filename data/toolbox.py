"""A task's tools and environments, with TRL's contract: loaded, described and checked before any weights load."""

import contextlib
import copy
import inspect
from collections.abc import Callable, Iterator
from typing import Any

from transformers.utils import get_json_schema

from oneloop.data.image_rows import opened
from oneloop.data.rewards.errors import blamed
from oneloop.data.tool_values import MEDIA, text_of_parts
from oneloop.records import Example, Message, Prompt, Tools, as_messages
from oneloop.runtime import ranks
from oneloop.runtime.errors import Note, UserError, nearest
from oneloop.runtime.faults.async_calls import call_to_the_end
from oneloop.runtime.faults.time_limits import Limit, TimeLimit
from oneloop.settings import plugins
from oneloop.settings.schema import TaskConfig, ToolConfig

Functions = dict[str, Callable[..., Any]]
CLOSE_SECONDS = 60.0


def close_method(instance: Any) -> Callable[[], Any] | None:
    """An environment's `close()`. One that needs or describes arguments, as in `close(door)`, is a tool instead."""
    close = getattr(instance, "close", None)
    try:
        inspect.signature(close).bind()  # type: ignore[arg-type]
    except (TypeError, ValueError):
        return None
    return None if "Args:" in (inspect.getdoc(close) or "") else close


class Environment:
    """A class, or any function that makes an instance. One is made here, to look at."""

    def __init__(self, key: str, reference: str, ignored: str | None) -> None:
        self.key, self.reference, self.ignored = key, reference, ignored
        self.make = plugins.load(key, reference, {})
        with self.opened() as probe:
            self.name = type(probe).__name__
            if not callable(getattr(probe, "reset", None)):
                raise UserError(f"{key}: {self.name} needs a method `reset(self, **row)`, which begins an episode.")
            self.signature = inspect.signature(probe.reset)
            self.takes_any = any(p.kind is p.VAR_KEYWORD for p in self.signature.parameters.values())
            self.has_reward = callable(getattr(probe, "get_reward", None))
            self.schemas = [_schema(key, f"{self.name}.{n}", n, own) for n, own in self.methods(probe).items()]

    @contextlib.contextmanager
    def opened(self) -> Iterator[Any]:
        """An instance outside any episode. Its `close` may count on a `reset` that never came, so it may fail."""
        with blamed(self.key, self.reference):
            instance = self.make()
        try:
            yield instance
        finally:
            with contextlib.suppress(Exception, TimeLimit):
                if close := close_method(instance):
                    call_to_the_end(Limit(CLOSE_SECONDS), close)

    @staticmethod
    def methods(instance: Any) -> Functions:
        hooks = ("reset", "get_reward", "close") if close_method(instance) else ("reset", "get_reward")
        names = (name for name, _ in inspect.getmembers(type(instance), inspect.isfunction))
        return {name: getattr(instance, name) for name in names if not name.startswith("_") and name not in hooks}

    def row(self, example: Example) -> dict[str, Any]:
        """The arguments of `reset`."""
        own = {"prompt": example.prompt and as_messages(example.prompt), "completion": example.completion}
        row = {name: value for name, value in own.items() if value not in (None, "")} | example.info
        wanted = (
            name for name in row if name != self.ignored and (self.takes_any or name in self.signature.parameters)
        )
        return {name: opened(row[name]) for name in wanted}

    def reset(self, instance: Any, example: Example) -> Any:
        return instance.reset(**copy.deepcopy(self.row(example)))

    def observation(self, value: Any, prompt: Prompt, example: Example) -> str:
        """What `reset` returned, as text."""
        if not isinstance(text := "" if value is None else text_of_parts(value), str):
            raise UserError(f"{self.key}: {self.name}.reset must return text or None, not {value!r:.80}.")
        if not (prompt or text.strip()):
            raise UserError(
                f"{example.origin or 'An example'} has no prompt, and {self.name}.reset returned none. It has "
                f"{', '.join(example.info) or 'no columns':.300}. task.columns.prompt names the prompt's column."
            )
        return valid_text(text)


class Toolbox:
    def __init__(self, config: TaskConfig) -> None:
        self.functions, self.schemas = Functions(), list[dict[str, Any]]()
        for tool in config.tools:
            name, function = _function(tool)
            self.functions[name] = function
            self.schemas.append(_schema("task.tools", name, name, function))
        given, self.environments = config.environment or {}, dict[str, Environment]()
        for name, reference in given.items() if isinstance(given, dict) else [("", given)]:
            key = f"task.environment.{name}".rstrip(".")
            self.environments[name] = Environment(key, reference, ignored="environment" if name else None)
        for schemas in [own.schemas for own in self.environments.values()] or [[]]:
            names = [schema["function"]["name"] for schema in self.schemas + schemas]
            for name in (name for name in names if names.count(name) > 1):
                raise UserError(f"task.tools: two tools are named {name}.")

    @property
    def has_tools(self) -> bool:
        return bool(self.schemas) or any(environment.schemas for environment in self.environments.values())

    @property
    def reward_names(self) -> list[str]:
        return list(dict.fromkeys(own.name for own in self.environments.values() if own.has_reward))

    @property
    def named_columns(self) -> set[str]:
        """The columns that an environment's `reset` names as parameters, and the column that chooses an environment."""
        columns: set[str] = set()
        for environment in self.environments.values():
            columns.update(environment.signature.parameters)
            if environment.ignored:
                columns.add(environment.ignored)
        return columns

    def environment(self, example: Example) -> Environment | None:
        return self.environments.get("") or self.environments.get(str(example.info.get("environment")))

    def tools(self, example: Example) -> Tools:
        """The schemas in an example's prompt: ours, and then any others that its row has."""
        environment = self.environment(example)
        ours = self.schemas + (environment.schemas if environment else [])
        names = {schema["function"]["name"] for schema in ours}
        return ours + [tool for tool in example.tools or () if _name(tool) not in names] or None

    def check(self, example: Example, plays: bool) -> None:
        """`plays`: whether the model will answer it, or only be trained on its reference."""
        if not (environment := self.environment(example)) and self.environments:
            name = str(example.info.get("environment"))
            raise UserError(f"its `environment` is {name:.80}. {nearest(name, self.environments)}")
        if not (plays or example.prompt):
            raise UserError("it has no prompt, and a reference gets none from `reset`. See task.columns.prompt.")
        if plays and environment:
            try:
                environment.signature.bind(**environment.row(example))
            except TypeError as error:
                raise UserError(
                    f"{environment.name}.reset cannot take this row ({error}). It has "
                    f"{', '.join(['prompt', *example.info]):.300}. task.columns renames columns."
                ) from None
        known = len(self.schemas) + len(environment.schemas if environment else ())
        for tool in (self.tools(example) or [])[known:][:plays]:
            said = f"a row has the schema of {_name(tool)}, and no function has that name, so a call gets an error."
            ranks.print0_once(Note(said, example.origin))


def observed(prompt: Prompt, observation: str) -> list[Message]:
    """The prompt, with the text behind its last user message."""
    messages = as_messages(prompt)
    if (last := max((n for n, m in enumerate(messages) if m["role"] == "user"), default=None)) is None:
        return messages + [{"role": "user", "content": observation}] * bool(observation)
    messages[last] = messages[last] | {"content": messages[last]["content"] + observation}
    return messages


def valid_text(text: str) -> str:
    """Without the lone surrogates that no tokenizer takes."""
    return text.encode(errors="replace").decode()


def _function(tool: ToolConfig) -> tuple[str, Callable[..., Any]]:
    function = plugins.load("task.tools", tool.function, plugins.TOOLS)
    name = tool.function.replace(":", ".").rpartition(".")[2]
    if inspect.isclass(function):
        with blamed("task.tools", tool.function):
            function = function(**tool.args)
    elif tool.args:
        raise UserError(f"task.tools: `args` are for a class, and {name} is none. The model gives a call's arguments.")
    if not callable(function):
        raise UserError(f"task.tools: {name} cannot be called. A class whose methods are tools is task.environment.")
    return (function.__name__, function) if hasattr(function, "__name__") else (name, function.__call__)


def _schema(key: str, label: str, name: str, function: Callable[..., Any]) -> dict[str, Any]:
    try:
        schema = get_json_schema(function)
    except Exception as error:  # its own two, and whatever evaluating a type hint raises
        raise UserError(
            f"{key}: the tool {label} cannot be described: {error!s:.300}\n"
            "A tool needs type hints, and a docstring with a line under `Args:` for each argument."
            + " A method whose name starts with _ is no tool."
            * ("." in label)
        ) from None
    returned = schema["function"].get("return", {}).get("type")
    if isinstance(returned, str) and MEDIA.fullmatch(returned):
        raise UserError(f"{key}: the tool {label} returns an {returned}, and a tool's result must be text.")
    return schema | {"function": schema["function"] | {"name": name}}


def _name(tool: dict[str, Any]) -> Any:
    return tool.get("function", tool).get("name")
