"""Where each run of a sweep stands, read afresh from its folder and the live processes, so a kill cannot falsify it."""

import math
import signal
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from oneloop.launch import halving
from oneloop.launch.state import Attempt, PhasePlan, Pids, SweepPlan, SweepRun
from oneloop.runtime.progress import Progress, read_best_score, read_metrics
from oneloop.runtime.scores import valid_score

# A trainer exits with one of these statuses when a signal has made it save and stop.
SAVED_AND_STOPPED = (128 + signal.SIGTERM, 128 + signal.SIGUSR1)
DONE_STATES = ("finished", "dropped")  # The sweep has nothing left to do for such a run.
ENDED_STATES = (*DONE_STATES, "missed its gate", "failed")  # Starting the sweep again would most likely change nothing.


class RankingMetric(NamedTuple):
    """A metric by which variants are ranked, and whether lower is better."""

    name: str
    minimize: bool


@dataclass
class Standing:
    """One run's state, how far it has come, and its held-out scores."""

    run: SweepRun
    state: str
    phase: PhasePlan  # the furthest phase that has logged anything. The remaining fields are about this phase.
    step: int
    last: float | None  # the score of the latest evaluation, if that is valid
    best: float | None
    best_step: int | None

    @property
    def ranking_metric(self) -> RankingMetric | None:
        """The name and direction of the metric that ranks this run, or None if it cannot be ranked.

        A run is ranked by the latest score of its last phase. The best of many noisy scores would favour a run that is
        evaluated more often, and an earlier phase may have an easier task. A run that has failed is not ranked.
        """
        if self.last is None or self.state == "failed" or self.phase is not self.run.phases[-1]:
            return None
        return RankingMetric(self.phase.metric, self.phase.minimize)


def standings(folder: Path, plan: SweepPlan) -> list[Standing]:
    """Return the standing of each run of the sweep in `folder`, in the order of the plan."""
    pids = Pids.read(folder)
    has_supervisor = pids is not None and pids.has_live_supervisor(folder)
    running_names = pids.running() if pids else []
    attempts = pids.variants if pids else {}
    given_up = pids.given_up() if pids else set()
    dropped = halving.bracket(folder, plan, given_up).dropped
    rows = []
    for run in plan.variants:
        run_folder = folder / run.folder
        attempt = attempts.get(run.name)
        phase, lines = _furthest_phase(run_folder, run)
        if run.name in running_names or (has_supervisor and attempt and attempt.exit_status is None):
            state = "running"
        elif _has_missed_its_gate(run_folder, phase):
            state = "missed its gate"
        elif all(planned_phase.is_finished(run_folder) for planned_phase in run.phases):
            state = "finished"
        elif attempt and attempt.exit_status != 0:
            state = _state_after_early_exit(attempt)
        elif run.name in dropped:
            state = "dropped"
        elif has_supervisor:
            state = "queued"
        elif lines:
            state = "stopped"
        else:
            state = "not started"
        step = int(lines[-1]["step"]) if lines else 0
        best, best_step = _best_score(run_folder / phase.name, phase, lines) or (None, None)
        rows.append(Standing(run, state, phase, step, phase.last_score(lines), best, best_step))
    return rows


def _furthest_phase(run_folder: Path, run: SweepRun) -> tuple[PhasePlan, list[dict[str, float]]]:
    """Return a sweep run's last training phase that has logged metrics, and the parsed lines of its metrics.jsonl.

    If no phase has logged any, return the first phase and an empty list.
    """
    for phase in reversed(run.phases):
        lines = read_metrics(run_folder / phase.name / "metrics.jsonl")
        if lines:
            return phase, lines
    return run.phases[0], []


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


def _state_after_early_exit(attempt: Attempt) -> str:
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
