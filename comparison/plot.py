"""Plot the entries' held-out and training curves, each with a band for its spread."""

import math
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import matplotlib
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from oneloop.comparison.entries import Entry, MetricsLine, Result
from oneloop.comparison.examples import read_examples
from oneloop.launch.results.ranking import mean_interval
from oneloop.runtime.errors import printable

MOST_PLOTTED = 10  # entries, one for each of matplotlib's colours
MOST_FILES_READ = 20  # of one run's files of samples, for its band
LONGEST_LABEL = 100


class Point(NamedTuple):
    """A curve's value at one step, and the ends of its band there. A result of evaluate.py has no step."""

    step: int | None
    mean: float
    low: float
    high: float


def plot_curves(file: Path, entries: Sequence[Entry], metric: str | None, set_name: str, score_name: str) -> None:
    """Write a PNG with the held-out `metric`, and the training reward or else the loss, of the first ten entries.

    With several seeds, a band is their range. With one, the held-out band is the 95% interval over the examples, if the
    metric is the mean of `score_name` in the held-out set `set_name`.
    """
    entries = entries[:MOST_PLOTTED]
    lines = [line for entry in entries for result in entry.results for line in result.lines]
    training_metric = "reward/mean" if any("reward/mean" in line for line in lines) else "loss"
    panels: dict[str, list[list[Point]]] = {}
    if metric:
        panels[metric] = [_held_out_curve(entry, metric, set_name, score_name) for entry in entries]
    if lines:
        panels[training_metric] = [
            _curve_over_seeds([result.lines for result in entry.results], training_metric) for entry in entries
        ]

    with matplotlib.rc_context({"text.parse_math": False}):  # A name may have dollar signs.
        figure = Figure(figsize=(11, 4 + 0.25 * len(entries)), layout="constrained")
        all_axes = figure.subplots(1, len(panels), squeeze=False)[0]
        for axes, (title, curves) in zip(all_axes, panels.items(), strict=True):
            for number, curve in enumerate(curves):
                _draw(axes, curve, colour=f"C{number}")
            axes.set(title=printable(title), xlabel="step")
            axes.grid(alpha=0.3)
        figure.legend(
            [Patch(color=f"C{number}") for number in range(len(entries))],
            [printable(entry.name)[-LONGEST_LABEL:] for entry in entries],
            title="A band is the range of the seeds, or for one run the 95% interval over the held-out examples.",
            loc="outside lower center",
        )
        figure.savefig(file, dpi=110)


def _draw(axes: Any, curve: Sequence[Point], colour: str) -> None:
    """Draw a curve with its band. A result of evaluate.py is a dashed line across the whole panel."""
    if not curve:
        return
    steps, means, lows, highs = zip(*curve, strict=True)
    if steps[0] is None:
        axes.axhline(means[0], color=colour, linestyle="--")
        axes.axhspan(lows[0], highs[0], color=colour, alpha=0.15, linewidth=0)
    else:
        axes.plot(steps, means, color=colour, marker="." if len(curve) < 50 else "", linewidth=1.2)
        axes.fill_between(steps, lows, highs, color=colour, alpha=0.15, linewidth=0)


def _curve_over_seeds(lines_by_seed: Sequence[Sequence[MetricsLine]], metric: str) -> list[Point]:
    """Return the metric's mean and range over the seeds, at each step at which all of them have it."""
    curves = [{line["step"]: line[metric] for line in lines if line.get(metric) is not None} for lines in lines_by_seed]
    points = []
    for step in curves[0]:
        values = [curve[step] for curve in curves if step in curve]
        if len(values) == len(curves):
            points.append(Point(step, fmean(values), min(values), max(values)))
    return points


def _held_out_curve(entry: Entry, metric: str, set_name: str, score_name: str) -> list[Point]:
    """Return an entry's held-out curve. That of a single run is thinned out to the files that are read for its band."""
    curve = _curve_over_seeds([result.evaluations for result in entry.results], metric)
    if len(entry.results) > 1 or not curve or not score_name:
        return curve
    thinned = curve[::-1][:: math.ceil(len(curve) / MOST_FILES_READ)][::-1]  # The last point stays.
    return [_with_interval_over_examples(point, entry.results[0], set_name, score_name) for point in thinned]


def _with_interval_over_examples(point: Point, result: Result, set_name: str, score_name: str) -> Point:
    """Return the point with the 95% interval over its evaluation's examples, if their scores were saved."""
    file = result.samples_files.get(point.step)
    examples = [each for each in read_examples(file, result.decoding) if each.set_name == set_name] if file else []
    scores = [example.scores[score_name] for example in examples if score_name in example.scores]
    return Point(point.step, point.mean, *mean_interval(scores)) if len(scores) > 1 else point
