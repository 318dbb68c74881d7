"""The class, processor files and quantization with which a model is published.

An export keeps the model's class and processor files. layout.py does the same for its tensors' names and shapes.
"""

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
DEQUANTIZED_METHODS = ("mxfp4", "fp8")  # Publishers ship these in place of bf16, so they are dequantized on loading.


def model_class(architecture: Any, stored_names: Collection[str]) -> Any:
    """Return the Auto class to load a model with: AutoModelForImageTextToText or AutoModelForCausalLM.

    A vision-language model gets the first. But if it also has a text-only class, it gets the second when its config
    `architecture` names that class, or when its files have no vision tensors. `stored_names` are the names of the
    tensors in the files, or empty if they are not known.
    """
    vision_class = transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING.get(type(architecture), None)
    text_class = transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(type(architecture), None)
    if not vision_class or vision_class is text_class or architecture.is_encoder_decoder:
        return transformers.AutoModelForCausalLM
    if text_class:
        config_names_text_class = text_class.__name__ in (architecture.architectures or ())
        files_lack_tower = stored_names and not any("visual" in name or "vision" in name for name in stored_names)
        if config_names_text_class or files_lack_tower:
            return transformers.AutoModelForCausalLM
    return transformers.AutoModelForImageTextToText


def processor_files(*sources: str) -> dict[str, bytes]:
    """Return the contents of the processor's config files by name, from the first folder or hub model that has any.

    The files are not parsed, because building a processor may need torchvision.
    """
    for source in sources:
        contents = hub.read_once(source, functools.partial(_read_processor_files, source))
        if contents:
            return contents
    return {}


def _read_processor_files(source: str) -> dict[str, bytes]:
    """Return the bytes of each processor config (image, video, audio, chat template) that the model has, by file name.

    `source` is the model's folder or hub name. A hub model's files are downloaded.
    """
    files = (hub.optional_file(source, name) for name in PROCESSOR_FILES)
    return {file.name: file.read_bytes() for file in files if file}


def dequantization_arguments(method: str | None) -> dict[str, Any]:
    """Return the arguments that make `from_pretrained` dequantize if `method` is "mxfp4", and {} for any other."""
    if method == "mxfp4":
        return {"quantization_config": transformers.Mxfp4Config(dequantize=True)}
    return {}
