"""Read conversations in the formats of WildChat, OpenAI and ShareGPT, and read and write turns keyed by id.

The last format is one JSON object that maps each conversation's id to a list of `{turn_index, messages}`.
"""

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
from oneloop.data.files.sources import apply_slice, read_rows, split_slice
from oneloop.data.files.text_lines import unzipped
from oneloop.data.messages import to_messages
from oneloop.records import Message
from oneloop.runtime.errors import UserError, summarize_error

ID_COLUMNS = ("conversation_hash", "id", "conversation_id")
MESSAGE_COLUMNS = ("conversation", "messages", "conversations")
MAX_NAMED = 5  # A message names at most this many conversations.
_KEYED_BY_ID = re.compile(r'\s*\{\s*"(?:[^"\\]|\\.)*"\s*:\s*\[\s*\{\s*"(?:turn_index|messages)"')


@dataclass
class Conversation:
    """A chat that has an optional system message, then alternates user and assistant, and ends with the user.

    Each user message is one turn, and turns count from 1. A resume's checksum includes the names of these fields.
    """

    id: str
    messages: list[Message]
    language: str | None = None
    is_flagged: bool = False  # whether the data marks it as toxic or redacted

    @property
    def turns(self) -> range:
        """The numbers of the turns, from 1 to the number of user messages."""
        return range(1, (len(self.messages) + 1) // 2 + 1)

    def prefix(self, turn: int) -> list[Message]:
        """Return the messages up to and including the user's message number `turn`, counted from 1."""
        later_turns = len(self.turns) - turn
        return self.messages[: len(self.messages) - 2 * later_turns]

    def origin(self, turn: int) -> str:
        """Return a label for error messages, such as `conversation 'abc', turn 2`."""
        return f"conversation {self.id!r}, turn {turn}"

    @functools.cached_property
    def hashes(self) -> list[str]:
        """For each turn, a hash of the messages up to and including the user's message in that turn."""
        running = hashlib.blake2b(digest_size=12)
        hashes = []
        for message in self.messages:
            running.update(json.dumps([message["role"], message["content"]]).encode())
            if message["role"] == "user":
                hashes.append(running.hexdigest())
        return hashes


def iter_conversations(
    source: str, on_malformed: Callable[[UserError], None] | None = None, keeps_all: bool = True
) -> Iterator[Conversation]:
    """Yield each conversation of a file or data set: WildChat, OpenAI or ShareGPT rows, or JSON keyed by id.

    A malformed conversation raises. If `on_malformed` is given, it is called with the error instead, and the
    conversation is skipped. `keeps_all` says that the caller keeps every conversation, so the rows must fit in memory
    together.
    """
    parse: Callable[[Any, Any], Conversation]
    entries: Iterable[tuple[str, Any]]
    file, bounds = split_slice(source)
    if _is_keyed_by_id(Path(file)):
        entries = apply_slice(bounds, read_json_object(Path(file)).items)
        parse = functools.partial(_from_turns, file)
    else:
        entries = read_rows(source, (*MESSAGE_COLUMNS, *ID_COLUMNS), keeps_all)
        parse = _from_row
    for name, entry in entries:
        try:
            yield parse(name, entry)
        except UserError as error:
            if on_malformed is None:
                raise
            on_malformed(error)


def read_conversations(source: str) -> list[Conversation]:
    """Return all conversations of a file or data set. There must be at least one, and their ids must differ."""
    conversations = list(iter_conversations(source))
    if not conversations:
        raise UserError(f"{source} holds no conversation.")
    id_counts = Counter(conversation.id for conversation in conversations)
    repeated = [conversation_id for conversation_id, count in id_counts.items() if count > 1]
    if repeated:
        raise UserError(f"{source}: several conversations have the id {quote_first_few(repeated)}. Give each its own.")
    return conversations


def to_json_keyed_by_id(conversations: Iterable[Conversation]) -> str:
    """Return JSON text that maps each conversation's id to a list with one `{turn_index, messages}` per user message.

    `turn_index` counts from 1. `messages` is the whole conversation up to and including that user message, so each
    entry repeats the messages of the entry before it.
    """
    turns_by_id = {
        conversation.id: [{"turn_index": turn, "messages": conversation.prefix(turn)} for turn in conversation.turns]
        for conversation in conversations
    }
    return json.dumps(turns_by_id, ensure_ascii=False) + "\n"


def overlapping_ids(conversations: Sequence[Conversation], others: Sequence[Conversation]) -> list[str]:
    """Return the ids of the conversations that overlap with any of `others`.

    Two conversations overlap if they have the same id or the same messages, or if one is the beginning of the other.
    """
    other_ids = {other.id for other in others}
    other_full_hashes = {other.hashes[-1] for other in others}
    other_prefix_hashes = {prefix_hash for other in others for prefix_hash in other.hashes}
    overlapping = []
    for conversation in conversations:
        begins_another = conversation.hashes[-1] in other_prefix_hashes
        continues_another = not other_full_hashes.isdisjoint(conversation.hashes)
        if conversation.id in other_ids or begins_another or continues_another:
            overlapping.append(conversation.id)
    return overlapping


def quote_first_few(names: Sequence[str]) -> str:
    """Return the first few names in quotes, and how many more there are, for use in a message."""
    more = f" and {len(names) - MAX_NAMED:,} more" if len(names) > MAX_NAMED else ""
    return ", ".join(map(repr, names[:MAX_NAMED])) + more


def read_json_object(path: Path) -> dict[str, Any]:
    """Read a file, gzipped or not, that holds one JSON object. Anything else raises, and so does a repeated key."""
    try:
        value = json.loads(_read_bytes(path), object_pairs_hook=unique_keys)
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is not one JSON object ({summarize_error(error)}).") from None
    if not isinstance(value, dict):
        raise UserError(f"{path} is not one JSON object.")
    return value


def _read_bytes(path: Path, size: int = -1) -> bytes:
    """Return the first `size` bytes of a file after any gzip decompression, or all for -1. Errors become UserError."""
    try:
        with path.open("rb") as file:
            return unzipped(file).read(size)
    except (OSError, EOFError, zlib.error) as error:
        raise UserError(f"Cannot read {path} ({summarize_error(error)}).") from None


def _is_keyed_by_id(path: Path) -> bool:
    """Return whether the path is a .json or .json.gz file that starts like `{"<id>": [{"turn_index" or "messages"`.

    That is the format that maps each conversation's id to a list of its turns. Only the first 4 KiB are read.
    """
    if not (path.name.lower().endswith((".json", ".json.gz")) and path.is_file()):
        return False
    head = _read_bytes(path, 4096)
    return _KEYED_BY_ID.match(head.decode(json.detect_encoding(head), errors="ignore")) is not None


def _from_row(origin: str, row: dict[str, Any]) -> Conversation:
    """Build a conversation from a WildChat, OpenAI or ShareGPT row, leaving out a final assistant message.

    The conversation records the row's language, and whether it is marked toxic or redacted. Without an id, the hash of
    the messages serves as one. A malformed row raises an error that starts with `origin`.
    """
    ids = [str(row[column]) for column in ID_COLUMNS if row.get(column) not in (None, "")]
    row_id = ids[0] if ids else ""
    if row_id:
        origin += f", conversation {row_id!r}"
    message_lists = [row[column] for column in MESSAGE_COLUMNS if row.get(column) is not None]
    if not message_lists:
        raise UserError(f"{origin}: no column named {' or '.join(MESSAGE_COLUMNS)}. It has {', '.join(row):.200}.")
    messages = to_messages(message_lists[0], origin)
    is_flagged = any(
        part.get(flag) in (True, "True", "true") for part in (row, *messages) for flag in ("toxic", "redacted")
    )
    if messages[-1]["role"] == "assistant":
        messages.pop()
    language = str(row["language"]) if row.get("language") else None
    conversation = Conversation(row_id, _checked_messages(messages, origin), language, is_flagged)
    if not row_id:
        conversation.id = conversation.hashes[-1]
    return conversation


def _from_turns(source: str, conversation_id: str, turns: Any) -> Conversation:
    """Build a conversation from a list of `{turn_index, messages}`, each with all messages up to that user message.

    This raises unless the indices run from 1 without gaps, and each entry's messages are the matching prefix of the
    last turn's. `source` names the file in errors.
    """
    origin = f"{source}, conversation {conversation_id!r}"
    if not (turns and isinstance(turns, list) and all(isinstance(turn, dict) for turn in turns)):
        raise UserError(f"{origin}: it must be a list of {{turn_index, messages}}, not {turns!r:.80}.")
    indices = [turn.get("turn_index") for turn in turns]
    if any(type(index) is not int for index in indices) or sorted(indices) != list(range(1, len(turns) + 1)):
        raise UserError(f"{origin}: turn_index must run from 1 to {len(turns)}, and it is {indices!r:.80}.")
    prefixes = {}
    for index, turn in zip(indices, turns, strict=True):
        turn_origin = f"{origin}, turn_index {index}"
        prefixes[index] = _checked_messages(to_messages(turn.get("messages"), turn_origin), turn_origin)
    conversation = Conversation(conversation_id, prefixes[len(turns)])
    for index, prefix in prefixes.items():
        user_messages = (len(prefix) + 1) // 2
        if user_messages != index:
            raise UserError(f"{origin}: turn_index {index} must end with the user's message number {index}.")
    for index, prefix in prefixes.items():
        if prefix != conversation.prefix(index):
            raise UserError(f"{origin}: the messages of turn_index {index} are not the beginning of the last turn's.")
    return conversation


def _checked_messages(messages: list[Message], origin: str) -> list[Message]:
    """Return copies of the messages with only role and content, after checking that they form a valid chat.

    After an optional system message, user and assistant must alternate, starting and ending with the user, and none of
    their messages may be blank. Otherwise this raises an error that starts with `origin`.
    """
    start = 1 if messages and messages[0]["role"] == "system" else 0
    for index, message in enumerate(messages[start:]):
        where = f"{origin}: message {start + index + 1}"
        expected = "assistant" if index % 2 else "user"
        if message["role"] != expected:
            raise UserError(f"{where} has the role {message['role']}, where {expected} is due. The two must alternate.")
        if not message["content"].strip():
            raise UserError(f"{where} is empty. Fill it in, or remove the conversation.")
    if not messages or messages[-1]["role"] != "user":
        raise UserError(f"{origin}: the messages must end with one from the user.")
    return [{"role": message["role"], "content": message["content"]} for message in messages]
