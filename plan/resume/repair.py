"""Side files of a run folder that are damaged: rebuild those that others determine, and name the rest."""

import dataclasses
import json
import math
from collections.abc import Collection, Sequence

from oneloop.models.hf.folders import export_damage
from oneloop.plan.phase_spec import PhaseSpec
from oneloop.runtime import checkpoint, files, ranks
from oneloop.runtime.folder import PhaseFolder
from oneloop.runtime.progress import BEST_SCORE, FINISHED, Progress, read_metrics
from oneloop.runtime.scores import valid_score


def repair(specs: Sequence[PhaseSpec], left: Collection[str | None]) -> None:
    """For rank 0 to call, while it holds the folder."""
    for spec in specs:
        folder = PhaseFolder(spec.config.output_dir)
        folder.tidy()
        if folder.best.exists():
            _repair_best(folder, spec, spec.config.phase in left)
        if (finished := Progress.at_finish(folder.path)) and not Progress.read(folder.path / FINISHED):
            best, best_step = folder.best_score() or (None, None)
            folder.mark_finished(dataclasses.replace(finished, best=best, best_step=best_step))
            ranks.print0(
                f"warning: {folder.path / FINISHED} was damaged, and is rebuilt from the checkpoints and logs."
            )


def _repair_best(folder: PhaseFolder, spec: PhaseSpec, goes_on: bool) -> None:
    damage = export_damage(folder.best, spec.model.tokenizer.chat_template)
    if not damage and not folder.best_score():
        if score := _best_on_record(folder, spec):
            files.write_text(folder.best / BEST_SCORE, json.dumps({"best": score[0], "best_step": score[1]}))
            ranks.print0(
                f"warning: {folder.best / BEST_SCORE} was damaged, and is rebuilt from the checkpoints and logs."
            )
        else:
            damage = f"{folder.best / BEST_SCORE} is damaged, and nothing else has that score"
    if damage and goes_on:
        aside = folder.set_best_aside("damaged")
        ranks.print0(f"warning: {damage}. That export is now {aside}, and the next evaluation writes a new best/.")
    elif damage:
        ranks.print0(f"warning: {damage}.")


def _best_on_record(folder: PhaseFolder, spec: PhaseSpec) -> tuple[float, int] | None:
    (metric, minimize), tolerance = spec.best_metric, spec.config.eval.max_unmeasured_share
    saved = filter(None, (Progress.read(path / checkpoint.MANIFEST, "progress") for path in folder.checkpoints()))
    scores = [(progress.best, progress.best_step) for progress in saved]
    scores += [(valid_score(line, metric, tolerance), line["step"]) for line in read_metrics(folder.metrics)]
    known = [(value, step or 0) for value, step in scores if value is not None and not math.isnan(value)]
    return min(known, key=lambda score: (score[0] if minimize else -score[0], score[1]), default=None)
