"""Weights & Biases, as an optional second copy of the metrics: one W&B run per phase."""

import importlib.metadata
import importlib.util
import os
import secrets
import shlex
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from oneloop.runtime import files, ranks
from oneloop.runtime.errors import UserError, brief
from oneloop.runtime.redaction import redact

FINISH_SECONDS = 60.0  # the longest wait for the upload at the end of a phase, during which all GPUs are idle


def check_wandb() -> None:
    spec = importlib.util.find_spec("wandb")
    if spec is None or spec.origin is None:  # a folder of W&B's own logs on the path would pass for the package
        raise UserError("log.wandb: wandb is not installed. `pip install wandb`, or set log.wandb=false.")
    version = importlib.metadata.version("wandb")
    if tuple(map(int, version.split(".")[:2])) < (0, 27):  # the first with `finish_timeout`
        raise UserError(f"log.wandb: wandb {version} is too old. `pip install 'wandb>=0.27'`, or set log.wandb=false.")


class WandbRun:
    """Keeps its id in the run folder, so that a restart goes on with the same W&B run."""

    def __init__(self, folder: Path, config: dict[str, Any]) -> None:
        import wandb

        wandb_folder = folder / "wandb"
        id_file = wandb_folder / "id"
        wandb_folder.mkdir(exist_ok=True)
        if id_file.exists() and len(id_file.read_bytes()) < 16:
            ranks.print0(f"warning: {id_file} is damaged, so W&B gets a new run.")
            id_file.unlink()
        if not id_file.exists():
            files.write_text(id_file, secrets.token_hex(8))
        # The client's service reads these as it starts, and would otherwise write to the home folder.
        unset = [name for name in ("WANDB_CACHE_DIR", "WANDB_DATA_DIR") if name not in os.environ]
        homes = dict.fromkeys(unset, str(wandb_folder / "cache"))
        os.environ.update(homes)
        command_line = sys.argv[:]
        sys.argv[1:] = map(redact, command_line[1:])  # W&B records it.
        try:
            self.run = wandb.init(
                id=id_file.read_text(),
                resume="allow",
                dir=folder,
                project=os.environ.get("WANDB_PROJECT") or "oneloop",
                name=redact(f"{folder.parent.name}/{folder.name}" if config["phase"] else folder.name),
                config=config,
                allow_val_change=True,
                settings=wandb.Settings(
                    console="off",
                    finish_timeout=os.environ.get("WANDB_FINISH_TIMEOUT") or FINISH_SECONDS,
                    finish_timeout_raises=True,
                ),
            )
        except (wandb.Error, ValueError) as error:
            raise UserError(
                f"log.wandb: W&B did not start ({brief(error)}).\n"
                "Run `wandb login`, set WANDB_MODE=offline, or set log.wandb=false."
            ) from None
        finally:
            sys.argv[:] = command_line
            for name in homes:
                del os.environ[name]
        self.first_new_step = self.run.step  # W&B cannot forget the steps that ran after the last checkpoint
        self.lost = False

    def metrics(self, step: int, metrics: Mapping[str, float]) -> None:
        if step >= self.first_new_step and not self.lost:
            with self._dispensable():
                self.run.log(dict(metrics), step=step, commit=True)

    def close(self) -> None:
        """The trainer exits without running the client's exit hooks."""
        import wandb

        if not self.lost:
            with self._dispensable():
                self._finish()
        with self._dispensable():
            wandb.teardown()

    def _finish(self) -> None:
        seconds, folder = self.run.settings.finish_timeout, self.run.settings.sync_dir
        try:
            self.run.finish()
        except TimeoutError:
            ranks.print0(
                f"warning: W&B did not finish its upload within {seconds:g} s (WANDB_FINISH_TIMEOUT). "
                f"All metrics are on disk. To upload the rest, run: wandb sync --include-online {shlex.quote(folder)}"
            )

    @contextmanager
    def _dispensable(self) -> Iterator[None]:
        """A SIGTERM to the whole job also ends the client's service, and the trainer has yet to save."""
        try:
            yield
        except Exception as error:
            if not self.lost:
                ranks.print0(f"warning: W&B has stopped logging ({brief(error)}). metrics.jsonl still gets every step.")
            self.lost = True
