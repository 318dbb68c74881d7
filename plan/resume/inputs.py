"""Checksums of what a config only names: data, frozen weights, a model's description and users' code."""

import dataclasses
import functools
import json
import zlib
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from oneloop.data.eval_sets import eval_prefix
from oneloop.data.prompts import reward_models
from oneloop.models.hf import folders
from oneloop.models.hf.model_spec import ModelSpec
from oneloop.models.hf.stored_weights import weight_files
from oneloop.plan.phase_spec import PhaseSpec
from oneloop.plan.resume.as_run import InputChecksums
from oneloop.plan.screening import UNIFORM_CHECKS
from oneloop.records import Example
from oneloop.runtime import checkpoint
from oneloop.runtime.image_files import ImageFile
from oneloop.settings import environment
from oneloop.settings.load import flatten

DESCRIPTION = (
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "chat_template.jinja",
)
OWN_EXAMPLES = {"train": "task (its training examples)", "eval": "task (its held-out examples)"}
SAMPLED_BLOCKS, BLOCK_BYTES = 64, 1 << 14
Checksums = dict[str, int]  # by config key


def of_phase(spec: PhaseSpec, start: ModelSpec | None) -> InputChecksums:
    """Without a `start`, no model is read."""
    spec.data_checksums = spec.data_checksums or _data_checksums(spec) | _processor_checksum(spec)
    spec.best_basis = spec.best_basis or _best_basis(spec)
    return InputChecksums(
        data=spec.data_checksums,
        weights=_weight_checksums(spec, start) if start else {},
        description=description_checksum(start) if start else 0,
        code=_code_checksums(spec),
        start=_start_checksum(Path(spec.config.model.path)),
        best_metric=spec.best_metric[0] if spec.eval_sets else "",
        best_basis=spec.best_basis,
        hidden=environment.fingerprints(spec.config, spec.config.hidden_keys()),
    )


def _data_checksums(spec: PhaseSpec) -> Checksums:
    """Of the rows as they were read, so another encoding, or an edit outside a slice, changes nothing."""
    if (contents := spec.task.contents_by_key()) is not None:
        return {f"task.{key}": _of_items(items) for key, items in contents.items()}

    def of(examples: Sequence[Example]) -> int:
        stride = 1 + len(examples) // UNIFORM_CHECKS if spec.task.uniform_prompts else 1
        return _of_items([len(examples)], _of_items(examples[number] for number in range(0, len(examples), stride)))

    held_out = {f"{OWN_EXAMPLES['eval']}.{name}".rstrip("."): of(own) for name, own in spec.eval_sets.items()}
    return {OWN_EXAMPLES["train"]: of(spec.train_examples)} | held_out


def _processor_checksum(spec: PhaseSpec) -> Checksums:
    return {"The model's image processor": _of_items(spec.model.processor_files.values())} if spec.images else {}


def _best_basis(spec: PhaseSpec) -> int:
    for name, examples in spec.eval_sets.items():
        if (metric := spec.best_metric[0].removeprefix(f"{eval_prefix(name)}/")) != spec.best_metric[0]:
            return _of_items([metric], _of_items(examples))
    return 0


def _start_checksum(path: Path) -> int:
    """Enough to tell a model that has moved from another, without reading all of its weights."""

    def sampled(file: Path) -> int:
        size, checksum = file.stat().st_size, 0
        with file.open("rb") as stream:
            for place in range(0, size, max(BLOCK_BYTES, size // SAMPLED_BLOCKS)):
                stream.seek(place)
                checksum = zlib.crc32(stream.read(BLOCK_BYTES), checksum)
        return checksum

    patterns = (*DESCRIPTION, checkpoint.MANIFEST, "*.safetensors", "*model*.bin", "agent_*/*.safetensors")
    files = [path] if path.is_file() else sorted(file for pattern in patterns for file in path.glob(pattern))
    return _of_items(sampled(file) for file in files if file.is_file())


def _weight_checksums(spec: PhaseSpec, start: ModelSpec) -> Checksums:
    """Of the weights that no checkpoint holds: the base under an adapter, a teacher, and reward models."""
    checksums: Checksums = {}

    def add(key: str, base: str | None, other_files: Sequence[Path] = ()) -> None:
        if base and start.is_for_dry_run:  # which compares the weights that are on disk, and downloads none
            base = str(folders.local_folder(base))
            if folders.awaits_weights(Path(base)):
                return
        checksums[key] = _of_files([*other_files, *(weight_files(base) if base else [])])

    if start.lora:
        add("model.path", start.base)
    if spec.teacher and spec.teacher.kind == "model":
        teacher = spec.teacher.model
        files = [teacher.checkpoint / checkpoint.MANIFEST] if teacher.checkpoint else []  # it has the others' checksums
        files += sorted(teacher.adapter.glob("adapter_model.*")) if teacher.adapter else []
        add("objective.teacher.path", teacher.base if teacher.lora or not teacher.checkpoint else None, files)
    for key, model in reward_models(spec.task).items():
        add(f"{key}.path", model.config.path)
    return checksums


def description_checksum(model: ModelSpec) -> int:
    found = [
        folders.local_folder(model.base),
        *([Path(model.name)] if model.lora and Path(model.name).is_dir() else []),
    ]
    return _of_files(
        [file for folder in dict.fromkeys(found) for name in DESCRIPTION if (file := folder / name).exists()]
    )


def _code_checksums(spec: PhaseSpec) -> Checksums:
    settings = flatten(spec.config.model_dump(mode="json"))
    settings |= {f"task.tools.{n}.function": tool.function for n, tool in enumerate(spec.config.task.tools)}
    files = {key: Path(value.rpartition(":")[0]) for key, value in settings.items() if is_code(key, value)}
    return {key: _of_files([file]) for key, file in files.items() if file.is_file()}


def is_code(key: str, value: Any) -> bool:
    names_code = key.endswith((".name", ".function", ".optimizer")) or key.startswith("task.environment")
    return names_code and ".py:" in str(value)


def _of_items(items: Iterable[Any], checksum: int = 0) -> int:
    for item in items:
        try:
            text = _ENCODER.encode(item)
        except (TypeError, ValueError):  # keys that are no text, or a cycle
            text = _ENCODER.encode([getattr(item, name, None) for name in ("prompt", "completion")])
        checksum = zlib.crc32(text.encode(), checksum)
    return checksum


def _plain(value: Any) -> Any:
    """The same in every process and every folder: no address, no order of a set, and no `origin`."""
    if dataclasses.is_dataclass(value):
        own = ((name, getattr(value, name, None)) for name in value.__dataclass_fields__ if name != "origin")
        return {name: item for name, item in own if item is not None}
    if isinstance(value, set | frozenset):
        return sorted(map(_ENCODER.encode, value))
    if isinstance(value, ImageFile):
        return value.digest.hex()
    if isinstance(value, bytes):
        return zlib.crc32(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    return str(value) if type(value).__module__ in ("decimal", "fractions", "datetime") else type(value).__name__


_ENCODER = json.JSONEncoder(default=_plain)


def _of_files(files: Sequence[Path]) -> int:
    with ThreadPoolExecutor(8) as pool:
        return _of_items(pool.map(lambda file: _of_file(file, file.stat().st_size, file.stat().st_ctime_ns), files))


@functools.cache  # phases, and a sweep's variants, share a base
def _of_file(file: Path, size: int, changed_at: int) -> int | None:
    return checkpoint.crc(file)
