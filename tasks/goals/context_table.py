"""Read and write the table of goal contexts, which is one JSON object from `<id>:<turn>` to text.

A file beside the table, NAME.meta.json, says which conversations and settings the table was made from. A table that
another program wrote has no such file, and is taken on trust.
"""

import hashlib
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from oneloop.runtime import files
from oneloop.runtime.errors import UserError
from oneloop.tasks.goals.conversations import Conversation, quote_first_few, read_json_object

VERSION = 1


class ContextTable:
    """A table of goal contexts that was read from a file.

    `contexts` maps a conversation's id and a turn to the text. `hashes` maps an id to the `Conversation.hashes` of the
    messages that the contexts were made from. `hashes` is None if the table has no .meta.json.
    """

    def __init__(self, path: str | Path) -> None:
        """Read a JSON file that maps `<conversation id>:<turn>` to notes on the user's goals. Raise if it is malformed.

        If a .meta.json is beside the file, its version and checksum must match, and its hashes of the conversations'
        messages are loaded into `hashes`.
        """
        self.path = Path(path)
        self.contexts: dict[tuple[str, int], str] = {}
        stored = read_json_object(self.path)
        for key, text in stored.items():
            conversation_id, colon, turn = key.rpartition(":")
            if not (colon and turn.isdecimal() and len(turn) < 10 and isinstance(text, str)):
                raise UserError(f'{path}: an entry is "<id>:<turn>" with text, and {key!r:.80} holds {text!r:.40}.')
            self.contexts[conversation_id, int(turn)] = text
        self.hashes: dict[str, list[str]] | None = None
        meta_path = _meta_path(self.path)
        if meta_path.exists():
            meta = read_json_object(meta_path)
            if meta.get("version") != VERSION:
                raise UserError(f"{meta_path} has format {meta.get('version')!r}, and this oneloop reads {VERSION}.")
            if meta.get("table") != _digest(stored):
                raise UserError(
                    f"{path} is not the table that {meta_path.name} describes. Run `goal_contexts.py merge` again. "
                    f"If you edited the table, remove {meta_path.name}."
                )
            self.hashes = meta["prefix_hashes"]

    def select_covered(self, conversations: Sequence[Conversation], may_drop: bool) -> list[Conversation]:
        """Return the conversations for which this table has notes on the user's goals at every user turn.

        Any other conversation raises, unless `may_drop` is true and at least one is kept. Notes that were inferred from
        different messages than the conversation has always raise.
        """
        kept = []
        missing = []
        for conversation in conversations:
            self._check_messages_unchanged(conversation)
            missing_turns = [turn for turn in conversation.turns if (conversation.id, turn) not in self.contexts]
            if missing_turns:
                missing.append(f"{conversation.id}:{missing_turns[0]}")
            else:
                kept.append(conversation)
        if missing and not (may_drop and kept):
            other_way_out = ", or set task.missing_contexts=drop" if kept else ""
            raise UserError(
                f"{self.path} lacks contexts for {len(missing):,} of {len(conversations):,} conversations: "
                f"{quote_first_few(missing)}.\nRun `goal_contexts.py precompute` for them{other_way_out}."
            )
        return kept

    def _check_messages_unchanged(self, conversation: Conversation) -> None:
        """Raise if the conversation's messages differ, by hash, from those from which its user's goals were inferred.

        Turns without a stored hash are not checked.
        """
        stored_hashes = (self.hashes or {}).get(conversation.id, [])
        for turn, stored, current in zip(conversation.turns, stored_hashes, conversation.hashes, strict=False):
            if stored != current:
                raise UserError(
                    f"{self.path} was made from other conversations: {conversation.origin(turn)} has "
                    "changed since. Precompute the contexts again, into another output_dir."
                )


def check_may_write(path: Path) -> None:
    """Raise if the table of inferred goals at `path`, or its .meta.json, exists and was not written by this program.

    The files count as this program's if the .meta.json has the key `prefix_hashes`.
    """
    meta_path = _meta_path(path)
    if meta_path.exists() and "prefix_hashes" in read_json_object(meta_path):
        return
    for file in (path, meta_path):
        if file.exists():
            raise UserError(f"output_dir: this step did not write {file}, and would replace it. Move that away.")


def write_table(
    path: Path, contexts: Mapping[str, Sequence[str]], hashes: Mapping[str, Sequence[str]], settings: Mapping[str, Any]
) -> None:
    """Write a JSON file that maps `<conversation id>:<turn>` to notes on the user's goals, and a .meta.json beside it.

    `contexts` has each conversation's notes by id, one text per turn, and `hashes` the matching hashes of its messages.
    The .meta.json holds `hashes`, `settings` and a checksum of the table.
    """
    table = {}
    for conversation_id in sorted(contexts):
        for turn, text in enumerate(contexts[conversation_id], 1):
            table[f"{conversation_id}:{turn}"] = text
    meta = {"version": VERSION, "table": _digest(table), "settings": settings, "prefix_hashes": hashes}
    # The .meta.json is written first, so that an interruption never leaves a table without one.
    files.write_text(_meta_path(path), json.dumps(meta, sort_keys=True) + "\n")
    files.write_text(path, json.dumps(table, indent=0) + "\n")


def _meta_path(path: Path) -> Path:
    """Return the path of the .meta.json that describes the table at `path`."""
    return path.with_name(path.name.removesuffix(".gz").removesuffix(".json") + ".meta.json")


def _digest(table: Mapping[str, str]) -> str:
    """Return a checksum of the table's entries, which does not depend on their order."""
    return hashlib.sha256(json.dumps(table, sort_keys=True).encode()).hexdigest()
