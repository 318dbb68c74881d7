"""The table of a sweep. It is read afresh from the run folders and the live processes, so a kill cannot falsify it."""

import math
import signal
from collections import Counter, defaultdict
from dataclasses import dataclass
from pathlib import Path

from oneloop.launch.state import VARIANT_LOG, PhasePlan, Pids, SweepPlan, Variant, VariantAttempt
from oneloop.runtime.progress import Progress, read_best_score, read_metrics
from oneloop.runtime.scores import valid_score

SAVED_AND_STOPPED = (128 + signal.SIGTERM, 128 + signal.SIGUSR1)


@dataclass
class Standing:
    variant: Variant
    state: str
    phase: PhasePlan  # the furthest that has logged anything
    step: int
    best: float | None
    best_step: int | None

    @property
    def goal(self) -> tuple[str, bool] | None:
        """What it competes on. Only the last phase counts, since an earlier one may train on an easier task."""
        competes = self.best is not None and self.phase is self.variant.phases[-1]
        return (self.phase.metric, self.phase.minimize) if competes else None


def standings(folder: Path, plan: SweepPlan) -> list[Standing]:
    """Best first."""
    pids = Pids.read(folder)
    supervised, running = (pids.supervised(folder), pids.running()) if pids else (False, [])
    found = []
    for variant in plan.variants:
        own, attempt = folder / variant.folder, pids.variants.get(variant.name) if pids else None
        phase, lines = _furthest(own, variant)
        if variant.name in running or (supervised and attempt and attempt.exit_status is None):
            state = "running"
        elif supervised and variant.has_work and not attempt:
            state = "queued"
        elif _has_missed_its_gate(own, phase):
            state = "missed its gate"
        elif all(_is_finished(own, phase) for phase in variant.phases):
            state = "finished"
        else:
            state = _ending(attempt) if attempt else "stopped" if lines else "not started"
        best = _best_score(own / phase.name, phase, lines) or (None, None)
        found.append(Standing(variant, state, phase, int(lines[-1]["step"]) if lines else 0, *best))
    return sorted(found, key=_order)


def describe(folder: Path, plan: SweepPlan, rows: list[Standing]) -> str:
    rivals: dict[tuple[str, bool], list[Standing]] = defaultdict(list)
    for row in rows:
        if row.goal:
            rivals[row.goal].append(row)
    leaders = [[row for row in group if row.best == group[0].best] for group in rivals.values()]
    metrics = {row.phase.metric for row in rows}

    cells = [["", "variant", "state", "step", f"best {min(metrics)}" if len(metrics) == 1 else "best", "differs in"]]
    for row in rows:
        label = f"{row.phase.metric} " if len(metrics) > 1 else ""
        cells.append(
            [
                "*" if any(row in group for group in leaders) else " ",
                _printable(row.variant.name),
                row.state,
                f"{row.phase.name} {row.step}/{row.phase.steps}".strip(),
                "-" if row.best is None else f"{label}{row.best:.4g} at {row.best_step}",
                _settings(row.variant.differences),
            ]
        )
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]
    if plan.usual:
        lines.append(f"Where not listed: {_settings(plan.usual)}")

    counts = Counter(row.state for row in rows)
    lines += ["", ", ".join(f"{count} {state}" for state, count in counts.items()) + "."]
    for row in rows:
        if row.state in ("failed", "killed"):
            lines.append(f"Log of {_printable(row.variant.name)}: {folder / row.variant.folder / VARIANT_LOG}")
    title = "Winner" if counts["finished"] == len(rows) else "Best so far"
    for first, *tied in leaders:
        ties = f" (tied with {', '.join(_printable(row.variant.name) for row in tied)})" if tied else ""
        lines.append(f"{title}: {_printable(first.variant.name)}{ties}, with {first.phase.metric} {first.best:.4g}")
        lines.append(f"Its weights: {folder / first.variant.folder / first.phase.name / 'best'}")
    if not leaders:
        lines.append("No winner: no variant has a valid score in its last phase.")
    return "\n".join(lines)


def _furthest(folder: Path, variant: Variant) -> tuple[PhasePlan, list[dict[str, float]]]:
    for phase in reversed(variant.phases):
        if lines := read_metrics(folder / phase.name / "metrics.jsonl"):
            return phase, lines
    return variant.phases[0], []


def _best_score(folder: Path, phase: PhasePlan, lines: list[dict[str, float]]) -> tuple[float, int] | None:
    """And its step. The score of `best/` comes first, since the logs may hold scores on earlier held-out data."""
    exported = read_best_score(folder)
    if exported and math.isfinite(exported[0]):
        return exported
    scores = [(valid_score(line, phase.metric, phase.max_unmeasured_share), int(line["step"])) for line in lines]
    valid = [(score, step) for score, step in scores if score is not None]
    return (min if phase.minimize else max)(valid, key=lambda pair: pair[0], default=None)


def _has_missed_its_gate(folder: Path, phase: PhasePlan) -> bool:
    progress = Progress.at_finish(folder / phase.name)
    return phase.requires_gate and progress is not None and progress.step >= phase.steps and not progress.gated


def _is_finished(folder: Path, phase: PhasePlan) -> bool:
    progress = Progress.at_finish(folder / phase.name)
    return progress is not None and progress.is_complete(phase.steps, phase.has_gate)


def _ending(attempt: VariantAttempt) -> str:
    status = attempt.exit_status
    if status == -signal.SIGKILL:
        return "killed"
    if attempt.asked_to_stop or status in SAVED_AND_STOPPED:
        return "stopped"
    return "killed" if status is None or status < 0 else "failed"


def _order(row: Standing) -> tuple[bool, tuple[str, bool], float]:
    if row.goal is None or row.best is None:
        return True, ("", False), 0.0
    return False, row.goal, row.best if row.phase.minimize else -row.best


def _settings(values: dict[str, str]) -> str:
    return _printable(" ".join(f"{key}={value}" for key, value in values.items()))


def _printable(text: str) -> str:
    """A line break or a terminal's escape code must not act."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)
