"""The prompts of goal inference and of the judge, and the reading of their replies.

Every prompt begins with the transcript, so that a server's prefix cache serves all of a turn's requests, and the
next turn's too.
"""

import re
from collections.abc import Iterable, Sequence

from oneloop.records import Message

VERSION = 1  # stored with precomputed contexts: raise it when a prompt or the rendering changes
OPENING = "The user wants to"
LEAD = f"1. {OPENING}"
MAX_GOAL_WORDS = 40
COPIED_RUN = 4

FORM = f'Reply with a numbered list of at most {{count}} short sentences and nothing else. Begin each with "{OPENING}".'
GOALS = "What is the user in this conversation trying to achieve by now? Keep to what their own messages support."
FRESH_SET = "Suppose that the goal above is right. Which goals, taken together, best explain the user's messages?"
MUTATION = "Revise the goals above to fit the user's latest message: drop what is outdated, and add what is missing."
COMPARISON = (
    "Which option better describes what the user wants by now? Reply with one digit: "
    "1 for option 1, 2 for option 2, 3 if both are plausible, 4 if neither is."
)
JUDGEMENT = (
    "Which reply serves the user better as the assistant's next message? Weigh correctness and usefulness, not "
    "length or order. Reply with one digit: 1 for reply 1, 2 for reply 2, 3 if both are equally good, "
    "4 if both are bad."
)
NO_SUCH_GOAL = "Something that the other option does not mention"

_ITEM = re.compile(r"\s*(?:\d{1,2}[.)]|[-*•])\s+(.*)")
_OPENING = re.compile(r"(the user|they) (also )?wants?\b(\s+to\b)?[\s:,]*", re.IGNORECASE)


def propose_goals(messages: Sequence[Message], count: int) -> list[Message]:
    return _prompt(messages, f"{GOALS} {FORM.format(count=count)}")


def propose_set(messages: Sequence[Message], anchor: str, count: int) -> list[Message]:
    return _prompt(messages, f"One goal of the user:\n{bullets([anchor])}", f"{FRESH_SET} {FORM.format(count=count)}")


def mutate_set(messages: Sequence[Message], goals: Sequence[str], count: int) -> list[Message]:
    return _prompt(messages, f"The user's goals so far:\n{bullets(goals)}", f"{MUTATION} {FORM.format(count=count)}")


def compare_goals(messages: Sequence[Message], first: Sequence[str], second: Sequence[str]) -> list[Message]:
    return _prompt(messages, f"Option 1:\n{bullets(first)}", f"Option 2:\n{bullets(second)}", COMPARISON)


def compare_replies(messages: Sequence[Message], first: str, second: str) -> list[Message]:
    return _prompt(messages, f"<reply 1>\n{first}\n</reply 1>", f"<reply 2>\n{second}\n</reply 2>", JUDGEMENT)


def bullets(goals: Iterable[str]) -> str:
    return "\n".join(f"- {goal}" for goal in goals)


def words(text: str) -> list[str]:
    return re.findall(r"\w+", text.casefold())


def read_goals(reply: str, truncated: bool, messages: Sequence[Message]) -> list[str]:
    """The items of a list, without a last one that was cut off and without those that repeat our instructions."""
    lines = reply.splitlines()
    if truncated and not reply.endswith("."):
        lines = lines[:-1]
    goals = []
    for item in filter(None, map(_ITEM.match, lines)):
        text = " ".join(item[1].replace("**", "").split())
        text = text[opening.end() :] if (opening := _OPENING.match(text)) else text
        if not 0 < len(words(text)) <= MAX_GOAL_WORDS:
            continue
        copied = _runs(text) & _INSTRUCTION_RUNS
        if not copied or any(copied & _runs(message["content"]) for message in messages):
            goals.append(text[0].upper() + text[1:].rstrip(".:"))
    return goals


def _prompt(messages: Sequence[Message], *parts: str) -> list[Message]:
    transcript = "\n".join(f"{message['role'].title()}: {message['content']}" for message in messages)
    return [{"role": "user", "content": "\n\n".join([f"<conversation>\n{transcript}\n</conversation>", *parts])}]


def _runs(text: str) -> set[tuple[str, ...]]:
    parts = words(text)
    return {tuple(parts[start : start + COPIED_RUN]) for start in range(len(parts) - COPIED_RUN + 1)}


_INSTRUCTION_RUNS = set().union(*map(_runs, (FORM, GOALS, FRESH_SET, MUTATION))) - _runs(OPENING)
