"""OpenAI and ShareGPT turns, as the messages that a chat template takes."""

import json
from typing import Any

from oneloop.data.text_lines import NOT_TEXT
from oneloop.records import Message
from oneloop.runtime.errors import UserError

ROLES = {role: role for role in ("system", "developer", "user", "assistant", "tool")} | {
    "human": "user",
    "gpt": "assistant",
    "chatgpt": "assistant",
    "bot": "assistant",
    "model": "assistant",
    "function": "tool",
    "observation": "tool",
}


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
