"""Find the phases that runs of a sweep have in common. shared_phases.py then has each of them trained once."""

import json
from collections import Counter
from collections.abc import Mapping, Sequence

from oneloop.plan.phase_spec import PhaseSpec
from oneloop.plan.resume.as_run import saved_inputs
from oneloop.plan.resume.changes import allowed_changes
from oneloop.plan.resume.inputs import phase_checksums
from oneloop.runtime.folder import PhaseFolder

History = tuple[str, ...]  # the settings of a phase and of all phases before it


def histories_of(specs: Sequence[PhaseSpec]) -> list[History]:
    """Return the history of each of a run's leading phases that another run could share.

    The last phase is never shared. Neither is one that has trained under other settings, data or code than it has
    now, nor any phase after that one.
    """
    histories: list[History] = []
    history: History = ()
    for spec in specs[:-1]:
        is_first = spec is specs[0]
        if not _has_trained_as_a_new_run_would(spec, is_first):
            break
        settings = spec.config.model_dump(mode="json", exclude={"output_dir"})
        if not is_first:  # It starts from the phase before it, in the run's own folder.
            del settings["model"]["path"]
        history = (*history, json.dumps(settings))
        histories.append(history)
    return histories


def number_shared_histories(histories_by_run: Mapping[str, Sequence[History]]) -> dict[History, int]:
    """Return a number for each history that two or more runs have."""
    counts = Counter(history for histories in histories_by_run.values() for history in histories)
    return {history: number for number, history in enumerate(counts) if counts[history] > 1}


def _has_trained_as_a_new_run_would(spec: PhaseSpec, is_first: bool) -> bool:
    """Whether all that the phase's folder holds was trained with its present settings, data, code and start weights."""
    folder = PhaseFolder(spec.config.output_dir)
    if not folder.has_trained():
        return True
    saved = saved_inputs(folder)
    if saved is None or (folder.path / "changes.jsonl").exists():
        return False
    if is_first and saved.start != phase_checksums(spec, None).start:
        return False
    return not allowed_changes(spec, spec.model if is_first else None, is_later_phase=not is_first).accepted
