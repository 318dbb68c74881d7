"""The one place where a context enters a teacher's messages, in training and in evaluation."""

from collections.abc import Sequence

from oneloop.records import Message, Placement
from oneloop.runtime.errors import UserError


def teacher_messages(messages: Sequence[Message], context: str | None, placement: Placement = "user") -> list[Message]:
    """A copy of `messages` with the context in it. An empty context changes nothing."""
    users = [place for place, message in enumerate(messages) if message["role"] == "user"]
    if not users:
        raise UserError("A teacher's prompt needs a user message to put the context by.")
    result, last = [dict(message) for message in messages], users[-1]
    if not context or not context.strip():
        return result
    if placement == "user" or (placement == "system_first" and result[0]["role"] == "system"):
        host = result[last if placement == "user" else 0]
        host["content"] = f"{host['content']}\n\n{context}"
    else:
        place = {"system_first": 0, "system_before_user": last, "system_after_user": last + 1}[placement]
        result.insert(place, {"role": "system", "content": context})
    return result
