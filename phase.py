"""The state of one phase around the training loop: loading or resuming, drawing examples, logging and saving."""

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
from oneloop.data.sample_lines import sample_records
from oneloop.engines.engine import Engine
from oneloop.evaluation.during_training import Evaluator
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
from oneloop.runtime.logs.health import Health, why_no_update_succeeded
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


def build_learners(spec: PhaseSpec, agents: Agents, choices: Choices) -> list[Learner]:
    """Build the optimizer, KL reference and teacher for each agent's weights. A teacher model is loaded once."""
    network, config, teacher_inputs = agents.network, spec.config, spec.teacher
    new_teacher = None
    if teacher_inputs:
        teacher_network = network
        if teacher_inputs.kind == "model":
            teacher_network = load_network(teacher_inputs.model, config, choices, True, spec.images)
        divergence = functools.partial(span_divergence, spec.objective, teacher_inputs.vocabulary_match(network.device))
        rate = teacher_inputs.options.teacher.update_rate
        new_teacher = functools.partial(
            Teacher, teacher_inputs.kind, teacher_network, rate, teacher_inputs.swapped_ids, divergence
        )
    learners = []
    for _ in agents.each_swapped_in():  # The reference and an EMA teacher start as copies of its weights.
        teacher = new_teacher() if new_teacher else None
        learners.append(Learner(network, config, spec.temperature, spec.objective.requested_inputs, teacher))
    return learners


def draw_examples(spec: PhaseSpec, progress: Progress, count: int) -> dict[int, Example]:
    """Return the next `count` training examples, by their positions in an endless stream of shuffled epochs.

    This advances `progress.position`, which is all that a checkpoint needs to store of the stream.
    """
    examples = spec.train_examples
    seed = derive_seed(spec.config.seed, spec.config.phase, "order")
    drawn = {}
    for position in range(progress.position, progress.position + count):
        epoch, offset = divmod(position, len(examples))
        order = _permutation(len(examples), derive_seed(seed, epoch))
        drawn[position] = spec.task.in_epoch(examples[int(order[offset])], epoch)
    progress.position += count
    return drawn


@functools.lru_cache(maxsize=2)
def _permutation(size: int, seed: int) -> Tensor:
    return torch.randperm(size, generator=torch.Generator().manual_seed(seed))


