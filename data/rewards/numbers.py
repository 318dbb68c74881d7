"""Numbers as models, people and spreadsheets write them, read exactly."""

import re
import unicodedata
from collections.abc import Iterator, Sequence
from fractions import Fraction
from typing import NamedTuple

MAX_DIGITS = 1000  # of a number, and of the power of ten that it stands for
ROUNDED_FROM = 6  # significant decimal places from which a decimal counts as rounded
SCALES = {"k": 10**3, " thousand": 10**3, " million": 10**6, " billion": 10**9, " trillion": 10**12}

_RAISED = str.maketrans("⁰¹²³⁴⁵⁶⁷⁸⁹⁺⁻", "0123456789+-")
_SPELLINGS = [
    (re.compile(pattern), plain)
    for pattern, plain in {
        r"(?<=\d)(?:\{,\}|,\\!) ?": ",",
        r"\\[,;: ]|(?<=\d)~": " ",
        r"(?<=[A-Za-z]\})(?=\d)": " ",
        r"\\(?:text|textbf|mathrm|mathbf|mbox)\{([^{}]*)\}": r"\1",
        r"\\!|\\(?:left|right|displaystyle)\b": "",
        r"\\([$%])": r"\1",
        r"\\[dtc]frac": r"\\frac",
        r"\\(?:times|cdot)(?![a-z])|[·⋅]": "×",
        r"(?<=\d)\*\*(?=-?\d)": "^",
        r"\\approx": "≈",
        r"\^(?:\{\\circ\}|\\circ)": "°",
        r"\\q?quad": " ",
        r"[−–‒]": "-",
        "⁄": "/",
    }.items()
]
CURRENCY = r"(?:[A-Z]{0,2}[$€£¥₹₩₽₺₪¢]|\b(?:Rs\.?|RM|USD|EUR|GBP|INR|CHF))"
_POWER = r"\^ ?(?:\{ ?[-+]?\d++ ?\}|\([-+]?\d++\)|[-+]?\d++)"
_DECIMAL = "|".join(
    [
        r"[1-9]\d{0,2}(?:,\d{3})++(?!,?\d)(?:\.\d++)?",  # 1,234.5
        r"[1-9]\d?(?:,\d\d){1,20},\d{3}(?!,?\d)(?:\.\d++)?",  # 1,23,456
        r"[1-9]\d{0,2}(?:\.\d{3})++,\d++",  # 1.234,5
        r"[1-9]\d{0,2}(?:\.\d{3}){2,}+(?!\d)",  # 1.234.567
        r"[1-9]\d{0,2}(?:[ '’_]\d{3}(?![\d/]))++(?:[.,]\d++)?",  # 1 234,5
        r"(?<!\d,)(?<![(\[])\d++,\d++(?![,.]?\d)",  # 0,5, but not 1,2,3 or (3,4)
        r"\d++(?:\.\d++)?",
        r"(?<![.\w])\.\d++",
    ]
)
_SIMPLE = rf"(?:{_DECIMAL})(?:[eE][-+]?\d++| ?[×x*] ?10 ?{_POWER}|{_POWER})?"
_NUMBER = re.compile(
    rf"(?P<sign>(?<![A-Za-z\d)\]}}%-])-)?(?:{CURRENCY} ?(?P<inner_sign>-)?)?(?:"
    rf"(?P<whole>\d++ ?)?\\frac ?(?:\{{ ?(?P<top>-?{_SIMPLE}) ?\}}|(?P<top_digit>\d))"
    rf" ?(?:\{{ ?(?P<bottom>-?{_SIMPLE}) ?\}}|(?P<bottom_digit>\d))"
    r"|(?P<mixed>\d++) (?P<mixed_top>\d{1,2})/(?P<mixed_bottom>\d{1,3})(?![\d/]|\.\d)"
    rf"|(?P<first>{_SIMPLE})(?: ?/ ?(?P<second>{_SIMPLE}))?"
    rf")(?: ?(?P<percent>%|per ?cent\b)|(?P<scale>(?i:{'|'.join(SCALES)}))\b)?"
)
# Digits that are part of a word or a unit: x_1, H2O, cm^2.
_NO_NUMBER_BEHIND = re.compile(r"(?:[A-Za-z]|[A-Za-z_}]_\{?|[A-Za-z})]\^[{(]?-?)\Z")
# Digits that are part of a larger value: \sqrt{2}, \frac{x}{2}, 2\pi, 3:45, 1/2/2024, #DIV/0!.
_GOES_ON_BEFORE = re.compile(
    r"(?:(?:\\sqrt(?:\[\d\])?|sqrt|√|\\frac|\\(?:log|ln|sin|cos|tan)) ?[{(]?|\}\{|\d[:/]|#DIV/|(?:pi|π) ?/ ?)\Z"
)
_GOES_ON_BEHIND = re.compile(r" ?(?:\\?pi\b|π|\\sqrt|√|\\frac)|[:/]\d")
_DRESSING = re.compile(rf"(?:[\s*`~≈.+]|{CURRENCY}|\b[A-Z]{{3}}\b|\\[()\[\]])*+")
_ACCOUNTING = re.compile(rf"\s*{CURRENCY}?\s*\((?=.*(?:{CURRENCY}|,\d{{3}}|\.\d))([^()-]+)\)\s*")
_TRAILING_MINUS = re.compile(r"([^()-]*\d)[-−]\s*")


