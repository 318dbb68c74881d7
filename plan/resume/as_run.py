"""What a phase's folder says that it was run with. The folder and each checkpoint have a copy."""

import contextlib
import json
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, Field

from oneloop.runtime import ranks
from oneloop.runtime.errors import UserError
from oneloop.runtime.folder import INPUTS, PhaseFolder
from oneloop.settings import yaml_text

T = TypeVar("T")


class InputChecksums(BaseModel):
    """See inputs.py."""

    data: dict[str, int]
    weights: dict[str, int]
    description: int
    code: dict[str, int]
    start: int  # 0: a hub model
    best_metric: str
    best_basis: int  # the set and the metric that choose `best/`, whatever the set is called
    hidden: dict[str, str] = Field(default_factory=dict)  # fingerprints of secrets, and of what `${env:NAME}` gave

    def following(self, earlier: "InputChecksums | None") -> "InputChecksums":
        """What is out of sight at this start, a deleted start model or held-out data, is remembered."""
        gone = {name for name in ("start", "best_metric", "best_basis") if not getattr(self, name)}
        return self.model_copy(update=earlier.model_dump(include=gone)) if earlier else self


def saved_settings(folder: PhaseFolder) -> dict[str, Any]:
    """`config.yaml` comes last, since people edit it and run it."""
    copies = [folder.config_as_run, *(path / "config.yaml" for path in reversed(folder.checkpoints())), folder.config]
    if (settings := _first_whole(copies, _read_settings)) is None:
        raise UserError(
            f"{folder.config} is damaged or missing, so nothing says what this run was trained with. "
            "Choose another output_dir."
        )
    return settings


def saved_inputs(folder: PhaseFolder) -> InputChecksums | None:
    """None for a folder that has no checksums."""
    copies = [folder.inputs, *(path / INPUTS for path in reversed(folder.checkpoints()))]
    return _first_whole(copies, lambda file: InputChecksums(**json.loads(file.read_bytes())))


def _read_settings(file: Path) -> dict[str, Any]:
    settings = yaml_text.read(file)
    if not isinstance(log := settings.get("log"), dict) or not isinstance(log.get("wandb"), bool):
        raise ValueError("it lacks the last key")  # half of a YAML file is YAML too
    return settings


def _first_whole(copies: Iterable[Path], read: Callable[[Path], T]) -> T | None:
    for file in filter(Path.exists, copies):
        with contextlib.suppress(ValueError, TypeError):
            return read(file)
        ranks.print0_once(f"warning: {file} is damaged, and is passed over.")
    return None
