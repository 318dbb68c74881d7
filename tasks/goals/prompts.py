"""The prompts for goal inference and for the judge, and the parser for a reply that lists goals.

Every prompt begins with the transcript, so that a server's prefix cache serves all of a turn's requests, and the
next turn's too.
"""

import re
from collections.abc import Iterable, Sequence

from oneloop.records import Message

VERSION = 1  # This is stored with precomputed contexts. Raise it when a prompt or the rendering changes
OPENING = "The user wants to"
LEAD = f"1. {OPENING}"
MAX_GOAL_WORDS = 40
COPIED_NGRAM_WORDS = 4  # A goal that shares this many words in a row with our instructions was copied from them.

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
    """Return the prompt that asks for up to `count` goals of the user in this conversation."""
    return _prompt(messages, f"{GOALS} {FORM.format(count=count)}")


def propose_set(messages: Sequence[Message], anchor: str, count: int) -> list[Message]:
    """Return the prompt that asks for a set of up to `count` goals, supposing that the goal `anchor` is right."""
    return _prompt(messages, f"One goal of the user:\n{bullets([anchor])}", f"{FRESH_SET} {FORM.format(count=count)}")


def mutate_set(messages: Sequence[Message], goals: Sequence[str], count: int) -> list[Message]:
    """Return the prompt that asks to revise a set of goals to fit the user's latest message."""
    return _prompt(messages, f"The user's goals so far:\n{bullets(goals)}", f"{MUTATION} {FORM.format(count=count)}")


def compare_goals(messages: Sequence[Message], first: Sequence[str], second: Sequence[str]) -> list[Message]:
    """Return the prompt that asks which of two lists of goals better describes what the user wants."""
    return _prompt(messages, f"Option 1:\n{bullets(first)}", f"Option 2:\n{bullets(second)}", COMPARISON)


def compare_replies(messages: Sequence[Message], first: str, second: str) -> list[Message]:
    """Return the prompt that asks the judge which of two replies to the conversation is better."""
    return _prompt(messages, f"<reply 1>\n{first}\n</reply 1>", f"<reply 2>\n{second}\n</reply 2>", JUDGEMENT)


def bullets(goals: Iterable[str]) -> str:
    """Return the goals as a Markdown list."""
    return "\n".join(f"- {goal}" for goal in goals)


def words(text: str) -> list[str]:
    """Return the words of a text, case-folded and without punctuation."""
    return re.findall(r"\w+", text.casefold())


def read_goals(reply: str, truncated: bool, messages: Sequence[Message]) -> list[str]:
    """Return the goals in a reply's numbered or bulleted list, without openings such as "The user wants to".

    Each is capitalized, and loses its bold marks and final period. Empty and overlong items are dropped, and so is the
    last line of a `truncated` reply that does not end with a period. An item that copies a phrase from the prompt's
    instructions is dropped too, unless the conversation's `messages` contain such a phrase.
    """
    lines = reply.splitlines()
    if truncated and not reply.endswith("."):
        lines = lines[:-1]
    goals = []
    for line in lines:
        item = _ITEM.match(line)
        if not item:
            continue
        text = " ".join(item[1].replace("**", "").split())
        opening = _OPENING.match(text)
        if opening:
            text = text[opening.end() :]
        if not 0 < len(words(text)) <= MAX_GOAL_WORDS:
            continue
        copied = _ngrams(text) & _INSTRUCTION_NGRAMS
        if not copied or any(copied & _ngrams(message["content"]) for message in messages):
            goals.append(text[0].upper() + text[1:].rstrip(".:"))
    return goals


def _prompt(messages: Sequence[Message], *parts: str) -> list[Message]:
    """Return one user message that has the conversation's transcript and then `parts`, each as a paragraph."""
    transcript = "\n".join(f"{message['role'].title()}: {message['content']}" for message in messages)
    return [{"role": "user", "content": "\n\n".join([f"<conversation>\n{transcript}\n</conversation>", *parts])}]


def _ngrams(text: str) -> set[tuple[str, ...]]:
    """Return every sequence of `COPIED_NGRAM_WORDS` consecutive words in the text."""
    text_words = words(text)
    starts = range(len(text_words) - COPIED_NGRAM_WORDS + 1)
    return {tuple(text_words[start : start + COPIED_NGRAM_WORDS]) for start in starts}


_INSTRUCTION_NGRAMS = (_ngrams(FORM) | _ngrams(GOALS) | _ngrams(FRESH_SET) | _ngrams(MUTATION)) - _ngrams(OPENING)
