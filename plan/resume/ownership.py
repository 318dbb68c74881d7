"""A run replaces only files that it wrote, and never one that it reads. This is checked before anything is written."""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from oneloop.data.files.sources import cut_slice
from oneloop.plan.phase_spec import PhaseSpec
from oneloop.runtime.errors import UserError
from oneloop.runtime.folder import CONFIG, PHASES_AS_RUN, WRITTEN, PhaseFolder, write_config
from oneloop.settings import yaml_text
from oneloop.settings.load import Run
from oneloop.settings.secrets import values_by_path

MOST_NAMED = 6
WAY_OUT = "Choose another output_dir, or move that away."


def check_folders(run: Run, specs: Sequence[PhaseSpec]) -> None:
    """Refuses a run whose folder holds its own inputs, or somebody else's files, where it would write."""
    for place, spec in enumerate(specs):
        # A phase may read what an earlier one has finished. resume.py checks the phases that go on.
        check_inputs(inputs_of(specs[: place + 1]), [Path(spec.config.output_dir)])
    folders = [PhaseFolder(spec.config.output_dir) for spec in specs]
    for folder in folders:
        _check_phase_folder(folder, run)
    if run.has_phases and not (run.folder / PHASES_AS_RUN).exists() and not _holds_phases_of_ours(run.folder):
        _refuse_files(run.folder, [CONFIG, "tensorboard/events.*"], run)


def write_run_config(run: Run) -> None:
    """Of a run with phases, into the folder that holds theirs."""
    visible, as_run = run.folder / CONFIG, run.folder / PHASES_AS_RUN
    is_the_users = visible.exists() and run.config_file is not None and visible.samefile(run.config_file)
    # Without `as_run`, `check_folders` has found that a run of ours wrote it.
    write_config(visible, as_run, yaml_text.dump(run.resolved()), is_ours=not (as_run.exists() or is_the_users))


def check_inputs(inputs: Iterable[tuple[str, Path]], folders: Iterable[Path]) -> None:
    """Refuses a model or a file, given with its key, that a phase in one of these folders would replace or delete."""
    names = {pattern.partition("/")[0] for pattern in WRITTEN}
    real_folders = {folder.resolve() for folder in folders}
    for key, path in inputs:
        files = path.iterdir() if path.is_dir() else ()
        links = [file for file in files if file.is_symlink()]  # They may lead into the run's folder.
        for target in (path, *(own.resolve() for own in (path, *links))):
            for part in (target, *target.parents):
                if part.name in names and part.parent.resolve() in real_folders:
                    raise UserError(
                        f"{key}: the run reads {path}, and would replace {part}. "
                        "Choose another output_dir, or copy that out of the run's folder."
                    )


def inputs_of(specs: Sequence[PhaseSpec]) -> Iterator[tuple[str, Path]]:
    """The models and files that these phases read, each with its key.

    Validation has made every path absolute. What the `args` of a user's code mean is not known here.
    """
    for place, spec in enumerate(specs):
        settings = spec.config.model_dump(mode="json", exclude={"output_dir"})
        if place > 0:  # It starts from the export of the phase before it.
            del settings["model"]["path"]
        named = {".".join(path): value for path, value in values_by_path(settings).items() if "args" not in path}
        named["model.base"] = spec.model.base
        if spec.teacher and spec.teacher.kind == "model":
            named["objective.teacher.path (its base)"] = spec.teacher.model.base
        for key, value in named.items():
            if isinstance(value, str) and value.startswith("/"):
                yield from ((key, path) for path in _existing_path(value))


def _existing_path(value: str) -> list[Path]:
    """Without a slice, a data set's split or a function's name. Empty if the value is no path."""
    name = cut_slice(value)[0]
    for candidate in (name, name.rpartition(":")[0], name.rsplit(":", 2)[0]):
        if candidate and os.path.exists(candidate):  # noqa: PTH110, since Path.exists raises for a long text
            return [Path(candidate)]
    return []


def _holds_phases_of_ours(folder: Path) -> bool:
    """Whether its config.yaml is a resolved one, of phases that have begun in this folder."""
    try:
        phases = yaml_text.read(folder / CONFIG)["phases"]
        return any(PhaseFolder(folder / phase["name"]).is_ours for phase in phases)
    except (UserError, KeyError, TypeError):
        return False


def _check_phase_folder(folder: PhaseFolder, run: Run) -> None:
    if not folder.is_ours:
        _refuse_files(folder.path, WRITTEN, run)
    elif any(folder.final.glob("*")) and not (folder.is_finished or folder.is_exporting or folder.checkpoints()):
        raise UserError(
            f"output_dir: {folder.final} is left from an earlier run that cannot be resumed, and a new run would "
            f"replace it. {WAY_OUT}"
        )


def _refuse_files(folder: Path, patterns: Sequence[str], run: Run) -> None:
    found = {re.sub("/.*", "/", pattern) for pattern in patterns if any(folder.glob(pattern))}
    found |= {name for name in ("final", "best") if f"{name}/*" in patterns and (folder / name).is_file()}
    if CONFIG in found and run.config_file and (folder / CONFIG).samefile(run.config_file):
        found.remove(CONFIG)  # The run leaves it as it is.
    if found:
        names = ", ".join(sorted(found)[:MOST_NAMED])
        raise UserError(
            f"output_dir: {folder} holds {names}, which this run did not write and would replace. {WAY_OUT}"
        )
