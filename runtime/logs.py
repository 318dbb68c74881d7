"""What a person sees: metrics.jsonl, TensorBoard, W&B, files of samples and the progress bar. Rank 0 writes them."""

import json
import math
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tqdm import tqdm

from oneloop.runtime import files, ranks
from oneloop.runtime.board import Board, Curve, verbatim
from oneloop.runtime.image_views import beside, with_runs_counted
from oneloop.runtime.json_text import to_json
from oneloop.runtime.metrics import Metrics
from oneloop.runtime.progress import read_metrics
from oneloop.runtime.redaction import redact
from oneloop.runtime.wandb_run import WandbRun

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
