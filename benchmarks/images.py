"""Images: draw the `data` of configs/images.yaml, its `learning`, a step beside `trl`, and the host's `memory`."""

import argparse
import json
import os
import random
import sys
from collections.abc import Iterator
from pathlib import Path
from statistics import median
from typing import Any

import pyarrow
import pyarrow.parquet
from PIL import Image, ImageDraw
from transformers import AutoModelForImageTextToText, AutoProcessor

from tests.support.vision import write_vision_model

from . import speed, workloads
from .runs import KEEP_MEMORY, ROOT, RUNS, curve, measure, metrics, plot, train, write_rows

MODEL, RECIPE, FOLDER = "HuggingFaceTB/SmolVLM-256M-Instruct", ROOT / "configs/images.yaml", RUNS / "images"
# Only red keeps its name, so what the model knows earns what guessing would.
NAMES = {"Yellow": (40, 90, 220), "Green": (235, 205, 40), "Red": (215, 40, 40), "Blue": (40, 160, 60)}
QUESTION = "What colour is the shape? Answer with one word."


def shape(rng: random.Random, colour: tuple[int, ...]) -> Image.Image:
    """A polygon of any size, place and shade, on any grey."""
    picture, radius = Image.new("RGB", (128, 128), (rng.randint(150, 255),) * 3), rng.randint(24, 48)
    circle = rng.randint(radius, 128 - radius), rng.randint(radius, 128 - radius), radius
    shade = tuple(value + rng.randint(-20, 20) for value in colour)
    ImageDraw.Draw(picture).regular_polygon(circle, rng.randint(3, 8), rng.randint(0, 90), shade)
    return picture


def shapes(name: str, count: int) -> Iterator[dict[str, Any]]:
    rng = random.Random(name)
    (FOLDER / name).mkdir(parents=True, exist_ok=True)
    for number in range(count):
        called = list(NAMES)[number % len(NAMES)]
        shape(rng, NAMES[called]).save(FOLDER / (path := f"{name}/{number}.png"))
        yield {"image": path, "prompt": QUESTION, "completion": f"{called}."}


def data() -> None:
    write_rows("images/train.jsonl", rows := list(shapes("train", 80)))
    write_rows("images/held_out.jsonl", shapes("held_out", 48))
    pictures = random.Random(0).sample([row["image"] for row in rows], len(rows))
    write_rows("images/shuffled.jsonl", (row | {"image": own} for row, own in zip(rows, pictures, strict=True)))


def learning(seed: int) -> None:
    data()
    rewards, accuracies = {}, {}
    for label, file in (("true pictures", "train"), ("shuffled pictures", "shuffled")):
        cost = train(
            RECIPE, name := f"images/learning-{file}", f"task.train_file={FOLDER / file}.jsonl", f"seed={seed}"
        )
        rewards[label], accuracies[label] = curve(name, "reward/mean"), curve(name, "eval/reward")
        print(f"{label}: held out {[round(value, 2) for _, value in accuracies[label]]}, {cost.seconds / 60:.1f} min")
    plot("images.png", {"Reward in training": rewards, "Held-out accuracy": accuracies})


