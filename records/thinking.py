"""Finds where a model's thinking ends and its answer begins. Every task, reward and template uses this definition."""

import re
from collections.abc import Iterable

# These map the tag that opens a think block to the tag that closes it. A generation prompt may end in such tags.
TAGS = {
    "<think>": "</think>",
    "[THINK]": "[/THINK]",
    "<|channel>thought": "<channel|>",
    "<seed:think>": "</seed:think>",
    "◁think▷": "◁/think▷",
    "<|START_THINKING|>": "<|END_THINKING|>",
}
# In some chat templates, thinking is a message of its own within the turn. These map its start to its end.
CHANNELS = {
    "<|channel|>analysis<|message|>": "<|end|><|start|>assistant",
    " to=self<|message|>": "<|eom|><|start|>assistant",
    "<|content_thinking|>": "<|end_message|><|message_model|>",
}
# No chat template knows these tags. A model writes them because a prompt asks it to.
PROMPTED_TAGS = {"<thinking>": "</thinking>", "<reasoning>": "</reasoning>"}
CLOSERS = TAGS | CHANNELS | PROMPTED_TAGS
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")  # A message may hold its thinking under any of these.


def any_of(spellings: Iterable[str]) -> str:
    """Return a regular expression that matches any of these strings, the longest first. With none, it never matches."""
    longest_first = sorted(spellings, key=len, reverse=True)
    return "|".join(map(re.escape, longest_first)) or "(?!)"


# Some chat templates write this frame around the answer itself.
_FRAME_START = re.compile(
    r"\A\s*(?:(?:<\|channel\|>final|to=user)<\|message\|>|<\|content_text\|>|<\|START_RESPONSE\|>)"
)
_FRAME_END = re.compile(r"(?:<\|end_message\|>|<\|END_RESPONSE\|>)\s*\Z")
_ANY_OPENER_OR_CLOSER = re.compile(any_of([*CLOSERS, *CLOSERS.values()]))
_TEMPLATE_TAG = re.compile(any_of([*TAGS, *TAGS.values()]))
_TRAILING_TAGS = re.compile(rf"(?:(?:{_TEMPLATE_TAG.pattern})\s*)+\Z")
_LEADING_TAGS = re.compile(rf"\A(?:\s*(?:{_TEMPLATE_TAG.pattern}))+\n*")
_PROMPT_TAIL_CHARACTERS = 200  # how much of a prompt's end is searched for think tags


def answer_of(text: str) -> str:
    """Return a completion's answer, which is its text after the last think block, or all of it if it has none.

    If nothing follows that block, the answer is the text before it. A think block that never closes is not part of the
    answer. A chat template's markers around the answer, such as `<|START_RESPONSE|>`, are removed.
    """
    expected_closer = None  # This is set while we are inside a think block.
    # `text[start:end]` is the latest stretch outside any think block.
    start = 0
    end = len(text)
    earlier_answer = ""
    for match in _ANY_OPENER_OR_CLOSER.finditer(text):
        tag = match[0]
        if expected_closer is None and tag in CLOSERS:
            expected_closer = CLOSERS[tag]
            end = match.start()
            continue
        if expected_closer is None:  # The prompt opened this block, so all the text so far was thinking.
            earlier_answer = ""
        elif tag == expected_closer:
            earlier_answer = text[start:end].strip() or earlier_answer
        else:
            continue
        expected_closer = None
        start = match.end()
        end = len(text)

    answer = strip_frame(text[start:end])
    if start == 0:  # No think block has closed.
        return answer
    return answer.lstrip("\n") if answer.strip() else earlier_answer


def split_leading_block(text: str) -> tuple[str, str] | None:
    """Split an assistant turn's text into (reasoning, rest), without the think tags around the reasoning.

    The turn must begin with a chat template's think tag or reasoning channel, or close a think block that its prompt
    opened. A turn that begins with a template's answer marker, such as `<|START_RESPONSE|>`, has the reasoning "". Any
    other turn gives None, also if it only mentions a tag, or uses `<thinking>` or `<reasoning>`, which no chat template
    knows.
    """
    stripped = text.lstrip()
    for opener, closer in (TAGS | CHANNELS).items():
        if stripped.startswith(opener.lstrip()):
            reasoning, _, rest = stripped.removeprefix(opener.lstrip()).partition(closer)
            if _FRAME_START.match(rest):
                rest = strip_frame(rest)
            return reasoning.strip(), rest.lstrip("\n")

    first_tag = _TEMPLATE_TAG.search(text)
    if first_tag and first_tag[0] in TAGS.values():  # The turn's prompt had opened the block.
        reasoning = text[: first_tag.start()]
        rest = text[first_tag.end() :]
        is_only_mentioned = reasoning.endswith((" ", "`", "'", '"', "(")) and not rest.startswith("\n")
        if not is_only_mentioned:
            return reasoning.strip(), rest.lstrip("\n")

    if _FRAME_START.match(text):
        return "", strip_frame(text)
    return None


def strip_frame(text: str) -> str:
    """Remove the tokens that some chat templates write before and after an answer."""
    return _FRAME_END.sub("", _FRAME_START.sub("", text))


def split_trailing_tags(prompt: str) -> tuple[str, str]:
    """Split a rendered prompt into (text, the think tags that end it), such as `<think>` or an empty think block.

    The second part is "" if the prompt does not end in think tags.
    """
    tags = _TRAILING_TAGS.search(prompt, max(0, len(prompt) - _PROMPT_TAIL_CHARACTERS))
    if not tags:
        return prompt, ""
    return prompt[: tags.start()], tags[0]


def open_tag(prompt: str) -> str:
    """Return the opening tag, such as `<think>`, if the prompt ends in an open think block. Otherwise return ""."""
    _, trailing_tags = split_trailing_tags(prompt)
    for tag in TAGS:
        if trailing_tags.rstrip().endswith(tag):
            return tag
    return ""


def strip_leading_tags(text: str) -> str:
    """Remove the think tags that a text begins with, such as an empty think block, and the line breaks after them."""
    return _LEADING_TAGS.sub("", text)
