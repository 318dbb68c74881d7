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
    """Create the folder, lock it against other runs, and return the open lock file. Raise `UserError` if it is in use.

    The lock is held until the file is closed or the process ends, however it ends.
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
    """Lock the run folder for the block, and check that all nodes share it. All ranks must call this."""
    with lock(folder) if ranks.is_rank0() else nullcontext():
        _check_all_ranks_share(folder)
        yield


def _check_all_ranks_share(folder: Path) -> None:
    """Raise `UserError` unless every rank sees a file that rank 0 creates in the folder. All ranks must call this."""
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
    """Write the resolved config to the hidden file `as_run`, and to `visible` unless a user wrote or edited that file.

    `is_ours` says that the caller knows an existing `visible` to be a run's, so that it may be replaced.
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
        self.path = Path(path)
        self.config = self.path / CONFIG
        # A resume compares its config with this hidden copy, since people edit and run config.yaml.
        self.config_as_run = self.path / ".config.yaml"
        self.inputs = self.path / f".{INPUTS}"
        self.metrics = self.path / "metrics.jsonl"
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
        """Whether the phase has run to its end, under the settings that it had then."""
        return self._finished_file.exists()

    @property
    def is_exporting(self) -> bool:
        """Whether the phase was killed while it wrote `final/`, or just after."""
        return self._exporting_file.exists()

    @property
    def is_ours(self) -> bool:
        """Whether a oneloop run has written to this folder.

        Visible files count as evidence too, because copying a folder with `cp *` leaves out its hidden files.
        """
        has_checkpoint = any((path / checkpoint.MANIFEST).exists() for path in self.checkpoints())
        has_finished = self.is_finished and self.config.exists() and Progress.read(self._finished_file) is not None
        return self.config_as_run.exists() or has_checkpoint or has_finished

    def best_score(self) -> tuple[float, int] | None:
        """Return the held-out score and the step of `best/`, or None if its score file cannot be read."""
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
        path = self.path / f"best-{label}"
        number = 1
        while path.exists():
            number += 1
            path = self.path / f"best-{label}-{number}"
        return path

    def begin(self, config_text: str, inputs_text: str, goes_on: bool) -> None:
        """Create the folder, and write the resolved config and the checksums of the input files into it.

        `goes_on` says that the phase has steps left to train, so that it no longer counts as finished.
        """
        self.path.mkdir(parents=True, exist_ok=True)
        if goes_on:
            self._finished_file.unlink(missing_ok=True)
        write_config(self.config, self.config_as_run, config_text)
        files.write_text(self.inputs, inputs_text)

    def mark_exporting(self) -> None:
        """Record that `final/` is about to be written. `mark_finished` removes the record."""
        files.write_text(self._exporting_file, "")

    def mark_finished(self, progress: Progress) -> None:
        """Record in finished.json that the phase has ended with this progress."""
        files.write_text(self._finished_file, json.dumps(asdict(progress)))
        self._exporting_file.unlink(missing_ok=True)

    def has_trained(self) -> bool:
        """Whether the folder shows any training: an end, a checkpoint, or a `best/` or metrics from after step 0."""
        if self.is_finished or self.checkpoints():
            return True
        _, best_step = self.best_score() or (None, 0)
        if best_step > 0:
            return True
        return self.metrics.exists() and re.search(rb'"step": [1-9]', self.metrics.read_bytes()) is not None

    def newest_intact(self) -> tuple[Path, Progress] | None:
        """Return the newest undamaged checkpoint with its progress, or None if there are no checkpoints.

        Damaged checkpoints that are newer are renamed to `damaged-step-N`, and not deleted. All ranks must call this.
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
        """Clean up after any export, checkpoint or deletion of a checkpoint that was interrupted."""
        for export in (self.best, self.final):
            files.recover(export)
        for leftover in self.path.glob("checkpoints/.step-*"):
            shutil.rmtree(leftover, ignore_errors=True)

    def prune(self, keep: int) -> None:
        """Delete old checkpoints, and keep the newest `keep` regular ones.

        An emergency checkpoint, which a failure wrote, pushes out no regular one, since its weights may be what caused
        the failure. The newest emergency checkpoint stays on top of `keep`, until that many regular ones are newer.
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
    return int(checkpoint_folder.name.removeprefix("step-"))
