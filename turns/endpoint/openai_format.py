"""The bodies of OpenAI's Chat Completions API: reading a request, and writing a reply, its chunks or an error."""

import json
import time
import uuid
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, Json, PositiveInt, ValidationError

from oneloop.data.chat.template import reasoning_of
from oneloop.records import Message, Tools

MAX_CHOICES = 128  # OpenAI's own limit on `n`
MAX_STOP_STRINGS = 16
MAX_STOP_CHARACTERS = 256
SAMPLING_FIELDS = ("temperature", "top_p", "top_k", "min_p", "seed", "logit_bias")
# These fields only label a request, or steer a provider's billing and caches.
LABELS = ("user", "metadata", "store", "service_tier", "safety_identifier", "prompt_cache_key")
# A field with such a value asks for what the endpoint does anyway.
DEFAULTS = {"tool_choice": "auto", "parallel_tool_calls": True, "response_format": {"type": "text"}}
DEFAULTS |= {"frequency_penalty": 0, "presence_penalty": 0, "logprobs": False}

FinishReason = Literal["stop", "length", "tool_calls"]
Body = dict[str, Any]


class ApiError(Exception):
    """A refusal of a request, with the HTTP status and the fields of OpenAI's error body."""

    def __init__(self, message: str, status: int = 400, code: str | None = None, param: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.code = code
        self.param = param

    @property
    def body(self) -> Body:
        """The error as OpenAI sends it."""
        kind = "rate_limit_error" if self.status == 429 else "invalid_request_error"
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}


def context_error(max_model_len: int, prompt_tokens: int | None) -> ApiError:
    """Return the error for a full context. Frameworks know it by its code, or by the words "maximum context length"."""
    size = "far more" if prompt_tokens is None else f"{prompt_tokens} tokens"
    message = (
        f"This model's maximum context length is {max_model_len} tokens (rollout.max_model_len). "
        f"The messages have {size}, which leaves no room for a reply."
    )
    return ApiError(message, code="context_length_exceeded", param="messages")


def _content_as_text(content: Any) -> Any:
    """Return a message's content as one string, given null or a list of text parts. Other values are unchanged."""
    if content is None:
        return ""
    if not isinstance(content, list):
        return content
    if not all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in content):
        raise ValueError("the endpoint serves only text, and this content has another kind of part")
    return "".join(part["text"] for part in content)


def _arguments_as_json(arguments: Any) -> Any:
    """Return a call's arguments as JSON text. Some clients send an object, or nothing for a call without arguments."""
    return json.dumps(arguments) if isinstance(arguments, dict) else arguments or "{}"


class _Function(BaseModel):
    name: str
    arguments: Annotated[Json[dict[str, Any]], BeforeValidator(_arguments_as_json)] = Field(default_factory=dict)


class _ToolCall(BaseModel):
    id: str = ""
    function: _Function


class _Message(BaseModel):
    model_config = ConfigDict(extra="allow")  # Clients send reasoning under several names.

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[str, BeforeValidator(_content_as_text)] = ""
    name: str | None = None
    tool_calls: list[_ToolCall] | None = None
    tool_call_id: str | None = None


class _FunctionSchema(BaseModel):
    name: str
    parameters: dict[str, Any] | None = None


class _Tool(BaseModel):
    type: Literal["function"]
    function: _FunctionSchema


def _checked_tool(tool: Any) -> Any:
    """Validate a tool's schema, and return it as it was sent, since a chat template writes its keys in their order."""
    _Tool.model_validate(tool)
    return tool


class _StreamOptions(BaseModel):
    include_usage: bool | None = None


_StopStrings = Annotated[
    list[Annotated[str, Field(max_length=MAX_STOP_CHARACTERS)]],
    Field(max_length=MAX_STOP_STRINGS),
    BeforeValidator(lambda stop: [stop] if isinstance(stop, str) else stop),
]


