"""What a person sees: metrics.jsonl, TensorBoard, W&B, files of samples and the progress bar. Rank 0 writes them."""

import json
import math
import os
import re
import struct
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.plugins.hparams.summary_v2 import hparams_pb
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm

from oneloop.runtime import files, ranks
from oneloop.runtime.logs.image_views import beside, with_runs_counted
from oneloop.runtime.logs.json_text import to_json
from oneloop.runtime.logs.metrics import Metrics
from oneloop.runtime.logs.wandb_run import WandbRun
from oneloop.runtime.progress import Progress, read_metrics
from oneloop.runtime.redaction import redact

SHOWN_SAMPLES = 4
ON_THE_BAR = {"reward/mean": "reward", "loss": "loss"}


class Logs:
    def __init__(
        self,
        folder: Path,
        config: dict[str, Any],
        flat: dict[str, Any],
        text: str,
        *,
        step: int,
        first: int,
        steps: int,
        earlier: Sequence[Path] | None,
    ) -> None:
        """W&B gets the config nested, and TensorBoard by dotted key and as text.

        The phase stands at `step`. Metrics from `first` on are forgotten, since they will be logged again.
        `earlier` are the folders of the phases before this one, if it adds to a curve across phases.
        """
        self.folder, self.enabled = folder, ranks.is_rank0()
        self.kept: list[dict[str, Any]] = []
        if not self.enabled:
            return
        self.kept = [line for line in read_metrics(folder / "metrics.jsonl") if line["step"] < first]
        if lost := sorted(set(range(1, first)) - {line["step"] for line in self.kept}):
            ranks.print0(f"warning: {folder / 'metrics.jsonl'} has lost {len(lost)} steps, from step {lost[0]} on.")
        files.write_text(folder / "metrics.jsonl", "".join(json.dumps(line) + "\n" for line in self.kept))
        _forget_samples(folder / "rollouts", step + 1)
        _forget_samples(folder / "eval_rollouts", first)
        self.board = Board(folder / "tensorboard", first, lambda: self.kept)
        self.board.writer.add_text("config", verbatim(text), first)
        self.board.hyperparameters(flat, config["output_dir"], first)
        self.curve = None if earlier is None else Curve(folder, earlier, first)
        self.wandb: WandbRun | None = WandbRun(folder, config) if flat["log.wandb"] else None
        self.bar: tqdm = tqdm(
            desc=config["phase"] or "train",
            total=steps,
            initial=step,
            unit="step",
            dynamic_ncols=True,
            mininterval=0.5 if sys.stderr.isatty() else 20,
        )

    def metrics(self, step: int, metrics: Metrics) -> None:
        if not self.enabled:
            return
        line = {name: value if math.isfinite(value) else None for name, value in metrics.items()}
        with (self.folder / "metrics.jsonl").open("a") as file:
            file.write(json.dumps({"step": step} | line) + "\n")
        self.board.scalars(step, metrics)
        if self.curve:
            self.curve.scalars(step, metrics)
        if self.wandb:
            self.wandb.metrics(step, metrics)
        shown = {label: f"{metrics[name]:.3g}" for name, label in ON_THE_BAR.items() if name in metrics}
        self.bar.set_postfix(shown, refresh=False)
        self.bar.update(step - self.bar.n)

    def samples(self, step: int, records: Sequence[dict[str, Any]], held_out: bool = False) -> None:
        """For rank 0 to call."""
        (folder := self.folder / f"{'eval_' * held_out}rollouts").mkdir(exist_ok=True)
        write_records(folder / f"step-{step}.jsonl", records)
        wholes = [record for record in records if "episode" not in record or "ended" in record]  # its last turn has all
        shown = wholes[:: max(1, len(wholes) // SHOWN_SAMPLES)][:SHOWN_SAMPLES]
        tag, parts = "eval_" * held_out + "samples", []
        for number, record in enumerate(shown, 1):
            prompt, reward = record["prompt"], f"**reward {record['reward']}**{_ending(record)}"
            if images := record.get("images"):
                picture = beside(images, redact(f"reward {record['reward']}\n\n{record['completion']}"))
                self.board.writer.add_image(f"{tag}/{number}", picture, step, dataformats="HWC")
                prompt, reward = with_runs_counted(prompt), f"{reward}, with the image `{tag}/{number}`"
            parts.append(f"{reward}\n\n{verbatim(prompt)}\n\nCompletion:\n\n{verbatim(record['completion'])}")
        self.board.writer.add_text(tag, "\n\n---\n\n".join(parts), step)

    def changes(self, step: int, changes: Sequence[tuple[str, Any, Any]]) -> None:
        """Of the config and what it names. They count from the step after this one."""
        if self.enabled and changes:
            with (self.folder / "changes.jsonl").open("ab") as file:
                file.write(b"\n" * (file.tell() > 0 and _is_cut_short(Path(file.name))))
                for key, then, now in changes:
                    file.write(to_json({"step": step, "key": key, "then": then, "now": now}).encode() + b"\n")
            self.board.writer.add_text("changes", verbatim("\n".join(map(str, changes))), step + 1)
            ranks.print0("\n".join(f"note: changed after step {step}: {change}" for change in changes))

    def flush(self) -> None:
        if self.enabled:
            for board in filter(None, (self.board, self.curve)):
                board.writer.flush()

    def close(self) -> None:
        if self.enabled:
            self.bar.close()
            for board in filter(None, (self.board, self.curve)):
                board.writer.close()
            if self.wandb:
                self.wandb.close()


def _ending(record: dict[str, Any]) -> str:
    return f", {record['turn'] + 1} turns, ended by: {record['ended']}" if record.get("ended") else ""


def write_records(path: Path, records: Sequence[dict[str, Any]]) -> None:
    files.write_lines(path, (to_json(record) + "\n" for record in records))


def _forget_samples(folder: Path, first: int) -> None:
    for path in folder.glob("step-*.jsonl"):
        if (found := re.fullmatch(r"step-(\d+)", path.stem)) and int(found[1]) >= first:
            path.unlink()
        elif found and _is_cut_short(path):
            ranks.print0(f"warning: {path} is cut short. Training does not read it.")


def _is_cut_short(path: Path) -> bool:
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - 1))
        return file.read() != b"\n"


# TensorBoard: a phase's own events, and one curve across the phases of a run.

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
