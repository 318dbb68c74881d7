"""What evaluate.py reports: each score with its confidence interval, and the files of scores and samples."""

import json
import math
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

import torch

from oneloop.data.scoring import check_reward_name
from oneloop.evaluation.held_out import ScoredSet
from oneloop.plan.phase_spec import PhaseSpec
from oneloop.records import WHOLE_REWARD, JointAction, Score
from oneloop.runtime import files, ranks
from oneloop.runtime.errors import UserError
from oneloop.runtime.logs.json_text import to_json
from oneloop.runtime.logs.logs import write_records
from oneloop.runtime.scores import unmeasured_share, why_invalid
from oneloop.settings.schema import EvalConfig

BOOTSTRAP_RESAMPLES = 2000
RESULTS_FILE, SAMPLES_FILE, EARLIER_FOLDER = "results.json", "samples.jsonl", "earlier"
Estimate = dict[str, float]  # `mean`, `low`, `high`, and the number of `examples` that it covers


def accuracy_reward(spec: PhaseSpec) -> str:
    """Return the name of the reward that says whether an answer is right.

    That is `eval.accuracy_reward`, or else the objective's `accuracy_reward`, or else `accuracy`. Raises `UserError` if
    `eval.accuracy_reward` is not among the task's named rewards.
    """
    chosen = spec.config.eval.accuracy_reward
    if chosen:
        check_reward_name("eval.accuracy_reward", chosen, spec.reward_names)
    return chosen or getattr(spec.config.objective, "accuracy_reward", "accuracy")


def why_scores_are_invalid(spec: PhaseSpec, scored: ScoredSet) -> list[str]:
    """Return the reasons why a held-out set's scores must not be reported, or an empty list if they are valid.

    They are invalid if the mean reward is not finite or covers too few samples. The accuracy reward gets the same test
    if any of its calls failed.
    """
    accuracy = accuracy_reward(spec)
    names = [f"{scored.prefix}/reward"]
    if scored.metrics.get(f"{scored.prefix}/failed/{accuracy}"):
        names.append(f"{scored.prefix}/rewards/{accuracy}")
    reasons = (why_invalid(scored.metrics, name, spec.config.eval.max_unmeasured_share) for name in names)
    return [reason for reason in reasons if reason]


def interval(*sets: Sequence[float]) -> Estimate:
    """Return a dict with the values' `mean`, and the `low` and `high` ends of its seeded 95% bootstrap interval.

    Given several sets of values, this is the mean of their means, and each set is resampled on its own.
    """
    generator = torch.Generator().manual_seed(0)
    means, resampled_means = [], []
    for values in sets:
        data = torch.tensor(values, dtype=torch.float64)
        resamples = (torch.randint(len(data), data.shape, generator=generator) for _ in range(BOOTSTRAP_RESAMPLES))
        means.append(float(data.mean()))
        resampled_means.append(torch.stack([data[indices].mean() for indices in resamples]))
    bounds = torch.tensor([0.025, 0.975], dtype=torch.float64)
    low, high = torch.stack(resampled_means).mean(0).quantile(bounds).tolist()
    return {"mean": fmean(means), "low": low, "high": high}


def scores_by_example(spec: PhaseSpec, scored: ScoredSet, samples: int, label: str) -> dict[str, list[float]]:
    """Return each held-out example's mean reward, named rewards, accuracy and pass@k, by the name of the result.

    `samples` is the number of samples per example. With one, there is no pass@k. `label` names the way of decoding, as
    in the key `greedy/accuracy`. Accuracy and pass@k are left out, with a note, if too many samples have no accuracy
    reward.
    """
    actions = [episode.history[-1] for episode in scored.episodes]
    scores = [action.score or Score(0.0, graded=False) for action in actions]
    by_sample = {f"{label}/reward": [score.value_of(WHOLE_REWARD) for score in scores]}
    for name in dict.fromkeys(name for score in scores for name in score.rewards):
        by_sample[f"{label}/rewards/{name}"] = [score.rewards.get(name) for score in scores]
    is_right = [_is_right(spec, action) for action in actions] if _has_valid_accuracy(spec, scored) else []
    by_sample[f"{label}/accuracy"] = is_right

    by_example = {name: list(map(fmean, _by_example(values, samples))) for name, values in by_sample.items()}
    for k in values_of_k(spec.config.eval) if samples > 1 else ():
        by_example[f"pass@{k}"] = [pass_at_k(outcomes, k) for outcomes in _by_example(is_right, samples)]
    return {name: values for name, values in by_example.items() if values}


