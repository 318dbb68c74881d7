"""Decides, as a phase starts or resumes, whether new scores can be compared with that of the model in `best/`."""

import math

from oneloop.plan.resume.changes import Changes
from oneloop.runtime import ranks
from oneloop.runtime.folder import PhaseFolder


def best_so_far(folder: PhaseFolder, changes: Changes, steps_done: int) -> tuple[float, int] | None:
    """Return the score and step of the model in `best/`, or None if there is none to compare new scores with.

    If the held-out data has changed, `best/` is moved aside, and the result is None. If only the task's code, such
    as a reward function, was edited, a backup of `best/` is made. Both print a note.
    """
    best = folder.best_score()
    if not best or not folder.has_trained():
        return None
    score, step = best
    if not math.isfinite(score):
        return None
    label = f"before-step-{steps_done}"
    if not changes.keeps_best:
        new_place = folder.set_best_aside(label)
        ranks.print0(f"note: best/ was chosen on other held-out data, and is now {new_place}.")
        return None
    if changes.has_new_grader and step > 0:
        copy_place = folder.copy_best(label)
        ranks.print0(
            f"note: best/ scored {score:.4g} before the edit, and {copy_place} keeps a copy. "
            "If scores are on another scale now, remove best/ and start the same command again."
        )
    return best
