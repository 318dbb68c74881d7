"""Rebuilds a run folder's small damaged files from its checkpoints and logs, and warns of what cannot be rebuilt."""

import dataclasses
import json
import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

from oneloop.models.hf.folders import describe_export_damage
from oneloop.plan.phase_spec import PhaseSpec
from oneloop.runtime import checkpoint, files, ranks
from oneloop.runtime.folder import PhaseFolder
from oneloop.runtime.progress import BEST_SCORE, FINISHED, Progress, read_metrics
from oneloop.runtime.scores import valid_score


class _ScoreAtStep(NamedTuple):
    """A value of the metric that chooses `best/`, and the step at which it was measured."""

    value: float
    step: int


def repair_folders(specs: Sequence[PhaseSpec], phases_left: Collection[str | None]) -> None:
    """Clean up interrupted writes in each training phase's folder, and rebuild its damaged bookkeeping files.

    These are the best score and the mark of having finished, and each repair prints a warning. For a phase named in
    `phases_left`, a damaged `best/` model is moved aside. Only rank 0 calls this, while it holds the folder's lock.
    """
    for spec in specs:
        folder = PhaseFolder(spec.config.output_dir)
        folder.clean_up_interrupted_writes()
        if folder.best.exists():
            _repair_best(folder, spec, is_unfinished=spec.config.phase in phases_left)
        finished = Progress.at_finish(folder.path)
        if finished and not Progress.read(folder.path / FINISHED):
            best, best_step = folder.best_score() or (None, None)
            folder.mark_finished(dataclasses.replace(finished, best=best, best_step=best_step))
            ranks.print0(
                f"warning: {folder.path / FINISHED} was damaged, and is rebuilt from the checkpoints and logs."
            )


def _repair_best(folder: PhaseFolder, spec: PhaseSpec, is_unfinished: bool) -> None:
    """Rebuild the best model's score file in `best/` from the checkpoints and logs if it is damaged, with a warning.

    Damage that cannot be repaired gets a warning too. With `is_unfinished`, such a `best/` is also renamed, so that the
    next evaluation writes a new one.
    """
    score_file = folder.best / BEST_SCORE
    damage = describe_export_damage(folder.best, spec.model.tokenizer.chat_template)
    if not damage and not folder.best_score():
        score = _best_recorded_score(folder, spec)
        if score:
            files.write_text(score_file, json.dumps({"best": score.value, "best_step": score.step}))
            ranks.print0(f"warning: {score_file} was damaged, and is rebuilt from the checkpoints and logs.")
        else:
            damage = f"{score_file} is damaged, and nothing else has that score"
    if damage and is_unfinished:
        moved_to = folder.set_best_aside("damaged")
        ranks.print0(f"warning: {damage}. That export is now {moved_to}, and the next evaluation writes a new best/.")
    elif damage:
        ranks.print0(f"warning: {damage}.")


def _best_recorded_score(folder: PhaseFolder, spec: PhaseSpec) -> _ScoreAtStep | None:
    """Return the best evaluation score in the checkpoints and the metrics log, with its training step, or None.

    The score is that of `spec.best_metric`. The earliest step wins ties.
    """
    metric, is_lower_better = spec.best_metric
    recorded = []
    for path in folder.checkpoints():
        progress = Progress.read(path / checkpoint.MANIFEST, "progress")
        if progress:
            recorded.append((progress.best, progress.best_step))
    for line in read_metrics(folder.metrics):
        recorded.append((valid_score(line, metric, spec.config.eval.max_unmeasured_share), line["step"]))
    scores = [_ScoreAtStep(value, step or 0) for value, step in recorded if value is not None and not math.isnan(value)]
    sign = 1 if is_lower_better else -1
    return min(scores, key=lambda score: (sign * score.value, score.step), default=None)
