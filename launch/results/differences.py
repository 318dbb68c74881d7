"""Find the config keys in which runs differ, for a sweep's status and for compare.py."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

from oneloop.launch.variants import format_value
from oneloop.settings.nested import Settings, flatten
from oneloop.settings.validate import PLUGIN_SECTIONS

FlatConfig = dict[str, str]  # a config's values as text, by dotted key
ValueByRun = dict[str, str]  # one key's values as text, by the run's name
PhasesByRun = Mapping[str, Sequence[Settings]]  # each phase's config as it is saved, by the run's name


def majority_values(settings: dict[str, ValueByRun]) -> dict[str, str]:
    """Return, for each config key, the value that over half of a sweep's runs with that key share.

    `settings` is `{key: {run name: value}}`. A key is left out if it has no majority, or fewer than three runs.
    """
    majority = {}
    for key, values in settings.items():
        value, count = Counter(values.values()).most_common(1)[0]
        if len(values) > 2 and 2 * count > len(values):
            majority[key] = value
    return majority


def differing_settings(runs: PhasesByRun) -> dict[str, ValueByRun]:
    """Return `{dotted key: {run name: value as text}}` for every config key in which these runs differ.

    A training phase is compared among the runs that have it. A key gets the phase's name in front, unless it differs in
    the same way in all phases. `output_dir` is ignored, and `model.path` is compared only for the first phase.
    """
    configs_by_phase: dict[str, dict[str, FlatConfig]] = defaultdict(dict)
    for name, phases in runs.items():
        for settings in phases:
            flat_config = {key: format_value(value) for key, value in flatten(settings).items()}
            del flat_config["output_dir"], flat_config["model.path"]
            configs_by_phase[settings["phase"] or ""][name] = flat_config

    values_by_key_and_phase: dict[str, dict[str, ValueByRun]] = defaultdict(dict)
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


def _differences_in_phase(configs: dict[str, FlatConfig]) -> dict[str, ValueByRun]:
    """Given each run's flat config of one training phase, return `{key: {run name: value}}` where they differ.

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


def _differing_starts(runs: PhasesByRun) -> dict[str, ValueByRun]:
    """Return `{key: {run name: value}}` for the runs' first phase (`start_phase`) and first model (`model.path`).

    A key in which all runs agree is left out.
    """
    starts: dict[str, ValueByRun] = {"start_phase": {}, "model.path": {}}
    for name, (first_phase, *_) in runs.items():
        starts["start_phase"][name] = first_phase["phase"] or ""
        starts["model.path"][name] = first_phase["model"]["path"].removeprefix(f"{Path.cwd()}/")
    return {key: values for key, values in starts.items() if len(set(values.values())) > 1}
