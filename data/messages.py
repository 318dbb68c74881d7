"""Turns and tools as data sets write them: OpenAI's form and ShareGPT's, as values or as text in a cell."""

import ast
import contextlib
import json
import re
import warnings
from typing import Any

from oneloop.data.text_lines import NOT_TEXT
from oneloop.records import Message, Tools
from oneloop.runtime import ranks
from oneloop.runtime.errors import Note, UserError

ROLES = {role: role for role in ("system", "developer", "user", "assistant", "tool")} | {
    "human": "user",
    "gpt": "assistant",
    "chatgpt": "assistant",
    "bot": "assistant",
    "model": "assistant",
    "function_call": "assistant",
    "function": "tool",
    "observation": "tool",
    "ipython": "tool",
}
IMAGE_PARTS = ("image", "image_url", "input_image")
_LIST_OF_OBJECTS = re.compile(r"\s*\[\s*\{.*\}\s*,?\s*\]\s*", re.DOTALL)
_ROLE = re.compile(rf"""["'](?:role|from)["']\s*:\s*["'](?i:{"|".join(ROLES)})["']""")
_SCHEMA_KEYS = {"function", "parameters", "input_schema"}


def spells_messages(value: Any) -> bool:
    """Whether a cell's whole text is a list of turns."""
    return isinstance(value, str) and bool(_LIST_OF_OBJECTS.fullmatch(value) and _ROLE.search(value))


def from_text(value: Any) -> Any:
    """The list or mapping that a cell spells, as JSON or as a Python literal. Any other value stays as it is."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        with contextlib.suppress(ValueError, RecursionError):
            return json.loads(value, strict=False)
        no_literal = ValueError, TypeError, SyntaxError, RecursionError, MemoryError
        with contextlib.suppress(*no_literal), warnings.catch_warnings(action="ignore"):
            return ast.literal_eval(value.strip())
    return value


def to_messages(turns: Any, origin: str) -> list[Message]:
    """Each turn gets a `role` and text as its `content`, and keeps its other keys."""
    if isinstance(turns := from_text(turns), str):
        raise UserError(f"{origin}: the messages must be a JSON list, not {turns!r:.80}.")
    if not isinstance(turns, list) or not turns:
        raise UserError(f"{origin}: the messages must be a list of at least one turn, not {turns!r:.80}.")
    return [_message(turn, f"{origin}, turn {number}") for number, turn in enumerate(turns, 1)]


def to_tools(value: Any, origin: str) -> Tools:
    """None unless the value holds schemas. A column of that name may be anything else."""
    if isinstance(value := from_text(value), str) and re.match(
        r"""\s*\[?\s*\{\s*["'](?:type|name|function)\b""", value
    ):
        raise UserError(f"{origin}: the tools must be a JSON list of schemas, not {value!r:.80}.")
    tools = [from_text(tool) for tool in (value if isinstance(value, list) else [value])]
    return tools if all(map(_is_schema, tools)) else None


def _is_schema(tool: Any) -> bool:
    keys = tool.keys() if isinstance(tool, dict) else set()
    return bool(keys & _SCHEMA_KEYS) or ("name" in keys and keys <= {"name", "description", "type"})


def is_image_part(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") in IMAGE_PARTS


def without_nulls(value: Any) -> Any:
    """Arrow gives each mapping in a column the keys of all of them."""
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    return [without_nulls(item) for item in value] if isinstance(value, list) else value


def _message(turn: Any, origin: str) -> Message:
    # Parquet gives every turn the keys of all turns, and templates test whether a key is there.
    rest = {key: value for key, value in turn.items() if value is not None} if isinstance(turn, dict) else {}
    role_key, content_key = ("role", "content") if "role" in rest else ("from", "value")
    if role_key not in rest:
        raise UserError(f"{origin}: a turn has `role` and `content`, or `from` and `value`. This is {turn!r:.80}.")
    given, content = str(rest.pop(role_key)).strip().lower(), rest.pop(content_key, None)
    if (role := ROLES.get(given)) is None:
        raise UserError(f"{origin}: unknown role {given!r:.80}. Use one of {', '.join(ROLES)}.")

    calls = from_text(rest.pop("tool_calls", None) or rest.pop("function_call", None))  # OpenAI's older key
    if given == "function_call":
        calls, content = from_text(content), None
    if calls:
        rest["tool_calls"], content = calls if isinstance(calls, list) else [calls], content or ""
    if isinstance(content, list) and all(isinstance(part, dict) for part in content):
        thoughts = [part for part in content if part.get("type") in ("thinking", "reasoning")]
        texts = [part.get(part.get("type")) or part.get("text") for part in thoughts]
        spoken = [part.get("text") for part in content if part not in thoughts]
        if all(isinstance(text, str) for text in (*texts, *spoken)):
            rest |= {"reasoning_content": "\n\n".join(texts)} if texts else {}
            content = "".join(spoken)
    if isinstance(content, list) and any(map(is_image_part, content)) and role != "tool":
        raise UserError(
            f"{origin}: `{content_key}` must be text or a list of text parts, and has an image. "
            "Only a vision-language model's prompt can."
        )
    if role == "tool" and not isinstance(content, str | None):
        content = json.dumps(content, ensure_ascii=False, default=str)
    if not isinstance(content, str):
        raise UserError(f"{origin}: `{content_key}` must be text or a list of text parts, not {content!r:.80}.")
    if (weight := rest.get("weight", 1)) in ("0", "1"):
        rest["weight"] = int(weight)
    elif weight not in (0, 1) and role == "assistant":
        ranks.print0_once(Note("a turn's `weight` is 0 or 1, and any other value counts as 1.", origin))
    if found := NOT_TEXT.search(content):
        raise UserError(f"{origin}: `{content_key}` holds {found[0]!r}, which is not text. Remove it.")
    return rest | {"role": role, "content": content}
