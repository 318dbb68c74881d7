"""Opens a model's config, tokenizer and generation config with transformers, and says why if one cannot be opened."""

import json
from pathlib import Path
from typing import Any

from transformers import AutoConfig, AutoTokenizer, GenerationConfig

from oneloop.models.hf import folders, hub, rope
from oneloop.runtime.errors import UserError, prefix_errors_with, summarize_error

GENERATION_FILE = "generation_config.json"
MIN_REAL_VOCAB_SIZE = 100  # Without tokenizer files, transformers builds a tokenizer of a few special tokens.


def read_architecture(base: str, key: str, adapter: Path | None = None) -> Any:
    """Load transformers' config of a model's folder or hub name. For a hub model, all ranks must call this.

    Raise a UserError if it cannot be opened, or has RoPE settings that transformers would ignore. Errors name the
    config key `key`, and any `adapter` that this model is the base of.
    """
    return hub.read_once(base, lambda: _read_architecture(base, key, adapter))


def _read_architecture(base: str, key: str, adapter: Path | None) -> Any:
    """Load and return the transformers config of `base`, a model's folder or hub name, on this rank.

    Raise a UserError if it cannot be opened, or has RoPE settings that transformers would ignore. Errors name the
    config key `key`, and any `adapter` that this model is the base of.
    """
    try:
        architecture = AutoConfig.from_pretrained(base, trust_remote_code=False)
        config_json = json.loads((folders.local_folder(base) / "config.json").read_bytes())
    except Exception as error:
        if adapter and not Path(base, "config.json").exists() and "trust_remote_code" not in str(error):
            setting = "model.base" if key == "model.path" else "base_model_name_or_path in its adapter_config.json"
            raise UserError(
                f"{key}: {adapter} is an adapter for '{base}', which cannot be opened ({summarize_error(error)}). "
                f"Set {setting} to that model's folder or hub name."
            ) from None
        raise _cannot_open_error(base, key, error) from None
    problem = rope.describe_ignored_setting(config_json, architecture)
    if problem:
        raise UserError(f"{key}: {base}: {problem}")
    return architecture


def read_tokenizer(path: Path, base: str, key: str) -> Any:
    """Load the tokenizer in `path`, or else that of the model `base`. For a hub model, all ranks must call this.

    An adapter in `path` may also bring only a chat template, which then replaces that of the base model. `key` is the
    config key that errors name.
    """
    source = str(path) if folders.tokenizer_files(path) else base
    return hub.read_once(source, lambda: _read_tokenizer(path, source, key))


def _read_tokenizer(path: Path, source: str, key: str) -> Any:
    """Load the tokenizer of `source`, a model's folder or hub name, and silence its warning about long sequences.

    A chat_template.jinja in `path` replaces its chat template. Without any template, it takes the processor's. Missing
    or unreadable files raise a UserError that names the config key `key`.
    """
    with prefix_errors_with(key):
        for name in hub.TOKENIZER_FILES:  # Once these files are in the cache, transformers cannot miss one.
            hub.optional_file(source, name)
    files = folders.tokenizer_files(Path(source))
    for file in files:
        if folders.is_lfs_pointer(file):
            raise UserError(f"{key}: {file} {folders.LFS_POINTER_MESSAGE}")
    try:
        tokenizer = AutoTokenizer.from_pretrained(source, trust_remote_code=False)
        adapter_template = path / "chat_template.jinja"
        if adapter_template.exists() and source != str(path):
            tokenizer.chat_template = adapter_template.read_text(encoding="utf-8")
        processor_template = Path(source, "chat_template.json")
        if not tokenizer.chat_template and processor_template.exists():
            tokenizer.chat_template = json.loads(processor_template.read_bytes())["chat_template"]
    except Exception as error:
        if files or not Path(source).is_dir() or "trust_remote_code" in str(error):
            raise _cannot_open_error(source, key, error, "the tokenizer of ") from None
        tokenizer = None
    if tokenizer is None or (not files and tokenizer.vocab_size < MIN_REAL_VOCAB_SIZE):
        raise UserError(
            f"{key}: {source} has no tokenizer files, such as tokenizer.json. Copy those of the model that it "
            "was trained from, or call tokenizer.save_pretrained on that folder."
        )
    # Silence the warning about long sequences, since length limits are checked where they apply. Raising
    # `model_max_length` would silence it too, but that value would be saved in exports.
    tokenizer.deprecation_warnings["sequence-length-is-longer-than-the-specified-maximum"] = True
    return tokenizer


def read_generation(source: str, architecture: Any, key: str) -> Any:
    """Load the generation config of `source`, a model's folder or hub name, or derive one if it has no such file.

    It is derived from the transformers config `architecture`. An unreadable file raises a UserError that names the
    config key `key`.
    """
    with prefix_errors_with(key):
        file = hub.optional_file(source, GENERATION_FILE)
    if not file:
        return GenerationConfig.from_model_config(architecture)
    try:
        return GenerationConfig.from_pretrained(file.parent)
    except Exception as error:
        raise UserError(f"{key}: cannot read the {GENERATION_FILE} of {source} ({summarize_error(error)}).") from None


def _cannot_open_error(source: str, key: str, error: Exception, part: str = "") -> UserError:
    """Return a UserError that says why transformers could not open `source`, with advice if it needs remote code.

    `key` is the config key that the message starts with. `part`, such as "the tokenizer of ", goes before the model's
    name.
    """
    if "trust_remote_code" in str(error):
        return UserError(
            f"{key}: {part}'{source}' needs remote code (its `auto_map`), which is never run here. "
            "Use a version of the model that transformers has built in."
        )
    return UserError(f"{key}: cannot open {part}'{source}' as a folder or a hub model ({summarize_error(error)}).")
