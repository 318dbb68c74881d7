"""Weights & Biases, as an optional second copy of the metrics: one W&B run per phase."""

import importlib.util
import os
import secrets
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from oneloop.runtime import files, ranks
from oneloop.runtime.errors import UserError, brief


def check_wandb() -> None:
    spec = importlib.util.find_spec("wandb")
    if spec is None or spec.origin is None:  # a folder of W&B's own logs on the path would pass for the package
        raise UserError("log.wandb: wandb is not installed. `pip install wandb`, or set log.wandb=false.")


class WandbRun:
    """Keeps its id in the run folder, so that a restart goes on with the same W&B run."""

    def __init__(self, config: dict[str, Any]) -> None:
        import wandb

        folder = Path(config["output_dir"])
        own = folder / "wandb"
        own.mkdir(exist_ok=True)
        if (own / "id").exists() and len((own / "id").read_bytes()) < 16:
            ranks.print0(f"warning: {own / 'id'} is damaged, so W&B gets a new run.")
            (own / "id").unlink()
        if not (own / "id").exists():
            files.write_text(own / "id", secrets.token_hex(8))
        # The client's service reads these as it starts, and would otherwise write to the home folder.
        homes = {name: str(own / "cache") for name in ("WANDB_CACHE_DIR", "WANDB_DATA_DIR") if name not in os.environ}
        os.environ.update(homes)
        try:
            self.run = wandb.init(
                id=(own / "id").read_text(),
                resume="allow",
                dir=folder,
                project=os.environ.get("WANDB_PROJECT") or "oneloop",
                name=f"{folder.parent.name}/{folder.name}" if config["phase"] else folder.name,
                config=config,
                allow_val_change=True,
                settings=wandb.Settings(console="off"),
            )
        except (wandb.Error, ValueError) as error:
            raise UserError(
                f"log.wandb: W&B did not start ({brief(error)}).\n"
                "Run `wandb login`, set WANDB_MODE=offline, or set log.wandb=false."
            ) from None
        finally:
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
                self.run.finish()
        with self._dispensable():
            wandb.teardown()

    @contextmanager
    def _dispensable(self) -> Iterator[None]:
        """A SIGTERM to the whole job also ends the client's service, and the trainer has yet to save."""
        try:
            yield
        except Exception as error:
            if not self.lost:
                ranks.print0(f"warning: W&B has stopped logging ({brief(error)}). metrics.jsonl still gets every step.")
            self.lost = True
