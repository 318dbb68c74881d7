"""Parses the text of a model's turn into an assistant message and its tool calls."""

import json
import re
from typing import Any, NamedTuple

from oneloop.data.chat.between_turns import ids_between_turns
from oneloop.data.chat.call_forms import CALL_FORMATS, PARSE_ERRORS, CallFormat, parse_literal
from oneloop.data.chat.chat_format import EMPTY_EXAMPLE, ChatFormat
from oneloop.data.chat.template import (
    PROBE_CALL,
    PROBE_CALL_TURN,
    PROBE_QUESTION,
    PROBE_TOOL,
    QUESTION_MARKER,
    TOOL_NAME_MARKER,
)
from oneloop.records import Example, Message, Tools, thinking
from oneloop.runtime.errors import UserError, summarize_error

THINK_CLOSERS = {opener.lstrip(): closer for opener, closer in (thinking.TAGS | thinking.CHANNELS).items()}
MAX_NAME_LENGTH = 128
MAX_ARGUMENT_DEPTH = 32
# These are the types of JSON Schema that a value of each Python type satisfies.
JSON_TYPES: dict[type, set[str]] = {
    str: {"string"},
    int: {"integer", "number"},
    float: {"number"},
    bool: {"boolean"},
    list: {"array"},
    dict: {"object"},
    type(None): {"null"},
}


class ToolCall(NamedTuple):
    """A tool call that the model wrote, or a failed attempt at one."""

    name: str
    arguments: dict[str, Any]
    parse_error: str | None = None  # why the call could not be parsed


class _ParsedTurn(NamedTuple):
    """What one parser makes of a turn: the text beside the tool calls, and the calls."""

    content: str
    calls: list[ToolCall]


