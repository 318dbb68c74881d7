"""A task with short answers: three things move twice each, and the model says where one of them is now.
`python examples/moves.py` writes its data files to runs/data/moves."""

import json
import random
import re
from pathlib import Path
from typing import Any

PLACES = ["kitchen", "garden", "office", "garage", "attic", "cellar", "bedroom", "hall", "shed", "library"]
THINGS = ["key", "cup", "map", "lamp", "book", "coin", "ring", "hat", "pen", "ball", "drum", "flag"]
HELD_OUT_THINGS = ["rope", "bell", "box", "coat", "knife", "clock", "bag", "chair"]


def right_place(completions: list[list[dict[str, str]]], completion: list[str], **_: Any) -> list[float]:
    """Give a reward of 1 to each reply that names the reference's place and no other, in whatever words."""

    def places(text: str) -> set[str]:
        return set(re.findall("[a-z]+", text.lower())).intersection(PLACES)

    pairs = zip(completions, completion, strict=True)
    return [float(places(reply[0]["content"]) == places(reference)) for reply, reference in pairs]


def draw(things: list[str], rng: random.Random) -> dict[str, Any]:
    """Return one random row of data: a story about three of these things with a question, and the answer."""
    asked, *others = rng.sample(things, 3)
    moves = list(zip(rng.sample([asked, *others] * 2, 6), rng.sample(PLACES, 6), strict=True))
    story = " ".join(f"The {thing} is put in the {place}." for thing, place in moves)
    question = {"role": "user", "content": f"{story} Where is the {asked} now?"}
    return {"prompt": [question], "completion": f"The {asked} is in the {dict(moves)[asked]}."}


if __name__ == "__main__":
    (folder := Path("runs/data/moves")).mkdir(parents=True, exist_ok=True)
    for name, count in {"train": 2000, "validation": 64, "test": 128}.items():
        rng, things = random.Random(name), THINGS if name == "train" else HELD_OUT_THINGS
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(draw(things, rng)) + "\n" for _ in range(count)))
