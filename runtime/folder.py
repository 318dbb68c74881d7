"""The run folder: lock it against other runs, and keep track of its configs, checkpoints and exported models."""

import fcntl
import json
import os
import re
import shutil
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import asdict
from pathlib import Path
from typing import IO

from oneloop.runtime import checkpoint, files, ranks
from oneloop.runtime.errors import UserError
from oneloop.runtime.progress import FINISHED, Progress, read_best_score

SHARED_FOLDER_PATIENCE = 70.0  # seconds. NFS may cache a folder's listing for a minute.
INPUTS = "inputs.json"  # checksums of the files that the config names
IN_FLIGHT = "in_flight.pkl"  # in a checkpoint: the samples that a partial rollout had not trained on yet
UNLOGGED = "unlogged.json"  # in a checkpoint: its step's metrics, if a failure came before they were logged
AFTER_FAILURE = "after_failure"  # an empty file that marks an emergency checkpoint, which was written after a failure
CONFIG = "config.yaml"
PHASES_AS_RUN = ".phases.yaml"  # in the folder of a run with phases: its config.yaml as the run wrote it
# These glob patterns cover all that a phase may replace, cut short or delete in its folder.
WRITTEN_PATTERNS = (
    CONFIG,
    "final/*",
    "best/*",
    "checkpoints/step-*",
    "metrics.jsonl",
    "changes.jsonl",
    FINISHED,
    "rollouts/step-*",
    "eval_rollouts/step-*",
    "tensorboard/events.*",
    "profile/step-*",
    "wandb/id",
)
LOCK_TEXT_START = "process "  # A `.lock` file that starts in another way is another program's.


def lock(folder: Path) -> IO[str]:
    """Create the folder, lock it against other training runs, and return the open `.lock` file, which holds the lock.

    The file is overwritten with this process's pid and host name. The lock lasts until the file is closed or the
    process ends. Raise `UserError` if the folder is in use or not writable, or if `.lock` is another program's. On a
    file system without locks, only a warning is printed.
    """
    try:
        folder.mkdir(parents=True, exist_ok=True)
        file = (folder / ".lock").open("a+", errors="replace")
    except OSError as error:
        raise UserError(f"output_dir: cannot write to {folder} ({error.strerror}).") from None
    try:
        fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError):
        file.seek(0)
        raise UserError(f"output_dir: another run ({file.read()}) is using {folder}. Choose another folder.") from None
    except OSError as error:
        ranks.print0(f"warning: {folder} cannot be locked ({error.strerror}), so nothing keeps a second run out.")
    file.seek(0)
    first_characters = file.read(len(LOCK_TEXT_START)).strip("\0")
    if not LOCK_TEXT_START.startswith(first_characters):
        raise UserError(f"output_dir: {folder / '.lock'} is another program's. Choose another folder.")
    file.truncate(0)
    print(f"{LOCK_TEXT_START}{os.getpid()} on {os.uname().nodename}", end="", file=file, flush=True)
    return file


@contextmanager
def locked_run_folder(folder: Path) -> Iterator[None]:
    """Have rank 0 create the run's output folder and lock it for the block. All ranks must call this.

    Raise `UserError` if another run is using the folder, or if the nodes do not all share it.
    """
    with lock(folder) if ranks.is_rank0() else nullcontext():
        _check_all_ranks_share(folder)
        yield


def _check_all_ranks_share(folder: Path) -> None:
    """Raise `UserError` unless every rank sees a temporary file that rank 0 creates in the folder.

    Each rank waits up to 70 seconds for the file to appear. All ranks must call this.
    """
    probe = folder / ranks.on_rank0(lambda: f".probe-{uuid.uuid4().hex}")
    ranks.on_rank0(probe.touch)
    deadline = time.monotonic() + SHARED_FOLDER_PATIENCE
    while not probe.exists() and time.monotonic() < deadline:
        time.sleep(0.5)
    seen_by_rank = ranks.all_gather(probe.exists())
    ranks.on_rank0(probe.unlink)
    if not all(seen_by_rank):
        raise UserError(f"output_dir: rank {seen_by_rank.index(False)} has another {folder}. All nodes must share it.")


