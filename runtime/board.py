"""TensorBoard: a phase's own events, and one curve across the phases of a run."""

import json
import os
import struct
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.plugins.hparams.summary_v2 import hparams_pb
from torch.utils.tensorboard import SummaryWriter

from oneloop.runtime import ranks
from oneloop.runtime.progress import Progress, read_metrics
from oneloop.runtime.redaction import redact

Line = Mapping[str, Any]  # of a metrics.jsonl
HEADER, FOOTER = 12, 4  # bytes around each event: its length with a checksum, and its own checksum


class Board:
    """Forgets what was logged from step `first` on. Scalars before it that its files have lost come from `history`."""

    def __init__(self, folder: Path, first: int, history: Callable[[], Iterable[Line]]) -> None:
        found = sorted(folder.glob("events.out.tfevents.*"))
        lost = min([first if found else 0, *(step for file in found if (step := _mend(file)) is not None)])
        self.writer: Any = SummaryWriter(str(folder), purge_step=lost, flush_secs=10)
        replayed = [line for line in history() if lost <= line["step"] < first] if lost < first else []
        for line in replayed:
            self._write(line["step"], {name: value for name, value in line.items() if name != "step"})
        if replayed and found:
            ranks.print0(f"warning: a file in {folder} was cut short. Its curves are rebuilt from metrics.jsonl.")

    def scalars(self, step: int, metrics: Line) -> None:
        self._write(step, metrics)

    def hyperparameters(self, flat: Line, name: str, step: int) -> None:
        """`add_hparams` would open a sub-run, and pin the tab's columns to those of one run."""
        shown = {
            key: value if isinstance(value, int | float | str) else json.dumps(value)  # all that the tab takes
            for key, value in flat.items()
            if value is not None and key != "output_dir"
        }
        self.writer.file_writer.add_summary(hparams_pb(shown, trial_id=name), step)

    def _write(self, step: int, metrics: Line) -> None:
        values = [Summary.Value(tag=name, simple_value=value) for name, value in metrics.items() if value is not None]
        self.writer.file_writer.add_summary(Summary(value=values), step)


class Curve(Board):
    """In the run's own folder. Steps count on from phase to phase, and `phase` is the phase's number, from 0."""

    def __init__(self, phase: Path, earlier: Sequence[Path], first: int) -> None:
        lengths = [(Progress.at_finish(folder) or Progress()).step for folder in earlier]
        self.number, self.offset = len(earlier), sum(lengths)

        def history() -> Iterable[Line]:
            for number, folder in enumerate([*earlier, phase]):
                lines = (line for line in read_metrics(folder / "metrics.jsonl") if line["step"] or not number)
                yield from (line | {"step": sum(lengths[:number]) + line["step"], "phase": number} for line in lines)

        super().__init__(phase.parent / "tensorboard", self.offset + max(first, bool(earlier)), history)

    def scalars(self, step: int, metrics: Line) -> None:
        if step or not self.number:  # a later phase's step 0 is the last step of the one before it
            self._write(self.offset + step, {**metrics, "phase": self.number})


def verbatim(text: str) -> str:
    """TensorBoard renders Markdown, in which an indented block stays text."""
    return "\n".join(f"    {line}" for line in redact(text).encode(errors="replace").decode().splitlines())


def _mend(path: Path) -> int | None:
    """Cut a file back to its last whole event, and return that event's step. None if the file is whole."""
    size, end, last = path.stat().st_size, 0, (0, 0)
    with path.open("rb") as file:
        while len(header := file.read(HEADER)) == HEADER:
            (length,) = struct.unpack_from("<Q", header)
            if not 0 < length <= size - end - HEADER - FOOTER:
                break
            last, end = (end + HEADER, length), file.seek(length + FOOTER, os.SEEK_CUR)
        if 0 < end == size:
            return None
        file.seek(last[0])
        event = file.read(last[1])
    os.truncate(path, end) if end else path.unlink()
    try:
        return Event.FromString(event).step
    except Exception:  # protobuf's own
        return 0
