"""Renders chat messages as text, with a model's chat template or as plain text.

Chat templates differ in the form of messages that they expect, and most of them silently drop what they do not
understand. So we probe each template: it renders a short conversation whose texts are unique marker strings, and we
look at which markers appear in the output. `ChatTemplate` then converts every message to the form that worked.
"""

import contextlib
import itertools
import json
from collections.abc import Sequence
from typing import Any

from oneloop.records import Message, Tools, thinking
from oneloop.records.thinking import REASONING_KEYS
from oneloop.runtime import ranks
from oneloop.runtime.errors import UserError, summarize_error

# These marker strings stand for the parts of a conversation in a probe.
QUESTION_MARKER = "oneloop-question"
ANSWER_MARKER = "oneloop-answer"
THOUGHT_MARKER = "oneloop-thought"
ARGUMENT_MARKER = "oneloop-argument"
TOOL_NAME_MARKER = "oneloop_tool"

# Probes are made of these messages, this tool schema and this tool call.
PROBE_QUESTION: Message = {"role": "user", "content": QUESTION_MARKER}
PROBE_ANSWER: Message = {"role": "assistant", "content": ANSWER_MARKER}
PROBE_FUNCTION = {
    "name": TOOL_NAME_MARKER,
    "description": "A tool.",
    "parameters": {"type": "object", "properties": {"x": {"type": "string", "description": "X."}}, "required": ["x"]},
}
PROBE_TOOL = {"type": "function", "function": PROBE_FUNCTION}
PROBE_CALL = {
    "id": "oneloop00",
    "type": "function",
    "function": {"name": "oneloop_call", "arguments": {"x": ARGUMENT_MARKER}},
}
PROBE_CALL_TURN: Message = {"role": "assistant", "content": "", "tool_calls": [PROBE_CALL]}

_BOOLEANS = {"true": True, "false": False}


class Template:
    """The base class of the two ways to render messages as text, `ChatTemplate` and `PlainText`."""

    name: str  # what notes and error messages call it
    writes_control_tokens: bool  # If false, any control tokens in a prompt come from the user's data.
    writes_calls = False  # whether an assistant's tool calls appear in the rendered text
    think_tag = "<think>"  # the tag that opens a think block

    def __init__(self) -> None:
        """Start an empty cache for the results of `dropped_parts`."""
        self._dropped_parts_by_shape: dict[Any, list[str]] = {}

    def render(self, messages: Sequence[Message], tools: Tools = None, generation_prompt: bool = False) -> str:
        """Return the conversation as text. With `generation_prompt`, the text ends where the assistant starts to write.

        Raises `UserError` if the template refuses the messages.
        """
        raise NotImplementedError

    def try_render(self, messages: Sequence[Message], tools: Tools = None, generation_prompt: bool = False) -> str:
        """Render the messages as `render` does, but return an empty string if the template refuses them."""
        try:
            return self.render(messages, tools, generation_prompt)
        except UserError:
            return ""

    def with_renderable_calls(self, messages: Sequence[Message], tools: Tools) -> Sequence[Message]:
        """Return the messages unchanged, or with their tool use rewritten as text if this template refuses them.

        In the rewritten form, tool calls are text in the assistant's turn, tool results are user turns, and neighbours
        of one role are merged. A rewrite prints a note, once. A teacher or a reward model needs this to read another
        model's conversation.
        """
        uses_tools = any(message["role"] == "tool" or message.get("tool_calls") for message in messages)
        if not uses_tools or self.try_render(messages, tools):
            return messages
        ranks.print0_once("note: a teacher's or a reward model's template refuses some calls, and gets them as text.")

        def new_role(message: Message) -> str:
            """Return the message's role, with `user` in place of `tool`."""
            return "user" if message["role"] == "tool" else message["role"]

        rewritten = []
        for role, neighbours in itertools.groupby(messages, new_role):
            texts = []
            for message in neighbours:
                if message["content"]:
                    texts.append(message["content"])
                texts.extend(call_as_text(call) for call in message.get("tool_calls") or ())
            rewritten.append({"role": role, "content": "\n".join(texts) or "."})
        return rewritten

    def reads_key(self, messages: Sequence[Message], index: int, key: str, tools: Tools) -> bool:
        """Whether removing or changing `messages[index][key]` makes any difference to the rendered text."""
        without_key = list(messages)
        without_key[index] = {name: value for name, value in messages[index].items() if name != key}
        with_other_value = list(messages)
        with_other_value[index] = messages[index] | {key: ARGUMENT_MARKER}
        is_prompt = messages[-1]["role"] != "assistant"
        texts = {self.try_render(version, tools, is_prompt) for version in (messages, without_key, with_other_value)}
        return len(texts) > 1

    def dropped_parts(self, messages: Sequence[Message], tools: Tools) -> list[str]:
        """Name the parts of this prompt that the template drops, such as "tools" or "earlier tool calls".

        The answer is cached by the prompt's shape: each turn's role, whether it has text, and its number of tool calls.
        """
        turn_shapes = tuple(
            (message["role"], bool(message.get("content")), len(message.get("tool_calls") or ()))
            for message in messages
        )
        shape = (turn_shapes, bool(tools))
        if shape not in self._dropped_parts_by_shape:
            self._dropped_parts_by_shape[shape] = self._probe_dropped_parts(messages, tools)
        return self._dropped_parts_by_shape[shape]

    def _probe_dropped_parts(self, messages: Sequence[Message], tools: Tools) -> list[str]:
        """Name the parts of this prompt that the chat template leaves out, such as "tools" or "earlier tool calls".

        It renders the prompt with a unique string in place of each part, and looks for the strings. The list is empty
        if the template refuses the prompt.
        """
        part_names = {TOOL_NAME_MARKER: "tools"} if tools else {}  # by marker
        marked_messages = []
        for message_index, message in enumerate(messages):
            marked = message | {"content": ""}
            marked_calls = []
            for call_index in range(len(message.get("tool_calls") or ())):
                marker = f"oneloop_{message_index}_{call_index}_"
                part_names[marker] = "earlier tool calls"
                marked_calls.append(PROBE_CALL | {"function": {"name": marker, "arguments": {}}})
            if marked_calls:
                marked["tool_calls"] = marked_calls
            if message.get("content"):
                marker = f"oneloop-{message_index}-"
                part_names[marker] = f"text of some {message['role']} turns"
                marked["content"] = marker
            marked_messages.append(marked)

        rendered = self.try_render(marked_messages, [PROBE_TOOL] if tools else None, generation_prompt=True)
        if not rendered:
            return []
        return [name for marker, name in part_names.items() if marker not in rendered]


