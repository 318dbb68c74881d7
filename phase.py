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
from oneloop.settings.nested import flatten
from oneloop.update.agents import Agents
from oneloop.update.learner import Learner
from oneloop.update.teachers import Teacher


def build_learners(spec: PhaseSpec, agents: Agents, choices: Choices) -> list[Learner]:
    """Return a `Learner` for each agent's weights, with a new optimizer and any KL reference and teacher.

    A teacher that is another model is loaded here, once for all agents.
    """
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
    """Return a seeded random permutation of `range(size)`. The last two results are cached."""
    return torch.randperm(size, generator=torch.Generator().manual_seed(seed))


class Phase:
    """One phase while it trains. Building it loads the weights, and resumes from the newest intact checkpoint."""

    def __init__(self, spec: PhaseSpec, start: PhaseStart, engine: Engine, choices: Choices) -> None:
        """Set up one training phase: load the model, build optimizers and any teacher, and prepare the engine.

        This prints a summary, resumes from the folder's newest intact checkpoint if there is one, and restores the best
        evaluation score, which may move an outdated `best/` aside. It also writes the config to the folder, and opens
        the logs. `start` has the model to start from, and what has changed since the last launch.
        """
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
        """Whether the phase has trained all its steps, or an evaluation has met its early-stopping condition."""
        return self.progress.step >= self.spec.steps or self.progress.gated

    def is_due(self, every: int) -> bool:
        """Whether something that happens every so many steps, and after the last step, is due now. 0 means never."""
        return every > 0 and (self.progress.step % every == 0 or self.is_done)

    def next_examples(self, count: int) -> dict[int, Example]:
        """Return the next `count` training examples, by their positions in the stream of shuffled epochs.

        This advances the phase's position in that stream.
        """
        return draw_examples(self.spec, self.progress, count)

    def catch_up_on_logs(self) -> None:
        """Before training starts or resumes, log the present step if it has not been logged, and evaluate it if due.

        That applies to step 0 on a fresh start, and to a resume from an emergency checkpoint that was written before
        its step was logged. After any other resume, this does nothing.
        """
        if self._unlogged_metrics is None:
            return
        if self._evaluation_is_due:
            self._unlogged_metrics |= self.evaluator.evaluate(self.progress) | self.timer.take()
        if self._unlogged_metrics:
            self.logs.log_metrics(self.progress.step, self._unlogged_metrics)
        self._unlogged_metrics = None

    def record_update(self, groups: Sequence[Group], rows: Sequence[Row], metrics: Metrics) -> None:
        """After a training update, keep the step's metrics for logging, and arm an emergency checkpoint of this step.

        The metrics are `metrics`, statistics of the samples, and the objective's own. The checkpoint is written only if
        a rank fails before the next update. All ranks must call this, since it has a barrier.
        """
        self._unlogged_metrics = metrics | reports.step_metrics(groups, rows)
        self._prepare_emergency_checkpoint()
        ranks.all_gather(None)  # Barrier: after it, every rank can write an emergency checkpoint of this step.
        self._unlogged_metrics |= self.spec.objective.metrics(groups, rows)

    def evaluate_and_log(self, groups: Sequence[Group], rows: Sequence[Row]) -> None:
        """Save the step's samples and evaluate if those are due, log its metrics, and warn if training looks wrong.

        An evaluation may export `best/` or end the phase. Any emergency checkpoint from here on records the step as
        logged. Raises `UserError` if a reward function fails too often. All ranks must call this.
        """
        step = self.progress.step
        samples_every = self.config.log.rollouts_every
        if ranks.is_rank0() and samples_every and (step == 1 or self._evaluation_is_due or self.is_due(samples_every)):
            self.logs.log_samples(step, sample_records(groups, rows, self.spec.chat, self.config))

        assert self._unlogged_metrics is not None
        metrics = dict(self._unlogged_metrics)
        if self._evaluation_is_due:
            metrics |= self.evaluator.evaluate(self.progress)
        metrics |= self.timer.take()
        self.logs.log_metrics(step, metrics | step_performance(metrics, self.rollout.engine.memory))
        self._unlogged_metrics = None
        self._prepare_emergency_checkpoint()  # The step is logged now, so a resume must not log it again.
        self._check_health(groups, rows, metrics)

    def save(self) -> None:
        """Write a checkpoint of the present step, and delete old ones. All ranks must call this.

        This also turns off emergency checkpoints until the next step's update has finished.
        """
        rescue.withdraw()
        self._write_checkpoint(self.progress, unlogged_metrics=None, group=None, after_failure=False)

    def finish(self) -> None:
        """End the phase: export the weights to `final/` if configured, close the logs, and mark its folder as finished.

        This also frees the engine's and the task's memory, turns off emergency checkpoints, and prints how the phase
        ended. It warns if the gradient was always 0, or the bounds of `train.gate` were missed. If no gradient was
        finite, it raises `UserError`, and neither exports nor marks anything. All ranks must call this.
        """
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
        """Whether there are held-out sets, and this step is the last or a multiple of a nonzero `eval.every`."""
        return bool(self.spec.eval_sets) and self.is_due(self.config.eval.every)

    def _check_health(self, groups: Sequence[Group], rows: Sequence[Row], metrics: Metrics) -> None:
        """Give the step's metrics to the health monitor, which warns if they suggest that nothing is being learned.

        This also warns of reward functions that failed, and raises `UserError` if one fails too often.
        """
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
        """Load a checkpoint's weights and optimizer state, and any metrics that it had not logged, and print its path.

        If the config no longer has `train.gate`, this clears `progress.gated`, so that a phase that had stopped early
        trains on.
        """
        checkpoint.load_tensors(path, self._tensors)
        for agent, learner in enumerate(self.learners):
            learner.optimizer.load(path, checkpoint.agent_prefix(agent))
        self._unlogged_metrics = json.loads((path / UNLOGGED).read_bytes()) if (path / UNLOGGED).exists() else None
        if not self.spec.has_gate:
            self.progress.gated = False
        ranks.print0(f"Resuming from {path}.")

    def _best_so_far(self, start: PhaseStart) -> tuple[float, int] | None:
        """Return the score and step of the model in `best/`, or None if there is none to compare new scores with.

        If the held-out data has changed, `best/` is moved aside, and the result is None. If only the task's code, such
        as a reward function, was edited, a backup of `best/` is made. Both print a note.
        """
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
        """Write the config and the input files' checksums to the phase's folder, and open `self.logs` at this step.

        Metrics and samples that an earlier launch logged beyond this step are deleted, and changes to the config are
        logged. A phase with steps left loses any mark that it is finished.
        """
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
        """Register a function that checkpoints the present step, to be called if a rank fails before the next update.

        Nothing is written now.
        """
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

        The logs are flushed first. The folder also gets the configs, the tokenizer, and any `unlogged_metrics` for a
        resume to log. `after_failure` marks it as an emergency checkpoint. All ranks of the process group `group` must
        call this.
        """

        def write_side_files(folder: Path) -> None:
            """Write a checkpoint's small files: configs, tokenizer, weight layout and the inputs' checksums.

            Where they apply, this also writes the mark of an emergency checkpoint and the metrics not yet logged.
            """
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
        """Return all agents' trained, KL reference and teacher weights by their names in a checkpoint.

        They are not copied, so saving reads them and loading fills them in place.
        """
        tensors = {}
        for agent, learner in enumerate(self.learners):
            for name, tensor in learner.checkpoint_tensors(self.agents.snapshots.get(agent)).items():
                tensors[checkpoint.agent_prefix(agent) + name] = tensor
        return tensors
