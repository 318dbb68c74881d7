"""Train the phases that runs of a sweep have in common only once.

Phases with the same `history` number have the same settings, and so have all phases before them. The first run that
starts trains such a phase. The others wait, and then get a copy of its folder, whose weights are hard links. So every
run's folder is whole, and the trainer goes on from it as after any restart.
"""

import fcntl
import filecmp
import json
import os
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path

from oneloop.launch.state import SweepPlan, SweepRun
from oneloop.settings import yaml_text

# No file in these is ever changed in place, so runs can share them. Logs are appended to, and are really copied.
LINKED_FOLDERS = ("final", "best", "checkpoints")
NOT_COPIED = ("wandb", ".exporting")  # A copy must not log to the W&B run of its original.


def histories_in_training(folder: Path, running: Iterable[SweepRun]) -> set[int]:
    """Return the history numbers of the shared phases that these live runs have yet to finish."""
    return {
        phase.history
        for run in running
        for phase in run.phases
        if phase.history is not None and not phase.is_finished(folder / run.folder)
    }


def must_wait(folder: Path, run: SweepRun, in_training: set[int]) -> bool:
    """Whether a live run is going to finish a phase that this run shares and has not begun."""
    return any(phase.history in in_training and not (folder / run.folder / phase.name).exists() for phase in run.phases)


def take_shared_phases(folder: Path, plan: SweepPlan, run: SweepRun) -> Iterator[str]:
    """Give a run that is about to start the phases that others have trained for it, and yield a log line for each.

    A finished phase is copied. An unfinished one, whose run has ended, moves here to be resumed. That run gets its
    copy later like any other.
    """
    for index, phase in enumerate(run.phases):
        own_folder = folder / run.folder / phase.name
        if phase.history is None:
            return
        if not own_folder.exists():
            peers = _peers_that_began(folder, plan, run, index)
            if not peers:
                return
            finished = [peer for peer in peers if phase.is_finished(folder / peer.folder)]
            source = (finished or peers)[0]
            transfer = _copy_phase if finished else _move_phase
            transfer(folder / source.folder / phase.name, own_folder)
            _drop_curves_across_phases(own_folder.parent)
            _point_adapters_at(own_folder, former_run_folder=folder / source.folder)
            _point_configs_at(own_folder, run.phases[index - 1].name if index else None)
            how = "gets the finished" if finished else "takes over the unfinished"
            yield f"{run.name!r} {how} phase {phase.name} from {source.name!r}"
        if not phase.is_finished(folder / run.folder):
            return


def _peers_that_began(folder: Path, plan: SweepPlan, run: SweepRun, index: int) -> list[SweepRun]:
    """Return the runs that have begun this run's phase number `index`, from the very weights that this run has.

    Two runs that each trained the phase before, as on a GPU, may have ended it with other weights.
    """
    phase = run.phases[index]
    peers = [
        peer
        for peer in plan.variants
        if any(other.history == phase.history for other in peer.phases)
        and (folder / peer.folder / phase.name / ".config.yaml").exists()
    ]
    if index == 0:
        return peers
    start = Path(run.phases[index - 1].name, "final")
    own_start = folder / run.folder / start
    files = [file.relative_to(own_start) for file in own_start.rglob("*.safetensors")]
    return [peer for peer in peers if filecmp.cmpfiles(own_start, folder / peer.folder / start, files)[0] == files]


def _copy_phase(source: Path, destination: Path) -> None:
    """Copy a finished phase's folder, atomically."""

    def link_or_copy(file: str, new_file: str) -> None:
        """Make a hard link where that is safe and the file system has them, and otherwise a copy."""
        try:
            if Path(file).relative_to(source).parts[0] in LINKED_FOLDERS:
                return os.link(file, new_file)
        except OSError:
            pass
        shutil.copy2(file, new_file)

    draft = destination.with_name(f".{destination.name}.draft")
    shutil.rmtree(draft, ignore_errors=True)
    try:
        shutil.copytree(source, draft, ignore=shutil.ignore_patterns(*NOT_COPIED), copy_function=link_or_copy)
        draft.rename(destination)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _move_phase(source: Path, destination: Path) -> None:
    """Move an unfinished phase's folder to another run. Raise `OSError` if a trainer has its run's folder locked."""
    with (source.parent / ".lock").open("a") as lock:
        fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        source.rename(destination)
        _drop_curves_across_phases(source.parent)


def _drop_curves_across_phases(run_folder: Path) -> None:
    """Delete a run's TensorBoard curves across phases. The trainer then writes them again from each metrics.jsonl."""
    for file in run_folder.glob("tensorboard/events.out.tfevents.*"):
        file.unlink()


def _point_configs_at(phase_folder: Path, previous_phase: str | None) -> None:
    """Rewrite the saved config of a phase that has come from another run, so that it names this run's folders."""
    as_run = phase_folder / ".config.yaml"
    visible = phase_folder / "config.yaml"
    is_unedited = visible.exists() and visible.read_bytes() == as_run.read_bytes()
    settings = yaml_text.read(as_run)
    settings["output_dir"] = str(phase_folder)
    if previous_phase:
        settings["model"]["path"] = str(phase_folder.parent / previous_phase / "final")
    for file in [visible, as_run] if is_unedited else [as_run]:
        _replace(file, yaml_text.dump(settings))


def _point_adapters_at(phase_folder: Path, former_run_folder: Path) -> None:
    """If the phase's exports are adapters on an earlier phase's weights, have them name this run's copy of those."""
    for export in ("final", "best"):
        for file in (phase_folder / export).rglob("adapter_config.json"):
            adapter = json.loads(file.read_bytes())
            base = Path(adapter["base_model_name_or_path"])
            if base.is_relative_to(former_run_folder):
                adapter["base_model_name_or_path"] = str(phase_folder.parent / base.relative_to(former_run_folder))
                _replace(file, json.dumps(adapter, indent=2))


def _replace(file: Path, text: str) -> None:
    """Put a new file in this one's place, atomically. Other hard links keep the old content."""
    draft = file.with_name(f".{file.name}.draft")
    draft.write_text(text, encoding="utf-8")
    draft.replace(file)