def write_config(visible: Path, as_run: Path, text: str, is_ours: bool = False) -> None:
    """Write the resolved config `text` to two files: the hidden `as_run`, and the user-facing `visible`.

    If a user wrote or edited `visible`, that file is left alone and a note is printed. With `is_ours`, the caller
    vouches that oneloop wrote the existing `visible`, and it is always replaced.
    """
    if visible.exists():
        content = visible.read_bytes().strip(b"\0")
        last_written = as_run.read_bytes() if as_run.exists() else b""
        # A file that a run wrote may have been cut short, so the start of a run's config counts as a run's too.
        if is_ours or last_written.startswith(content) or text.encode().startswith(content):
            visible.unlink()
    files.write_text(as_run, text)  # This file marks the folder as a run's, so it is written first.
    if visible.exists():
        ranks.print0(f"note: {visible} is yours, and stays as it is. The config that this run resolved is {as_run}.")
    else:
        files.write_text(visible, text)


class PhaseFolder:
    """The output folder of one phase (one stage of training, such as SFT before GRPO), or of a run without phases.

    `final` and `best` are the exported models: that of the last step, and that with the best held-out score.
    """

    def __init__(self, path: str | Path) -> None:
        """Work out the paths of the files in a training phase's output folder. Nothing is read or created."""
        self.path = Path(path)
        self.config = self.path / CONFIG
        # A resume compares its config with this hidden copy, since people edit and run config.yaml.
        self.config_as_run = self.path / ".config.yaml"
        self.inputs = self.path / f".{INPUTS}"
        self.metrics = self.path / "metrics.jsonl"
        self.movement_start = self.path / ".movement_start.pt"  # what `moved/*` is measured from
        self.final = self.path / "final"
        self.best = self.path / "best"
        self._finished_file = self.path / FINISHED
        self._exporting_file = self.path / ".exporting"

    def checkpoint(self, step: int) -> Path:
        """Return the path of this step's checkpoint, whether or not it exists."""
        return self.path / "checkpoints" / f"step-{step}"

    def checkpoints(self) -> list[Path]:
        """Return the paths of the existing checkpoints, oldest first."""
        paths = [path for path in self.path.glob("checkpoints/step-*") if re.fullmatch(r"step-\d+", path.name)]
        return sorted(paths, key=_step_of)

    @property
    def is_finished(self) -> bool:
        """Whether finished.json exists, which marks a training phase as ended. The current config is not checked."""
        return self._finished_file.exists()

    @property
    def is_exporting(self) -> bool:
        """Whether the `.exporting` marker exists: the export to `final/` began, but was not marked as finished."""
        return self._exporting_file.exists()

    @property
    def is_ours(self) -> bool:
        """Whether oneloop has written to this folder, as its hidden config, a checkpoint or a finished.json shows.

        Visible files count as evidence too, because copying a folder with `cp *` leaves out its hidden files.
        """
        has_checkpoint = any((path / checkpoint.MANIFEST).exists() for path in self.checkpoints())
        has_finished = self.is_finished and self.config.exists() and Progress.read(self._finished_file) is not None
        return self.config_as_run.exists() or has_checkpoint or has_finished

    def best_score(self) -> tuple[float, int] | None:
        """Return the held-out score and the step of the model in `best/`, or None if its score file is unreadable."""
        return read_best_score(self.path)

    def set_best_aside(self, label: str) -> Path:
        """Rename `best/` to `best-LABEL/`, with a number added if that name is taken, and return the new path."""
        return self.best.rename(self._unused_path_for_best(label))

    def copy_best(self, label: str) -> Path:
        """Copy `best/` to `best-LABEL/`, with a number added if that name is taken, and return the copy's path.

        The copy is made of hard links where the file system has them. That is safe, as no export is written in place.
        """
        destination = self._unused_path_for_best(label)
        try:
            return shutil.copytree(self.best, destination, copy_function=os.link)
        except OSError:
            shutil.rmtree(destination, ignore_errors=True)
            return shutil.copytree(self.best, destination)

    def _unused_path_for_best(self, label: str) -> Path:
        """Return the first of the paths `best-LABEL`, `best-LABEL-2`, ... that does not exist in this folder."""
        path = self.path / f"best-{label}"
        number = 1
        while path.exists():
            number += 1
            path = self.path / f"best-{label}-{number}"
        return path

    def begin(self, config_text: str, inputs_text: str, goes_on: bool) -> None:
        """Create the folder, and write the resolved config and the input files' checksums (`inputs_text`) into it.

        `goes_on` says that the training phase has steps left, and deletes any finished.json. A config.yaml that a user
        has edited is left alone, and only its hidden copy is written.
        """
        self.path.mkdir(parents=True, exist_ok=True)
        if goes_on:
            self._finished_file.unlink(missing_ok=True)
        write_config(self.config, self.config_as_run, config_text)
        files.write_text(self.inputs, inputs_text)

    def mark_exporting(self) -> None:
        """Create the marker file `.exporting`, which says that the final model is about to be written to `final/`."""
        files.write_text(self._exporting_file, "")

    def mark_finished(self, progress: Progress) -> None:
        """Write `progress` to finished.json to mark the training phase as ended, and remove the `.exporting` marker."""
        files.write_text(self._finished_file, json.dumps(asdict(progress)))
        self._exporting_file.unlink(missing_ok=True)

    def has_trained(self) -> bool:
        """Whether the folder has finished.json, a checkpoint, or a best model or logged metrics from a step above 0."""
        if self.is_finished or self.checkpoints():
            return True
        _, best_step = self.best_score() or (None, 0)
        if best_step > 0:
            return True
        return self.metrics.exists() and re.search(rb'"step": [1-9]', self.metrics.read_bytes()) is not None

    def newest_intact(self) -> tuple[Path, Progress] | None:
        """Return the path of the newest undamaged checkpoint and its training progress, or None if there is none.

        Each newer, damaged checkpoint gets a warning and is renamed to `damaged-step-N`. If there are checkpoints and
        all are damaged, raise `UserError`. All ranks must call this.
        """
        candidates = ranks.on_rank0(self.checkpoints)
        damaged_paths = []
        for candidate in reversed(candidates):
            try:
                progress = Progress(**checkpoint.check(candidate))
            except checkpoint.DamagedCheckpoint as error:
                ranks.print0(f"warning: {error}")
                damaged_paths.append(candidate)
                continue
            if ranks.is_rank0():
                for path in reversed(damaged_paths):
                    destination = path.with_name(f"damaged-{path.name}")
                    shutil.rmtree(destination, ignore_errors=True)
                    path.rename(destination)
            return candidate, progress
        if candidates:
            raise UserError(f"Every checkpoint in {candidates[0].parent} is damaged. Remove them to start over.")
        return None

    def clean_up_interrupted_writes(self) -> None:
        """Delete the hidden leftovers of half-written exports, and of half-written or half-deleted checkpoints.

        If a kill left `best/` or `final/` missing in the middle of its replacement, its previous version is restored.
        """
        for export in (self.best, self.final):
            files.recover(export)
        for leftover in self.path.glob("checkpoints/.step-*"):
            shutil.rmtree(leftover, ignore_errors=True)

    def prune(self, keep: int) -> None:
        """Delete old checkpoints, and keep the newest `keep` regular ones.

        An emergency checkpoint, which a failure wrote, pushes out no regular one, since its weights may be what caused
        the failure. The newest emergency checkpoint stays on top of `keep`, until that many regular ones are newer.
        While there are fewer than `keep` regular ones, the oldest emergency ones fill the free places. Files that a
        user added to a deleted checkpoint move to a new folder beside it.
        """
        existing = self.checkpoints()
        emergency = [path for path in existing if (path / AFTER_FAILURE).exists()]
        regular = [path for path in existing if path not in emergency]
        kept = regular[-keep:]
        free_places = keep - len(kept)
        if free_places > 0:
            kept += emergency[:free_places] + emergency[-1:]
        elif emergency and _step_of(emergency[-1]) > _step_of(kept[0]):
            kept.append(emergency[-1])

        for path in existing:
            if path not in kept:
                files.set_aside_additions(path, checkpoint.saved_file_names(path))
                hidden_path = path.rename(path.with_name(f".{path.name}.old"))
                shutil.rmtree(hidden_path)


def _step_of(checkpoint_folder: Path) -> int:
    """Return the number N of a checkpoint folder called `step-N`."""
    return int(checkpoint_folder.name.removeprefix("step-"))
