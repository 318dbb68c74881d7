"""Parsers for the formats in which chat templates have a model write a tool call. `CALL_FORMATS` lists them.

Each parser takes the text and the position after the format's opener. It returns the calls that it found and the
position at which it stopped, or raises one of `PARSE_ERRORS`. The model reads these errors' messages as a tool result.
"""

import ast
import json
import re
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

PARSE_ERRORS = (ValueError, TypeError, SyntaxError, RecursionError, MemoryError, ArithmeticError)
_JSON = json.JSONDecoder(strict=False)  # Models put raw line breaks into strings.
_JSON_CONSTANTS = {"true": True, "false": False, "null": None}
_BEFORE_NEXT_OBJECT = re.compile(r"\s*[;,]?\s*(?=\{)")
_GEMMA_QUOTE = '<|"|>'


class RawCall(NamedTuple):
    """A tool call as a parser found it, before its name and arguments are validated."""

    name: Any
    arguments: Any


class CallFormat(NamedTuple):
    """One format of tool calls: how to find a call in a text, and how to parse it."""

    opener: str  # a regular expression. What follows it is a call, or a failed attempt at one.
    parse: Callable[[str, int], tuple[list[RawCall], int]]
    is_typed: bool = True  # If false, all values are text, and only the tool's schema says which types they have.


def _expect(pattern: str, text: str, start: int, description: str) -> re.Match[str]:
    """Match the pattern at `start`, or raise a `ValueError` that says that `description` was expected there."""
    match = re.compile(pattern, re.DOTALL).match(text, start)
    if not match:
        raise ValueError(f"expected {description} at {text[start : start + 40]!r}")
    return match


def _parse_json_at(text: str, start: int) -> tuple[Any, int]:
    """Parse one JSON value after any white space, and return the value and the position at which it ends."""
    space = _expect(r"\s*", text, start, "")
    return _JSON.raw_decode(text, space.end())


def _parse_json_objects(text: str, start: int) -> tuple[list[RawCall], int]:
    """Parse consecutive JSON tool calls, `{"name": ..., "arguments": ...}`. Return the calls and their end position.

    The arguments may also be under `parameters` or `args`, and may be a string of JSON.
    """
    calls = []
    while True:
        call, end = _parse_json_at(text, start)
        if not isinstance(call, dict):
            raise ValueError("expected a JSON object")
        arguments = call.get("arguments") or call.get("parameters") or call.get("args") or {}
        if isinstance(arguments, str):
            arguments = _JSON.decode(arguments)
        calls.append(RawCall(call.get("name"), arguments))
        separator = _BEFORE_NEXT_OBJECT.match(text, end)
        if not separator:
            return calls, end
        start = separator.end()


def _parse_name_and_json(text: str, start: int, *, name_pattern: str) -> tuple[list[RawCall], int]:
    """Parse a tool call written as a name and then JSON arguments. Return `([call], end position)`.

    `name_pattern` is a regular expression whose first group captures the tool's name.
    """
    name = _expect(name_pattern, text, start, "the tool's name")
    arguments, end = _parse_json_at(text, name.end())
    return [RawCall(name[1], arguments)], end


def _parse_tagged(
    text: str, start: int, *, name_pattern: str, key_pattern: str, value_end: str, call_end: str
) -> tuple[list[RawCall], int]:
    """Parse a tool call whose arguments stand in XML-like tags. Return `([call], end position)`, with values as text.

    The four regular expressions match the tool's name, an argument's key, the end of its value and the end of the call.
    A value's closing tag counts only if the next key or the end of the call follows it.
    """
    name = _expect(name_pattern, text, start, "the tool's name")
    key_start = key_pattern.partition("(")[0]
    argument_pattern = rf"\s*{key_pattern}(.*?){value_end}(?=\s*(?:{key_start}|{call_end}))"
    end_pattern = re.compile(rf"\s*{call_end}")
    arguments = {}
    position = name.end()
    while not (end := end_pattern.match(text, position)):
        argument = _expect(argument_pattern, text, position, "an argument or the end of the call")
        arguments[argument[1].strip()] = argument[2]
        position = argument.end()
    return [RawCall(name[1].strip(), arguments)], end.end()


def _parse_python_calls(text: str, start: int, *, closer: str) -> tuple[list[RawCall], int]:
    """Parse tool calls written as Python, `name(key=literal)`, in a list or one to a line, up to the tag `closer`.

    Returns the calls and the position after that tag.
    """
    block = _expect(rf"(.*?){closer}", text, start, "calls and their closing tag")
    try:
        statements = _parse_python(block[1]).body
    except SyntaxError:  # Some templates do not escape the line breaks in a string.
        statements = _parse_python(block[1].strip().replace("\n", "\\n")).body
    calls = []
    for statement in statements:
        expression = getattr(statement, "value", None)
        for node in getattr(expression, "elts", [expression]):
            if not isinstance(node, ast.Call) or node.args or not all(keyword.arg for keyword in node.keywords):
                raise ValueError("expected name(key=value, ...)")
            name = ast.unparse(node.func)
            arguments = {keyword.arg: _evaluate_literal(keyword.value) for keyword in node.keywords}
            calls.append(RawCall(name, arguments))
    return calls, block.end()


def _parse_python(source: str) -> ast.Module:
    """Return the syntax tree of the stripped Python source, with the parser's warnings suppressed."""
    with warnings.catch_warnings(action="ignore"):
        return ast.parse(source.strip())


