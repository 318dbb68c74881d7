"""Which part of a worked solution is its result."""

import re

from oneloop.data.rewards.numbers import CURRENCY, Number, numbers_in, only_number, plain_spelling

NO_NUMBER = Number(0, 0)  # a result was given, and it is something else
LOOKED_AT = 100  # markers, from the end
_MARKUP = rf"(?:[\s*_`:=≈~]|\\[(\[]|{CURRENCY})*+"
_LABEL = re.compile(rf"{_MARKUP}(?:(?:the )?(?:final )?(?:answer|result)(?: is)?\b|[a-z] ?=)?{_MARKUP}", re.IGNORECASE)
_UNIT = re.compile(r"[^\w\n]*+(?:(?P<words>[^\W\d]++(?: [^\W\d]++){0,2})[^\w\n]*+)?")
_HASHES = re.compile(r"(?<!#)####(?!#)")
_NUMBERED_HEADING = re.compile(r"^ *#+[ *]*(?:(?:step|part|case) \d+|\d+[.)](?=[ *]+\w))", re.IGNORECASE | re.MULTILINE)
_BOX = re.compile(r"\\(?:boxed|fbox) ?\{")
_BETWEEN_BOXES = re.compile(r"[$ ]*(?:,|,? ?and|or)[$ ]*(?:[a-z] ?= ?)?")
_SAID = re.compile(
    rf"\banswer(?:(?P<verb> is\b| would be\b)|[*\"]*:){_MARKUP}(?:about |approximately )?", re.IGNORECASE
)
_SENTENCE_END = re.compile(r"\n|(?<=[.!?])\s+(?=[A-Z(])")
_CORRECTION = re.compile(r"\b(?:wait|actually|rather|instead|correction|wrong|mistake|no,)", re.IGNORECASE)
_BOLD = re.compile(r"\*\*([^*\n]++)\*\*(?!:)")
_ONE_OF_SEVERAL = re.compile(
    rf"(?:[a-z](?:\^\d)?)?[$* ]*(?:[-+*×÷/,]|\\div|\\pm|±|\b(?:or|and|to)\b)[$* ]*(?:{CURRENCY}?-?\d|\\[a-z]|[a-z]\b)"
    r"|[a-cinxyz]\b|\.?\\overline|\^| +(?:hours?|minutes?|feet) +(?:and )?\d"
)
_BEHIND_AN_OPERATOR = re.compile(r"[\w)] ?(?:[+×÷]|\\div|(?<=[\d ])\*|[<>≤≥]|\\[lg]eq?| not) ?\$?\Z")
_ASIDE = re.compile(r"(?<=\w) \([^()]*\)\W*\Z")


def marked_part(text: str) -> str | None:
    """What the last `####` or `\\boxed{}` sets apart, unless the text goes on to correct it."""
    start, part = max(_behind_hashes(text), _boxed(text))
    turn = _CORRECTION.search(text, start) or re.compile(r"\bfinal (?=answer is \W*\d)").search(text, start)
    return None if start < 0 or (turn and _SAID.search(text, turn.end())) else part


def within_answer_tags(text: str) -> str:
    """What the last `<answer>` holds, else the whole text."""
    _, tag, rest = text.rpartition("<answer>")
    content = rest.partition("</answer>")[0]
    return content if tag and content.strip() else text


def final_number_of(text: str) -> Number | None:
    """The marked one, else the one that is called the answer, else the one that the last sentence comes to."""
    if number := only_number(text):
        return number
    text = plain_spelling(text)
    if (part := marked_part(text)) is not None:
        return _result_in(part)
    text = _NUMBERED_HEADING.sub("", text)
    if said := list(_SAID.finditer(text))[-1:]:
        if number := _called_the_answer(text[said[0].end() :], is_label=not said[0]["verb"]):
            return number
    last = next((sentence for sentence in reversed(_SENTENCE_END.split(text)) if next(numbers_in(sentence), None)), "")
    if any(numbers_in(without_aside := _ASIDE.sub("", last))):  # 90 minutes (1.5 hours)
        last = without_aside
    bold = [number for span in _BOLD.findall(last) if (number := only_number(span))]
    if len(bold) == 1 and "=" not in last and not re.match(r"\W*\d+[.):]", last):
        return bold[0]
    numbers = list(numbers_in(last))
    is_unfinished = numbers and _BEHIND_AN_OPERATOR.search(last[: numbers[-1].start][-8:])
    return NO_NUMBER if is_unfinished else numbers[-1] if numbers else None


def _called_the_answer(rest: str, is_label: bool) -> Number | None:
    """`Answer:` also heads whole solutions. So where more numbers follow, it must be just a number and a unit."""
    number = next(numbers_in(rest), None)
    if not number or number.start or _CORRECTION.search(rest):
        return None
    sentence, *later = _SENTENCE_END.split(rest, maxsplit=1)
    if not any(numbers_in("".join(later))):
        return _result_in(sentence)
    statement = rest.partition("\n")[0] if is_label else sentence
    is_list_item = re.match(r"1[.)]\W+\w", statement)
    return number if _UNIT.fullmatch(statement, number.end) and not is_list_item else None


def _result_in(part: str) -> Number:
    """What a calculation comes to, else the first number. `7 or 8` and `2x + 1` are none."""
    if (first := next(numbers_in(part), None)) and re.match(r"[$*]*,? *(?:\(|since|because|as\b)", part[first.end :]):
        part = part[: first.end]  # what follows explains it
    part = re.sub(r"\A(\W*)- ", r"\1-", re.split("[=≈]", part.rstrip("= "))[-1])
    number = next(numbers_in(part), None)
    if not number or _ONE_OF_SEVERAL.match(part, number.end) or _BEHIND_AN_OPERATOR.search(part[: number.start][-8:]):
        return NO_NUMBER
    return number


def _behind_hashes(text: str) -> tuple[int, str]:
    """GSM8K's marker is also a Markdown heading. Where more lines follow, it must hold just a number and a unit."""
    text = text.rstrip()
    for found in reversed(marks := list(_HASHES.finditer(text))[-LOOKED_AT:]):
        line, _, below = text[found.end() :].lstrip().partition("\n")
        if _NUMBERED_HEADING.match(f"# {line}") or not re.search(r"\d|\\[a-z]", line):
            continue
        if not below:
            return found.start(), line.rstrip("# ")
        number, label = next(numbers_in(line), None), _LABEL.match(line)
        if number and label and number.start <= label.end() and (unit := _UNIT.fullmatch(line, number.end)):
            if not (unit["words"] and ("=" in below or len(marks) > 1)):  # `#### 10% discount`, above its calculation
                return found.start(), line
    return -1, ""


def _boxed(text: str) -> tuple[int, str]:
    """Boxes side by side are one result. An empty one is the instruction, repeated. An open one was cut off."""
    start, contents = -1, list[str]()
    for box in reversed(list(_BOX.finditer(text))[-LOOKED_AT:]):
        end = _closing_brace(text, box.end())
        if end is None:
            if not contents and "\n" not in text[box.end() :].rstrip():
                return box.start(), ""
        elif contents and not _BETWEEN_BOXES.fullmatch(text, end + 1, start):
            break
        elif content := text[box.end() : end].strip():
            start, contents = box.start(), [content, *contents]
    return start, ", ".join(dict.fromkeys(contents))


def _closing_brace(text: str, start: int) -> int | None:
    depth = 1
    for brace in re.compile("[{}]").finditer(text, start):
        if not (depth := depth + (1 if brace[0] == "{" else -1)):
            return brace.start()
    return None
