"""One phase's state around the loop: resuming, evaluating, logging and saving."""

import dataclasses
import functools
import json
import math
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean

import torch
from torch import Tensor

from oneloop.data import reports
from oneloop.engines.engine import Engine
from oneloop.losses.distill import span_divergence
from oneloop.losses.terms import denominators, micro_batch_loss
from oneloop.models.agents import Agents
from oneloop.models.learner import Learner
from oneloop.models.loading import load_network
from oneloop.models.model_spec import ModelSpec
from oneloop.models.teachers import Teacher
from oneloop.plan.phase_spec import PhaseSpec
from oneloop.plan.report import headline
from oneloop.records import Example, Group, Row
from oneloop.rollout import Rollout
from oneloop.runtime import checkpoint, files, ranks
from oneloop.runtime.errors import UserError, nearest
from oneloop.runtime.folder import BEST_SCORE, PhaseFolder
from oneloop.runtime.logs import Logs
from oneloop.runtime.metrics import Metrics, MetricSums, Stopwatch, step_performance
from oneloop.runtime.progress import Progress
from oneloop.runtime.seeds import derive_seed
from oneloop.settings import yaml_text
from oneloop.settings.choices import Choices
from oneloop.settings.load import flatten


class Phase:
    """Loads the weights, and goes on from the newest intact checkpoint if there is one."""

    def __init__(self, spec: PhaseSpec, start: ModelSpec, engine: Engine, choices: Choices) -> None:
        self.spec, self.config, self.folder = spec, spec.config, PhaseFolder(spec.config.output_dir)
        ranks.on_rank0(self.folder.tidy)
        saved, self.progress = self.folder.newest_intact() or (None, Progress())
        self.agents, self.clock = Agents(start.stopping_at(spec.chat.turn_end_ids), self.config, choices), Stopwatch()
        network, teachers = self.agents.network, self._load_teachers(choices)
        has_kl = spec.objective.policy_options.kl_beta > 0
        self.learners = [
            Learner(network, self.config, spec.temperature, has_kl, teachers[agent] if teachers else None)
            for agent, _ in self.agents.in_turn()  # so that each KL reference starts as its own agent
        ]
        self.rollout = Rollout(spec, self.agents, engine, self.clock, teachers)
        ranks.print0(headline(spec, network, engine, teachers[0].network if teachers else None))
        if saved:
            checkpoint.load_tensors(saved, self._tensors())
            # `best/` may be newer than the checkpoint, and a replayed step need not score the same.
            self.progress = dataclasses.replace(self.progress, **ranks.on_rank0(self.folder.best_score))
            self.progress.gated &= spec.has_gate
            ranks.print0(f"Resuming from {saved}.")
        settings = self.config.model_dump(mode="json")
        self.config_text = yaml_text.dump(settings)
        if ranks.is_rank0():
            self.folder.begin(self.config_text)
        self.logs = Logs(
            settings, flatten(settings), self.config_text, self.progress.step if saved else None, spec.steps
        )

    @property
    def done(self) -> bool:
        return self.progress.is_complete(self.spec.steps, self.spec.has_gate)

    def due(self, every: int, at_the_end: bool = True) -> bool:
        return every > 0 and (self.progress.step % every == 0 or (at_the_end and self.done))

    def next_examples(self, count: int) -> dict[int, Example]:
        """By their place in an endless stream, of which a checkpoint needs only the position. Epochs are shuffled."""
        examples, drawn = self.spec.train_examples, {}
        seed = derive_seed(self.config.seed, self.config.phase, "order")
        for place in range(self.progress.position, self.progress.position + count):
            epoch, offset = divmod(place, len(examples))
            example = examples[int(_order(len(examples), derive_seed(seed, epoch))[offset])]
            drawn[place] = self.spec.task.in_epoch(example, epoch)
        self.progress.position += count
        return drawn

    def evaluate(self) -> Metrics:
        """Also exports `best/` and opens the gate, as the metrics say."""
        spec, config, progress, metrics = self.spec, self.config, self.progress, Metrics()
        if not spec.eval_examples:
            return metrics
        rollout = dataclasses.replace(self.rollout, clock=Stopwatch())
        with self.clock("eval"):
            if spec.task.has_rewards:
                episodes = rollout.for_evaluation(spec.eval_examples, config.eval.samples, config.eval_temperature)
                metrics |= reports.eval_metrics(spec.task, episodes, config.rollout.turns)
            if spec.reports_loss:
                needs_reference = "reference" in spec.objective.authors
                usable = (e for e in spec.eval_examples if not needs_reference or e.reference)
                if groups := rollout.for_objective(rollout.for_training(dict(enumerate(usable)), step=0)):
                    metrics["eval/loss"] = self._held_out_loss(groups)

        name, minimize = spec.best_metric
        value = _look_up(metrics, name, "eval.metric")
        best = progress.best
        if best is None or math.isnan(best) > math.isnan(value) or (value < best if minimize else value > best):
            progress.best, progress.best_step = value, progress.step
            files.publish(self.folder.best, self._export_best)
        if gate := config.train.gate:
            met = [_look_up(metrics, name, "train.gate") >= floor for name, floor in gate.at_least.items()]
            met += [_look_up(metrics, name, "train.gate") <= ceiling for name, ceiling in gate.at_most.items()]
            progress.gated = all(met) and progress.step >= gate.min_steps
        ranks.print0(
            f"step {progress.step}: {name} {value:.4g} (best {progress.best:.4g} at step {progress.best_step})"
        )
        return metrics

    def evaluate_and_log(self, groups: Sequence[Group], rows: Sequence[Row], metrics: Metrics) -> None:
        """After a step: its metrics, and its samples and an evaluation if they are due."""
        if ranks.is_rank0() and self.due(self.config.log.rollouts_every, at_the_end=False):
            self.logs.samples(self.progress.step, reports.sample_records(groups, rows, self.spec.chat, self.config))
        metrics = metrics | reports.step_metrics(groups, rows) | self.spec.objective.metrics(groups, rows)
        if self.due(self.config.eval.every):
            metrics |= self.evaluate()
        metrics |= self.clock.take()
        self.logs.metrics(self.progress.step, metrics | step_performance(metrics, self.rollout.engine.memory))

    def save(self) -> None:
        def describe(folder: Path) -> None:
            self.agents.network.spec.describe_in(folder)
            (folder / "config.yaml").write_text(self.config_text, encoding="utf-8")

        self.logs.flush()
        path = self.folder.checkpoint(self.progress.step)
        checkpoint.save(path, self._tensors(), dataclasses.asdict(self.progress), describe)
        ranks.on_rank0(lambda: self.folder.prune(self.config.checkpoint.keep))

    def finish(self) -> None:
        self.rollout.engine.sleep()
        if self.config.checkpoint.save_final:
            files.publish(self.folder.final, self.agents.export)
        self.logs.close()
        ranks.on_rank0(lambda: self.folder.mark_finished(self.progress))
        reason = "met its gate" if self.progress.gated else "finished"
        ranks.print0(f"{self.config.phase or 'The run'} {reason} at step {self.progress.step}: {self.folder.path}")

    def _load_teachers(self, choices: Choices) -> list[Teacher]:
        """One for each set of weights, or none."""
        if not (inputs := self.spec.teacher):
            return []
        is_other = inputs.kind == "model"
        network = load_network(inputs.model, self.config, choices, frozen=True) if is_other else self.agents.network
        divergence = functools.partial(span_divergence, inputs.options, inputs.vocabulary_match(network.device))
        rate = inputs.options.teacher.update_rate
        return [Teacher(inputs.kind, network, rate, inputs.swapped_ids, divergence) for _ in self.agents.in_turn()]

    @torch.no_grad()
    def _held_out_loss(self, groups: Sequence[Group]) -> float:
        rows, losses = self.spec.objective.rows(groups), []
        self.spec.add_teacher_inputs(rows)
        for agent, own in self.agents.in_turn(rows):
            counts, sums = denominators(own), MetricSums()
            learner = self.learners[agent]
            for micro_batch in learner.one_by_one(learner.micro_batches([row for row in own if row.active])):
                micro_batch_loss(self.spec.objective, micro_batch.forward(sums), counts, sums)
            losses.append(sums.total()["loss"])
        return fmean(losses)

    def _export_best(self, folder: Path) -> None:
        self.agents.export(folder)
        score = {"best": self.progress.best, "best_step": self.progress.best_step}
        ranks.on_rank0(lambda: (folder / BEST_SCORE).write_text(json.dumps(score)))

    def _tensors(self) -> dict[str, Tensor]:
        """All that a checkpoint holds, to be read or filled in place."""
        return {
            checkpoint.agent_prefix(agent) + name: tensor
            for agent, learner in enumerate(self.learners)
            for name, tensor in learner.tensors(self.agents.snapshots.get(agent)).items()
        }


@functools.lru_cache(maxsize=2)
def _order(size: int, seed: int) -> torch.Tensor:
    return torch.randperm(size, generator=torch.Generator().manual_seed(seed))


def _look_up(metrics: Metrics, name: str, key: str) -> float:
    name = f"eval/{name.removeprefix('eval/')}"
    if name not in metrics:
        raise UserError(f"{key}: evaluation reports no '{name}'. {nearest(name, metrics)}")
    return metrics[name]
