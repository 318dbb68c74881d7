"""A sweep's status table, read afresh from the run folders and the live processes, so a kill cannot falsify it."""

import math
import signal
from collections import Counter, defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from oneloop.launch.state import VARIANT_LOG, PhasePlan, Pids, SweepPlan, Variant, VariantAttempt
from oneloop.runtime.progress import Progress, read_best_score, read_metrics
from oneloop.runtime.scores import valid_score

# A trainer exits with one of these statuses when a signal has made it save and stop.
SAVED_AND_STOPPED = (128 + signal.SIGTERM, 128 + signal.SIGUSR1)


class RankingMetric(NamedTuple):
    """A metric by which variants are ranked, and whether lower is better."""

    name: str
    minimize: bool


@dataclass
class Standing:
    """One row of the status table: a variant's state, how far it has come, and its best held-out score."""

    variant: Variant
    state: str
    phase: PhasePlan  # the furthest phase that has logged anything. The remaining fields are about this phase.
    step: int
    best: float | None
    best_step: int | None

    @property
    def ranking_metric(self) -> RankingMetric | None:
        """The name and direction of the metric that ranks this run of a sweep, or None if it cannot be ranked yet.

        A run is ranked once its last training phase has a valid score, since an earlier phase may have an easier task.
        """
        if self.best is None or self.phase is not self.variant.phases[-1]:
            return None
        return RankingMetric(self.phase.metric, self.phase.minimize)


def standings(folder: Path, plan: SweepPlan) -> list[Standing]:
    """Return a row of the status table for each training run of the sweep in `folder`, with the best run first.

    A row has the run's state (such as "running" or "failed"), its furthest phase and step, and its best held-out score.
    """
    pids = Pids.read(folder)
    has_supervisor = pids is not None and pids.has_live_supervisor(folder)
    running_names = pids.running() if pids else []
    attempts = pids.variants if pids else {}
    rows = []
    for variant in plan.variants:
        run_folder = folder / variant.folder
        attempt = attempts.get(variant.name)
        phase, lines = _furthest_phase(run_folder, variant)
        if variant.name in running_names or (has_supervisor and attempt and attempt.exit_status is None):
            state = "running"
        elif has_supervisor and variant.has_work and not attempt:
            state = "queued"
        elif _has_missed_its_gate(run_folder, phase):
            state = "missed its gate"
        elif all(_is_finished(run_folder, planned_phase) for planned_phase in variant.phases):
            state = "finished"
        elif attempt:
            state = _state_after_early_exit(attempt)
        elif lines:
            state = "stopped"
        else:
            state = "not started"
        step = int(lines[-1]["step"]) if lines else 0
        best, best_step = _best_score(run_folder / phase.name, phase, lines) or (None, None)
        rows.append(Standing(variant, state, phase, step, best, best_step))
    return sorted(rows, key=_sort_key)


def format_status(folder: Path, plan: SweepPlan, rows: list[Standing]) -> str:
    """Return a sweep's status report: the table of runs, a count by state, failed runs' log paths, and the best run.

    `rows` must be sorted with the best first, as `standings` returns them.
    """
    leader_groups = _leaders_by_metric(rows)
    lines = _format_table(rows, leaders=[row for group in leader_groups for row in group])
    if plan.usual:
        lines.append(f"Where not listed: {_format_settings(plan.usual)}")

    state_counts = Counter(row.state for row in rows)
    lines.append("")
    lines.append(", ".join(f"{count} {state}" for state, count in state_counts.items()) + ".")
    for row in rows:
        if row.state in ("failed", "killed"):
            lines.append(f"Log of {_printable(row.variant.name)}: {folder / row.variant.folder / VARIANT_LOG}")

    title = "Winner" if state_counts["finished"] == len(rows) else "Best so far"
    for leader, *tied in leader_groups:
        ties = f" (tied with {', '.join(_printable(row.variant.name) for row in tied)})" if tied else ""
        lines.append(f"{title}: {_printable(leader.variant.name)}{ties}, with {leader.phase.metric} {leader.best:.4g}")
        lines.append(f"Its weights: {folder / leader.variant.folder / leader.phase.name / 'best'}")
    if not leader_groups:
        lines.append("No winner: no variant has a valid score in its last phase.")
    return "\n".join(lines)


def _leaders_by_metric(rows: list[Standing]) -> list[list[Standing]]:
    """Return, for each metric that ranks a sweep's runs, the runs that tie for its best score.

    `rows` has one entry for each run, and must be sorted with the best first. Unranked runs are left out.
    """
    rows_by_metric: dict[RankingMetric, list[Standing]] = defaultdict(list)
    for row in rows:
        if row.ranking_metric:
            rows_by_metric[row.ranking_metric].append(row)
    leader_groups = []
    for rivals in rows_by_metric.values():
        best_score = rivals[0].best
        leader_groups.append([row for row in rivals if row.best == best_score])
    return leader_groups