class ChatRequest(BaseModel):
    """The fields of a request that the endpoint serves. Any others are kept only to be named as ignored."""

    model_config = ConfigDict(extra="allow")

    messages: Annotated[list[_Message], Field(min_length=1)]
    model: str | None = None  # Any name is taken, since there is only one model.
    tools: list[Annotated[dict[str, Any], BeforeValidator(_checked_tool)]] | None = None
    max_tokens: PositiveInt | None = None
    max_completion_tokens: PositiveInt | None = None
    stop: _StopStrings | None = None
    n: Annotated[int, Field(gt=0, le=MAX_CHOICES)] | None = None
    stream: bool | None = None
    stream_options: _StreamOptions | None = None

    @property
    def stop_strings(self) -> tuple[str, ...]:
        """The strings at which the reply ends."""
        return tuple(filter(None, self.stop or ()))

    @property
    def choices(self) -> int:
        """How many replies the client wants."""
        return self.n or 1

    @property
    def token_limit(self) -> int | None:
        """The most tokens that the client wants in the reply, under either of OpenAI's names."""
        return self.max_completion_tokens or self.max_tokens

    @property
    def callable_tools(self) -> Tools:
        """The tools whose calls are parsed. With `tool_choice: none` there are none, though the prompt shows them."""
        return None if (self.model_extra or {}).get("tool_choice") == "none" else self.tools

    def chat_messages(self) -> list[Message]:
        """Return the messages as chat templates take them. A tool's result gets the name of its call."""
        messages = []
        names_by_call_id: dict[str | None, str] = {}
        for sent in self.messages:
            message: Message = {"role": sent.role, "content": sent.content}
            name = sent.name
            if sent.role == "tool":
                name = names_by_call_id.get(sent.tool_call_id, name)
                message["tool_call_id"] = sent.tool_call_id or ""
            if name:
                message["name"] = name
            reasoning = reasoning_of(sent.model_extra or {})
            if reasoning:
                message["reasoning_content"] = reasoning
            if sent.tool_calls:
                message["tool_calls"] = [
                    {"id": call.id, "type": "function", "function": dict(call.function)} for call in sent.tool_calls
                ]
                names_by_call_id |= {call.id: call.function.name for call in sent.tool_calls}
            messages.append(message)
        return messages

    def notes_on_ignored_fields(self) -> Iterator[str]:
        """Yield a line for the console about each field that asks for something that the endpoint does not do."""
        for name, value in (self.model_extra or {}).items():
            asks_nothing = value is None or name in LABELS or (name in DEFAULTS and value == DEFAULTS[name])
            if asks_nothing or (name, value) == ("tool_choice", "none"):
                continue
            if name in SAMPLING_FIELDS:
                yield (
                    f"note: the agent's requests set `{name}`, which is ignored. The model samples as the config's "
                    "`rollout` and `eval` sections say, so that it is trained on its own distribution."
                )
            else:
                yield f"note: the agent's requests set {name!r:.60}, which the endpoint ignores."


def read_request(body: bytes) -> ChatRequest:
    """Parse and validate a request's JSON body. Raises `ApiError`, which names the first wrong field."""
    try:
        return ChatRequest.model_validate_json(body)
    except ValidationError as error:
        problem = error.errors(include_input=False)[0]
        field = ".".join(map(str, problem["loc"]))
        raise ApiError(f"{field or 'The body'}: {problem['msg']}.", param=field or None) from None


class Reply(NamedTuple):
    """One choice of a response."""

    message: Message  # as chat templates take it
    finish_reason: FinishReason
    prompt_tokens: int
    completion_tokens: int


def completion_body(replies: Sequence[Reply], model: str) -> Body:
    """Return the `chat.completion` object that has these replies as its choices."""
    choices = [
        {"index": index, "message": _as_sent(reply.message), "finish_reason": reply.finish_reason, "logprobs": None}
        for index, reply in enumerate(replies)
    ]
    return _header("chat.completion", model) | {"choices": choices, "usage": _usage(replies)}


def event_stream(replies: Sequence[Reply], model: str, request: ChatRequest) -> str:
    """Return the replies as server-sent events, each of which holds a `chat.completion.chunk`."""
    header = _header("chat.completion.chunk", model)
    chunks = []
    for index, reply in enumerate(replies):
        for delta in _deltas(_as_sent(reply.message)):
            chunks.append(header | {"choices": [{"index": index, "delta": delta, "finish_reason": None}]})
        chunks.append(header | {"choices": [{"index": index, "delta": {}, "finish_reason": reply.finish_reason}]})
    if request.stream_options and request.stream_options.include_usage:
        chunks.append(header | {"choices": [], "usage": _usage(replies)})
    return "".join(f"data: {data}\n\n" for data in [*map(json.dumps, chunks), "[DONE]"])


def model_body(model: str, max_model_len: int) -> Body:
    """Return the `model` object. Some agents read vLLM's field `max_model_len` to know when to summarise."""
    return {"id": model, "object": "model", "created": 0, "owned_by": "oneloop", "max_model_len": max_model_len}


def _header(kind: str, model: str) -> Body:
    """Return the fields with which a completion or its chunks begin."""
    return {"id": f"chatcmpl-{uuid.uuid4().hex}", "object": kind, "created": int(time.time()), "model": model}


def _usage(replies: Sequence[Reply]) -> Body:
    """Return the token counts of a response. Its choices share one prompt."""
    prompt_tokens = replies[0].prompt_tokens
    completion_tokens = sum(reply.completion_tokens for reply in replies)
    total_tokens = prompt_tokens + completion_tokens
    return {"prompt_tokens": prompt_tokens, "completion_tokens": completion_tokens, "total_tokens": total_tokens}


def _as_sent(message: Message) -> Body:
    """Return an assistant message in OpenAI's form, in which arguments are JSON text and `content` may be null."""
    if "tool_calls" not in message:
        return message
    calls = []
    for call in message["tool_calls"]:
        arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
        calls.append(call | {"function": call["function"] | {"arguments": arguments}})
    return message | {"content": message["content"] or None, "tool_calls": calls}


def _deltas(message: Body) -> Iterator[Body]:
    """Yield the pieces in which a message is streamed: its role, its reasoning, its text, and then each call."""
    yield {"role": "assistant"}
    for key in ("reasoning_content", "content"):
        if message.get(key) is not None:
            yield {key: message[key]}
    for index, call in enumerate(message.get("tool_calls", ())):
        yield {"tool_calls": [call | {"index": index}]}
