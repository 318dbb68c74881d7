"""One phase's life around the loop: resuming, evaluating, saving and finishing."""

import dataclasses
import json
import math
from pathlib import Path

from oneloop.engines.engine import Engine
from oneloop.loop import report
from oneloop.loop.job import Job
from oneloop.loop.team import Team
from oneloop.models.agents import Agents
from oneloop.models.model_spec import ModelSpec
from oneloop.records import Group, Row
from oneloop.rollout import Rollout
from oneloop.runtime import checkpoint, files, ranks
from oneloop.runtime.errors import UserError, nearest
from oneloop.runtime.folder import BEST_SCORE, PhaseFolder
from oneloop.runtime.logs import Logs, Metrics, Stopwatch
from oneloop.runtime.performance import step_performance
from oneloop.runtime.progress import Progress
from oneloop.settings import yaml_text
from oneloop.settings.load import flatten
from oneloop.settings.schema import Config


class Phase:
    """Loads the weights, and goes on from the newest intact checkpoint if there is one."""

    def __init__(self, job: Job, source: ModelSpec, engine: Engine) -> None:
        self.job, self.config, self.folder = job, job.config, PhaseFolder(job.config.output_dir)
        ranks.on_rank0(self.folder.tidy)
        saved, self.progress = self.folder.newest_intact() or (None, Progress())
        self.agents = Agents(source, self.config)
        network = self.agents.network
        self.sizes = [sum(w.numel() for w in part) for part in (network.parameters(), network.trained().values())]
        self.team = Team(job, self.agents)
        job.teaching.teacher_gains = self.team.teacher_gains
        self.clock = Stopwatch()
        self.rollout = Rollout(job, self.agents, engine, self.clock, self.team.other_model)
        ranks.print0(report.headline(job, network, engine, self.team.other_model))
        if saved:
            checkpoint.load_tensors(saved, self.team.tensors())
            # `best/` may be newer than the checkpoint, and a replayed step need not score the same.
            self.progress = dataclasses.replace(self.progress, **ranks.on_rank0(self.folder.best_score))
            self.progress.gated &= job.has_gate
            ranks.print0(f"Resuming from {saved}.")
        self.saved_step = self.progress.step if saved else None
        self.config_text = yaml_text.dump(self.config.model_dump(mode="json"))
        if ranks.is_rank0():
            self.folder.path.mkdir(parents=True, exist_ok=True)
            self.folder.mark_finished(None)
            for file in (self.folder.config, self.folder.config_as_run):
                files.write_text(file, self.config_text)
        self.logs = Logs(self.config, self.config_text, self.saved_step, job.steps)

    @property
    def done(self) -> bool:
        return self.progress.is_complete(self.job.steps, self.job.has_gate)

    def due(self, every: int, at_the_end: bool = True) -> bool:
        return every > 0 and (self.progress.step % every == 0 or (at_the_end and self.done))

    def evaluate(self) -> Metrics:
        """Also exports `best/` and opens the gate, as the metrics say."""
        job, progress, metrics = self.job, self.progress, Metrics()
        if not job.eval_examples:
            return metrics
        rollout = dataclasses.replace(self.rollout, clock=Stopwatch())
        with self.clock("eval"):
            if job.task.has_rewards:
                episodes = rollout.for_evaluation(
                    job.eval_examples, self.config.eval.samples, self.config.eval_temperature
                )
                metrics |= report.eval_metrics(job, episodes)
            if job.reports_loss:
                needs_reference = "reference" in job.objective.authors
                usable = (e for e in job.eval_examples if not needs_reference or (e.completion or "").strip())
                episodes = rollout.for_training(dict(enumerate(usable)), step=0)
                rollout.engine.sleep()
                if groups := [group for episode in episodes for group in episode.groups]:
                    metrics["eval/loss"] = self.team.held_out_loss(job.objective.rows(groups))

        name, minimize = best_metric(job)
        value = _look_up(metrics, name, "eval.metric")
        best = progress.best
        if best is None or math.isnan(best) or (value < best if minimize else value > best):
            progress.best, progress.best_step = value, progress.step
            files.publish(self.folder.best, self._export_best)
        if gate := self.config.train.gate:
            met = [_look_up(metrics, name, "train.gate") >= floor for name, floor in gate.at_least.items()]
            met += [_look_up(metrics, name, "train.gate") <= ceiling for name, ceiling in gate.at_most.items()]
            progress.gated = all(met) and progress.step >= gate.min_steps
        ranks.print0(
            f"step {progress.step}: {name} {value:.4g} (best {progress.best:.4g} at step {progress.best_step})"
        )
        return metrics

    def _export_best(self, folder: Path) -> None:
        self.agents.export(folder)
        score = {"best": self.progress.best, "best_step": self.progress.best_step}
        ranks.on_rank0(lambda: (folder / BEST_SCORE).write_text(json.dumps(score)))

    def log_step(self, metrics: Metrics) -> None:
        metrics = metrics | self.clock.take()
        self.logs.metrics(self.progress.step, metrics | step_performance(metrics, *self.sizes))

    def log_samples(self, groups: list[Group], rows: list[Row]) -> None:
        if ranks.is_rank0():
            self.logs.samples(self.progress.step, report.sample_records(groups, rows, self.job))

    def save(self) -> None:
        def describe(folder: Path) -> None:
            self.agents.network.spec.describe_in(folder)
            (folder / "config.yaml").write_text(self.config_text, encoding="utf-8")

        if self.saved_step == self.progress.step:
            return
        self.logs.flush()
        path = self.folder.checkpoint(self.progress.step)
        checkpoint.save(path, self.team.tensors(), dataclasses.asdict(self.progress), describe)
        ranks.on_rank0(lambda: self.folder.prune(self.config.checkpoint.keep))
        self.saved_step = self.progress.step

    def finish(self) -> None:
        self.rollout.engine.sleep()
        if self.config.checkpoint.save_final:
            files.publish(self.folder.final, self.agents.export)
        del self.job.teaching.teacher_gains  # the job outlives the phase, and must not keep its weights alive
        self.logs.close()
        ranks.on_rank0(lambda: self.folder.mark_finished(self.progress))
        reason = "met its gate" if self.progress.gated else "finished"
        ranks.print0(f"{self.config.phase or 'The run'} {reason} at step {self.progress.step}: {self.folder.path}")


