"""From what the model wrote in a turn to a message and its tool calls."""

import json
import re
from typing import Any, NamedTuple

from oneloop.data.chat.call_forms import FORMS, UNREADABLE, Form, value_of
from oneloop.data.chat.chat_format import BARE, ChatFormat
from oneloop.data.chat.template import CALL, CALLING, FUNCTION, QUESTION, TOOL, USER
from oneloop.records import Example, Message, Tools, thinking
from oneloop.runtime.errors import UserError, brief

CLOSERS = {opener.lstrip(): closer for opener, closer in (thinking.TAGS | thinking.CHANNELS).items()}
LONGEST_NAME, DEEPEST = 128, 32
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
    name: str
    arguments: dict[str, Any]
    flaw: str | None = None  # why it cannot be read


class CallReader:
    """It uses the ways of reading that give back a call which the template has written, the tokenizer's own first."""

    def __init__(self, chat: ChatFormat) -> None:
        self.chat, template = chat, chat.template
        if not chat.templated:
            raise UserError("tools reach the model through its chat template, and this run uses none.")
        if str(FUNCTION["name"]) not in template.attempt([USER], [TOOL], generation_prompt=True):
            raise UserError("the model's chat template leaves out the tools, so the model would not know of them.")
        if not template.writes_calls:
            raise UserError("the model's chat template leaves out tool calls, so their form is unknown.")
        self.header = thinking.cut_tags(chat.render(QUESTION, BARE))[0]
        wanted = ToolCall(str(FUNCTION["name"]), {"x": "two words"})
        reply = CALLING | {"tool_calls": [CALL | {"function": {"name": wanted.name, "arguments": wanted.arguments}}]}
        prompt, target = chat.target(QUESTION, Example("", tools=[TOOL]), reply)
        text = thinking.open_tag(prompt) + target.text
        forms = (
            name for name, form in FORMS.items() if self._by_form(form, _apart(text, form)[1], [TOOL])[1] == [wanted]
        )
        self.name = next(forms, "")
        self.form, self.has_own = FORMS.get(self.name), bool(getattr(chat.tokenizer, "response_template", None))
        self.has_own = self.has_own and self._by_tokenizer(text, [TOOL])[1] == [wanted]
        self.name = "the tokenizer's response template" if self.has_own else self.name
        if not self.name:
            raise UserError(
                f"the model's chat template writes calls in an unknown form, {target.text[-120:]!r}. "
                "Give the tokenizer a `response_template`."
            )
        if chat.between_turns(chat.call_end, [wanted.name], [result_message(wanted.name, ".")], [TOOL]) is None:
            raise UserError(
                "no token that the model stops at stands between a call and its result in the chat template. "
                "Add the one that ends a call to `eos_token_id` in the model's generation_config.json."
            )

    def read(self, text: str, tools: Tools) -> tuple[Message, list[ToolCall]]:
        """`text` begins with any think tag that the prompt left open. A call within the thinking is none."""
        thought, rest = _apart(text, self.form)
        content, calls = self._by_tokenizer(text, tools) if self.has_own and rest.strip() else ("", [])
        if self.form and all(call.flaw for call in calls):  # a response template knows only its template's own way
            content, calls = self._by_form(self.form, rest, tools)
        elif self.form and not self.form.is_typed:  # A response template guesses the types of a union.
            ours = self._by_form(self.form, rest, tools)[1]
            calls = ours if [call.name for call in ours] == [call.name for call in calls] else calls
        if all(call.flaw for call in calls):
            content = thinking.answer_of(text)
        message: Message = {"role": "assistant", "content": content}
        functions = [{"name": call.name, "arguments": call.arguments} for call in calls if not call.flaw]
        more = {"reasoning_content": thought, "tool_calls": [{"type": "function", "function": f} for f in functions]}
        return message | {key: value for key, value in more.items() if value}, calls

    def _by_form(self, form: Form, text: str, tools: Tools) -> tuple[str, list[ToolCall]]:
        content, calls, place = text, list[ToolCall](), 0
        while opener := re.compile(form.opener).search(text, place):
            content = content if calls else thinking.answer_of(text[: opener.start()]).strip()
            try:
                written, place = form.read(text, opener.end())
                calls += [_checked(name, own if form.is_typed else _typed(name, own, tools)) for name, own in written]
            except UNREADABLE as error:
                calls.append(_unreadable(error))
                place = max(opener.end(), place + 1)
        return content, calls

    def _by_tokenizer(self, text: str, tools: Tools) -> tuple[str, list[ToolCall]]:
        ending = self.chat.control.spelling(self.chat.call_end)
        try:
            parsed = self.chat.tokenizer.parse_response(text + ending, prefix=self.header, tools=tools)
            functions = (call.get("function", call) for call in parsed.get("tool_calls") or ())
            calls = [_checked(function.get("name"), function.get("arguments") or {}) for function in functions]
        except (*UNREADABLE, AttributeError, KeyError) as error:
            return "", [_unreadable(error)]
        return (parsed.get("content") or "").removesuffix(ending).strip(), calls


