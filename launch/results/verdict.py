"""Group a sweep's runs into variants, put those in order, and say whether the leader is a winner."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from oneloop.launch.results.ranking import tied_for_the_lead
from oneloop.launch.results.standings import RankingMetric, Standing
from oneloop.runtime.errors import printable

MOST_NAMED = 8  # variants in one line


@dataclass
class Variant:
    """One combination of settings, with the standing of its run for each seed."""

    name: str
    rows: list[Standing]

    @property
    def scores(self) -> list[float]:
        """The latest score of each run that can be ranked."""
        return [row.last for row in self.rows if row.ranking_metric and row.last is not None]

    @property
    def metric(self) -> RankingMetric | None:
        """The metric that ranks the variant, or None while none of its runs can be ranked."""
        return next((row.ranking_metric for row in self.rows if row.ranking_metric), None)

    @property
    def was_dropped(self) -> bool:
        """Whether halving has stopped the variant, so that its scores are from an earlier step than the others'."""
        return any(row.state == "dropped" for row in self.rows)

    @property
    def has_all_scores(self) -> bool:
        """Whether every seed has a score. A mean that leaves out the seeds which failed would flatter the variant."""
        return len(self.scores) == len(self.rows)

    @property
    def is_finalist(self) -> bool:
        """Whether the variant takes part in the test for a winner, once the sweep is over."""
        return self.has_all_scores and not self.was_dropped

    @property
    def merits(self) -> list[float]:
        """The scores, with their signs turned if lower is better."""
        return [-score if self.metric and self.metric.minimize else score for score in self.scores]


def ranked_variants(rows: Sequence[Standing]) -> list[Variant]:
    """Group the runs into variants, and return those by metric, with the best mean first.

    Variants that lack a seed's score, and those that halving has dropped, come after the others.
    """
    variants: dict[str, Variant] = {}
    for row in rows:
        variants.setdefault(row.run.variant, Variant(row.run.variant, [])).rows.append(row)

    def place(variant: Variant) -> tuple:
        """Return the variant's sort key. Among dropped variants, those that lasted longer come first."""
        if not variant.metric:
            return (True,)
        step_of_drop = variant.rows[0].step if variant.was_dropped else math.inf
        return False, variant.metric, -step_of_drop, not variant.has_all_scores, -fmean(variant.merits)

    return sorted(variants.values(), key=place)


def verdict(rivals: Sequence[Variant], is_over: bool) -> list[str]:
    """Return the lines that name the leader of these variants, and say whether its lead is beyond the noise."""
    leader = rivals[0]
    assert leader.metric
    summary = f"{printable(leader.name)}, with {leader.metric.name} {fmean(leader.scores):.4g}"
    if not is_over:
        return [f"Best so far: {summary}"]
    finalists = [variant for variant in rivals if variant.is_finalist]
    if len(finalists) < 2:
        return [f"Best: {summary}", "No winner: a lead needs two variants with a valid score for each seed."]
    seed_labels = {tuple(row.run.seed_label for row in variant.rows) for variant in finalists}
    if len(leader.rows) < 2 or len(seed_labels) > 1:
        return [f"Best: {summary}", "No winner: one seed cannot tell a lead from noise. Add `seeds: [0, 1, 2]`."]

    tied = tied_for_the_lead({variant.name: variant.merits for variant in finalists})
    if len(tied) > 1:
        return [f"Best: {summary}", f"No winner: these are tied within the noise of the seeds: {listed(tied)}"]
    ahead = [variant.name for variant in rivals[1:] if fmean(variant.merits) >= fmean(leader.merits)]
    if ahead:
        return [f"Best: {summary}", f"No winner: these score no worse, but could not be tested: {listed(ahead)}"]
    return [f"Winner: {summary}"]


def listed(names: Sequence[str]) -> str:
    """Return the first few names on one line. A name may have commas, so bars stand between them."""
    and_more = f" | and {len(names) - MOST_NAMED} more" if len(names) > MOST_NAMED else ""
    return " | ".join(map(printable, names[:MOST_NAMED])) + and_more
