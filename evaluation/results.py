"""What evaluate.py reports: each score with its interval, and the files that hold the scores and the samples."""

import json
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

import torch

from oneloop.plan.phase_spec import PhaseSpec
from oneloop.records import WHOLE_REWARD, Episode, JointAction, Score
from oneloop.runtime import files
from oneloop.runtime.errors import UserError, nearest
from oneloop.runtime.logs.json_text import to_json
from oneloop.runtime.logs.logs import write_records

RESAMPLES = 2000
RESULTS, SAMPLES, EARLIER = "results.json", "samples.jsonl", "earlier"
Estimate = dict[str, float]  # `mean`, `low`, `high`, and the number of `examples` that it covers


def accuracy_reward(spec: PhaseSpec) -> str:
    """The name of the reward that means right. If no score has a reward of that name, there is no accuracy."""
    names = [*spec.task.reward_names, *(spec.toolbox.reward_names if spec.toolbox else ())]
    chosen = spec.config.eval.accuracy_reward
    if chosen and names and chosen not in (*names, WHOLE_REWARD):
        raise UserError(f"eval.accuracy_reward: the task has no reward '{chosen}'. {nearest(chosen, names)}")
    return chosen or getattr(spec.config.objective, "accuracy_reward", "accuracy")


def interval(values: Sequence[float]) -> Estimate:
    """The mean, with a 95% percentile interval from a bootstrap over examples."""
    data, generator = torch.tensor(values, dtype=torch.float64), torch.Generator().manual_seed(0)
    resampled = [data[torch.randint(len(data), data.shape, generator=generator)].mean() for _ in range(RESAMPLES)]
    low, high = torch.stack(resampled).quantile(data.new_tensor([0.025, 0.975])).tolist()
    return {"mean": float(data.mean()), "low": low, "high": high}


def estimates(
    episodes: Sequence[Episode], samples: int, label: str, spec: PhaseSpec, has_accuracy: bool
) -> dict[str, Estimate]:
    """Of the whole reward, of each named one, and of accuracy. Each example has `samples` episodes in a row."""
    actions = [episode.history[-1] for episode in episodes]
    scores = [action.score or Score(0.0, graded=False) for action in actions]
    values = {f"{label}/reward": [score.value_of(WHOLE_REWARD) for score in scores]}
    for name in dict.fromkeys(name for score in scores for name in score.rewards):
        values[f"{label}/rewards/{name}"] = [score.rewards.get(name) for score in scores]

    verdicts = [_last_turns_score(action) or score for action, score in zip(actions, scores, strict=True)]
    right, threshold = accuracy_reward(spec), spec.config.eval.pass_threshold
    accuracies = [verdict.value_of(right) if has_accuracy else None for verdict in verdicts]
    passes = [None if accuracy is None else float(accuracy >= threshold) for accuracy in accuracies]
    values[f"{label}/accuracy"] = passes

    by_example = {name: [fmean(tries) for tries in _measured_tries(own, samples)] for name, own in values.items()}
    if samples > 1:
        by_example[f"pass@{samples}"] = [max(tries) for tries in _measured_tries(passes, samples)]
    return {name: interval(own) | {"examples": len(own)} for name, own in by_example.items() if own}


def _last_turns_score(action: JointAction) -> Score | None:
    """Where a task scores each turn, an episode has their sum. Only the last turn says whether it ended right."""
    turns = action.samples[-1].turns
    return turns[-1].score if turns else None


def _measured_tries(values: Sequence[float | None], samples: int) -> list[list[float]]:
    """For each example that has any, the values of its tries."""
    examples = (values[start : start + samples] for start in range(0, len(values), samples))
    measured = ([value for value in tries if value is not None] for tries in examples)
    return [tries for tries in measured if tries]


class ResultsFolder:
    def __init__(self, path: Path) -> None:
        self.path = path

    def check(self, inputs: Sequence[tuple[str, Path]]) -> None:
        """It may replace only what an earlier evaluation wrote, and none of the `inputs`: keys with their paths."""
        for folder in (self.path, self.path / EARLIER):
            for file, key in ((folder / RESULTS, "estimates"), (folder / SAMPLES, "decoding")):
                readers = [name for name, read in inputs if file.exists() and file.samefile(read)]
                if readers:
                    raise UserError(f"--output: {file} is read as {readers[0]}, and would be replaced. Name another.")
                if file.exists() and not _begins_with_key(file, key):
                    raise UserError(
                        f"--output: evaluate.py did not write {file}, and would replace it. Name another folder."
                    )

    def make(self) -> None:
        try:
            self.path.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise UserError(f"--output: cannot make the folder {self.path} ({error.strerror}).") from None

    def write(self, records: Sequence[dict[str, Any]], summary: dict[str, Any] | None) -> None:
        """Without a summary, the last whole evaluation is set aside, so that nobody takes it for this one."""
        if summary is None and (self.path / RESULTS).exists():
            (self.path / EARLIER).mkdir(exist_ok=True)
            for file in filter(Path.exists, (self.path / RESULTS, self.path / SAMPLES)):
                file.replace(self.path / EARLIER / file.name)
        (self.path / RESULTS).unlink(missing_ok=True)
        write_records(self.path / SAMPLES, records)
        if summary is not None:
            files.write_text(self.path / RESULTS, to_json(summary, indent=1))


def _begins_with_key(file: Path, key: str) -> bool:
    """Whether the file is a JSON object that has the key, or is JSON Lines whose first object has it."""
    try:
        with file.open("rb") as stream:
            first = json.loads(stream.readline() if file.suffix == ".jsonl" else stream.read())
    except (OSError, ValueError):
        return False
    return isinstance(first, dict) and key in first
