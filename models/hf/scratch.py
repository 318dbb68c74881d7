"""A model with random weights and a byte-level tokenizer, from a few lines of YAML. Nothing is downloaded."""

import copy
from pathlib import Path
from typing import Any

import psutil
import torch
from pydantic import Field
from safetensors.torch import save_model
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from oneloop.runtime.errors import UserError, brief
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
    model_type: Text
    """An architecture of transformers, such as `qwen3`."""
    settings: dict[str, Any] = Field(default_factory=dict)
    """Arguments of its config class."""
    words: list[Text] = Field(default_factory=list)
    """Strings that get a token of their own, beside the 256 bytes."""


def byte_tokenizer(words: list[str]) -> Any:
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({character: i for i, character in enumerate(alphabet)}, merges=[]))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens([END, *(f"<|{role}|>" for role in ROLES)])
    backend.add_tokens(words)
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=END, pad_token=END, chat_template=CHAT_TEMPLATE)


def write_model(description: Path, seed: int, folder: Path) -> None:
    wanted = validate(ScratchModel, yaml_text.read(description), f"model.path ({description.name})")
    tokenizer = byte_tokenizer(wanted.words)
    ids = {"vocab_size": len(tokenizer), "eos_token_id": tokenizer.eos_token_id}
    with torch.random.fork_rng(devices=[]):
        try:
            if any("layer" in key and isinstance(n, int) and n > MAX_LAYERS for key, n in wanted.settings.items()):
                raise ValueError(f"it may have {MAX_LAYERS} layers")
            config = AutoConfig.for_model(
                wanted.model_type, bos_token_id=None, pad_token_id=None, **(ids | wanted.settings)
            )
            with torch.device("meta"):
                size = 4 * AutoModelForCausalLM.from_config(copy.deepcopy(config)).num_parameters()
            if size > psutil.virtual_memory().total:
                raise ValueError(f"its weights would take {size / 2**30:,.0f} GiB, more than this machine has")
            torch.manual_seed(derive_seed(seed, "weights"))
            model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
        except Exception as error:
            raise UserError(f"model.path: cannot build the model of {description} ({brief(error)}).") from None
    config.architectures = [type(model).__name__]
    config.save_pretrained(folder)  # the model's own save_pretrained writes on rank 0 alone
    save_model(model, str(folder / "model.safetensors"), metadata={"format": "pt"})
    tokenizer.save_pretrained(folder)
