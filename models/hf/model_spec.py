"""Read and check a model's config, tokenizer, generation config and LoRA config, without loading its weights."""

import copy
import dataclasses
import functools
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from accelerate import init_empty_weights
from transformers import AutoModelForCausalLM
from transformers.initialization import no_init_weights
from transformers.utils import logging

from oneloop.models import lora
from oneloop.models.hf import folders, hub, published, rope, scratch
from oneloop.models.hf.config_files import (
    GENERATION_FILE,
    read_architecture,
    read_generation,
    read_tokenizer,
)
from oneloop.runtime import checkpoint, ranks
from oneloop.runtime.errors import UserError, summarize_error
from oneloop.settings.schema import ModelConfig


@dataclass
class ModelSpec:
    """Everything about a model except its weights: its config, its tokenizer, and where its weights are."""

    name: str  # the model's path, as the user gave it
    base: str  # the hub name or folder with the config, and with all weights that `adapter` and `checkpoint` lack
    architecture: Any  # transformers' config of the model
    generation: Any  # transformers' GenerationConfig
    tokenizer: Any
    vocab_size: int  # the tokenizer's. The language-model head may have padding rows beyond it.
    lora: Any = None  # peft's LoraConfig, if an adapter is trained
    adapter: Path | None = None  # an exported adapter to start from
    checkpoint: Path | None = None  # a checkpoint to take the trained weights from
    adapted_kinds: frozenset[str] = frozenset()  # the kinds of layer in the adapter to start from, such as `q_proj`
    temporary: tempfile.TemporaryDirectory | None = None  # the folder of a model with random weights
    agents: int = 1  # how many agents' weights the path holds
    agent: int = 0  # the agent that the fields above describe
    auto_class: Any = AutoModelForCausalLM
    processor_files: dict[str, bytes] = dataclasses.field(default_factory=dict)  # their contents by file name
    is_whole: bool = True  # False if the config describes a vision tower, but the files hold only the text model
    quantization: dict[str, Any] | None = None  # of the base's files. `architecture` describes the model without it.
    is_for_dry_run: bool = False  # The next two fields can be true only if this one is.
    lacks_weights: bool = False  # The base's weights have not been downloaded.
    lacks_tokenizer: bool = False  # `tokenizer` is a stand-in with a token for each byte, so its lengths mean nothing.

    def for_agent(self, agent: int) -> "ModelSpec":
        """Return the spec for one agent's weights within a multi-agent checkpoint or export.

        For a checkpoint, that is a copy with `agent` set. For an export, it is read from the subfolder `agent_N`.
        """
        if self.checkpoint:
            return dataclasses.replace(self, agent=agent)
        path = str(Path(self.name, f"agent_{agent}"))
        return read_model_spec(ModelConfig(path=path, base=self.base if self.adapter else None))

    def with_stop_ids(self, ids: Sequence[int]) -> "ModelSpec":
        """Return a spec whose generation config has these ids among its end-of-sequence tokens.

        An exported model then stops at the tokens at which it was trained to stop.
        """
        if set(ids) <= set(_as_list(self.generation.eos_token_id)):
            return self
        generation = copy.deepcopy(self.generation)
        generation.eos_token_id = list(dict.fromkeys([*ids, *self.stop_ids]))
        generation._from_model_config = False
        return dataclasses.replace(self, generation=generation)

    @property
    def unembedded_tokens(self) -> list[str]:
        """The tokenizer's added tokens that have no row in the model's embedding."""
        added_tokens = self.tokenizer.added_tokens_decoder
        return [token.content for token_id, token in added_tokens.items() if token_id >= self.vocab_size]

    @property
    def stop_ids(self) -> list[int]:
        """The end-of-sequence ids of the generation config and the model's config, except any beyond the vocabulary."""
        ids = _as_list(self.generation.eos_token_id) + _as_list(getattr(self.architecture, "eos_token_id", None))
        return [token_id for token_id in ids if token_id is not None and token_id < self.vocab_size]

    @functools.cached_property
    def max_length(self) -> int | None:
        """The model's context length in tokens, or None if its config gives none."""
        return rope.context_length(self.architecture).tokens

    @property
    def max_length_explanation(self) -> str:
        """A sentence for error messages that says where `max_length` comes from."""
        return f"The model's limit: {rope.context_length(self.architecture).reason}."

    def skeleton(self) -> Any:
        """Build the transformers model without weights: its parameters are on the meta device, its buffers are real."""
        # Initializing meta tensors does nothing, and would take three quarters of the time.
        with init_empty_weights(include_buffers=False), no_init_weights():
            architecture = copy.deepcopy(self.architecture)
            model = self.auto_class.from_config(architecture, dtype=torch.float32, trust_remote_code=False)
        model.tie_weights()  # Moving the parameters to the meta device has untied them.
        model.generation_config = self.generation
        return model

    def save_config_and_tokenizer(self, folder: Path) -> None:
        """Save the tokenizer, any processor files, the generation config and the model's config to `folder`.

        Under LoRA, the adapter's config is saved in place of the model's. With weights added, the folder is a loadable
        model.
        """
        self.tokenizer.save_pretrained(folder)
        for name, content in self.processor_files.items():
            (folder / name).write_bytes(content)
        if self.lora:
            self.lora.save_pretrained(folder)
        else:
            self.architecture.save_pretrained(folder)
        self.generation.to_json_file(folder / GENERATION_FILE)


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def has_vision_tower(spec: ModelSpec) -> bool:
    """Whether the model has a vision tower, both in its config and in its weights."""
    return spec.is_whole and getattr(spec.architecture, "vision_config", None) is not None


