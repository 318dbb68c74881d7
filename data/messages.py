"""Turns and tools as data sets write them: OpenAI's form and ShareGPT's, as values or as text in a cell."""

import ast
import contextlib
import json
import re
import warnings
from typing import Any

from oneloop.data.chat.template import reasoning_of
from oneloop.data.files.arrow_rows import Struct, without_padding
from oneloop.data.files.text_lines import NOT_TEXT
from oneloop.data.tool_values import not_text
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
THINKING_PARTS = ("thinking", "reasoning")
# Keys of a turn with which OpenAI, ms-swift, Axolotl, LlamaFactory, slime and torchtune say whether it is learned.
TRAINING_FLAGS = ("weight", "loss", "loss_scale", "loss_weight", "loss_mask", "step_loss_mask", "train", "training")
SKIPPING_FLAGS = ("masked",)  # These say it the other way round.
FLAGS = (*TRAINING_FLAGS, *SKIPPING_FLAGS)
FLAG_VALUES = {"0": False, "0.0": False, "false": False, "1": True, "1.0": True, "true": True}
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
    tools = [without_padding(from_text(tool)) for tool in (value if isinstance(value, list) else [value])]
    return tools if all(map(_is_schema, tools)) else None


def _is_schema(tool: Any) -> bool:
    keys = tool.keys() if isinstance(tool, dict) else set()
    return bool(keys & _SCHEMA_KEYS) or ("name" in keys and keys <= {"name", "description", "type"})


def is_image_part(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") in IMAGE_PARTS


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
        _note_doubtful_nulls(rest["tool_calls"], origin)
    if isinstance(content, list) and any(map(is_image_part, content)) and (role != "tool" or not_text(content)):
        raise UserError(
            f"{origin}: `{content_key}` must be text or a list of text parts, and has an image. "
            "Only a vision-language model's prompt can."
        )
    if isinstance(content, list) and all(map(_is_text_part, content)):
        content, reasoning = _joined_parts(content, origin)
        if reasoning:
            rest["reasoning_content"] = "\n\n".join(dict.fromkeys(filter(None, (reasoning_of(rest), reasoning))))
    if role == "tool" and not isinstance(content, str | None):
        content = json.dumps(without_padding(content), ensure_ascii=False, default=str)
    if not isinstance(content, str):
        raise UserError(
            f"{origin}: `{content_key}` must be text or a list of text parts, each with its text under the key `text`, "
            f"not {content!r:.80}."
        )
    if role == "assistant":
        rest |= _weight(rest, origin)
    if found := NOT_TEXT.search(content):
        raise UserError(f"{origin}: `{content_key}` holds {found[0]!r}, which is not text. Remove it.")
    return without_padding(rest) | {"role": role, "content": content}


def _note_doubtful_nulls(calls: list[Any], origin: str) -> None:
    for call in (call for call in calls if isinstance(call, dict)):
        function = call.get("function") or call
        arguments = function.get("arguments") if isinstance(function, dict) else None
        if isinstance(arguments, Struct) and any(value is None for value in arguments.values()):
            text = (
                "a call's arguments are an Arrow struct, in which a null cannot be told from an argument of another "
                "row, so nulls are left out. To keep them, store the arguments as JSON."
            )
            ranks.print0_once(Note(text, origin))


def _is_text_part(part: Any) -> bool:
    return isinstance(part, dict) and _text_key(part) is not None


def _text_key(part: dict[str, Any]) -> str | None:
    kind = part.get("type")
    keys = (kind, "text", "value") if kind in THINKING_PARTS else ("text", "value") if kind == "text" else ("text",)
    return next((key for key in keys if isinstance(part.get(key), str)), None)


def _joined_parts(parts: list[dict[str, Any]], origin: str) -> tuple[str, str]:
    """The text of a turn's parts, and their thinking."""
    spoken, thoughts = list[str](), list[str]()
    for part in parts:
        text_key = str(_text_key(part))
        (thoughts if part.get("type") in THINKING_PARTS else spoken).append(part[text_key])
        for key in (key for key in part if key not in ("type", text_key) and part[key] not in (None, [], {})):
            if key in FLAGS:
                raise UserError(
                    f"{origin}: a part of this turn has `{key}`, and only whole turns can be left out of training. "
                    "Put the key on the turn, or remove it."
                )
            ranks.print0_once(Note(f"the key `{key}` of a turn's text part has no effect.", origin))
    return "".join(spoken), "\n\n".join(thoughts)


def _weight(turn: Message, origin: str) -> Message:
    """An assistant's turn gets the `weight` 0 if any trainer's key says that it must not be learned."""
    weight: Message = {}
    for key in (key for key in turn if key in FLAGS):
        flag = FLAG_VALUES.get(str(turn[key]).strip().lower())
        if flag is None and key in SKIPPING_FLAGS:
            raise UserError(f"{origin}: `{key}` must be true or false, not {turn[key]!r:.80}.")
        if flag is None:
            ranks.print0_once(Note(f"a turn's `{key}` is 0 or 1, and any other value counts as 1.", origin))
        elif flag == (key in SKIPPING_FLAGS):
            return {"weight": 0}
        elif key == "weight" and isinstance(turn[key], str):
            weight["weight"] = 1
    return weight
