"""The reward functions that ship. They have TRL's signature, like a user's own.

Each returns None where it cannot grade, which the logs count apart from wrong answers.
"""

import importlib.util
import re
import threading
from decimal import Decimal
from typing import Any

from oneloop.records import Prompt

BUILT_IN = {name: f"{__name__}:{name}" for name in ("final_number", "exact_match", "math_answer", "format_pattern")}
_NUMBER = re.compile(r"(?:(?<![\w)])-\$?)?(?:(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<!\.)\.\d+)")
_SPELLINGS = {"\N{MINUS SIGN}": "-", "{,}": ",", ",\\!": ",", "\\$": "$"}  # the last three are LaTeX's


def final_number(completions: list[Prompt], completion: list[str | None], **_: Any) -> list[float | None]:
    """1 if the final number equals the reference's: the first behind the last `####`, else the last of all."""
    expected = [_final_number(reference or "") for reference in completion]
    return [
        None if number is None else float(_final_number(_text(answer)) == number)
        for answer, number in zip(completions, expected, strict=True)
    ]


def exact_match(
    completions: list[Prompt], completion: list[str | None], ignore_case: bool = False, **_: Any
) -> list[float | None]:
    """1 if the text equals the reference, apart from white space at the ends."""

    def normal(text: str) -> str:
        return text.strip().casefold() if ignore_case else text.strip()

    return [
        None if reference is None else float(normal(_text(answer)) == normal(reference))
        for answer, reference in zip(completions, completion, strict=True)
    ]


def math_answer(completions: list[Prompt], completion: list[str | None], **_: Any) -> list[float | None]:
    """1 if math-verify finds the answer equivalent to the reference."""
    from math_verify import parse, verify
    from math_verify.errors import TimeoutException

    # math-verify times out through a signal, which fails on any other thread.
    seconds = 5 if threading.current_thread() is threading.main_thread() else None

    def grade(answer: str, reference: str) -> float | None:
        reference = reference.rpartition("####")[2].strip()
        try:
            bare = "$" not in reference and "\\boxed" not in reference
            gold = parse(f"${reference}$" if bare else reference, parsing_timeout=seconds, raise_on_error=True)
            if not gold:
                return None
            given = parse(answer, parsing_timeout=seconds, raise_on_error=True)
            return float(verify(gold, given, timeout_seconds=seconds, raise_on_error=True))
        except (Exception, TimeoutException):  # sympy raises anything on what a model writes
            return None

    return [
        grade(_text(answer), reference) if reference else None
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


def _final_number(text: str) -> Decimal | None:
    for spelling, plain in _SPELLINGS.items():
        text = text.replace(spelling, plain)
    _, marker, tail = text.rpartition("####")
    numbers = _NUMBER.findall(tail)
    return Decimal(re.sub("[,$]", "", numbers[0 if marker else -1])) if numbers else None
