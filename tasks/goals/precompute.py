"""The `precompute` step: a context for every turn. Turns go in order, and conversations in parallel."""

import json
import re
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import ExitStack, closing

from tqdm import tqdm

from oneloop.runtime import files, ranks
from oneloop.runtime.errors import UserError
from oneloop.runtime.folder import lock
from oneloop.runtime.logs.json_text import to_json
from oneloop.runtime.ranks import derive_seed
from oneloop.tasks.goals import prompts, shards
from oneloop.tasks.goals.connect import identity, open_chat, open_embedder
from oneloop.tasks.goals.context_table import check_may_write
from oneloop.tasks.goals.conversations import Conversation
from oneloop.tasks.goals.inference import Trace, infer
from oneloop.tasks.goals.journal import Journal, Record
from oneloop.tasks.goals.providers import Chat, Embedder
from oneloop.tasks.goals.settings import GoalsConfig
from oneloop.tasks.goals.split import prepared
from oneloop.tasks.llm_client import ServerUnavailable

FAILURES_SHOWN = 4


def precompute(config: GoalsConfig) -> None:
    options, folder = config.precompute, shards.shard_folder(config)
    if not (options.chat and options.embedding):
        raise UserError(f"precompute.{'embedding' if options.chat else 'chat'}: required. Give `local` or `server`.")
    settings = {
        "seed": config.seed,
        "prompts": prompts.VERSION,
        "precompute": {
            "chat": identity(options.chat),
            "embedding": identity(options.embedding),
            "good": options.good.model_dump(mode="json", exclude={"attempts"}),  # it only decides who fails
        },
    }
    conversations = prepared(config)
    if options.num_shards == 1:
        check_may_write(config.table_file)
    with ExitStack() as stack:
        stack.enter_context(lock(folder))
        records, _ = shards.finished(config, conversations, settings)
        own = conversations[options.shard_index :: options.num_shards]
        left = [conversation for conversation in own if conversation.id not in records]
        ranks.print0(f"{len(own) - len(left):,} of {len(own):,} conversations are finished already.")
        failures: dict[str, str] = {}
        if left:
            embedder = stack.enter_context(closing(open_embedder(options.embedding, "precompute.embedding")))
            chat = stack.enter_context(closing(open_chat(options.chat, "precompute.chat")))
            shard = _Shard(config, chat, embedder)
            shard.journal.append([{"settings": settings}])
            # One conversation per batch keeps a local model's arithmetic the same however a run is interrupted.
            shard.run(left, workers=1 if options.chat.local else options.workers)
            records, failures = records | shard.records, shard.failures
        files.write_text(folder / "failed.json", to_json(failures, indent=1) + "\n")
        if options.num_shards == 1 and records:
            shards.publish(config, records, settings)

    if failures:
        untried = sum(conversation.id not in records for conversation in own) - len(failures)
        lines = [
            f"{len(failures):,} of {len(own):,} conversations failed"
            + (f", and {untried:,} were not tried:" if untried else ":"),
            *(f"  {failures[name]}" for name in sorted(failures)[:FAILURES_SHOWN]),
            f"{folder / 'failed.json'} lists them all. The same command tries them again. "
            "To train without them, set task.missing_contexts=drop.",
        ]
        raise UserError("\n".join(lines))


class _Shard:
    def __init__(self, config: GoalsConfig, chat: Chat, embedder: Embedder) -> None:
        self.config, self.chat, self.embedder = config, chat, embedder
        self.journal = Journal(shards.shard_folder(config) / shards.JOURNAL)
        self.records: dict[str, Record] = {}
        self.failures: dict[str, str] = {}
        self.comparisons = self.unreadable = 0
        self._lock, self._hopeless = threading.Lock(), threading.Event()

    def run(self, conversations: Sequence[Conversation], workers: int) -> None:
        usage = self.chat.usage
        with tqdm(total=len(conversations), unit="conversation", mininterval=1) as bar:
            for _ in self._work_through(conversations, workers):
                tokens = f"{usage.prompt_tokens:,} tokens in, {usage.completion_tokens:,} out"
                bar.set_postfix_str(f"{tokens}, {len(self.failures)} failed", refresh=False)
                bar.update()
        ranks.print0(
            f"Finished {len(self.records):,} conversations with {usage.requests:,} chat requests "
            f"({usage.retries:,} retries), {usage.prompt_tokens:,} prompt and {usage.completion_tokens:,} completion "
            f"tokens. {self.unreadable:,} of {self.comparisons:,} verdicts were unreadable, and skipped."
        )

    def _work_through(self, conversations: Sequence[Conversation], workers: int) -> Iterator[None]:
        """Yields as each one ends."""
        if workers == 1:  # in this thread, so that an interrupt cannot free a local model while it computes
            yield from map(self._work_on, conversations)
            return
        pool = ThreadPoolExecutor(workers)
        try:
            for future in as_completed([pool.submit(self._work_on, conversation) for conversation in conversations]):
                yield future.result()
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def _work_on(self, conversation: Conversation) -> None:
        if self._hopeless.is_set():
            return
        options = self.config.precompute
        try:
            traces = infer(conversation, self.chat, self.embedder, options.good, self.config.seed)
        except UserError as error:
            self.failures[conversation.id] = str(error)
            if isinstance(error, ServerUnavailable):
                self._hopeless.set()
            return
        if options.traces:
            self._write_trace(conversation.id, traces)
        record = {"id": conversation.id, "hashes": conversation.hashes, "contexts": [t["context"] for t in traces]}
        verdicts = [comparison["verdict"] for trace in traces for comparison in trace["comparisons"]]
        with self._lock:
            self.journal.append([record])
            self.records[conversation.id] = record
            self.comparisons += len(verdicts)
            self.unreadable += verdicts.count(None)

    def _write_trace(self, name: str, traces: list[Trace]) -> None:
        folder = self.config.folder / "traces"
        folder.mkdir(exist_ok=True)
        stem = f"{re.sub(r'[^A-Za-z0-9_-]', '_', name)[:64]}-{derive_seed(name):016x}"  # an id may be any text
        files.write_text(folder / f"{stem}.json", json.dumps({"version": 1, "id": name, "turns": traces}) + "\n")
