"""The difference between two entries on the same held-out examples, with its interval and the examples that changed.

Shapes: S seeds, E examples.
"""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from scipy import stats

from oneloop.comparison.examples import ExampleKey, ScoredExample
from oneloop.launch.results.ranking import ALPHA

ExamplesBySeed = Mapping[int | None, Mapping[ExampleKey, ScoredExample]]  # an entry's last evaluations
ROUNDING = 1e-9  # A smaller difference between two means is none.


class ChangedExample(NamedTuple):
    """An example on which two entries score differently. The texts are those of each entry's first seed."""

    baseline_score: float
    score: float
    in_baseline: ScoredExample
    in_other: ScoredExample


class PairedDifference(NamedTuple):
    """How an entry differs from the baseline on one held-out set."""

    set_name: str
    examples: int  # that have a score in every evaluation of both
    left_out: int  # the other examples that any of the evaluations has in this set
    baseline_mean: float
    mean: float
    interval: tuple[float, float] | None  # 95%, of `mean - baseline_mean`. One example gives none.
    won: list[ChangedExample]  # with the largest change first
    lost: list[ChangedExample]


def paired_differences(
    baseline: ExamplesBySeed, other: ExamplesBySeed, score_name: str, minimize: bool
) -> list[PairedDifference]:
    """Compare `other` with `baseline` on each held-out set in which they have scored examples in common."""
    evaluations = [*baseline.values(), *other.values()]
    all_keys = list(dict.fromkeys(key for evaluation in evaluations for key in evaluation))
    differences = []
    for set_name in dict.fromkeys(key.set_name for key in all_keys):
        keys_of_set = [key for key in all_keys if key.set_name == set_name]
        keys = [
            key for key in keys_of_set if all(key in each and score_name in each[key].scores for each in evaluations)
        ]
        if not keys:
            continue
        has_same_seeds = baseline.keys() == other.keys()
        seeds_of_other = baseline if has_same_seeds else other
        baseline_SE = np.array([[baseline[seed][key].scores[score_name] for key in keys] for seed in baseline])
        other_SE = np.array([[other[seed][key].scores[score_name] for key in keys] for seed in seeds_of_other])

        shown_baseline, shown_other = baseline[next(iter(baseline))], other[next(iter(seeds_of_other))]
        changes = [
            ChangedExample(float(then), float(now), shown_baseline[key], shown_other[key])
            for key, then, now in zip(keys, baseline_SE.mean(axis=0), other_SE.mean(axis=0), strict=True)
            if abs(now - then) > ROUNDING
        ]
        changes.sort(key=lambda change: -abs(change.score - change.baseline_score))
        higher = [change for change in changes if change.score > change.baseline_score]
        lower = [change for change in changes if change.score < change.baseline_score]
        differences.append(
            PairedDifference(
                set_name=set_name,
                examples=len(keys),
                left_out=len(keys_of_set) - len(keys),
                baseline_mean=float(baseline_SE.mean()),
                mean=float(other_SE.mean()),
                interval=interval_of_difference(baseline_SE, other_SE, has_same_seeds),
                won=lower if minimize else higher,
                lost=higher if minimize else lower,
            )
        )
    return differences


def interval_of_difference(
    baseline_SE: np.ndarray, other_SE: np.ndarray, has_same_seeds: bool
) -> tuple[float, float] | None:
    """Return the 95% interval of the difference of the means. It allows for other examples, and for other seeds.

    With one seed on each side, this is the interval of the paired t-test.
    """
    differences_E = other_SE.mean(axis=0) - baseline_SE.mean(axis=0)
    if len(differences_E) < 2:
        return None
    if has_same_seeds:
        by_seed = [other_SE.mean(axis=1) - baseline_SE.mean(axis=1)]
    else:
        by_seed = [other_SE.mean(axis=1), baseline_SE.mean(axis=1)]
    half_width = _half_width([values for values in (differences_E, *by_seed) if len(values) > 1])
    return float(differences_E.mean() - half_width), float(differences_E.mean() + half_width)


def _half_width(sources_of_noise: Sequence[np.ndarray]) -> float:
    """Return half the interval of a mean whose variance is the sum of these samples' squared standard errors.

    The degrees of freedom are Welch and Satterthwaite's.
    """
    variances = np.array([stats.sem(values) ** 2 for values in sources_of_noise])
    if not variances.any():
        return 0.0
    shares = variances / variances.sum()
    degrees_of_freedom = 1 / sum(shares**2 / [len(values) - 1 for values in sources_of_noise])
    return stats.t.ppf(1 - ALPHA / 2, degrees_of_freedom) * math.sqrt(variances.sum())
