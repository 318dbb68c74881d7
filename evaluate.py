"""Score a checkpoint, an export or a hub model on a task's held-out examples.

python evaluate.py CONFIG model.path=FOLDER [eval.samples=8] [--merge FOLDER]
"""

import functools
import gc
import itertools
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

from oneloop.data import reports
from oneloop.data.eval_sets import eval_prefix
from oneloop.data.sample_lines import sample_records
from oneloop.evaluation.results import Estimate, ResultsFolder, accuracy_reward, estimates
from oneloop.models.hf.model_spec import read_model_spec
from oneloop.plan.engines import Engines
from oneloop.plan.phase_spec import PhaseSpec
from oneloop.plan.prepare import check_ranks, prepare_phase
from oneloop.plan.report import headline
from oneloop.plan.resume.ownership import inputs_of
from oneloop.records import groups_of, samples_of
from oneloop.rollout import Rollout
from oneloop.runtime import files, ranks
from oneloop.runtime.device import check_gpus_are_used
from oneloop.runtime.errors import UserError
from oneloop.runtime.faults.failure import run_ranks
from oneloop.runtime.logs import health
from oneloop.runtime.logs.metrics import Metrics, Stopwatch
from oneloop.runtime.scores import ABOUT_UNMEASURED, why_invalid
from oneloop.settings.load import ArgumentParser, load_run
from oneloop.settings.schema import Config
from oneloop.update.agents import Agents


def evaluate(config: Config, output: Path, merge: Path | None) -> int:
    check_gpus_are_used()
    model = read_model_spec(config.model, config.seed)
    if not (model.adapter or model.checkpoint):
        model.lora = config.model.lora = None  # a new adapter would add nothing
    config.model.train_vision = False
    if merge and (merge.exists() or merge.is_symlink()):
        raise UserError(f"--merge: {merge} exists already. Name a new folder.")
    spec = prepare_phase(config, model, training=False)
    check_ranks(config)
    can_score = spec.has_rewards and bool(spec.eval_sets)
    if not can_score and not merge:
        raise UserError("task: there is nothing to score. It needs held-out examples (task.eval_file) and rewards.")
    folder = ResultsFolder(output)
    if can_score:
        folder.check(list(inputs_of([spec])))
        accuracy_reward(spec)
    if merge:
        stopping = model.stopping_at(spec.chat.turn_end_ids)
        files.publish(merge.absolute(), functools.partial(Agents(stopping, config).export, merge=True))
        gc.collect()
        ranks.print0(f"Wrote a plain model to {merge}.")
    if can_score:
        folder.make()
        score(spec, folder)
    return 0


def score(spec: PhaseSpec, folder: ResultsFolder) -> None:
    """Decode each held-out set greedily, and also with samples if the config asks for them. Collective."""
    config = spec.config
    engine, choices = Engines([spec]).for_phase(spec)
    agents = Agents(spec.model, config, choices, only_samples=True, images=spec.images)
    engine.prepare(agents.network)
    ranks.print0(headline(spec, agents.network, engine))
    decodings = {"greedy": (1, 0.0)}
    if config.eval_temperature:
        decodings[f"avg@{config.eval.samples}"] = (config.eval.samples, config.eval_temperature)
    results, sizes, records = dict[str, Estimate](), dict[str, int](), list[dict[str, Any]]()
    failures, problems = dict[str, str](), list[str]()
    metrics: dict[str, Metrics] = {label: {} for label in decodings}
    for (name, examples), label in itertools.product(spec.eval_sets.items(), decodings):
        samples, temperature = decodings[label]
        episodes = Rollout(spec, agents, engine, Stopwatch()).for_evaluation(examples, samples, temperature)
        metrics[label] |= reports.eval_metrics(spec.task, episodes, config.rollout.turns, eval_prefix(name))
        has_accuracy = _has_valid_accuracy(spec, metrics[label], eval_prefix(name))
        for key, estimate in estimates(episodes, samples, label, spec, has_accuracy).items():
            full_key = f"{name}/{key}" if name else key
            results[full_key], sizes[full_key] = estimate, len(examples)
        health.check_held_out(metrics[label], eval_prefix(name))
        failures |= reports.failures(samples_of(groups_of(episodes)))
        problems += _invalid_scores(spec, metrics[label], eval_prefix(name))
        lines = sample_records(groups_of(episodes), [], spec.chat, config)
        records += [{"decoding": label} | ({"set": name} if name else {}) | line for line in lines]

    count = sum(map(len, spec.eval_sets.values()))
    summary = {"model": spec.model.name, "examples": count, "estimates": results, "metrics": metrics}
    ranks.on_rank0(lambda: folder.write(records, None if problems else summary))
    if problems:
        cause = next(iter(failures.values()), ABOUT_UNMEASURED)
        raise UserError(f"{problems[0]}, so the scores would be wrong. The samples are in {folder.path}.\n{cause}")
    for cause in failures.values():
        ranks.print0(f"warning: {cause}")
    _print_results(spec, metrics["greedy"], results, sizes)
    ranks.print0(f"{count} examples. Results and samples: {folder.path}")


def _invalid_scores(spec: PhaseSpec, metrics: Metrics, prefix: str) -> list[str]:
    """Why the evaluation has failed: the whole reward is no valid score, or the calls of the accuracy have failed."""
    names, accuracy = [f"{prefix}/reward"], accuracy_reward(spec)
    if metrics.get(f"{prefix}/failed/{accuracy}"):
        names.append(f"{prefix}/rewards/{accuracy}")
    reasons = (why_invalid(metrics, name, spec.config.eval.max_unmeasured_share) for name in names)
    return [reason for reason in reasons if reason]


def _has_valid_accuracy(spec: PhaseSpec, metrics: Metrics, prefix: str) -> bool:
    """A reward may be None on purpose for some rows. Its own figure then says what it covers, and is no accuracy."""
    share = metrics.get(f"{prefix}/unmeasured/{accuracy_reward(spec)}", 0)
    if share > spec.config.eval.max_unmeasured_share:
        ranks.print0_once(
            f"note: the reward {accuracy_reward(spec)} is None for {share:.1%} of the samples of {prefix}, so there is "
            "no accuracy or pass@k. Give its rows a held-out set of their own, or raise eval.max_unmeasured_share."
        )
        return False
    return True


def _print_results(spec: PhaseSpec, greedy: Metrics, results: dict[str, Estimate], sizes: dict[str, int]) -> None:
    for name, value in greedy.items():
        ranks.print0(f"{name:40} {value:8.4f}")
    for name, estimate in results.items():
        line = f"{name:40} {estimate['mean']:8.4f}   95% interval {estimate['low']:.4f} to {estimate['high']:.4f}"
        is_whole = estimate["examples"] == sizes[name]
        ranks.print0(line if is_whole else f"{line}, on {estimate['examples']} of {sizes[name]} examples")
    if not any(name.endswith(("greedy/accuracy", f"/rewards/{accuracy_reward(spec)}")) for name in results):
        ranks.print0("note: for accuracy and pass@k, set eval.accuracy_reward to the reward that means right.")
    if spec.config.rollout.turns > 1 and not spec.toolbox:
        ranks.print0("note: these scores are of the last turn, which may follow feedback, so they are not pass@1.")


def main(argv: Sequence[str] | None = None) -> NoReturn:
    parser = ArgumentParser(description="Score a model on the held-out examples of a config's task.")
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
