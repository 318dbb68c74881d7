"""The ways in which chat templates have a model write a tool call, and how each is read."""

import ast
import json
import re
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

UNREADABLE = ValueError, TypeError, SyntaxError, RecursionError, MemoryError, ArithmeticError
_JSON = json.JSONDecoder(strict=False)  # models put line breaks into strings
_CONSTANTS = {"true": True, "false": False, "null": None}
_QUOTE = '<|"|>'

Written = list[tuple[Any, Any]]  # names and arguments


class Form(NamedTuple):
    opener: str  # a regular expression. What follows it is a call, or a failed attempt at one.
    read: Callable[[str, int], tuple[Written, int]]  # from that place in the text. Also gives where it stopped.
    is_typed: bool = True  # or all values are text, and only the tool's schema says what they mean


def _expect(pattern: str, text: str, start: int, what: str) -> re.Match[str]:
    if not (found := re.compile(pattern, re.DOTALL).match(text, start)):
        raise ValueError(f"expected {what} at {text[start : start + 40]!r}")
    return found


def _json_at(text: str, start: int) -> tuple[Any, int]:
    return _JSON.raw_decode(text, _expect(r"\s*", text, start, "").end())


def _objects(text: str, start: int) -> tuple[Written, int]:
    calls: Written = []
    while True:
        call, start = _json_at(text, start)
        if not isinstance(call, dict):
            raise ValueError("expected a JSON object")
        arguments: Any = next(filter(None, map(call.get, ("arguments", "parameters", "args"))), {})
        calls.append((call.get("name"), _JSON.decode(arguments) if isinstance(arguments, str) else arguments))
        if not (another := re.compile(r"\s*[;,]?\s*(?=\{)").match(text, start)):
            return calls, start
        start = another.end()


def _name_and_json(head: str, text: str, start: int) -> tuple[Written, int]:
    name = _expect(head, text, start, "the tool's name")
    arguments, end = _json_at(text, name.end())
    return [(name[1], arguments)], end


def _tagged(head: str, key: str, end_of_value: str, closer: str, text: str, start: int) -> tuple[Written, int]:
    """A value may spell its own closing tag, unless the next key or the call's end follows that."""
    found = name = _expect(head, text, start, "the tool's name")
    arguments, next_key = dict[str, str](), key.partition("(")[0]
    while not (end := re.compile(rf"\s*{closer}").match(text, found.end())):
        pattern = rf"\s*{key}(.*?){end_of_value}(?=\s*(?:{next_key}|{closer}))"
        found = _expect(pattern, text, found.end(), "an argument or the end of the call")
        arguments[found[1].strip()] = found[2]
    return [(name[1].strip(), arguments)], end.end()


def _python(closer: str, text: str, start: int) -> tuple[Written, int]:
    found = _expect(rf"(.*?){closer}", text, start, "calls and their closing tag")
    try:
        body = _parsed(found[1]).body
    except SyntaxError:  # some templates leave the line breaks in a string as they are
        body = _parsed(found[1].strip().replace("\n", "\\n")).body
    nodes = [getattr(statement, "value", None) for statement in body]
    calls = []
    for call in (call for node in nodes for call in getattr(node, "elts", [node])):
        if not isinstance(call, ast.Call) or call.args or not all(word.arg for word in call.keywords):
            raise ValueError("expected name(key=value, ...)")
        calls.append((ast.unparse(call.func), {word.arg: _literal(word.value) for word in call.keywords}))
    return calls, found.end()


def _parsed(source: str) -> ast.Module:
    with warnings.catch_warnings(action="ignore"):
        return ast.parse(source.strip())


class _JsonConstants(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.AST:
        return ast.Constant(_CONSTANTS[node.id]) if node.id in _CONSTANTS else node


def _literal(node: ast.expr) -> Any:
    try:
        return ast.literal_eval(_JsonConstants().visit(node))
    except ValueError:  # its message holds an address, which would differ from run to run
        raise ValueError(f"{ast.unparse(node)[:40]} is not a literal") from None


def value_of(text: str) -> Any:
    """What JSON or a Python literal spells."""
    match _parsed(text).body:
        case [ast.Expr(value)]:
            return _literal(value)
    raise ValueError("expected a value")


def _gemma(text: str, start: int) -> tuple[Written, int]:
    """JSON, but that keys are bare and strings stand between two of one token."""
    found = _expect(r"call:([^{\s]+)(.*?)<tool_call\|>", text, start, "call:NAME{...} and its closing tag")
    parts = found[2].split(_QUOTE)
    parts[1::2] = map(json.dumps, parts[1::2])
    parts[::2] = (re.sub(r"([{,]\s*)([^\s{}\[\],:\"]+):", r'\1"\2":', part) for part in parts[::2])
    parts[::2] = (re.sub(r"\bNone\b(?!\")", "null", part) for part in parts[::2])
    return [(found[1], _JSON.decode("".join(parts)))], found.end()


def _invoke(prefix: str, block: str) -> Form:
    head, key = r'name="([^"]*)">', rf'<{prefix}parameter name="([^"]*)"[^>]*>'
    read = partial(_tagged, head, key, f"</{prefix}parameter>", f"</{prefix}invoke>")
    return Form(rf"(?:(?:\s?to=[^\s<]+<\|message\|>)?<{prefix}{block}>\s*)?<{prefix}invoke ", read, is_typed=False)


FORMS = {
    "JSON in <tool_call>": Form("<tool_call>", _objects),
    "<function=NAME>": Form(
        "<tool_call>",
        partial(
            _tagged,
            r"\s*<function=([^>]*)>",
            r"<parameter=([^>]*)>\n?",
            r"\n?</parameter>",
            "</(?:function|tool_call)>",
        ),
        is_typed=False,
    ),
    "<arg_key>": Form(
        "<tool_call>",
        partial(_tagged, r"([^<]*)", r"<arg_key>([^<]*)</arg_key>\s*<arg_value>", "</arg_value>", "</tool_call>"),
        is_typed=False,
    ),
    "bare JSON": Form(
        r'\A\s*(?:<\|python_tag\|>)?(?=\{\s*(?:"type":\s*"function",\s*)?"name":\s*"[^"]*",\s*"(?:parameters|arguments)")',
        _objects,
    ),
    "[TOOL_CALLS]": Form(r"\[TOOL_CALLS\]", partial(_name_and_json, r"([^\[]*)(?:\[CALL_ID\]\w*)?\[ARGS\]")),
    "to=functions": Form(
        r"(?:<\|channel\|>\w+)?\s?to=functions\.", partial(_name_and_json, r"([^\s<]+).{0,80}?<\|message\|>")
    ),
    "call:NAME": Form(r"<\|tool_call>", _gemma),
    "Python in <|tool_call_start|>": Form(r"<\|tool_call_start\|>", partial(_python, r"<\|tool_call_end\|>")),
    "Python in <function_calls>": Form("<function_calls>", partial(_python, "</function_calls>")),
    "DSML": _invoke("｜DSML｜ ?", r"\w*calls"),
    "atem": _invoke("atem:", "function_calls"),
    "<|content_invoke_tool_json|>": Form(
        r"(?:(?:<\|end_message\|>)?<\|message_model\|>)?[\w.-]{0,64}<\|content_invoke_tool_json\|>", _objects
    ),
}
