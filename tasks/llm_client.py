"""The one client for OpenAI-compatible servers, such as `vllm serve` and OpenRouter."""

import os
import random
import re
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple, TypeVar
from urllib.parse import urlsplit

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt, field_validator

from oneloop.records import Message
from oneloop.runtime.errors import UserError, brief
from oneloop.settings.fields import Section, Text

T = TypeVar("T")
MAX_WAIT_SECONDS = 60.0
# Rate limits count by the minute. The default retries span 31 s, and with this factor two minutes after a 429.
RATE_LIMIT_FACTOR = 4
EMBEDDINGS_PER_REQUEST = 64
NOT_THE_REQUESTS_FAULT = (401, 402, 404)  # key, credit, address or model; 403 can be one prompt's moderation
CUT_OFF = ("length", "content_filter")  # values of finish_reason


class ServerConfig(Section):
    base_url: Text
    """The server's address, with its `/v1`."""
    model: Text
    """The model's name on that server."""
    api_key_env: str | None = None
    """The name of the environment variable that holds the key. Unset: no key is sent."""
    timeout: Annotated[float, Field(gt=0, le=1e9)] = 300.0
    """Seconds to wait for one reply."""
    retries: NonNegativeInt = 5
    """Further tries after a 429, a 5xx, a time-out, a lost connection or an empty reply."""
    backoff: NonNegativeFloat = 1.0
    """Seconds before the first retry. The wait doubles each time, or follows `Retry-After`, up to a minute.
    After a 429 it is four times as long."""
    concurrency: PositiveInt = 64
    """Most requests in flight at once."""
    extra_body: dict[str, Any] = Field(default_factory=dict)
    """Further fields of each request, such as `{chat_template_kwargs: {enable_thinking: false}}`."""

    @field_validator("base_url")
    @classmethod
    def _plain_address(cls, value: str) -> str:
        parts = urlsplit(value)
        if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
            raise ValueError("must be an address such as http://127.0.0.1:8000/v1")
        if parts.username or parts.password or parts.query:
            raise ValueError("must hold no password or query, since settings are saved. Use api_key_env")
        return value

    @field_validator("api_key_env")
    @classmethod
    def _a_name(cls, value: str | None) -> str | None:
        if value is not None and not re.fullmatch(r"[A-Z_][A-Z0-9_]*", value):
            raise ValueError("must be the NAME of an environment variable, in capitals, and not the key itself")
        return value


class ServerError(UserError):
    """One request failed for good. Others may still succeed."""


class ServerUnavailable(ServerError):
    """No request can succeed: the server is out of reach, refuses the key, or does not know the model."""


class _BadReply(Exception):
    """Status 200, and no answer. The message says what came instead."""


class ServerReply(NamedTuple):
    text: str
    truncated: bool = False


@dataclass
class Usage:
    """Totals since the client was made. Tokens are as the server reports them."""

    requests: int = 0
    retries: int = 0
    prompt_tokens: int = 0
    completion_tokens: int = 0