def values_of_k(options: EvalConfig) -> list[int]:
    """Return each k for which pass@k is reported. Raise `UserError` for one that `eval.samples` cannot give."""
    if not options.pass_at:
        powers_of_two = [2**exponent for exponent in range(options.samples.bit_length())]
        return sorted({*powers_of_two, options.samples})
    if options.samples < max(2, *options.pass_at):
        raise UserError(f"eval.pass_at: it needs eval.samples={max(2, *options.pass_at)} or more.")
    return sorted(set(options.pass_at))


def pass_at_k(outcomes: Sequence[float], k: int) -> float:
    """Return the chance that k of an example's samples, drawn without replacement, include a right one.

    This is the unbiased estimator of Chen et al. (2021). If fewer than k samples were graded, it draws all of them.
    """
    k = min(k, len(outcomes))
    return 1 - math.comb(outcomes.count(0), k) / math.comb(len(outcomes), k)


def _has_valid_accuracy(spec: PhaseSpec, scored: ScoredSet) -> bool:
    """Whether the share of held-out samples without an accuracy reward is within `eval.max_unmeasured_share`.

    If not, this prints a note, unless the set's scores are invalid as a whole.
    """
    name = accuracy_reward(spec)
    share = unmeasured_share(scored.metrics, f"{scored.prefix}/rewards/{name}")
    if share <= spec.config.eval.max_unmeasured_share:
        return True
    if not why_scores_are_invalid(spec, scored):  # Otherwise the whole evaluation fails, with its own message.
        ranks.print0_once(
            f"note: the reward {name} is None for {share:.1%} of the samples of {scored.prefix}, so there is "
            "no accuracy or pass@k. Give its rows a held-out set of their own, or raise eval.max_unmeasured_share."
        )
    return False


def _is_right(spec: PhaseSpec, action: JointAction) -> float | None:
    """Return 1 if a sample's accuracy reward reaches `eval.pass_threshold`, 0 if not, and None if it has none.

    In an episode whose turns are scored one by one, only the last turn's score counts.
    """
    accuracy = action.samples[-1].final_value_of(accuracy_reward(spec))
    return None if accuracy is None else float(accuracy >= spec.config.eval.pass_threshold)


def _by_example(values: Sequence[float | None], samples: int) -> list[list[float]]:
    """Split per-sample values into one list per example, which has `samples` consecutive values.

    Values of None are dropped, and so are examples that then have none left.
    """
    examples = (values[start : start + samples] for start in range(0, len(values), samples))
    measured = ([value for value in example if value is not None] for example in examples)
    return [example for example in measured if example]


class ResultsFolder:
    """The folder to which evaluate.py writes its scores and samples."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def check_safe_to_write(self, inputs: Sequence[tuple[str, Path]]) -> None:
        """Raise `UserError` if writing the results would replace another program's file, or one of the `inputs`.

        `inputs` has the config key and the path of each file that the evaluation reads.
        """
        for folder in (self.path, self.path / EARLIER_FOLDER):
            for file, telltale_key in ((folder / RESULTS_FILE, "estimates"), (folder / SAMPLES_FILE, "decoding")):
                if not file.exists():
                    continue
                for key, input_file in inputs:
                    if file.samefile(input_file):
                        raise UserError(f"--output: {file} is read as {key}, and would be replaced. Name another.")
                if not _first_object_has_key(file, telltale_key):
                    raise UserError(
                        f"--output: evaluate.py did not write {file}, and would replace it. Name another folder."
                    )

    def make(self) -> None:
        """Create the folder and its parents if they do not exist, and raise `UserError` if that fails."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise UserError(f"--output: cannot make the folder {self.path} ({error.strerror}).") from None

    def write(self, records: Sequence[dict[str, Any]], summary: dict[str, Any] | None) -> None:
        """Write `records` to samples.jsonl and `summary` to results.json, in place of any earlier files.

        A `summary` of None means that the evaluation failed. Then only the samples are written, and the last good
        evaluation's two files first move to `earlier/`.
        """
        if summary is None and (self.path / RESULTS_FILE).exists():
            (self.path / EARLIER_FOLDER).mkdir(exist_ok=True)
            for file in (self.path / RESULTS_FILE, self.path / SAMPLES_FILE):
                if file.exists():
                    file.replace(self.path / EARLIER_FOLDER / file.name)
        (self.path / RESULTS_FILE).unlink(missing_ok=True)
        write_records(self.path / SAMPLES_FILE, records)
        if summary is not None:
            files.write_text(self.path / RESULTS_FILE, to_json(summary, indent=1))


def _first_object_has_key(file: Path, key: str) -> bool:
    """Whether the file is a JSON object that has the key, or is JSON Lines whose first object has it."""
    try:
        with file.open("rb") as stream:
            first = json.loads(stream.readline() if file.suffix == ".jsonl" else stream.read())
    except (OSError, ValueError):
        return False
    return isinstance(first, dict) and key in first
