"""Questions about capitals, split by country, and the rules that judge the answers."""

import re
from typing import Any

NAMES = """
France Spain Italy Germany Portugal Greece Poland Austria Hungary Sweden Norway Finland Denmark Ireland Belgium Russia
Japan China India Thailand Vietnam Indonesia Iran Iraq Turkey Egypt Kenya Nigeria Ghana Morocco Canada Mexico Cuba
Brazil Argentina Chile Peru Colombia Australia Romania Bulgaria Serbia Croatia Ukraine Iceland Nepal Pakistan Syria
Jordan Lebanon Libya Tunisia Algeria Ethiopia Uganda Senegal Angola Venezuela Ecuador Uruguay Jamaica Mongolia Latvia
Estonia
"""
FORMS = ("What is the capital of {}?", "Name the capital of {}.", "Tell me the capital of {}.")


def questions(held_out: bool) -> list[dict[str, str]]:
    return [
        {"prompt": form.format(country), "country": country}
        for number, country in enumerate(NAMES.split())
        for form in ([FORMS[number % 3]] if held_out else FORMS)
        if (number % 3 == number // 3 % 3) == held_out
    ]


def teachers_form(completions: list[str], country: list[str], **_: Any) -> list[float]:
    """One sentence, as SmolLM2-Instruct words it."""
    pairs = zip(completions, country, strict=True)
    return [float(bool(re.fullmatch(rf"The capital of {name} is [^.\n]+\.", text.strip()))) for text, name in pairs]


def prints_in_python(completions: list[str], **_: Any) -> list[float]:
    return [float(bool(re.match(r"\s*(```python\s+)?print\(", text))) for text in completions]
