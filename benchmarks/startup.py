"""Time and peak memory of `train.py --dry-run`, which reads and checks every row, as the file grows."""

import csv
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from .runs import ROOT

SIZES = (1, 100_000, 1_000_000)


def write_rows(path: Path, count: int) -> None:
    question = "A shop sold {} apples on Monday and 7 more than that on Tuesday. How many did it sell on both days?"
    with path.open("w", newline="") as file:
        table = csv.DictWriter(file, ["prompt", "completion", "level"])
        if path.suffix == ".csv":
            table.writeheader()
        for n in range(count):
            row = {"prompt": question.format(n), "completion": str(2 * n + 7), "level": n % 5}
            if path.suffix == ".csv":
                table.writerow(row)
            else:
                file.write(json.dumps(row) + "\n")


def dry_run(data: Path) -> tuple[float, float, int]:
    """Wall seconds, CPU seconds and peak bytes."""
    config = data.with_name("config.yaml")
    settings = {
        "output_dir": str(data.with_name("run")),
        "model": {"path": "configs/models/tiny.yaml"},
        "task": {"name": "prompts", "train_file": str(data), "rewards": {"accuracy": "final_number"}},
    }
    config.write_text(json.dumps(settings))
    start = time.monotonic()
    process = subprocess.Popen([sys.executable, "train.py", config, "--dry-run"], cwd=ROOT, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"The dry run on {data} failed.")
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return time.monotonic() - start, usage.ru_utime + usage.ru_stime, peak


def main() -> None:
    print("| Format | Rows | File (MB) | Wall (s) | CPU (s) | Peak memory (MB) |\n|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        for suffix in ("jsonl", "csv"):
            for count in SIZES:
                write_rows(data := Path(folder, f"rows.{suffix}"), count)
                wall, cpu, peak = dry_run(data)
                size = data.stat().st_size / 1e6
                print(f"| {suffix} | {count:,} | {size:.0f} | {wall:.1f} | {cpu:.1f} | {peak / 1e6:.0f} |", flush=True)


if __name__ == "__main__":
    main()
