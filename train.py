"""The algorithm, in the order in which a step runs it, and then the entry point.

torchrun --nproc_per_node=8 train.py configs/run.yaml [dotted.key=value ...]
python train.py configs/quickstart.yaml [--dry-run]
"""

import gc
import math
from collections.abc import Sequence
from typing import NoReturn

import torch

from oneloop.losses.objective import Objective
from oneloop.losses.terms import denominators, micro_batch_loss
from oneloop.phase import Phase
from oneloop.plan import report
from oneloop.plan.engines import Engines
from oneloop.plan.gates import stop_at_a_missed_gate
from oneloop.plan.memory.estimate import GIB, USUAL_NODE, Hardware
from oneloop.plan.prepare import check_ranks, prepare_run
from oneloop.plan.resume.ownership import check_folders, write_run_config
from oneloop.plan.resume.phases_left import prepare_start, unfinished
from oneloop.plan.resume.repair import repair
from oneloop.records import Group, Row
from oneloop.runtime import ranks
from oneloop.runtime.device import check_gpus_are_used
from oneloop.runtime.faults.failure import run_ranks
from oneloop.runtime.faults.rescue import StopRequest
from oneloop.runtime.folder import claimed
from oneloop.runtime.logs.metrics import Metrics, MetricSums, means, over_agents, profiled
from oneloop.settings.load import ArgumentParser, Run, load_run
from oneloop.update.learner import Learner
from oneloop.update.optimizer import learning_rate


def collect_batch(phase: Phase) -> tuple[list[Group], list[Row], Metrics]:
    """Sample a group for each prompt, score it, and turn rewards into advantages. Every rank ends with every row."""
    groups, metrics = phase.rollout.sample_and_score(phase.next_examples, phase.progress.step)
    rows = phase.spec.objective.rows(groups)  # GRPO's advantages: losses/grpo.py
    return groups, phase.spec.ready_to_train(rows), metrics


def update(learner: Learner, objective: Objective, rows: Sequence[Row], lr: float) -> Metrics:
    """One optimizer step for each minibatch and pass, so by default one. Returns their mean metrics. Collective."""
    config, optimizer = learner.config.train, learner.optimizer
    optimizer.set_lr(lr)
    minibatches = learner.minibatches(rows)
    before = learner.old_and_reference_logprobs(minibatches)

    results = []
    for minibatch in minibatches * config.passes:
        counts, sums = denominators(minibatch.rows), MetricSums()  # over the rows of all ranks
        for micro_batch in learner.one_by_one(minibatch.micro_batches):  # this rank's share of them
            tokens = micro_batch.forward(sums)
            loss = micro_batch_loss(objective, tokens, counts, sums)  # objective.token_losses, weighted
            loss = loss * ranks.world_size()  # FSDP averages the ranks' gradients, and these must add up
            loss.backward()
            del tokens, loss  # their graph holds on to the teacher's output
        gradients = [weight.grad for weight in learner.network.trained().values() if weight.grad is not None]
        sums.mean("grad_norm", ranks.whole(torch.nn.utils.get_total_norm(gradients)))
        metrics = sums.total()  # the update's one wait for the device
        learner.check_sampler(metrics)

        norm = metrics["grad_norm"]
        if config.max_grad_norm and norm > config.max_grad_norm:
            torch._foreach_mul_(gradients, config.max_grad_norm / (norm + 1e-6))
        if math.isfinite(norm):
            optimizer.step()
        optimizer.zero_grad()
        learner.after_step(applied=math.isfinite(norm))
        results.append(metrics | {"skipped": float(not math.isfinite(norm))})

    if learner.teacher and not all(result["skipped"] for result in results):
        learner.teacher.update_ema()
    return means(results) | before | learner.network.take_counts() | {"lr": lr}


