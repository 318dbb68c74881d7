"""What is wrong with a model's folder, as far as its file names and the headers of its weight files tell."""

import contextlib
import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from huggingface_hub import try_to_load_from_cache
from safetensors import SafetensorError, safe_open
from transformers.utils import cached_file

from oneloop.models import lora
from oneloop.models.hf import layout
from oneloop.runtime import ranks
from oneloop.runtime.progress import BEST_SCORE

WEIGHTS = ("model.safetensors", "pytorch_model.bin")  # or shards, which NAME.index.json lists
ADAPTER_WEIGHTS = (lora.WEIGHTS_FILE, "adapter_model.bin")
TOKENIZERS = ("tokenizer.json", "*.model", "vocab.json", "vocab.txt", "tekken.json", "*.tiktoken")
OTHER_FORMS = {
    "*.gguf": "GGUF, which cannot be trained. Use the model that it was converted from",
    "model_world_size_*_rank_*.pt": "verl's shards. Merge them with `python -m verl.model_merger`",
    "zero_to_fp32.py": "DeepSpeed's shards. Merge them with the zero_to_fp32.py beside them",
    "*.distcp": "FSDP's shards. Merge them with `accelerate merge-weights`",
    "consolidated*": "weights in Meta's or Mistral's own layout. Use the version for transformers",
}
WRAPPERS = {
    r"_orig_mod\.": "torch.compile",
    r"^module\.": "DistributedDataParallel",
    r"^base_model\.model\.|\.base_layer\.": "peft",
    r"_(checkpoint|fsdp)_wrapped_module\.": "FSDP",
}
LFS = "is a Git LFS pointer, and not the file itself. Run `git lfs pull` there."
INSIDE = ("final", "best", "*/final", "snapshots/*", "checkpoint-*", "*", "*/*/huggingface")


def with_indexes(names: Iterable[str] = WEIGHTS) -> list[str]:
    """The names of the files that may hold the weights or list their shards, in the order that they are looked for."""
    return [f"{name}{index}" for name in names for index in ("", ".index.json")]


def shard_names(index: Path) -> list[str]:
    return sorted(set(json.loads(index.read_bytes())["weight_map"].values()))


def no_model(path: Path) -> str:
    """Of a path that has neither a config.json nor an adapter's config."""
    if path.is_file():
        form = next((form for pattern, form in OTHER_FORMS.items() if path.match(pattern)), None)
        return f"{path} is {form}." if form else f"{path} is a file. Name the model's folder."
    if (path / "config.json").is_symlink():
        return f"the files of {path} are links that lead nowhere. Copy a hub snapshot with `cp -L`."
    configs = (file for pattern in INSIDE for file in _newest_first(path.glob(f"{pattern}/*config.json")))
    inside = next((file.parent for file in configs if file.name in ("config.json", "adapter_config.json")), None)
    if (form := _other_form(path)) and (not inside or any(path.glob("*.pt"))):
        return f"{path} holds {form}."
    return f"{path} holds no model: it has no config.json." + (f" Did you mean {inside}?" if inside else "")


def weights_problem(folder: Path, skeleton: Any, names: tuple[str, ...] = WEIGHTS) -> str | None:
    is_adapter, own_name = names is ADAPTER_WEIGHTS, getattr(skeleton.config, "transformers_weights", None)
    names = (own_name,) if own_name and not is_adapter else names
    listed = (folder / name for name in with_indexes(names))
    if not (first := next((file for file in listed if file.exists()), None)):
        others = ", ".join(sorted(file.name for file in folder.glob("*.safetensors")))
        what = f"{others:.200}, but" if others else "no weights: there is"
        return f"{folder} holds {_other_form(folder) or f'{what} no {names[0]}, nor an index of shards'}."
    try:
        files = shard_names(first) if first.suffix == ".json" else [first.name]
    except (ValueError, KeyError) as error:
        return f"{first} does not list the shards ({error})."
    shapes: dict[str, list[int]] = {}
    for file in (folder / name for name in files):
        if not file.exists():
            return f"{file} is missing, though {first.name} lists it. Copy or download the model again."
        if not file.stat().st_size:
            ranks.print0_once(f"warning: {file} is empty. That will do for --dry-run, but not to train.")
            continue
        if is_lfs_pointer(file):
            return f"{file} {LFS}"
        if file.suffix == ".safetensors":
            try:
                shapes |= _shapes(file)
            except SafetensorError as error:
                return f"{file} is damaged or cut short ({error}). Copy or download it again."
    return (_adapter_mismatch if is_adapter else _mismatch)(folder, shapes, skeleton) if shapes else None


