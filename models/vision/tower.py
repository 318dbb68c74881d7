"""From images to the features that take their tokens' places, through the stock vision tower.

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
from oneloop.models.recompute import recomputed
from oneloop.models.vision.processor import Images
from oneloop.settings.schema import Config

MAX_KEPT_BYTES = 1 << 30
FEW_IMAGES = 256  # are kept where there is room, even if a step has fewer


def kept_bytes(config: Config, architecture: Any, images: Images, ranks: int, size: int) -> int:
    """Room for the features of the prompts that a rank samples in a step, and of as many that it trains on."""
    prompts = 2 * math.ceil(config.train.prompts_per_step / ranks)
    count = max(FEW_IMAGES, prompts * images.most_in_a_prompt)
    tokens = min(prompts * config.rollout.max_prompt_tokens, count * max(own.tokens for own in images.expansions))
    fed = 1 + len(getattr(architecture.vision_config, "deepstack_visual_indexes", None) or ())
    return min(MAX_KEPT_BYTES, tokens * fed * architecture.get_text_config().hidden_size * size)


class Tower:
    """Each image goes through alone, so its features do not depend on its batch, or on whether they were kept."""

    def __init__(self, model: Any, images: Images, dtype: torch.dtype, device: torch.device, room: int) -> None:
        self.model, self.images, self.dtype, self.device, self.room = model, images, dtype, device, room
        self.modules = [model.get_submodule(name) for name in parts.tower(model)]
        self.is_trained, self.passes = bool(self._trained()), 0
        self._kept: dict[int, Tensor] = {}  # of a frozen tower, the last used last

    def features(self, numbers: Sequence[int]) -> list[Tensor]:
        """[F, K, W] of each. An image that is named twice is computed once."""
        known = {number: self._kept.pop(number) for number in numbers if number in self._kept}
        missing = [number for number in dict.fromkeys(numbers) if number not in known]
        known |= zip(missing, map(self._computed, self.images.pixels(missing)), strict=True)
        if not self.is_trained:
            self._kept |= known
            excess = sum(kept.nbytes for kept in self._kept.values()) - self.room
            while excess > 0:
                excess -= self._kept.pop(next(iter(self._kept))).nbytes
        return [known[number] for number in numbers]

    def touch(self) -> Tensor | float:
        """Zero, with a gradient for each trained weight. FSDP needs the same ones on a rank that has no image."""
        if not (self.is_trained and torch.is_grad_enabled()):
            return 0.0
        return torch.stack([weight.flatten()[0].to(self.dtype) for weight in self._trained()]).sum() * 0

    def casting(self) -> AbstractContextManager:
        """A frozen tower that is stored in fp32 is held so, and a full export then has it unchanged."""
        is_wider = next(self.modules[0].parameters()).dtype != self.dtype
        return torch.autocast(self.device.type, self.dtype, cache_enabled=False) if is_wider else nullcontext()

    def recompute_layers(self) -> None:
        lists = [own for module in self.modules for own in module.modules() if isinstance(own, nn.ModuleList)]
        for layer in max(lists, key=len) if self.is_trained else ():
            layer.forward = recomputed(layer.forward, selective=False)

    def _trained(self) -> list[Tensor]:
        return [weight for module in self.modules for weight in module.parameters() if weight.requires_grad]

    def _computed(self, pixels: dict[str, Tensor]) -> Tensor:
        self.passes += 1
        has_gradient = self.is_trained and torch.is_grad_enabled()
        with torch.inference_mode(False), torch.set_grad_enabled(has_gradient), fixed_weights(False), self.casting():
            inputs = {name: value.to(self.device) for name, value in pixels.items()}
            output = self.model.base_model.get_image_features(**inputs, return_dict=True)
            layers = [output.pooler_output, *(output.get("deepstack_features") or ())]
            return torch.stack([torch.cat(list(own)) if own[0].dim() > 1 else own for own in layers]).to(self.dtype)
