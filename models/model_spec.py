"""All that can be known of `model.path` without reading weights."""

import copy
import dataclasses
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from accelerate import init_empty_weights
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, GenerationConfig
from transformers.utils import logging

from oneloop.models import lora, scratch
from oneloop.runtime import checkpoint
from oneloop.runtime.errors import UserError, brief
from oneloop.settings.schema import ModelConfig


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
    temporary: tempfile.TemporaryDirectory | None = None
    agents: int = 1  # sets of weights that it holds
    agent: int = 0  # the set that the fields above describe

    def of_agent(self, agent: int) -> "ModelSpec":
        if self.checkpoint:
            return dataclasses.replace(self, agent=agent)
        return read_model_spec(ModelConfig(path=str(Path(self.name, f"agent_{agent}"))))

    @property
    def stop_ids(self) -> list[int]:
        declared = (self.generation.eos_token_id, getattr(self.architecture, "eos_token_id", None))
        ids = [i for value in declared for i in (value if isinstance(value, list) else [value])]
        return [i for i in ids if i is not None and i < self.vocab_size]

    @property
    def max_length(self) -> int | None:
        return getattr(self.architecture.get_text_config(), "max_position_embeddings", None)

    def skeleton(self) -> Any:
        """The stock model with its parameters on the meta device, and its buffers computed."""
        with init_empty_weights(include_buffers=False):
            model = AutoModelForCausalLM.from_config(copy.deepcopy(self.architecture), dtype=torch.float32)
        model.tie_weights()  # moving to the meta device undid it
        model.generation_config = self.generation
        return model

    def describe_in(self, folder: Path) -> None:
        """Write all but the weights, so that `folder` can serve as a `model.path`."""
        self.tokenizer.save_pretrained(folder)
        if self.lora:
            self.lora.save_pretrained(folder)
        else:
            self.architecture.save_pretrained(folder)
            self.generation.to_json_file(folder / "generation_config.json")


def read_model_spec(model: ModelConfig, seed: int = 0, key: str = "model.path") -> ModelSpec:
    logging.disable_progress_bar()  # of transformers, which every rank would draw
    path, base, temporary, adapter_config = Path(model.path), model.path, None, None
    if (path / "agent_0").is_dir():
        first = read_model_spec(model.model_copy(update={"path": str(path / "agent_0")}), seed, key)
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
        base = adapter_config.base_model_name_or_path
    elif path.exists() and not (path / "config.json").exists():
        inside = [name for name in ("final", "best") if (path / name).is_dir()]
        raise UserError(f"{key}: {path} holds no model." + (f" Did you mean {path / inside[0]}?" if inside else ""))
    elif not path.exists() and not path.is_absolute() and Path(path.parts[0]).is_dir():
        raise UserError(f"{key}: there is no {path}, though the folder {path.parts[0]} exists.")
    is_checkpoint = checkpoint.is_checkpoint(path)
    if is_checkpoint:
        checkpoint.check(path)
        if model.lora and not adapter_config:
            raise UserError(f"model.lora: an adapter's base must be an export, not the checkpoint {path}.")
    elif path.is_dir() and not any(path.glob("*.safetensors")) and not any(path.glob("*.bin")):
        raise UserError(f"{key}: {path} holds no weights.")

    try:
        architecture = AutoConfig.from_pretrained(base)
        tokenizer = AutoTokenizer.from_pretrained(path if (path / "tokenizer_config.json").exists() else base)
    except Exception as error:
        raise UserError(f"{key}: cannot open '{base}' as a folder or a hub model ({brief(error)}).") from None
    try:
        generation = GenerationConfig.from_pretrained(base)
    except OSError:  # the file is optional
        generation = GenerationConfig.from_model_config(architecture)
    # Limits are checked where they apply. Raising `model_max_length` instead would reach the exports.
    tokenizer.deprecation_warnings["sequence-length-is-longer-than-the-specified-maximum"] = True
    spec = ModelSpec(model.path, base, architecture, generation, tokenizer, max(tokenizer.get_vocab().values()) + 1)
    spec.temporary, spec.checkpoint = temporary, path if is_checkpoint else None
    spec.agents = checkpoint.count_agents(path) if is_checkpoint else 1
    spec.adapter = path if adapter_config and not is_checkpoint else None

    try:
        skeleton = spec.skeleton()
    except ValueError as error:
        raise UserError(f"{key}: '{base}' is not a causal language model ({brief(error)}).") from None
    if getattr(architecture, "quantization_config", None):
        raise UserError(f"{key}: '{base}' is quantized, which cannot be trained here. Use the unquantized model.")
    if (rows := skeleton.get_input_embeddings().num_embeddings) < tokenizer.vocab_size:
        raise UserError(f"{key}: the tokenizer has {tokenizer.vocab_size} tokens, but the model only {rows}.")
    spec.vocab_size = min(spec.vocab_size, rows)
    spec.lora = adapter_config or (model.lora and lora.new_config(skeleton, model.lora, base))
    return spec
