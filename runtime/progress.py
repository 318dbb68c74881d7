"""Read how far a phase of training has come, and whether it is complete.

This module imports no torch, so that a sweep's `status` can use it.
"""

import contextlib
import json
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

FINISHED = "finished.json"
BEST_SCORE = "score.json"  # in `best/`


@dataclass
class Progress:
    """The training loop's state apart from its tensors. The learning rate is not stored, as it follows from `step`."""

    step: int = 0
    position: int = 0  # how many examples have been drawn from the stream
    best: float | None = None  # the best held-out score so far
    best_step: int | None = None
    gated: bool = False  # whether the phase has met `train.gate`, the held-out score at which it stops early
    stopped_by: str | None = None  # the name of the callback that has ended the phase, if one has

    @classmethod
    def at_finish(cls, folder: Path) -> Self | None:
        """Return the progress (step and so on) with which the training phase in `folder` ended, or None if it has not.

        The progress is read from finished.json. If that file is damaged, the result is the furthest that the
        checkpoints or metrics.jsonl show. Progress that only metrics.jsonl shows is marked as stopped early (`gated`).
        """
        if not (folder / FINISHED).exists():
            return None
        progress = cls.read(folder / FINISHED)
        if progress:
            return progress

        candidates = []
        for manifest in folder.glob("checkpoints/step-*/checkpoint.json"):
            saved = cls.read(manifest, "progress")
            if saved:
                candidates.append(saved)
        lines = read_metrics(folder / "metrics.jsonl")
        if lines:
            # Without a checkpoint of its last step the phase cannot go on, so it may as well count as ended by a gate.
            candidates.append(cls(lines[-1]["step"], gated=True))
        return max(candidates, key=lambda candidate: candidate.step, default=cls())

    @classmethod
    def read(cls, file: Path, key: str | None = None) -> Self | None:
        """Read the training loop's counters (step, best score and so on) from a JSON file, or from its entry `key`.

        Return None if the content is damaged. A missing file raises.
        """
        try:
            stored = json.loads(file.read_bytes())
            fields = stored[key] if key else stored
            return cls(**fields) if isinstance(fields["step"], int) else None
        except (ValueError, KeyError, TypeError):
            return None

    def is_complete(self, steps: int, has_gate: bool, callbacks: Collection[str]) -> bool:
        """Whether the phase has taken `steps` steps, or was ended early by its gate or by a callback.

        An early end counts only while the config still has its cause. `has_gate` says that it sets `train.gate`, and
        `callbacks` are the names of its callbacks.
        """
        return self.step >= steps or (self.gated and has_gate) or self.stopped_by in callbacks


def read_best_score(folder: Path) -> tuple[float, int] | None:
    """Return the held-out score and the step of the model in `folder/best`, or None if its score.json is unreadable."""
    try:
        score = json.loads((folder / "best" / BEST_SCORE).read_bytes())
        return float(score["best"]), int(score["best_step"])
    except (OSError, ValueError, KeyError, TypeError):
        return None


def read_metrics(path: Path) -> list[dict[str, Any]]:
    """Return the intact lines of a metrics.jsonl, parsed, or an empty list if there is no such file.

    Damaged lines are skipped, since a kill may cut the last line short and a crash may leave zero bytes.
    """
    if not path.exists():
        return []
    lines = []
    for text in path.read_bytes().splitlines():
        with contextlib.suppress(ValueError, KeyError, TypeError):
            line = json.loads(text)
            if isinstance(line["step"], int):
                lines.append(line)
    return lines


def evaluations_in(lines: Iterable[dict[str, Any]]) -> list[dict[str, Any]]:
    """Return those lines of a metrics.jsonl that hold an evaluation."""
    return [line for line in lines if any(name.startswith("eval/") for name in line)]
