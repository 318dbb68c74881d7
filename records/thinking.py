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
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")  # under which a message may hold its thinking


def any_of(spellings: Iterable[str]) -> str:
    """A regular expression. The longest spelling wins, and an empty list matches nothing."""
    return "|".join(map(re.escape, sorted(spellings, key=len, reverse=True))) or "(?!)"


# What a template with channels writes around the answer itself.
_FRAME_START = re.compile(
    r"\A\s*(?:(?:<\|channel\|>final|to=user)<\|message\|>|<\|content_text\|>|<\|START_RESPONSE\|>)"
)
_FRAME_END = re.compile(r"(?:<\|end_message\|>|<\|END_RESPONSE\|>)\s*\Z")
_MARKER = re.compile(any_of([*CLOSERS, *CLOSERS.values()]))
_TAG = re.compile(any_of([*TAGS, *TAGS.values()]))
_TRAILING_TAGS = re.compile(rf"(?:(?:{_TAG.pattern})\s*)+\Z")
_LEADING_TAGS = re.compile(rf"\A(?:\s*(?:{_TAG.pattern}))+\n*")
_LAST_CHARACTERS = 200  # in which to look for the tags that end a prompt


def answer_of(text: str) -> str:
    """What stands behind the last closing tag, or, if nothing does, before the thinking. Open thinking holds none."""
    awaited, start, end, before = None, 0, len(text), ""
    for marker in _MARKER.finditer(text):
        if awaited is None and marker[0] in CLOSERS:
            awaited, end = CLOSERS[marker[0]], marker.start()
        elif awaited in (None, marker[0]):  # with none awaited, the prompt opened it
            before = (text[start:end].strip() or before) if awaited else ""
            awaited, start, end = None, marker.end(), len(text)
    answer = _FRAME_END.sub("", _FRAME_START.sub("", text[start:end]))
    return (answer.lstrip("\n") if answer.strip() else before) if start else answer


def leading_block(text: str) -> tuple[str, str] | None:
    """A turn's reasoning and the rest of it, if it begins with a template's tags or channels.

    This is for writing the turn again, so a tag that the text only speaks of, or that a prompt asked for, stays in it.
    """
    for opener, closer in (TAGS | CHANNELS).items():
        if text.lstrip().startswith(opener.lstrip()):
            thought, _, rest = text.lstrip().removeprefix(opener.lstrip()).partition(closer)
            return thought.strip(), _unframed(rest).lstrip("\n")
    if (tag := _TAG.search(text)) and tag[0] in TAGS.values():  # its prompt had opened the block
        thought, rest = text[: tag.start()], text[tag.end() :]
        if rest.startswith("\n") or not thought.endswith(tuple(" `'\"(")):
            return thought.strip(), rest.lstrip("\n")
    return ("", _unframed(text)) if _FRAME_START.match(text) else None


def _unframed(text: str) -> str:
    return _FRAME_END.sub("", _FRAME_START.sub("", text)) if _FRAME_START.match(text) else text


def cut_tags(prompt: str) -> tuple[str, str]:
    """A prompt without the tags that it ends in, and those tags: an open block, an empty one, or nothing."""
    found = _TRAILING_TAGS.search(prompt, max(0, len(prompt) - _LAST_CHARACTERS))
    return (prompt[: found.start()], found[0]) if found else (prompt, "")


def open_tag(prompt: str) -> str:
    """The tag of the block that a prompt leaves open, if it does."""
    tags = cut_tags(prompt)[1].rstrip()
    return next((tag for tag in TAGS if tags.endswith(tag)), "")


def without_empty_block(text: str) -> str:
    return _LEADING_TAGS.sub("", text)
