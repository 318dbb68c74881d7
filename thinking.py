"""Where a model's thinking ends and its answer begins. Every task, reward and template goes by this definition."""

import re
from collections.abc import Iterable

# What opens thinking, and what closes it. A generation prompt may end in one of these.
TAGS = {
    "<think>": "</think>",
    "[THINK]": "[/THINK]",
    "<|channel>thought": "<channel|>",
    "<seed:think>": "</seed:think>",
    "◁think▷": "◁/think▷",
    "<|START_THINKING|>": "<|END_THINKING|>",
}
# Templates in which thinking is a message of its own within the turn.
CHANNELS = {
    "<|channel|>analysis<|message|>": "<|end|><|start|>assistant",
    " to=self<|message|>": "<|eom|><|start|>assistant",
    "<|content_thinking|>": "<|end_message|><|message_model|>",
}
# No template knows these. Prompts ask for them.
ASKED_FOR = {"<thinking>": "</thinking>", "<reasoning>": "</reasoning>"}
CLOSERS = TAGS | CHANNELS | ASKED_FOR


def any_of(spellings: Iterable[str]) -> str:
    """A regular expression. The longest spelling wins, and an empty list matches nothing."""
    return "|".join(map(re.escape, sorted(spellings, key=len, reverse=True))) or "(?!)"


# What a template with channels writes around the answer itself.
FRAME = re.compile(
    r"\A\s*(?:(?:<\|channel\|>final|to=user)<\|message\|>|<\|content_text\|>|<\|START_RESPONSE\|>)"
    r"|(?:<\|end_message\|>|<\|END_RESPONSE\|>)\s*\Z"
)
MARKER = re.compile(any_of([*CLOSERS, *CLOSERS.values()]))
_TRAILING_TAGS = re.compile(rf"(?:(?:{any_of([*TAGS, *TAGS.values()])})\s*)+\Z")
_LEADING_TAGS = re.compile(rf"\A(?:\s*(?:{any_of([*TAGS, *TAGS.values()])}))+\n*")
PROMPT_END = 200  # characters in which to look for the tags that end a prompt


def split(text: str) -> tuple[str, str]:
    """The thinking without its tags, and the answer.

    The answer is what stands behind the last closing tag. Thinking that is never closed holds no answer.
    """
    awaited, start, end = None, 0, len(text)
    for marker in MARKER.finditer(text):
        if awaited is None and marker[0] in CLOSERS:
            awaited, end = CLOSERS[marker[0]], marker.start()
        elif awaited in (None, marker[0]):  # with none awaited, the prompt opened it
            awaited, start, end = None, marker.end(), len(text)
    answer = FRAME.sub("", text[start:end])
    return MARKER.sub("", text[:start] + text[end:]).strip(), answer.lstrip("\n") if start else answer


def answer_of(text: str) -> str:
    return split(text)[1]


def cut_tags(prompt: str) -> tuple[str, str]:
    """A prompt without the tags that it ends in, and those tags: an open block, an empty one, or nothing."""
    found = _TRAILING_TAGS.search(prompt, max(0, len(prompt) - PROMPT_END))
    return (prompt[: found.start()], found[0]) if found else (prompt, "")


def open_tag(prompt: str) -> str:
    """The tag of the block that a prompt leaves open, if it does."""
    tags = cut_tags(prompt)[1].rstrip()
    return next((tag for tag in TAGS if tags.endswith(tag)), "")


def without_empty_block(text: str) -> str:
    return _LEADING_TAGS.sub("", text)
