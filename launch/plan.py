"""Plan a sweep: check every variant as the trainer would, and divide the machine's GPUs and cores into slots."""

import os
from collections import Counter, defaultdict
from pathlib import Path

import torch

from oneloop.launch.state import VARIANT_CONFIG, PhasePlan, SweepPlan, Variant
from oneloop.launch.variants import Sweep, SweepConfig, format_value
from oneloop.plan.phase_spec import PhaseSpec
from oneloop.plan.prepare import check_ranks, prepare_run
from oneloop.plan.resume.ownership import check_folders, check_inputs, input_paths
from oneloop.plan.resume.phases_left import unfinished_phases
from oneloop.runtime import files
from oneloop.runtime.errors import UserError
from oneloop.settings import yaml_text
from oneloop.settings.load import Run, read_settings, resolve
from oneloop.settings.nested import flatten
from oneloop.settings.validate import PLUGIN_SECTIONS

MAX_PROBLEMS_SHOWN = 5

FlatConfig = dict[str, str]  # a config's values as text, by dotted key
ValueByVariant = dict[str, str]  # one key's values as text, by the variant's name


def make_plan(sweep: Sweep) -> SweepPlan:
    """Check each variant (training run) of a sweep, write its resolved config to its folder, and return the plan.

    The plan lists the variants, the settings in which they differ, and how they share the GPUs and cores. If any
    variant cannot run, this raises `UserError` and writes no config.
    """
    base_settings = read_settings(sweep.base_config())
    overrides_by_variant = sweep.variants()
    ranks = sweep.options.gpus_per_variant
    slots = make_slots(sweep.options, len(overrides_by_variant))

    runs: dict[str, Run] = {}
    variants: list[Variant] = []
    inputs_by_variant: dict[str, list[tuple[str, Path]]] = {}
    variants_by_problem: dict[str, list[str]] = defaultdict(list)
    for name, overrides in overrides_by_variant.items():
        try:
            runs[name] = resolve(base_settings, overrides, overrides["output_dir"])
            specs = prepare_run(runs[name])
            variants.append(_checked_variant(name, runs[name], specs, ranks))
            inputs_by_variant[name] = list(input_paths(specs))
            _check_config_may_be_replaced(runs[name].folder / VARIANT_CONFIG, sweep.base_config())
        except UserError as error:
            variants_by_problem[str(error)].append(name)
    # A variant may start from another variant's weights, unless that other variant is going to replace them.
    for name, inputs in inputs_by_variant.items():
        others = [variant for variant in variants if variant.has_work and variant.name != name]
        folders_being_written = [runs[other.name].folder / phase.name for other in others for phase in other.phases]
        try:
            check_inputs(inputs, folders_being_written)
        except UserError as error:
            variants_by_problem[str(error)].append(name)
    if variants_by_problem:
        raise UserError(_describe_problems(variants_by_problem, len(overrides_by_variant)))

    differing_settings = _differing_settings(runs)
    usual = _majority_values(differing_settings)
    for variant in variants:
        for key, values in differing_settings.items():
            if variant.name in values and values[variant.name] != usual.get(key):
                variant.differences[key] = values[variant.name]
    for run in runs.values():
        run.folder.mkdir(exist_ok=True)
        files.write_text(run.folder / VARIANT_CONFIG, yaml_text.dump(run.resolved()))
    return SweepPlan(variants=variants, usual=usual, ranks=ranks, slots=slots, working_directory=str(Path.cwd()))


