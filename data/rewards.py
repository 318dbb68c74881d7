"""The reward functions that ship. They have TRL's signature, like a user's own.

Each returns None where it cannot grade, which the logs count apart from wrong answers.
"""

import importlib.util
import re
import threading
import unicodedata
from typing import Any

from oneloop.data.final_answer import final_number_of, marked_part, within_answer_tags
from oneloop.data.numbers import Number, numbers_in, only_number
from oneloop.records import Prompt
from oneloop.thinking import answer_of

OF_ANSWERS = ("final_number", "exact_match", "math_answer")  # these read only what stands behind the thinking
BUILT_IN = {name: f"{__name__}:{name}" for name in (*OF_ANSWERS, "format_pattern")}
_COMMA_PAIR = re.compile(r"\d,(?!\d{3}(?!\d))\d")  # 0,5 to a spreadsheet, and two solutions to a mathematician
_BEFORE_WORDS = re.compile(r"\S+(?= (?!or |and |pi\b|to |over |times |plus |minus |\w+illion|thousand)[a-z]{2})")
_MISREAD = re.compile(r"\d(?:\.\d+e|E)[-+]?\d|\d \d+/\d")  # by math-verify: 1.2e4 as 1.2, and 1 1/2 as 1


def final_number(completions: list[Prompt], completion: list[str | None], **_: Any) -> list[float | None]:
    """1 if the answer's final number equals the reference's."""

    def grade(given: Number | None, expected: Number | None) -> float | None:
        return float(given is not None and given.equals(expected)) if expected and expected.values else None

    expected = {reference: final_number_of(answer_of(reference or "")) for reference in set(completion)}
    return [
        grade(final_number_of(answer_of(_text(answer))), expected[reference])
        for answer, reference in zip(completions, completion, strict=True)
    ]


def exact_match(
    completions: list[Prompt], completion: list[str | None], ignore_case: bool = False, **_: Any
) -> list[float | None]:
    """1 if the answer equals the reference, apart from white space at the ends, line endings and Unicode's forms."""

    def normal(text: str) -> str:
        text = unicodedata.normalize("NFC", answer_of(text)).replace("\r\n", "\n").strip()
        return text.casefold() if ignore_case else text

    return [
        float(normal(_text(answer)) == normal(reference)) if reference and normal(reference) else None
        for answer, reference in zip(completions, completion, strict=True)
    ]


def math_answer(completions: list[Prompt], completion: list[str | None], **_: Any) -> list[float | None]:
    """1 if the answer is equivalent to the reference. Two plain numbers are compared here, all else by math-verify."""
    from math_verify import parse, verify
    from math_verify.errors import TimeoutException

    # math-verify times out through a signal, which fails on any other thread.
    seconds = 5 if threading.current_thread() is threading.main_thread() else None

    def grade(answer: str, reference: str) -> float | None:
        parts = [(marked_part(text) or text).strip() for text in (answer, reference)]
        given, expected = map(only_number, parts)
        if given and expected and (given.equals(expected) or not _COMMA_PAIR.search(" ".join(parts))):
            return float(given.equals(expected))
        try:
            gold = parse(_for_math_verify(reference, True), parsing_timeout=seconds, raise_on_error=True)
            if not gold:
                return None
            written = parse(_for_math_verify(answer, False), parsing_timeout=seconds, raise_on_error=True)
            return float(verify(gold, written, timeout_seconds=seconds, raise_on_error=True))
        except (Exception, TimeoutException):  # sympy raises anything on what a model writes
            return None

    return [
        grade(*(within_answer_tags(answer_of(text)) for text in (_text(answer), reference))) if reference else None
        for answer, reference in zip(completions, completion, strict=True)
    ]


def format_pattern(completions: list[Prompt], pattern: str, **_: Any) -> list[float | None]:
    """1 if the regular expression is found in the text. A dot matches newlines too."""
    return [float(re.search(pattern, _text(answer), re.DOTALL) is not None) for answer in completions]


def setup_problem(name: str, args: dict[str, Any]) -> str | None:
    """Why this built-in would fail at its first call."""
    if name == "math_answer" and not importlib.util.find_spec("math_verify"):
        return "math_answer needs `pip install math-verify`."
    if name == "exact_match" and not isinstance(args.get("ignore_case", False), bool):
        return "args.ignore_case must be true or false."
    if name == "format_pattern":
        if not isinstance(pattern := args.get("pattern"), str):
            return "args.pattern must be a regular expression, in single quotes."
        try:
            re.compile(pattern)
        except (re.error, OverflowError) as error:
            return f"args.pattern {pattern!r:.80} is not a regular expression ({error})."
    return None


def _text(completion: Prompt) -> str:
    return completion if isinstance(completion, str) else completion[-1]["content"]


def _for_math_verify(text: str, is_reference: bool) -> str:
    """It finds boxes itself, does not know `####`, and reads LaTeX only between delimiters."""
    part = marked_part(text)
    is_result = is_reference or part is not None
    text = (text if part is None or "\\boxed" in text.rpartition("####")[2] else part).strip()
    if part is not None and (lead := _BEFORE_WORDS.match(text)) and only_number(lead[0]):
        text = lead[0]
    if (number := only_number(text)) and not (_COMMA_PAIR.search(text) or len(number.values) > 1):
        return f"${number.values[0]}$"
    for number in reversed(list(numbers_in(text))):
        if len(number.values) == 1 and _MISREAD.search(text, number.start, number.end):
            text = f"{text[: number.start]}{number.values[0]}{text[number.end :]}"
    is_delimited = re.search(r"\$.*\$|\\boxed|\\[(\[]", text.replace("\\$", ""), re.DOTALL)
    is_prose = re.search(r"(?<![\\{\w])[A-Za-z]{2,} [A-Za-z]{2,}", text)
    return f"${text.lstrip('$')}$" if (is_result or "\\" in text) and not (is_delimited or is_prose) else text
