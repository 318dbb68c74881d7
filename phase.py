"""One phase's state around the loop: resuming, evaluating, logging and saving."""

import copy
import dataclasses
import functools
import json
import math
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from oneloop.data import reports
from oneloop.data.prompts import PromptsConfig
from oneloop.data.sample_lines import sample_records
from oneloop.engines.engine import Engine
from oneloop.evaluation.held_out import HeldOut
from oneloop.losses.distill.distill import span_divergence
from oneloop.models.hf import layout
from oneloop.models.loading import load_network
from oneloop.plan.gates import how_gate_was_missed
from oneloop.plan.phase_spec import PhaseSpec
from oneloop.plan.report import headline
from oneloop.plan.resume.phases_left import PhaseStart
from oneloop.records import Example, Group, Row, samples_of
from oneloop.rollout import Rollout
from oneloop.runtime import checkpoint, files, ranks
from oneloop.runtime.errors import UserError
from oneloop.runtime.faults import rescue
from oneloop.runtime.folder import AFTER_FAILURE, CONFIG, INPUTS, UNLOGGED, PhaseFolder
from oneloop.runtime.logs.health import Health, check_updates
from oneloop.runtime.logs.logs import Logs
from oneloop.runtime.logs.metrics import Metrics, Stopwatch, step_performance
from oneloop.runtime.progress import Progress, read_metrics
from oneloop.runtime.ranks import derive_seed
from oneloop.settings import yaml_text
from oneloop.settings.choices import Choices
from oneloop.settings.load import flatten
from oneloop.update.agents import Agents
from oneloop.update.learner import Learner
from oneloop.update.teachers import Teacher


def load_learners(spec: PhaseSpec, agents: Agents, choices: Choices) -> list[Learner]:
    """One for each set of weights. Its KL reference and its teacher start as those weights."""
    network, config, new_teacher = agents.network, spec.config, None
    if inputs := spec.teacher:
        teaching = load_network(inputs.model, config, choices, True, spec.images) if inputs.kind == "model" else network
        divergence = functools.partial(span_divergence, spec.objective, inputs.vocabulary_match(network.device))
        rate = inputs.options.teacher.update_rate
        new_teacher = functools.partial(Teacher, inputs.kind, teaching, rate, inputs.swapped_ids, divergence)
    return [
        Learner(
            network, config, spec.temperature, spec.objective.requested_inputs, new_teacher() if new_teacher else None
        )
        for _ in agents.in_turn()
    ]


def draw_examples(spec: PhaseSpec, progress: Progress, count: int) -> dict[int, Example]:
    """By their place in an endless stream, of which a checkpoint needs only the position. Epochs are shuffled."""
    examples, drawn = spec.train_examples, {}
    seed = derive_seed(spec.config.seed, spec.config.phase, "order")
    for place in range(progress.position, progress.position + count):
        epoch, offset = divmod(place, len(examples))
        example = examples[int(_order(len(examples), derive_seed(seed, epoch))[offset])]
        drawn[place] = spec.task.in_epoch(example, epoch)
    progress.position += count
    return drawn