def read_model_spec(model: ModelConfig, seed: int = 0, key: str = "model.path", dry_run: bool = False) -> ModelSpec:
    """Read and check the config, tokenizer, generation config and LoRA config of `model.path`, without loading weights.

    The path may be a hub name, a model's folder, a LoRA adapter, a checkpoint, a multi-agent export, or a YAML file.
    For a YAML file, a model with random weights from `seed` is written to a temporary folder. Anything unusable raises
    a UserError that names the config key `key`. For a `dry_run`, a config.json is enough. This also turns off
    transformers' progress bars. For a hub model, all ranks must call this.
    """
    logging.disable_progress_bar()  # Every rank would draw transformers' progress bars.
    path = Path(model.path)
    if (path / "agent_0").is_dir():
        first_agent = read_model_spec(model.model_copy(update={"path": str(path / "agent_0")}), seed, key, dry_run)
        return dataclasses.replace(first_agent, name=model.path, agents=len(list(path.glob("agent_*"))))
    base, adapter_config, temporary = _find_base(model, seed, key)
    is_adapter = bool(adapter_config)
    is_checkpoint = checkpoint.is_checkpoint(path)
    if is_checkpoint:
        checkpoint.check(path)
        if model.lora and not is_adapter:
            raise UserError(f"model.lora: an adapter's base must be an export, not the checkpoint {path}.")

    architecture = read_architecture(base, key, path if is_adapter else None)
    lacks_tokenizer = False
    if dry_run and Path(base).is_dir():
        lacks_tokenizer = folders.awaits_tokenizer(path) and folders.awaits_tokenizer(Path(base))
    tokenizer = scratch.byte_tokenizer([]) if lacks_tokenizer else read_tokenizer(path, base, key)
    generation_source = str(path) if (path / GENERATION_FILE).exists() else base
    generation = hub.read_once(generation_source, lambda: read_generation(generation_source, architecture, key))
    spec = ModelSpec(
        name=model.path,
        base=base,
        architecture=architecture,
        generation=generation,
        tokenizer=tokenizer,
        vocab_size=max(tokenizer.get_vocab().values()) + 1,
        temporary=temporary,
        is_for_dry_run=dry_run,
        lacks_tokenizer=lacks_tokenizer,
    )
    if is_checkpoint:
        spec.checkpoint = path
        spec.agents = checkpoint.count_agents(path)
    elif is_adapter:
        spec.adapter = path
    spec.quantization = _pop_quantization_config(architecture, base, key, is_adapter)

    reads_base_weights = is_adapter or not is_checkpoint
    spec.lacks_weights = dry_run and reads_base_weights and folders.weights_not_downloaded(folders.local_folder(base))
    stored_names = folders.stored_shapes(Path(base)) if reads_base_weights else checkpoint.tensor_names(path)
    spec.auto_class = published.model_class(architecture, () if spec.lacks_weights else stored_names)
    skeleton = _build_supported_skeleton(spec, key)
    spec.is_whole = type(skeleton.config) is type(architecture)
    is_multimodal = skeleton.config.get_text_config() is not skeleton.config
    if is_multimodal:
        sources = [str(path), base] if is_adapter else [base]
        spec.processor_files = published.processor_files(*sources)
    _check_weight_files(spec, skeleton, reads_base_weights, key)
    _limit_vocabulary_to_embedding(spec, skeleton, key)

    trains_tower = model.train_vision and has_vision_tower(spec)
    if is_adapter:
        adapter_names = checkpoint.tensor_names(path) if is_checkpoint else folders.stored_shapes(path)
        lora.retarget_to_multimodal_model(adapter_config, skeleton, adapter_names)
        spec.adapted_kinds = lora.adapted_kinds(adapter_names)
        lora.check_targets(model.lora, spec.adapted_kinds, f"the adapter in {path}")
        spec.lora = adapter_config
    elif model.lora:
        spec.lora = lora.new_config(skeleton, model.lora, base, trains_tower)
    if trains_tower and not spec.lora:
        architecture.dtype = torch.float32  # A run that starts from a checkpoint would otherwise round the tower.
    return spec


class _Base(NamedTuple):
    """The base model that a `model.path` leads to."""

    location: str  # a folder or a hub name
    adapter_config: Any = None  # peft's LoraConfig, if the path is an adapter on this base
    temporary: tempfile.TemporaryDirectory | None = None  # the folder, if a model with random weights was written


