"""Finds the final result in a worked solution."""

import re
from typing import NamedTuple

from oneloop.data.rewards.numbers import CURRENCY, Number, normalize_notation, numbers_in, sole_number

NOT_A_NUMBER = Number(0, 0)  # This means that the text gives a result, but one that is not a plain number.
MAX_MARKERS = 100  # Only so many of a text's last `####` marks and boxes are looked at.

_MARKUP = rf"(?:[\s*_`:=≈~]|\\[(\[]|{CURRENCY})*+"
# A label such as "Final answer:" or "x =" may come before a result, and a unit of up to three words after it.
_LABEL = re.compile(rf"{_MARKUP}(?:(?:the )?(?:final )?(?:answer|result)(?: is)?\b|[a-z] ?=)?{_MARKUP}", re.IGNORECASE)
_UNIT = re.compile(r"[^\w\n]*+(?:(?P<words>[^\W\d]++(?: [^\W\d]++){0,2})[^\w\n]*+)?")
_HASHES = re.compile(r"(?<!#)####(?!#)")
_NUMBERED_HEADING = re.compile(r"^ *#+[ *]*(?:(?:step|part|case) \d+|\d+[.)](?=[ *]+\w))", re.IGNORECASE | re.MULTILINE)
_BOX = re.compile(r"\\(?:boxed|fbox) ?\{")
_BRACE = re.compile("[{}]")
_BETWEEN_BOXES = re.compile(r"[$ ]*(?:,|,? ?and|or)[$ ]*(?:[a-z] ?= ?)?")
_ANSWER_PHRASE = re.compile(
    rf"\banswer(?:(?P<verb> is\b| would be\b)|[*\"]*:){_MARKUP}(?:about |approximately )?", re.IGNORECASE
)
_FINAL_ANSWER_IS = re.compile(r"\bfinal (?=answer is \W*\d)")
_SENTENCE_END = re.compile(r"\n|(?<=[.!?])\s+(?=[A-Z(])")
_CORRECTION = re.compile(r"\b(?:wait|actually|rather|instead|correction|wrong|mistake|no,)", re.IGNORECASE)
_BOLD = re.compile(r"\*\*([^*\n]++)\*\*(?!:)")
# After a number, this shows that the number is only a part of the result, as in `7 or 8`, `2x` or `2 hours 30`.
_RESULT_GOES_ON = re.compile(
    rf"(?:[a-z](?:\^\d)?)?[$* ]*(?:[-+*×÷/,]|\\div|\\pm|±|\b(?:or|and|to)\b)[$* ]*(?:{CURRENCY}?-?\d|\\[a-z]|[a-z]\b)"
    r"|[a-cinxyz]\b|\.?\\overline|\^| +(?:hours?|minutes?|feet) +(?:and )?\d"
)
_ENDS_IN_OPERATOR = re.compile(r"[\w)] ?(?:[+×÷]|\\div|(?<=[\d ])\*|[<>≤≥]|\\[lg]eq?| not) ?\$?\Z")
_EXPLANATION = re.compile(r"[$*]*,? *(?:\(|since|because|as\b)")
_TRAILING_ASIDE = re.compile(r"(?<=\w) \([^()]*\)\W*\Z")


class _Marked(NamedTuple):
    """A result that `####` or `\\boxed{}` marks, and the position of that marker in the text."""

    start: int
    content: str


def final_number_of(text: str) -> Number | None:
    """Return the number that a worked solution gives as its result, or None if it has no number.

    That is the number in `\\boxed{}` or after `####`, or else the one after "answer is" or "Answer:", or else one from
    the last sentence that has a number. A result such as `2x + 1` gives `NOT_A_NUMBER`.
    """
    number = sole_number(text)
    if number:
        return number
    text = normalize_notation(text)
    marked = marked_result(text)
    if marked is not None:
        return _result_in(marked)
    text = _NUMBERED_HEADING.sub("", text)
    return _number_called_the_answer(text) or _number_in_last_sentence(text)


def marked_result(text: str) -> str | None:
    """Return the text that the last `####` or `\\boxed{}` marks, or None if there is none or it is corrected later."""
    candidates = [marked for marked in (_last_after_hashes(text), _last_boxed(text)) if marked]
    if not candidates:
        return None
    last = max(candidates)
    correction = _CORRECTION.search(text, last.start) or _FINAL_ANSWER_IS.search(text, last.start)
    if correction and _ANSWER_PHRASE.search(text, correction.end()):
        return None
    return last.content


def within_answer_tags(text: str) -> str:
    """Return the content of the last `<answer>` tag, or the whole text if there is none or it is empty."""
    _, tag, after_tag = text.rpartition("<answer>")
    content = after_tag.partition("</answer>")[0]
    return content if tag and content.strip() else text


def _first_number(text: str) -> Number | None:
    return next(numbers_in(text), None)


def _follows_operator(number: Number, text: str) -> bool:
    """Whether an operator, a comparison or "not" stands just before the number, which then is not a result."""
    return bool(_ENDS_IN_OPERATOR.search(text[: number.start][-8:]))