class LlmClient:
    """Safe to share between threads. `key` is the config key that holds `config`, for messages."""

    def __init__(self, config: ServerConfig, key: str) -> None:
        try:
            import openai
        except ImportError:
            raise UserError(f"{key}: a server needs the `openai` package. Run: pip install openai") from None
        self.config, self.key, self.usage = config, key, Usage()
        self._secret = _read_secret(config, key)
        # Given no key, the package would send OPENAI_API_KEY to whichever server this is.
        self._client: Any = openai.OpenAI(
            base_url=config.base_url, api_key=self._secret or "none", timeout=config.timeout, max_retries=0
        )
        self._pool = ThreadPoolExecutor(config.concurrency)
        self._lock, self._closed = threading.Lock(), threading.Event()
        self._limit_field = "max_tokens"  # which more servers know than its successor

    def complete(self, messages: Sequence[Message], **sampling: Any) -> str:
        """One reply. `sampling` holds fields of the request: `max_tokens`, `temperature`, `seed`, `extra_body`."""
        return self.submit(messages, **sampling).result().text

    def submit(self, messages: Sequence[Message], **sampling: Any) -> Future[ServerReply]:
        """`complete`, without waiting. A reply that was cut off may be empty, as when reasoning took every token."""
        return self._pool.submit(self._complete, messages, sampling)

    def embed(self, texts: Sequence[str]) -> list[list[float]]:
        """One vector for each text, in order."""
        step = EMBEDDINGS_PER_REQUEST
        parts = self._pool.map(self._embed, [list(texts[at : at + step]) for at in range(0, len(texts), step)])
        return [vector for part in parts for vector in part]

    def close(self) -> None:
        """Stop retrying, and drop the requests that were not yet sent."""
        self._closed.set()
        self._pool.shutdown(wait=False, cancel_futures=True)
        self._client.close()

    def _complete(self, messages: Sequence[Message], sampling: dict[str, Any]) -> ServerReply:
        import openai

        fields = sampling | {"extra_body": self.config.extra_body | sampling.get("extra_body", {})}

        def request() -> ServerReply:
            limit = self._limit_field
            sent = {limit if name == "max_tokens" else name: value for name, value in fields.items()}
            try:
                reply = self._client.chat.completions.create(model=self.config.model, messages=list(messages), **sent)
            except openai.BadRequestError as error:
                if limit != "max_tokens" or "Use 'max_completion_tokens' instead" not in str(error):
                    raise
                self._limit_field = "max_completion_tokens"
                return request()
            self._count(reply)
            return _read_reply(reply)

        return self._retrying(request)

    def _embed(self, texts: list[str]) -> list[list[float]]:
        def request() -> list[list[float]]:
            reply = self._client.embeddings.create(
                model=self.config.model, input=texts, encoding_format="float", extra_body=self.config.extra_body
            )
            self._count(reply)
            items = getattr(reply, "data", None) or []
            if len(items) != len(texts) or not all(item.embedding for item in items):
                raise _bad(reply)
            return [item.embedding for item in sorted(items, key=lambda item: item.index or 0)]

        return self._retrying(request)

    def _count(self, reply: Any) -> None:
        usage = getattr(reply, "usage", None)
        with self._lock:
            self.usage.requests += 1
            self.usage.prompt_tokens += getattr(usage, "prompt_tokens", None) or 0
            self.usage.completion_tokens += getattr(usage, "completion_tokens", None) or 0

    def _retrying(self, request: Callable[[], T]) -> T:
        import openai

        for attempt in range(self.config.retries + 1):
            kind, wait = ServerError, self.config.backoff * 2 ** min(attempt, 30) * random.uniform(1, 1.25)
            try:
                return request()
            except openai.APIStatusError as error:
                status = error.status_code
                problem = f"answered {status} ({self._redacted(error.message)})"
                if status in NOT_THE_REQUESTS_FAULT or error.code == "insufficient_quota":  # OpenAI's 429 for credit
                    kind = ServerUnavailable
                    break
                if status < 500 and status not in (408, 409, 429):
                    break
                if status == 429:
                    wait *= RATE_LIMIT_FACTOR
                asked = error.response.headers.get("retry-after", "")
                wait = max(wait, float(asked)) if re.fullmatch(r"\d+(\.\d+)?", asked) else wait
            except openai.APITimeoutError as error:
                problem = f"gave no reply within {self.config.timeout:g} s ({self.key}.timeout)"
                kind = ServerUnavailable if type(error.__cause__).__name__ == "ConnectTimeout" else ServerError
            except openai.APIConnectionError as error:
                problem = f"cannot be reached ({self._redacted(str(error.__cause__ or error))})"
                kind = ServerUnavailable if type(error.__cause__).__name__ == "ConnectError" else ServerError
            except _BadReply as error:
                problem = self._redacted(str(error))
            except ValueError as error:  # such as a body that is not JSON
                problem = f"gave no readable reply ({self._redacted(brief(error))})"
            if attempt == self.config.retries or self._closed.wait(min(wait, MAX_WAIT_SECONDS)):
                break
            with self._lock:
                self.usage.retries += 1
        tries = f", in the last of {attempt + 1} tries" if attempt else ""
        raise kind(f"{self.key}: the server at {self.config.base_url} {problem}{tries}.")

    def _redacted(self, text: str) -> str:
        """Some servers quote the key that they refuse."""
        return " ".join((text.replace(self._secret, "[key]") if self._secret else text).split())[:400]


def _read_reply(reply: Any) -> ServerReply:
    """The package validates nothing, so any field may be missing."""
    choice = (getattr(reply, "choices", None) or [None])[0]
    message, reason = getattr(choice, "message", None), getattr(choice, "finish_reason", None)
    text = getattr(message, "content", None) or getattr(message, "refusal", None) or ""
    if reason == "error" or not isinstance(text, str) or not (text.strip() or reason in CUT_OFF):
        raise _bad(choice or reply)
    return ServerReply(text, reason in CUT_OFF)


def _bad(part: Any) -> _BadReply:
    """OpenRouter sends status 200 before its provider has answered, and a failure after that in the body."""
    error = getattr(part, "error", None)
    return _BadReply(f"reported an error ({error})" if error else "gave an empty or broken reply")


def _read_secret(config: ServerConfig, key: str) -> str | None:
    if config.api_key_env is None:
        return None
    secret = os.environ.get(config.api_key_env, "").strip()
    if not secret:
        raise UserError(f"{key}.api_key_env: {config.api_key_env} is not set. Export the server's key under that name.")
    if not re.fullmatch(r"[!-~]+", secret):  # the HTTP library would quote it in its error
        raise UserError(f"{key}.api_key_env: {config.api_key_env} holds a space or a character that no key has.")
    return secret