def make_slots(options: SweepConfig, num_variants: int) -> list[dict[str, str]]:
    """Divide the visible GPUs and the cores among the runs of a sweep that will train at once.

    Return one dict of environment variables for each concurrent run: OMP_NUM_THREADS, and CUDA_VISIBLE_DEVICES if there
    are GPUs. Raise `UserError` if the options need more GPUs than are visible.
    """
    ranks = options.gpus_per_variant
    gpus = torch.cuda.device_count()
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    if 0 < gpus < ranks:
        raise UserError(f"gpus_per_variant: {ranks} is more than the {gpus} visible. Lower it, or show more GPUs.")
    if gpus and options.slots and options.slots * ranks > gpus:
        raise UserError(f"slots: {options.slots} need {options.slots * ranks} GPUs, and {gpus} are visible. Lower it.")
    slots_that_fit = max(1, (gpus or cores) // ranks)
    num_slots = min(num_variants, options.slots or slots_that_fit)
    threads_per_rank = os.environ.get("OMP_NUM_THREADS") or str(max(1, cores // (num_slots * ranks)))
    slots = [{"OMP_NUM_THREADS": threads_per_rank} for _ in range(num_slots)]
    if gpus:
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        gpu_ids = [part.strip() for part in visible.split(",")] if visible else [str(index) for index in range(gpus)]
        for index, slot in enumerate(slots):
            slot["CUDA_VISIBLE_DEVICES"] = ",".join(gpu_ids[index * ranks : (index + 1) * ranks])
    return slots


def _describe_problems(variants_by_problem: dict[str, list[str]], num_variants: int) -> str:
    """Return the error message for a sweep in which some runs cannot start: their count, and the first five problems.

    `variants_by_problem` maps each error message to the names of the runs that have it.
    """
    num_failed = sum(len(names) for names in variants_by_problem.values())
    lines = [f"{num_failed} of {num_variants} variants cannot run, so none was started."]
    for problem, names in list(variants_by_problem.items())[:MAX_PROBLEMS_SHOWN]:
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


def _checked_variant(name: str, run: Run, specs: list[PhaseSpec], ranks: int) -> Variant:
    """Check one training run of a sweep, and return its name, folder, training phases and whether any is unfinished.

    `specs` describes the run's phases. Raise `UserError` if the run would overwrite its inputs or a user's files, or if
    its sharding or tensor-parallel size does not divide `ranks`.
    """
    check_folders(run, specs)
    for spec in specs:
        check_ranks(spec.config, ranks, "gpus_per_variant")
    phases = [_phase_plan(spec, run) for spec in specs]
    return Variant(name=name, folder=run.folder.name, phases=phases, has_work=bool(unfinished_phases(specs)))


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


def _majority_values(settings: dict[str, ValueByVariant]) -> dict[str, str]:
    """Return, for each config key, the value that over half of a sweep's runs with that key share.

    `settings` is `{key: {run name: value}}`. A key is left out if it has no majority, or fewer than three runs.
    """
    majority = {}
    for key, values in settings.items():
        value, count = Counter(values.values()).most_common(1)[0]
        if len(values) > 2 and 2 * count > len(values):
            majority[key] = value
    return majority


def _differing_settings(runs: dict[str, Run]) -> dict[str, ValueByVariant]:
    """Return `{dotted key: {run name: value as text}}` for every config key in which these runs of a sweep differ.

    A training phase is compared among the runs that have it. A key gets the phase's name in front, unless it differs in
    the same way in all phases. `output_dir` is ignored, and `model.path` is compared only for the first phase.
    """
    configs_by_phase: dict[str, dict[str, FlatConfig]] = defaultdict(dict)
    for name, run in runs.items():
        for config in run.phases:
            settings = config.as_written()
            del settings["output_dir"]
            del settings["model"]["path"]
            flat_config = {key: format_value(value) for key, value in flatten(settings).items()}
            configs_by_phase[config.phase or ""][name] = flat_config

    values_by_key_and_phase: dict[str, dict[str, ValueByVariant]] = defaultdict(dict)
    for phase, configs in configs_by_phase.items():
        for key, values in _differences_in_phase(configs).items():
            values_by_key_and_phase[key][phase] = values

    differences = _differing_starts(runs)
    for key, values_by_phase in values_by_key_and_phase.items():
        first_values, *other_values = values_by_phase.values()
        differs_in_all_phases = len(values_by_phase) == len(configs_by_phase)
        if differs_in_all_phases and all(values == first_values for values in other_values):
            differences[key] = first_values
        else:
            for phase, values in values_by_phase.items():
                differences[f"{phase}.{key}"] = values
    return differences


def _differences_in_phase(configs: dict[str, FlatConfig]) -> dict[str, ValueByVariant]:
    """Given each sweep run's flat config of one training phase, return `{key: {run name: value}}` where they differ.

    A run that lacks a key gets "unset". But where the runs use different tasks or objectives, a key of that section is
    compared only among the runs that have it.
    """
    # Two objectives, or two tasks, have different keys. That says no more than that their names differ.
    sections_of_several_kinds = []
    for section in PLUGIN_SECTIONS:
        kinds = {config[f"{section}.name"] for config in configs.values()}
        if len(kinds) > 1:
            sections_of_several_kinds.append(section)

    differences = {}
    all_keys = dict.fromkeys(key for config in configs.values() for key in config)
    for key in all_keys:
        values = {name: config[key] for name, config in configs.items() if key in config}
        section = key.partition(".")[0]
        if len(values) < len(configs) and section not in sections_of_several_kinds:
            differences[key] = {name: values.get(name, "unset") for name in configs}
        elif len(set(values.values())) > 1:
            differences[key] = values
    return differences


def _differing_starts(runs: dict[str, Run]) -> dict[str, ValueByVariant]:
    """Return `{key: {run name: value}}` for the runs' first phase (`start_phase`) and first model (`model.path`).

    A key in which all runs agree is left out.
    """
    starts: dict[str, ValueByVariant] = {"start_phase": {}, "model.path": {}}
    for name, run in runs.items():
        first_phase = run.phases[0]
        starts["start_phase"][name] = first_phase.phase or ""
        starts["model.path"][name] = first_phase.as_written()["model"]["path"].removeprefix(f"{Path.cwd()}/")
    return {key: values for key, values in starts.items() if len(set(values.values())) > 1}