class ToolCallParser:
    """Parses the tool calls in one model's turns.

    The chat template writes a probe call, and this class keeps the parsers that give that call back. These are the
    tokenizer's own `parse_response`, which is tried first, and the first of our `CALL_FORMATS` that works.
    """

    def __init__(self, chat: ChatFormat) -> None:
        """Have the chat template write a dummy tool call, and keep the parsers that read that call back correctly.

        The candidates are the tokenizer's `parse_response` and the formats in `CALL_FORMATS`. Raises `UserError` if the
        model cannot use tools with its chat template.
        """
        self.chat = chat
        if not chat.uses_chat_template:
            raise UserError("tools reach the model through its chat template, and this run uses none.")
        if TOOL_NAME_MARKER not in chat.template.try_render([PROBE_QUESTION], [PROBE_TOOL], generation_prompt=True):
            raise UserError("the model's chat template leaves out the tools, so the model would not know of them.")
        if not chat.template.writes_calls:
            raise UserError("the model's chat template leaves out tool calls, so their form is unknown.")
        self._prompt_prefix, _ = thinking.split_trailing_tags(chat.render(QUESTION_MARKER, EMPTY_EXAMPLE))

        expected = ToolCall(TOOL_NAME_MARKER, {"x": "two words"})
        call = PROBE_CALL | {"function": {"name": expected.name, "arguments": expected.arguments}}
        reply = PROBE_CALL_TURN | {"tool_calls": [call]}
        prompt_text, target = chat.target(QUESTION_MARKER, Example("", tools=[PROBE_TOOL]), reply)
        probe_text = thinking.open_tag(prompt_text) + target.text

        self.name = ""  # the name of the format, to show to the user
        self._format: CallFormat | None = None
        for name, call_format in CALL_FORMATS.items():
            _, after_reasoning = split_reasoning(probe_text, call_format)
            if _parse_in_format(call_format, after_reasoning, [PROBE_TOOL]).calls == [expected]:
                self.name = name
                self._format = call_format
                break
        self._tokenizer_can_parse = False
        if getattr(chat.tokenizer, "response_template", None):
            self._tokenizer_can_parse = self._parse_with_tokenizer(probe_text, [PROBE_TOOL]).calls == [expected]
        if self._tokenizer_can_parse:
            self.name = "the tokenizer's response template"
        if not self.name:
            raise UserError(
                f"the model's chat template writes calls in an unknown form, {target.text[-120:]!r}. "
                "Give the tokenizer a `response_template`."
            )

        results = [result_message(expected.name, ".")]
        if ids_between_turns(chat, chat.call_end_id, [expected.name], results, [PROBE_TOOL]) is None:
            raise UserError(
                "no token that the model stops at stands between a call and its result in the chat template. "
                "Add the one that ends a call to `eos_token_id` in the model's generation_config.json."
            )

    def read(self, text: str, tools: Tools) -> tuple[Message, list[ToolCall]]:
        """Parse the text that the model generated into an assistant message, and return it along with its tool calls.

        `text` must begin with any think tag that the prompt left open. The think block becomes `reasoning_content`, and
        a call inside it does not count. A call that cannot be parsed is in the list, with a `parse_error`, but not in
        the message.
        """
        reasoning, after_reasoning = split_reasoning(text, self._format)
        content = ""
        calls: list[ToolCall] = []
        if self._tokenizer_can_parse and after_reasoning.strip():
            content, calls = self._parse_with_tokenizer(text, tools)
        if self._format:
            if all(call.parse_error for call in calls):
                # A response template knows only the exact way in which its own chat template writes a call.
                content, calls = _parse_in_format(self._format, after_reasoning, tools)
            elif not self._format.is_typed:
                # A response template guesses a value's type where the schema allows several, so our values win.
                our_calls = _parse_in_format(self._format, after_reasoning, tools).calls
                if [call.name for call in our_calls] == [call.name for call in calls]:
                    calls = our_calls

        valid_calls = [call for call in calls if not call.parse_error]
        message: Message = {"role": "assistant", "content": content if valid_calls else thinking.answer_of(text)}
        if reasoning:
            message["reasoning_content"] = reasoning
        if valid_calls:
            message["tool_calls"] = [
                {"type": "function", "function": {"name": call.name, "arguments": call.arguments}}
                for call in valid_calls
            ]
        return message, calls

    def _parse_with_tokenizer(self, text: str, tools: Tools) -> _ParsedTurn:
        """Parse generated text into its content and its tool calls, with the tokenizer's `parse_response`.

        A failure gives empty content and a single call that holds the `parse_error`.
        """
        end_token = self.chat.control.spelling(self.chat.call_end_id)
        calls = []
        try:
            parsed = self.chat.tokenizer.parse_response(text + end_token, prefix=self._prompt_prefix, tools=tools)
            for call in parsed.get("tool_calls") or ():
                function = call.get("function", call)
                calls.append(_validated_call(function.get("name"), function.get("arguments") or {}))
        except (*PARSE_ERRORS, AttributeError, KeyError) as error:
            return _ParsedTurn("", [_failed_call(error)])
        content = parsed.get("content") or ""
        return _ParsedTurn(content.removesuffix(end_token).strip(), calls)


def result_message(name: str, content: str) -> Message:
    """Return the chat message that carries the result of the tool `name`."""
    return {"role": "tool", "name": name, "content": content}


def _parse_in_format(call_format: CallFormat, text: str, tools: Tools) -> _ParsedTurn:
    """Parse the text's tool calls in this format, and return the text before the first call and the list of calls.

    A malformed call is in the list with a `parse_error`. If the format writes all values as text, they get the types
    that the schemas in `tools` ask for.
    """
    content = text
    calls: list[ToolCall] = []
    opener_pattern = re.compile(call_format.opener)
    position = 0
    while opener := opener_pattern.search(text, position):
        if not calls:
            content = thinking.answer_of(text[: opener.start()]).strip()
        try:
            raw_calls, position = call_format.parse(text, opener.end())
            new_calls = []
            for name, arguments in raw_calls:
                if not call_format.is_typed:
                    arguments = _apply_schema_types(name, arguments, tools)
                new_calls.append(_validated_call(name, arguments))
            calls += new_calls
        except PARSE_ERRORS as error:
            calls.append(_failed_call(error))
            position = max(opener.end(), position + 1)
    return _ParsedTurn(content, calls)


def split_reasoning(text: str, call_format: CallFormat | None = None) -> tuple[str, str]:
    """Return the text inside a turn's think block, and the rest of the turn.

    A think tag does not count if it comes after the start of a tool call, or if it follows other text and never closes.
    """
    tag = re.search(thinking.any_of(THINK_CLOSERS), text)
    if not tag:
        return "", text
    call_opener = re.search(call_format.opener, text) if call_format else None
    if call_opener and call_opener.start() < tag.start():
        return "", text
    before = text[: tag.start()].lstrip()
    reasoning, closer, after = text[tag.end() :].partition(THINK_CLOSERS[tag[0]])
    if before and not closer:
        return "", text
    return reasoning.strip(), before + after.lstrip("\n")


