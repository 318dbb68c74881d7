"""A sweep's status report: the table of runs, the ranking of variants, and whether there is a winner."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean

from oneloop.launch.results.ranking import mean_interval
from oneloop.launch.results.standings import ENDED_STATES, Standing
from oneloop.launch.results.tables import aligned
from oneloop.launch.results.verdict import Variant, listed, ranked_variants, verdict
from oneloop.launch.state import VARIANT_LOG, SweepPlan
from oneloop.runtime.errors import printable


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
        headline, *remarks = verdict(rivals, is_over)
        lines += [headline, f"Its weights: {_weights(folder, rivals[0])}", *remarks]
    untested = [variant.name for variant in variants if not variant.is_finalist]
    if is_over and has_seeds and leaders and untested:
        lines.append(f"Left out of the test, since a seed has no valid score at the last step: {listed(untested)}")
    if not leaders:
        lines.append("No winner: no variant has a valid score in its last phase.")
    return "\n".join(lines)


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
