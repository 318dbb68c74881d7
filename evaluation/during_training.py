"""Evaluation during training: measure each held-out set, export the best model so far, and check the phase's gate."""

import dataclasses
import json
from collections.abc import Sequence
from pathlib import Path

from oneloop.data.eval_sets import eval_prefix
from oneloop.evaluation.held_out import held_out_loss, score_held_out_set
from oneloop.plan.gates import missed_bounds
from oneloop.plan.phase_spec import logged_metric_name
from oneloop.rollout import Rollout
from oneloop.runtime import files, ranks
from oneloop.runtime.errors import UserError, did_you_mean
from oneloop.runtime.folder import PhaseFolder
from oneloop.runtime.logs import health
from oneloop.runtime.logs.logs import Logs
from oneloop.runtime.logs.metrics import Metrics, Stopwatch
from oneloop.runtime.progress import BEST_SCORE, Progress
from oneloop.runtime.scores import ABOUT_UNMEASURED, unmeasured_share, why_invalid
from oneloop.update.learner import Learner


class Evaluator:
    """Runs one phase's periodic evaluations."""

    def __init__(self, rollout: Rollout, learners: Sequence[Learner], folder: PhaseFolder, logs: Logs) -> None:
        self.spec = rollout.spec
        self.config = rollout.spec.config
        self.timer = rollout.timer
        # An evaluation's sampling counts as `time/eval`, and must not be added to the step's `time/sample`.
        self.rollout = dataclasses.replace(rollout, timer=Stopwatch())
        self.learners = learners
        self.folder = folder
        self.logs = logs

    def evaluate(self, progress: Progress) -> Metrics:
        """Return the metrics of all held-out sets. A new best score exports `best/`, and `progress` notes a met gate.

        All ranks must call this.
        """
        spec, config, step = self.spec, self.config, progress.step
        metrics = Metrics()
        records = []
        failures: dict[str, str] = {}
        with self.timer("eval"):
            for name in spec.eval_sets:
                if spec.has_rewards:
                    scored = score_held_out_set(self.rollout, name, config.eval.samples, config.eval_temperature, step)
                    metrics |= scored.metrics
                    failures |= scored.failures
                    if ranks.is_rank0() and config.log.rollouts_every:
                        records += scored.records(spec)
                loss = held_out_loss(self.rollout, self.learners, name, step) if spec.reports_loss else None
                if loss is not None:
                    metrics[f"{eval_prefix(name)}/loss"] = loss
        if records:
            self.logs.log_samples(step, records, held_out=True)
        for cause in failures.values():
            ranks.print0(f"warning: step {step}: in the evaluation, {cause}")
        self._export_if_best(metrics, progress)
        self._check_gate(metrics, progress)
        return metrics

    def _export_if_best(self, metrics: Metrics, progress: Progress) -> None:
        """Print the score that chooses `best/`, and export the weights if it is valid and the best so far."""
        name, lower_is_better = self.spec.best_metric
        _require_metric(metrics, name, "eval.metric")
        reason = why_invalid(metrics, name, self.config.eval.max_unmeasured_share)
        if reason:
            if not health.are_all_rewards_none(
                metrics, name.removesuffix("reward")
            ):  # That case has a warning of its own.
                ranks.print0(f"warning: step {progress.step}: this evaluation cannot choose best/: {reason}.")
            if unmeasured_share(metrics, name):
                ranks.print0_once(f"note: {ABOUT_UNMEASURED}")
            return

        def export(folder: Path) -> None:
            self.rollout.agents.export(folder)
            best = {"best": progress.best, "best_step": progress.best_step}
            ranks.on_rank0(lambda: (folder / BEST_SCORE).write_text(json.dumps(best)))

        score = metrics[name]
        if progress.best is None or (score < progress.best if lower_is_better else score > progress.best):
            progress.best = score
            progress.best_step = progress.step
            files.publish(self.folder.best, export)
        line = f"step {progress.step}: {name} {score:.4g} (best {progress.best:.4g} at step {progress.best_step})"
        coverage = 1 - unmeasured_share(metrics, name)
        ranks.print0(f"{line}, on {coverage:.1%} of the held-out samples" if coverage < 1 else line)

    def _check_gate(self, metrics: Metrics, progress: Progress) -> None:
        """Note in `progress` whether the metrics meet all bounds of `train.gate`, which ends the phase."""
        gate = self.config.train.gate
        if gate:
            for name in gate.at_least | gate.at_most:
                _require_metric(metrics, logged_metric_name(self.spec, name), "train.gate")
            progress.gated = not missed_bounds(self.spec, metrics) and progress.step >= gate.min_steps


def _require_metric(metrics: Metrics, name: str, key: str) -> None:
    """Refuse a name that the evaluation does not report, unless the cause is that none of its samples was measured."""
    if name not in metrics and not unmeasured_share(metrics, name):
        raise UserError(f"{key}: evaluation reports no '{name}'. {did_you_mean(name, metrics)}")
