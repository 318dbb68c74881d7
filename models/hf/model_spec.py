"""All that can be known of `model.path` without reading weights."""

import copy
import dataclasses
import functools
import json
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from accelerate import init_empty_weights
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, GenerationConfig
from transformers.utils import logging

from oneloop.models import lora
from oneloop.models.hf import folders, hub, published, rope, scratch
from oneloop.runtime import checkpoint, ranks
from oneloop.runtime.errors import UserError, brief, located
from oneloop.settings.schema import ModelConfig

GENERATION_FILE = "generation_config.json"
MADE_UP_VOCABULARY = 100  # without files, transformers builds a tokenizer of a few special tokens


@dataclass
class ModelSpec:
    name: str
    base: str  # the hub name or folder with the architecture, and with the weights that no other field covers
    architecture: Any
    generation: Any
    tokenizer: Any
    vocab_size: int  # the tokenizer's; the head may have padding rows beyond it
    lora: Any = None  # peft's LoraConfig, if an adapter is trained
    adapter: Path | None = None  # an exported adapter to start from
    checkpoint: Path | None = None  # a checkpoint to take the trained weights from
    adapted_kinds: frozenset[str] = frozenset()  # of the adapter that it starts from, such as `q_proj`
    temporary: tempfile.TemporaryDirectory | None = None
    agents: int = 1  # sets of weights that it holds
    agent: int = 0  # the set that the fields above describe
    auto_class: Any = AutoModelForCausalLM
    processor_files: dict[str, bytes] = dataclasses.field(default_factory=dict)
    is_whole: bool = True  # False if the config describes a vision tower, and the files hold the text model alone
    quantization: dict[str, Any] | None = None  # of the base's files. `architecture` describes the model without it.
    is_for_dry_run: bool = False  # Only then may the two below be true.
    lacks_weights: bool = False  # The base's weights have not been downloaded.
    lacks_tokenizer: bool = False  # `tokenizer` is a stand-in with a token for each byte, so its lengths mean nothing.

    def of_agent(self, agent: int) -> "ModelSpec":
        if self.checkpoint:
            return dataclasses.replace(self, agent=agent)
        path = str(Path(self.name, f"agent_{agent}"))
        return read_model_spec(ModelConfig(path=path, base=self.base if self.adapter else None))

    def stopping_at(self, ids: Sequence[int]) -> "ModelSpec":
        """With these among the ids at which generation stops, so that its exports stop where they were trained to."""
        own, generation = self.generation.eos_token_id, copy.deepcopy(self.generation)
        if set(ids) <= set(own if isinstance(own, list) else [own]):
            return self
        generation.eos_token_id, generation._from_model_config = list(dict.fromkeys([*ids, *self.stop_ids])), False
        return dataclasses.replace(self, generation=generation)

    @property
    def unembedded_tokens(self) -> list[str]:
        return [token.content for n, token in self.tokenizer.added_tokens_decoder.items() if n >= self.vocab_size]

    @property
    def stop_ids(self) -> list[int]:
        declared = (self.generation.eos_token_id, getattr(self.architecture, "eos_token_id", None))
        ids = [i for value in declared for i in (value if isinstance(value, list) else [value])]
        return [i for i in ids if i is not None and i < self.vocab_size]

    @functools.cached_property
    def max_length(self) -> int | None:
        return rope.context_length(self.architecture)[0]

    @property
    def about_max_length(self) -> str:
        """For a message about that limit."""
        return f"The model's limit: {rope.context_length(self.architecture)[1]}."

    def skeleton(self) -> Any:
        """The stock model with its parameters on the meta device, and its buffers computed."""
        with init_empty_weights(include_buffers=False):
            architecture = copy.deepcopy(self.architecture)
            model = self.auto_class.from_config(architecture, dtype=torch.float32, trust_remote_code=False)
        model.tie_weights()  # moving to the meta device undid it
        model.generation_config = self.generation
        return model

    def describe_in(self, folder: Path) -> None:
        """Write all but the weights, so that `folder` can serve as a `model.path`."""
        self.tokenizer.save_pretrained(folder)
        for name, content in self.processor_files.items():
            (folder / name).write_bytes(content)
        if self.lora:
            self.lora.save_pretrained(folder)
        else:
            self.architecture.save_pretrained(folder)
        self.generation.to_json_file(folder / GENERATION_FILE)