class Phase:
    """One phase while it trains. Building it loads the weights, and resumes from the newest intact checkpoint."""

    def __init__(self, spec: PhaseSpec, start: PhaseStart, engine: Engine, choices: Choices) -> None:
        self.spec = spec
        self.config = spec.config
        self.folder = PhaseFolder(spec.config.output_dir)
        checkpoint_path, self.progress = self.folder.newest_intact() or (None, Progress())
        self.timer = Stopwatch()

        self.agents = Agents(
            start.model.with_stop_ids(spec.chat.turn_end_ids), self.config, choices, images=spec.images
        )
        self.learners = build_learners(spec, self.agents, choices)
        teachers = [learner.teacher for learner in self.learners if learner.teacher]
        self.rollout = Rollout(spec, self.agents, engine, self.timer, teachers)
        engine.prepare(self.agents.network)
        ranks.print0(headline(spec, self.agents.network, engine, teachers[0].network if teachers else None))

        # These are collected now, since FSDP puts other tensors into the model during a pass.
        self._tensors = self._checkpoint_tensors()
        # The present step's metrics, from its update until it has been evaluated and logged. Otherwise None.
        self._unlogged_metrics: Metrics | None = Metrics()
        if checkpoint_path:
            self._resume_from(checkpoint_path)
        # `best/` may be newer than the checkpoint, and a step that runs again need not score the same.
        self.progress.best, self.progress.best_step = ranks.on_rank0(lambda: self._best_so_far(start)) or (None, None)
        self._open_logs(start)
        self.health = Health(
            self.logs.earlier_metrics, self.config.rollout.max_new_tokens, spec.task.max_failed_shares()
        )
        self.evaluator = Evaluator(self.rollout, self.learners, self.folder, self.logs)

    @property
    def is_done(self) -> bool:
        """Whether the phase has trained all its steps, or has met its gate."""
        return self.progress.step >= self.spec.steps or self.progress.gated

    def is_due(self, every: int) -> bool:
        """Whether something that happens every so many steps, and after the last step, is due now. 0 means never."""
        return every > 0 and (self.progress.step % every == 0 or self.is_done)

    def next_examples(self, count: int) -> dict[int, Example]:
        """Return the next `count` training examples, by their positions in the stream of examples."""
        return draw_examples(self.spec, self.progress, count)

    def catch_up_on_logs(self) -> None:
        """Before the first step: run the evaluation at step 0, or evaluate and log a step that a failure cut short."""
        if self._unlogged_metrics is None:
            return
        if self._evaluation_is_due:
            self._unlogged_metrics |= self.evaluator.evaluate(self.progress) | self.timer.take()
        if self._unlogged_metrics:
            self.logs.metrics(self.progress.step, self._unlogged_metrics)
        self._unlogged_metrics = None

    def finish_step(self, groups: Sequence[Group], rows: Sequence[Row], metrics: Metrics) -> None:
        """After the update: collect the step's metrics, and make this the step that an emergency checkpoint saves."""
        self._unlogged_metrics = metrics | reports.step_metrics(groups, rows)
        self._prepare_emergency_checkpoint()
        ranks.all_gather(None)  # Barrier: after it, every rank can write an emergency checkpoint of this step.
        self._unlogged_metrics |= self.spec.objective.metrics(groups, rows)

    def evaluate_and_log(self, groups: Sequence[Group], rows: Sequence[Row]) -> None:
        """Log the step's metrics, save its samples and evaluate if those are due, and warn if training looks wrong."""
        step = self.progress.step
        samples_every = self.config.log.rollouts_every
        if ranks.is_rank0() and samples_every and (step == 1 or self._evaluation_is_due or self.is_due(samples_every)):
            self.logs.log_samples(step, sample_records(groups, rows, self.spec.chat, self.config))

        assert self._unlogged_metrics is not None
        metrics = dict(self._unlogged_metrics)
        if self._evaluation_is_due:
            metrics |= self.evaluator.evaluate(self.progress)
        metrics |= self.timer.take()
        self.logs.metrics(step, metrics | step_performance(metrics, self.rollout.engine.memory))
        self._unlogged_metrics = None
        self._prepare_emergency_checkpoint()  # The step is logged now, so a resume must not log it again.
        self._check_health(groups, rows, metrics)

    def save(self) -> None:
        """Write a checkpoint of the present step. All ranks must call this."""
        rescue.withdraw()
        self._write_checkpoint(self.progress, unlogged_metrics=None, group=None, after_failure=False)

    def finish(self) -> None:
        """After the last step: export the weights to `final/`, close the logs, and mark the phase as finished."""
        self.rollout.engine.sleep()
        self.spec.task.unload()
        history = read_metrics(self.folder.metrics) if ranks.is_rank0() else []
        self.health.warn_if_gradient_was_zero(history)
        problem = ranks.first_problem_of_any_rank(why_no_update_succeeded(history))
        if not problem and self.config.checkpoint.save_final:
            ranks.on_rank0(self.folder.mark_exporting)
            files.publish(self.folder.final, self.agents.export)
        rescue.withdraw()
        self.logs.close()
        if problem:
            raise UserError(problem)

        ranks.on_rank0(lambda: self.folder.mark_finished(self.progress))
        name = self.config.phase or "The run"
        ending = "met its gate" if self.progress.gated else "finished"
        shortfall = ranks.on_rank0(lambda: how_gate_was_missed(self.spec, self.progress))
        if shortfall:
            ending = "reached its step cap"
            ranks.print0(
                f"warning: {name} missed its gate: {shortfall}. With train.gate.required=true, that stops the run."
            )
        ranks.print0(f"{name} {ending} at step {self.progress.step}: {self.folder.path}")

    @property
    def _evaluation_is_due(self) -> bool:
        return bool(self.spec.eval_sets) and self.is_due(self.config.eval.every)

    def _check_health(self, groups: Sequence[Group], rows: Sequence[Row], metrics: Metrics) -> None:
        """Warn if the metrics suggest that nothing is learned, and stop if a reward fails too often."""
        objective = self.spec.objective
        samples = samples_of(groups)
        has_other_signal = any(
            row.trains("cross_entropy") or row.trains("entropy") or row.needs_teacher(objective.requested_inputs)
            for row in rows
        )
        learns_only_from_rewards = objective.needs_rewards and not has_other_signal
        has_sampled = any(sample.author != "reference" for sample in samples)
        self.health.watch(self.progress.step, metrics, learns_only_from_rewards, has_sampled)
        self.health.check_failures(reports.failures(samples))

    def _resume_from(self, path: Path) -> None:
        """Load the weights and the optimizer state of a checkpoint, and any metrics that it has not logged."""
        checkpoint.load_tensors(path, self._tensors)
        for agent, learner in enumerate(self.learners):
            learner.optimizer.load(path, checkpoint.agent_prefix(agent))
        self._unlogged_metrics = json.loads((path / UNLOGGED).read_bytes()) if (path / UNLOGGED).exists() else None
        if not self.spec.has_gate:  # The user has removed the gate, in order to train further.
            self.progress.gated = False
        ranks.print0(f"Resuming from {path}.")

    def _best_so_far(self, start: PhaseStart) -> tuple[float, int] | None:
        """Return the score and step of the existing `best/`. One chosen on other held-out data is moved aside."""
        best = self.folder.best_score()
        if not best or not self.folder.has_trained():
            return None
        score, step = best
        if not math.isfinite(score):
            return None
        label = f"before-step-{self.progress.step}"
        if not start.changes.keeps_best:
            new_place = self.folder.set_best_aside(label)
            ranks.print0(f"note: best/ was chosen on other held-out data, and is now {new_place}.")
            return None
        if start.changes.has_new_grader and step > 0:
            copy_place = self.folder.copy_best(label)
            ranks.print0(
                f"note: best/ scored {score:.4g} before the edit, and {copy_place} keeps a copy. "
                "If scores are on another scale now, remove best/ and start the same command again."
            )
        return best

    def _open_logs(self, start: PhaseStart) -> None:
        """Write the phase's config to its folder, and open its logs at the present step."""
        settings = self.config.as_written()
        self._config_text = yaml_text.dump(settings)
        self._inputs_text = start.inputs.model_dump_json()
        if ranks.is_rank0():
            self.folder.begin(self._config_text, self._inputs_text, goes_on=not self.is_done)
        step = self.progress.step
        is_logged = self._unlogged_metrics is None
        self.logs = Logs(
            self.folder.path,
            settings,
            flatten(settings),
            self._config_text,
            step=step,
            first=step + 1 if is_logged else step,
            steps=self.spec.steps,
            # A phase with nothing left to log leaves the curve across phases alone, since later ones may be on it.
            earlier=None if self.is_done and is_logged else start.earlier_folders,
        )
        self.logs.log_changes(step, start.changes.accepted)

    def _prepare_emergency_checkpoint(self) -> None:
        """Tell the rescue thread how to save the present step, in case a rank fails before the weights change again."""
        save = functools.partial(self._write_checkpoint, copy.copy(self.progress), self._unlogged_metrics)
        rescue.offer(self.progress.step, save)

    def _write_checkpoint(
        self,
        progress: Progress,
        unlogged_metrics: Metrics | None,
        group: ranks.ProcessGroup,
        after_failure: bool = True,
    ) -> Path:
        """Save weights, optimizer state and `progress`, delete old checkpoints, and return the new one's folder.

        After a failure another thread calls this, when `self.progress` may already be in the next step.
        """

        def write_side_files(folder: Path) -> None:
            self.agents.network.spec.save_config_and_tokenizer(folder)
            layout.record_layout(folder, self.agents.network.layout)
            (folder / CONFIG).write_text(self._config_text, encoding="utf-8")
            (folder / INPUTS).write_text(self._inputs_text, encoding="utf-8")
            if after_failure:
                (folder / AFTER_FAILURE).touch()
            if unlogged_metrics is not None:
                (folder / UNLOGGED).write_text(json.dumps(unlogged_metrics, default=float))

        self.logs.flush()
        state = dict[str, object](self._tensors)
        for agent, learner in enumerate(self.learners):
            prefix = checkpoint.agent_prefix(agent)
            state |= learner.optimizer.state(prefix)
            state |= checkpoint.prefixed(f"{prefix}weights", learner.tower)
        path = self.folder.checkpoint(progress.step)
        checkpoint.save(path, state, dataclasses.asdict(progress), write_side_files, group)
        ranks.on_rank0(lambda: self.folder.prune(self.config.checkpoint.keep), group)
        return path

    def _checkpoint_tensors(self) -> dict[str, Tensor]:
        """Return all agents' weights by their names in a checkpoint. Saving reads them, and loading fills them."""
        tensors = {}
        for agent, learner in enumerate(self.learners):
            for name, tensor in learner.checkpoint_tensors(self.agents.snapshots.get(agent)).items():
                tensors[checkpoint.agent_prefix(agent) + name] = tensor
        return tensors