def _validated_call(name: Any, arguments: Any) -> ToolCall:
    """Check a parsed tool call's name and arguments, and return a `ToolCall` whose arguments are plain JSON values.

    Raises one of `PARSE_ERRORS` for a bad name, or for arguments that are no dict, too deeply nested or not JSON.
    """
    if not (isinstance(name, str) and name.isprintable() and 0 < len(name) <= MAX_NAME_LENGTH):
        raise ValueError("expected the tool's name")
    if not isinstance(arguments, dict):
        raise ValueError("expected the arguments as an object")
    if _is_nested_too_deeply(arguments):
        raise ValueError(f"the arguments are nested over {MAX_ARGUMENT_DEPTH} deep")
    json_text = json.dumps(arguments, ensure_ascii=False)  # A Python literal can hold more than JSON can.
    return ToolCall(name, json.loads(json_text.encode(errors="replace")))


def _is_nested_too_deeply(arguments: dict[str, Any]) -> bool:
    """Whether a tool call's arguments nest dicts and lists about `MAX_ARGUMENT_DEPTH` levels deep or more."""
    values: list[Any] = [arguments]  # all values at the current depth
    for _ in range(MAX_ARGUMENT_DEPTH):
        children: list[Any] = []
        for value in values:
            if isinstance(value, dict):
                children.extend(value.values())
            elif isinstance(value, list | tuple):
                children.extend(value)
        values = children
    return bool(values)


def _failed_call(error: BaseException) -> ToolCall:
    """Return the record of a tool call that could not be parsed, with the parser's error."""
    return ToolCall("unknown", {}, summarize_error(error))


def _apply_schema_types(name: str, arguments: dict[str, str], tools: Tools) -> dict[str, Any]:
    """Convert arguments that were all written as text to the types that the schema of the tool `name` asks for."""
    schemas: dict[str, Any] = {}  # by argument
    for tool in tools or ():
        function = tool.get("function", tool)
        if function.get("name") == name:
            schemas = (function.get("parameters") or {}).get("properties") or {}
            break
    return {key: _parse_argument(text, _allowed_types(schemas.get(key, {}))) for key, text in arguments.items()}


def _parse_argument(text: str, allowed_types: set[str]) -> Any:
    """Return the value that a tool argument's text spells as JSON or as a Python literal, or else the text itself.

    `allowed_types` are the argument's JSON Schema types. If they include `string`, the text stays text unless it spells
    a value of another allowed type, and numbers such as `3.10` and `007` stay text too. A tuple without brackets, such
    as `1,250`, always stays text.
    """
    for parse in (json.loads, parse_literal):  # JSON goes first, since the two read some escapes differently.
        try:
            value = json.loads(json.dumps(parse(text)))
        except PARSE_ERRORS:
            continue
        is_bare_tuple = isinstance(value, list) and not text.lstrip().startswith(("[", "("))  # as in 1,250
        if is_bare_tuple:
            return text
        if "string" not in allowed_types:
            return value  # A value of the wrong type reaches the tool, as it does in the JSON formats.
        if isinstance(value, str) or not allowed_types & JSON_TYPES[type(value)]:
            return text
        # A string would do too, so a number counts only if it is written in its usual way. 3.10 and 007 are not.
        if isinstance(value, int | float) and text.strip() not in (json.dumps(value), str(value)):
            return text
        return value
    return text


def _allowed_types(schema: Any) -> set[str]:
    """Return the names of the JSON types that a schema allows. The set is empty if the schema does not say."""
    if not isinstance(schema, dict):
        return set()
    declared = schema.get("type") or []
    types = {declared} if isinstance(declared, str) else {name for name in declared if isinstance(name, str)}
    for alternative in schema.get("anyOf") or schema.get("oneOf") or ():
        types |= _allowed_types(alternative)
    if not types:
        for choice in schema.get("enum") or ():
            types.update(JSON_TYPES.get(type(choice), ()))
    if types and schema.get("nullable"):
        types.add("null")
    return types
