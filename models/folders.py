"""What is wrong with a model's folder, as far as its file names and the headers of its weight files tell."""

import json
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from oneloop.runtime import ranks

WEIGHTS = ("model.safetensors", "pytorch_model.bin")  # or shards, which NAME.index.json lists
ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
TOKENIZERS = ("tokenizer.json", "*.model", "vocab.json", "vocab.txt", "tekken.json", "*.tiktoken")
OTHER_FORMS = {
    "*.gguf": "GGUF, which cannot be trained. Use the model that it was converted from",
    "model_world_size_*_rank_*.pt": "verl's shards. Merge them with `python -m verl.model_merger`",
    "zero_to_fp32.py": "DeepSpeed's shards. Merge them with the zero_to_fp32.py beside them",
    "**/*.distcp": "FSDP's shards. Merge them with `accelerate merge-weights`",
    "consolidated*": "weights in Meta's or Mistral's own layout. Use the version for transformers",
}
WRAPPERS = {"_orig_mod.": "torch.compile", "module.": "DistributedDataParallel", "base_model.model.": "peft"}
INSIDE = ("final", "best", "*/final", "snapshots/*", "checkpoint-*", "*", "*/*/huggingface")


def no_model(path: Path) -> str:
    """Of a path that has neither a config.json nor an adapter's config."""
    if path.is_file():
        form = next((form for pattern, form in OTHER_FORMS.items() if path.match(pattern)), None)
        return f"{path} is {form}." if form else f"{path} is a file. Name the model's folder."
    if form := _other_form(path):
        return f"{path} holds {form}."
    configs = (file for pattern in INSIDE for file in sorted(path.glob(f"{pattern}/*config.json"), key=_by_number))
    inside = next((file.parent for file in configs if file.name in ("config.json", "adapter_config.json")), None)
    return f"{path} holds no model: it has no config.json." + (f" Did you mean {inside}?" if inside else "")


def weights_problem(folder: Path, skeleton: Any, names: tuple[str, ...] = WEIGHTS) -> str | None:
    listed = (folder / f"{name}{index}" for name in names for index in ("", ".index.json"))
    if not (first := next((file for file in listed if file.exists()), None)):
        return f"{folder} holds {_other_form(folder) or f'no weights: there is no {names[0]}, nor an index of shards'}."
    try:
        is_index = first.suffix == ".json"
        files = sorted(set(json.loads(first.read_bytes())["weight_map"].values())) if is_index else [first.name]
    except (ValueError, KeyError) as error:
        return f"{first} does not list the shards ({error})."
    shapes: dict[str, list[int]] = {}
    for file in (folder / name for name in files):
        if not file.exists():
            return f"{file} is missing, though {first.name} lists it. Copy or download the model again."
        if not file.stat().st_size:
            ranks.print0_once(f"warning: {file} is empty. That will do for --dry-run, but not to train.")
            continue
        with file.open("rb") as stream:
            if stream.read(23) == b"version https://git-lfs":
                return f"{file} is a Git LFS pointer, and holds no weights. Run `git lfs pull` there."
        if file.suffix == ".safetensors":
            try:
                with safe_open(file, "pt") as tensors:
                    shapes |= {name: tensors.get_slice(name).get_shape() for name in tensors.keys()}  # noqa: SIM118
            except SafetensorError as error:
                return f"{file} is damaged or cut short ({error}). Copy or download it again."
    return _mismatch(folder, shapes, skeleton) if names is WEIGHTS and shapes else None


def has_tokenizer(folder: Path) -> bool:
    return any(any(folder.glob(pattern)) for pattern in TOKENIZERS)


def _mismatch(folder: Path, shapes: dict[str, list[int]], skeleton: Any) -> str | None:
    for prefix, tool in WRAPPERS.items():
        if all(name.startswith(prefix) for name in shapes):
            return f"the tensors in {folder} are all named {prefix}…, as {tool} wraps them. Save the model inside."
    for name, tensor in skeleton.state_dict().items():
        if shapes.get(name, wanted := list(tensor.shape)) != wanted:
            return f"{name} in {folder} has the shape {shapes[name]}, and its config.json says {wanted}."
    return None


def _other_form(folder: Path) -> str | None:
    patterns = {pattern: [pattern.replace("**/", level) for level in ("", "*/")] for pattern in OTHER_FORMS}
    return next((OTHER_FORMS[key] for key, own in patterns.items() if any(any(folder.glob(p)) for p in own)), None)


def _by_number(file: Path) -> tuple[int, list[int]]:
    """The latest of checkpoint-90 and checkpoint-100 first."""
    return -len(file.parent.name), [-ord(character) for character in file.parent.name]
