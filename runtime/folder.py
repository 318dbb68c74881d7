"""The run folder: who may write to it, and what it holds."""

import fcntl
import itertools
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

SHARED_FOLDER_PATIENCE = 70.0  # NFS may cache a listing for a minute
INPUTS = "inputs.json"  # checksums of what the config names
UNLOGGED = "unlogged.json"  # in a checkpoint: its step's metrics, if a failure came before they were logged
AFTER_FAILURE = "after_failure"  # an empty file, in a checkpoint that a failure wrote
CONFIG = "config.yaml"
PHASES_AS_RUN = ".phases.yaml"  # in the folder of a run with phases: its config.yaml as the run wrote it
# All that a phase may replace, cut short or delete in its folder.
WRITTEN = (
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


def lock(folder: Path) -> IO[str]:
    """Held until the returned file closes or the process ends, however it ends."""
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
    if not "process ".startswith(file.read(len("process ")).strip("\0")):
        raise UserError(f"output_dir: {folder / '.lock'} is another program's. Choose another folder.")
    file.truncate(0)
    print(f"process {os.getpid()} on {os.uname().nodename}", end="", file=file, flush=True)
    return file


@contextmanager
def claimed(folder: Path) -> Iterator[None]:
    """Lock the folder, and check that it is the same one on every node. Collective."""
    with lock(folder) if ranks.is_rank0() else nullcontext():
        probe = folder / ranks.on_rank0(lambda: f".probe-{uuid.uuid4().hex}")
        ranks.on_rank0(probe.touch)
        deadline = time.monotonic() + SHARED_FOLDER_PATIENCE
        while not probe.exists() and time.monotonic() < deadline:
            time.sleep(0.5)
        seen = ranks.all_gather(probe.exists())
        ranks.on_rank0(probe.unlink)
        if not all(seen):
            raise UserError(f"output_dir: rank {seen.index(False)} has another {folder}. All nodes must share it.")
        yield


def write_config(visible: Path, as_run: Path, text: str, is_ours: bool = False) -> None:
    """Write the resolved config to both files, unless a user wrote or edited the visible one.

    `as_run` marks the folder as ours, so it comes first.
    """
    if visible.exists():
        content = visible.read_bytes().strip(b"\0")
        earlier = as_run.read_bytes() if as_run.exists() else b""
        if is_ours or earlier.startswith(content) or text.encode().startswith(content):  # It may be cut short.
            visible.unlink()
    files.write_text(as_run, text)
    if visible.exists():
        ranks.print0(f"note: {visible} is yours, and stays as it is. The config that this run resolved is {as_run}.")
    else:
        files.write_text(visible, text)


class PhaseFolder:
    """The folder of one phase, or of a run without phases."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        self.config = self.path / CONFIG
        self.config_as_run = self.path / ".config.yaml"  # to compare with, since people edit and run the other
        self.inputs = self.path / f".{INPUTS}"
        self.metrics = self.path / "metrics.jsonl"
        self.final, self.best = self.path / "final", self.path / "best"
        self._finished, self._exporting = self.path / FINISHED, self.path / ".exporting"

    def checkpoint(self, step: int) -> Path:
        return self.path / "checkpoints" / f"step-{step}"

    def checkpoints(self) -> list[Path]:
        """Oldest first."""
        found = [p for p in self.path.glob("checkpoints/step-*") if re.fullmatch(r"step-\d+", p.name)]
        return sorted(found, key=_step)

    @property
    def is_finished(self) -> bool:
        return self._finished.exists()

    @property
    def is_exporting(self) -> bool:
        """Whether the phase was killed while it wrote `final/`, or just after."""
        return self._exporting.exists()

    @property
    def is_ours(self) -> bool:
        """Whether a phase has begun here. Copying a folder with `cp *` leaves out its hidden files."""
        has_checkpoint = any((path / checkpoint.MANIFEST).exists() for path in self.checkpoints())
        has_finished = self.is_finished and self.config.exists() and Progress.read(self._finished) is not None
        return self.config_as_run.exists() or has_checkpoint or has_finished

    def best_score(self) -> tuple[float, int] | None:
        """And its step. None if `best/` does not say."""
        return read_best_score(self.path)

    def set_best_aside(self, label: str) -> Path:
        return self.best.rename(self._beside_best(label))

    def copy_best(self, label: str) -> Path:
        """As hard links, where the file system has them. No export is ever written in place."""
        copy = self._beside_best(label)
        try:
            return shutil.copytree(self.best, copy, copy_function=os.link)
        except OSError:
            shutil.rmtree(copy, ignore_errors=True)
            return shutil.copytree(self.best, copy)

    def _beside_best(self, label: str) -> Path:
        names = (self.path / f"best-{label}{f'-{copy}' * (copy > 1)}" for copy in itertools.count(1))
        return next(name for name in names if not name.exists())

    def begin(self, config_text: str, inputs_text: str, goes_on: bool) -> None:
        self.path.mkdir(parents=True, exist_ok=True)
        if goes_on:
            self._finished.unlink(missing_ok=True)
        write_config(self.config, self.config_as_run, config_text)
        files.write_text(self.inputs, inputs_text)

    def mark_exporting(self) -> None:
        files.write_text(self._exporting, "")

    def mark_finished(self, progress: Progress) -> None:
        files.write_text(self._finished, json.dumps(asdict(progress)))
        self._exporting.unlink(missing_ok=True)

    def has_trained(self) -> bool:
        if self.is_finished or self.checkpoints() or (self.best_score() or (0, 0))[1] > 0:
            return True
        return self.metrics.exists() and re.search(rb'"step": [1-9]', self.metrics.read_bytes()) is not None

    def newest_intact(self) -> tuple[Path, Progress] | None:
        """The checkpoint to resume from. Damaged ones on the way are set aside, not deleted. Collective."""
        candidates = ranks.on_rank0(self.checkpoints)
        for number, candidate in enumerate(reversed(candidates)):
            try:
                progress = Progress(**checkpoint.check(candidate))
            except checkpoint.Damaged as error:
                ranks.print0(f"warning: {error}")
                continue
            for damaged in candidates[len(candidates) - number :] if ranks.is_rank0() else ():
                aside = damaged.with_name(f"damaged-{damaged.name}")
                shutil.rmtree(aside, ignore_errors=True)
                damaged.rename(aside)
            return candidate, progress
        if candidates:
            raise UserError(f"Every checkpoint in {candidates[0].parent} is damaged. Remove them to start over.")
        return None

    def tidy(self) -> None:
        for export in (self.best, self.final):
            files.recover(export)
        for leftover in self.path.glob("checkpoints/.step-*"):
            shutil.rmtree(leftover, ignore_errors=True)

    def prune(self, keep: int) -> None:
        """Keep the newest `keep` regular checkpoints.

        The weights may be what caused a failure, so a checkpoint that a failure wrote pushes out no regular one. The
        newest of those stays on top of `keep`, until that many regular ones are newer.
        """
        held = self.checkpoints()
        rescues = [path for path in held if (path / AFTER_FAILURE).exists()]
        kept = [path for path in held if path not in rescues][-keep:]
        if len(kept) < keep:
            kept += rescues[: keep - len(kept)] + rescues[-1:]
        elif rescues and _step(rescues[-1]) > _step(kept[0]):
            kept.append(rescues[-1])
        for old in (path for path in held if path not in kept):
            files.set_aside_additions(old, checkpoint.file_names(old))
            shutil.rmtree(old.rename(old.with_name(f".{old.name}.old")))


def _step(checkpoint: Path) -> int:
    return int(checkpoint.name.removeprefix("step-"))
