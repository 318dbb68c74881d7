"""Which part of a worked solution is its result."""

import re

from oneloop.data.numbers import CURRENCY, Number, numbers_in, only_number, plain_spelling

_MARKUP = rf"(?:[\s*_`:=≈~]|\\[(\[]|\\approx|{CURRENCY})*+"
_HASHES = re.compile(r"(?<!#)####(?!#)")
_LABEL = re.compile(rf"{_MARKUP}(?:(?:the )?(?:final )?(?:answer|result)(?: is)?\b|[a-z] ?=)?{_MARKUP}", re.IGNORECASE)
_UNIT = re.compile(r"[^\w\n]*+(?:[^\W\d]++[^\w\n]*+)?")
_BOX = re.compile(r"\\(?:boxed|fbox) ?\{")
_SAID = re.compile(rf"\banswer(?: is\b| would be\b|\**:){_MARKUP}(?:about |approximately )?", re.IGNORECASE)
_SECOND_THOUGHTS = re.compile(r"\b(?:or|but|wait|no|actually|rather|instead|however|correction|wrong)\b", re.IGNORECASE)
_ARITHMETIC = re.compile(r"(?:[-+*/×x÷^()$.,\d ])*+=")
_BOLD = re.compile(r"(?<=\S )\*\*([^*\n]++)\*\*")


def marked_part(text: str) -> str | None:
    """What the last `####` or `\\boxed{}` sets apart."""
    start, part = max(_behind_hashes(text), _boxed(text))
    return part if start >= 0 else None


def within_answer_tags(text: str) -> str:
    """What the last `<answer>` holds, else the whole text."""
    _, tag, rest = text.rpartition("<answer>")
    content = rest.partition("</answer>")[0]
    return content if tag and content.strip() else text


def final_number_of(text: str) -> Number | None:
    """The marked one, else the one that is called the answer or is bold in the last line, else the last."""
    if number := only_number(text := within_answer_tags(text)):
        return number
    text = plain_spelling(text)
    if (part := marked_part(text)) is not None:
        return _result_in(part)
    line = next((line for line in reversed(text.split("\n")) if next(numbers_in(line), None)), None)
    if line is None:
        return None
    said = [text[found.end() :] for found in list(_SAID.finditer(text))[-1:]]
    bold = [line[found.start(1) :] for found in list(_BOLD.finditer(line))[-1:]]
    for rest in (*said, *bold):
        number = next(numbers_in(rest), None)
        if number and number.start == 0 and not _SECOND_THOUGHTS.search(rest):
            return _result_in(rest.partition("\n")[0], hedged=False)
    return list(numbers_in(line))[-1]


def _result_in(part: str, hedged: bool = True) -> Number | None:
    """The first number, or what a calculation that starts with it comes to. `7 or 8` and `3 + 4` are no number."""
    if number := only_number(part):
        return number
    start = 0
    for number in numbers_in(part):
        if number.start < start:
            continue
        if calculation := _ARITHMETIC.match(part, number.end):
            start = calculation.end()
        elif re.match(rf"[ $]*(?:[-+*×]|or|,|\\pm|±) *{CURRENCY}?-?\d", part[number.end :]) and hedged:
            return Number(number.start, number.end)
        else:
            return number
    return None


def _behind_hashes(text: str) -> tuple[int, str]:
    """GSM8K's marker is also a Markdown heading. Where more lines follow, it must hold just a number and a unit."""
    text = text.rstrip()
    for found in reversed(list(_HASHES.finditer(text))[-100:]):
        line, _, below = text[found.end() :].lstrip().partition("\n")
        starts_line = not text[text.rfind("\n", 0, found.start()) + 1 : found.start()].strip()
        if not below or not starts_line:
            return found.start(), line
        number, label = next(numbers_in(line), None), _LABEL.match(line)
        if number and label and number.start <= label.end() and _UNIT.fullmatch(line, number.end):
            if not re.match(r"[.):]\W*\w", line[number.end :]):  # 1. Costs
                return found.start(), line
    return -1, ""


def _boxed(text: str) -> tuple[int, str]:
    """An empty box is the instruction, repeated. One that is never closed was cut off."""
    for box in reversed(list(_BOX.finditer(text))[-100:]):
        depth = 1
        for brace in re.compile("[{}]").finditer(text, box.end()):
            if not (depth := depth + (1 if brace[0] == "{" else -1)):
                if content := text[box.end() : brace.start()].strip():
                    return box.start(), content
                break
    return -1, ""
