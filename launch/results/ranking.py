"""Rank variants by their mean score over seeds, and decide which of them the noise cannot tell from the leader.

Variants that ran with the same seed had the same order of examples, and often the same earlier phases. So the noise
is what remains after each seed's own effect is taken out, as in a two-way analysis of variance. The leader is compared
with the runner-up by a two-sided t-test at 5%. That needs no correction for the number of variants (Gutmann and
Maymin, 1987), since with more variants the best two only lie closer together.

Shapes: V variants, S seeds.
"""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from scipy import stats

ALPHA = 0.05
ROUNDING = 1e-12  # A variance below this share of the squared scores is a rounding error.


class Noise(NamedTuple):
    """The variance of one run's score, and the degrees of freedom with which it was estimated."""

    variance: float
    degrees_of_freedom: int


def mean_interval(scores: Sequence[float]) -> tuple[float, float]:
    """Return the ends of Student's 95% interval for the mean of two or more scores."""
    half_width = stats.t.ppf(1 - ALPHA / 2, len(scores) - 1) * stats.sem(scores)
    return float(np.mean(scores) - half_width), float(np.mean(scores) + half_width)


def tied_for_the_lead(scores_by_variant: Mapping[str, Sequence[float]]) -> list[str]:
    """Return the variant with the highest mean, and then each one that it does not beat by more than the noise.

    Every variant needs a score for the same two or more seeds, in the same order. A list of one is a winner.
    """
    names = sorted(scores_by_variant, key=lambda name: -np.mean(scores_by_variant[name]))
    scores_VS = np.array([scores_by_variant[name] for name in names], dtype=float)
    if len(names) == 1:
        return names

    # A few seeds say little about the noise, so the leading variants pool theirs. The best two's own noise is a floor.
    pool_size = _count_leaders_with_a_like_spread(scores_VS)
    pooled = _noise(scores_VS[:pool_size])
    pooled = pooled._replace(variance=max(pooled.variance, _noise(scores_VS[:2]).variance))

    tied = names[:1]
    for rival in range(1, len(names)):
        noise = pooled if rival < pool_size else _noise(scores_VS[[0, rival]])
        standard_error = math.sqrt(2 * noise.variance / scores_VS.shape[1])
        lead = scores_VS[0].mean() - scores_VS[rival].mean()
        is_rounding = math.isclose(scores_VS[0].mean(), scores_VS[rival].mean())
        if is_rounding or lead <= stats.t.ppf(1 - ALPHA / 2, noise.degrees_of_freedom) * standard_error:
            tied.append(names[rival])
    return tied


def _count_leaders_with_a_like_spread(scores_VS: np.ndarray) -> int:
    """Return the most variants, from the leader down, whose spreads over seeds pass Bartlett's test. It is at least 2.

    Variants that have collapsed score the same on every seed, and would hide the others' noise. One that diverges
    would drown every lead.
    """
    for count in range(len(scores_VS), 2, -1):
        leaders_VS = scores_VS[:count]
        if np.ptp(leaders_VS, axis=1).all() and stats.bartlett(*leaders_VS).pvalue > ALPHA:
            return count
    return 2


def _noise(scores_VS: np.ndarray) -> Noise:
    """Return the noise that is left when each variant's and each seed's effect is taken out of the scores."""
    variant_count, seed_count = scores_VS.shape
    degrees_of_freedom = (variant_count - 1) * (seed_count - 1)
    spread_VS = scores_VS - scores_VS.mean(axis=1, keepdims=True)
    residuals_VS = spread_VS - spread_VS.mean(axis=0)
    variance = np.square(residuals_VS).sum() / degrees_of_freedom
    if variance <= ROUNDING * np.square(scores_VS).mean():
        # Accuracies on a few examples can move in step by chance. Then the seeds' effect counts as noise too.
        variance = scores_VS.var(axis=1, ddof=1).mean()
    return Noise(float(variance), degrees_of_freedom)