def best_metric(job: Job) -> tuple[str, bool]:
    """The metric that chooses `best/`, and whether less is better."""
    options = job.config.eval
    name = f"eval/{(options.metric or (job.task.headline if job.task.has_rewards else 'loss')).removeprefix('eval/')}"
    return name, options.goal == "min" or (options.goal == "auto" and name == "eval/loss")


def unfinished(jobs: list[Job]) -> list[Job]:
    """The phases that have work left. Refuses a config that contradicts what their folders hold."""
    left: list[Job] = []
    for number, job in enumerate(jobs):
        folder = PhaseFolder(job.config.output_dir)
        finished = Progress.at_finish(folder.path)
        if folder.has_trained():
            if left:
                raise UserError(
                    f"{folder.path} was trained from the weights that {left[0].config.phase} ended with, and that "
                    "phase would now go on. Remove the later phases' folders, or choose another output_dir."
                )
            saved, now = _saved_settings(folder, job.config), flatten(job.config.model_dump(mode="json"))
            # A later phase's model is NAME/final beside it, wherever the run has moved.
            if number and Path(str(saved["model.path"])).parts[-2:] == Path(now["model.path"]).parts[-2:]:
                saved["model.path"] = now["model.path"]
            folder.check_same_run(saved, now)
        has_export = folder.final.exists() or not job.config.checkpoint.save_final
        if not (finished and finished.is_complete(job.steps, job.has_gate) and has_export):
            if finished and not folder.checkpoints():
                raise UserError(
                    f"{folder.path} finished at step {finished.step} and kept no checkpoint to go on from. "
                    "Choose another output_dir, with model.path set to its final/."
                )
            left.append(job)
    return left


def _saved_settings(folder: PhaseFolder, config: Config) -> dict[str, object]:
    """Keys that were added after the folder was written count as having had their defaults."""
    saved = flatten(yaml_text.read(folder.config_as_run if folder.config_as_run.exists() else folder.config))
    null_sections = tuple(f"{key}." for key, value in saved.items() if value is None)  # their keys were off, not new
    changed = flatten(config.model_dump(mode="json", exclude_defaults=True))
    now = flatten(config.model_dump(mode="json"))
    return {key: now[key] for key in now if key not in changed and not key.startswith(null_sections)} | saved


def _look_up(metrics: Metrics, name: str, key: str) -> float:
    name = f"eval/{name.removeprefix('eval/')}"
    if name not in metrics:
        raise UserError(f"{key}: evaluation reports no '{name}'. {nearest(name, metrics)}")
    return metrics[name]