def result_message(name: str, content: str) -> Message:
    return {"role": "tool", "name": name, "content": content}


def _apart(text: str, form: Form | None) -> tuple[str, str]:
    """The thinking and the rest. A tag within a call is none, nor is one within the text that never closes."""
    tag, call = re.search(thinking.any_of(CLOSERS), text), form and re.search(form.opener, text)
    if not tag or (call and call.start() < tag.start()):
        return "", text
    before, (thought, closer, rest) = text[: tag.start()].lstrip(), text[tag.end() :].partition(CLOSERS[tag[0]])
    return ("", text) if before and not closer else (thought.strip(), before + rest.lstrip("\n"))


def _checked(name: Any, arguments: Any) -> ToolCall:
    if not (isinstance(name, str) and name.isprintable() and 0 < len(name) <= LONGEST_NAME):
        raise ValueError("expected the tool's name")
    if not isinstance(arguments, dict):
        raise ValueError("expected the arguments as an object")
    level: list[Any] = [arguments]
    for _ in range(DEEPEST):
        inner = (
            own.values() if isinstance(own, dict) else own for own in level if isinstance(own, dict | list | tuple)
        )
        level = [item for items in inner for item in items]
    if level:
        raise ValueError(f"the arguments are nested over {DEEPEST} deep")
    text = json.dumps(arguments, ensure_ascii=False)  # a Python literal can hold more than JSON can
    return ToolCall(name, json.loads(text.encode(errors="replace")))


def _unreadable(error: BaseException) -> ToolCall:
    return ToolCall("unknown", {}, brief(error))


def _typed(name: str, arguments: dict[str, str], tools: Tools) -> dict[str, Any]:
    """For a form in which every value is written as text: the values that the tool's schema asks for."""
    functions = (tool.get("function", tool) for tool in tools or ())
    schemas = next((f.get("parameters") or {} for f in functions if f.get("name") == name), {}).get("properties", {})
    return {key: _value(text, _types_of(schemas.get(key, {}))) for key, text in arguments.items()}


def _value(text: str, types: set[str]) -> Any:
    """The value that the text spells. Where the tool takes a string, only a value of another type that it takes."""
    for read in (json.loads, value_of):  # JSON first, since the two read some escapes differently
        try:
            value = json.loads(json.dumps(read(text)))
        except UNREADABLE:
            continue
        is_bare_tuple = isinstance(value, list) and not text.lstrip().startswith(("[", "("))  # as in 1,250
        if is_bare_tuple:
            return text
        if "string" not in types:
            return value  # A value of another type reaches the tool, as it does in the forms that are JSON.
        if not types & JSON_TYPES[type(value)]:
            return text
        # Text will do too, so a number counts only where it is written as that number would be. 3.10 and 007 are not.
        is_exact = not isinstance(value, str | int | float) or text.strip() in (json.dumps(value), str(value))
        return value if is_exact and not isinstance(value, str) else text
    return text


def _types_of(schema: Any) -> set[str]:
    """The JSON types that a schema allows. Empty if it does not say."""
    if not isinstance(schema, dict):
        return set()
    named = schema.get("type") or []
    types = {named} if isinstance(named, str) else {own for own in named if isinstance(own, str)}
    types |= {own for choice in schema.get("anyOf") or schema.get("oneOf") or () for own in _types_of(choice)}
    if not types:
        types = {own for choice in schema.get("enum") or () for own in JSON_TYPES.get(type(choice), ())}
    return types | {"null"} if types and schema.get("nullable") else types
