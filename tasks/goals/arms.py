"""The turns that are judged, and what each arm's model is shown for them."""

from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from oneloop.data.chat.chat_format import ChatFormat
from oneloop.data.teacher_inputs import teacher_messages
from oneloop.losses.distill.self_distill import SelfDistillConfig
from oneloop.models.hf.model_spec import read_model_spec
from oneloop.records import Message
from oneloop.runtime import ranks
from oneloop.runtime.errors import UserError
from oneloop.runtime.folder import CONFIG, PHASES_AS_RUN, PhaseFolder
from oneloop.runtime.ranks import derive_seed
from oneloop.settings.load import load_run
from oneloop.settings.schema import ModelConfig
from oneloop.tasks.goals.context_table import ContextTable
from oneloop.tasks.goals.conversations import Conversation, read_conversations, shared, some
from oneloop.tasks.goals.rendering import focus_only
from oneloop.tasks.goals.settings import Arm, ChatConfig, GoalsConfig, LocalChatConfig
from oneloop.tasks.goals.task import ConversationsConfig

Writer = Literal["base", "distilled"]


@dataclass
class Item:
    """One turn of a held-out conversation."""

    conversation: Conversation
    turn: int
    context: str
    is_long: bool  # over the run's prompt limit, so of a kind that training never saw

    @property
    def messages(self) -> list[Message]:
        return self.conversation.prefix(self.turn)

    @property
    def origin(self) -> str:
        return self.conversation.origin(self.turn)


def writer_of(arm: Arm) -> Writer:
    return "distilled" if arm.startswith("distilled") else "base"


class Arms:
    """Prompts take their form from the training run's own config, so the `context` arm is the teacher."""

    def __init__(self, config: GoalsConfig, folder: Path) -> None:
        if not (folder / CONFIG).is_file():
            raise UserError(f"judge.run: {folder} has no config.yaml. Name the output_dir of a training run.")
        copies = (folder / PHASES_AS_RUN, PhaseFolder(folder).config_as_run, folder / CONFIG)
        phases = load_run(next(filter(Path.exists, copies))).phases  # A user may have written or edited the last.
        self.config, self.run = config, phases[-1]
        task, objective = self.run.task, self.run.objective
        if not (isinstance(task, ConversationsConfig) and isinstance(objective, SelfDistillConfig)):
            raise UserError(f"judge.run: {folder} was not trained with self_distill on the conversations task.")
        self.task, self.placement, self.template = task, objective.placement, objective.context_template or "{context}"
        self.paths = {"base": Path(phases[0].model.path), "distilled": folder / (self.run.phase or "") / "final"}
        spec = read_model_spec(ModelConfig(path=phases[0].model.path), key="judge.run: model.path")
        self.format = ChatFormat(spec.tokenizer, task, spec.stop_ids)
        self.table = ContextTable(config.table_file)
        self.split = "test" if config.split_file("test").exists() else "eval"
        self.items = self._items(self._held_out())
        self._by_length: dict[int, list[tuple[str, int]]] = defaultdict(list)
        for key, text in sorted(self.table.contexts.items()):
            self._by_length[len(text)].append(key)

    def model(self, writer: Writer) -> ChatConfig:
        if chosen := getattr(self.config.judge, writer):
            return chosen
        if writer == "distilled" and not self.paths[writer].is_dir():
            raise UserError(f"judge.run: there is no {self.paths[writer]}. Finish training, or set judge.distilled.")
        return ChatConfig(local=LocalChatConfig(path=str(self.paths[writer]), precision=self.run.train.precision))

    def prompt(self, arm: Arm, item: Item) -> list[Message]:
        context = self._context(arm, item).strip()
        text = self.template.replace("{context}", context) if context else None
        return teacher_messages(self.format.messages(item.messages), text, self.placement)

    def _context(self, arm: Arm, item: Item) -> str:
        if arm == "placebo":
            return self._placebo(item)
        if arm == "focus":
            if (focus := focus_only(item.context)) is None:
                raise UserError(
                    f"{item.origin}: the context is not laid out as `precompute` does it, so its focus cannot be "
                    "told apart. Take `focus` out of judge.pairs."
                )
            return focus
        return item.context if arm in ("context", "distilled_context") else ""

    def _placebo(self, item: Item) -> str:
        """Of the other conversations' contexts, one that is nearest in length."""
        for length in sorted(self._by_length, key=lambda length: abs(length - len(item.context))):
            others = [self.table.contexts[key] for key in self._by_length[length] if key[0] != item.conversation.id]
            if others := [text for text in others if text != item.context]:
                return others[derive_seed(self.config.seed, "placebo", item.conversation.id, item.turn) % len(others)]
        raise UserError(f"{item.origin}: no other conversation has a different context to serve as a placebo.")

    def _held_out(self) -> list[Conversation]:
        path = self.config.split_file(self.split)
        if not path.exists():
            raise UserError(f"output_dir: {path.parent} has no held-out conversations. Run `prepare` with some.")
        conversations = read_conversations(str(path))
        seen = {"was trained on": self.task.train_file}
        if self.split == "test" and self.task.eval_file:
            seen["was evaluated on"] = self.task.eval_file
        for verb, file in seen.items():
            if both := shared(conversations, read_conversations(file)):
                raise UserError(f"judge.run: it {verb} {some(both)}, which {path} holds too. Judge on fresh ones.")
        kept = self.table.covered(conversations, may_drop=self.task.missing_contexts == "drop")
        if dropped := len(conversations) - len(kept):
            ranks.print0(f"note: dropped {dropped} conversations of {path.name} that the table lacks.")
        return kept

    def _items(self, conversations: list[Conversation]) -> list[Item]:
        """Drawn in a fixed order, so raising `judge.items` only adds to them."""
        options, items = self.config.judge, list[Item]()
        turns = [(conversation, turn) for conversation in conversations for turn in conversation.turns]
        for conversation, turn in sorted(turns, key=lambda t: derive_seed(self.config.seed, "item", t[0].id, t[1])):
            try:
                length = len(self.format.encode_prompt(conversation.prefix(turn)))
            except UserError as error:
                raise UserError(f"{conversation.origin(turn)}: {error}") from None
            if length <= (options.max_prompt_tokens or length):
                context = self.table.contexts[conversation.id, turn]
                items.append(Item(conversation, turn, context, length > self.run.rollout.max_prompt_tokens))
            if len(items) == options.items:
                break
        if not items:
            raise UserError("judge.max_prompt_tokens: no held-out turn is that short.")
        return sorted(items, key=lambda item: (item.conversation.id, item.turn))