class _JsonConstants(ast.NodeTransformer):
    """Replaces the names `true`, `false` and `null` in a Python syntax tree by their values."""

    def visit_Name(self, node: ast.Name) -> ast.AST:
        """Replace a `true`, `false` or `null` name node by a constant node. Return any other name node unchanged."""
        return ast.Constant(_JSON_CONSTANTS[node.id]) if node.id in _JSON_CONSTANTS else node


def _evaluate_literal(node: ast.expr) -> Any:
    """Evaluate a syntax tree as a literal, allowing JSON's `true`, `false` and `null`, or raise `ValueError`."""
    try:
        return ast.literal_eval(_JsonConstants().visit(node))
    except ValueError:  # Python's own message holds a memory address, which would differ from run to run.
        raise ValueError(f"{ast.unparse(node)[:40]} is not a literal") from None


def parse_literal(text: str) -> Any:
    """Evaluate text as a Python literal, allowing JSON's `true`, `false` and `null`. Raises if it is anything else."""
    match _parse_python(text).body:
        case [ast.Expr(value)]:
            return _evaluate_literal(value)
    raise ValueError("expected a value")


def _parse_gemma_call(text: str, start: int) -> tuple[list[RawCall], int]:
    """Parse a tool call in Gemma's format, `call:NAME{...}<tool_call|>`. Return `([call], end position)`.

    The arguments are JSON, except that keys have no quotes and strings are quoted with a special token.
    """
    call = _expect(r"call:([^{\s]+)(.*?)<tool_call\|>", text, start, "call:NAME{...} and its closing tag")
    json_parts = []
    for index, part in enumerate(call[2].split(_GEMMA_QUOTE)):
        is_inside_string = index % 2 == 1
        if is_inside_string:
            json_parts.append(json.dumps(part))
        else:
            with_quoted_keys = re.sub(r"([{,]\s*)([^\s{}\[\],:\"]+):", r'\1"\2":', part)
            json_parts.append(re.sub(r"\bNone\b(?!\")", "null", with_quoted_keys))
    return [RawCall(call[1], _JSON.decode("".join(json_parts)))], call.end()


def _invoke_format(prefix: str, block_tag: str) -> CallFormat:
    """Return the opening pattern and the parser for tool calls in `<invoke name=...>` and `<parameter name=...>` tags.

    `prefix` starts every tag's name, and `block_tag` names the optional tag around the calls. Both are regular
    expressions.
    """
    parse = partial(
        _parse_tagged,
        name_pattern=r'name="([^"]*)">',
        key_pattern=rf'<{prefix}parameter name="([^"]*)"[^>]*>',
        value_end=f"</{prefix}parameter>",
        call_end=f"</{prefix}invoke>",
    )
    opener = rf"(?:(?:\s?to=[^\s<]+<\|message\|>)?<{prefix}{block_tag}>\s*)?<{prefix}invoke "
    return CallFormat(opener, parse, is_typed=False)


CALL_FORMATS = {
    "JSON in <tool_call>": CallFormat("<tool_call>", _parse_json_objects),
    "<function=NAME>": CallFormat(
        "<tool_call>",
        partial(
            _parse_tagged,
            name_pattern=r"\s*<function=([^>]*)>",
            key_pattern=r"<parameter=([^>]*)>\n?",
            value_end=r"\n?</parameter>",
            call_end="</(?:function|tool_call)>",
        ),
        is_typed=False,
    ),
    "<arg_key>": CallFormat(
        "<tool_call>",
        partial(
            _parse_tagged,
            name_pattern=r"([^<]*)",
            key_pattern=r"<arg_key>([^<]*)</arg_key>\s*<arg_value>",
            value_end="</arg_value>",
            call_end="</tool_call>",
        ),
        is_typed=False,
    ),
    "bare JSON": CallFormat(
        r'\A\s*(?:<\|python_tag\|>)?(?=\{\s*(?:"type":\s*"function",\s*)?"name":\s*"[^"]*",\s*"(?:parameters|arguments)")',
        _parse_json_objects,
    ),
    "[TOOL_CALLS]": CallFormat(
        r"\[TOOL_CALLS\]", partial(_parse_name_and_json, name_pattern=r"([^\[]*)(?:\[CALL_ID\]\w*)?\[ARGS\]")
    ),
    "to=functions": CallFormat(
        r"(?:<\|channel\|>\w+)?\s?to=functions\.",
        partial(_parse_name_and_json, name_pattern=r"([^\s<]+).{0,80}?<\|message\|>"),
    ),
    "call:NAME": CallFormat(r"<\|tool_call>", _parse_gemma_call),
    "Python in <|tool_call_start|>": CallFormat(
        r"<\|tool_call_start\|>", partial(_parse_python_calls, closer=r"<\|tool_call_end\|>")
    ),
    "Python in <function_calls>": CallFormat(
        "<function_calls>", partial(_parse_python_calls, closer="</function_calls>")
    ),
    "DSML": _invoke_format("｜DSML｜ ?", r"\w*calls"),
    "atem": _invoke_format("atem:", "function_calls"),
    "<|content_invoke_tool_json|>": CallFormat(
        r"(?:(?:<\|end_message\|>)?<\|message_model\|>)?[\w.-]{0,64}<\|content_invoke_tool_json\|>",
        _parse_json_objects,
    ),
}
