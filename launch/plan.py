"""Check every variant as the trainer would, and divide the machine into slots."""

import os
from collections import Counter, defaultdict
from pathlib import Path

import torch

from oneloop.launch.state import VARIANT_CONFIG, PhasePlan, SweepPlan, Variant
from oneloop.launch.variants import Sweep, SweepConfig, show
from oneloop.plan.phase_spec import PhaseSpec
from oneloop.plan.prepare import check_ranks, prepare_run
from oneloop.plan.resume.ownership import check_folders, check_inputs, inputs_of
from oneloop.plan.resume.phases_left import unfinished
from oneloop.runtime import files
from oneloop.runtime.errors import UserError
from oneloop.settings import yaml_text
from oneloop.settings.load import Run, flatten, read_settings, resolve
from oneloop.settings.validate import PLUGGED

MAX_PROBLEMS = 5


def make_plan(sweep: Sweep) -> SweepPlan:
    """Writes each variant's config, once all have passed."""
    settings, overrides, ranks = read_settings(sweep.base_config()), sweep.variants(), sweep.options.gpus_per_variant
    slots = make_slots(sweep.options, len(overrides))
    runs: dict[str, Run] = {}
    variants, inputs = list[Variant](), dict[str, list[tuple[str, Path]]]()
    problems: dict[str, list[str]] = defaultdict(list)
    for name, own in overrides.items():
        try:
            runs[name] = resolve(settings, own, own["output_dir"])
            specs = prepare_run(runs[name])
            variants.append(_check(name, runs[name], specs, ranks))
            inputs[name] = list(inputs_of(specs))
            _check_variant_config(runs[name].folder / VARIANT_CONFIG, sweep.base_config())
        except UserError as error:
            problems[str(error)].append(name)
    # A variant may start from another variant's weights, unless that one is going to replace them.
    busy = [(v.name, runs[v.name].folder / phase.name) for v in variants if v.has_work for phase in v.phases]
    for name, own_inputs in inputs.items():
        try:
            check_inputs(own_inputs, [folder for owner, folder in busy if owner != name])
        except UserError as error:
            problems[str(error)].append(name)
    if problems:
        lines = [
            f"variant {names[0]!r}{f' and {len(names) - 1} more' if names[1:] else ''}: {problem}"
            for problem, names in list(problems.items())[:MAX_PROBLEMS]
        ]
        count = sum(map(len, problems.values()))
        raise UserError("\n".join([f"{count} of {len(overrides)} variants cannot run, so none was started.", *lines]))

    usual = {}
    for key, column in _differences(runs).items():
        value, count = Counter(column.values()).most_common(1)[0]
        if 2 * count > len(column) > 2:
            usual[key] = value
        for variant in variants:
            if variant.name in column and column[variant.name] != usual.get(key):
                variant.differences[key] = column[variant.name]
    for run in runs.values():
        run.folder.mkdir(exist_ok=True)
        files.write_text(run.folder / VARIANT_CONFIG, yaml_text.dump(run.resolved()))
    return SweepPlan(variants=variants, usual=usual, ranks=ranks, slots=slots, working_directory=str(Path.cwd()))


def make_slots(options: SweepConfig, variants: int) -> list[dict[str, str]]:
    """The environment of each slot: its own GPUs from among the caller's, and its share of the cores."""
    ranks, gpus = options.gpus_per_variant, torch.cuda.device_count()
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    if 0 < gpus < ranks:
        raise UserError(f"gpus_per_variant: {ranks} is more than the {gpus} visible. Lower it, or show more GPUs.")
    if gpus and options.slots and options.slots * ranks > gpus:
        raise UserError(f"slots: {options.slots} need {options.slots * ranks} GPUs, and {gpus} are visible. Lower it.")
    count = min(variants, options.slots or max(1, (gpus or cores) // ranks))
    threads = {"OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS") or str(max(1, cores // (count * ranks)))}
    if not gpus:
        return [threads] * count
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    ids = [part.strip() for part in visible.split(",")] if visible else [str(index) for index in range(gpus)]
    return [threads | {"CUDA_VISIBLE_DEVICES": ",".join(ids[n * ranks : (n + 1) * ranks])} for n in range(count)]


def _check_variant_config(file: Path, base_config: Path) -> None:
    """The sweep writes this file, and what it wrote there earlier names the variant's folder."""
    if not file.exists():
        return
    if file.samefile(base_config):
        raise UserError(f"config: the sweep would replace {file}. Copy it out of the sweep's folder.")
    if file.stat().st_size and Path(str(yaml_text.read(file).get("output_dir"))).name != file.parent.name:
        raise UserError(f"output_dir: this sweep did not write {file}, and would replace it. Choose another folder.")


def _check(name: str, run: Run, specs: list[PhaseSpec], ranks: int) -> Variant:
    check_folders(run, specs)
    for spec in specs:
        check_ranks(spec.config, ranks, "gpus_per_variant")
    phases = [_phase_plan(spec, run) for spec in specs]
    return Variant(name=name, folder=run.folder.name, phases=phases, has_work=bool(unfinished(specs)))


def _phase_plan(spec: PhaseSpec, run: Run) -> PhasePlan:
    metric, minimize = spec.best_metric
    name = (spec.config.phase or "") if run.has_phases else ""  # one phase's config.yaml runs without a subfolder
    gate = spec.config.train.gate
    return PhasePlan(
        name=name,
        steps=spec.steps,
        has_gate=spec.has_gate,
        metric=metric,
        minimize=minimize,
        max_unmeasured_share=spec.config.eval.max_unmeasured_share,
        requires_gate=bool(gate and gate.required),
    )


def _differences(runs: dict[str, Run]) -> dict[str, dict[str, str]]:
    """Values by key and variant, for the resolved keys that differ. A phase is compared among those that run it."""
    phases: dict[str, dict[str, dict[str, str]]] = defaultdict(dict)
    for name, run in runs.items():
        for config in run.phases:
            own = config.as_written()
            del own["output_dir"], own["model"]["path"]
            phases[config.phase or ""][name] = {key: show(value) for key, value in flatten(own).items()}

    by_key: dict[str, dict[str, dict[str, str]]] = defaultdict(dict)
    for phase, members in phases.items():
        # Two objectives have different keys, which says no more than that their names differ.
        renamed = [section for section in PLUGGED if len({own[f"{section}.name"] for own in members.values()}) > 1]
        for key in dict.fromkeys(key for own in members.values() for key in own):
            column = {name: own[key] for name, own in members.items() if key in own}
            is_partial = len(column) < len(members) and key.partition(".")[0] not in renamed
            if len(set(column.values())) > 1 or is_partial:
                by_key[key][phase] = {name: column.get(name, "unset") for name in (members if is_partial else column)}

    starts = {
        "start_phase": {name: run.phases[0].phase or "" for name, run in runs.items()},
        "model.path": {
            name: run.phases[0].as_written()["model"]["path"].removeprefix(f"{Path.cwd()}/")
            for name, run in runs.items()
        },
    }
    found = {key: column for key, column in starts.items() if len(set(column.values())) > 1}
    for key, columns in by_key.items():
        first, *others = columns.values()
        if len(columns) == len(phases) and all(column == first for column in others):
            found[key] = first
        else:
            found |= {f"{phase}.{key}": column for phase, column in columns.items()}
    return found
