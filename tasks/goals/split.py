"""The `prepare` step: filter conversations, and hold out whole ones."""

import random
from collections import Counter

from oneloop.runtime import files, ranks
from oneloop.runtime.errors import UserError
from oneloop.runtime.folder import lock
from oneloop.tasks.goals.conversations import MAX_NAMED, Conversation, keyed_by_id, read_conversations, scan
from oneloop.tasks.goals.settings import GoalsConfig, PrepareConfig

SPLITS = ("train", "eval", "test")


def prepare(config: GoalsConfig) -> None:
    options = config.prepare
    if not options.source:
        raise UserError("prepare.source: required. Name the file or data set of conversations.")
    kept, dropped = _filtered(options.source, options)
    reasons = ", ".join(f"{count:,} {reason}" for reason, count in dropped.most_common())
    ranks.print0(f"Kept {len(kept):,} conversations. Left out: {reasons or 'none'}.")
    held_out = options.eval_conversations + options.test_conversations
    if held_out >= len(kept):
        raise UserError(
            f"prepare.eval_conversations: with test_conversations it holds out {held_out}, and only {len(kept)} "
            "conversations passed the filters. Hold out fewer, or loosen the filters."
        )
    kept.sort(key=lambda conversation: conversation.id)
    random.Random(config.seed).shuffle(kept)
    parts = (kept[held_out:], kept[: options.eval_conversations], kept[options.eval_conversations : held_out])
    splits = {config.split_file(name): part for name, part in zip(SPLITS, parts, strict=True)}
    texts = {path: keyed_by_id(part) for path, part in splits.items()}

    with lock(config.folder):
        for path, text in texts.items():  # a model may have been trained on the split that is there
            if path.exists() and path.read_bytes() != text.encode():
                raise UserError(f"{path} holds another split. Choose another output_dir, or remove that folder.")
        for path, part in reversed(splits.items()):  # train.json last: it shows that the step is done
            if part:
                files.write_text(path, texts[path])
                ranks.print0(f"{path}: {len(part):,} conversations, {sum(len(c.turns) for c in part):,} turns")


def prepared(config: GoalsConfig) -> list[Conversation]:
    """The conversations of all splits, sorted by id."""
    if not config.split_file("train").exists():
        raise UserError(f"output_dir: {config.folder} has no train.json. Run `goal_contexts.py prepare` first.")
    by_id: dict[str, Conversation] = {}
    for path in filter(lambda path: path.exists(), map(config.split_file, SPLITS)):
        for conversation in read_conversations(str(path)):
            if by_id.setdefault(conversation.id, conversation) is not conversation:
                raise UserError(f"{path}: conversation {conversation.id!r} is in another split too. Remove one.")
    return [by_id[name] for name in sorted(by_id)]


def _filtered(source: str, options: PrepareConfig) -> tuple[list[Conversation], Counter[str]]:
    kept: dict[str, Conversation] = {}
    ends: set[str] = set()
    dropped: Counter[str] = Counter()

    def on_malformed(error: UserError) -> None:
        if options.malformed == "error":
            raise UserError(f"{error}\nSet prepare.malformed=drop to leave such conversations out.") from None
        dropped["malformed"] += 1
        if dropped["malformed"] <= MAX_NAMED:
            ranks.print0(f"note: dropped {error}")

    for conversation in scan(source, on_malformed, held=False):
        if reason := _objection(conversation, options) or (conversation.hashes[-1] in ends and "repeated"):
            dropped[reason] += 1
        elif conversation.id in kept:
            on_malformed(UserError(f"{source}: two different conversations have the id {conversation.id!r}."))
        else:
            kept[conversation.id] = conversation
            ends.add(conversation.hashes[-1])
            if len(kept) == options.max_conversations:
                break
    # Logs often hold one conversation at several lengths, which must not land on both sides of the split.
    continued = {prefix for conversation in kept.values() for prefix in conversation.hashes[:-1]}
    whole = [conversation for conversation in kept.values() if conversation.hashes[-1] not in continued]
    return whole, dropped + Counter({"that another continues": len(kept) - len(whole)})


def _objection(conversation: Conversation, options: PrepareConfig) -> str | None:
    if options.language and (conversation.language or options.language).casefold() != options.language.casefold():
        return "in another language"
    if conversation.is_flagged and not options.keep_flagged:
        return "toxic or redacted"
    if len(conversation.turns) < options.min_turns:
        return "with too few turns"
    if options.max_characters and sum(len(m["content"]) for m in conversation.messages) > options.max_characters:
        return "too long"
    return None
