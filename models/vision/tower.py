"""Run a model's vision tower, which turns an image into the features that replace its tokens' embeddings.

Shapes: K tokens of an image, W the language model's width, F layers that get features (more than one in Qwen3-VL).
"""

import math
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from oneloop.models import parts
from oneloop.models.linear import fixed_weights
from oneloop.models.recompute import with_activation_checkpointing
from oneloop.models.vision.processor import Images
from oneloop.settings.schema import Config

MAX_CACHE_BYTES = 1 << 30
MIN_CACHED_IMAGES = 256  # Within the limits on its size, the cache holds this many images even if a step has fewer.


def feature_cache_bytes(config: Config, architecture: Any, images: Images, num_ranks: int, itemsize: int) -> int:
    """Return the size in bytes, at most 1 GiB, for one rank's cache of the vision encoder's image features.

    The cache has room for the prompts that the rank samples in one training step, and for as many again that it trains
    on. `architecture` is the transformers config, and `itemsize` is the bytes per element of the features' dtype.
    """
    num_prompts = 2 * math.ceil(config.train.prompts_per_step / num_ranks)
    num_images = max(MIN_CACHED_IMAGES, num_prompts * images.max_per_prompt)
    max_image_tokens = max(expansion.tokens for expansion in images.expansions)
    num_tokens = min(num_prompts * config.rollout.max_prompt_tokens, num_images * max_image_tokens)
    deepstack_layers = getattr(architecture.vision_config, "deepstack_visual_indexes", None) or ()
    bytes_per_token = (1 + len(deepstack_layers)) * architecture.get_text_config().hidden_size * itemsize
    return min(MAX_CACHE_BYTES, num_tokens * bytes_per_token)


class Tower:
    """A model's vision tower and projector, with a cache of recent images' features if they are frozen.

    Each image has a forward pass of its own, so its features depend neither on its batch nor on the cache.
    """

    def __init__(self, model: Any, images: Images, dtype: torch.dtype, device: torch.device, cache_bytes: int) -> None:
        """Find the model's vision encoder and projector, note whether they are trained, and start a feature cache.

        `images` is the numbered list of the data's images, and `cache_bytes` limits the cache's size.
        """
        self.model = model
        self.images = images
        self.dtype = dtype
        self.device = device
        self.cache_bytes = cache_bytes
        self.modules = [model.get_submodule(name) for name in parts.tower(model)]
        self.is_trained = bool(self._trained_weights())
        self.num_encoded = 0  # how many images have gone through the tower since this count was last reset
        self._cache: dict[int, Tensor] = {}  # by image number, from the least recently used to the most

    def features(self, numbers: Sequence[int]) -> list[Tensor]:
        """Return the vision encoder's features [layers, image tokens, hidden size] for each of these image numbers.

        There is one layer, except in Qwen3-VL. A repeated image is encoded once. If the encoder is frozen, features
        come from an LRU cache where possible, and new ones are added to it.
        """
        features = {}
        uncached = []
        for number in dict.fromkeys(numbers):
            if number in self._cache:
                features[number] = self._cache.pop(number)
            else:
                uncached.append(number)
        for number, pixel_inputs in zip(uncached, self.images.pixels(uncached), strict=True):
            features[number] = self._encode(pixel_inputs)
        if not self.is_trained:
            self._cache |= features
            self._evict_least_recently_used()
        return [features[number] for number in numbers]

    def _evict_least_recently_used(self) -> None:
        """Drop the least recently used images' features until the cache is within its size limit."""
        excess_bytes = sum(features.nbytes for features in self._cache.values()) - self.cache_bytes
        while excess_bytes > 0:
            oldest = next(iter(self._cache))
            excess_bytes -= self._cache.pop(oldest).nbytes

    def zero_with_gradient(self) -> Tensor | float:
        """Return a zero that depends on each trained vision weight, so that adding it gives each of them a gradient.

        FSDP needs gradients for the same weights on all ranks, including a rank whose micro-batch has no image. If the
        tower is frozen or gradients are off, the result is a plain 0.0.
        """
        if not (self.is_trained and torch.is_grad_enabled()):
            return 0.0
        first_elements = [weight.flatten()[0].to(self.dtype) for weight in self._trained_weights()]
        return torch.stack(first_elements).sum() * 0

    def autocast(self) -> AbstractContextManager:
        """Return a context in which the tower computes in the network's dtype, even if its weights have another.

        A frozen tower that is stored in fp32 stays in fp32, so that an export of the full model has it unchanged.
        """
        weight_dtype = next(self.modules[0].parameters()).dtype
        if weight_dtype == self.dtype:
            return nullcontext()
        return torch.autocast(self.device.type, self.dtype, cache_enabled=False)

    def enable_activation_checkpointing(self) -> None:
        """Turn on activation checkpointing for the tower's layers, if the tower is trained."""
        if not self.is_trained:
            return
        module_lists = [
            child for module in self.modules for child in module.modules() if isinstance(child, nn.ModuleList)
        ]
        layers = max(module_lists, key=len)
        for layer in layers:
            layer.forward = with_activation_checkpointing(layer.forward, selective=False)

    def _trained_weights(self) -> list[Tensor]:
        """Return the parameters of the vision encoder and projector that require a gradient."""
        return [weight for module in self.modules for weight in module.parameters() if weight.requires_grad]

    def _encode(self, pixel_inputs: dict[str, Tensor]) -> Tensor:
        """Run the vision encoder and projector on one image, and return its features [layers, tokens, hidden size].

        There is one layer, plus any DeepStack layers of Qwen3-VL. The features have a gradient only if the encoder is
        trained. This also adds 1 to `num_encoded`.
        """
        self.num_encoded += 1
        needs_gradient = self.is_trained and torch.is_grad_enabled()
        with torch.inference_mode(False), torch.set_grad_enabled(needs_gradient), fixed_weights(False), self.autocast():
            inputs = {name: value.to(self.device) for name, value in pixel_inputs.items()}
            output = self.model.base_model.get_image_features(**inputs, return_dict=True)
            features_by_layer = []
            for features in [output.pooler_output, *(output.get("deepstack_features") or ())]:
                is_in_parts = features[0].dim() > 1  # A model gives either [K, W], or several parts [some of K, W].
                features_by_layer.append(torch.cat(list(features)) if is_in_parts else features)
            return torch.stack(features_by_layer).to(self.dtype)