def beside_trl() -> None:
    """Both train an adapter on the language model's layers, and no picture comes twice."""
    os.environ.update(KEEP_MEMORY)
    steps, model = 3, FOLDER / "smolvlm"
    AutoProcessor.from_pretrained(MODEL, do_image_splitting=False).save_pretrained(model)
    AutoModelForImageTextToText.from_pretrained(MODEL).save_pretrained(model)
    asked = [{"role": "user", "content": "Describe this shape."}]
    rows = ({"image": str(FOLDER / row["image"]), "prompt": asked} for row in shapes("speed", 4 * steps))
    file = write_rows("images/speed.jsonl", rows)
    settings = {
        "model": {"path": str(model), "lora": {"rank": 16}},
        "task": {"name": "prompts", "train_file": str(file), "rewards": {"varied": workloads.REWARD}},
        "rollout": {"group_size": 8, "max_new_tokens": 16},
        "train": {"steps": steps, "prompts_per_step": 4, "lr": speed.LR},
        "checkpoint": {"every": 0, "save_final": False},
        "log": {"rollouts_every": 0},
    }
    costs = {"oneloop": (train(write_rows("images/speed.yaml", [settings]), "images/ours"), metrics("images/ours"))}
    spec = {"objective": "grpo", "model": str(model), "data": str(file), "prompts": 4, "group": 8, "steps": steps}
    spec |= {"lr": speed.LR, "new_tokens": 16, "engine": "torch", "micro_batch": 8, "output": str(FOLDER / "trl")}
    spec["lora"] = {"r": 16, "lora_alpha": 32, "target_modules": r".*text_model.*_proj"}
    command = [sys.executable, "-m", "benchmarks.trl_peer", str(write_rows("images/trl.json", [spec]))]
    costs["TRL"] = measure(command, "images/trl"), metrics("images/trl")
    print("| Trainer | Step, s | Sampling | Update | Peak GiB | Length |\n|---|---|---|---|---|---|")
    for label, (cost, (_, *lines)) in costs.items():
        assert all(line["grad_norm"] > 0 for line in lines), f"{label} skipped its work"
        step, sampling, update, length = (
            median(line[name] for line in lines)
            for name in ("time/step", "time/sample", "time/update", "rollout/length")
        )
        print(f"| {label} | {step:.1f} | {sampling:.1f} | {update:.1f} | {cost.peak_mb / 1024:.1f} | {length:.1f} |")


def memory() -> None:
    """A whole epoch of a tiny model, which hides no growth behind its own size. The images are noise of 48 kB."""
    model = write_vision_model(FOLDER / "tiny", "Qwen3-VL")
    (noise := FOLDER / "noise").mkdir(parents=True, exist_ok=True)
    for number in range(10_000):
        Image.frombytes("RGB", (128, 128), random.Random(number).randbytes(3 * 128**2)).save(noise / f"{number}.png")
    print("| Images | Peak MiB with 1,000 | With 10,000 | Ratio |\n|---|---|---|---|")
    for label, group in {"Files": 0, "Parquet, row groups of 100": 100, "Parquet, one row group": 10_000}.items():
        peaks = []
        for count in (1_000, 10_000):
            rows = [{"image": f"noise/{n}.png", "prompt": "What?", "completion": "Noise"} for n in range(count)]
            file = write_rows(f"images/noise.{'parquet' if group else 'jsonl'}", rows)
            if group:
                converting = "-m", "benchmarks.images", "parquet", f"--file={file}", f"--group={group}"
                measure([sys.executable, *converting], "images/parquet")
            settings = {
                "model": {"path": str(model)},
                "task": {"name": "prompts", "train_file": str(file)},
                "objective": {"name": "sft"},
                "train": {"prompts_per_step": 50},
            }
            peaks.append(train(write_rows("images/noise.yaml", [settings]), "images/memory").peak_mb)
            assert sum(line["perf/images_encoded"] for line in metrics("images/memory")) >= count - 1
        print(f"| {label} | {peaks[0]:.0f} | {peaks[1]:.0f} | {peaks[1] / peaks[0]:.2f} |")


def to_parquet(file: Path, group: int) -> None:
    """In place, and in a process of its own, since a child's peak starts at its parent's."""
    rows = list(map(json.loads, file.read_text().splitlines()))
    rows = [row | {"image": {"bytes": (FOLDER / row["image"]).read_bytes(), "path": None}} for row in rows]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), file, row_group_size=group)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=["data", "learning", "trl", "memory", "parquet"])
    parser.add_argument("--seed", type=int, default=1, help="for `learning`. The recipe was tuned on 0.")
    parser.add_argument("--file", type=Path, help=argparse.SUPPRESS)
    parser.add_argument("--group", type=int, help=argparse.SUPPRESS)
    args = parser.parse_args()
    commands = {"data": data, "learning": lambda: learning(args.seed), "trl": beside_trl, "memory": memory}
    (commands | {"parquet": lambda: to_parquet(args.file, args.group)})[args.name]()
