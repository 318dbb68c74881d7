"""How far a phase has come, and when it is complete. A sweep's `status` reads this without importing torch."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

FINISHED = "finished.json"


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
        """None unless the phase in `folder` has come to an end."""
        try:
            return cls(**json.loads((folder / FINISHED).read_text()))
        except FileNotFoundError:
            return None

    def is_complete(self, steps: int, has_gate: bool) -> bool:
        """Under the present settings, which may ask for more than those that it finished under."""
        return self.step >= steps or (self.gated and has_gate)


def read_metrics(path: Path) -> list[dict[str, Any]]:
    """The whole lines of a metrics.jsonl. A kill may have cut the last one short."""
    lines = path.read_text().splitlines(keepends=True) if path.exists() else []
    return [json.loads(line) for line in lines if line.startswith("{") and line.endswith("}\n")]
