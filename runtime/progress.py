"""How far a phase has come, and when it is complete. A sweep's `status` reads this without importing torch."""

import contextlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

FINISHED = "finished.json"
BEST_SCORE = "score.json"  # in `best/`


@dataclass
class Progress:
    """All that the loop carries from step to step beside tensors. The rate follows from `step`."""

    step: int = 0
    position: int = 0  # examples drawn from the stream
    best: float | None = None
    best_step: int | None = None
    gated: bool = False

    @classmethod
    def at_finish(cls, folder: Path) -> Self | None:
        """None unless the phase in `folder` has come to an end. A damaged file still says that it has."""
        if not (folder / FINISHED).exists():
            return None
        if progress := cls.read(folder / FINISHED):
            return progress
        saved = filter(None, (cls.read(file, "progress") for file in folder.glob("checkpoints/step-*/checkpoint.json")))
        # Without a checkpoint it cannot go on, so a gate may as well have ended it.
        logged = [cls(line["step"], gated=True) for line in read_metrics(folder / "metrics.jsonl")[-1:]]
        return max([*saved, *logged], key=lambda progress: progress.step, default=cls())

    @classmethod
    def read(cls, file: Path, key: str | None = None) -> Self | None:
        """None if the file is damaged."""
        try:
            stored = json.loads(file.read_bytes())
            fields = stored[key] if key else stored
            return cls(**fields) if isinstance(fields["step"], int) else None
        except (ValueError, KeyError, TypeError):
            return None

    def is_complete(self, steps: int, has_gate: bool) -> bool:
        """Under the present settings, which may ask for more than those that it finished under."""
        return self.step >= steps or (self.gated and has_gate)


def read_best_score(folder: Path) -> tuple[float, int] | None:
    """The score of a phase's `best/`, and its step. None if `best/` does not say."""
    try:
        score = json.loads((folder / "best" / BEST_SCORE).read_bytes())
        return float(score["best"]), int(score["best_step"])
    except (OSError, ValueError, KeyError, TypeError):
        return None


def read_metrics(path: Path) -> list[dict[str, Any]]:
    """The whole lines of a metrics.jsonl. A kill may have cut the last one short, and a crash may leave zeros."""
    lines = []
    for text in path.read_bytes().splitlines() if path.exists() else []:
        with contextlib.suppress(ValueError, KeyError, TypeError):
            if isinstance((line := json.loads(text))["step"], int):
                lines.append(line)
    return lines
