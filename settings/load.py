"""Merge `extends`, the file, the phase and the command line, later over earlier."""

import argparse
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NoReturn

from oneloop.runtime.errors import UserError, nearest
from oneloop.settings import environment, paths, secrets, yaml_text
from oneloop.settings.schema import Config
from oneloop.settings.validate import PLUGGED, build_config, section_name, section_schema

Settings = dict[str, Any]
PHASE_NAME = re.compile(r"\w[\w-]*")
RESERVED_NAMES = ("final", "best", "checkpoints", "rollouts", "tensorboard")


class ArgumentParser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        """It repeats the arguments that it does not know, and one may be a secret."""
        super().error(secrets.without_secrets(message))


@dataclass
class Run:
    """The phases that will run, in order. Each is complete, and names its own folder."""

    folder: Path
    phases: list[Config]
    has_phases: bool
    config_file: Path | None = field(default=None, compare=False)  # that it was read from

    def resolved(self) -> Settings:
        """Settings that reproduce the run, given its secrets. Sections that all phases agree on stand at the top."""
        dumps = [phase.as_written() for phase in self.phases]
        if not self.has_phases:
            return dumps[0]
        names = [dump.pop("phase") for dump in dumps]
        folder, start_model = dumps[0]["output_dir"].removesuffix(f"/{names[0]}"), dumps[0]["model"]["path"]
        for dump in dumps:
            del dump["output_dir"], dump["model"]["path"]
        common = {key: value for key, value in dumps[0].items() if all(dump[key] == value for dump in dumps)}
        phases = [
            {"name": name} | {key: value for key, value in dump.items() if key not in common}
            for name, dump in zip(names, dumps, strict=True)
        ]
        model = {"path": start_model} | common.get("model", {})
        return {"output_dir": folder} | common | {"model": model, "phases": phases}


def load_run(path: str | Path, overrides: Sequence[str] = (), only_one_phase: bool = False) -> Run:
    """With `only_one_phase`, that is the `start_phase` of the overrides, else the last, on `model.path` itself."""
    if not Path(path).exists() and Path(path).parts[:1] == ("configs",) and (paths.ROOT / path).exists():
        path = paths.ROOT / path  # a recipe that ships, named from outside the checkout
    settings, changes, folder = read_settings(Path(path)), parse_overrides(overrides), f"runs/{Path(path).stem}"
    run = resolve(settings, changes, folder)
    if only_one_phase:
        run = resolve(settings, {"start_phase": run.phases[-1].phase} | changes, folder)
        del run.phases[1:]
    run.config_file = Path(path)
    return run


def resolve(settings: Settings, overrides: Settings, default_folder: str) -> Run:
    """`overrides` are nested settings with the rank of the command line."""
    settings, overrides = {"output_dir": default_folder} | settings, dict(overrides)
    secrets.register_secrets(settings)
    secrets.register_secrets(overrides)
    start = environment.expand(overrides.pop("start_phase", settings.pop("start_phase", None)), ("start_phase",))
    phases = settings.pop("phases", None) or []
    per_phase = overrides.pop("phases", {})
    if not isinstance(per_phase, dict):
        phases, per_phase = per_phase or [], {}
    names = _phase_names(phases)
    for key, name in [*(("phases", name) for name in per_phase), *([("start_phase", start)] if start else [])]:
        if name not in names:
            raise UserError(f"{key}: there is no phase '{name}'. {nearest(str(name), names)}")
    if not phases:
        config = build_config(_despite_a_deleted_start(merge(settings, overrides), ""))
        config.output_dir = paths.absolute(config.output_dir)
        return Run(Path(config.output_dir), [config], has_phases=False)

    own = {name: {k: v for k, v in phase.items() if k != "name"} for name, phase in zip(names, phases, strict=True)}
    merged = {name: merge(settings, phase) for name, phase in own.items()}
    configs: list[Config] = []
    for name in names[names.index(start) if start else 0 :]:
        if not isinstance(special := per_phase.get(name, {}), dict):
            raise UserError(f"phases.{name}: give phases.{name}.KEY=VALUE.")
        _check_phase_keys(name, merge(own[name], special), is_first=not configs)
        phase = merge(merge(merged[name], _applicable(overrides, name, merged)), special)
        try:
            config = build_config(_despite_a_deleted_start(phase, start or names[0]) | {"phase": name})
        except UserError as error:
            raise UserError(f"in phase {name}: {error}") from None
        config.output_dir = str(Path(paths.absolute(config.output_dir), name))
        if configs:
            configs[-1].checkpoint.save_final = True
            config.model.path = str(Path(configs[-1].output_dir, "final"))
            config._references.pop(("model", "path"), None)
            if ("output_dir",) in config._references:
                config._references["model", "path"] = config._references["output_dir",]
        configs.append(config)
    return Run(Path(configs[0].output_dir).parent, configs, has_phases=True)


