"""Plan a sweep: check every run as the trainer would, and divide the machine's GPUs and cores into slots."""

import math
import os
from collections import defaultdict
from pathlib import Path

import torch

from oneloop.launch.halving import steps_of_cuts
from oneloop.launch.history import History, histories_of, number_shared_histories
from oneloop.launch.results.differences import differing_settings, majority_values
from oneloop.launch.state import VARIANT_CONFIG, PhasePlan, SweepPlan, SweepRun
from oneloop.launch.variants import Sweep, SweepConfig
from oneloop.plan.memory.vllm_memory import check_vllm_can_share_a_gpu
from oneloop.plan.phase_spec import PhaseSpec
from oneloop.plan.prepare import check_ranks, prepare_run
from oneloop.plan.resume.ownership import check_folders, check_inputs, input_paths
from oneloop.plan.resume.phases_left import unfinished_phases
from oneloop.runtime import files
from oneloop.runtime.device import RUNS_PER_GPU_VARIABLE
from oneloop.runtime.errors import UserError
from oneloop.settings import yaml_text
from oneloop.settings.load import Run, read_settings, resolve

MAX_PROBLEMS_SHOWN = 5


def make_plan(sweep: Sweep) -> SweepPlan:
    """Check each run of a sweep, write its resolved config to its folder, and return the plan.

    The plan lists the runs, the settings in which they differ, the phases that they share, and how they share the GPUs
    and cores. If any run cannot start, this raises `UserError` and writes no config.
    """
    base_settings = read_settings(sweep.base_config())
    overrides_by_run = sweep.variants()
    slots = make_slots(sweep.options, len(overrides_by_run))

    runs: dict[str, Run] = {}
    planned_runs: list[SweepRun] = []
    inputs_by_run: dict[str, list[tuple[str, Path]]] = {}
    histories_by_run: dict[str, list[History]] = {}
    runs_by_problem: dict[str, list[str]] = defaultdict(list)
    for name, overrides in overrides_by_run.items():
        try:
            runs[name] = resolve(base_settings, overrides, overrides["output_dir"])
            specs = prepare_run(runs[name])
            planned_runs.append(_checked_run(name, runs[name], specs, sweep.options))
            inputs_by_run[name] = list(input_paths(specs))
            histories_by_run[name] = histories_of(specs)
            _check_config_may_be_replaced(runs[name].folder / VARIANT_CONFIG, sweep.base_config())
        except UserError as error:
            runs_by_problem[str(error)].append(name)
    # A run may start from another run's weights, unless that other run is going to replace them.
    for name, inputs in inputs_by_run.items():
        others = [other for other in planned_runs if other.has_work and other.name != name]
        folders_being_written = [runs[other.name].folder / phase.name for other in others for phase in other.phases]
        try:
            check_inputs(inputs, folders_being_written)
        except UserError as error:
            runs_by_problem[str(error)].append(name)
    if runs_by_problem:
        raise UserError(_describe_problems(runs_by_problem, len(overrides_by_run)))

    usual = _add_differences(planned_runs, runs)
    _add_shared_histories(planned_runs, histories_by_run)
    if sweep.options.halving:
        _add_cuts(planned_runs, runs, sweep.options.halving_start)
    for run in runs.values():
        run.folder.mkdir(exist_ok=True)
        files.write_text(run.folder / VARIANT_CONFIG, yaml_text.dump(run.resolved()))
    ranks = sweep.options.gpus_per_variant
    return SweepPlan(variants=planned_runs, usual=usual, ranks=ranks, slots=slots, working_directory=str(Path.cwd()))


def _add_differences(planned_runs: list[SweepRun], runs: dict[str, Run]) -> dict[str, str]:
    """Give each run the settings that set it apart, and return the usual value of each key in which runs differ."""
    differing = differing_settings({name: [phase.as_written() for phase in run.phases] for name, run in runs.items()})
    usual = majority_values(differing)
    for planned in planned_runs:
        for key, values in differing.items():
            if planned.name in values and values[planned.name] != usual.get(key):
                planned.differences[key] = values[planned.name]
    return usual


def _add_shared_histories(planned_runs: list[SweepRun], histories_by_run: dict[str, list[History]]) -> None:
    """Give each phase that several runs share the same `history` number in all of them."""
    numbers = number_shared_histories(histories_by_run)
    for planned in planned_runs:
        for phase, history in zip(planned.phases, histories_by_run[planned.name], strict=False):
            phase.history = numbers.get(history)


def _add_cuts(planned_runs: list[SweepRun], runs: dict[str, Run], first_share: float) -> None:
    """Give each run the steps at which halving may drop it. Raise `UserError` if the runs have different metrics."""
    if len({(planned.phases[-1].metric, planned.phases[-1].minimize) for planned in planned_runs}) > 1:
        raise UserError("halving: the variants are ranked by different metrics. Give them one eval.metric.")
    lengths = {run.name: (run.phases[-1].steps, runs[run.name].phases[-1].eval.every) for run in planned_runs}
    cuts = steps_of_cuts(first_share, lengths)
    for planned in planned_runs:
        planned.cuts = cuts[planned.name]


