"""Evaluation within a run: each held-out set's metrics, and what follows from them for `best/` and the gate."""

import dataclasses
import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

import torch

from oneloop.data import reports
from oneloop.data.eval_sets import eval_prefix
from oneloop.data.sample_lines import sample_records
from oneloop.losses.terms import denominators, micro_batch_loss
from oneloop.plan.gates import missed_bounds
from oneloop.records import Example, Group, groups_of, samples_of
from oneloop.rollout import Rollout
from oneloop.runtime import files, ranks
from oneloop.runtime.errors import UserError, nearest
from oneloop.runtime.folder import PhaseFolder
from oneloop.runtime.logs import health
from oneloop.runtime.logs.logs import Logs
from oneloop.runtime.logs.metrics import Metrics, MetricSums, Stopwatch
from oneloop.runtime.progress import BEST_SCORE, Progress
from oneloop.runtime.scores import ABOUT_UNMEASURED, unmeasured_share, why_invalid
from oneloop.update.learner import Learner


@dataclass
class HeldOut:
    rollout: Rollout
    learners: Sequence[Learner]
    folder: PhaseFolder
    logs: Logs

    def __post_init__(self) -> None:
        self.spec, self.config, self.agents = self.rollout.spec, self.rollout.spec.config, self.rollout.agents

    def evaluate(self, progress: Progress) -> Metrics:
        """Also exports `best/` and opens the gate, as the metrics say. Collective."""
        metrics, records, failures = Metrics(), list[dict[str, Any]](), dict[str, str]()
        logs_samples = ranks.is_rank0() and self.config.log.rollouts_every
        with self.rollout.clock("eval"):
            for name, examples in self.spec.eval_sets.items():
                own, groups = self._measure(examples, eval_prefix(name), progress.step)
                metrics, failures = metrics | own, failures | reports.failures(samples_of(groups))
                lines = sample_records(groups, [], self.spec.chat, self.config) if logs_samples else []
                records += [({"set": name} if name else {}) | line for line in lines]
        if records:
            self.logs.samples(progress.step, records, held_out=True)
        for cause in failures.values():
            ranks.print0(f"warning: step {progress.step}: in the evaluation, {cause}")
        self._keep_the_best(metrics, progress)
        self._try_the_gate(metrics, progress)
        return metrics

    def _measure(self, examples: Sequence[Example], prefix: str, step: int) -> tuple[Metrics, list[Group]]:
        spec, config, metrics, episodes = self.spec, self.config, Metrics(), []
        rollout = dataclasses.replace(self.rollout, clock=Stopwatch())
        if spec.has_rewards:
            episodes = rollout.for_evaluation(examples, config.eval.samples, config.eval_temperature, step)
            metrics |= reports.eval_metrics(spec.task, episodes, config.rollout.turns, prefix)
            health.check_held_out(metrics, prefix)
        if spec.reports_loss:
            needs_reference = "reference" in spec.objective.authors
            usable = (example for example in examples if not needs_reference or spec.targets(example.prompt, example))
            if groups := rollout.for_objective(rollout.for_training(dict(enumerate(usable)), 0, step)):
                metrics[f"{prefix}/loss"] = self._loss(groups)
        return metrics, groups_of(episodes)

    @torch.no_grad()
    def _loss(self, groups: Sequence[Group]) -> float:
        objective = self.spec.objective
        rows, losses = self.spec.ready_to_train(objective.rows(groups)), []
        for agent, own in self.agents.in_turn(rows):
            counts, sums = denominators(own), MetricSums()
            learner = self.learners[agent]
            batches = learner.micro_batches([row for row in own if row.active])
            if objective.has_own_loss:  # the built-in one is reported without its KL term
                learner.add_reference_logprobs(batches)
            for micro_batch in learner.one_by_one(batches):
                micro_batch_loss(objective, micro_batch.forward(sums), counts, sums)
            losses.append(sums.total()["loss"])
        return fmean(losses)

    def _keep_the_best(self, metrics: Metrics, progress: Progress) -> None:
        def export(folder: Path) -> None:
            self.agents.export(folder)
            score = {"best": progress.best, "best_step": progress.best_step}
            ranks.on_rank0(lambda: (folder / BEST_SCORE).write_text(json.dumps(score)))

        (name, minimize), best = self.spec.best_metric, progress.best
        self._check_name(metrics, name, "eval.metric")
        if reason := why_invalid(metrics, name, self.config.eval.max_unmeasured_share):
            if not health.is_all_none(metrics, name.removesuffix("reward")):  # That has its own warning.
                ranks.print0(f"warning: step {progress.step}: this evaluation cannot choose best/: {reason}.")
            if unmeasured_share(metrics, name):
                ranks.print0_once(f"note: {ABOUT_UNMEASURED}")
            return
        value = metrics[name]
        if best is None or (value < best if minimize else value > best):
            progress.best, progress.best_step = value, progress.step
            files.publish(self.folder.best, export)
        coverage = 1 - unmeasured_share(metrics, name)
        ranks.print0(
            f"step {progress.step}: {name} {value:.4g} (best {progress.best:.4g} at step {progress.best_step})"
            + (f", on {coverage:.1%} of the held-out samples" if coverage < 1 else "")
        )

    def _try_the_gate(self, metrics: Metrics, progress: Progress) -> None:
        if gate := self.config.train.gate:
            for name in gate.at_least | gate.at_most:
                self._check_name(metrics, self.spec.eval_metric(name), "train.gate")
            progress.gated = not missed_bounds(self.spec, metrics) and progress.step >= gate.min_steps

    def _check_name(self, metrics: Metrics, name: str, key: str) -> None:
        """A metric may also be missing because none of its samples was measured."""
        if name not in metrics and not unmeasured_share(metrics, name):
            raise UserError(f"{key}: evaluation reports no '{name}'. {nearest(name, metrics)}")