def read_settings(path: Path, children: tuple[Path, ...] = ()) -> Settings:
    """A file's settings over those of the file that it extends."""
    if path.resolve() in children:
        raise UserError(f"extends: {path} extends itself.")
    settings = yaml_text.read(path)
    secrets.register_secrets(settings)
    parent = environment.expand(settings.pop("extends", None), ("extends",))
    if parent is None:
        return settings
    found = paths.find(parent) if isinstance(parent, str) else None
    if found is None:
        raise UserError(f"extends: '{parent}' is not in the working directory or beside {path}.")
    inherited = read_settings(Path(found), (*children, path.resolve()))
    if isinstance(changes := settings.get("phases"), dict):  # by name: change some of the inherited phases
        phases = inherited.get("phases") or []
        names = _phase_names(phases)
        for name, change in changes.items():
            if name not in names or not isinstance(change, dict):
                raise UserError(f"phases.{name}: must hold settings of an inherited phase. {nearest(name, names)}")
        settings["phases"] = [merge(phase, changes.get(phase["name"], {})) for phase in phases]
    return merge(inherited, settings)


def parse_overrides(overrides: Sequence[str]) -> Settings:
    """`dotted.key=value` arguments as nested settings. Values are YAML."""
    settings: Settings = {}
    for override in overrides:
        key, equals, text = override.partition("=")
        if not equals or not all(key.split(".")):
            secrets.register_secrets(override)
            raise UserError(f"'{override}' is not of the form dotted.key=value.")
        if key == "extends":
            raise UserError("extends: belongs in a file, not on the command line.")
        if key.startswith("phases.") and isinstance(settings.get("phases"), list):
            raise UserError(f"{key}: it would replace the list in phases=[...]. Put it into that list.")
        value = text if key == "output_dir" else yaml_text.parse(text, f"The value of {key}")
        for part in reversed(key.split(".")):
            value = {part: value}
        settings = _overlay(settings, value)
    secrets.register_secrets(settings)
    return settings


def flatten(settings: Settings, prefix: str = "") -> Settings:
    """Nested settings by dotted key."""
    flat: Settings = {}
    for key, value in settings.items():
        flat |= flatten(value, f"{prefix}{key}.") if isinstance(value, dict) and value else {prefix + key: value}
    return flat


def merge(earlier: Settings, later: Settings) -> Settings:
    """Key by key. A new task or objective name starts its section afresh; `steps` and `epochs` displace each other."""
    earlier = dict(earlier)
    for section in PLUGGED:
        old, new = earlier.get(section), later.get(section)
        if isinstance(old, dict) and isinstance(new, dict) and section_name(section, old):
            if "name" in new and section_name(section, new) != section_name(section, old):
                del earlier[section]
    old, new = earlier.get("train"), later.get("train")
    if isinstance(old, dict) and isinstance(new, dict) and (new.get("steps") or new.get("epochs")):
        earlier["train"] = {key: value for key, value in old.items() if key not in ("steps", "epochs")}
    return _overlay(earlier, later)


def _despite_a_deleted_start(settings: Settings, first_phase: str) -> Settings:
    """`model.path` need not exist once the first phase has saved. See plan/resume/start.py."""
    model = settings.get("model")
    if not (isinstance(model, dict) and isinstance(model.get("path"), str)):
        return settings
    output_dir = environment.expand(str(settings["output_dir"]), ("output_dir",))
    folder = Path(paths.absolute(output_dir), first_phase)
    has_saved = any(folder.glob("checkpoints/step-*")) or any(folder.glob("final"))
    if has_saved and not paths.find(environment.expand(model["path"], ("model", "path"))):
        return settings | {"model": model | {"path": paths.Gone(model["path"])}}
    return settings


def _overlay(earlier: Any, later: Any) -> Any:
    if isinstance(earlier, dict) and isinstance(later, dict):
        return earlier | {key: _overlay(earlier.get(key), value) for key, value in later.items()}
    if isinstance(earlier, list) and isinstance(later, dict) and later:  # as in task.tools.0.args.token=VALUE
        items = {str(number): item for number, item in enumerate(earlier)}
        if later.keys() <= items.keys():
            return list(_overlay(items, later).values())
    return later


def _phase_names(phases: Any) -> list[str]:
    if not isinstance(phases, list) or not all(isinstance(phase, dict) for phase in phases):
        raise UserError("phases: must be a list of settings, each with a name.")
    names = [phase.get("name") for phase in phases]
    for name in names:
        if not isinstance(name, str) or not PHASE_NAME.fullmatch(name) or name in RESERVED_NAMES:
            raise UserError(
                f"phases: {name!r} cannot name a phase. Use letters, digits, _ and -, and none of {RESERVED_NAMES}."
            )
        if names.count(name) > 1:
            raise UserError(f"phases: two are named '{name}'.")
    return [str(name) for name in names]


def _check_phase_keys(name: str, phase: Settings, is_first: bool) -> None:
    if "output_dir" in phase:
        raise UserError(f"phases.{name}.output_dir: a phase's folder is always output_dir/{name}.")
    if not is_first and "model.path" in flatten(phase):
        raise UserError(
            f"phases.{name}.model.path: a phase goes on from the one before it. To start here, set start_phase={name}."
        )


def _applicable(overrides: Settings, name: str, phases: dict[str, Settings]) -> Settings:
    """`objective.kl_beta=0.01` passes over an SFT phase, provided that some other phase has that key."""
    overrides = dict(overrides)
    for section in PLUGGED:
        keys = overrides.get(section)
        if isinstance(keys, dict) and "name" not in keys:
            known = {n: section_schema(section, phase.get(section, {})).model_fields for n, phase in phases.items()}
            overrides[section] = {
                key: value
                for key, value in keys.items()
                if key in known[name] or not any(key in fields for fields in known.values())
            }
    return overrides