def _format_table(rows: list[Standing], leaders: list[Standing]) -> list[str]:
    """Return the aligned lines of a sweep's status table, with a star before each of the `leaders`.

    Each run's line has its name, state, step, best score, and the settings that set it apart.
    """
    metrics = {row.phase.metric for row in rows}
    best_heading = f"best {rows[0].phase.metric}" if len(metrics) == 1 else "best"
    table = [["", "variant", "state", "step", best_heading, "differs in"]]
    for row in rows:
        metric_label = f"{row.phase.metric} " if len(metrics) > 1 else ""
        table.append(
            [
                "*" if row in leaders else " ",
                _printable(row.variant.name),
                row.state,
                f"{row.phase.name} {row.step}/{row.phase.steps}".strip(),
                "-" if row.best is None else f"{metric_label}{row.best:.4g} at {row.best_step}",
                _format_settings(row.variant.differences),
            ]
        )
    widths = [max(len(cell) for cell in column) for column in zip(*table, strict=True)]
    lines = []
    for cells in table:
        padded_cells = [cell.ljust(width) for cell, width in zip(cells, widths, strict=True)]
        lines.append("  ".join(padded_cells).rstrip())
    return lines


def _furthest_phase(run_folder: Path, variant: Variant) -> tuple[PhasePlan, list[dict[str, float]]]:
    """Return a sweep run's last training phase that has logged metrics, and the parsed lines of its metrics.jsonl.

    If no phase has logged any, return the first phase and an empty list.
    """
    for phase in reversed(variant.phases):
        lines = read_metrics(run_folder / phase.name / "metrics.jsonl")
        if lines:
            return phase, lines
    return variant.phases[0], []


def _best_score(phase_folder: Path, phase: PhasePlan, lines: list[dict[str, float]]) -> tuple[float, int] | None:
    """Return a training phase's best valid held-out score and its step, or None if it has none.

    If the model in `best/` has a finite saved score, that score is returned. Only otherwise are the `lines` of
    metrics.jsonl searched, since those may hold scores on earlier held-out data.
    """
    exported = read_best_score(phase_folder)
    if exported and math.isfinite(exported[0]):
        return exported
    scores_and_steps = []
    for line in lines:
        score = valid_score(line, phase.metric, phase.max_unmeasured_share)
        if score is not None:
            scores_and_steps.append((score, int(line["step"])))
    choose_best = min if phase.minimize else max
    return choose_best(scores_and_steps, key=lambda score_and_step: score_and_step[0], default=None)


def _has_missed_its_gate(run_folder: Path, phase: PhasePlan) -> bool:
    """Whether the phase has taken all its steps without reaching the held-out score that its `train.gate` requires."""
    progress = Progress.at_finish(run_folder / phase.name)
    if not phase.requires_gate or progress is None or progress.gated:
        return False
    return progress.is_complete(phase.steps, phase.has_gate, phase.callbacks)


def _is_finished(run_folder: Path, phase: PhasePlan) -> bool:
    """Whether the training phase has ended, after all its planned steps or early by its gate or a callback."""
    progress = Progress.at_finish(run_folder / phase.name)
    return progress is not None and progress.is_complete(phase.steps, phase.has_gate, phase.callbacks)


def _state_after_early_exit(attempt: VariantAttempt) -> str:
    """Return the state of a sweep's run whose processes ended before its training had finished.

    That is "stopped" if it was asked to stop or saved at a signal, "killed" if it got SIGKILL, died of another signal
    or left no exit status, and "failed" if it exited with an error.
    """
    status = attempt.exit_status
    if status == -signal.SIGKILL:
        return "killed"
    if attempt.asked_to_stop or status in SAVED_AND_STOPPED:
        return "stopped"
    if status is None or status < 0:
        return "killed"
    return "failed"


def _sort_key(row: Standing) -> tuple[bool, RankingMetric, float]:
    """Return a key that groups a sweep's runs by the metric that ranks them, with the best score first in each group.

    Runs without a score in their last training phase come after all the others.
    """
    if row.ranking_metric is None or row.best is None:
        return True, RankingMetric("", False), 0.0
    cost = row.best if row.phase.minimize else -row.best
    return False, row.ranking_metric, cost


def _format_settings(values: dict[str, str]) -> str:
    """Return the settings as `key=value` words on one line, with unprintable characters escaped."""
    return _printable(" ".join(f"{key}={value}" for key, value in values.items()))


def _printable(text: str) -> str:
    """Escape the characters that are not printable, so that a line break or a terminal's escape code has no effect."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)
