"""Turns the text that the model has written into the assistant message that an agent gets."""

import functools

from oneloop.data.chat.chat_format import ChatFormat
from oneloop.data.chat.tool_calls import ToolCallParser, split_reasoning
from oneloop.records import Message, thinking
from oneloop.runtime.errors import UserError
from oneloop.runtime.ranks import derive_seed
from oneloop.turns.endpoint.histories import Turn
from oneloop.turns.endpoint.openai_format import ApiError, ChatRequest, FinishReason, Reply


def check_tools_can_be_served(chat: ChatFormat) -> None:
    """Raise `ApiError` unless the model's chat template shows it tools, and its calls can be parsed."""
    try:
        _call_parser(chat)
    except UserError as error:
        raise ApiError(f"The request has tools, and {error}", param="tools") from None


def read_reply(chat: ChatFormat, turn: Turn, request: ChatRequest, is_cut_off: bool) -> Reply:
    """Decode the turn's completion into its sample's `text`, and return the reply with its reasoning and its calls.

    As at OpenAI, the text ends before the first of the request's stop strings. A reply that `is_cut_off` at a token
    limit has no calls, and a call that cannot be parsed stays in the text.
    """
    sample = turn.sample
    text = chat.decode(sample.stored.completion_ids)
    stop_positions = [text.index(stop) for stop in request.stop_strings if stop in text]
    sample.text = text[: min(stop_positions, default=len(text))]

    whole_text = sample.open_tag + sample.text
    message: Message = {}
    if request.callable_tools and not is_cut_off:
        message, _ = _call_parser(chat).read(whole_text, request.tools)
    if "tool_calls" not in message:
        message = _without_calls(whole_text)
    finish_reason: FinishReason = "length" if is_cut_off else "stop"
    for index, call in enumerate(message.get("tool_calls", ())):
        call["id"] = f"{derive_seed(turn.seed, index):016x}"[-9:]  # Mistral's templates want nine letters or digits.
        finish_reason = "tool_calls"
    return Reply(message, finish_reason, len(sample.stored.prompt_ids), sample.length)


def _without_calls(text: str) -> Message:
    """Return the message for a reply without calls. Tags that only a prompt asks for, as <reasoning>, stay in it."""
    reasoning, rest = split_reasoning(text)
    message = {"role": "assistant", "content": thinking.strip_frame(rest)}
    if reasoning:
        message["reasoning_content"] = reasoning
    return message


@functools.lru_cache(maxsize=64)
def _call_parser(chat: ChatFormat) -> ToolCallParser:
    """Return the parser of the model's tool calls. It is made when a request first has tools."""
    return ToolCallParser(chat)