def awaits_weights(folder: Path) -> bool:
    """Whether some weight files have yet to be downloaded. Weights in a wrong form are for `weights_problem`."""
    files = [*folder.glob("*.safetensors"), *folder.glob("pytorch_model*.bin")]
    if not files:
        return not _other_form(folder)
    index = next(filter(Path.exists, (folder / f"{name}.index.json" for name in WEIGHTS)), None)
    if index:
        with contextlib.suppress(ValueError, KeyError):  # `weights_problem` names a damaged index
            files = [folder / shard for shard in shard_names(index)]
    return any(not file.exists() or not file.stat().st_size or is_lfs_pointer(file) for file in files)


def awaits_tokenizer(folder: Path) -> bool:
    """Whether the tokenizer's files have yet to be downloaded."""
    files = tokenizer_files(folder)
    return not files or any(map(is_lfs_pointer, files))


def local_folder(model: str) -> Path:
    """The model's folder. For a hub name, that is its snapshot in the cache, with whatever has been downloaded."""
    if Path(model).is_dir():
        return Path(model)
    cached = try_to_load_from_cache(model, "config.json")
    return Path(cached if isinstance(cached, str) else cached_file(model, "config.json")).parent


def whole_model_file(folder: Path) -> str | None:
    return next((name for name in with_indexes() if (folder / name).exists()), None)


def stored_shapes(folder: Path) -> dict[str, list[int]]:
    """Of the safetensors files that can be read. `weights_problem` names the others."""
    shapes: dict[str, list[int]] = {}
    for file in folder.glob("*.safetensors"):
        with contextlib.suppress(SafetensorError, OSError):
            shapes |= _shapes(file)
    return shapes


def _shapes(file: Path) -> dict[str, list[int]]:
    with safe_open(file, "pt") as tensors:
        return {name: tensors.get_slice(name).get_shape() for name in tensors.keys()}  # noqa: SIM118


def export_damage(folder: Path, chat_template: Any) -> str | None:
    """The first file of one of our exports that is missing or cut short. A user's own edits are no damage."""
    for own in sorted(folder.glob("agent_*")) or [folder]:
        if not (any(own.glob("*.safetensors")) and any(own.glob("*config.json"))):
            return f"{own} is missing, or has no weights"
        for file in sorted(own.iterdir()):
            try:
                if file.suffix == ".json" and file.name != BEST_SCORE:
                    json.loads(file.read_bytes())
                elif file.suffix == ".safetensors":
                    safe_open(file, "pt")
                elif file.name == "chat_template.jinja" and isinstance(chat_template, str):
                    whole, text = chat_template.encode(), file.read_bytes()
                    if whole.startswith(text) and whole[len(text) :].strip():
                        raise ValueError
            except (ValueError, SafetensorError):
                return f"{file} is damaged or cut short"
    return None


def tokenizer_files(folder: Path) -> list[Path]:
    return [file for pattern in TOKENIZERS for file in folder.glob(pattern)]


def is_lfs_pointer(file: Path) -> bool:
    with file.open("rb") as stream:
        return stream.read(23) == b"version https://git-lfs"


def _mismatch(folder: Path, shapes: dict[str, list[int]], skeleton: Any) -> str | None:
    for pattern, tool in WRAPPERS.items():
        if name := next(filter(re.compile(pattern).search, shapes), None):
            return f"{folder} names tensors as {tool} wraps them, such as {name}. Save the model that is inside."
    either_way = layout.transposable(skeleton)
    for name, tensor in skeleton.state_dict().items():
        wanted, turned = list(tensor.shape), tensor.transpose(*either_way[name]) if name in either_way else tensor
        if shapes.get(name, wanted) not in (wanted, list(turned.shape)):
            return f"{name} in {folder} has the shape {shapes[name]}, and its config.json says {wanted}."
    head, embedding = skeleton.get_output_embeddings().weight, skeleton.get_input_embeddings().weight
    if head is not embedding and head.shape == embedding.shape and list(shapes.values()).count(list(head.shape)) == 1:
        return f"{folder} has no language-model head. Was it saved from AutoModel, or from a classifier?"
    return None


def _adapter_mismatch(folder: Path, shapes: dict[str, list[int]], skeleton: Any) -> str | None:
    base = {name: list(tensor.shape) for name, tensor in skeleton.state_dict().items()}
    for name, shape in shapes.items():
        stock = re.sub(r"^base_model\.model\.|\.lora_[AB]|\.base_layer", "", name)
        if ".lora_" not in name and base.get(stock, shape) != shape:
            return f"{folder} also has a resized {stock}. Merge it into its base with peft first."
        if ".lora_" in name and stock in base and shape[".lora_A" in name] not in base[stock]:
            return f"{folder} is an adapter for a model of another size: see {stock}. model.base names its own."
    return None


def _other_form(folder: Path) -> str | None:
    return next((form for name, form in OTHER_FORMS.items() if [*folder.glob(name), *folder.glob(f"*/{name}")]), None)


def _newest_first(files: Iterable[Path]) -> list[Path]:
    """checkpoint-100 before checkpoint-90."""
    return sorted(files, key=lambda file: (len(file.parent.name), file.parent.name), reverse=True)
