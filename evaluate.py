"""Score a checkpoint, an export or a hub model on a task's held-out examples.

python evaluate.py CONFIG model.path=FOLDER [eval.samples=8] [--merge FOLDER]
"""

import dataclasses
import functools
import gc
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from oneloop.data.mix.config import MEAN
from oneloop.data.mix.metrics import means_over_tasks
from oneloop.evaluation.held_out import score_held_out_set
from oneloop.evaluation.results import (
    Estimate,
    ResultsFolder,
    accuracy_reward,
    interval,
    scores_by_example,
    values_of_k,
    why_scores_are_invalid,
)
from oneloop.models.hf.model_spec import read_model_spec
from oneloop.plan.engines import Engines
from oneloop.plan.mix_spec import MixSpec, combine
from oneloop.plan.phase_spec import PhaseSpec
from oneloop.plan.prepare import check_ranks, prepare_phase
from oneloop.plan.report import headline
from oneloop.plan.resume.ownership import input_paths
from oneloop.rollout import Rollout
from oneloop.runtime import files, ranks
from oneloop.runtime.device import check_gpus_are_usable
from oneloop.runtime.errors import UserError
from oneloop.runtime.faults.failure import run_ranks
from oneloop.runtime.logs.metrics import Metrics, Stopwatch
from oneloop.runtime.scores import ABOUT_UNMEASURED
from oneloop.runtime.task_names import naming_task
from oneloop.settings.load import ArgumentParser, Run, load_run
from oneloop.settings.schema import Config
from oneloop.update.agents import Agents


def evaluate(config: Config, output: Path, merge: Path | None) -> int:
    """Score the config's model on its held-out sets, print the results, write them to `output`, and return 0.

    `merge` names a new folder to which the model is first exported, with any LoRA adapter merged in. Having nothing to
    score raises `UserError`, unless `merge` is given. This changes `config`: it turns off `train_vision`, and LoRA too
    unless the model is a saved adapter or a checkpoint.
    """
    check_gpus_are_usable()
    model = read_model_spec(config.model, config.seed)
    if not (model.adapter or model.checkpoint):  # A new adapter would change nothing.
        model.lora = None
        config.model.lora = None
    config.model.train_vision = False
    if merge and (merge.exists() or merge.is_symlink()):
        raise UserError(f"--merge: {merge} exists already. Name a new folder.")
    spec = prepare_phase(config, model, training=False)
    if spec.parts:
        spec = combine(config, [_without_sets_unless_scored(part) for part in spec.task_specs])
    check_ranks(config)
    can_score = spec.has_rewards and bool(spec.eval_sets)
    if not can_score and not merge:
        raise UserError("task: there is nothing to score. It needs held-out examples (task.eval_file) and rewards.")

    folder = ResultsFolder(output)
    if can_score:
        folder.check_safe_to_write(list(input_paths([spec])))
        values_of_k(config.eval)  # It raises for a k beyond eval.samples.
        for task_spec in _evaluated_tasks(spec):
            with naming_task(task_spec.task_name):
                accuracy_reward(task_spec)  # It raises for an unknown name, before any weights load.
    if merge:
        with_stop_ids = model.with_stop_ids(spec.chat.turn_end_ids)
        files.publish(merge.absolute(), functools.partial(Agents(with_stop_ids, config).export, merge=True))
        gc.collect()
        ranks.print0(f"Wrote a plain model to {merge}.")
    if can_score:
        folder.make()
        score_and_report(spec, folder)
    return 0


def _without_sets_unless_scored(part: PhaseSpec) -> PhaseSpec:
    """Return the spec of a mix's task. If the task cannot be scored, this says so, and drops its held-out sets."""
    if part.has_rewards and part.eval_sets:
        return part
    lack = "held-out examples" if part.has_rewards else "rewards"
    ranks.print0(f"note: the task {part.task_name} has no {lack}, so it is left out.")
    return dataclasses.replace(part, eval_sets={})


def _evaluated_tasks(spec: PhaseSpec) -> list[PhaseSpec]:
    """Return the specs of the tasks that have held-out sets."""
    return [task_spec for task_spec in spec.task_specs if task_spec.eval_sets]


