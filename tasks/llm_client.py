"""A client with retries for OpenAI-compatible servers, such as `vllm serve` and OpenRouter."""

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
from oneloop.runtime.errors import UserError, summarize_error
from oneloop.settings.fields import Section, Text

T = TypeVar("T")
MAX_WAIT_SECONDS = 60.0
# Servers count rate limits by the minute. The default retries span 31 s, which this factor makes two minutes for a 429.
RATE_LIMIT_FACTOR = 4
EMBEDDINGS_PER_REQUEST = 64
# These statuses mean a wrong key, no credit, or a wrong address or model, so every request would fail. 403 is not
# among them, because it can come from the moderation of one prompt.
UNAVAILABLE_STATUSES = (401, 402, 404)
RETRIED_4XX_STATUSES = (408, 409, 429)
TRUNCATED_FINISH_REASONS = ("length", "content_filter")


class ServerConfig(Section):
    """The address of an OpenAI-compatible server, and how to send requests to it."""

    base_url: Text
    """The server's address, including `/v1`."""
    model: Text
    """The model's name on that server."""
    api_key_env: str | None = None
    """The name of the environment variable that holds the API key. If unset, no key is sent."""
    timeout: Annotated[float, Field(gt=0, le=1e9)] = 300.0
    """How many seconds to wait for one reply."""
    retries: NonNegativeInt = 5
    """How often to retry a request after a 429, a 5xx, a time-out, a lost connection or an empty reply."""
    backoff: NonNegativeFloat = 1.0
    """How many seconds to wait before the first retry. The wait doubles each time, or follows `Retry-After`, up to a
    minute. After a 429 the wait is four times as long."""
    concurrency: PositiveInt = 64
    """The maximum number of requests in flight at once."""
    extra_body: dict[str, Any] = Field(default_factory=dict)
    """Extra fields to send with each request, such as `{chat_template_kwargs: {enable_thinking: false}}`."""

    @field_validator("base_url")
    @classmethod
    def _check_base_url(cls, value: str) -> str:
        """Raise unless the value is an HTTP(S) URL with no user name, password or query, which could leak a key."""
        parts = urlsplit(value)
        if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
            raise ValueError("must be an address such as http://127.0.0.1:8000/v1")
        if parts.username or parts.password or parts.query:
            raise ValueError("must hold no password or query, since settings are saved. Use api_key_env")
        return value

    @field_validator("api_key_env")
    @classmethod
    def _check_is_variable_name(cls, value: str | None) -> str | None:
        """Raise unless `api_key_env` is None or a variable's name in capitals, and so not the API key itself."""
        if value is not None and not re.fullmatch(r"[A-Z_][A-Z0-9_]*", value):
            raise ValueError("must be the NAME of an environment variable, in capitals, and not the key itself")
        return value


class ServerError(UserError):
    """One request failed and will not be retried again. Other requests may still succeed."""


class ServerUnavailable(ServerError):
    """No request can succeed: the server is out of reach, refuses the key, or does not know the model."""


class _BadReply(Exception):
    """The server sent status 200 without a usable answer. The message says what came instead."""


class ServerReply(NamedTuple):
    """The text of a chat reply, and whether the token limit or a content filter cut it off."""

    text: str
    truncated: bool = False


@dataclass
class Usage:
    """Counts of requests and tokens since the client was created. The token counts are the server's."""

    requests: int = 0
    retries: int = 0
    prompt_tokens: int = 0
    completion_tokens: int = 0