class Phase:
    """Loads the weights, and goes on from the newest intact checkpoint if there is one."""

    def __init__(self, spec: PhaseSpec, start: PhaseStart, engine: Engine, choices: Choices) -> None:
        self.spec, self.config, self.folder = spec, spec.config, PhaseFolder(spec.config.output_dir)
        saved, self.progress = self.folder.newest_intact() or (None, Progress())
        self.agents = Agents(start.model.stopping_at(spec.chat.turn_end_ids), self.config, choices, images=spec.images)
        self.clock = Stopwatch()
        self.learners = load_learners(spec, self.agents, choices)
        network, teachers = self.agents.network, [learner.teacher for learner in self.learners if learner.teacher]
        self.rollout = Rollout(spec, self.agents, engine, self.clock, teachers)
        engine.prepare(network)
        ranks.print0(headline(spec, network, engine, teachers[0].network if teachers else None))
        self.tensors = self._tensors()  # now, since FSDP puts others in their place during a pass
        self.unlogged: Metrics | None = Metrics()  # of the present step, until it is evaluated and logged
        if saved:
            checkpoint.load_tensors(saved, self.tensors)
            for agent, learner in enumerate(self.learners):
                learner.optimizer.load(saved, checkpoint.agent_prefix(agent))
            self.unlogged = json.loads((saved / UNLOGGED).read_bytes()) if (saved / UNLOGGED).exists() else None
            self.progress.gated &= spec.has_gate
            ranks.print0(f"Resuming from {saved}.")
        # `best/` may be newer than the checkpoint, and a replayed step need not score the same.
        self.progress.best, self.progress.best_step = ranks.on_rank0(lambda: self._best_so_far(start)) or (None, None)
        self._open_logs(start)
        self.held_out = HeldOut(self.rollout, self.learners, self.folder, self.logs)

    @property
    def done(self) -> bool:
        return self.progress.is_complete(self.spec.steps, self.spec.has_gate)

    def due(self, every: int, at_the_end: bool = True) -> bool:
        return every > 0 and (self.progress.step % every == 0 or (at_the_end and self.done))

    def next_examples(self, count: int) -> dict[int, Example]:
        return draw_examples(self.spec, self.progress, count)

    def catch_up(self) -> None:
        if self.unlogged is None:
            return
        if self.spec.eval_sets and self.due(self.config.eval.every):
            self.unlogged |= self.held_out.evaluate(self.progress) | self.clock.take()
        if self.unlogged:
            self.logs.metrics(self.progress.step, self.unlogged)
        self.unlogged = None

    def finish_step(self, groups: Sequence[Group], rows: Sequence[Row], metrics: Metrics) -> None:
        """The weights are those of the step now."""
        self.unlogged = metrics | reports.step_metrics(groups, rows)
        self._offer()
        ranks.all_gather(None)  # no rank goes on to what may fail before all have the step on offer
        self.unlogged |= self.spec.objective.metrics(groups, rows)

    def evaluate_and_log(self, groups: Sequence[Group], rows: Sequence[Row]) -> None:
        """After a step: its metrics, and its samples and an evaluation if they are due."""
        step, every, samples = self.progress.step, self.config.log.rollouts_every, samples_of(groups)
        evaluates = bool(self.spec.eval_sets) and self.due(self.config.eval.every)
        if ranks.is_rank0() and every and (step == 1 or evaluates or self.due(every)):
            self.logs.samples(step, sample_records(groups, rows, self.spec.chat, self.config))
        assert self.unlogged is not None
        metrics = self.unlogged | (self.held_out.evaluate(self.progress) if evaluates else {}) | self.clock.take()
        self.logs.metrics(step, metrics | step_performance(metrics, self.rollout.engine.memory))
        self.unlogged = None
        self._offer()
        requested = self.spec.objective.requested_inputs
        is_taught = any(
            row.trains("cross_entropy") or row.trains("entropy") or row.needs_teacher(requested) for row in rows
        )
        has_sampled = any(sample.author != "reference" for sample in samples)
        self.health.watch(step, metrics, self.spec.objective.needs_rewards and not is_taught, has_sampled)
        self.health.check_failures(reports.failures(samples))

    def save(self) -> None:
        rescue.withdraw()
        self._save(self.progress, None, None, after_failure=False)

    def finish(self) -> None:
        self.rollout.engine.sleep()
        self.spec.task.unload()
        history = read_metrics(self.folder.metrics) if ranks.is_rank0() else []
        self.health.at_the_end(history)
        if problem := ranks.first_of_any(check_updates(history)):
            rescue.withdraw()
            self.logs.close()
            raise UserError(problem)
        if self.config.checkpoint.save_final:
            ranks.on_rank0(self.folder.mark_exporting)
            files.publish(self.folder.final, self.agents.export)
        rescue.withdraw()
        self.logs.close()
        ranks.on_rank0(lambda: self.folder.mark_finished(self.progress))
        name, step = self.config.phase or "The run", self.progress.step
        if missed := ranks.on_rank0(lambda: how_gate_was_missed(self.spec, self.progress)):
            ranks.print0(
                f"warning: {name} missed its gate: {missed}. With train.gate.required=true, that stops the run."
            )
        ending = "met its gate" if self.progress.gated else "reached its step cap" if missed else "finished"
        ranks.print0(f"{name} {ending} at step {step}: {self.folder.path}")

    def _best_so_far(self, start: PhaseStart) -> tuple[float, int] | None:
        score = self.folder.best_score()
        if not (score and math.isfinite(score[0]) and self.folder.has_trained()):
            return None
        label = f"before-step-{self.progress.step}"
        if not start.changes.keeps_best:
            ranks.print0(
                f"note: best/ was chosen on other held-out data, and is now {self.folder.set_best_aside(label)}."
            )
            return None
        if start.changes.has_new_grader and score[1]:
            ranks.print0(
                f"note: best/ scored {score[0]:.4g} before the edit, and {self.folder.copy_best(label)} keeps a copy. "
                "If scores are on another scale now, remove best/ and start the same command again."
            )
        return score

    def _open_logs(self, start: PhaseStart) -> None:
        settings, step = self.config.as_written(), self.progress.step
        self.config_text, self.inputs_text = yaml_text.dump(settings), start.inputs.model_dump_json()
        if ranks.is_rank0():
            self.folder.begin(self.config_text, self.inputs_text, goes_on=not self.done)
        first = step + (self.unlogged is None)
        earlier = None if self.done and self.unlogged is None else start.earlier  # later phases may have added theirs
        self.logs = Logs(
            self.folder.path,
            settings,
            flatten(settings),
            self.config_text,
            step=step,
            first=first,
            steps=self.spec.steps,
            earlier=earlier,
        )
        self.logs.changes(step, start.changes.accepted)
        rewards = self.config.task.rewards if isinstance(self.config.task, PromptsConfig) else {}
        caps = {name: reward.max_failed_share for name, reward in rewards.items() if reward}
        self.health = Health(self.logs.kept, self.config.rollout.max_new_tokens, caps)

    def _offer(self) -> None:
        rescue.offer(self.progress.step, functools.partial(self._save, copy.copy(self.progress), self.unlogged))

    def _save(
        self, progress: Progress, unlogged: Metrics | None, group: ranks.ProcessGroup, after_failure: bool = True
    ) -> Path:
        """A rescue calls this from another thread, while the loop's own state may be in the next step."""

        def describe(folder: Path) -> None:
            self.agents.network.spec.describe_in(folder)
            layout.note_in(folder, self.agents.network.layout)
            (folder / CONFIG).write_text(self.config_text, encoding="utf-8")
            (folder / INPUTS).write_text(self.inputs_text, encoding="utf-8")
            if after_failure:
                (folder / AFTER_FAILURE).touch()
            if unlogged is not None:
                (folder / UNLOGGED).write_text(json.dumps(unlogged, default=float))

        self.logs.flush()
        path = self.folder.checkpoint(progress.step)
        state = dict[str, object](self.tensors)
        for agent, learner in enumerate(self.learners):
            state |= learner.optimizer.state(checkpoint.agent_prefix(agent))
            state |= checkpoint.prefixed(f"{checkpoint.agent_prefix(agent)}weights", learner.tower)
        checkpoint.save(path, state, dataclasses.asdict(progress), describe, group)
        ranks.on_rank0(lambda: self.folder.prune(self.config.checkpoint.keep), group)
        return path

    def _tensors(self) -> dict[str, Tensor]:
        """All that a checkpoint holds beside the optimizers' state, to be read or filled in place."""
        return {
            checkpoint.agent_prefix(agent) + name: tensor
            for agent, learner in enumerate(self.learners)
            for name, tensor in learner.tensors(self.agents.snapshots.get(agent)).items()
        }


@functools.lru_cache(maxsize=2)
def _order(size: int, seed: int) -> torch.Tensor:
    return torch.randperm(size, generator=torch.Generator().manual_seed(seed))
