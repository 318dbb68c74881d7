"""Checkpoints: a torch distributed checkpoint, beside a manifest with the loop's progress and checksums.

Format 1 names tensors `weights/NAME`, `adam/{exp_avg,exp_avg_sq,step}/NAME`, `reference/NAME` and
`teacher/NAME`, where NAME is a trained parameter of the stock model with peft's layers injected.
With full weights, `weights/` also has any frozen vision tower, so that the checkpoint can be a `model.path`.
Any other optimizer than the default has `optimizer/N/…` in place of `adam/…`: see update/optimizer.py.
The tensors of a second or later agent have `agent_N/` in front.
"""

import json
import warnings
import zlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch.distributed.checkpoint as dcp
from torch import Tensor

from oneloop.runtime import files, ranks
from oneloop.runtime.errors import UserError, brief

FORMAT = 1
MANIFEST = "checkpoint.json"


class Damaged(UserError):
    pass


def prefixed(prefix: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {f"{prefix}/{name}": tensor for name, tensor in tensors.items()}


def agent_prefix(agent: int) -> str:
    return f"agent_{agent}/" if agent else ""


def count_agents(folder: Path) -> int:
    return 1 + len({name.partition("/")[0] for name in tensor_names(folder) if name.startswith("agent_")})


def tensor_names(folder: Path) -> set[str]:
    return set(dcp.FileSystemReader(folder).read_metadata().state_dict_metadata)


def text_name(name: str) -> str:
    """A tensor's name without the wrapper that holds a vision tower. Checkpoints and adapters of either kind open."""
    return name.replace("language_model.", "")


def is_checkpoint(folder: Path) -> bool:
    return (folder / MANIFEST).exists() or (folder / ".metadata").exists()


def save(
    folder: Path,
    tensors: Mapping[str, object],
    progress: dict[str, Any],
    describe: Callable[[Path], None],
    group: ranks.ProcessGroup = None,
) -> None:
    """`describe` adds the files that make the folder usable as a `model.path`. Collective."""

    def write(draft: Path) -> None:
        dcp.save(dict(tensors), checkpoint_id=draft, process_group=group)
        ranks.on_rank0(lambda: describe(draft), group)
        names = ranks.on_rank0(
            lambda: sorted(str(p.relative_to(draft)) for p in draft.rglob("*") if p.is_file()), group
        )
        manifest = {"format": FORMAT, "progress": progress, "files": _checksums(draft, names, group)}
        manifest["checksum"] = zlib.crc32(json.dumps(progress).encode())
        ranks.on_rank0(lambda: (draft / MANIFEST).write_text(json.dumps(manifest, indent=1)), group)

    if ranks.is_rank0() and folder.exists():
        files.set_aside_additions(folder, file_names(folder))
    files.publish(folder, write, group, keeps_additions=False)


def check(folder: Path) -> dict[str, Any]:
    """The progress that an intact checkpoint holds. Collective, where there are ranks."""
    try:
        manifest = json.loads((folder / MANIFEST).read_text())
        is_newer = manifest["format"] > FORMAT
        if not is_newer and manifest["checksum"] != zlib.crc32(json.dumps(manifest["progress"]).encode()):
            raise ValueError("wrong checksum")
        expected = {} if is_newer else dict(manifest["files"])
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise Damaged(f"The checkpoint {folder} is damaged: {MANIFEST} is unreadable ({brief(error)}).") from None
    if is_newer:
        raise UserError(f"{folder} has format {manifest['format']}, and this oneloop reads up to {FORMAT}. Upgrade it.")
    for name, checksum in _checksums(folder, list(expected)).items():
        if checksum != expected[name]:
            raise Damaged(f"The checkpoint {folder} is damaged: {name} is missing or changed.")
    return manifest["progress"]


def file_names(folder: Path) -> set[str]:
    """The files and folders that were saved as this checkpoint. If its manifest is damaged, all that it holds."""
    try:
        return {MANIFEST, *(name.partition("/")[0] for name in json.loads((folder / MANIFEST).read_bytes())["files"])}
    except (OSError, ValueError, KeyError, TypeError):
        return {path.name for path in folder.iterdir()}


def load_tensors(folder: Path, tensors: Mapping[str, Any]) -> dict[str, Any]:
    """Fill `tensors` in place, whatever the world size that saved them. Other values are in the result. Collective."""
    stored = tensor_names(folder)
    keys = {name: name if name in stored else text_name(name) for name in tensors}
    if missing := [name for name, key in keys.items() if key not in stored]:
        raise UserError(f"The checkpoint {folder} holds no {min(missing)}.")
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        dcp.load(loaded := {key: tensors[name] for name, key in keys.items()}, checkpoint_id=folder)
    return {name: loaded[key] for name, key in keys.items()}


def _checksums(folder: Path, names: list[str], group: ranks.ProcessGroup = None) -> dict[str, int | None]:
    """Each rank reads some of the files."""
    own = [(name, crc(folder / name)) for name in names[ranks.rank() :: ranks.world_size()]]
    return dict(sorted(pair for part in ranks.all_gather(own, group) for pair in part))


def crc(path: Path) -> int | None:
    value = 0
    try:
        with path.open("rb") as file:
            while block := file.read(1 << 22):
                value = zlib.crc32(block, value)
    except FileNotFoundError:
        return None
    return value