class LlmClient:
    """Sends chat and embedding requests to one server, and retries those that fail. Threads may share a client.

    `key` is the config key that holds `config`. Error messages start with it.
    """

    def __init__(self, config: ServerConfig, key: str) -> None:
        """Read the API key from the environment, and create an `openai` client and a thread pool. Nothing is sent yet.

        This raises if the `openai` package or the configured API key is missing. `key` is not the API key, but the
        config key that error messages name.
        """
        try:
            import openai
        except ImportError:
            raise UserError(f"{key}: a server needs the `openai` package. Run: pip install openai") from None
        self.config = config
        self.key = key
        self.usage = Usage()
        self._api_key = _read_api_key(config, key)
        # If it were given no key, the package would send OPENAI_API_KEY to whichever server this is.
        self._client: Any = openai.OpenAI(
            base_url=config.base_url, api_key=self._api_key or "none", timeout=config.timeout, max_retries=0
        )
        self._pool = ThreadPoolExecutor(config.concurrency)
        self._usage_lock = threading.Lock()
        self._closed = threading.Event()
        self._token_limit_field = "max_tokens"  # More servers know this field than `max_completion_tokens`.

    def complete(self, messages: Sequence[Message], **sampling: Any) -> str:
        """Send a chat request with retries, wait for the reply, and return its text. A failure raises `ServerError`.

        `sampling` holds fields of the request, such as `max_tokens`, `temperature`, `seed` and `extra_body`.
        """
        return self.submit(messages, **sampling).result().text

    def submit(self, messages: Sequence[Message], **sampling: Any) -> Future[ServerReply]:
        """Queue a chat request, and return a future of the reply's text and whether the reply was cut off.

        `sampling` holds fields of the request, such as `max_tokens` and `temperature`. A reply that was cut off may be
        empty, as when the model's reasoning used up every token.
        """
        return self._pool.submit(self._request_completion, messages, sampling)

    def embed(self, texts: Sequence[str]) -> list[list[float]]:
        """Request the texts' embeddings from the server in parallel batches, and return the vectors in order."""
        starts = range(0, len(texts), EMBEDDINGS_PER_REQUEST)
        batches = [list(texts[start : start + EMBEDDINGS_PER_REQUEST]) for start in starts]
        return [vector for vectors in self._pool.map(self._request_embeddings, batches) for vector in vectors]

    def close(self) -> None:
        """Close the connection, stop retrying, and drop the requests that were not yet sent."""
        self._closed.set()
        self._pool.shutdown(wait=False, cancel_futures=True)
        self._client.close()

    def _request_completion(self, messages: Sequence[Message], sampling: dict[str, Any]) -> ServerReply:
        """Send one chat request with retries, add its token counts to `self.usage`, and return the reply.

        If the server asks for `max_completion_tokens` in place of `max_tokens`, this and all later requests use it.
        """
        import openai

        fields = sampling | {"extra_body": self.config.extra_body | sampling.get("extra_body", {})}

        def request() -> ServerReply:
            """Send the chat request and count its tokens. Resend it if the server wants `max_completion_tokens`."""
            limit_field = self._token_limit_field
            sent = {limit_field if name == "max_tokens" else name: value for name, value in fields.items()}
            try:
                reply = self._client.chat.completions.create(model=self.config.model, messages=list(messages), **sent)
            except openai.BadRequestError as error:
                if limit_field != "max_tokens" or "Use 'max_completion_tokens' instead" not in str(error):
                    raise
                self._token_limit_field = "max_completion_tokens"
                return request()
            self._add_usage(reply)
            return _read_reply(reply)

        return self._call_with_retries(request)

    def _request_embeddings(self, texts: list[str]) -> list[list[float]]:
        """Send one embedding request with retries, add it to `self.usage`, and return the vectors in order."""

        def request() -> list[list[float]]:
            """Send the request, count its tokens, and return the embeddings in order. Raise if one is missing."""
            reply = self._client.embeddings.create(
                model=self.config.model, input=texts, encoding_format="float", extra_body=self.config.extra_body
            )
            self._add_usage(reply)
            items = getattr(reply, "data", None) or []
            if len(items) != len(texts) or not all(item.embedding for item in items):
                raise _bad_reply_error(reply)
            return [item.embedding for item in sorted(items, key=lambda item: item.index or 0)]

        return self._call_with_retries(request)

    def _add_usage(self, reply: Any) -> None:
        """Add one request and the reply's token counts to `self.usage`."""
        usage = getattr(reply, "usage", None)
        with self._usage_lock:
            self.usage.requests += 1
            self.usage.prompt_tokens += getattr(usage, "prompt_tokens", None) or 0
            self.usage.completion_tokens += getattr(usage, "completion_tokens", None) or 0

    def _call_with_retries(self, request: Callable[[], T]) -> T:
        """Return `request()`, retrying failures with exponential back-off, and counting the retries in `self.usage`.

        A 4xx other than 408, 409 and 429 is not retried, and `close` ends the retries. The final failure raises
        `ServerError`, as a `ServerUnavailable` if the server is out of reach or refuses the key, credit or model.
        """
        import openai

        for attempt in range(self.config.retries + 1):
            error_class = ServerError
            wait_seconds = self.config.backoff * 2 ** min(attempt, 30) * random.uniform(1, 1.25)
            try:
                return request()
            except openai.APIStatusError as error:
                status = error.status_code
                problem = f"answered {status} ({self._redact(error.message)})"
                # When the credit is used up, OpenAI sends a 429 with the code `insufficient_quota`.
                if status in UNAVAILABLE_STATUSES or error.code == "insufficient_quota":
                    error_class = ServerUnavailable
                    break
                if status < 500 and status not in RETRIED_4XX_STATUSES:
                    break
                if status == 429:
                    wait_seconds *= RATE_LIMIT_FACTOR
                retry_after = error.response.headers.get("retry-after", "")
                if re.fullmatch(r"\d+(\.\d+)?", retry_after):
                    wait_seconds = max(wait_seconds, float(retry_after))
            except openai.APITimeoutError as error:
                problem = f"gave no reply within {self.config.timeout:g} s ({self.key}.timeout)"
                if type(error.__cause__).__name__ == "ConnectTimeout":
                    error_class = ServerUnavailable
            except openai.APIConnectionError as error:
                problem = f"cannot be reached ({self._redact(str(error.__cause__ or error))})"
                if type(error.__cause__).__name__ == "ConnectError":
                    error_class = ServerUnavailable
            except _BadReply as error:
                problem = self._redact(str(error))
            except ValueError as error:  # For example, the body is not JSON.
                problem = f"gave no readable reply ({self._redact(summarize_error(error))})"
            if attempt == self.config.retries:
                break
            was_closed = self._closed.wait(min(wait_seconds, MAX_WAIT_SECONDS))
            if was_closed:
                break
            with self._usage_lock:
                self.usage.retries += 1
        tries = f", in the last of {attempt + 1} tries" if attempt else ""
        raise error_class(f"{self.key}: the server at {self.config.base_url} {problem}{tries}.")

    def _redact(self, text: str) -> str:
        """Return a server's message as one short line without the API key, which some servers quote on refusing it."""
        if self._api_key:
            text = text.replace(self._api_key, "[key]")
        return " ".join(text.split())[:400]


