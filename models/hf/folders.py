"""Find a model's files, and diagnose a broken model folder from its file names and its safetensors headers alone."""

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

WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")  # For a sharded model, NAME.index.json lists the shards.
ADAPTER_WEIGHT_FILES = (lora.WEIGHTS_FILE, "adapter_model.bin")
TOKENIZER_PATTERNS = ("tokenizer.json", "*.model", "vocab.json", "vocab.txt", "tekken.json", "*.tiktoken")
# For each glob pattern, this says what such files are and what the user can do about them.
UNSUPPORTED_FORMATS = {
    "*.gguf": "GGUF, which cannot be trained. Use the model that it was converted from",
    "model_world_size_*_rank_*.pt": "verl's shards. Merge them with `python -m verl.model_merger`",
    "zero_to_fp32.py": "DeepSpeed's shards. Merge them with the zero_to_fp32.py beside them",
    "*.distcp": "FSDP's shards. Merge them with `accelerate merge-weights`",
    "consolidated*": "weights in Meta's or Mistral's own layout. Use the version for transformers",
}
# Each of these tools leaves its pattern in the tensors' names if a model is saved while the tool wraps it.
WRAPPER_PATTERNS = {
    r"_orig_mod\.": "torch.compile",
    r"^module\.": "DistributedDataParallel",
    r"^base_model\.model\.|\.base_layer\.": "peft",
    r"_(checkpoint|fsdp)_wrapped_module\.": "FSDP",
}
LFS_POINTER_START = b"version https://git-lfs"
LFS_POINTER_MESSAGE = "is a Git LFS pointer, and not the file itself. Run `git lfs pull` there."
# If the user names a folder that holds no model, the first of these subfolders that holds one is suggested.
LIKELY_SUBFOLDERS = ("final", "best", "*/final", "snapshots/*", "checkpoint-*", "*", "*/*/huggingface")

TensorShapes = dict[str, list[int]]  # by the tensor's name


def local_folder(model: str) -> Path:
    """Return the model's folder. For a hub name, that is its snapshot in the cache, which may be incomplete.

    If the cache lacks the model's config.json, that one file is downloaded.
    """
    if Path(model).is_dir():
        return Path(model)
    config_file = try_to_load_from_cache(model, "config.json")
    if not isinstance(config_file, str):
        return Path(cached_file(model, "config.json")).parent
    return Path(config_file).parent


def with_index_files(names: Iterable[str] = WEIGHT_FILES) -> list[str]:
    """Return each weight file's name followed by the name of its index of shards, in the order to look for them."""
    return [f"{name}{suffix}" for name in names for suffix in ("", ".index.json")]


def shard_names(index: Path) -> list[str]:
    """Return the sorted names of the weight files that an index.json lists."""
    return sorted(set(json.loads(index.read_bytes())["weight_map"].values()))


def full_model_file(folder: Path) -> str | None:
    """Return the name of the folder's weight file or index of shards, or None. An adapter's file does not count."""
    file = _first_existing(folder, with_index_files())
    return file.name if file else None


def _first_existing(folder: Path, names: Iterable[str]) -> Path | None:
    for name in names:
        if (folder / name).exists():
            return folder / name
    return None


def tokenizer_files(folder: Path) -> list[Path]:
    """Return the files in the folder that hold a tokenizer's vocabulary."""
    return [file for pattern in TOKENIZER_PATTERNS for file in folder.glob(pattern)]


def is_lfs_pointer(file: Path) -> bool:
    """Whether the file is a Git LFS pointer, which stands in for content that has not been pulled."""
    with file.open("rb") as stream:
        return stream.read(len(LFS_POINTER_START)) == LFS_POINTER_START


def stored_shapes(folder: Path) -> TensorShapes:
    """Return the shape of each tensor in the folder's safetensors files, by name.

    Files that cannot be read are skipped. `weights_problem` reports those.
    """
    shapes: TensorShapes = {}
    for file in folder.glob("*.safetensors"):
        with contextlib.suppress(SafetensorError, OSError):
            shapes |= _read_shapes(file)
    return shapes


def _read_shapes(file: Path) -> TensorShapes:
    """Return the shape of each tensor in a safetensors file, without reading the tensors."""
    with safe_open(file, "pt") as tensors:
        return {name: tensors.get_slice(name).get_shape() for name in tensors.keys()}  # noqa: SIM118