def score_and_report(spec: PhaseSpec, folder: ResultsFolder) -> None:
    """Load the model, score each held-out set, print the results, and save them and the samples in `folder`.

    Each set is decoded greedily, and is also sampled if the evaluation's temperature is above 0. If the scores are
    invalid, as when too many samples have no reward, only the samples are saved and `UserError` is raised.
    """
    config = spec.config
    engine, choices = Engines([spec]).for_phase(spec)
    agents = Agents(spec.model, config, choices, only_samples=True, images=spec.images)
    engine.prepare(agents.network)
    ranks.print0(headline(spec, agents.network, engine))
    rollout = Rollout(spec, agents, engine, Stopwatch())
    decodings = {"greedy": (1, 0.0)}  # samples per example, and temperature
    if config.eval_temperature:
        decodings[f"avg@{config.eval.samples}"] = (config.eval.samples, config.eval_temperature)

    metrics = {label: Metrics() for label in decodings}
    scores_by_set: dict[str, dict[str, list[float]]] = {name: {} for name in spec.eval_sets}
    records, problems = [], []
    failures: dict[str, str] = {}
    for name in spec.eval_sets:
        for label, (samples, temperature) in decodings.items():
            scored = score_held_out_set(rollout, name, samples, temperature)
            metrics[label] |= scored.metrics
            failures |= scored.failures
            problems += why_scores_are_invalid(scored.spec, scored)
            records += [{"decoding": label} | record for record in scored.records()]
            scores_by_set[name] |= scores_by_example(scored.spec, scored, samples, label)
    if isinstance(spec, MixSpec):
        for label in decodings:
            metrics[label] |= means_over_tasks(metrics[label], spec.sets_in_the_mean)
    results, set_sizes = _estimates(spec, scores_by_set)

    example_count = sum(map(len, spec.eval_sets.values()))
    summary = {"model": spec.model.name, "examples": example_count, "estimates": results, "metrics": metrics}
    summary["config"] = config.as_written()  # for compare.py
    ranks.on_rank0(lambda: folder.write(records, None if problems else summary))
    if problems:
        cause = next(iter(failures.values()), ABOUT_UNMEASURED)
        raise UserError(f"{problems[0]}, so the scores would be wrong. The samples are in {folder.path}.\n{cause}")
    for cause in failures.values():
        ranks.print0(f"warning: {cause}")
    _print_results(spec, metrics["greedy"], results, set_sizes)
    ranks.print0(f"{example_count} examples. Results and samples: {folder.path}")


def _estimates(
    spec: PhaseSpec, scores_by_set: dict[str, dict[str, list[float]]]
) -> tuple[dict[str, Estimate], dict[str, int]]:
    """Return each score of each held-out set with its interval, and the number of examples that each should cover.

    A mix also gets `mean/...` for each score that all of its tasks have.
    """
    sets_by_prefix = {f"{name}/" if name else "": [name] for name in spec.eval_sets}
    if isinstance(spec, MixSpec):
        sets_by_prefix[f"{MEAN}/"] = spec.sets_in_the_mean
    results, set_sizes = {}, {}
    for prefix, names in sets_by_prefix.items():
        for key in scores_by_set[names[0]]:
            if all(key in scores_by_set[name] for name in names):
                scores = [scores_by_set[name][key] for name in names]
                results[prefix + key] = interval(*scores) | {"examples": sum(map(len, scores))}
                set_sizes[prefix + key] = sum(len(spec.eval_sets[name]) for name in names)
    return results, set_sizes


def _print_results(spec: PhaseSpec, greedy: Metrics, results: dict[str, Estimate], set_sizes: dict[str, int]) -> None:
    """Print the metrics of greedy decoding, each of `results` with its 95% interval, and notes on how to read them.

    `set_sizes` has the size of each result's held-out set. A result that covers fewer examples says so.
    """
    for name, value in greedy.items():
        ranks.print0(f"{name:40} {value:8.4f}")
    for name, estimate in results.items():
        line = f"{name:40} {estimate['mean']:8.4f}   95% interval {estimate['low']:.4f} to {estimate['high']:.4f}"
        if estimate["examples"] != set_sizes[name]:
            line += f", on {estimate['examples']} of {set_sizes[name]} examples"
        ranks.print0(line)
    for task_spec in _evaluated_tasks(spec):
        prefix = f"{task_spec.task_name}/" if task_spec.task_name else ""
        endings = ("greedy/accuracy", f"/rewards/{accuracy_reward(task_spec)}")
        with naming_task(task_spec.task_name):
            if not any(name.startswith(prefix) and name.endswith(endings) for name in results):
                ranks.print0("note: for accuracy and pass@k, set eval.accuracy_reward to the reward that means right.")
            if task_spec.config.rollout.turns > 1 and task_spec.has_task_turns:
                ranks.print0(
                    "note: these scores are of the last turn, which may follow feedback, so they are not pass@1."
                )


def _default_output(run: Run, config: Config) -> Path:
    """Return a folder under `output_dir/eval` that is named after the model and the phase."""
    model_path = config.model.path.removeprefix(f"{run.folder}/")
    model_name = re.sub(r"[^\w.-]+", "_", model_path)[-150:].strip("_.")
    return run.folder / "eval" / "-".join(part for part in (model_name, config.phase) if part)


def main(argv: Sequence[str] | None = None) -> NoReturn:
    """Parse the command line, evaluate, and exit the process."""
    parser = ArgumentParser(description="Score a model on the held-out examples of a config's task.")
    parser.add_argument("config", help="a YAML file. Its last phase is used, unless you give start_phase=NAME")
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="such as model.path=runs/NAME/best")
    parser.add_argument("--output", type=Path, help="folder for the results (default: under output_dir/eval)")
    parser.add_argument("--merge", type=Path, metavar="FOLDER", help="also write a plain model, any adapter merged in")
    args = parser.parse_intermixed_args(argv)

    def load_and_evaluate() -> int:
        run = load_run(args.config, args.overrides, only_one_phase=True)
        (config,) = run.phases
        return evaluate(config, args.output or _default_output(run, config), args.merge)

    run_ranks(load_and_evaluate)


if __name__ == "__main__":
    main()
