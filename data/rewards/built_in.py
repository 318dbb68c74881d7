"""The built-in reward functions. They have TRL's signature, like a user's own.

`completions` are the model's, and `completion` is the data's column of reference answers. A function returns None for a
sample that it cannot grade, and the logs count those apart from wrong answers.
"""

import functools
import importlib.util
import pkgutil
import re
import threading
import unicodedata
from collections.abc import Callable
from typing import Any

from oneloop.data.rewards.final_answer import final_number_of, marked_result, within_answer_tags
from oneloop.data.rewards.numbers import Number, normalize_notation, sole_number, with_minus_sign
from oneloop.records import Prompt
from oneloop.records.thinking import answer_of

# These rewards compare the answer after the thinking with a reference.
ANSWER_REWARDS = ("final_number", "exact_match", "math_answer")
BUILT_IN = {name: f"{__name__}:{name}" for name in (*ANSWER_REWARDS, "format_pattern")}
MATH_VERIFY_SECONDS = 5
# A spreadsheet means one number by `0,5`, and a mathematician means two solutions.
_COMMA_PAIR = re.compile(r"\s*-?\d+,(?!\d{3}\s*$)\d+\s*")
_WORDS_OR_CALCULATION = re.compile(r"[^\W\d_]{2}|\d ?= ?\$?-?\d")


def final_number(completions: list[Prompt], completion: list[str | None], **_: Any) -> list[float | None]:
    """Give each completion 1 if its final number equals that of its reference answer, and 0 if not.

    `completion` holds the reference answers. A reference without a number gives None. Think blocks are ignored.
    """
    number_of = functools.cache(final_number_of)  # A group's samples share their reference.

    def grade(answer: str, reference: str) -> float | None:
        """Give 1 if the answer's final number equals the reference's, 0 if not, and None if the reference has none."""
        answer, reference = _normalize_negatives(answer, reference)
        given = number_of(answer)
        expected = number_of(reference)
        if expected is None or not expected.values:
            return None
        return float(given is not None and given.equals(expected))

    return _grade_each(grade, completions, completion)


def exact_match(
    completions: list[Prompt], completion: list[str | None], ignore_case: bool = False, **_: Any
) -> list[float | None]:
    """Give each completion 1 if its answer equals its reference answer in `completion`, and 0 if not.

    The answer is the text after any think block, or inside `<answer>` tags. Both texts are stripped and NFC-normalized,
    and CRLF counts as LF. An empty reference gives None.
    """

    def normalize(text: str) -> str:
        """Apply NFC normalization, turn CRLF into LF, strip the text, and fold its case if `ignore_case` is set."""
        text = unicodedata.normalize("NFC", text).replace("\r\n", "\n").strip()
        return text.casefold() if ignore_case else text

    def grade(answer: str, reference: str) -> float | None:
        """Give 1 if the normalized answer equals the normalized reference, 0 if not, and None if that is empty."""
        expected = normalize(reference)
        return float(normalize(answer) == expected) if expected else None

    return _grade_each(grade, completions, completion)


def math_answer(completions: list[Prompt], completion: list[str | None], **_: Any) -> list[float | None]:
    """Give each completion 1 if its answer is mathematically equivalent to its reference in `completion`, and 0 if not.

    Two plain numbers are compared by our own parser, and everything else by math-verify. The reward is None if the
    reference cannot be parsed, or if math-verify times out.
    """
    from math_verify import parse, verify
    from math_verify.errors import TimeoutException

    # math-verify times out through a signal, which works only on the main thread.
    seconds = MATH_VERIFY_SECONDS if threading.current_thread() is threading.main_thread() else None

    def grade(answer: str, reference: str) -> float | None:
        """Give 1 or 0 by comparing plain numbers directly, and anything else with math-verify, or None if unable."""
        if not reference.strip():
            return None
        is_money = "$" in reference and not reference.rstrip().endswith("$")
        if is_money or not re.search(r"\(.*,", reference):  # Without a currency, (1,200) may be a point.
            answer, reference = _normalize_negatives(answer, reference)

        given = _plain_number(answer)
        expected = _plain_number(reference, allow_sentence="\n" in reference.strip())
        may_be_two_solutions = _COMMA_PAIR.fullmatch(reference)
        if given and expected:
            if given.equals(expected):
                return 1.0
            if not may_be_two_solutions:
                return 0.0
        if expected and len(expected.values) == 1 and not may_be_two_solutions:
            value = expected.values[0]
            reference = f"{float(value):.15f}" if expected.tolerance else str(value)
        return grade_with_math_verify(answer, reference)

    def grade_with_math_verify(answer: str, reference: str) -> float | None:
        """Give 1 if math-verify finds the two equivalent, 0 if not, and None on a timeout or a bad reference."""
        try:
            gold = parse(_for_math_verify(reference, is_reference=True), parsing_timeout=seconds, raise_on_error=True)
        except (Exception, TimeoutException):
            gold = None
        if not gold:
            return None
        try:
            parsed_answer = parse(_for_math_verify(answer), parsing_timeout=seconds, raise_on_error=True)
            return float(verify(gold, parsed_answer, timeout_seconds=seconds, raise_on_error=True))
        except TimeoutException:  # On a less busy machine, the answer might have been found right.
            return None
        except Exception:  # sympy can raise any error on what a model writes.
            return 0.0  # With None, a wrong answer that cannot be parsed would escape its advantage and the mean.

    return _grade_each(grade, completions, completion)


