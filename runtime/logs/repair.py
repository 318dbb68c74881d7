"""Repair a phase's log files when it resumes: drop what will be logged again, and what a kill has cut short."""

import json
import os
import re
import struct
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event

from oneloop.runtime import files, ranks
from oneloop.runtime.progress import read_metrics

# In a TensorBoard file, each event has its length and a checksum of that before it, and its own checksum after it.
EVENT_HEADER_BYTES = 12
EVENT_FOOTER_BYTES = 4


def drop_metrics_from(path: Path, first_step: int) -> list[dict[str, Any]]:
    """Rewrite a metrics.jsonl with only its intact lines from before `first_step`, and return those lines, parsed.

    A warning is printed if any earlier step has no line.
    """
    lines = [line for line in read_metrics(path) if line["step"] < first_step]
    missing_steps = set(range(1, first_step)) - {line["step"] for line in lines}
    if missing_steps:
        ranks.print0(f"warning: {path} has lost {len(missing_steps)} steps, from step {min(missing_steps)} on.")
    files.write_text(path, "".join(json.dumps(line) + "\n" for line in lines))
    return lines


def drop_samples_from(folder: Path, first_step: int) -> None:
    """Delete the folder's `step-N.jsonl` files of samples from `first_step` on, and warn of truncated earlier ones."""
    for path in folder.glob("step-*.jsonl"):
        match = re.fullmatch(r"step-(\d+)", path.stem)
        if not match:
            continue
        if int(match[1]) >= first_step:
            path.unlink()
        elif is_cut_short(path):
            ranks.print0(f"warning: {path} is cut short. Training does not read it.")


def is_cut_short(path: Path) -> bool:
    """Whether the file does not end with a line break. An empty file counts as cut short."""
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - 1))
        return file.read() != b"\n"


def truncate_damaged_events(path: Path) -> int | None:
    """Cut a damaged TensorBoard file back to its last complete event, and return that event's step.

    Return None if the file is intact. A file without a complete event is deleted, and the result is 0.
    """
    file_size = path.stat().st_size
    intact_size = 0
    last_event_start = 0
    last_event_length = 0
    with path.open("rb") as file:
        while len(header := file.read(EVENT_HEADER_BYTES)) == EVENT_HEADER_BYTES:
            (length,) = struct.unpack_from("<Q", header)
            event_start = intact_size + EVENT_HEADER_BYTES
            event_end = event_start + length + EVENT_FOOTER_BYTES
            if length == 0 or event_end > file_size:
                break
            last_event_start = event_start
            last_event_length = length
            intact_size = event_end
            file.seek(event_end)
        if 0 < intact_size == file_size:
            return None
        file.seek(last_event_start)
        last_event = file.read(last_event_length)
    if intact_size:
        os.truncate(path, intact_size)
    else:
        path.unlink()
    try:
        return Event.FromString(last_event).step
    except Exception:  # protobuf raises its own types of exception.
        return 0
