"""Conversations in the formats that people have them: WildChat, OpenAI, ShareGPT, and turns keyed by id."""

import functools
import hashlib
import json
import re
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from oneloop.data.files.json_rows import unique_keys
from oneloop.data.files.sources import cut_slice, read_rows, within
from oneloop.data.files.text_lines import unzipped
from oneloop.data.messages import to_messages
from oneloop.records import Message
from oneloop.runtime.errors import UserError, brief

ID_COLUMNS = ("conversation_hash", "id", "conversation_id")
MESSAGE_COLUMNS = ("conversation", "messages", "conversations")
MAX_NAMED = 5
_KEYED_BY_ID = re.compile(r'\s*\{\s*"(?:[^"\\]|\\.)*"\s*:\s*\[\s*\{\s*"(?:turn_index|messages)"')


@dataclass
class Conversation:
    """Perhaps a system message, then user and assistant in turn, ending with the user. Turns count from 1."""

    id: str
    messages: list[Message]
    language: str | None = None
    is_flagged: bool = False  # as toxic or redacted

    @property
    def turns(self) -> range:
        return range(1, (len(self.messages) + 1) // 2 + 1)

    def prefix(self, turn: int) -> list[Message]:
        """The messages up to the user's in that turn."""
        return self.messages[: len(self.messages) - 2 * (len(self.turns) - turn)]

    def origin(self, turn: int) -> str:
        return f"conversation {self.id!r}, turn {turn}"

    @functools.cached_property
    def hashes(self) -> list[str]:
        """Of each turn's prefix."""
        running, hashes = hashlib.blake2b(digest_size=12), []
        for message in self.messages:
            running.update(json.dumps([message["role"], message["content"]]).encode())
            if message["role"] == "user":
                hashes.append(running.hexdigest())
        return hashes


def scan(
    source: str, on_malformed: Callable[[UserError], None] | None = None, held: bool = True
) -> Iterator[Conversation]:
    """Each conversation of a `DataSource`. A malformed one raises, unless `on_malformed` takes its error."""
    parse: Callable[[Any, Any], Conversation]
    entries: Iterable[tuple[str, Any]]
    file, bounds = cut_slice(source)
    if _is_keyed_by_id(Path(file)):
        entries, parse = within(bounds, read_json_object(Path(file)).items), functools.partial(_from_turns, file)
    else:
        entries, parse = read_rows(source, (*MESSAGE_COLUMNS, *ID_COLUMNS), held), _from_row
    for name, entry in entries:
        try:
            yield parse(name, entry)
        except UserError as error:
            if on_malformed is None:
                raise
            on_malformed(error)


def read_conversations(source: str) -> list[Conversation]:
    conversations = list(scan(source))
    if not conversations:
        raise UserError(f"{source} holds no conversation.")
    if repeated := [name for name, count in Counter(c.id for c in conversations).items() if count > 1]:
        raise UserError(f"{source}: several conversations have the id {some(repeated)}. Give each its own.")
    return conversations


def keyed_by_id(conversations: Iterable[Conversation]) -> str:
    """The text of a file that maps each id to its turns."""
    turns = {c.id: [{"turn_index": turn, "messages": c.prefix(turn)} for turn in c.turns] for c in conversations}
    return json.dumps(turns, ensure_ascii=False) + "\n"


def shared(ours: Sequence[Conversation], theirs: Sequence[Conversation]) -> list[str]:
    """Those of ours that are among theirs: by id, by content, or as the beginning or the sequel of one."""
    ids, ends = {c.id for c in theirs}, {c.hashes[-1] for c in theirs}
    prefixes = {prefix for c in theirs for prefix in c.hashes}
    return [c.id for c in ours if c.id in ids or c.hashes[-1] in prefixes or not ends.isdisjoint(c.hashes)]


def some(names: Sequence[str]) -> str:
    """The first few, for a message."""
    more = f" and {len(names) - MAX_NAMED:,} more" if len(names) > MAX_NAMED else ""
    return ", ".join(map(repr, names[:MAX_NAMED])) + more


def read_json_object(path: Path) -> dict[str, Any]:
    """A file that is one JSON object of any size, perhaps gzipped."""
    try:
        value = json.loads(_read_bytes(path), object_pairs_hook=unique_keys)
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is not one JSON object ({brief(error)}).") from None
    if not isinstance(value, dict):
        raise UserError(f"{path} is not one JSON object.")
    return value


def _read_bytes(path: Path, size: int = -1) -> bytes:
    try:
        with path.open("rb") as file:
            return unzipped(file).read(size)
    except (OSError, EOFError, zlib.error) as error:
        raise UserError(f"Cannot read {path} ({brief(error)}).") from None


def _is_keyed_by_id(path: Path) -> bool:
    if not (path.name.lower().endswith((".json", ".json.gz")) and path.is_file()):
        return False
    head = _read_bytes(path, 4096)
    return _KEYED_BY_ID.match(head.decode(json.detect_encoding(head), errors="ignore")) is not None


def _from_row(origin: str, row: dict[str, Any]) -> Conversation:
    name = next((str(row[column]) for column in ID_COLUMNS if row.get(column) not in (None, "")), None)
    origin += f", conversation {name!r}" if name else ""
    turns = next((row[column] for column in MESSAGE_COLUMNS if row.get(column) is not None), None)
    if turns is None:
        raise UserError(f"{origin}: no column named {' or '.join(MESSAGE_COLUMNS)}. It has {', '.join(row):.200}.")
    messages = to_messages(turns, origin)
    is_flagged = any(
        part.get(flag) in (True, "True", "true") for part in (row, *messages) for flag in ("toxic", "redacted")
    )
    if messages[-1]["role"] == "assistant":
        messages.pop()
    language = str(row["language"]) if row.get("language") else None
    conversation = Conversation(name or "", _alternating(messages, origin), language, is_flagged)
    conversation.id = name or conversation.hashes[-1]
    return conversation


def _from_turns(source: str, name: str, turns: Any) -> Conversation:
    origin = f"{source}, conversation {name!r}"
    if not (turns and isinstance(turns, list) and all(isinstance(turn, dict) for turn in turns)):
        raise UserError(f"{origin}: it must be a list of {{turn_index, messages}}, not {turns!r:.80}.")
    indices = [turn.get("turn_index") for turn in turns]
    if any(type(index) is not int for index in indices) or sorted(indices) != list(range(1, len(turns) + 1)):
        raise UserError(f"{origin}: turn_index must run from 1 to {len(turns)}, and it is {indices!r:.80}.")
    prefixes = {}
    for index, turn in zip(indices, turns, strict=True):
        where = f"{origin}, turn_index {index}"
        prefixes[index] = _alternating(to_messages(turn.get("messages"), where), where)
    conversation = Conversation(name, prefixes[len(turns)])
    for index, prefix in prefixes.items():
        if (len(prefix) + 1) // 2 != index:
            raise UserError(f"{origin}: turn_index {index} must end with the user's message number {index}.")
    for index, prefix in prefixes.items():
        if prefix != conversation.prefix(index):
            raise UserError(f"{origin}: the messages of turn_index {index} are not the beginning of the last turn's.")
    return conversation


def _alternating(messages: list[Message], origin: str) -> list[Message]:
    """Only role and content, once the order is checked."""
    start = int(bool(messages) and messages[0]["role"] == "system")
    for place, message in enumerate(messages[start:]):
        where, wanted = f"{origin}: message {start + place + 1}", "assistant" if place % 2 else "user"
        if message["role"] != wanted:
            raise UserError(f"{where} has the role {message['role']}, where {wanted} is due. The two must alternate.")
        if not message["content"].strip():
            raise UserError(f"{where} is empty. Fill it in, or remove the conversation.")
    if not messages or messages[-1]["role"] != "user":
        raise UserError(f"{origin}: the messages must end with one from the user.")
    return [{"role": message["role"], "content": message["content"]} for message in messages]
