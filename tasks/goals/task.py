"""Real conversations, each chopped at one of its user turns. The teacher is shown that turn's goal context."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal

from oneloop.data.files.sources import DataSource
from oneloop.data.task import Split, Task
from oneloop.records import Example, Prompt
from oneloop.runtime import ranks
from oneloop.runtime.errors import UserError
from oneloop.runtime.ranks import derive_seed
from oneloop.settings.paths import InputFile
from oneloop.settings.schema import Config as RunConfig
from oneloop.settings.schema import TaskConfig
from oneloop.tasks.goals.context_table import ContextTable
from oneloop.tasks.goals.conversations import Conversation, read_conversations, shared, some


class ConversationsConfig(TaskConfig):
    train_file: DataSource
    """Conversations, such as the `train.json` of `goal_contexts.py prepare`."""
    eval_file: DataSource | None = None
    """Held-out conversations, each chopped at one fixed turn. Unset: no evaluation."""
    contexts_file: InputFile | None = None
    """The table of goal contexts, for `objective.context: goals`."""
    missing_contexts: Literal["error", "drop"] = "error"
    """What to do at start-up with a conversation that the table does not cover."""


class ConversationsTask(Task):
    Config = ConversationsConfig
    config: ConversationsConfig

    def __init__(self, config: ConversationsConfig, seed: int) -> None:
        super().__init__(config, seed)
        self.splits: dict[Split, list[Conversation]] = {
            "train": read_conversations(config.train_file),
            "eval": read_conversations(config.eval_file) if config.eval_file else [],
        }
        if both := shared(self.splits["eval"], self.splits["train"]):
            raise UserError(
                f"task.eval_file: task.train_file also holds {some(both)}, by id or by content. "
                "`goal_contexts.py prepare` holds out whole conversations."
            )
        self.table = ContextTable(config.contexts_file) if config.contexts_file else None
        self.usable: dict[str, tuple[Conversation, list[int]]] = {}  # by id, with the turns that fit

    def prepare(self, run: RunConfig, fits: Callable[[Prompt], bool]) -> None:
        if self.table and self.table.hashes is None:
            ranks.print0_once(f"note: {self.table.path} has no .meta.json, so only its keys can be checked.")
        for split, conversations in self.splits.items():
            if conversations:
                self._choose_turns(self._covered(conversations, split), fits, split)

    def examples(self, split: Split) -> Sequence[Example]:
        return [self._chop(c.id, 0 if split == "train" else "eval") for c in self.splits[split] if c.id in self.usable]

    def contents_by_key(self) -> Mapping[str, Iterable[Any]]:
        contexts = sorted(self.table.contexts.items()) if self.table else []
        return {"train_file": self.splits["train"], "eval_file": self.splits["eval"], "contexts_file": contexts}

    def in_epoch(self, example: Example, epoch: int) -> Example:
        return self._chop(example.info["conversation"], epoch)

    def _chop(self, name: str, epoch: int | str) -> Example:
        conversation, turns = self.usable[name]
        turn = turns[derive_seed(self.seed, "chop", epoch, name) % len(turns)]
        return Example(
            conversation.prefix(turn),
            info={"conversation": name, "turn": turn},
            origin=conversation.origin(turn),
            goals=self.table.contexts[name, turn] if self.table else None,
        )

    def _covered(self, conversations: list[Conversation], split: Split) -> list[Conversation]:
        if not self.table:
            return conversations
        kept = self.table.covered(conversations, may_drop=self.config.missing_contexts == "drop")
        if dropped := len(conversations) - len(kept):
            ranks.print0_once(f"note: dropped {dropped} conversations of task.{split}_file that the table lacks.")
        if blank := [f"{c.id}:{turn}" for c in kept for turn in c.turns if not self.table.contexts[c.id, turn].strip()]:
            ranks.print0_once(f"note: the context is empty for {some(blank)}, where the teacher sees the plain prompt.")
        return kept

    def _choose_turns(self, conversations: list[Conversation], fits: Callable[[Prompt], bool], split: Split) -> None:
        """Collective."""

        def turn_fits(conversation: Conversation, turn: int) -> bool:
            try:
                return fits(conversation.prefix(turn))
            except UserError as error:
                raise UserError(f"{conversation.origin(turn)}: {error}") from None

        fitting = ranks.unshard([[t for t in c.turns if turn_fits(c, t)] for c in ranks.shard(conversations)])
        self.usable |= {c.id: (c, turns) for c, turns in zip(conversations, fitting, strict=True) if turns}
        dropped = [c.id for c in conversations if c.id not in self.usable]
        if len(dropped) == len(conversations):
            raise UserError(
                f"task.{split}_file: no turn of {some(dropped)} is within the prompt limit. "
                "Raise rollout.max_prompt_tokens."
            )
        total = sum(len(c.turns) for c in conversations)
        if over := total - sum(map(len, fitting)):
            ranks.print0_once(
                f"note: {over} of {total} turns in task.{split}_file are over the prompt limit, and are never drawn."
                + (f" That drops {some(dropped)}." if dropped else "")
            )
