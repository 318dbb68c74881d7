"""Evaluation within a run: each held-out set's metrics, and what follows from them for `best/` and the gate."""

import dataclasses
import json
import math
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
from oneloop.models.learner import Learner
from oneloop.records import Example, Group, groups_of, samples_of
from oneloop.rollout import Rollout
from oneloop.runtime import files, health, ranks
from oneloop.runtime.errors import UserError, nearest
from oneloop.runtime.folder import BEST_SCORE, PhaseFolder
from oneloop.runtime.logs import Logs
from oneloop.runtime.metrics import Metrics, MetricSums, Stopwatch
from oneloop.runtime.progress import Progress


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
        if reports.is_partial(metrics, name):  # a mean over the other examples is no score to compare with
            ranks.print0(f"warning: step {progress.step}: this evaluation cannot choose best/.")
            return
        value = self._look_up(metrics, name, "eval.metric")
        if best is None or math.isnan(best) > math.isnan(value) or (value < best if minimize else value > best):
            progress.best, progress.best_step = value, progress.step
            files.publish(self.folder.best, export)
        ranks.print0(
            f"step {progress.step}: {name} {value:.4g} (best {progress.best:.4g} at step {progress.best_step})"
        )

    def _try_the_gate(self, metrics: Metrics, progress: Progress) -> None:
        if gate := self.config.train.gate:
            if any(reports.is_partial(metrics, self.spec.eval_metric(name)) for name in gate.at_least | gate.at_most):
                return
            met = [self._look_up(metrics, name, "train.gate") >= floor for name, floor in gate.at_least.items()]
            met += [self._look_up(metrics, name, "train.gate") <= ceiling for name, ceiling in gate.at_most.items()]
            progress.gated = all(met) and progress.step >= gate.min_steps

    def _look_up(self, metrics: Metrics, name: str, key: str) -> float:
        if (name := self.spec.eval_metric(name)) not in metrics:
            raise UserError(f"{key}: evaluation reports no '{name}'. {nearest(name, metrics)}")
        return metrics[name]
