"""The entry point and the loop.

torchrun --nproc_per_node=8 train.py configs/run.yaml [dotted.key=value ...]
python train.py configs/quickstart.yaml [--dry-run]
"""

import argparse
import functools
import gc
from collections.abc import Sequence
from typing import NoReturn

from oneloop.data.stream import draw
from oneloop.loop import report
from oneloop.loop.engines import Engines
from oneloop.loop.memory import GIB, Hardware
from oneloop.loop.phase import Phase, unfinished
from oneloop.loop.prepare import check_ranks, prepare_run
from oneloop.loop.update import learning_rate
from oneloop.models.model_spec import read_model_spec
from oneloop.runtime import files, ranks
from oneloop.runtime.failure import StopRequest, run_ranks
from oneloop.runtime.folder import claimed
from oneloop.runtime.performance import profiled
from oneloop.runtime.seeds import derive_seed
from oneloop.settings import yaml_text
from oneloop.settings.load import Run, load_run


def train_phase(phase: Phase, stop: StopRequest) -> int:
    """Train until the step cap or the gate. Returns the signal that cut it short, or 0."""
    job, config, progress, clock = phase.job, phase.config, phase.progress, phase.clock
    order = derive_seed(config.seed, config.phase, "order")
    next_examples = functools.partial(draw, job.task, job.train_examples, order, progress)
    if progress.step == 0 and (metrics := phase.evaluate()):
        phase.logs.metrics(0, metrics | clock.take())

    while not phase.done:
        progress.step += 1
        with profiled(phase.folder.path, progress.step, config.log.profile_step), clock("step"):
            groups, metrics = phase.rollout.for_step(next_examples, progress.step)  # sync, sample, score
            phase.rollout.engine.sleep()
            rows = job.objective.rows(groups)
            with clock("update"):  # pack, forward, backward, AdamW
                metrics |= phase.team.update(rows, learning_rate(config.train, progress.step, job.steps))

        metrics |= report.step_metrics(groups, rows) | job.objective.metrics(groups, rows)
        if phase.due(config.log.rollouts_every, at_the_end=False):
            phase.log_samples(groups, rows)
        if phase.due(config.eval.every):
            metrics |= phase.evaluate()
        phase.log_step(metrics)

        signal = stop.agreed()
        if signal or phase.due(config.checkpoint.every):
            phase.save()
        if signal and not phase.done:
            phase.logs.close()
            return signal

    phase.finish()
    return 0


def train(run: Run, dry_run: bool = False, hardware: Hardware | None = None) -> int:
    source, jobs = prepare_run(run)  # every phase is checked before any weights load
    if dry_run:
        ranks.print0(report.dry_run(run, source, jobs, [job.config.phase for job in unfinished(jobs)], hardware))
        return 0

    for job in jobs:
        check_ranks(job.config)
    with claimed(run.folder):
        left = ranks.on_rank0(lambda: [job.config.phase for job in unfinished(jobs)])
        if not left:
            ranks.print0(f"The run in {run.folder} is already finished. To go on, raise train.steps and drop any gate.")
            return 0
        if run.has_phases:
            ranks.on_rank0(lambda: files.write_text(run.folder / "config.yaml", yaml_text.dump(run.resolved())))
        stop, engines = StopRequest(), Engines(source, jobs)
        for job in (job for job in jobs if job.config.phase in left):
            start = source if job is jobs[0] else read_model_spec(job.config.model, job.config.seed)
            if signal := stop.agreed() or train_phase(Phase(job, start, engines.for_job(job)), stop):
                ranks.print0(f"Saved and stopped on signal {signal}. The same command resumes.")
                return 128 + signal
            gc.collect()  # FSDP's hooks tie the finished phase's weights into cycles
    return 0


def main(argv: Sequence[str] | None = None) -> NoReturn:
    parser = argparse.ArgumentParser(description="Train a language model as a YAML config says.")
    parser.add_argument("config", help="a YAML file")
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="such as train.lr=1e-5")
    parser.add_argument("--dry-run", action="store_true", help="check config and data, and print the memory plan")
    parser.add_argument("--gpus", type=int, help="with --dry-run: plan for so many GPUs, not for this machine")
    parser.add_argument("--gpu-memory", type=float, metavar="GIB", help="with --dry-run: of each GPU (default 80)")
    args = parser.parse_intermixed_args(argv)
    given = [value for value in (args.gpus, args.gpu_memory) if value is not None]
    if given and not (args.dry_run and min(given) > 0):
        parser.error("--gpus and --gpu-memory take a positive number, and go with --dry-run")
    hardware = Hardware((args.gpu_memory or 80) * GIB, args.gpus or 1) if given else None
    run_ranks(lambda: train(load_run(args.config, args.overrides), args.dry_run, hardware))


if __name__ == "__main__":
    main()