def read_model_spec(model: ModelConfig, seed: int = 0, key: str = "model.path", dry_run: bool = False) -> ModelSpec:
    """For a `dry_run`, a config.json is enough."""
    logging.disable_progress_bar()  # of transformers, which every rank would draw
    path, base, temporary, adapter_config = Path(model.path), model.path, None, None
    if (path / "agent_0").is_dir():
        first = read_model_spec(model.model_copy(update={"path": str(path / "agent_0")}), seed, key, dry_run)
        return dataclasses.replace(first, name=model.path, agents=len(list(path.glob("agent_*"))))
    if path.is_file() and path.suffix in (".yaml", ".yml"):
        if model.lora:
            raise UserError(
                "model.lora: an adapter on random weights would have no base to load later. Set it to null."
            )
        temporary = tempfile.TemporaryDirectory(prefix="oneloop-")
        scratch.write_model(path, seed, Path(temporary.name))
        base = temporary.name
    elif (path / "adapter_config.json").exists():
        adapter_config = lora.read_config(path, model.lora, key)
        if whole := folders.whole_model_file(path):
            raise UserError(f"{key}: {path} holds both an adapter and a whole model's {whole}. Move one of them away.")
        base = adapter_config.base_model_name_or_path = model.base or adapter_config.base_model_name_or_path or ""
    elif path.exists() and not (path / "config.json").exists():
        raise UserError(f"{key}: {folders.no_model(path)}")
    elif not path.exists() and not path.is_absolute() and Path(path.parts[0]).is_dir():
        raise UserError(f"{key}: there is no {path}, though the folder {path.parts[0]} exists.")
    if model.base and not adapter_config:
        raise UserError(f"model.base: it is for an adapter, and {model.path} is none. Remove it.")
    is_checkpoint = checkpoint.is_checkpoint(path)
    if is_checkpoint:
        checkpoint.check(path)
        if model.lora and not adapter_config:
            raise UserError(f"model.lora: an adapter's base must be an export, not the checkpoint {path}.")

    architecture = read_architecture(base, key, path if adapter_config else None)
    lacks_tokenizer = dry_run and Path(base).is_dir() and all(map(folders.awaits_tokenizer, (path, Path(base))))
    tokenizer = scratch.byte_tokenizer([]) if lacks_tokenizer else read_tokenizer(path, base, key)
    source = str(path) if (path / GENERATION_FILE).exists() else base
    generation = hub.read_once(source, lambda: _read_generation(source, architecture, key))
    spec = ModelSpec(model.path, base, architecture, generation, tokenizer, max(tokenizer.get_vocab().values()) + 1)
    spec.temporary, spec.checkpoint = temporary, path if is_checkpoint else None
    spec.agents = checkpoint.count_agents(path) if is_checkpoint else 1
    spec.adapter = path if adapter_config and not is_checkpoint else None
    spec.quantization = _take_quantization(architecture, base, key, bool(adapter_config))
    reads_base_weights = bool(adapter_config) or not is_checkpoint
    spec.is_for_dry_run, spec.lacks_tokenizer = dry_run, lacks_tokenizer
    spec.lacks_weights = dry_run and reads_base_weights and folders.awaits_weights(folders.local_folder(base))
    has_stock_files = Path(base).is_dir() and reads_base_weights and not spec.lacks_weights
    stored = folders.stored_shapes(Path(base)) if reads_base_weights else checkpoint.tensor_names(path)
    spec.auto_class = published.model_class(architecture, () if spec.lacks_weights else stored)

    try:
        skeleton = spec.skeleton()
    except (ValueError, ImportError) as error:
        fault = "needs another library" if isinstance(error, ImportError) else "is not a causal language model"
        raise UserError(f"{key}: '{base}' {fault} ({brief(error)}).") from None
    if architecture.model_type == "reformer":
        raise UserError(
            f"{key}: a Reformer has a backward pass only in training mode, and models run in eval mode here."
        )
    spec.is_whole = type(skeleton.config) is type(architecture)
    if skeleton.config.get_text_config() is not skeleton.config:
        spec.processor_files = published.processor_files(*[str(path)] * bool(adapter_config), base)
    if problem := (has_stock_files and folders.weights_problem(Path(base), skeleton)) or (
        spec.adapter and folders.weights_problem(spec.adapter, skeleton, folders.ADAPTER_WEIGHTS)
    ):
        raise UserError(f"{key}: {problem}")
    if (rows := skeleton.get_input_embeddings().num_embeddings) < tokenizer.vocab_size:
        raise UserError(f"{key}: the tokenizer has {tokenizer.vocab_size} tokens, but the model only {rows}.")
    spec.vocab_size = min(spec.vocab_size, rows)
    if beyond := spec.unembedded_tokens:  # Gemma 3's text models are published so
        ranks.print0_once(
            f"note: {key}: the embedding has {rows} rows, and none for these tokens of the tokenizer: "
            f"{', '.join(beyond):.200}. They are never sampled, and an example that holds one is refused."
        )
    if adapter_config:
        held = checkpoint.tensor_names(path) if is_checkpoint else folders.stored_shapes(path)
        lora.aim_into_wrapper(adapter_config, skeleton, held)
        spec.adapted_kinds = lora.adapted_kinds(held)
        lora.check_targets(model.lora, spec.adapted_kinds, f"the adapter in {path}")
    spec.lora = adapter_config or (
        model.lora and lora.new_config(skeleton, model.lora, base, model.train_vision and has_tower(spec))
    )
    if model.train_vision and has_tower(spec) and not spec.lora:  # or a run from a checkpoint would round the tower
        architecture.dtype = torch.float32
    return spec


