"""What the shards of `precompute` have finished, and the `merge` step, which makes one table of it."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from oneloop.runtime import ranks
from oneloop.runtime.errors import UserError
from oneloop.runtime.logs.json_text import plain_data
from oneloop.settings.load import flatten
from oneloop.tasks.goals.context_table import check_may_write, write_table
from oneloop.tasks.goals.conversations import Conversation, some
from oneloop.tasks.goals.journal import Record, read_journal
from oneloop.tasks.goals.settings import GoalsConfig
from oneloop.tasks.goals.split import prepared

JOURNAL = "contexts.jsonl"  # a record of settings from each start, and one for each finished conversation
ShardSettings = dict[str, Any]


def shard_folder(config: GoalsConfig) -> Path:
    return config.folder / "shards" / f"{config.precompute.shard_index}-of-{config.precompute.num_shards}"


def finished(
    config: GoalsConfig, conversations: Sequence[Conversation], settings: ShardSettings | None = None
) -> tuple[dict[str, Record], ShardSettings]:
    """The records of all shards by id, and the settings that they share. So the number of shards may change."""
    by_id = {conversation.id: conversation for conversation in conversations}
    records: dict[str, Record] = {}
    for path in sorted(config.folder.glob(f"shards/*/{JOURNAL}")):
        stored: ShardSettings = {}
        for record in read_journal(path):
            if "settings" in record:
                stored = record["settings"]
            elif conversation := by_id.get(record["id"]):
                settings = settings or stored
                _check(path, record, conversation, stored, settings)
                records.setdefault(conversation.id, record)
    return records, settings or {}


def merge(config: GoalsConfig) -> None:
    check_may_write(config.table_file)
    conversations = prepared(config)
    records, settings = finished(config, conversations)
    if records:
        publish(config, records, settings)
    if missing := [conversation.id for conversation in conversations if conversation.id not in records]:
        raise UserError(
            f"No shard has finished {len(missing):,} of the {len(conversations):,} conversations: {some(missing)}.\n"
            "Run `goal_contexts.py precompute` for every shard, then merge again."
        )


def publish(config: GoalsConfig, records: dict[str, Record], settings: ShardSettings) -> None:
    contexts = {name: record["contexts"] for name, record in records.items()}
    write_table(config.table_file, contexts, {name: record["hashes"] for name, record in records.items()}, settings)
    turns = sum(map(len, contexts.values()))
    ranks.print0(f"{config.table_file}: contexts for {turns:,} turns of {len(contexts):,} conversations")


def _check(
    path: Path, record: Record, conversation: Conversation, stored: ShardSettings, settings: ShardSettings
) -> None:
    way_out = f"Choose another output_dir, or remove {path.parents[1]} to start over."
    then, now = flatten(plain_data(stored)), flatten(plain_data(settings))  # An earlier release saved secrets.
    if then != now:
        changes = [
            f"  {key}: {then.get(key)!r:.100} there, {now.get(key)!r:.100} here"
            for key in sorted(then.keys() | now.keys())
            if then.get(key) != now.get(key)
        ]
        lines = [f"{path} holds conversation {conversation.id!r} from other settings:", *changes[:4], way_out]
        raise UserError("\n".join(lines))
    if record["hashes"] != conversation.hashes:
        raise UserError(f"{path} was made from other conversations: {conversation.id!r} has changed since. {way_out}")