def _number_called_the_answer(text: str) -> Number | None:
    """Return the number directly after the last "answer is" or "Answer:". A result like `7 or 8` gives `NOT_A_NUMBER`.

    Returns None if there is no such number, or if a word like "wait" or "actually" follows. If later sentences have
    numbers too, nothing but a unit may follow the number in its own sentence or line.
    """
    phrases = list(_ANSWER_PHRASE.finditer(text))
    if not phrases:
        return None
    phrase = phrases[-1]
    after_phrase = text[phrase.end() :]
    number = _first_number(after_phrase)
    if not number or number.start > 0 or _CORRECTION.search(after_phrase):
        return None
    sentence, *later_text = _SENTENCE_END.split(after_phrase, maxsplit=1)
    if not _first_number("".join(later_text)):
        return _result_in(sentence)
    statement = sentence if phrase["verb"] else after_phrase.partition("\n")[0]
    is_list_item = re.match(r"1[.)]\W+\w", statement)
    return number if _UNIT.fullmatch(statement, number.end) and not is_list_item else None


def _number_in_last_sentence(text: str) -> Number | None:
    """Take the last sentence that has a number, and return its only bold number, or else its last number.

    A final aside in brackets is ignored. A number after an operator gives `NOT_A_NUMBER`, and no number gives None.
    """
    sentences = _SENTENCE_END.split(text)
    sentence = next((sentence for sentence in reversed(sentences) if _first_number(sentence)), "")
    without_aside = _TRAILING_ASIDE.sub("", sentence)  # In "90 minutes (1.5 hours)", the result is 90.
    if _first_number(without_aside):
        sentence = without_aside

    bold_numbers = [number for span in _BOLD.findall(sentence) if (number := sole_number(span))]
    is_list_item = re.match(r"\W*\d+[.):]", sentence)
    if len(bold_numbers) == 1 and "=" not in sentence and not is_list_item:
        return bold_numbers[0]

    numbers = list(numbers_in(sentence))
    if not numbers:
        return None
    return NOT_A_NUMBER if _follows_operator(numbers[-1], sentence) else numbers[-1]


def _result_in(statement: str) -> Number:
    """Return the first number after a statement's last `=` or `≈`, or its first number if it has neither.

    An explanation after the statement's first number, as in `5, since 2 + 3 = 5`, is ignored. No number, or a result
    such as `7 or 8` or `2x + 1`, gives `NOT_A_NUMBER`.
    """
    first = _first_number(statement)
    if first and _EXPLANATION.match(statement[first.end :]):
        statement = statement[: first.end]  # The rest only explains that number.
    right_side = re.split("[=≈]", statement.rstrip("= "))[-1]
    right_side = re.sub(r"\A(\W*)- ", r"\1-", right_side)  # `- 5` is -5.
    number = _first_number(right_side)
    if not number or _RESULT_GOES_ON.match(right_side, number.end) or _follows_operator(number, right_side):
        return NOT_A_NUMBER
    return number


def _last_after_hashes(text: str) -> _Marked | None:
    """Return the position of the last `####` that marks a result as in GSM8K, and the text after it, or else None.

    `####` is also a Markdown heading. So if more lines follow, its line must hold just a number and a unit.
    """
    text = text.rstrip()
    markers = list(_HASHES.finditer(text))[-MAX_MARKERS:]
    for marker in reversed(markers):
        line, _, text_below = text[marker.end() :].lstrip().partition("\n")
        if _NUMBERED_HEADING.match(f"# {line}") or not re.search(r"\d|\\[a-z]", line):
            continue
        if not text_below:
            return _Marked(marker.start(), line.rstrip("# "))
        number = _first_number(line)
        label = _LABEL.match(line)
        if not number or not label or number.start > label.end():
            continue
        unit = _UNIT.fullmatch(line, number.end)
        if not unit:
            continue
        # `#### 10% discount` is a heading if a calculation follows it, or if there are other such lines.
        is_heading = unit["words"] and ("=" in text_below or len(markers) > 1)
        if not is_heading:
            return _Marked(marker.start(), line)
    return None


def _last_boxed(text: str) -> _Marked | None:
    """Return the position and the content of the last `\\boxed{}`, or None. Boxes side by side are joined by commas.

    An empty box only repeats the instruction, and is skipped. A box that was cut off gives empty content.
    """
    start = 0  # of the earliest box in `contents`
    contents: list[str] = []
    for box in reversed(list(_BOX.finditer(text))[-MAX_MARKERS:]):
        end = _closing_brace(text, box.end())
        if end is None:
            if not contents and "\n" not in text[box.end() :].rstrip():
                return _Marked(box.start(), "")
            continue
        if contents and not _BETWEEN_BOXES.fullmatch(text, end + 1, start):
            break
        content = text[box.end() : end].strip()
        if content:
            start = box.start()
            contents.insert(0, content)
    return _Marked(start, ", ".join(dict.fromkeys(contents))) if contents else None


def _closing_brace(text: str, start: int) -> int | None:
    """Return the position of the brace that closes one that was opened just before `start`, or None."""
    depth = 1
    for brace in _BRACE.finditer(text, start):
        depth += 1 if brace[0] == "{" else -1
        if depth == 0:
            return brace.start()
    return None
