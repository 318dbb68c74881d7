"""Finds which phases of a run still have work to do, and checks that the config may resume from the run's folder."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from oneloop.models.hf.folders import describe_export_damage
from oneloop.models.hf.model_spec import ModelSpec
from oneloop.plan.phase_spec import PhaseSpec
from oneloop.plan.resume import inputs
from oneloop.plan.resume.as_run import InputChecksums, saved_inputs
from oneloop.plan.resume.changes import EDITED, Change, Changes, allowed_changes
from oneloop.plan.resume.ownership import check_inputs, input_paths
from oneloop.plan.resume.start import start_model_of_phase
from oneloop.runtime import ranks
from oneloop.runtime.errors import UserError
from oneloop.runtime.folder import PhaseFolder
from oneloop.runtime.progress import Progress


class PhaseStart(NamedTuple):
    """What a training phase starts or resumes with: its model, its inputs' checksums, and what has changed."""

    model: ModelSpec
    inputs: InputChecksums
    changes: Changes  # since the phase last ran
    earlier_folders: list[Path] | None  # the folders of the phases before this one. None if the run has no phases.


def unfinished_phases(specs: Sequence[PhaseSpec]) -> list[str | None]:
    """Return the names of the training phases that must still train, or export a damaged `final/` model again.

    A run without phases has the one name None. Raises a UserError if the config cannot resume from the output folders,
    or if training would overwrite its own inputs. If a finished phase's `train.lr` has changed, its config gets the old
    rate back and a note is printed, or it is an error if no phase is left to train.
    """
    with_work_left: list[str | None] = []
    still_training: list[PhaseSpec] = []
    changes_to_complete_phases: list[tuple[PhaseSpec, Change]] = []
    for spec, next_spec in zip(specs, [*specs[1:], None], strict=True):
        folder = PhaseFolder(spec.config.output_dir)
        finished = Progress.at_finish(folder.path)
        is_complete = finished and spec.is_complete(finished)
        if folder.has_trained():
            if still_training:
                raise UserError(
                    f"{folder.path} was trained from the weights that {still_training[0].config.phase} ended with, "
                    "and that phase would now go on. Remove the later phases' folders, or choose another output_dir."
                )
            is_later_phase = spec is not specs[0]
            changes = allowed_changes(spec, None if is_later_phase else spec.model, is_later_phase)
            if is_complete:
                changes_to_complete_phases += [(spec, change) for change in changes.accepted]
        if finished and not is_complete and not folder.checkpoints():
            raise UserError(
                f"{folder.path} finished at step {finished.step} and kept no checkpoint to go on from. "
                "Choose another output_dir, with model.path set to its final/."
            )
        if not is_complete:
            still_training.append(spec)
        if not is_complete or _must_export_again(spec, next_spec):
            with_work_left.append(spec.config.phase)
    check_inputs(input_paths(specs), [Path(spec.config.output_dir) for spec in still_training])
    for spec, change in changes_to_complete_phases:
        _handle_change_to_complete_phase(change, spec, run_goes_on=bool(still_training))
    return with_work_left


def prepare_start(spec: PhaseSpec, specs: Sequence[PhaseSpec], has_phases: bool) -> PhaseStart:
    """Return the model that a training phase starts from, its inputs' checksums, and what changed since it last ran.

    The result also lists the earlier phases' folders, or None without `has_phases`. `specs` are all phases of the run.
    Raises a UserError if something has changed that a resume cannot accept. All ranks must call this.
    """
    model = start_model_of_phase(spec, specs)
    folder = PhaseFolder(spec.config.output_dir)

    def compare_inputs() -> tuple[InputChecksums, Changes]:
        """Return the checksums of the phase's inputs, and what changed since it last ran. Raise if it cannot resume."""
        checksums = inputs.phase_checksums(spec, model)
        if not folder.has_trained():
            return checksums, Changes()
        checksums = checksums.with_gaps_filled_from(saved_inputs(folder))
        return checksums, allowed_changes(spec, model, is_later_phase=spec is not specs[0])

    checksums, changes = ranks.on_rank0(compare_inputs)
    earlier_folders = None
    if has_phases:
        folders = [Path(other.config.output_dir) for other in specs]
        earlier_folders = folders[: folders.index(folder.path)]
    return PhaseStart(model, checksums, changes, earlier_folders)


def _handle_change_to_complete_phase(change: Change, spec: PhaseSpec, run_goes_on: bool) -> None:
    """Print a note that a new learning rate or an edited file does not apply to a training phase that has finished.

    `spec.config` also gets its old learning rate back. `run_goes_on` says whether any phase is left to train. If none
    is, a new rate raises a UserError instead, so that a sweep cannot report one run's results for all rates. Other
    changes are ignored.
    """
    folder = spec.config.output_dir
    if change.key == "train.lr":
        if not run_goes_on:
            raise UserError(f"{folder} has finished ({change}). Raise train.steps, or choose another output_dir.")
        if isinstance(change.then, int | float):  # A rate that came from the environment was not saved.
            spec.config.train.lr = change.then
    if change.key == "train.lr" or change.then == EDITED:
        ranks.print0(f"note: {folder} has finished, so this does not apply to it: {change}")


def _must_export_again(spec: PhaseSpec, next_spec: PhaseSpec | None) -> bool:
    """Whether a finished training phase's `final/` model is damaged, and must be exported again from a checkpoint.

    Damage prints a warning. Without a checkpoint it raises a UserError, unless the next phase has saved its own
    weights, in which case the result is False.
    """
    folder = PhaseFolder(spec.config.output_dir)
    if not spec.config.checkpoint.save_final:
        return False
    damage = describe_export_damage(folder.final, spec.model.tokenizer.chat_template)
    if not damage:
        return False
    if folder.checkpoints():
        ranks.print0_once(f"warning: {damage}. It is written again from the last checkpoint.")
        return True
    if next_spec:
        next_folder = PhaseFolder(next_spec.config.output_dir)
        if next_folder.checkpoints() or next_folder.is_finished:
            ranks.print0_once(f"warning: {damage}. The next phase has its own copy of what it trains.")
            return False
    raise UserError(f"{damage}, and the run kept no checkpoint to write it from. Choose another output_dir.")
