"""The table of goal contexts: flat JSON from `<id>:<turn>` to text.

A file beside it, NAME.meta.json, says which conversations and settings it was made from. A table from elsewhere
has none, and is taken on trust.
"""

import hashlib
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from oneloop.runtime import files
from oneloop.runtime.errors import UserError
from oneloop.tasks.goals.conversations import Conversation, read_json_object, some

VERSION = 1


class ContextTable:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        self.contexts: dict[tuple[str, int], str] = {}
        stored = read_json_object(self.path)
        for key, text in stored.items():
            name, colon, turn = key.rpartition(":")
            if not (colon and turn.isdecimal() and len(turn) < 10 and isinstance(text, str)):
                raise UserError(f'{path}: an entry is "<id>:<turn>" with text, and {key!r:.80} holds {text!r:.40}.')
            self.contexts[name, int(turn)] = text
        self.hashes: dict[str, list[str]] | None = None
        if (meta_path := _meta_path(self.path)).exists():
            meta = read_json_object(meta_path)
            if meta.get("version") != VERSION:
                raise UserError(f"{meta_path} has format {meta.get('version')!r}, and this oneloop reads {VERSION}.")
            if meta.get("table") != _digest(stored):
                raise UserError(
                    f"{path} is not the table that {meta_path.name} describes. Run `goal_contexts.py merge` again. "
                    f"If you edited the table, remove {meta_path.name}."
                )
            self.hashes = meta["prefix_hashes"]

    def covered(self, conversations: Sequence[Conversation], may_drop: bool) -> list[Conversation]:
        """Those that have a context for every turn. Refuses contexts that were made from other messages."""
        kept, missing = [], []
        for conversation in conversations:
            then = (self.hashes or {}).get(conversation.id, [])
            for turn, stored, now in zip(conversation.turns, then, conversation.hashes, strict=False):
                if stored != now:
                    raise UserError(
                        f"{self.path} was made from other conversations: {conversation.origin(turn)} read "
                        "differently then. Precompute the contexts again, into another output_dir."
                    )
            if gaps := [turn for turn in conversation.turns if (conversation.id, turn) not in self.contexts]:
                missing.append(f"{conversation.id}:{gaps[0]}")
            else:
                kept.append(conversation)
        if missing and not (may_drop and kept):
            raise UserError(
                f"{self.path} lacks contexts for {len(missing):,} of {len(conversations):,} conversations: "
                f"{some(missing)}.\nRun `goal_contexts.py precompute` for them"
                + (", or set task.missing_contexts=drop." if kept else ".")
            )
        return kept


def check_may_write(path: Path) -> None:
    """A table from elsewhere has no file beside it that describes it, and is never replaced."""
    meta_path = _meta_path(path)
    if meta_path.exists() and "prefix_hashes" in read_json_object(meta_path):
        return
    for file in filter(Path.exists, (path, meta_path)):
        raise UserError(f"output_dir: this step did not write {file}, and would replace it. Move that away.")


def write_table(
    path: Path, contexts: Mapping[str, Sequence[str]], hashes: Mapping[str, Sequence[str]], settings: Mapping[str, Any]
) -> None:
    """`contexts` and `hashes` hold, by id, an entry for each turn."""
    table = {f"{name}:{turn}": text for name in sorted(contexts) for turn, text in enumerate(contexts[name], 1)}
    meta = {"version": VERSION, "table": _digest(table), "settings": settings, "prefix_hashes": hashes}
    files.write_text(_meta_path(path), json.dumps(meta, sort_keys=True) + "\n")  # first, so no table is left without
    files.write_text(path, json.dumps(table, indent=0) + "\n")


def _meta_path(path: Path) -> Path:
    return path.with_name(path.name.removesuffix(".gz").removesuffix(".json") + ".meta.json")


def _digest(table: Mapping[str, str]) -> str:
    return hashlib.sha256(json.dumps(table, sort_keys=True).encode()).hexdigest()