def _read_reply(reply: Any) -> ServerReply:
    """Return a chat completion's text, or its refusal, and whether the token limit or a content filter cut it off.

    This raises `_BadReply` if the reply reports an error, or has no text although it was not cut off. The `openai`
    package does not validate replies, so any field may be missing.
    """
    choices = getattr(reply, "choices", None)
    choice = choices[0] if choices else None
    message = getattr(choice, "message", None)
    finish_reason = getattr(choice, "finish_reason", None)
    text = getattr(message, "content", None) or getattr(message, "refusal", None) or ""
    truncated = finish_reason in TRUNCATED_FINISH_REASONS
    if finish_reason == "error" or not isinstance(text, str) or not (text.strip() or truncated):
        raise _bad_reply_error(choice or reply)
    return ServerReply(text, truncated)


def _bad_reply_error(reply_or_choice: Any) -> _BadReply:
    """Return the exception for an unusable reply, quoting any error that the reply's body reports.

    OpenRouter sends status 200 before its provider has answered, and reports a later failure in the body.
    """
    error = getattr(reply_or_choice, "error", None)
    return _BadReply(f"reported an error ({error})" if error else "gave an empty or broken reply")


def _read_api_key(config: ServerConfig, key: str) -> str | None:
    """Return the API key from the environment variable that `api_key_env` names, or None if it names none.

    This raises if the variable is empty, or holds a space or a character that is not printable ASCII. `key` is the
    config key that the error names.
    """
    if config.api_key_env is None:
        return None
    api_key = os.environ.get(config.api_key_env, "").strip()
    if not api_key:
        raise UserError(f"{key}.api_key_env: {config.api_key_env} is not set. Export the server's key under that name.")
    if not re.fullmatch(r"[!-~]+", api_key):  # The HTTP library would quote such a key in its error.
        raise UserError(f"{key}.api_key_env: {config.api_key_env} holds a space or a character that no key has.")
    return api_key
