"""The judge's results as JSON, as a page of Markdown, and as a plot."""

import importlib.util
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

from oneloop.runtime import files
from oneloop.runtime.errors import UserError
from oneloop.runtime.logs.json_text import to_json
from oneloop.runtime.redaction import redact
from oneloop.tasks.goals.measures import STRATA

JudgeResults = dict[str, Any]
REPORT_FILES = ("report.md", "report.png", "results.json")
MAX_FLIPS = 0.3
MAX_TIES = 0.9
MIN_CONVERSATIONS = 30


def require_matplotlib() -> None:
    if importlib.util.find_spec("matplotlib") is None:
        raise UserError("The judge's report has a plot, which needs `pip install matplotlib`.")


def write_report(folder: Path, results: JudgeResults) -> str:
    """Returns what to print."""
    pairs = results["pairs"]
    strata = [name for name in STRATA if any(name in pair["strata"] for pair in pairs)]
    summary = [
        f"Verdicts are model-labelled, by {_code(results['judge'])}, on {results['items']:,} turns of "
        f"{results['conversations']:,} conversations from {results['split']}.json. A win rate is that of the first "
        "arm, a tie counts half, and intervals resample whole conversations.",
        _table(
            ["Pair", "Win rate (95% interval)", "Turns", "Ties", "Order flips", "Unreadable"],
            [
                [_name(p), _rate(p), p["items"], _share(p["ties"]), _share(p["order_flips"]), p["unreadable"]]
                for p in pairs
            ],
        ),
        _table(
            ["Arm", "Mean words", "Goal echo", "Degenerate"],
            [
                [arm, f"{m['words']:.1f}", _share(m["goal_echo"]), _share(m["degenerate"])]
                for arm, m in results["arms"].items()
            ],
        ),
        *(f"**Warning:** {text}" for text in _warnings(results)),
    ]
    by_stratum = _table(["Pair", *strata], [[_name(p), *(_rate(p["strata"].get(s)) for s in strata)] for p in pairs])
    page = ["# Goal contexts, judged", *summary, "![Win rates and reply lengths](report.png)", "## By turn", by_stratum]
    _plot(folder / "report.png", results)
    files.write_text(folder / "results.json", to_json(results, indent=1) + "\n")
    files.write_text(folder / "report.md", redact("\n\n".join(page)) + "\n")
    return "\n\n".join([*summary, f"The report: {folder / 'report.md'}"])


def _warnings(results: JudgeResults) -> Iterator[str]:
    pairs = results["pairs"]
    if unread := [_name(pair) for pair in pairs if not pair["items"]]:
        yield f"no verdict could be read for {', '.join(unread)}. Turn the judge's reasoning off."
    if flipping := [_name(pair) for pair in pairs if (pair["order_flips"] or 0) > MAX_FLIPS]:
        yield f"over {MAX_FLIPS:.0%} of verdicts change with the order for {', '.join(flipping)}. Use a stronger judge."
    if fmean(pair["ties"] or 0 for pair in pairs) > MAX_TIES:
        yield f"over {MAX_TIES:.0%} of verdicts are ties, so 0.5 does not show that the arms are equal."
    for pair in pairs:
        if set(pair["arms"]) == {"base", "base_again"} and pair["interval"]:
            if not pair["interval"][0] <= 0.5 <= pair["interval"][1]:
                yield "the base model against itself does not cover 0.5, so the intervals may be too narrow."
    if results["conversations"] < MIN_CONVERSATIONS:
        yield f"with fewer than {MIN_CONVERSATIONS} conversations, bootstrap intervals are too narrow."


def _plot(path: Path, results: JudgeResults) -> None:
    from matplotlib.figure import Figure

    pairs, arms = results["pairs"], results["arms"]
    figure = Figure(figsize=(9, 1.3 + 0.3 * max(len(pairs), len(arms))), layout="constrained")
    rates, lengths = figure.subplots(1, 2)
    rates.axvline(0.5, color="grey", linewidth=0.8)
    for row, pair in enumerate(pairs):
        if pair["interval"]:
            rates.plot(pair["interval"], [row, row], color="C0", marker="|")
        if pair["items"]:
            rates.plot([pair["win_rate"]], [row], color="C0", marker="o")
    rates.set_yticks(range(len(pairs)), [_name(pair) for pair in pairs])
    rates.set(xlim=(-0.02, 1.02), ylim=(len(pairs) - 0.5, -0.5), title="Win rate, 95% interval (model-labelled)")
    lengths.barh(list(arms), [measures["words"] for measures in arms.values()])
    lengths.invert_yaxis()
    lengths.set(title="Mean words per reply")
    figure.savefig(path, dpi=90)


def _table(header: Sequence[str], rows: Sequence[Sequence[Any]]) -> str:
    return "\n".join(f"| {' | '.join(map(str, row))} |" for row in (header, ["---"] * len(header), *rows))


def _name(pair: JudgeResults) -> str:
    return " vs ".join(pair["arms"])


def _rate(estimate: JudgeResults | None) -> str:
    if not (estimate and estimate["items"]):
        return "none"
    interval = " ({:.3f} to {:.3f})".format(*estimate["interval"]) if estimate["interval"] else ""
    return f"{estimate['win_rate']:.3f}{interval}"


def _share(value: float | None) -> str:
    return "none" if value is None else f"{value:.1%}"


def _code(text: str) -> str:
    """A user's text, which Markdown must not act on."""
    return f"`{' '.join(text.replace('`', ' ').split())}`"