def make_slots(options: SweepConfig, num_runs: int) -> list[dict[str, str]]:
    """Divide the visible GPUs and the cores among the runs of a sweep that will train at once.

    Return one dict of environment variables for each concurrent run: OMP_NUM_THREADS, CUDA_VISIBLE_DEVICES if there
    are GPUs, and how many runs share a GPU. Raise `UserError` if the options need more GPUs than are visible.
    """
    ranks = options.gpus_per_variant
    gpus = torch.cuda.device_count()
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    if 0 < gpus < ranks:
        raise UserError(f"gpus_per_variant: {ranks} is more than the {gpus} visible. Lower it, or show more GPUs.")
    gpu_groups = max(1, (gpus or cores) // ranks)  # Without a GPU, a core stands for one.
    slots_that_fit = gpu_groups * options.variants_per_gpu
    if gpus and options.slots and options.slots > slots_that_fit:
        needed = ranks * math.ceil(options.slots / options.variants_per_gpu)
        raise UserError(
            f"slots: {options.slots} need {needed} GPUs, and {gpus} are visible. Lower it, or raise variants_per_gpu."
        )
    num_slots = min(num_runs, options.slots or slots_that_fit)
    threads_per_rank = os.environ.get("OMP_NUM_THREADS") or str(max(1, cores // (num_slots * ranks)))
    shares = {"OMP_NUM_THREADS": threads_per_rank, RUNS_PER_GPU_VARIABLE: str(options.variants_per_gpu)}
    slots = [dict(shares) for _ in range(num_slots)]
    if gpus:
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        gpu_ids = [part.strip() for part in visible.split(",")] if visible else [str(index) for index in range(gpus)]
        for index, slot in enumerate(slots):
            first_gpu = index % gpu_groups * ranks  # Every GPU gets one run before any gets a second.
            slot["CUDA_VISIBLE_DEVICES"] = ",".join(gpu_ids[first_gpu : first_gpu + ranks])
    return slots


def _describe_problems(runs_by_problem: dict[str, list[str]], num_runs: int) -> str:
    """Return the error message for a sweep in which some runs cannot start: their count, and the first five problems.

    `runs_by_problem` maps each error message to the names of the runs that have it.
    """
    num_failed = sum(len(names) for names in runs_by_problem.values())
    lines = [f"{num_failed} of {num_runs} runs cannot start, so none was started."]
    for problem, names in list(runs_by_problem.items())[:MAX_PROBLEMS_SHOWN]:
        and_more = f" and {len(names) - 1} more" if len(names) > 1 else ""
        lines.append(f"variant {names[0]!r}{and_more}: {problem}")
    return "\n".join(lines)


def _check_config_may_be_replaced(file: Path, base_config: Path) -> None:
    """Raise `UserError` if a sweep must not overwrite the config `file`: it is `base_config`, or no sweep wrote it.

    A missing or empty file passes. A file that a sweep wrote is known by its `output_dir`, which names its own folder.
    """
    if not file.exists():
        return
    if file.samefile(base_config):
        raise UserError(f"config: the sweep would replace {file}. Copy it out of the sweep's folder.")
    if file.stat().st_size == 0:
        return
    output_dir = Path(str(yaml_text.read(file).get("output_dir")))
    if output_dir.name != file.parent.name:
        raise UserError(f"output_dir: this sweep did not write {file}, and would replace it. Choose another folder.")


def _checked_run(name: str, run: Run, specs: list[PhaseSpec], options: SweepConfig) -> SweepRun:
    """Check one training run of a sweep, and return its name, folder, training phases and whether any is unfinished.

    `specs` describes the run's phases. Raise `UserError` if the run would overwrite its inputs or a user's files, or if
    it does not suit the sweep's `options`, as when its sharding does not divide `gpus_per_variant`.
    """
    check_folders(run, specs)
    for spec in specs:
        check_ranks(spec.config, options.gpus_per_variant, "gpus_per_variant")
        check_vllm_can_share_a_gpu(spec.config.rollout.vllm, options.variants_per_gpu)
    if options.halving and not (specs[-1].eval_sets and specs[-1].config.eval.every):
        raise UserError("halving: the last phase is never evaluated. It needs held-out examples, and eval.every.")
    phases = [_phase_plan(spec, run) for spec in specs]
    return SweepRun(name=name, folder=run.folder.name, phases=phases, has_work=bool(unfinished_phases(specs)))


def _phase_plan(spec: PhaseSpec, run: Run) -> PhasePlan:
    """Return what a sweep's status table needs of a training phase: its name, steps, early stopping and best metric."""
    metric, minimize = spec.best_metric
    # A phase's own config.yaml names its phase, but runs as a run without phases, and so without a subfolder.
    name = (spec.config.phase or "") if run.has_phases else ""
    gate = spec.config.train.gate
    return PhasePlan(
        name=name,
        steps=spec.steps,
        has_gate=spec.has_gate,
        metric=metric,
        minimize=minimize,
        max_unmeasured_share=spec.config.eval.max_unmeasured_share,
        requires_gate=bool(gate and gate.required),
        callbacks=list(spec.config.callbacks_by_name),
    )
