"""The `judge` step: each arm answers held-out turns, and a model compares the replies blind, in both orders.

Replies and verdicts are saved under a hash of all that decides them. So a second run asks only for what is new,
and never takes an answer that came from another model, prompt or setting.
"""

import gc
import hashlib
import json
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any, TypeVar

from tqdm import tqdm

from oneloop.runtime import ranks
from oneloop.runtime.errors import UserError
from oneloop.runtime.folder import lock
from oneloop.runtime.ranks import derive_seed
from oneloop.settings import paths
from oneloop.settings.schema import TaskConfig
from oneloop.tasks.goals import prompts
from oneloop.tasks.goals.arms import Arms, Writer, writer_of
from oneloop.tasks.goals.connect import identity, model_name, open_chat
from oneloop.tasks.goals.journal import Journal, read_journal
from oneloop.tasks.goals.judge_report import REPORT_FILES, require_matplotlib, write_report
from oneloop.tasks.goals.measures import Judged, pair_summary, reply_summary
from oneloop.tasks.goals.providers import Ask, Chat, Decoding
from oneloop.tasks.goals.settings import Arm, ChatConfig, GoalsConfig

VERSION = 1  # of results.json
Label = TypeVar("Label", bound=tuple)


def judge(config: GoalsConfig) -> None:
    options, folder = config.judge, config.folder / "judge"
    if not (options.run and options.chat):
        raise UserError(f"judge.{'chat' if options.run else 'run'}: required.")
    require_matplotlib()
    _check_folder(folder)
    arms = Arms(config, Path(paths.find(options.run) or paths.absolute(options.run)))
    items, names = arms.items, list(dict.fromkeys(arm for pair in options.pairs for arm in pair))
    asks: dict[Writer, dict[tuple[Arm, int], Ask]] = {}
    for arm in names:
        for number, item in enumerate(items):
            seed = derive_seed(config.seed, arm, item.conversation.id, item.turn)
            asks.setdefault(writer_of(arm), {})[arm, number] = Ask(arms.prompt(arm, item), item.origin, seed)
    models = {writer: arms.model(writer) for writer in asks}
    for key, model in [("chat", options.chat), *models.items()]:
        if model.server:
            open_chat(model, f"judge.{key}").close()  # a missing key should not come to light after the replies

    with lock(folder):
        decoding = Decoding(options.max_new_tokens, options.temperature, options.top_p, options.top_k)
        replies: dict[tuple[Arm, int], str] = {}
        for writer, model in models.items():
            saved = _Saved(folder / "replies.jsonl", model, f"judge.{writer}", options.batch_size, arms.task)
            replies |= saved.answers(
                asks[writer], lambda chat, batch: [reply.text for reply in chat.write(batch, decoding)], decoding
            )

        # Built from the original conversation and the two replies alone, so no context can reach the judge.
        questions = {
            (first, second, number): Ask(
                prompts.compare_replies(item.messages, replies[first, number], replies[second, number]), item.origin
            )
            for number, item in enumerate(items)
            for pair in options.pairs
            for first, second in (pair, pair[::-1])
        }
        saved = _Saved(folder / "verdicts.jsonl", options.chat, "judge.chat", options.batch_size)
        verdicts = saved.answers(questions, lambda chat, batch: chat.choose(batch))

        pairs = []
        for first, second in options.pairs:
            judged = [Judged(i, verdicts[first, second, n], verdicts[second, first, n]) for n, i in enumerate(items)]
            pairs.append({"arms": [first, second]} | pair_summary(judged, options.resamples, config.seed))
        results = {
            "version": VERSION,
            "labels": "model-labelled",
            "judge": model_name(options.chat),
            "models": {writer: model_name(model) for writer, model in models.items()},
            "split": arms.split,
            "conversations": len({item.conversation.id for item in items}),
            "items": len(items),
            "pairs": pairs,
            "arms": {arm: reply_summary(items, [replies[arm, n] for n in range(len(items))]) for arm in names},
        }
        ranks.print0(write_report(folder, results))


def _check_folder(folder: Path) -> None:
    """A report of ours stands beside the verdicts that it was made from."""
    if not any(read_journal(folder / "verdicts.jsonl")):
        for file in filter(Path.exists, (folder / name for name in REPORT_FILES)):
            raise UserError(f"output_dir: the judge did not write {file}, and would replace it. Move that away.")


class _Saved:
    """One model's answers. It is loaded only if some are missing."""

    def __init__(self, path: Path, model: ChatConfig, key: str, batch: int, task: TaskConfig | None = None) -> None:
        self.path, self.model, self.key, self.batch, self.task = path, model, key, batch, task

    def answers(
        self, asks: Mapping[Label, Ask], work: Callable[[Chat, Sequence[Ask]], Sequence[Any]], settings: Any = None
    ) -> dict[Label, Any]:
        """A label is the arms, then the item's number."""
        form = self.task and self.task.model_dump(include={"chat_template", "chat_template_kwargs", "stop"})
        common = [identity(self.model), form, settings]
        hashes = {label: _hash([*common, ask.messages, ask.seed]) for label, ask in asks.items()}
        known = {record["hash"]: record["answer"] for record in read_journal(self.path)}
        left = list({name: label for label, name in hashes.items() if name not in known}.values())
        if left:
            journal = Journal(self.path)
            with (
                closing(open_chat(self.model, self.key, self.task)) as chat,
                tqdm(desc=self.key, total=len(left), mininterval=1) as bar,
            ):
                for start in range(0, len(left), self.batch):
                    labels = left[start : start + self.batch]
                    answers = work(chat, [asks[label] for label in labels])
                    records = [
                        {"hash": hashes[label], "arms": label[:-1], "item": asks[label].origin, "answer": answer}
                        for label, answer in zip(labels, answers, strict=True)
                    ]
                    journal.append(records)
                    known |= {record["hash"]: record["answer"] for record in records}
                    bar.update(len(labels))
            if self.model.local:
                del chat
                gc.collect()  # FSDP's hooks tie its weights into cycles, and the next model needs the room
        return {label: known[name] for label, name in hashes.items()}


def _hash(value: Any) -> str:
    return hashlib.blake2b(json.dumps(value, sort_keys=True).encode(), digest_size=16).hexdigest()
