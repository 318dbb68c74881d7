"""Finds the token ids that the chat template puts between the model's turns in an episode, such as a tool's result."""

from collections.abc import Sequence

from oneloop.data.chat.chat_format import ChatFormat
from oneloop.data.chat.template import (
    ANSWER_MARKER,
    ARGUMENT_MARKER,
    PROBE_ANSWER,
    PROBE_CALL_TURN,
    PROBE_QUESTION,
)
from oneloop.records import Message, Tools


def ids_between_turns(
    chat: ChatFormat, last_id: int, called_tools: Sequence[str], next_messages: Sequence[Message], tools: Tools
) -> list[int] | None:
    """Return the token ids to append after the model's turn: `next_messages`, and the next generation prompt.

    `last_id` is the turn's last token, and `called_tools` names the tools that it called. The ids start with the
    end-of-turn token if the model has not written one. Returns None if the chat template cannot render the
    messages, or has no stop token between a tool call and its result.

    A dummy is rendered in place of the model's turn, so the history is never tokenized again.
    """
    has_calls = bool(called_tools)
    # In a tool's name and its result, every tag token is escaped, and not only the control tokens.
    tool_names = chat.control.escape(list(called_tools), all_tags=has_calls)
    following = chat.control.escape(list(next_messages), all_tags=has_calls)
    if has_calls:
        stand_in, following = _stand_in_for_calls(tool_names, following)
        marker = ARGUMENT_MARKER
    else:
        stand_in = PROBE_ANSWER
        marker = ANSWER_MARKER

    # Both texts begin after the stand-in's marker. The first has just the end of the turn, and the second goes on.
    turn_end = chat.template.try_render([PROBE_QUESTION, stand_in], tools).partition(marker)[2]
    conversation = chat.template.try_render([PROBE_QUESTION, stand_in, *following], tools, generation_prompt=True)
    continuation = conversation.partition(marker)[2]

    # The model has itself written everything up to the stop token.
    stop_match = chat.stop_pattern.search(turn_end)
    start = stop_match.start() if stop_match else len(turn_end.rstrip())
    if not continuation[start:] or continuation[:start] != turn_end[:start]:
        return None
    first_id, *other_ids = chat.control.encode(continuation[start:], all_tags=has_calls)
    if has_calls and not stop_match and first_id not in chat.stop_ids:
        return None

    # The model's stop token takes the place of the template's, unless the template's begins what follows.
    is_only_for_calls = first_id == chat.call_end_id and first_id != chat.end_id
    only_ends_turn = stop_match is not None and first_id in chat.control.spellings and not is_only_for_calls
    if last_id == first_id or (last_id in chat.stop_ids and only_ends_turn):
        return other_ids
    return [first_id, *other_ids]


def _stand_in_for_calls(tool_names: Sequence[str], next_messages: Sequence[Message]) -> tuple[Message, list[Message]]:
    """Return a dummy assistant message that calls these tools, and a copy of `next_messages` that answers the calls.

    In the copy, the first messages, which are the tools' results, get the dummy calls' ids as `tool_call_id`.
    """
    calls = []
    following = list(next_messages)
    for index, name in enumerate(tool_names):
        call_id = f"call{index:05}"
        function = {"name": name, "arguments": {"x": ARGUMENT_MARKER}}
        calls.append({"id": call_id, "type": "function", "function": function})
        if index < len(following):
            following[index] = following[index] | {"tool_call_id": call_id}
    return PROBE_CALL_TURN | {"tool_calls": calls}, following
