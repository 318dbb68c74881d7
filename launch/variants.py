"""The sweep file: its keys, and the variants that it spells out."""

import itertools
import json
import math
import re
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, PositiveInt

from oneloop.runtime.errors import UserError, nearest
from oneloop.settings import environment, paths, secrets, yaml_text
from oneloop.settings.fields import Section, Text
from oneloop.settings.load import Settings, merge, parse_overrides
from oneloop.settings.validate import PLUGGED, validate

MAX_VARIANTS = 1000
ON_THE_COMMAND_LINE = ("output_dir", "gpus_per_variant", "slots")  # every other key there goes to the variants
PLAIN_NAME = re.compile(r"(?!sweep\.|pids\.)\w[\w=,.+-]{0,99}", re.ASCII)  # the sweep's own files take the two prefixes
LENGTH_KEYS = {("train", "steps"), ("train", "epochs")}

Leaves = dict[tuple[str, ...], Any]


class SweepConfig(Section):
    config: Text
    """The run config that every variant changes."""
    output_dir: Text
    """Holds a run folder per variant. Unset: `runs/sweeps/` and the file's name."""
    gpus_per_variant: PositiveInt = 1
    """Ranks of each variant. Without a GPU they are CPU processes."""
    slots: PositiveInt | None = None
    """Variants that run at once. Unset: as many as the GPUs, or else the cores, allow."""
    overrides: dict[str, Any] = Field(default_factory=dict)
    """Settings for every variant."""
    variants: dict[str, dict[str, Any] | None] = Field(default_factory=dict)
    """Settings by the variant's name."""
    grid: dict[str, Annotated[list[Any], Field(min_length=1)]] = Field(default_factory=dict)
    """Values by dotted key. Each combination is a variant, for each of `variants`."""


class Sweep:
    def __init__(self, path: Path, arguments: Sequence[str] = ()) -> None:
        self._command_line = parse_overrides(arguments)
        own = {key: self._command_line.pop(key) for key in ON_THE_COMMAND_LINE if key in self._command_line}
        # The checked copy loses the folder that each string came from, which relative paths need.
        self._settings: Settings = {"output_dir": f"runs/sweeps/{path.stem}"} | yaml_text.read(path) | own
        secrets.register_secrets(self._settings)
        for key in ("config", *ON_THE_COMMAND_LINE):
            if key in self._settings:
                self._settings[key] = environment.expand(self._settings[key], (key,))
        if unknown := [key for key in self._settings if key not in SweepConfig.model_fields]:
            raise UserError(
                f"{unknown[0]}: not a key of a sweep file. {nearest(unknown[0], SweepConfig.model_fields)}\n"
                "A run's settings go under `overrides`, `variants` or `grid`."
            )
        self.options = validate(SweepConfig, self._settings)
        self.folder = Path(paths.absolute(self.options.output_dir))

    def base_config(self) -> Path:
        try:
            return Path(paths.require(self._settings["config"]))
        except ValueError as error:
            raise UserError(f"config: {error}.") from None

    def variants(self) -> dict[str, Settings]:
        """Each variant's overrides, nested, with its `output_dir`."""
        named, grid = self._settings.get("variants", {}), self._settings.get("grid", {})
        if not named and not grid:
            raise UserError("variants: a sweep needs `variants`, a `grid`, or both.")
        if not all(name.strip() for name in named):
            raise UserError("variants: a name cannot be empty.")
        if (count := max(1, len(named)) * math.prod(map(len, grid.values()))) > MAX_VARIANTS:
            raise UserError(f"grid: this makes {count:,} variants, and the limit is {MAX_VARIANTS:,}. Split the sweep.")

        found: dict[str, Settings] = {}
        folders = set()
        for (stem, own), *values in itertools.product((named or {"": None}).items(), *grid.values()):
            point = dict(zip(grid, values, strict=True))
            name = ",".join(filter(None, [stem, *(f"{key}={_label(key, value)}" for key, value in point.items())]))
            settings: Settings = {}
            for layer in (self._settings.get("overrides", {}), own or {}, point, self._command_line):
                settings = _combine(settings, _undot(layer))
            if reserved := [key for key in ("output_dir", "extends") if key in settings]:
                raise UserError(f"variant {name!r}: cannot set {reserved[0]}. The sweep's own keys decide that.")
            if (folder := folder_name(name)).casefold() in folders:
                raise UserError(f"variants: two are named {name!r}, if case is ignored. Remove or rename one.")
            folders.add(folder.casefold())
            found[name] = settings | {"output_dir": str(self.folder / folder)}
        return found


def folder_name(name: str) -> str:
    """A plain name as it is. Any other is cut down to plain characters, and kept apart by its checksum."""
    if PLAIN_NAME.fullmatch(name):
        return name
    words = "-".join(re.findall(r"[A-Za-z0-9_]+", name))[:80] or "variant"
    return f"{words}-{zlib.crc32(name.encode(errors='backslashreplace')):08x}"


def show(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, separators=(",", ":"), default=str)


def _label(key: str, value: Any) -> str:
    """A grid's value in a variant's name. Another secret makes another variant, as any other value does."""
    is_plain = secrets.without_secrets({key: value}) == {key: value}
    return show(value) if is_plain else f"secret-{secrets.fingerprint(show(value))}"


def _combine(earlier: Settings, later: Settings) -> Settings:
    """Later wins, also where it sets for all phases a key that was set earlier for one."""
    general = _leaves(later)
    earlier = _nested({path: value for path, value in _leaves(earlier).items() if not _displaced(path, general)})
    for section in PLUGGED:  # keys without a name are meant for whichever task or objective the variant takes
        if (section, "name") in general and isinstance(earlier.get(section), dict):
            earlier[section] = {"name": general[section, "name"]} | earlier[section]
    return merge(earlier, later)


def _displaced(path: tuple[str, ...], later: Leaves) -> bool:
    """Whether `path` is a key of one phase, and gives way to a later one for that phase or for all."""
    if path[0] != "phases" or not (key := path[2:]):
        return False
    for other, value in later.items():
        other_key = other[2:] if other[:2] == path[:2] else other
        if (value != {} and _overlap(key, other_key)) or (value and {key, other_key} == LENGTH_KEYS):
            return True
    return False


def _overlap(one: tuple[str, ...], other: tuple[str, ...]) -> bool:
    """Whether they are the same key, or one lies inside the other."""
    return one[: len(other)] == other[: len(one)]


def _undot(layer: Settings) -> Settings:
    """Only the outermost keys are split, since deeper ones may be names of files or columns."""
    leaves: Leaves = {}
    for (first, *rest), value in _leaves(layer).items():
        path = (*first.split("."), *rest)
        if any(_overlap(path, other) for other in leaves):
            raise UserError(f"{'.'.join(path)}: set twice in one variant, by a dotted and a nested key. Remove one.")
        leaves[path] = value
    return _nested(leaves)


def _leaves(settings: Settings, above: tuple[str, ...] = ()) -> Leaves:
    leaves: Leaves = {}
    for key, value in settings.items():
        leaves |= _leaves(value, (*above, key)) if isinstance(value, dict) and value else {(*above, key): value}
    return leaves


def _nested(leaves: Leaves) -> Settings:
    settings: Settings = {}
    for (*above, key), value in leaves.items():
        section = settings
        for part in above:
            section = section.setdefault(part, {})
        section[key] = value
    return settings
