"""Reads the config and the checksums of inputs that a phase was last run with.

The phase's output folder has a copy of both, and so has each checkpoint. A damaged copy is skipped for the next one.
"""

import json
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, Field

from oneloop.runtime import ranks
from oneloop.runtime.errors import UserError
from oneloop.runtime.folder import INPUTS, PhaseFolder
from oneloop.settings import yaml_text
from oneloop.settings.migration import migrate_saved_config

T = TypeVar("T")


class InputChecksums(BaseModel):
    """Checksums of the data, models and code that a config names. inputs.py computes them, and a resume compares them.

    The dicts are keyed by config key. The fields' names are part of the stored format.
    """

    data: dict[str, int]
    weights: dict[str, int]  # of frozen weights, which no checkpoint holds
    description: int  # of the start model's config, tokenizer and chat template
    code: dict[str, int]  # of the user's Python files
    start: int  # of the files at `model.path`. It is 0 for a model on the hub.
    best_metric: str  # the name of the metric that chooses `best/`
    best_basis: int  # of the evaluation set and the metric that choose `best/`, whatever the set is called
    hidden: dict[str, str] = Field(default_factory=dict)  # fingerprints of secrets, and of what `${env:NAME}` gave

    def with_gaps_filled_from(self, earlier: "InputChecksums | None") -> "InputChecksums":
        """Return a copy of these checksums in which those that could not be computed are taken from `earlier`, if any.

        This applies only to the start model's checksum (`start`), and to the metric and evaluation set that pick the
        best model (`best_metric`, `best_basis`). They count as not computed if they are 0 or empty.
        """
        if earlier is None:
            return self
        missing = {name for name in ("start", "best_metric", "best_basis") if not getattr(self, name)}
        return self.model_copy(update=earlier.model_dump(include=missing))


def saved_settings(folder: PhaseFolder) -> dict[str, Any]:
    """Return the config that this output folder was last trained with, as nested dicts, from its first intact copy.

    The folder's hidden copy is tried first, then the checkpoints' from the newest, and last the visible `config.yaml`,
    which people edit. A damaged copy gets a warning. Raises `UserError` if no copy can be read.
    """
    in_checkpoints = [path / "config.yaml" for path in reversed(folder.checkpoints())]
    settings = _read_first_intact([folder.config_as_run, *in_checkpoints, folder.config], _read_settings)
    if settings is None:
        raise UserError(
            f"{folder.config} is damaged or missing, so nothing says what this run was trained with. "
            "Choose another output_dir."
        )
    return settings


def saved_inputs(folder: PhaseFolder) -> InputChecksums | None:
    """Return the saved checksums of the data, models and code that this output folder was last trained with, or None.

    If the folder's own copy is missing or damaged, the checkpoints' copies are tried. A damaged copy gets a warning.
    """
    in_checkpoints = [path / INPUTS for path in reversed(folder.checkpoints())]
    return _read_first_intact([folder.inputs, *in_checkpoints], _read_checksums)


def _read_settings(file: Path) -> dict[str, Any]:
    """Return a saved YAML config as nested dicts, with an earlier release's outdated values replaced.

    Raises `ValueError` if the file was cut short.
    """
    settings = yaml_text.read(file)
    # Half of a YAML file is valid YAML too, so this looks for `log.wandb`, which is the last key.
    log = settings.get("log")
    if not isinstance(log, dict) or not isinstance(log.get("wandb"), bool):
        raise ValueError("it lacks the last key")
    migrate_saved_config(settings)
    return settings


def _read_checksums(file: Path) -> InputChecksums:
    """Read the checksums of a run's data, models and code from a JSON file."""
    return InputChecksums(**json.loads(file.read_bytes()))


def _read_first_intact(copies: Iterable[Path], read: Callable[[Path], T]) -> T | None:
    """Return `read(file)` for the first of these files that exists and can be read, or None if there is none.

    A file for which `read` raises `ValueError` or `TypeError` is skipped with a warning that it is damaged.
    """
    for file in copies:
        if not file.exists():
            continue
        try:
            return read(file)
        except (ValueError, TypeError):
            ranks.print0_once(f"warning: {file} is damaged, and is passed over.")
    return None