def weights_not_downloaded(folder: Path) -> bool:
    """Whether the folder has no weight files yet, or one of them is missing, empty or a Git LFS pointer.

    Weights in an unsupported format count as downloaded. `weights_problem` reports those.
    """
    files = [*folder.glob("*.safetensors"), *folder.glob("pytorch_model*.bin")]
    if not files:
        return not _describe_unsupported_format(folder)
    index = _first_existing(folder, [f"{name}.index.json" for name in WEIGHT_FILES])
    if index:
        with contextlib.suppress(ValueError, KeyError):  # `weights_problem` reports a damaged index.
            files = [folder / shard for shard in shard_names(index)]
    return any(not file.exists() or file.stat().st_size == 0 or is_lfs_pointer(file) for file in files)


def awaits_tokenizer(folder: Path) -> bool:
    """Whether the folder has no tokenizer files yet, or one of them is still a Git LFS pointer."""
    files = tokenizer_files(folder)
    return not files or any(is_lfs_pointer(file) for file in files)


def explain_missing_config(path: Path) -> str:
    """Return the error message for a model path that has neither a config.json nor an adapter_config.json.

    It names the likely cause: a file in place of a folder, broken links, an unsupported format, or a model in a
    subfolder.
    """
    if path.is_file():
        for pattern, description in UNSUPPORTED_FORMATS.items():
            if path.match(pattern):
                return f"{path} is {description}."
        return f"{path} is a file. Name the model's folder."
    if (path / "config.json").is_symlink():
        return f"the files of {path} are links that lead nowhere. Copy a hub snapshot with `cp -L`."
    subfolder = _find_model_subfolder(path)
    unsupported = _describe_unsupported_format(path)
    if unsupported and (not subfolder or any(path.glob("*.pt"))):
        return f"{path} holds {unsupported}."
    message = f"{path} holds no model: it has no config.json."
    if subfolder:
        message += f" Did you mean {subfolder}?"
    return message


def _find_model_subfolder(folder: Path) -> Path | None:
    """Return the subfolder with a model's or an adapter's config that the user most likely meant, or None.

    Usual names such as `final` and `best` are tried first. Among numbered checkpoints, the highest is taken.
    """
    for pattern in LIKELY_SUBFOLDERS:
        for file in _newest_first(folder.glob(f"{pattern}/*config.json")):
            if file.name in ("config.json", "adapter_config.json"):
                return file.parent
    return None


def _newest_first(files: Iterable[Path]) -> list[Path]:
    """Sort files by their folders' names, longest and then highest first, so checkpoint-100 precedes checkpoint-90."""
    return sorted(files, key=lambda file: (len(file.parent.name), file.parent.name), reverse=True)


def _describe_unsupported_format(folder: Path) -> str | None:
    """If the folder or a direct subfolder has weights in an unsupported format, such as GGUF, return advice, else None.

    The advice names the format and says what the user can do about it.
    """
    for pattern, description in UNSUPPORTED_FORMATS.items():
        if any(folder.glob(pattern)) or any(folder.glob(f"*/{pattern}")):
            return description
    return None


def weights_problem(folder: Path, skeleton: Any, is_adapter: bool = False) -> str | None:
    """Return an error message if the folder's weight files are missing, damaged or not this model's, and else None.

    Only safetensors files are opened. An empty file only prints a warning. `skeleton` is the transformers model without
    weights. With `is_adapter`, the folder holds a LoRA adapter for it.
    """
    name_in_config = getattr(skeleton.config, "transformers_weights", None)
    names: tuple[str, ...]
    if is_adapter:
        names = ADAPTER_WEIGHT_FILES
    elif name_in_config:
        names = (name_in_config,)
    else:
        names = WEIGHT_FILES
    main_file = _first_existing(folder, with_index_files(names))
    if not main_file:
        return _explain_missing_weights(folder, names[0])
    try:
        file_names = shard_names(main_file) if main_file.suffix == ".json" else [main_file.name]
    except (ValueError, KeyError) as error:
        return f"{main_file} does not list the shards ({error})."

    shapes: TensorShapes = {}
    for name in file_names:
        file = folder / name
        if not file.exists():
            return f"{file} is missing, though {main_file.name} lists it. Copy or download the model again."
        if file.stat().st_size == 0:
            ranks.print0_once(f"warning: {file} is empty. That will do for --dry-run, but not to train.")
            continue
        if is_lfs_pointer(file):
            return f"{file} {LFS_POINTER_MESSAGE}"
        if file.suffix == ".safetensors":
            try:
                shapes |= _read_shapes(file)
            except SafetensorError as error:
                return f"{file} is damaged or cut short ({error}). Copy or download it again."
    if not shapes:
        return None
    if is_adapter:
        return _adapter_mismatch(folder, shapes, skeleton)
    return _model_mismatch(folder, shapes, skeleton)


