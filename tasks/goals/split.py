"""The `prepare` step: filter conversations, and split them into train, eval and test sets."""

import random
from collections import Counter

from oneloop.runtime import files, ranks
from oneloop.runtime.errors import UserError
from oneloop.runtime.folder import lock
from oneloop.tasks.goals.conversations import (
    MAX_NAMED,
    Conversation,
    iter_conversations,
    read_conversations,
    to_json_keyed_by_id,
)
from oneloop.tasks.goals.settings import GoalsConfig, PrepareConfig

SPLITS = ("train", "eval", "test")


def prepare(config: GoalsConfig) -> None:
    """Filter and shuffle the conversations of `prepare.source`, and write train.json, eval.json and test.json.

    Whole conversations are held out, an empty split gets no file, and the counts are printed. This raises if no
    conversation would be left for training, or if one of the files exists with other contents.
    """
    options = config.prepare
    if not options.source:
        raise UserError("prepare.source: required. Name the file or data set of conversations.")
    kept, dropped = _filter_conversations(options.source, options)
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
    splits = {
        config.split_file("train"): kept[held_out:],
        config.split_file("eval"): kept[: options.eval_conversations],
        config.split_file("test"): kept[options.eval_conversations : held_out],
    }
    texts = {path: to_json_keyed_by_id(conversations) for path, conversations in splits.items()}

    with lock(config.folder):
        # A different split is never replaced, since a model may have been trained on it.
        for path, text in texts.items():
            if path.exists() and path.read_bytes() != text.encode():
                raise UserError(f"{path} holds another split. Choose another output_dir, or remove that folder.")
        # train.json is written last, because its presence shows that this step is done.
        for path, conversations in reversed(splits.items()):
            if conversations:
                files.write_text(path, texts[path])
                num_turns = sum(len(conversation.turns) for conversation in conversations)
                ranks.print0(f"{path}: {len(conversations):,} conversations, {num_turns:,} turns")


def read_all_splits(config: GoalsConfig) -> list[Conversation]:
    """Return the conversations of train.json, eval.json and test.json in `output_dir` as one list, sorted by id.

    This raises if train.json is missing, or if an id is in two of the files.
    """
    if not config.split_file("train").exists():
        raise UserError(f"output_dir: {config.folder} has no train.json. Run `goal_contexts.py prepare` first.")
    by_id: dict[str, Conversation] = {}
    for split in SPLITS:
        path = config.split_file(split)
        if not path.exists():
            continue
        for conversation in read_conversations(str(path)):
            if conversation.id in by_id:
                raise UserError(f"{path}: conversation {conversation.id!r} is in another split too. Remove one.")
            by_id[conversation.id] = conversation
    return [by_id[conversation_id] for conversation_id in sorted(by_id)]


def _filter_conversations(source: str, options: PrepareConfig) -> tuple[list[Conversation], Counter[str]]:
    """Read a source, and return the conversations that pass the filters and a count of the others by reason.

    Duplicates are dropped too, and so is a conversation that is the beginning of a longer one. A malformed conversation
    or a reused id raises, unless `options.malformed` is "drop". Reading stops once `max_conversations` have passed.
    """
    kept: dict[str, Conversation] = {}
    kept_hashes: set[str] = set()
    dropped: Counter[str] = Counter()

    def on_malformed(error: UserError) -> None:
        """Raise a malformed conversation's error, or if those are to be dropped, count it and print the first few."""
        if options.malformed == "error":
            raise UserError(f"{error}\nSet prepare.malformed=drop to leave such conversations out.") from None
        dropped["malformed"] += 1
        if dropped["malformed"] <= MAX_NAMED:
            ranks.print0(f"note: dropped {error}")

    for conversation in iter_conversations(source, on_malformed, keeps_all=False):
        reason = _reason_to_drop(conversation, options)
        if reason:
            dropped[reason] += 1
        elif conversation.hashes[-1] in kept_hashes:
            dropped["repeated"] += 1
        elif conversation.id in kept:
            on_malformed(UserError(f"{source}: two different conversations have the id {conversation.id!r}."))
        else:
            kept[conversation.id] = conversation
            kept_hashes.add(conversation.hashes[-1])
            if len(kept) == options.max_conversations:
                break
    # Logs often hold one conversation at several lengths, which must not land on both sides of the split. So only the
    # longest is kept.
    continued_hashes = {prefix_hash for conversation in kept.values() for prefix_hash in conversation.hashes[:-1]}
    longest = [conversation for conversation in kept.values() if conversation.hashes[-1] not in continued_hashes]
    if len(longest) < len(kept):
        dropped["that another continues"] = len(kept) - len(longest)
    return longest, dropped


def _reason_to_drop(conversation: Conversation, options: PrepareConfig) -> str | None:
    """Return why a conversation is filtered out, as a short phrase, or None if it is kept.

    The filters, in order, are its language, a toxic or redacted flag, too few turns, and too many characters.
    """
    if options.language and conversation.language and conversation.language.casefold() != options.language.casefold():
        return "in another language"
    if conversation.is_flagged and not options.keep_flagged:
        return "toxic or redacted"
    if len(conversation.turns) < options.min_turns:
        return "with too few turns"
    if options.max_characters:
        num_characters = sum(len(message["content"]) for message in conversation.messages)
        if num_characters > options.max_characters:
            return "too long"
    return None
