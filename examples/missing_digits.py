"""A task whose answer is a set: the digits that a string lacks. Sudoku's first stage asks this of a cell's peers."""

import random
import re

from oneloop import Example, Sample, Score, SetReward, Task, TaskConfig


class MissingDigits(Task):
    class Config(TaskConfig, SetReward):
        size_weights: list[float] = [1, 1, 1, 1]  # how often a training target has 1, 2, 3 or 4 digits  # noqa: RUF012
        held_out: str = "test"  # seeds the held-out examples, so another name draws others

    def examples(self, split: str) -> list[Example]:
        rng, sizes = random.Random(self.config.held_out), [1, 2, 3, 4]
        held_out = [draw(size, rng) for size in sizes * 40]
        rng, taken = random.Random(self.seed), {example.prompt for example in held_out}
        drawn = [draw(size, rng) for size in rng.choices(sizes, self.config.size_weights, k=5000)]
        return held_out if split == "eval" else [example for example in drawn if example.prompt not in taken]

    def score(self, samples: list[Sample]) -> list[Score]:
        return [self.judge(sample.answer.strip(), set(sample.example.completion)) for sample in samples]

    def judge(self, answer: str, target: set[str]) -> Score:
        is_well_formed = bool(re.fullmatch("[1-9]*", answer)) and len(set(answer)) == len(answer)
        named = set(answer) if is_well_formed else set()
        recall = len(named & target) / len(target)
        metrics = {"exact_match": float(named == target), "recall": recall, "digits": len(named)}
        metrics |= {f"{name}_size_{len(target)}": value for name, value in metrics.items()}
        metrics["parse_rate"] = float(is_well_formed)
        return Score(self.config.reward(named if is_well_formed else None, target), metrics=metrics)


def draw(size: int, rng: random.Random) -> Example:
    """Return an example that lacks `size` digits. Others repeat, so that the string's length gives nothing away."""
    digits = rng.sample("123456789", 9)
    missing, present = sorted(digits[:size]), digits[size:]
    shown = rng.sample(present + rng.choices(present, k=size), 9)
    return Example(f"Which digits from 1 to 9 are missing from {''.join(shown)}?", "".join(missing))
