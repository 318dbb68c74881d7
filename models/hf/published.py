"""The form in which a model is published, which its exports keep. layout.py has the same for its tensors."""

import functools
from collections.abc import Collection
from typing import Any

import transformers

from oneloop.models.hf import hub

PROCESSOR_FILES = (
    "processor_config.json",
    "preprocessor_config.json",
    "video_preprocessor_config.json",
    "audio_tokenizer_config.json",
    "chat_template.json",
)
DEQUANTIZED = ("mxfp4", "fp8")  # what publishers ship in place of bf16


def model_class(architecture: Any, stored: Collection[str]) -> Any:
    """The Auto class that builds the whole model. `stored` are its tensors' names, where they are known.

    For Qwen3.5, AutoModelForCausalLM builds the text model alone. That is right only if the files hold nothing else.
    """
    whole = transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING.get(type(architecture), None)
    causal = transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(type(architecture), None)
    if not whole or whole is causal or architecture.is_encoder_decoder:
        return transformers.AutoModelForCausalLM
    is_named = causal and causal.__name__ in (architecture.architectures or ())
    lacks_tower = causal and stored and not any("visual" in name or "vision" in name for name in stored)
    return transformers.AutoModelForCausalLM if is_named or lacks_tower else transformers.AutoModelForImageTextToText


def processor_files(*sources: str) -> dict[str, bytes]:
    """From the first that has any. They are copied unread: building a processor may need torchvision."""
    for source in sources:
        if found := hub.read_once(source, functools.partial(_processor_files, source)):
            return found
    return {}


def _processor_files(source: str) -> dict[str, bytes]:
    files = (hub.optional_file(source, name) for name in PROCESSOR_FILES)
    return {file.name: file.read_bytes() for file in files if file}


def dequantizing(method: str | None) -> dict[str, Any]:
    """Arguments of `from_pretrained`. FP8 does not go this way: see fp8.py."""
    return {"quantization_config": transformers.Mxfp4Config(dequantize=True)} if method == "mxfp4" else {}
