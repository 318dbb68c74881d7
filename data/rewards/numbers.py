"""Parses numbers as models, people and spreadsheets write them, into exact fractions."""

import re
import unicodedata
from collections.abc import Iterator, Sequence
from fractions import Fraction
from typing import NamedTuple

MAX_DIGITS = 1000  # the limit on the length of a number, and on its exponent
MIN_ROUNDED_PLACES = 6  # A decimal with so many places, and so many significant digits, counts as rounded.
SCALES = {"k": 10**3, " thousand": 10**3, " million": 10**6, " billion": 10**9, " trillion": 10**12}

_SUPERSCRIPTS = str.maketrans("⁰¹²³⁴⁵⁶⁷⁸⁹⁺⁻", "0123456789+-")
# `normalize_notation` makes these replacements, in this order.
_REPLACEMENTS = [
    (re.compile(pattern), replacement)
    for pattern, replacement in {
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
_SCIENTIFIC = rf"(?:{_DECIMAL})(?:[eE][-+]?\d++| ?[×x*] ?10 ?{_POWER}|{_POWER})?"
# A number is a sign and a currency, then a LaTeX fraction, a mixed number, or a decimal with any divisor, and then a
# percent sign or a scale.
_NUMBER = re.compile(
    rf"(?P<sign>(?<![A-Za-z\d)\]}}%-])-)?(?:{CURRENCY} ?(?P<inner_sign>-)?)?(?:"
    rf"(?P<whole>\d++ ?)?\\frac ?(?:\{{ ?(?P<top>-?{_SCIENTIFIC}) ?\}}|(?P<top_digit>\d))"
    rf" ?(?:\{{ ?(?P<bottom>-?{_SCIENTIFIC}) ?\}}|(?P<bottom_digit>\d))"
    r"|(?P<mixed>\d++) (?P<mixed_top>\d{1,2})/(?P<mixed_bottom>\d{1,3})(?![\d/]|\.\d)"
    rf"|(?P<first>{_SCIENTIFIC})(?: ?/ ?(?P<second>{_SCIENTIFIC}))?"
    rf")(?: ?(?P<percent>%|per ?cent\b)|(?P<scale>(?i:{'|'.join(SCALES)}))\b)?"
)
# After this, digits are part of a word or a unit, as in x_1, H2O and cm^2.
_WORD_BEFORE = re.compile(r"(?:[A-Za-z]|[A-Za-z_}]_\{?|[A-Za-z})]\^[{(]?-?)\Z")
# Beside these two, digits are part of a larger value, as in \sqrt{2}, \frac{x}{2}, 2\pi, 3:45, 1/2/2024 and #DIV/0!.
_EXPRESSION_BEFORE = re.compile(
    r"(?:(?:\\sqrt(?:\[\d\])?|sqrt|√|\\frac|\\(?:log|ln|sin|cos|tan)) ?[{(]?|\}\{|\d[:/]|#DIV/|(?:pi|π) ?/ ?)\Z"
)
_EXPRESSION_AFTER = re.compile(r" ?(?:\\?pi\b|π|\\sqrt|√|\\frac)|[:/]\d")
_MARKUP_AND_CURRENCY = re.compile(rf"(?:[\s*`~≈.+]|{CURRENCY}|\b[A-Z]{{3}}\b|\\[()\[\]])*+")
_ACCOUNTING_BRACKETS = re.compile(rf"\s*{CURRENCY}?\s*\((?=.*(?:{CURRENCY}|,\d{{3}}|\.\d))([^()-]+)\)\s*")
_TRAILING_MINUS = re.compile(r"([^()-]*\d)[-−]\s*")
_DECIMAL_COMMA = re.compile(r"\W{0,3}\d[\d.]*,(?:\d\d?|\d{4,})\W{0,3}")  # 0,5
_AMBIGUOUS_SEPARATOR = re.compile(r"\W{0,3}[1-9]\d{0,2}[.,]\d{3}\W{0,3}")  # 12.000 and 1,250


class Number(NamedTuple):
    """A number that was found at `text[start:end]`.

    `values` usually has one entry. With a percent sign or a scale it has two: `50%` is 0.5, and also 50 for comparing
    with a number that leaves the unit out. It is empty for digits that are not a plain number, as in `\\sqrt{2}`.
    """

    start: int
    end: int
    values: tuple[Fraction, ...] = ()
    tolerance: Fraction = Fraction(0)  # half a unit of the last decimal place, if the number looks rounded

    def equals(self, other: "Number") -> bool:
        """Whether two parsed numbers are equal within the larger of their rounding tolerances.

        If only one has a percent sign or a scale such as "million", it may be ignored: `50%` equals both 0.5 and 50.
        """
        count = 1 if len(self.values) == len(other.values) else 2
        tolerance = max(self.tolerance, other.tolerance)
        return any(abs(a - b) <= tolerance for a in self.values[:count] for b in other.values[:count])


def normalize_notation(text: str) -> str:
    """Rewrite LaTeX and Unicode math to one plain spelling, such as `\\dfrac` to `\\frac` and `\\cdot` to `×`.

    It also unwraps `\\text{}`, drops LaTeX spacing and Unicode subscripts, and applies NFKC normalization.
    """
    if not text.isascii():
        text = re.sub("[⁰¹²³⁴⁵⁶⁷⁸⁹⁺⁻]+", lambda match: "^{" + match[0].translate(_SUPERSCRIPTS) + "}", text)
        text = re.sub(r"(?<=\d)(?=[¼-¾⅐-⅞])", " ", text)
        text = re.sub("[₀-₉]", "", text)
        text = unicodedata.normalize("NFKC", text)
    for pattern, replacement in _REPLACEMENTS:
        text = pattern.sub(replacement, text)
    return text


def numbers_in(text: str) -> Iterator[Number]:
    """Yield the position and the exact value of each number in a text that has been through `normalize_notation`.

    Digits within a word are skipped. Digits within a larger expression, as in `\\sqrt{2}`, give a `Number` without
    values.
    """
    for match in _NUMBER.finditer(text):
        before = text[max(0, match.start() - 12) : match.start()]
        if _EXPRESSION_BEFORE.search(before) or _EXPRESSION_AFTER.match(text, match.end()):
            yield Number(match.start(), match.end())
            continue
        if match[0][0].isdigit() and _WORD_BEFORE.search(before):
            continue
        try:
            yield _parse_number(match)
        except (ZeroDivisionError, OverflowError):
            yield Number(match.start(), match.end())


def sole_number(text: str) -> Number | None:
    """Return the number if the text is nothing but one number, with any currency and markup. Otherwise return None."""
    text = normalize_notation(text)
    number = next(numbers_in(text), None)
    if number is None or not number.values:
        return None
    surroundings = f"{text[: number.start]} {text[number.end :]}"
    return number if _MARKUP_AND_CURRENCY.fullmatch(surroundings) else None


def with_minus_sign(cell: str) -> str:
    """Rewrite an accountant's negative, `($1,200)` or `1200-`, with a leading minus. Return other text unchanged.

    A bare integer in brackets, such as `(5)`, is not taken for a negative.
    """
    if len(cell) >= 100:
        return cell
    negative = _ACCOUNTING_BRACKETS.fullmatch(cell) or _TRAILING_MINUS.fullmatch(cell)
    if negative and sole_number(negative[1]):
        return f"-{negative[1].strip()}"
    return cell


def may_be_negative(cell: str) -> bool:
    """Whether the text is an integer in brackets. `(5)` may be an accountant's -5, or the fifth choice."""
    return bool(re.fullmatch(r"\s*\(\d+\)\s*", cell))


def find_ambiguous_separators(texts: Sequence[str]) -> tuple[int, int] | None:
    """Find a sign that these numbers do not use English separators: one like `0,5`, and one like `12.000` or `1,250`.

    Returns the index of the first text of each kind, or None unless both kinds occur.
    """
    comma_index = next((index for index, text in enumerate(texts) if _DECIMAL_COMMA.fullmatch(text)), None)
    ambiguous_index = next((index for index, text in enumerate(texts) if _AMBIGUOUS_SEPARATOR.fullmatch(text)), None)
    if comma_index is None or ambiguous_index is None:
        return None
    return comma_index, ambiguous_index


def _parse_number(match: re.Match[str]) -> Number:
    """Convert a regular expression match of a decimal, a fraction or a mixed number to a `Number` with its exact value.

    With a percent sign or a scale such as "million", it has two values: scaled, and as written. Raises `OverflowError`
    or `ZeroDivisionError` if it has no usable value.
    """
    if len(match[0]) > MAX_DIGITS:
        raise OverflowError
    numerator = match["top"] or match["top_digit"] or match["mixed_top"] or match["first"]
    denominator = match["bottom"] or match["bottom_digit"] or match["mixed_bottom"] or match["second"]
    value, tolerance = _parse_scientific(numerator)
    if denominator:
        integer_part = int(match["whole"] or match["mixed"] or 0)
        divisor, _ = _parse_scientific(denominator)
        value = integer_part + value / divisor
        tolerance = Fraction(0)
    if match["sign"] or match["inner_sign"]:
        value = -value

    unit = Fraction(1, 100) if match["percent"] else SCALES.get((match["scale"] or "").lower(), 1)
    values = (value,) if unit == 1 else (value * unit, value)
    return Number(match.start(), match.end(), values, tolerance * min(unit, 1))


def _parse_scientific(text: str) -> tuple[Fraction, Fraction]:
    """Return the exact value and the tolerance of a decimal with an optional power, as in `1.5e3`, `1.5×10^3` or `2^3`.

    The tolerance is about half a unit of the last place if the decimal is long enough to look rounded, and otherwise 0.
    """
    digits, *power = re.split(r"([eE]| ?[×x*] ?10 ?\^|\^)", text)
    operator = ""
    exponent = 0
    if power:
        operator = power[0]
        exponent = int(re.sub(r"[ {}()]", "", power[1]))
    if abs(exponent) > MAX_DIGITS:
        raise OverflowError
    digits = _without_thousands_separators(digits).replace(",", ".")
    value = Fraction(digits)
    if operator == "^":
        magnitude = abs(value) ** exponent
        return (-magnitude if value < 0 else magnitude), Fraction(0)

    decimal_places = len(digits.partition(".")[2])
    significant_digits = len(digits.replace(".", "").lstrip("-0"))
    tolerance = Fraction(0)
    if significant_digits >= MIN_ROUNDED_PLACES and decimal_places - exponent >= MIN_ROUNDED_PLACES:
        half_of_last_place = Fraction(1, 2 * 10**decimal_places)
        float_error = min(abs(value) / 10**14, Fraction(1, 10**6))  # A float has 15 good digits, however it is printed.
        tolerance = max(half_of_last_place, float_error)
    scale = Fraction(10) ** exponent
    return value * scale, tolerance * scale


def _without_thousands_separators(digits: str) -> str:
    """Remove the thousands separators from a number's text, and keep its decimal point or decimal comma.

    `1,234` and `1.234.567` lose their separators, `1.234,5` becomes `1234,5`, and `1.234` and `0,5` are unchanged.
    """
    if re.search("[ '’_]", digits):
        return re.sub("[ '’_]", "", digits)
    if re.fullmatch(r"-?[1-9]\d{0,2}(,\d{2,3})*,\d{3}(\.\d+)?", digits):
        return digits.replace(",", "")
    if "," in digits or digits.count(".") > 1:
        return digits.replace(".", "")
    return digits
