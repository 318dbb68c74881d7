"""What the steps need from a model, and the provider that gets it from a server."""

import contextlib
import re
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from oneloop.records import Message
from oneloop.records.thinking import answer_of
from oneloop.tasks.llm_client import LlmClient, ServerConfig, ServerError, ServerReply, Usage

VERDICT_TOKENS = 10
_VERDICT = re.compile(r"(?<!\d)[1-4](?!\d)")


class Ask(NamedTuple):
    """One request. A provider that can prefill begins the reply with `lead`; the prompt must not rely on that."""

    messages: list[Message]
    origin: str  # names it in an error
    seed: int = 0
    lead: str = ""


class Decoding(NamedTuple):
    max_tokens: int
    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int | None = None


class Chat(Protocol):
    usage: Usage

    def write(self, asks: Sequence[Ask], decoding: Decoding) -> list[ServerReply]:
        """The replies, in order, without their reasoning."""

    def choose(self, asks: Sequence[Ask]) -> list[int | None]:
        """Each verdict, from 1 to 4, or None if the reply holds none."""

    def close(self) -> None: ...


class Embedder(Protocol):
    def embed(self, texts: Sequence[str]) -> list[list[float]]: ...

    def close(self) -> None: ...


class ServerChat:
    def __init__(self, config: ServerConfig, key: str) -> None:
        self.client = LlmClient(config, key)
        self.usage = self.client.usage

    def write(self, asks: Sequence[Ask], decoding: Decoding) -> list[ServerReply]:
        fields: dict[str, Any] = decoding._asdict()
        if top_k := fields.pop("top_k"):
            fields["extra_body"] = {"top_k": top_k}
        replies = []
        with contextlib.ExitStack() as unsent:
            futures = [self.client.submit(ask.messages, seed=ask.seed % 2**31, **fields) for ask in asks]
            for future in futures:
                unsent.callback(future.cancel)
            for ask, future in zip(asks, futures, strict=True):
                try:
                    text, truncated = future.result()
                except ServerError as error:
                    raise type(error)(f"{ask.origin}: {error}") from None
                replies.append(ServerReply(answer_of(text).strip(), truncated))
        return replies

    def choose(self, asks: Sequence[Ask]) -> list[int | None]:
        matches = (_VERDICT.search(reply.text) for reply in self.write(asks, Decoding(VERDICT_TOKENS)))
        return [int(match[0]) if match else None for match in matches]

    def close(self) -> None:
        self.client.close()