class PlainText(Template):
    """Renders messages without a chat template, for base models and for prompts that are already formatted."""

    name = "plain text"
    writes_control_tokens = False

    def render(self, messages: Sequence[Message], tools: Tools = None, generation_prompt: bool = False) -> str:
        """Join the messages' texts. Only a prompt of several turns gets labels such as "User:". Tools are ignored.

        Without `generation_prompt`, the last message is the answer, and follows the prompt directly.
        """
        prompt = messages if generation_prompt else messages[:-1]
        is_single_turn = all(message["role"] == "system" for message in prompt[:-1])
        if is_single_turn:
            text = "\n\n".join(message["content"] for message in prompt)
            separator = ""
        else:
            text = "".join(f"{message['role'].title()}: {message['content']}\n\n" for message in prompt) + "Assistant:"
            separator = " "
        if generation_prompt:
            return text
        return text + separator + messages[-1]["content"].removeprefix(separator)


class ChatTemplate(Template):
    """A tokenizer's chat template, which is given every message in the form that probing showed it to understand."""

    name = "the chat template"
    writes_control_tokens = True

    def __init__(self, tokenizer: Any, arguments: dict[str, Any]) -> None:
        """Render test conversations to learn which form of messages, tool schemas and tool calls the template takes.

        `arguments` are keyword arguments for `apply_chat_template`, in which "true" and "false" become booleans. Raises
        `UserError` if the template cannot render a question and an answer.
        """
        super().__init__()
        self.tokenizer = tokenizer
        # Jinja takes the string "false" for true.
        self.arguments = {key: _BOOLEANS.get(str(value).lower(), value) for key, value in arguments.items()}
        source = str(arguments.get("chat_template") or tokenizer.chat_template)
        self.think_tag = _think_tag_in(source) or self.think_tag

        # These attributes say how `render` converts messages. Each probe below relies on the results of earlier ones.
        self.needs_content_parts = False  # `content` must be a list of parts, as for many vision models.
        self.needs_system_role = False  # The role `developer` must be called `system`.
        self.needs_nested_tools = False  # A schema must be wrapped in {"type": "function", "function": ...}.
        self.needs_json_arguments = False  # A tool call's arguments must be JSON text, and not a dict.
        self.empty_content: str | None = ""  # the `content` of a turn that has tool calls and no text

        self._probe_content_form()
        developer_turn = {"role": "developer", "content": THOUGHT_MARKER}
        with_developer_turn = self.try_render([developer_turn, PROBE_QUESTION], generation_prompt=True)
        self.needs_system_role = THOUGHT_MARKER not in with_developer_turn
        with_bare_schema = self.try_render([PROBE_QUESTION], [PROBE_FUNCTION], generation_prompt=True)
        self.needs_nested_tools = TOOL_NAME_MARKER not in with_bare_schema
        self._probe_call_form()

    def render(self, messages: Sequence[Message], tools: Tools = None, generation_prompt: bool = False) -> str:
        """Convert the messages and tools to the form that the template takes, and return `apply_chat_template`'s text.

        Raises `UserError` if the template refuses them.
        """
        arguments = dict(self.arguments)
        if tools:
            arguments["tools"] = [self._convert_tool(tool) for tool in tools]
        converted = [self._convert_message(message) for message in messages]
        try:
            return self.tokenizer.apply_chat_template(
                converted, tokenize=False, add_generation_prompt=generation_prompt, **arguments
            )
        except Exception as error:
            raise UserError(f"the model's chat template refused the messages ({summarize_error(error)}).") from None

    def _probe_content_form(self) -> None:
        """Set `needs_content_parts` if the template renders a message's content only as a list of parts.

        Raises `UserError` if the template cannot render a question and an answer.
        """
        exchange = [PROBE_QUESTION, PROBE_ANSWER]
        if ANSWER_MARKER not in self.try_render(exchange):
            self.needs_content_parts = True
            if ANSWER_MARKER not in self.try_render(exchange):  # A list of parts did not help.
                self.needs_content_parts = False
        try:
            self.render(exchange)
        except UserError as error:
            raise UserError(
                f"On a plain exchange, {error} Check task.chat_template_kwargs, or set task.chat_template=false."
            ) from None

    def _probe_call_form(self) -> None:
        """Find the form in which the template renders a tool call, and set `writes_calls` if there is one.

        The form is stored in `needs_json_arguments` (JSON text or a dict) and `empty_content` ("" or None).
        """
        for empty_content, needs_json_arguments in itertools.product(("", None), (False, True)):
            self.empty_content = empty_content
            self.needs_json_arguments = needs_json_arguments
            if ARGUMENT_MARKER in self.try_render([PROBE_QUESTION, PROBE_CALL_TURN], [PROBE_TOOL]):
                self.writes_calls = True
                return
        self.empty_content = ""
        self.needs_json_arguments = False

    def _convert_tool(self, tool: dict[str, Any]) -> dict[str, Any]:
        """Return a tool's schema, wrapped in `{"type": "function", "function": ...}` if the template needs that."""
        if self.needs_nested_tools and "function" not in tool:
            return {"type": "function", "function": tool}
        return tool

    def _convert_message(self, message: Message) -> Message:
        """Return a copy of the message in the form that the chat template takes.

        As needed, the role `developer` becomes `system`, tool calls are converted, and the content becomes a list of
        parts. Any reasoning is copied under each key that templates read it from.
        """
        message = dict(message)
        if message["role"] == "developer" and self.needs_system_role:
            message["role"] = "system"
        reasoning = reasoning_of(message)
        if reasoning:
            message |= dict.fromkeys(self._reasoning_keys_for(message), reasoning)
        if message.get("tool_calls"):
            message["tool_calls"] = [self._convert_call(call) for call in message["tool_calls"]]
            message["content"] = message.get("content") or self.empty_content
        if self.needs_content_parts and isinstance(message.get("content"), str):
            message["content"] = [{"type": "text", "text": message["content"]}]
        return message

    def _reasoning_keys_for(self, message: Message) -> Sequence[str]:
        """Return the message keys under which chat templates look for reasoning, such as `reasoning_content`.

        `thinking` is left out under a template like gpt-oss's, if the message has both text and tool calls and does not
        have that key already.
        """
        # gpt-oss takes the text beside a tool call for reasoning, and refuses a turn that has `thinking` as well.
        uses_channels = self.think_tag in thinking.CHANNELS
        if uses_channels and "thinking" not in message and message.get("tool_calls") and message["content"]:
            return [key for key in REASONING_KEYS if key != "thinking"]
        return REASONING_KEYS

    def _convert_call(self, call: Any) -> dict[str, Any]:
        """Return a tool call in OpenAI's form, with its arguments as a dict or as JSON text, as the template needs."""
        function = function_of(call)
        if self.needs_json_arguments:
            original = call.get("function", call).get("arguments")
            if isinstance(original, str) and original.lstrip().startswith("{"):
                function["arguments"] = original
            else:
                function["arguments"] = json.dumps(function["arguments"], ensure_ascii=False)
        return {"type": "function"} | call | {"function": function}


def _think_tag_in(template_source: str) -> str | None:
    """Return the tag with which a template opens a think block, if its Jinja source mentions one that we know."""
    for opener, closer in thinking.TAGS.items():
        if closer in template_source:
            return opener
    for opener in thinking.CHANNELS:
        if opener in template_source:
            return opener
    return None


def reasoning_of(message: Message) -> str:
    """Return the reasoning that a message holds under any of `REASONING_KEYS`, or an empty string."""
    for key in REASONING_KEYS:
        text = message.get(key)
        if isinstance(text, str) and text.strip():
            return text
    return ""


def call_as_text(call: Any) -> str:
    """Write a tool call as JSON inside <tool_call> tags, for a template that cannot render the call itself."""
    function = function_of(call)
    written = {"name": function["name"], "arguments": function["arguments"]}
    return f"<tool_call>\n{json.dumps(written, ensure_ascii=False)}\n</tool_call>"


def function_of(call: Any) -> dict[str, Any]:
    """Return a tool call's `name` and `arguments` in a new dict. Raises `UserError` if the call is malformed.

    Arguments that are JSON text, as in OpenAI's logs, are parsed into a dict.
    """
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
