"""The reward functions that ship. They have TRL's signature, like a user's own.

Each returns None where it cannot grade, which the logs count apart from wrong answers.
"""

import functools
import importlib.util
import pkgutil
import re
import threading
import unicodedata
from collections.abc import Callable
from typing import Any

from oneloop.data.rewards.final_answer import final_number_of, marked_part, within_answer_tags
from oneloop.data.rewards.numbers import Number, only_number, plain_spelling, with_minus_sign
from oneloop.records import Prompt
from oneloop.records.thinking import answer_of

OF_ANSWERS = ("final_number", "exact_match", "math_answer")  # these read only what stands behind the thinking
BUILT_IN = {name: f"{__name__}:{name}" for name in (*OF_ANSWERS, "format_pattern")}
_COMMA_PAIR = re.compile(r"\s*-?\d+,(?!\d{3}\s*$)\d+\s*")  # 0,5 to a spreadsheet, two solutions to a mathematician
_WORDS = re.compile(r"[^\W\d_]{2}|\d ?= ?\$?-?\d")


def final_number(completions: list[Prompt], completion: list[str | None], **_: Any) -> list[float | None]:
    """1 if the answer's final number equals the reference's."""
    number_of = functools.cache(final_number_of)  # a group shares its reference

    def grade(answer: str, reference: str) -> float | None:
        given, expected = map(number_of, _signed(answer, reference))
        return float(given is not None and given.equals(expected)) if expected and expected.values else None

    return _graded(grade, completions, completion)


def exact_match(
    completions: list[Prompt], completion: list[str | None], ignore_case: bool = False, **_: Any
) -> list[float | None]:
    """1 if the answer equals the reference, apart from white space at the ends, line endings and Unicode's forms."""

    def normal(text: str) -> str:
        text = unicodedata.normalize("NFC", text).replace("\r\n", "\n").strip()
        return text.casefold() if ignore_case else text

    def grade(answer: str, reference: str) -> float | None:
        return float(normal(answer) == expected) if (expected := normal(reference)) else None

    return _graded(grade, completions, completion)


def math_answer(completions: list[Prompt], completion: list[str | None], **_: Any) -> list[float | None]:
    """1 if the answer is equivalent to the reference. Two plain numbers are compared here, all else by math-verify."""
    from math_verify import parse, verify
    from math_verify.errors import TimeoutException

    # math-verify times out through a signal, which fails on any other thread.
    seconds = 5 if threading.current_thread() is threading.main_thread() else None

    def grade(answer: str, reference: str) -> float | None:
        if not reference.strip():
            return None
        is_money = "$" in reference and not reference.rstrip().endswith("$")
        if is_money or not re.search(r"\(.*,", reference):  # without a currency, (1,200) may be a point
            answer, reference = _signed(answer, reference)
        given, expected = _plain_number(answer), _plain_number(reference, in_sentence="\n" in reference.strip())
        if given and expected and (given.equals(expected) or not _COMMA_PAIR.fullmatch(reference)):
            return float(given.equals(expected))
        if expected and len(expected.values) == 1 and not _COMMA_PAIR.fullmatch(reference):
            reference = f"{float(expected.values[0]):.15f}" if expected.slack else str(expected.values[0])
        try:
            gold = parse(_delimited(reference, always=True), parsing_timeout=seconds, raise_on_error=True)
        except (Exception, TimeoutException):
            gold = None
        if not gold:
            return None
        try:
            written = parse(_delimited(answer), parsing_timeout=seconds, raise_on_error=True)
            return float(verify(gold, written, timeout_seconds=seconds, raise_on_error=True))
        except TimeoutException:  # On a less busy machine, it might have been right.
            return None
        except Exception:  # sympy raises anything on what a model writes
            return 0.0  # With None, a wrong answer that cannot be read would escape its advantage and the mean.

    return _graded(grade, completions, completion)


def format_pattern(completions: list[Prompt], pattern: str, **_: Any) -> list[float | None]:
    """1 if the regular expression is found in the text. A dot matches newlines too."""
    return [float(re.search(pattern, _text(answer), re.DOTALL) is not None) for answer in completions]


def can_read(name: str, reference: str | None) -> bool:
    """Whether one of `OF_ANSWERS` can grade any answer against this reference."""
    return pkgutil.resolve_name(BUILT_IN[name])(completions=[reference or ""], completion=[reference]) != [None]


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


def _answer(completion: Prompt) -> str:
    return within_answer_tags(answer_of(_text(completion)))


def _graded(
    grade: Callable[[str, str], float | None], completions: list[Prompt], references: list[str | None]
) -> list[float | None]:
    """`grade` gets the answer of each completion and of its reference."""
    return [
        grade(_answer(completion), _answer(reference or ""))
        for completion, reference in zip(completions, references, strict=True)
    ]


def _signed(answer: str, reference: str) -> tuple[str, str]:
    """Where the reference is negative in an accountant's way, the answer may be written so too."""
    plain = with_minus_sign(reference)
    return (answer, reference) if plain == reference else (with_minus_sign(answer), plain)


def _plain_number(text: str, in_sentence: bool = True) -> Number | None:
    """The result, where it is a number alone or in words without a formula. math-verify misreads many such."""
    part = marked_part(text)
    ending = plain_spelling(text.strip().rpartition("\n")[2] if part is None else part)
    has_formula = re.search(r"\\[A-Za-z(\[]|\$(?!-?\d)", ending)
    in_words = (in_sentence or part is not None) and _WORDS.search(ending) and re.search(r"\d", ending)
    number = final_number_of(text) if only_number(ending) or (in_words and not has_formula) else None
    return number if number and number.values else None


def _delimited(text: str, always: bool = False) -> str:
    """math-verify does not know `####`, and reads a formula only between delimiters."""
    last_line = text.strip().rpartition("\n")[2]
    if (part := marked_part(text)) is not None and not re.search(r"(?<!\\)\$", part):
        return f"\\boxed{{{part}}}"
    text = (part or (last_line[4:] if always and last_line.startswith("####") else text)).strip()
    is_delimited = re.search(r"(?<!\\)\$.*\$|\\[(\[]", text, re.DOTALL)
    is_formula = "\n" not in text and (always or not re.search(r"[A-Za-z]{2} [A-Za-z]{2}", text))
    return f"${text.lstrip('$')}$" if is_formula and not is_delimited else text.replace("\\$", "")