def _explain_missing_weights(folder: Path, expected_name: str) -> str:
    """Return the error message for a folder that has neither the expected weight file nor an index of shards."""
    unsupported = _describe_unsupported_format(folder)
    if unsupported:
        return f"{folder} holds {unsupported}."
    other_files = ", ".join(sorted(file.name for file in folder.glob("*.safetensors")))
    if other_files:
        return f"{folder} holds {other_files:.200}, but no {expected_name}, nor an index of shards."
    return f"{folder} holds no weights: there is no {expected_name}, nor an index of shards."


def _model_mismatch(folder: Path, shapes: TensorShapes, skeleton: Any) -> str | None:
    """Return an error message if the stored tensors, whose `shapes` are given by name, do not fit the model, or None.

    `skeleton` is the model without weights. This finds names left by wrappers such as `torch.compile` or DDP, wrong
    shapes, and a missing untied LM head.
    """
    for pattern, tool in WRAPPER_PATTERNS.items():
        for name in shapes:
            if re.search(pattern, name):
                return f"{folder} names tensors as {tool} wraps them, such as {name}. Save the model that is inside."

    transposable_dims = layout.transposable(skeleton)
    for name, tensor in skeleton.state_dict().items():
        allowed_shapes = [list(tensor.shape)]
        if name in transposable_dims:
            allowed_shapes.append(list(tensor.transpose(*transposable_dims[name]).shape))
        if name in shapes and shapes[name] not in allowed_shapes:
            return f"{name} in {folder} has the shape {shapes[name]}, and its config.json says {list(tensor.shape)}."

    head = skeleton.get_output_embeddings().weight
    embedding = skeleton.get_input_embeddings().weight
    needs_two_matrices = head is not embedding and head.shape == embedding.shape
    if needs_two_matrices and list(shapes.values()).count(list(head.shape)) == 1:
        return f"{folder} has no language-model head. Was it saved from AutoModel, or from a classifier?"
    return None


def _adapter_mismatch(folder: Path, shapes: TensorShapes, skeleton: Any) -> str | None:
    """Return an error message if a LoRA adapter's stored tensors do not fit the base model `skeleton`, or None.

    `shapes` has their shapes by name. This finds A or B matrices of the wrong size, and resized base weights beside
    them.
    """
    base_shapes = {name: list(tensor.shape) for name, tensor in skeleton.state_dict().items()}
    for name, shape in shapes.items():
        base_name = re.sub(r"^base_model\.model\.|\.lora_[AB]|\.base_layer", "", name)
        if base_name not in base_shapes:
            continue
        if ".lora_" in name:
            num_features = shape[1] if ".lora_A" in name else shape[0]  # A is [rank, in], and B is [out, rank].
            if num_features not in base_shapes[base_name]:
                return f"{folder} is an adapter for a model of another size: see {base_name}. model.base names its own."
        elif shape != base_shapes[base_name]:
            return f"{folder} also has a resized {base_name}. Merge it into its base with peft first."
    return None


def describe_export_damage(folder: Path, chat_template: Any) -> str | None:
    """Return a message if an exported model's folder lacks weights or a config, or has a damaged file, and else None.

    In a multi-agent export, each agent's subfolder is checked. A file is damaged if it cannot be parsed, or holds only
    the start of `chat_template`, the template that was exported. A user's own edits do not count.
    """
    for model_folder in sorted(folder.glob("agent_*")) or [folder]:
        if not (any(model_folder.glob("*.safetensors")) and any(model_folder.glob("*config.json"))):
            return f"{model_folder} is missing, or has no weights"
        for file in sorted(model_folder.iterdir()):
            if _is_damaged(file, chat_template):
                return f"{file} is damaged or cut short"
    return None


def _is_damaged(file: Path, chat_template: Any) -> bool:
    """Whether a JSON or safetensors file cannot be parsed, or a chat_template.jinja is `chat_template` cut short.

    Other files, and the JSON file with the best evaluation score, never count as damaged.
    """
    try:
        if file.suffix == ".json" and file.name != BEST_SCORE:
            json.loads(file.read_bytes())
        elif file.suffix == ".safetensors":
            safe_open(file, "pt")
        elif file.name == "chat_template.jinja" and isinstance(chat_template, str):
            expected = chat_template.encode()
            actual = file.read_bytes()
            return expected.startswith(actual) and bool(expected[len(actual) :].strip())
    except (ValueError, SafetensorError):
        return True
    return False