def format_pattern(completions: list[Prompt], pattern: str, **_: Any) -> list[float | None]:
    """Give 1 if the regular expression is found in the completion, and 0 if not. A dot matches newlines too."""
    return [float(re.search(pattern, _text_of(item), re.DOTALL) is not None) for item in completions]


def can_grade_against(name: str, reference: str | None) -> bool:
    """Whether the built-in reward `name`, which compares answers, can grade anything against this reference."""
    reward_function = pkgutil.resolve_name(BUILT_IN[name])
    return reward_function(completions=[reference or ""], completion=[reference]) != [None]


def setup_problem(name: str, args: dict[str, Any]) -> str | None:
    """Return why the built-in reward `name` would fail at its first call with these arguments, or None."""
    if name == "math_answer" and not importlib.util.find_spec("math_verify"):
        return "math_answer needs `pip install math-verify`."
    if name == "exact_match" and not isinstance(args.get("ignore_case", False), bool):
        return "args.ignore_case must be true or false."
    if name == "format_pattern":
        pattern = args.get("pattern")
        if not isinstance(pattern, str):
            return "args.pattern must be a regular expression, in single quotes."
        try:
            re.compile(pattern)
        except (re.error, OverflowError) as error:
            return f"args.pattern {pattern!r:.80} is not a regular expression ({error})."
    return None


def _text_of(completion: Prompt) -> str:
    """Return a completion's text. If it is a list of messages, that is the last message's content."""
    return completion if isinstance(completion, str) else completion[-1]["content"]


def _extract_answer(completion: Prompt) -> str:
    """Return a completion's text after its thinking, or only the part in `<answer>` tags if it has them."""
    return within_answer_tags(answer_of(_text_of(completion)))


def _grade_each(
    grade: Callable[[str, str], float | None], completions: list[Prompt], references: list[str | None]
) -> list[float | None]:
    """Return `grade(answer, reference)` for each pair, using only the text after thinking or in `<answer>` tags."""
    return [
        grade(_extract_answer(completion), _extract_answer(reference or ""))
        for completion, reference in zip(completions, references, strict=True)
    ]


def _normalize_negatives(answer: str, reference: str) -> tuple[str, str]:
    """If the reference is negative in an accountant's way, as in `($1,200)`, rewrite both texts with a minus sign."""
    signed_reference = with_minus_sign(reference)
    if signed_reference == reference:
        return answer, reference
    return with_minus_sign(answer), signed_reference


def _plain_number(text: str, allow_sentence: bool = True) -> Number | None:
    """Return a solution's final result if it is a plain number, alone or in a sentence without a formula, or else None.

    The result is in `\\boxed{}`, after `####`, or else on the last line. Without `allow_sentence`, a last line counts
    only if it is just a number.
    """
    marked = marked_result(text)
    last_line = text.strip().rpartition("\n")[2]
    ending = normalize_notation(last_line if marked is None else marked)
    if not sole_number(ending):
        if marked is None and not allow_sentence:
            return None
        is_sentence_with_number = _WORDS_OR_CALCULATION.search(ending) and re.search(r"\d", ending)
        has_formula = re.search(r"\\[A-Za-z(\[]|\$(?!-?\d)", ending)
        if has_formula or not is_sentence_with_number:
            return None
    number = final_number_of(text)
    return number if number and number.values else None


def _for_math_verify(text: str, is_reference: bool = False) -> str:
    """Rewrite an answer for math-verify's parser: a `####` result goes in `\\boxed{}`, a bare formula in `$...$`.

    A single line is taken for a formula if it is a reference answer, or if it does not look like a sentence.
    """
    marked = marked_result(text)
    if marked is not None and not re.search(r"(?<!\\)\$", marked):
        return f"\\boxed{{{marked}}}"
    last_line = text.strip().rpartition("\n")[2]
    if marked:
        text = marked
    elif is_reference and last_line.startswith("####"):
        text = last_line.removeprefix("####")
    text = text.strip()

    has_delimiters = re.search(r"(?<!\\)\$.*\$|\\[(\[]", text, re.DOTALL)
    is_formula = "\n" not in text and (is_reference or not re.search(r"[A-Za-z]{2} [A-Za-z]{2}", text))
    if is_formula and not has_delimiters:
        return f"${text.lstrip('$')}$"
    return text.replace("\\$", "")