class Number(NamedTuple):
    """`values` is empty for what is no plain number. `50%` has two: 0.5, and 50 where the unit goes without saying."""

    start: int
    end: int
    values: tuple[Fraction, ...] = ()
    slack: Fraction = Fraction(0)  # half a unit of the last place, if it looks rounded

    def equals(self, other: "Number") -> bool:
        count = 1 if len(self.values) == len(other.values) else 2
        return any(
            abs(a - b) <= max(self.slack, other.slack) for a in self.values[:count] for b in other.values[:count]
        )


def plain_spelling(text: str) -> str:
    """One spelling for each sign that LaTeX and Unicode have several of. `numbers_in` takes such a text."""
    if not text.isascii():
        text = re.sub("[⁰¹²³⁴⁵⁶⁷⁸⁹⁺⁻]+", lambda found: f"^{{{found[0].translate(_RAISED)}}}", text)
        text = re.sub(r"(?<=\d)(?=[¼-¾⅐-⅞])", " ", text)
        text = unicodedata.normalize("NFKC", re.sub("[₀-₉]", "", text))
    for pattern, plain in _SPELLINGS:
        text = pattern.sub(plain, text)
    return text


def numbers_in(text: str) -> Iterator[Number]:
    for found in _NUMBER.finditer(text):
        before = text[max(0, found.start() - 12) : found.start()]
        if _GOES_ON_BEFORE.search(before) or _GOES_ON_BEHIND.match(text, found.end()):
            yield Number(*found.span())
        elif not (found[0][0].isdigit() and _NO_NUMBER_BEHIND.search(before)):
            try:
                yield _number(found)
            except (ZeroDivisionError, OverflowError):
                yield Number(*found.span())


def only_number(text: str) -> Number | None:
    """The number that a text consists of, with any currency and markup."""
    text = plain_spelling(text)
    number = next(numbers_in(text), None)
    if number and number.values and _DRESSING.fullmatch(f"{text[: number.start]} {text[number.end :]}"):
        return number
    return None


def with_minus_sign(cell: str) -> str:
    """`($1,200)` and `1200-` are an accountant's -1200."""
    owed = (_ACCOUNTING.fullmatch(cell) or _TRAILING_MINUS.fullmatch(cell)) if len(cell) < 100 else None
    return f"-{owed[1].strip()}" if owed and only_number(owed[1]) else cell


def may_be_negative(cell: str) -> bool:
    """`(5)` may be an accountant's -5, or the fifth choice."""
    return bool(re.fullmatch(r"\s*\(\d+\)\s*", cell))


def in_doubt(texts: Sequence[str]) -> tuple[int, int] | None:
    """Beside `0,5`, the numbers `12.000` and `1,250` may not be meant as in English. The places of such a pair."""
    forms = r"\d[\d.]*,(?:\d\d?|\d{4,})", r"[1-9]\d{0,2}[.,]\d{3}"
    patterns = [re.compile(rf"\W{{0,3}}{form}\W{{0,3}}") for form in forms]
    comma, doubtful = (next((n for n, text in enumerate(texts) if p.fullmatch(text)), None) for p in patterns)
    return None if comma is None or doubtful is None else (comma, doubtful)


def _number(found: re.Match[str]) -> Number:
    if len(found[0]) > MAX_DIGITS:
        raise OverflowError
    top = found["top"] or found["top_digit"] or found["mixed_top"] or found["first"]
    bottom = found["bottom"] or found["bottom_digit"] or found["mixed_bottom"] or found["second"]
    value, slack = _simple(top)
    if bottom:
        value, slack = int(found["whole"] or found["mixed"] or 0) + value / _simple(bottom)[0], Fraction(0)
    value *= -1 if found["sign"] or found["inner_sign"] else 1
    unit = Fraction(1, 100) if found["percent"] else SCALES.get((found["scale"] or "").lower(), 1)
    return Number(*found.span(), (value * unit, value) if unit != 1 else (value,), slack * min(unit, 1))


def _simple(text: str) -> tuple[Fraction, Fraction]:
    """A decimal with any power, and its slack."""
    digits, *rest = re.split(r"([eE]| ?[×x*] ?10 ?\^|\^)", text)
    power = int(re.sub(r"[ {}()]", "", rest[1])) if rest else 0
    if abs(power) > MAX_DIGITS:
        raise OverflowError
    digits = re.sub("[ '’_]", "", digits) if re.search("[ '’_]", digits) else _without_groups(digits)
    digits = digits.replace(",", ".")
    value, places = Fraction(digits), len(digits.partition(".")[2])
    if rest and rest[0] == "^":
        return (abs(value) ** power) * (-1 if value < 0 else 1), Fraction(0)
    is_rounded = len(digits.replace(".", "").lstrip("-0")) >= ROUNDED_FROM and places - power >= ROUNDED_FROM
    # A float has 15 good digits, whatever is printed of it.
    slack = (
        max(Fraction(1, 2 * 10**places), min(abs(value) / 10**14, Fraction(1, 10**6))) if is_rounded else Fraction(0)
    )
    return value * Fraction(10) ** power, slack * Fraction(10) ** power


def _without_groups(digits: str) -> str:
    """One comma before three digits separates thousands, and one point never does."""
    if re.fullmatch(r"-?[1-9]\d{0,2}(,\d{2,3})*,\d{3}(\.\d+)?", digits):
        return digits.replace(",", "")
    return digits.replace(".", "") if "," in digits or digits.count(".") > 1 else digits
