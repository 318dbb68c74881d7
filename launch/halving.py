"""Successive halving: stop the worse half of a sweep's variants at 1/8, 1/4 and 1/2 of their last phase.

Every run that is still in saves and exits at the next cut, which frees its GPU for the queue. When all have arrived,
the better half go on. So the outcome does not depend on the order of the queue or on the number of GPUs. No decision
is stored: it follows from the runs' folders, so the supervisor and `status` agree, and a kill cannot falsify it.
"""

import math
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from oneloop.launch.state import SweepPlan, SweepRun
from oneloop.runtime.errors import UserError
from oneloop.runtime.progress import read_metrics

FINALISTS = 2  # So many variants train to the end, so that the winner has a rival to be tested against.


class Bracket(NamedTuple):
    """How far the halving has come. Both fields name runs."""

    due: dict[str, int | None]  # the runs that may train now, each with the step at which it pauses, or None for never
    dropped: set[str]


def steps_of_cuts(first_share: float, lengths: Mapping[str, tuple[int, int]]) -> dict[str, list[int]]:
    """Return the steps at which each run pauses: its first evaluation after `first_share`, twice that share, and so on.

    `lengths` has the steps and the `eval.every` of each run's last phase. Only a step at which all runs evaluate can be
    a cut. A cut is left out if for any run it would fall on the last step or on the cut before it. Raise `UserError`
    if none is left.
    """
    every = math.lcm(*(own_every for _, own_every in lengths.values()))
    cuts: dict[str, list[int]] = {name: [] for name in lengths}
    share = first_share
    while share < 1:
        at_share = {name: every * math.ceil(share * steps / every) for name, (steps, _) in lengths.items()}
        if all(step < lengths[name][0] and step not in cuts[name] for name, step in at_share.items()):
            for name, step in at_share.items():
                cuts[name].append(step)
        share *= 2
    if not all(cuts.values()):
        raise UserError("halving: all runs must evaluate at a common step before their last. Lower eval.every.")
    return cuts


def bracket(folder: Path, plan: SweepPlan, given_up: Collection[str]) -> Bracket:
    """Return which runs may train now and how far, and which were dropped. Without halving, all unfinished ones may.

    `given_up` names the runs that have failed since the sweep was last started. No cut waits for those, and a variant
    with such a run takes no part in later cuts.
    """
    contenders = plan.runs_by_variant
    dropped: set[str] = set()
    for cut in range(len(plan.variants[0].cuts)):
        if len(contenders) <= FINALISTS:
            break
        runs = [run for runs in contenders.values() for run in runs]
        on_the_way = [run for run in runs if not _has_reached(folder, run, run.cuts[cut])]
        due: dict[str, int | None] = {run.name: run.cuts[cut] for run in on_the_way if run.name not in given_up}
        if due:
            return Bracket(due, dropped)
        scores = {
            variant: fmean(_score_at(folder, run, run.cuts[cut]) for run in runs)
            for variant, runs in contenders.items()
            if not any(run in on_the_way for run in runs)
        }
        contenders = {variant: contenders[variant] for variant in better_half(scores)}
        dropped |= {run.name for run in runs if run.variant not in contenders and run not in on_the_way}
    finalists = [run for runs in contenders.values() for run in runs]
    return Bracket({run.name: None for run in finalists if run.has_work and run.name not in given_up}, dropped)


def better_half(scores: Mapping[str, float]) -> Sequence[str]:
    """Return the half of the variants with the highest scores, at least two, and any that equal the last of those."""
    best_first = sorted(scores.values(), reverse=True)
    kept_scores = best_first[: max(FINALISTS, math.ceil(len(scores) / 2))]
    return [variant for variant, score in scores.items() if score in kept_scores]


def _has_reached(folder: Path, run: SweepRun, step: int) -> bool:
    """Whether the run has finished, or has logged and saved this step of its last phase, so that its score stands."""
    phase = run.phases[-1]
    phase_folder = folder / run.folder / phase.name
    if phase.is_finished(folder / run.folder):
        return True
    numbers = (path.name.removeprefix("step-") for path in phase_folder.glob("checkpoints/step-*"))
    has_saved = any(number.isdecimal() and int(number) >= step for number in numbers)
    return has_saved and any(line["step"] >= step for line in read_metrics(phase_folder / "metrics.jsonl"))


def _score_at(folder: Path, run: SweepRun, step: int) -> float:
    """Return the run's latest score up to this step, with higher as better. Without a valid one, it is the worst."""
    phase = run.phases[-1]
    lines = read_metrics(folder / run.folder / phase.name / "metrics.jsonl")
    score = phase.last_score([line for line in lines if line["step"] <= step])
    if score is None:
        return -math.inf
    return -score if phase.minimize else score
