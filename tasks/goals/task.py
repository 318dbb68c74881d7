"""The `conversations` task: reply to a real conversation that is cut off at one of its user turns."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

from oneloop.data.files.sources import DataSource
from oneloop.data.task import Split, Task
from oneloop.records import Example, Prompt
from oneloop.runtime import ranks
from oneloop.runtime.errors import UserError, prefix_errors_with
from oneloop.runtime.ranks import derive_seed
from oneloop.settings.paths import InputFile
from oneloop.settings.schema import Config as RunConfig
from oneloop.settings.schema import TaskConfig
from oneloop.tasks.goals.context_table import ContextTable
from oneloop.tasks.goals.conversations import Conversation, overlapping_ids, quote_first_few, read_conversations


class ConversationsConfig(TaskConfig):
    """The keys of the `task` section for `conversations`."""

    train_file: DataSource
    """The training conversations, such as the `train.json` that `goal_contexts.py prepare` writes."""
    eval_file: DataSource | None = None
    """The held-out conversations, each of which is cut off at one fixed turn. If unset, there is no evaluation."""
    contexts_file: InputFile | None = None
    """The table of goal contexts, which `objective.context: goals` shows to the teacher."""
    missing_contexts: Literal["error", "drop"] = "error"
    """What to do at start-up with a conversation for which the table lacks a context."""


class _UsableConversation(NamedTuple):
    """A conversation with those of its turns whose prompts are within the token limit."""

    conversation: Conversation
    turns: list[int]


class ConversationsTask(Task):
    """Makes one example of each conversation, cut off at a random user turn, with that turn's goal context.

    The task has no reward. It is meant for self-distillation, in which only the teacher sees the goal context.
    """

    Config = ConversationsConfig
    config: ConversationsConfig

    def __init__(self, config: ConversationsConfig, seed: int) -> None:
        """Read the training and evaluation conversations, and any file of inferred user goals.

        This raises if the two splits share a conversation, by id or by content.
        """
        super().__init__(config, seed)
        self.splits: dict[Split, list[Conversation]] = {
            "train": read_conversations(config.train_file),
            "eval": read_conversations(config.eval_file) if config.eval_file else [],
        }
        in_both = overlapping_ids(self.splits["eval"], self.splits["train"])
        if in_both:
            raise UserError(
                f"task.eval_file: task.train_file also holds {quote_first_few(in_both)}, by id or by content. "
                "`goal_contexts.py prepare` holds out whole conversations."
            )
        self.table = ContextTable(config.contexts_file) if config.contexts_file else None
        self.usable_by_id: dict[str, _UsableConversation] = {}

    def prepare(self, run: RunConfig, fits: Callable[[Prompt], bool]) -> None:
        """Record which user turns of each conversation fit the prompt limit, as `fits` says. All ranks must call this.

        If there is a file of inferred user goals, a conversation that it does not cover raises or is dropped, as
        `missing_contexts` says. Notes are printed on what is left out.
        """
        if self.table and self.table.hashes is None:
            ranks.print0_once(f"note: {self.table.path} has no .meta.json, so only its keys can be checked.")
        for split, conversations in self.splits.items():
            if conversations:
                covered = self._select_covered(conversations, split)
                self._record_usable_turns(covered, fits, split)

    def examples(self, split: Split) -> Sequence[Example]:
        """Return an example for each conversation that `prepare` kept: its messages up to a random user turn.

        The turn is fixed for evaluation. For training it is the one drawn for epoch 0, and `in_epoch` draws others.
        """
        epoch: int | str = 0 if split == "train" else "eval"
        ids = [conversation.id for conversation in self.splits[split] if conversation.id in self.usable_by_id]
        return [self._example_at_random_turn(conversation_id, epoch) for conversation_id in ids]

    def contents_by_key(self) -> Mapping[str, Iterable[Any]]:
        """Return the conversations and inferred goals by config key, so a resume can check that they are unchanged."""
        contexts = sorted(self.table.contexts.items()) if self.table else []
        return {"train_file": self.splits["train"], "eval_file": self.splits["eval"], "contexts_file": contexts}

    def in_epoch(self, example: Example, epoch: int) -> Example:
        """Return a new example of the same conversation, cut off at the random user turn drawn for this epoch."""
        return self._example_at_random_turn(example.info["conversation"], epoch)

    def _example_at_random_turn(self, conversation_id: str, epoch: int | str) -> Example:
        """Return an example whose prompt is the conversation up to a random user turn that fits the prompt limit.

        The turn depends only on the seed, the epoch and the id. The example has any goals inferred for that turn.
        """
        conversation, turns = self.usable_by_id[conversation_id]
        turn = turns[derive_seed(self.seed, "chop", epoch, conversation_id) % len(turns)]
        return Example(
            conversation.prefix(turn),
            info={"conversation": conversation_id, "turn": turn},
            origin=conversation.origin(turn),
            goals=self.table.contexts[conversation_id, turn] if self.table else None,
        )

    def _select_covered(self, conversations: list[Conversation], split: Split) -> list[Conversation]:
        """Return the conversations that have inferred user goals for every turn, or all if there is no `contexts_file`.

        Any other conversation raises, unless `missing_contexts` is "drop". Notes are printed on dropped conversations,
        and on turns whose text of goals is blank.
        """
        if not self.table:
            return conversations
        kept = self.table.select_covered(conversations, may_drop=self.config.missing_contexts == "drop")
        dropped = len(conversations) - len(kept)
        if dropped:
            ranks.print0_once(f"note: dropped {dropped} conversations of task.{split}_file that the table lacks.")
        blank_keys = [
            f"{conversation.id}:{turn}"
            for conversation in kept
            for turn in conversation.turns
            if not self.table.contexts[conversation.id, turn].strip()
        ]
        if blank_keys:
            ranks.print0_once(
                f"note: the context is empty for {quote_first_few(blank_keys)}, "
                "where the teacher sees the plain prompt."
            )
        return kept

    def _record_usable_turns(
        self, conversations: list[Conversation], fits: Callable[[Prompt], bool], split: Split
    ) -> None:
        """Store in `usable_by_id` each conversation with its user turns that fit the prompt limit, if it has any.

        This prints how many turns are too long, and raises if all are. All ranks must call this: each checks a share of
        the conversations, and the results are all-gathered.
        """
        local_turns = [_turns_that_fit(conversation, fits) for conversation in ranks.shard(conversations)]
        fitting_turns = ranks.unshard(local_turns)
        for conversation, turns in zip(conversations, fitting_turns, strict=True):
            if turns:
                self.usable_by_id[conversation.id] = _UsableConversation(conversation, turns)
        dropped_ids = [conversation.id for conversation in conversations if conversation.id not in self.usable_by_id]
        if len(dropped_ids) == len(conversations):
            raise UserError(
                f"task.{split}_file: no turn of {quote_first_few(dropped_ids)} is within the prompt limit. "
                "Raise rollout.max_prompt_tokens."
            )
        num_turns = sum(len(conversation.turns) for conversation in conversations)
        num_too_long = num_turns - sum(map(len, fitting_turns))
        if num_too_long:
            note = (
                f"note: {num_too_long} of {num_turns} turns in task.{split}_file are over the prompt limit, "
                "and are never drawn."
            )
            if dropped_ids:
                note += f" That drops {quote_first_few(dropped_ids)}."
            ranks.print0_once(note)


def _turns_that_fit(conversation: Conversation, fits: Callable[[Prompt], bool]) -> list[int]:
    """Return the numbers of the conversation's turns whose prompts are within the token limit."""
    turns = []
    for turn in conversation.turns:
        with prefix_errors_with(conversation.origin(turn)):
            if fits(conversation.prefix(turn)):
                turns.append(turn)
    return turns
