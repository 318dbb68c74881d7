"""What a person sees: metrics.jsonl, TensorBoard, W&B, files of samples and the progress bar. Rank 0 writes them."""

import json
import math
import sys
from array import array
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tensorboard.plugins.hparams.summary_v2 import hparams_pb
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm

from oneloop.runtime import files, ranks
from oneloop.runtime.metrics import Metrics
from oneloop.runtime.progress import read_metrics
from oneloop.runtime.wandb_run import WandbRun

SHOWN_SAMPLES = 4
ON_THE_BAR = {"reward/mean": "reward", "loss": "loss"}


class Logs:
    def __init__(self, config: dict[str, Any], flat: dict[str, Any], text: str, resumed_at: int | None, steps: int):
        """W&B gets the config nested, and TensorBoard by dotted key and as text.

        Forgets whatever an earlier attempt logged after `resumed_at`, since those steps run again.
        """
        folder = Path(config["output_dir"])
        self.folder, self.enabled = folder, ranks.is_rank0()
        if not self.enabled:
            return
        last = -1 if resumed_at is None else resumed_at
        kept = [line for line in read_metrics(folder / "metrics.jsonl") if line["step"] <= last]
        files.write_text(folder / "metrics.jsonl", "".join(json.dumps(line) + "\n" for line in kept))
        for path in folder.glob("rollouts/step-*.jsonl"):
            if (number := path.stem.removeprefix("step-")).isdigit() and int(number) > last:
                path.unlink()
        self.board: SummaryWriter = SummaryWriter(str(folder / "tensorboard"), purge_step=last + 1, flush_secs=10)
        self.board.add_text("config", _verbatim(text), last + 1)
        # `add_hparams` would open a sub-run, and pin the tab's columns to those of one run.
        assert self.board.file_writer
        self.board.file_writer.add_summary(hparams_pb(_hyperparameters(flat), trial_id=str(folder)), last + 1)
        self.wandb: WandbRun | None = WandbRun(config) if flat["log.wandb"] else None
        self.bar: tqdm = tqdm(
            desc=config["phase"] or "train",
            total=steps,
            initial=resumed_at or 0,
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
        for name, value in metrics.items():
            self.board.add_scalar(name, value, step)
        if self.wandb:
            self.wandb.metrics(step, metrics)
        shown = {label: f"{metrics[name]:.3g}" for name, label in ON_THE_BAR.items() if name in metrics}
        self.bar.set_postfix(shown, refresh=False)
        self.bar.update(step - self.bar.n)

    def samples(self, step: int, records: Sequence[dict[str, Any]]) -> None:
        """For rank 0 to call."""
        (self.folder / "rollouts").mkdir(exist_ok=True)
        write_records(self.folder / "rollouts" / f"step-{step}.jsonl", records)
        shown = records[:: max(1, len(records) // SHOWN_SAMPLES)][:SHOWN_SAMPLES]
        parts = [
            f"**reward {record['reward']}**\n\n{_verbatim(record['prompt'])}\n\nCompletion:\n\n"
            + _verbatim(record["completion"])
            for record in shown
        ]
        self.board.add_text("samples", "\n\n---\n\n".join(parts), step)

    def flush(self) -> None:
        if self.enabled:
            self.board.flush()

    def close(self) -> None:
        if self.enabled:
            self.bar.close()
            self.board.close()
            if self.wandb:
                self.wandb.close()


def write_records(path: Path, records: Sequence[dict[str, Any]]) -> None:
    def plain(value: object) -> object:
        return value.tolist() if isinstance(value, array) else str(value)

    files.write_lines(path, (json.dumps(record, default=plain) + "\n" for record in records))


def _hyperparameters(flat: dict[str, Any]) -> dict[str, bool | float | str]:
    """The HParams tab takes only numbers, booleans and text."""
    return {
        key: value if isinstance(value, int | float | str) else json.dumps(value)
        for key, value in flat.items()
        if value is not None and key != "output_dir"
    }


def _verbatim(text: str) -> str:
    """TensorBoard renders Markdown, in which an indented block stays text."""
    return "\n".join(f"    {line}" for line in text.encode(errors="replace").decode().splitlines())
