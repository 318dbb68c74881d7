"""Build a model with random weights and a byte-level tokenizer from a few lines of YAML. Nothing is downloaded."""

import copy
from pathlib import Path
from typing import Any

import torch
from pydantic import Field
from safetensors.torch import save_model
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from oneloop.runtime.device import host_memory
from oneloop.runtime.errors import UserError, summarize_error
from oneloop.runtime.ranks import derive_seed
from oneloop.settings import yaml_text
from oneloop.settings.fields import Section, Text
from oneloop.settings.validate import validate

MAX_LAYERS = 1000
END = "<|end|>"
ROLES = ("system", "user", "assistant", "tool")
CHAT_TEMPLATE = (
    "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}{% if m.role == 'assistant' %}<|end|>{% endif %}"
    "{% endfor %}{% if add_generation_prompt %}<|assistant|>{% endif %}"
)


class ScratchModel(Section):
    """The YAML file that describes a model with random weights."""

    model_type: Text
    """An architecture of transformers, such as `qwen3`."""
    settings: dict[str, Any] = Field(default_factory=dict)
    """Arguments of its config class."""
    words: list[Text] = Field(default_factory=list)
    """Strings that get a token of their own, beside the 256 bytes."""


def byte_tokenizer(words: list[str]) -> Any:
    """Build a tokenizer with a simple chat template, and one token for each byte, chat marker and entry of `words`."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({character: i for i, character in enumerate(alphabet)}, merges=[]))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens([END, *(f"<|{role}|>" for role in ROLES)])
    backend.add_tokens(words)
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=END, pad_token=END, chat_template=CHAT_TEMPLATE)


def write_model(description: Path, seed: int, folder: Path) -> None:
    """Build the model that the YAML file `description` describes, with random weights from `seed`, and save it.

    `folder` gets its config, its fp32 weights and a byte-level tokenizer. Raise a UserError if the model cannot be
    built, or is too large.
    """
    scratch = validate(ScratchModel, yaml_text.read(description), f"model.path ({description.name})")
    tokenizer = byte_tokenizer(scratch.words)
    settings = {"vocab_size": len(tokenizer), "eos_token_id": tokenizer.eos_token_id} | scratch.settings
    with torch.random.fork_rng(devices=[]):
        try:
            _check_number_of_layers(scratch.settings)
            config = AutoConfig.for_model(scratch.model_type, bos_token_id=None, pad_token_id=None, **settings)
            _check_fits_in_memory(config)
            torch.manual_seed(derive_seed(seed, "weights"))
            model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
        except Exception as error:
            raise UserError(
                f"model.path: cannot build the model of {description} ({summarize_error(error)})."
            ) from None
    config.architectures = [type(model).__name__]
    config.save_pretrained(folder)  # The model's own `save_pretrained` would write on rank 0 only.
    save_model(model, str(folder / "model.safetensors"), metadata={"format": "pt"})
    tokenizer.save_pretrained(folder)


def _check_number_of_layers(settings: dict[str, Any]) -> None:
    """Raise a ValueError if a setting asks for more than `MAX_LAYERS` layers."""
    for key, value in settings.items():
        if "layer" in key and isinstance(value, int) and value > MAX_LAYERS:
            raise ValueError(f"it may have {MAX_LAYERS} layers")


def _check_fits_in_memory(config: Any) -> None:
    """Raise a ValueError if the model's fp32 weights would take more memory than the machine has."""
    with torch.device("meta"):
        num_parameters = AutoModelForCausalLM.from_config(copy.deepcopy(config)).num_parameters()
    num_bytes = torch.float32.itemsize * num_parameters
    if num_bytes > host_memory():
        raise ValueError(f"its weights would take {num_bytes / 2**30:,.0f} GiB, more than this machine has")
