"""A model's chat template, handed each conversation in the form that it reads.

Templates differ in that form, and most pass over what they do not know without an error. So each is asked: it
renders a conversation of markers, and we look which of them come out.
"""

import contextlib
import itertools
import json
from collections.abc import Sequence
from typing import Any

from oneloop.records import Message, Tools, thinking
from oneloop.records.thinking import REASONING_KEYS
from oneloop.runtime import ranks
from oneloop.runtime.errors import UserError, brief

FLAGS = {"true": True, "false": False}
QUESTION, ANSWER, THOUGHT, ARGUMENT = (f"oneloop-{part}" for part in ("question", "answer", "thought", "argument"))
USER: Message = {"role": "user", "content": QUESTION}
REPLY: Message = {"role": "assistant", "content": ANSWER}
FUNCTION = {
    "name": "oneloop_tool",
    "description": "A tool.",
    "parameters": {"type": "object", "properties": {"x": {"type": "string", "description": "X."}}, "required": ["x"]},
}
TOOL = {"type": "function", "function": FUNCTION}
CALL = {"id": "oneloop00", "type": "function", "function": {"name": "oneloop_call", "arguments": {"x": ARGUMENT}}}
CALLING: Message = {"role": "assistant", "content": "", "tool_calls": [CALL]}


class Template:
    name: str  # in messages
    has_tokens: bool  # whether it writes the control tokens, or the rows themselves hold any
    writes_calls = False
    tag = "<think>"  # what opens its thinking

    def __init__(self) -> None:
        self._left_out: dict[Any, list[str]] = {}

    def render(self, messages: Sequence[Message], tools: Tools = None, generation_prompt: bool = False) -> str:
        raise NotImplementedError

    def attempt(self, messages: Sequence[Message], tools: Tools = None, generation_prompt: bool = False) -> str:
        """Empty if the template refuses."""
        try:
            return self.render(messages, tools, generation_prompt)
        except UserError:
            return ""

    def acceptable(self, messages: Sequence[Message], tools: Tools) -> Sequence[Message]:
        """Another model's episode. If this template refuses its calls, they become text, and results a user's turns."""
        if not any(m["role"] == "tool" or m.get("tool_calls") for m in messages) or self.attempt(messages, tools):
            return messages
        ranks.print0_once("note: a teacher's or a reward model's template refuses some calls, and gets them as text.")
        turns = []
        for role, run in itertools.groupby(messages, lambda m: "user" if m["role"] == "tool" else m["role"]):
            parts = (part for m in run for part in (m["content"], *map(call_as_text, m.get("tool_calls") or ())))
            turns.append({"role": role, "content": "\n".join(filter(None, parts)) or "."})
        return turns

    def reads_key(self, messages: Sequence[Message], place: int, key: str, tools: Tools) -> bool:
        """Whether that key of that message makes any difference to the conversation's text."""
        without, changed = list(messages), list(messages)
        without[place] = {name: value for name, value in messages[place].items() if name != key}
        changed[place] = messages[place] | {key: ARGUMENT}
        is_prompt = messages[-1]["role"] != "assistant"
        return len({self.attempt(version, tools, is_prompt) for version in (messages, without, changed)}) > 1

    def left_out(self, messages: Sequence[Message], tools: Tools) -> list[str]:
        """The parts of such a prompt that never reach the model. It is tried once for each shape of conversation."""
        shape = (*((m["role"], bool(m.get("content")), len(m.get("tool_calls") or ())) for m in messages), bool(tools))
        if shape not in self._left_out:
            parts, marked = {str(FUNCTION["name"]): "tools"} if tools else {}, []
            for number, message in enumerate(messages):
                names = [f"oneloop_{number}_{call}_" for call in range(len(message.get("tool_calls") or ()))]
                text = f"oneloop-{number}-" if message.get("content") else ""
                parts |= dict.fromkeys(names, "earlier tool calls") | {text: f"text of some {message['role']} turns"}
                calls = [CALL | {"function": {"name": name, "arguments": {}}} for name in names]
                marked.append(message | {"content": text} | ({"tool_calls": calls} if calls else {}))
            rendered = self.attempt(marked, [TOOL] if tools else None, generation_prompt=True)
            self._left_out[shape] = [part for marker, part in parts.items() if rendered and marker not in rendered]
        return self._left_out[shape]


class PlainText(Template):
    """For base models, and for prompts that are formatted already."""

    name, has_tokens = "plain text", False

    def render(self, messages: Sequence[Message], tools: Tools = None, generation_prompt: bool = False) -> str:
        prompt = messages if generation_prompt else messages[:-1]
        if all(message["role"] == "system" for message in prompt[:-1]):
            text, space = "\n\n".join(message["content"] for message in prompt), ""
        else:
            text, space = "".join(f"{m['role'].title()}: {m['content']}\n\n" for m in prompt) + "Assistant:", " "
        return text if generation_prompt else text + space + messages[-1]["content"].removeprefix(space)