def _find_base(model: ModelConfig, seed: int, key: str) -> _Base:
    """Return the base model's folder or hub name for `model.path`, any peft config, and any temporary folder.

    For a LoRA adapter, the base is `model.base`, or else the one that its config names. For a YAML file, a model with
    random weights from `seed` is written to a temporary folder. Any other path is its own base. A path that holds no
    model, or settings that do not suit it, raise a UserError. `key` is the config key that errors name.
    """
    path = Path(model.path)
    base = _Base(model.path)
    if path.is_file() and path.suffix in (".yaml", ".yml"):
        if model.lora:
            raise UserError(
                "model.lora: an adapter on random weights would have no base to load later. Set it to null."
            )
        temporary = tempfile.TemporaryDirectory(prefix="oneloop-")
        scratch.write_model(path, seed, Path(temporary.name))
        base = _Base(temporary.name, temporary=temporary)
    elif (path / "adapter_config.json").exists():
        adapter_config = lora.read_config(path, model.lora, key)
        model_file = folders.full_model_file(path)
        if model_file:
            raise UserError(
                f"{key}: {path} holds both an adapter and a whole model's {model_file}. Move one of them away."
            )
        location = model.base or adapter_config.base_model_name_or_path or ""
        adapter_config.base_model_name_or_path = location
        base = _Base(location, adapter_config)
    elif path.exists() and not (path / "config.json").exists():
        raise UserError(f"{key}: {folders.explain_missing_config(path)}")
    elif not path.exists() and not path.is_absolute() and Path(path.parts[0]).is_dir():
        raise UserError(f"{key}: there is no {path}, though the folder {path.parts[0]} exists.")
    if model.base and not base.adapter_config:
        raise UserError(f"model.base: it is for an adapter, and {model.path} is none. Remove it.")
    return base


def _pop_quantization_config(architecture: Any, base: str, key: str, has_adapter: bool) -> dict[str, Any] | None:
    """Remove and return the `quantization_config` of the transformers config `architecture`, or None if it has none.

    For FP8 and MXFP4, print a note that the model will be dequantized. Any other method raises a UserError. The other
    arguments only word these messages.
    """
    quantization = getattr(architecture, "quantization_config", None)
    if not quantization:
        return None
    method = quantization.get("quant_method")
    if method not in published.DEQUANTIZED_METHODS:
        remedy = "Set model.base to the unquantized model" if has_adapter else "Use the unquantized model"
        raise UserError(f"{key}: '{base}' is quantized, which cannot be trained here. {remedy}.")
    ranks.print0_once(
        f"note: {key}: '{base}' is stored in {method.upper()}. It is dequantized on loading, and so is trained, "
        "sampled and exported at full size."
    )
    del architecture.quantization_config
    return quantization


def _build_supported_skeleton(spec: ModelSpec, key: str) -> Any:
    """Return the transformers model without weights, on the meta device.

    Raise a UserError that names the config key `key` if it is no causal LM, needs a missing library, or is a Reformer.
    """
    try:
        skeleton = spec.skeleton()
    except (ValueError, ImportError) as error:
        problem = "needs another library" if isinstance(error, ImportError) else "is not a causal language model"
        raise UserError(f"{key}: '{spec.base}' {problem} ({summarize_error(error)}).") from None
    if spec.architecture.model_type == "reformer":
        raise UserError(
            f"{key}: a Reformer has a backward pass only in training mode, and models run in eval mode here."
        )
    return skeleton


def _check_weight_files(spec: ModelSpec, skeleton: Any, reads_base_weights: bool, key: str) -> None:
    """Raise a UserError if the weight files of a local base model or of an adapter are missing, damaged or do not fit.

    `skeleton` is the model without weights. The base's files are checked only if `reads_base_weights`, and not in a dry
    run that lacks them. `key` is the config key that the error names.
    """
    problem = None
    if reads_base_weights and not spec.lacks_weights and Path(spec.base).is_dir():
        problem = folders.weights_problem(Path(spec.base), skeleton)
    if not problem and spec.adapter:
        problem = folders.weights_problem(spec.adapter, skeleton, is_adapter=True)
    if problem:
        raise UserError(f"{key}: {problem}")


def _limit_vocabulary_to_embedding(spec: ModelSpec, skeleton: Any, key: str) -> None:
    """Lower `spec.vocab_size` to the number of rows in the model's embedding, if that has fewer.

    Print a note if the tokenizer's added tokens then have no row. Raise a UserError if its regular tokens have none.
    """
    num_rows = skeleton.get_input_embeddings().num_embeddings
    if num_rows < spec.tokenizer.vocab_size:
        raise UserError(f"{key}: the tokenizer has {spec.tokenizer.vocab_size} tokens, but the model only {num_rows}.")
    spec.vocab_size = min(spec.vocab_size, num_rows)
    unembedded = spec.unembedded_tokens
    if unembedded:  # Gemma 3's text models are published with such tokens.
        ranks.print0_once(
            f"note: {key}: the embedding has {num_rows} rows, and none for these tokens of the tokenizer: "
            f"{', '.join(unembedded):.200}. They are never sampled, and an example that holds one is refused."
        )
