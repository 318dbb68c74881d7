"""From the rows of a data file to examples: plain prompts, OpenAI messages and ShareGPT."""

import functools
import json
import math
from collections.abc import Mapping
from decimal import Decimal
from typing import Any

from oneloop.data.files import read_rows
from oneloop.data.table_rows import column_name
from oneloop.data.text_lines import NOT_TEXT
from oneloop.records import Example, Message, Prompt
from oneloop.runtime.errors import UserError

PROMPT_COLUMNS = ("prompt", "messages", "conversations")
_plain = functools.lru_cache(maxsize=1024)(column_name)
ROLES = {role: role for role in ("system", "developer", "user", "assistant", "tool")} | {
    "human": "user",
    "gpt": "assistant",
    "chatgpt": "assistant",
    "bot": "assistant",
    "model": "assistant",
    "function": "tool",
    "observation": "tool",
}


def read_examples(source: str, columns: Mapping[str, str]) -> list[Example]:
    """`columns` maps our names to the file's. Names match whatever their case and spacing."""
    examples, missing = [], dict(columns)
    seen: dict[str, None] = {}
    for origin, row in read_rows(source):
        keys = {_plain(key): key for key in row}
        renamed = {}
        for ours, theirs in columns.items():
            if (key := theirs if theirs in row else keys.get(_plain(theirs))) is not None:
                missing.pop(ours, None)
            renamed[ours] = None if key is None else row[key]
        if missing:
            seen |= dict.fromkeys(row)
        row |= renamed
        keys |= {name: name for name in columns}

        wanted = [name for name in PROMPT_COLUMNS if name in columns] or PROMPT_COLUMNS
        present = [name for name in wanted if name in keys and name not in missing]
        if not present:
            names = ", ".join(name for name in row if name not in missing)
            raise _no_column(origin, wanted[0], columns.get(wanted[0], wanted[0]), names)
        name = next((name for name in present if row[keys[name]] is not None), present[0])
        is_chat = name != "prompt" or _plain(columns.get(name, name)) in PROMPT_COLUMNS[1:]
        prompt, answer = _prompt(row.pop(keys[name]), is_chat, origin)
        completion = _completion(row.pop(keys.get("completion", "completion"), None), origin)
        examples.append(Example(prompt, answer if completion is None else completion, row, origin))
    if not examples:
        raise UserError(f"{source} is empty: it holds no example.")
    for ours, theirs in missing.items():
        raise _no_column(source, ours, theirs, ", ".join(seen))
    return examples


def _no_column(origin: str, ours: str, theirs: str, names: str) -> UserError:
    return UserError(f"{origin}: no column '{theirs}'. It has {names:.300}. Set task.columns.{ours} to one of them.")


def _prompt(value: Any, is_chat: bool, origin: str) -> tuple[Prompt, str | None]:
    """The prompt, and the answer where its messages end in one."""
    if value is None or (isinstance(value, str) and not value.strip()):
        raise UserError(f"{origin}: the prompt is empty. Fill it in, or remove the row.")
    if not (is_chat or isinstance(value, list)):
        if not isinstance(value, str):
            raise UserError(f"{origin}: the prompt must be text or a list of messages, not {value!r:.80}.")
        return value, None
    messages = to_messages(value, origin)
    answer = _answer(messages.pop(), origin) if messages[-1]["role"] == "assistant" else None
    if all(message["role"] == "assistant" for message in messages):
        raise UserError(f"{origin}: the messages hold no turn for the assistant to answer.")
    return messages, answer


def _answer(message: Message, origin: str) -> str:
    if message.get("tool_calls"):
        raise UserError(f"{origin}: the last turn has tool_calls, and a completion is text. Write it out as content.")
    return message["content"]


def _completion(value: Any, origin: str) -> str | None:
    match value:
        case str() | None:
            return value
        case bool():
            return str(value).lower()
        case float() if math.isnan(value):  # how pandas writes a missing value
            return None
        case int() | float() | Decimal():
            return format(Decimal(str(value)), "f")
        case [dict()]:
            (message,) = to_messages(value, origin)
            if message["role"] == "assistant":
                return _answer(message, origin)
    raise UserError(f"{origin}: the completion must be text, a number or one assistant turn, not {value!r:.80}.")


def to_messages(turns: Any, origin: str) -> list[Message]:
    """Each turn gets a `role` and text as its `content`, and keeps its other keys. `turns` may be JSON text."""
    if isinstance(turns, str):  # a cell of a table
        try:
            turns = json.loads(turns)
        except (ValueError, RecursionError):
            raise UserError(f"{origin}: the messages must be a JSON list, not {turns!r:.80}.") from None
    if not isinstance(turns, list) or not turns:
        raise UserError(f"{origin}: the messages must be a list of at least one turn, not {turns!r:.80}.")
    return [_message(turn, f"{origin}, turn {number}") for number, turn in enumerate(turns, 1)]


def _message(turn: Any, origin: str) -> Message:
    # Parquet gives every turn the keys of all turns, and templates test whether a key is there.
    rest = {key: value for key, value in turn.items() if value is not None} if isinstance(turn, dict) else {}
    role_key, content_key = ("role", "content") if "role" in rest else ("from", "value")
    if role_key not in rest:
        raise UserError(f"{origin}: a turn has `role` and `content`, or `from` and `value`. This is {turn!r:.80}.")
    given, content = rest.pop(role_key), rest.pop(content_key, "" if rest.get("tool_calls") else None)
    if (role := ROLES.get(str(given).strip().lower())) is None:
        raise UserError(f"{origin}: unknown role {given!r:.80}. Use one of {', '.join(ROLES)}.")
    if isinstance(content, list) and all(isinstance(p, dict) and isinstance(p.get("text"), str) for p in content):
        content = "".join(part["text"] for part in content)
    if not isinstance(content, str):
        raise UserError(f"{origin}: `{content_key}` must be text or a list of text parts, not {content!r:.80}.")
    if found := NOT_TEXT.search(content):
        raise UserError(f"{origin}: `{content_key}` holds {found[0]!r}, which is not text. Remove it.")
    return rest | {"role": role, "content": content}