class ChatTemplate(Template):
    name, has_tokens = "the chat template", True

    def __init__(self, tokenizer: Any, arguments: dict[str, Any]) -> None:
        super().__init__()
        self.tokenizer = tokenizer
        # To a template the text "false" is true.
        self.arguments = {key: FLAGS.get(str(value).lower(), value) for key, value in arguments.items()}
        source = str(arguments.get("chat_template") or tokenizer.chat_template)
        known = [tag for tag, closer in thinking.TAGS.items() if closer in source]
        self.tag = next(iter(known or [tag for tag in thinking.CHANNELS if tag in source]), self.tag)
        self.wants_parts = self.wants_json_text = self.wants_nested_tools = self.wants_system = False
        self.no_content: str | None = ""

        self.wants_parts = ANSWER not in self.attempt([USER, REPLY])  # as the templates of vision models do
        self.wants_parts &= ANSWER in self.attempt([USER, REPLY])
        try:
            self.render([USER, REPLY])
        except UserError as error:
            raise UserError(
                f"On a plain exchange, {error} Check task.chat_template_kwargs, or set task.chat_template=false."
            ) from None
        self.wants_system = THOUGHT not in self.attempt([{"role": "developer", "content": THOUGHT}, USER], None, True)
        self.wants_nested_tools = str(FUNCTION["name"]) not in self.attempt([USER], [FUNCTION], True)
        for self.no_content, self.wants_json_text in itertools.product(("", None), (False, True)):
            if ARGUMENT in self.attempt([USER, CALLING], [TOOL]):
                self.writes_calls = True
                break
        else:
            self.no_content, self.wants_json_text = "", False

    def render(self, messages: Sequence[Message], tools: Tools = None, generation_prompt: bool = False) -> str:
        arguments = dict(self.arguments)
        if tools:
            nest = self.wants_nested_tools
            arguments["tools"] = [TOOL | {"function": t} if nest and "function" not in t else t for t in tools]
        adapted = [self._adapted(message) for message in messages]
        try:
            return self.tokenizer.apply_chat_template(
                adapted, tokenize=False, add_generation_prompt=generation_prompt, **arguments
            )
        except Exception as error:
            raise UserError(f"the model's chat template refused the messages ({brief(error)}).") from None

    def _adapted(self, message: Message) -> Message:
        message = dict(message)
        if message["role"] == "developer" and self.wants_system:
            message["role"] = "system"
        # gpt-oss takes the text beside a call for its reasoning, and refuses both.
        is_taken = self.tag in thinking.CHANNELS and "thinking" not in message and message.get("tool_calls")
        if reasoning := reasoning_of(message):
            message |= dict.fromkeys(REASONING_KEYS[: -1 if is_taken and message["content"] else None], reasoning)
        if message.get("tool_calls"):
            message["tool_calls"] = [self._call(call) for call in message["tool_calls"]]
            message["content"] = message.get("content") or self.no_content
        if self.wants_parts and isinstance(message.get("content"), str):
            message["content"] = [{"type": "text", "text": message["content"]}]
        return message

    def _call(self, call: Any) -> dict[str, Any]:
        function = function_of(call)
        if self.wants_json_text:
            given = call.get("function", call).get("arguments")
            as_text = json.dumps(function["arguments"], ensure_ascii=False)
            is_text = isinstance(given, str) and given.lstrip().startswith("{")
            function["arguments"] = given if is_text else as_text
        return {"type": "function"} | call | {"function": function}


def reasoning_of(message: Message) -> str:
    return next((text for key in REASONING_KEYS if isinstance(text := message.get(key), str) and text.strip()), "")


def call_as_text(call: Any) -> str:
    written = {key: function_of(call)[key] for key in ("name", "arguments")}
    return f"<tool_call>\n{json.dumps(written, ensure_ascii=False)}\n</tool_call>"


def function_of(call: Any) -> dict[str, Any]:
    """A call's name, and its arguments as a mapping. OpenAI's logs have them as JSON text."""
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise UserError(f"a tool call has a `function` with a `name` and `arguments`. This is {call!r:.80}.")
    arguments = function.get("arguments") or {}
    with contextlib.suppress(ValueError, RecursionError):
        while isinstance(arguments, str):  # Some files have JSON text of JSON text.
            arguments = json.loads(arguments)
    if not isinstance(arguments, dict):
        raise UserError(f"the arguments of a call to {function['name']} must be a JSON object, not {arguments!r:.80}.")
    return function | {"arguments": arguments}