def has_tower(spec: ModelSpec) -> bool:
    return spec.is_whole and getattr(spec.architecture, "vision_config", None) is not None


def _take_quantization(architecture: Any, base: str, key: str, has_adapter: bool) -> dict[str, Any] | None:
    """The `quantization_config` of a base that is dequantized on loading. It leaves the architecture."""
    if not (described := getattr(architecture, "quantization_config", None)):
        return None
    if (method := described.get("quant_method")) not in published.DEQUANTIZED:
        way_out = "Set model.base to the unquantized model" if has_adapter else "Use the unquantized model"
        raise UserError(f"{key}: '{base}' is quantized, which cannot be trained here. {way_out}.")
    ranks.print0_once(
        f"note: {key}: '{base}' is stored in {method.upper()}. It is dequantized on loading, and so is trained, "
        "sampled and exported at full size."
    )
    del architecture.quantization_config
    return described


def read_architecture(base: str, key: str, adapter: Path | None = None) -> Any:
    """Collective."""
    return hub.read_once(base, lambda: _read_architecture(base, key, adapter))


def read_tokenizer(path: Path, base: str, key: str) -> Any:
    """An adapter may bring its own, or only a chat template. Collective."""
    source = str(path) if folders.tokenizer_files(path) else base
    return hub.read_once(source, lambda: _read_tokenizer(path, source, key))


def _read_architecture(base: str, key: str, adapter: Path | None) -> Any:
    try:
        architecture = AutoConfig.from_pretrained(base, trust_remote_code=False)
        written = json.loads((folders.local_folder(base) / "config.json").read_bytes())
    except Exception as error:
        if adapter and not Path(base, "config.json").exists() and "trust_remote_code" not in str(error):
            way_out = "model.base" if key == "model.path" else "base_model_name_or_path in its adapter_config.json"
            raise UserError(
                f"{key}: {adapter} is an adapter for '{base}', which cannot be opened ({brief(error)}). "
                f"Set {way_out} to that model's folder or hub name."
            ) from None
        raise _unreadable(base, key, error) from None
    if clash := rope.passed_over(written, architecture):
        raise UserError(f"{key}: {base}: {clash}")
    return architecture


def _read_tokenizer(path: Path, source: str, key: str) -> Any:
    with located(key):
        for name in hub.OF_THE_TOKENIZER:  # Once they are in the cache, transformers cannot miss one.
            hub.optional_file(source, name)
    files = folders.tokenizer_files(Path(source))
    if pointer := next(filter(folders.is_lfs_pointer, files), None):
        raise UserError(f"{key}: {pointer} {folders.LFS}")
    try:
        tokenizer = AutoTokenizer.from_pretrained(source, trust_remote_code=False)
        if (file := path / "chat_template.jinja").exists() and source != str(path):
            tokenizer.chat_template = file.read_text(encoding="utf-8")
        if not tokenizer.chat_template and (file := Path(source, "chat_template.json")).exists():  # a processor's
            tokenizer.chat_template = json.loads(file.read_bytes())["chat_template"]
    except Exception as error:
        if files or not Path(source).is_dir() or "trust_remote_code" in str(error):
            raise _unreadable(source, key, error, "the tokenizer of ") from None
        tokenizer = None
    if tokenizer is None or (not files and tokenizer.vocab_size < MADE_UP_VOCABULARY):
        raise UserError(
            f"{key}: {source} has no tokenizer files, such as tokenizer.json. Copy those of the model that it "
            "was trained from, or call tokenizer.save_pretrained on that folder."
        )
    # Limits are checked where they apply. Raising `model_max_length` instead would reach the exports.
    tokenizer.deprecation_warnings["sequence-length-is-longer-than-the-specified-maximum"] = True
    return tokenizer


def _read_generation(source: str, architecture: Any, key: str) -> Any:
    with located(key):
        file = hub.optional_file(source, GENERATION_FILE)
    if not file:
        return GenerationConfig.from_model_config(architecture)
    try:
        return GenerationConfig.from_pretrained(file.parent)
    except Exception as error:
        raise UserError(f"{key}: cannot read the {GENERATION_FILE} of {source} ({brief(error)}).") from None


def _unreadable(source: str, key: str, error: Exception, part: str = "") -> UserError:
    if "trust_remote_code" in str(error):
        return UserError(
            f"{key}: {part}'{source}' needs remote code (its `auto_map`), which is never run here. "
            "Use a version of the model that transformers has built in."
        )
    return UserError(f"{key}: cannot open {part}'{source}' as a folder or a hub model ({brief(error)}).")
