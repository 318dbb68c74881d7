"""Score a checkpoint, an export or a hub model on a task's held-out examples.

python evaluate.py CONFIG model.path=FOLDER [eval.samples=8] [--merge FOLDER]
"""

import argparse
import functools
import gc
import itertools
import json
import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

import torch

from oneloop.data import reports
from oneloop.data.eval_sets import eval_prefix
from oneloop.data.sample_lines import sample_records
from oneloop.models.agents import Agents
from oneloop.models.model_spec import read_model_spec
from oneloop.plan.engines import Engines
from oneloop.plan.prepare import check_ranks, prepare_phase
from oneloop.plan.report import headline
from oneloop.records import Episode, Score, groups_of, samples_of
from oneloop.rollout import Rollout
from oneloop.runtime import files, health, ranks
from oneloop.runtime.device import check_gpus_are_used
from oneloop.runtime.errors import UserError
from oneloop.runtime.failure import run_ranks
from oneloop.runtime.logs import write_records
from oneloop.runtime.metrics import Stopwatch
from oneloop.settings.load import load_run
from oneloop.settings.schema import Config

RESAMPLES = 2000


def interval(values: Sequence[float]) -> dict[str, float]:
    """The mean, with a 95% percentile interval from a bootstrap over examples."""
    data, generator = torch.tensor(values, dtype=torch.float64), torch.Generator().manual_seed(0)
    resampled = [data[torch.randint(len(data), data.shape, generator=generator)].mean() for _ in range(RESAMPLES)]
    low, high = torch.stack(resampled).quantile(data.new_tensor([0.025, 0.975])).tolist()
    return {"mean": float(data.mean()), "low": low, "high": high}


def estimates(episodes: Sequence[Episode], samples: int, threshold: float, label: str) -> dict[str, dict[str, float]]:
    def passes(score: Score) -> bool:
        value = score.rewards.get("accuracy", score.reward)
        return score.graded and value is not None and value >= threshold

    scores = [score for episode in episodes if (score := episode.history[-1].score)]
    tries = [scores[start : start + samples] for start in range(0, len(scores), samples)]
    graded = filter(None, ([score.reward for score in own if score.graded] for own in tries))
    results = {
        f"{label}/reward": interval([sum(own) / len(own) for own in graded] or [math.nan]),
        f"{label}/accuracy": interval([sum(map(passes, own)) / samples for own in tries]),
    }
    return results | ({f"pass@{samples}": interval([any(map(passes, own)) for own in tries])} if samples > 1 else {})


def evaluate(config: Config, output: Path, merge: Path | None) -> int:
    check_gpus_are_used()
    model = read_model_spec(config.model, config.seed)
    if not (model.adapter or model.checkpoint):
        model.lora = config.model.lora = None  # a new adapter would add nothing
    config.model.train_vision = False
    if merge and merge.exists():
        raise UserError(f"--merge: {merge} exists already. Name a new folder.")
    spec = prepare_phase(config, model, training=False)
    check_ranks(config)
    can_score = spec.has_rewards and bool(spec.eval_sets)
    if not can_score and not merge:
        raise UserError("task: there is nothing to score. It needs held-out examples (task.eval_file) and rewards.")
    if merge:
        stopping = model.stopping_at(spec.chat.turn_end_ids)
        files.publish(merge.absolute(), functools.partial(Agents(stopping, config).export, merge=True))
        gc.collect()
        ranks.print0(f"Wrote a plain model to {merge}.")
    if not can_score:
        return 0

    try:
        output.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(f"--output: cannot make the folder {output} ({error.strerror}).") from None
    engine, choices = Engines([spec]).for_phase(spec)
    agents = Agents(model, config, choices, only_samples=True, images=spec.images)
    ranks.print0(headline(spec, agents.network, engine))
    settings = {"greedy": (1, 0.0)}
    if config.eval_temperature:
        settings[f"avg@{config.eval.samples}"] = (config.eval.samples, config.eval_temperature)
    results, records, failures, is_partial = dict[str, dict[str, float]](), [], dict[str, str](), False
    metrics: dict[str, dict[str, float]] = {label: {} for label in settings}
    for (name, examples), (label, (samples, temperature)) in itertools.product(
        spec.eval_sets.items(), settings.items()
    ):
        episodes = Rollout(spec, agents, engine, Stopwatch()).for_evaluation(examples, samples, temperature)
        own = estimates(episodes, samples, config.eval.pass_threshold, label)
        results |= {f"{name}/{key}".lstrip("/"): estimate for key, estimate in own.items()}
        metrics[label] |= reports.eval_metrics(spec.task, episodes, config.rollout.turns, prefix := eval_prefix(name))
        health.check_held_out(metrics[label], prefix)
        failures |= reports.failures(samples_of(groups_of(episodes)))
        is_partial |= reports.is_partial(metrics[label], f"{prefix}/rewards/accuracy")
        lines = sample_records(groups_of(episodes), [], spec.chat, config)
        records += [{"decoding": label} | ({"set": name} if name else {}) | line for line in lines]
    count = sum(map(len, spec.eval_sets.values()))

    ranks.on_rank0(lambda: (output / "results.json").unlink(missing_ok=True))
    ranks.on_rank0(lambda: write_records(output / "samples.jsonl", records))
    if is_partial:
        raise UserError(f"{next(iter(failures.values()))}\nThe scores would be wrong. The samples are in {output}.")
    for cause in failures.values():
        ranks.print0(f"warning: {cause}")
    if ranks.is_rank0():
        summary = {"model": model.name, "examples": count, "estimates": results, "metrics": metrics}
        files.write_text(output / "results.json", json.dumps(summary, indent=1))
    for name, value in metrics["greedy"].items():
        ranks.print0(f"{name:40} {value:8.4f}")
    for name, estimate in results.items():
        ranks.print0(
            f"{name:40} {estimate['mean']:8.4f}   95% interval {estimate['low']:.4f} to {estimate['high']:.4f}"
        )
    ranks.print0(f"{count} examples. Results and samples: {output}")
    return 0


def main(argv: Sequence[str] | None = None) -> NoReturn:
    parser = argparse.ArgumentParser(description="Score a model on the held-out examples of a config's task.")
    parser.add_argument("config", help="a YAML file; of its phases the last counts, or start_phase=NAME")
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="such as model.path=runs/NAME/best")
    parser.add_argument("--output", type=Path, help="folder for the results (default: under output_dir/eval)")
    parser.add_argument("--merge", type=Path, metavar="FOLDER", help="also write a plain model, any adapter merged in")
    args = parser.parse_intermixed_args(argv)

    def work() -> int:
        run = load_run(args.config, args.overrides, only_one_phase=True)
        (config,) = run.phases
        name = re.sub(r"[^\w.-]+", "_", config.model.path.removeprefix(f"{run.folder}/"))[-150:].strip("_.")
        return evaluate(
            config, args.output or run.folder / "eval" / "-".join(filter(None, (name, config.phase))), args.merge
        )

    run_ranks(work)


if __name__ == "__main__":
    main()
