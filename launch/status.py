"""A sweep's status report: the table of runs, the ranking of variants, and whether there is a winner."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

from oneloop.launch.results.ranking import mean_interval, tied_for_the_lead
from oneloop.launch.results.standings import ENDED_STATES, RankingMetric, Standing
from oneloop.launch.results.tables import aligned, printable
from oneloop.launch.state import VARIANT_LOG, SweepPlan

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
        if not variant.metric:
            return (True,)
        dropped_at = -variant.rows[0].step if variant.was_dropped else 0
        return (
            False,
            variant.metric,
            variant.was_dropped,
            dropped_at,
            not variant.has_all_scores,
            -fmean(variant.merits),
        )

    return sorted(variants.values(), key=place)


def format_status(folder: Path, plan: SweepPlan, rows: Sequence[Standing]) -> str:
    """Return the table of runs, with seeds also that of variants, a count by state, failed runs' logs and a verdict."""
    variants = ranked_variants(rows)
    metrics = dict.fromkeys(variant.metric for variant in variants if variant.metric)
    rivals_by_metric = [[variant for variant in variants if variant.metric == metric] for metric in metrics]
    leaders = [rivals[0] for rivals in rivals_by_metric]
    has_seeds = len(variants) < len(rows)
    lines = _table_of_runs(variants, leaders, has_seeds)
    if has_seeds:
        lines += ["", *_table_of_variants(variants, leaders)]
    if plan.usual:
        lines.append(f"Where not listed: {_format_settings(plan.usual)}")

    state_counts = Counter(row.state for row in rows)
    lines += ["", ", ".join(f"{count} {state}" for state, count in state_counts.items()) + "."]
    for row in rows:
        if row.state in ("failed", "killed"):
            lines.append(f"Log of {printable(row.run.name)}: {folder / row.run.folder / VARIANT_LOG}")
    if state_counts["dropped"]:
        lines.append("To train the dropped runs to their end, start the sweep with halving=false.")

    is_over = all(row.state in ENDED_STATES for row in rows)
    for rivals in rivals_by_metric:
        headline, *remarks = _verdict(rivals, is_over)
        lines += [headline, f"Its weights: {_weights(folder, rivals[0])}", *remarks]
    untested = [variant.name for variant in variants if not variant.is_finalist]
    if is_over and has_seeds and leaders and untested:
        lines.append(f"Left out of the test, since a seed has no valid score at the last step: {_listed(untested)}")
    if not leaders:
        lines.append("No winner: no variant has a valid score in its last phase.")
    return "\n".join(lines)


def _verdict(rivals: Sequence[Variant], is_over: bool) -> list[str]:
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
        return [f"Best: {summary}", f"No winner: these are tied within the noise of the seeds: {_listed(tied)}"]
    ahead = [variant.name for variant in rivals[1:] if fmean(variant.merits) >= fmean(leader.merits)]
    if ahead:
        return [f"Best: {summary}", f"No winner: these score no worse, but could not be tested: {_listed(ahead)}"]
    return [f"Winner: {summary}"]


def _listed(names: Sequence[str]) -> str:
    """Return the first few names on one line. A name may have commas, so bars stand between them."""
    and_more = f" | and {len(names) - MOST_NAMED} more" if len(names) > MOST_NAMED else ""
    return " | ".join(map(printable, names[:MOST_NAMED])) + and_more


def _weights(folder: Path, variant: Variant) -> Path:
    """Return the `final/` of the variant's run with the best score, or its `best/` if there is no `final/`."""
    ranked_rows = [row for row in variant.rows if row.ranking_metric]
    row = ranked_rows[variant.merits.index(max(variant.merits))]
    phase_folder = folder / row.run.folder / row.phase.name
    has_final = row.state == "finished" and (phase_folder / "final").exists()
    return phase_folder / ("final" if has_final else "best")


def _table_of_runs(variants: Sequence[Variant], leaders: Sequence[Variant], has_seeds: bool) -> list[str]:
    """Return a table with each run's state, step and scores. Without seeds, it also has the ranking's columns."""
    metrics = {row.phase.metric for variant in variants for row in variant.rows}
    has_one_metric = len(metrics) == 1
    last_heading = f"last {min(metrics)}" if has_one_metric else "last"
    table = [["", "run", "state", "step", last_heading, "best", "" if has_seeds else "differs in"]]
    for variant in variants:
        for row in variant.rows:
            metric_label = "" if has_one_metric else f"{row.phase.metric} "
            table.append(
                [
                    "*" if variant in leaders and not has_seeds else " ",
                    row.run.name,
                    row.state,
                    f"{row.phase.name} {row.step}/{row.phase.steps}".strip(),
                    "-" if row.last is None else f"{metric_label}{row.last:.4g}",
                    "-" if row.best is None else f"{row.best:.4g} at {row.best_step}",
                    "" if has_seeds else _format_settings(row.run.differences),
                ]
            )
    return aligned(table)


def _table_of_variants(variants: Sequence[Variant], leaders: Sequence[Variant]) -> list[str]:
    """Return a table with each variant's mean over seeds and its interval, with a star before each of the `leaders`."""
    table = [["", "variant", "seeds", "mean", "95% interval", "differs in"]]
    for variant in variants:
        scores = variant.scores
        mean = f"{fmean(scores):.4g}" if scores else "-"
        differences = {key: value for key, value in variant.rows[0].run.differences.items() if key != "seed"}
        table.append(
            [
                "*" if variant in leaders else " ",
                variant.name,
                f"{len(scores)}/{len(variant.rows)}",
                f"{mean} (dropped)" if variant.was_dropped else mean,
                "{:.4g} to {:.4g}".format(*mean_interval(scores)) if len(scores) > 1 else "-",
                _format_settings(differences),
            ]
        )
    return aligned(table)


def _format_settings(values: dict[str, str]) -> str:
    """Return the settings as `key=value` words on one line, with unprintable characters escaped."""
    return printable(" ".join(f"{key}={value}" for key, value in values.items()))