def train_phase(phase: Phase, stop: StopRequest) -> int:
    """Train until the step cap or the gate. Returns the signal that cut it short, or 0."""
    spec, config, progress, clock = phase.spec, phase.config, phase.progress, phase.clock
    phase.catch_up()  # the evaluation before training, or one that a failure cut short

    while not phase.done:
        progress.step += 1
        lr = learning_rate(config.train, progress.step, spec.steps)
        with profiled(phase.folder.path, progress.step, config.log.profile_step), clock("step"):
            groups, rows, metrics = collect_batch(phase)
            with clock("update"):
                shares = phase.agents.in_turn(rows)  # one share, unless agents have weights of their own
                metrics |= over_agents([update(phase.learners[n], spec.objective, own, lr) for n, own in shares])
            phase.finish_step(groups, rows, metrics)  # a failure now saves this step: runtime/faults/rescue.py
            if "student" in spec.objective.authors and not phase.done:
                with clock("sync"):  # rollout.py also syncs, if it finds the engine without these weights
                    phase.rollout.engine.sync(phase.agents.network)  # engines/vllm/vllm_engine.py

        phase.evaluate_and_log(groups, rows)
        del groups, rows, shares  # or two batches would be held while the next is sampled
        signal = stop.agreed()
        if signal or phase.due(config.checkpoint.every):
            phase.save()
        if signal and not phase.done:
            phase.logs.close()
            return signal

    phase.finish()
    return 0


def train(run: Run, dry_run: bool = False, hardware: Hardware | None = None) -> int:
    if dry_run:
        return report.dry_run(run, hardware)

    check_gpus_are_used()
    specs = prepare_run(run)  # every phase is checked before any weights load
    for spec in specs:
        check_ranks(spec.config)
    ranks.on_rank0(lambda: check_folders(run, specs))  # before anything is written
    with claimed(run.folder):
        left = ranks.on_rank0(lambda: unfinished(specs))
        ranks.on_rank0(lambda: repair(specs, left))
        ranks.on_rank0(lambda: stop_at_a_missed_gate(specs))
        if not left:
            ranks.print0(f"The run in {run.folder} is already finished. To go on, raise train.steps and drop any gate.")
            return 0
        if run.has_phases:
            ranks.on_rank0(lambda: write_run_config(run))
        stop, engines = StopRequest(), Engines(specs)
        for spec in (spec for spec in specs if spec.config.phase in left):
            start = prepare_start(spec, specs, run.has_phases)
            if signal := stop.agreed() or train_phase(Phase(spec, start, *engines.for_phase(spec)), stop):
                ranks.print0(f"Saved and stopped on signal {signal}. The same command resumes.")
                return 128 + signal
            ranks.on_rank0(lambda: stop_at_a_missed_gate(specs))
            gc.collect()  # FSDP's hooks tie the finished phase's weights into cycles
    return 0


def main(argv: Sequence[str] | None = None) -> NoReturn:
    parser = ArgumentParser(description="Train a language model as a YAML config says.")
    parser.add_argument("config", help="a YAML file")
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="such as train.lr=1e-5")
    parser.add_argument("--dry-run", action="store_true", help="check all, and show an example and the memory plan")
    parser.add_argument("--gpus", type=int, help="with --dry-run: plan for so many GPUs, not for this machine")
    parser.add_argument("--gpu-memory", type=float, metavar="GIB", help="with --dry-run: of each GPU (default 80)")
    parser.add_argument("--gpus-per-node", type=int, metavar="N", help="with --dry-run: in each node (default 8)")
    args = parser.parse_intermixed_args(argv)
    given = [value for value in (args.gpus, args.gpu_memory, args.gpus_per_node) if value is not None]
    if given and not (args.dry_run and all(0 < value < math.inf for value in given)):
        parser.error("--gpus, --gpu-memory and --gpus-per-node take a positive number, and go with --dry-run")
    gpus, per_node = args.gpus or args.gpus_per_node or 1, args.gpus_per_node or USUAL_NODE
    hardware = Hardware((args.gpu_memory or 80) * GIB, gpus, ranks_per_node=per_node) if given else None
    run_ranks(lambda: train(load_run(args.config, args.overrides), args.dry_run, hardware))


if __name__ == "__main__":
    main()
