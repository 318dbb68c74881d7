"""The `local` provider: a chat model on the built-in engine and a small embedding model, both in this process."""

import contextlib
import itertools
import threading
from collections.abc import Iterator, Sequence

import torch
from transformers import AutoModel, AutoTokenizer

from oneloop.data.chat.chat_format import ChatFormat
from oneloop.engines.builtin.torch_engine import TorchEngine
from oneloop.engines.engine import Request, Sampling
from oneloop.models.hf.model_spec import read_model_spec
from oneloop.models.loading import load_network
from oneloop.records.thinking import answer_of
from oneloop.runtime import ranks
from oneloop.runtime.errors import UserError, brief
from oneloop.settings.schema import Config, ModelConfig, ObjectiveConfig, TaskConfig, TrainConfig
from oneloop.tasks.goals.providers import Ask, Decoding
from oneloop.tasks.goals.settings import LocalChatConfig, LocalEmbeddingConfig
from oneloop.tasks.llm_client import ServerReply, Usage

DECODED_AT_ONCE = 256
VERDICT_LEAD = "Answer: "


class LocalChat:
    """For one thread at a time, inside a process group of one. `task` replaces the config's way to write prompts."""

    def __init__(self, config: LocalChatConfig, key: str, task: TaskConfig | None = None) -> None:
        model = ModelConfig(path=config.path)
        task = task or TaskConfig(name="conversations", chat_template_kwargs=config.chat_template_kwargs)
        self.config, self.key, self.usage = config, key, Usage()
        self.spec = read_model_spec(model, key=key)
        self.format = ChatFormat(self.spec.tokenizer, task, self.spec.stop_ids)
        train = TrainConfig(precision=config.precision, activation_checkpointing=False)
        run = Config(output_dir=".", model=model, task=task, objective=ObjectiveConfig(), train=train)
        self.network = load_network(self.spec, run, frozen=True)
        self.engine = TorchEngine(DECODED_AT_ONCE, config.batch_tokens)
        self._held = contextlib.ExitStack()
        self._held.enter_context(self.network.gathered())

    def write(self, asks: Sequence[Ask], decoding: Decoding) -> list[ServerReply]:
        requests = [Request(self._encode(ask, self._ids(ask.lead), decoding.max_tokens), ask.seed) for ask in asks]
        stops = self.format.stop_ids, tuple(self.format.config.stop)
        sampling = Sampling(decoding.max_tokens, decoding.temperature, *stops, decoding.top_p, decoding.top_k)
        completions = self.engine.generate(self.network, requests, sampling)
        self.usage.completion_tokens += sum(len(completion.ids) for completion in completions)
        texts = [
            self.format.open_tag(request.prompt_ids) + self.format.decode([*self._ids(ask.lead), *completion.ids])
            for ask, request, completion in zip(asks, requests, completions, strict=True)
        ]
        special = self.format.control.pattern_of(self.format.control.special)  # a server's reply has none either
        answers = (special.sub("", answer_of(text)).strip() for text in texts)
        return [
            ServerReply(answer, completion.truncated) for answer, completion in zip(answers, completions, strict=True)
        ]

    @torch.no_grad()
    def choose(self, asks: Sequence[Ask]) -> list[int | None]:
        """The most probable of the four answers. What the prompts of a pass begin with is computed once."""
        answers = [self._ids(f"{VERDICT_LEAD}{number}") for number in range(1, 5)]
        lead = _common_start(answers)
        digits = [answer[len(lead)] for answer in answers]
        if len(set(digits)) < len(digits):
            raise UserError(f"{self.key}: its tokenizer does not tell the answers 1 to 4 apart in one token.")
        verdicts: list[int | None] = []
        for prompts in self._passes([self._encode(ask, lead, 1) for ask in asks]):
            start = _common_start(prompts) or None
            pairs = [(start, [*prompt[len(start) :], 0]) if start else (prompt, [0]) for prompt in prompts]
            last = torch.tensor([len(completion) for _, completion in pairs]).cumsum(0) - 1
            logits = self.network.forward_packed(pairs, lambda states, head: head(states[last]))  # noqa: B023
            verdicts += (logits[:, digits].argmax(-1) + 1).tolist()
        self.usage.completion_tokens += len(asks)
        return verdicts

    def close(self) -> None:
        self._held.close()

    def _ids(self, text: str) -> list[int]:
        return self.spec.tokenizer.encode(text, add_special_tokens=False)

    def _encode(self, ask: Ask, lead: list[int], reply_tokens: int) -> list[int]:
        try:
            ids = self.format.encode_prompt(ask.messages) + lead
        except UserError as error:
            raise UserError(f"{ask.origin}: {error}") from None
        if self.spec.max_length and len(ids) + reply_tokens > self.spec.max_length:
            raise UserError(
                f"{ask.origin}: the transcript is too long. Prompt and reply take {len(ids) + reply_tokens} tokens, "
                f"and {self.key} reads {self.spec.max_length}."
            )
        self.usage.requests += 1
        self.usage.prompt_tokens += len(ids)
        return ids

    def _passes(self, prompts: list[list[int]]) -> Iterator[list[list[int]]]:
        batch: list[list[int]] = []
        for prompt in prompts:
            if batch and sum(map(len, batch)) + len(prompt) > self.config.batch_tokens:
                yield batch
                batch = []
            batch.append(prompt)
        if batch:
            yield batch


def _common_start(rows: list[list[int]]) -> list[int]:
    columns = itertools.takewhile(lambda column: len(set(column)) == 1, zip(*rows, strict=False))
    return [column[0] for column in columns]


class LocalEmbedder:
    def __init__(self, config: LocalEmbeddingConfig, key: str) -> None:
        self.pooling, self._lock = config.pooling, threading.Lock()
        try:
            self.tokenizer = AutoTokenizer.from_pretrained(config.path, padding_side="right")
            self.model = AutoModel.from_pretrained(config.path, dtype=torch.float32).to(ranks.device()).eval()
        except Exception as error:
            raise UserError(
                f"{key}: cannot open '{config.path}' as a folder or a hub model ({brief(error)})."
            ) from None
        self.tokenizer.pad_token = self.tokenizer.pad_token or self.tokenizer.eos_token

    @torch.no_grad()
    def embed(self, texts: Sequence[str]) -> list[list[float]]:
        """Shapes: B texts, L tokens, W model width."""
        with self._lock:
            batch = self.tokenizer(list(texts), padding=True, truncation=True, return_tensors="pt").to(ranks.device())
            states_BLW, mask_BL = self.model(**batch).last_hidden_state, batch["attention_mask"]
        if self.pooling == "mean":
            return ((states_BLW * mask_BL[..., None]).sum(1) / mask_BL.sum(1, keepdim=True)).tolist()
        places_B = (mask_BL.sum(1) - 1) * (self.pooling == "last")
        return states_BLW[torch.arange(len(texts)), places_B].tolist()

    def close(self) -> None:
        pass
