"""Whether a config may go on from what its run folder holds, and which phases are left."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from oneloop.models.hf.folders import export_damage
from oneloop.models.hf.model_spec import ModelSpec
from oneloop.plan.phase_spec import PhaseSpec
from oneloop.plan.resume import inputs
from oneloop.plan.resume.as_run import InputChecksums, saved_inputs
from oneloop.plan.resume.changes import EDITED, Change, Changes, allowed_changes
from oneloop.plan.resume.ownership import check_inputs, inputs_of
from oneloop.plan.resume.start import start_of
from oneloop.runtime import ranks
from oneloop.runtime.errors import UserError
from oneloop.runtime.folder import PhaseFolder
from oneloop.runtime.progress import Progress


class PhaseStart(NamedTuple):
    model: ModelSpec
    inputs: InputChecksums
    changes: Changes  # since the phase last ran
    earlier: list[Path] | None  # the folders of the phases before it, if the run has phases


def unfinished(specs: Sequence[PhaseSpec]) -> list[str | None]:
    """The names of the phases that have work left. Refuses a config that contradicts what their folders hold."""
    left: list[str | None] = []
    goes_on: list[str | None] = []  # the others only have their export to write again
    too_late: list[tuple[PhaseSpec, Change]] = []
    for spec, later in zip(specs, [*specs[1:], None], strict=True):
        folder = PhaseFolder(spec.config.output_dir)
        finished = Progress.at_finish(folder.path)
        is_complete = finished and finished.is_complete(spec.steps, spec.has_gate)
        if folder.has_trained():
            if goes_on:
                raise UserError(
                    f"{folder.path} was trained from the weights that {goes_on[0]} ended with, and that "
                    "phase would now go on. Remove the later phases' folders, or choose another output_dir."
                )
            changes = allowed_changes(spec, spec.model if spec is specs[0] else None, spec is not specs[0]).accepted
            too_late += [(spec, change) for change in changes if is_complete]
        if finished and not is_complete and not folder.checkpoints():
            raise UserError(
                f"{folder.path} finished at step {finished.step} and kept no checkpoint to go on from. "
                "Choose another output_dir, with model.path set to its final/."
            )
        goes_on += [] if is_complete else [spec.config.phase]
        left += [spec.config.phase] if not is_complete or _must_export_again(spec, later) else []
    check_inputs(inputs_of(specs), [Path(spec.config.output_dir) for spec in specs if spec.config.phase in goes_on])
    for spec, change in too_late:
        _pass_over(change, spec, bool(goes_on))
    return left


def prepare_start(spec: PhaseSpec, specs: Sequence[PhaseSpec], has_phases: bool) -> PhaseStart:
    """Collective."""
    model, folder = start_of(spec, specs), PhaseFolder(spec.config.output_dir)

    def compare() -> tuple[InputChecksums, Changes]:
        now = inputs.of_phase(spec, model)
        if not folder.has_trained():
            return now, Changes()
        return now.following(saved_inputs(folder)), allowed_changes(spec, model, spec is not specs[0])

    folders = [Path(other.config.output_dir) for other in specs]
    return PhaseStart(model, *ranks.on_rank0(compare), folders[: folders.index(folder.path)] if has_phases else None)


def _pass_over(change: Change, spec: PhaseSpec, run_goes_on: bool) -> None:
    """A change to a phase that is complete. Its config gets back the rate that it had, for the run's config.yaml."""
    folder = spec.config.output_dir
    if change.key == "train.lr":
        if not run_goes_on:  # or a sweep over rates would get one run's results
            raise UserError(f"{folder} has finished ({change}). Raise train.steps, or choose another output_dir.")
        if isinstance(change.then, int | float):  # and not from the environment
            spec.config.train.lr = change.then
    if change.key == "train.lr" or change.then == EDITED:
        ranks.print0(f"note: {folder} has finished, so this does not apply to it: {change}")


def _must_export_again(spec: PhaseSpec, later: PhaseSpec | None) -> bool:
    """Of a phase that is complete."""
    folder, template = PhaseFolder(spec.config.output_dir), spec.model.tokenizer.chat_template
    if not spec.config.checkpoint.save_final or not (damage := export_damage(folder.final, template)):
        return False
    if folder.checkpoints():
        ranks.print0_once(f"warning: {damage}. It is written again from the last checkpoint.")
        return True
    if later and ((following := PhaseFolder(later.config.output_dir)).checkpoints() or following.is_finished):
        ranks.print0_once(f"warning: {damage}. The next phase has its own copy of what it trains.")
        return False
    raise UserError(f"{damage}, and the run kept no checkpoint to write it from. Choose another output_dir.")
