"""The vision tower's part of the memory plan. `itemsize` is the bytes of a number in the compute dtype."""

from typing import NamedTuple

import torch

from oneloop.models.hf.model_spec import ModelSpec
from oneloop.models.loading import frozen_tower_dtype
from oneloop.models.shapes import Shapes
from oneloop.models.vision.tower import feature_cache_bytes
from oneloop.plan.phase_spec import PhaseSpec


class ImageBytes(NamedTuple):
    """The bytes that images take on each rank, beside the vision tower's weights."""

    most_tokens: int  # the tokens of the largest image
    kept: float  # the cached features of a frozen tower
    updating: float  # the pixels and the tower's activations during the update
    sampling: float  # the tower's activations while sampling


def with_trained_tower(spec: PhaseSpec, shapes: Shapes) -> Shapes:
    """Return the model's parameter counts with the vision tower among the trained weights, if it is fully fine-tuned.

    The copy adds the tower's parameters to `total`, `trained` and `embeddings`, with which they are all-gathered, and
    has 0 as `tower`. With LoRA, a frozen tower or no images, `shapes` is returned as it is.
    """
    if not (spec.images and spec.config.model.train_vision) or shapes.adapted:
        return shapes
    total = shapes.total + shapes.tower
    return shapes._replace(total=total, trained=total, embeddings=shapes.embeddings + shapes.tower, tower=0)


def frozen_tower_bytes(spec: PhaseSpec, model: ModelSpec, shapes: Shapes, itemsize: int) -> int:
    """Return the bytes of a frozen vision tower's weights, which every rank holds unsharded. It is 0 without one.

    The tower is counted in the dtype that the model's files store it in, or in the compute dtype if that is wider and
    the data has images. `itemsize` only names the compute dtype: 2 means bf16, and 4 means fp32.
    """
    compute_dtype = torch.bfloat16 if itemsize == 2 else torch.float32
    return shapes.tower * frozen_tower_dtype(model, compute_dtype if spec.images else None).itemsize


def image_bytes(
    spec: PhaseSpec, shapes: Shapes, itemsize: int, ranks: int, tokens: int, recomputes: bool
) -> ImageBytes:
    """Estimate the bytes on each rank that images take, beside the vision tower's weights.

    The result has the largest image's token count, the bytes of frozen towers' cached features, and the tower's working
    bytes in training and in generation. `itemsize` is the bytes of a number in the compute dtype, `tokens` the most
    image tokens in a micro-batch, and `recomputes` says whether activation checkpointing is on.
    """
    assert spec.images
    vision = spec.model.architecture.vision_config
    largest_image = max(spec.images.expansions, key=lambda expansion: expansion.pixels)
    # For each patch, a layer keeps the inputs of two norms, attention's tensors and the MLP's.
    layer_bytes_per_patch = (8 + 8 * itemsize) * vision.hidden_size + 3 * itemsize * vision.intermediate_size
    layer_bytes_per_pixel = layer_bytes_per_patch / vision.patch_size**2
    one_layer = largest_image.pixels * layer_bytes_per_pixel

    cached_features = 0
    if spec.teacher and spec.teacher.kind == "model":
        cached_features += feature_cache_bytes(
            spec.config, spec.teacher.model.architecture, spec.images, ranks, itemsize
        )
    if not (spec.config.model.train_vision or shapes.adapts_tower):
        cached_features += feature_cache_bytes(spec.config, spec.model.architecture, spec.images, ranks, itemsize)
        return ImageBytes(largest_image.tokens, cached_features, updating=one_layer, sampling=one_layer)

    images_in_a_step = spec.images.max_per_prompt * spec.config.train.prompts_per_step
    pixels = largest_image.pixels * max(1, min(images_in_a_step, tokens / largest_image.tokens))
    pixel_bytes = 3 * 4 * getattr(vision, "temporal_patch_size", 1) * pixels
    layers = getattr(vision, "depth", None) or vision.num_hidden_layers
    kept_per_pixel = itemsize * vision.hidden_size / vision.patch_size**2 if recomputes else layer_bytes_per_pixel
    updating = pixel_bytes + layers * pixels * kept_per_pixel + 2 * one_layer
    return ImageBytes(largest_image.tokens, cached_features, updating=updating, sampling=one_layer)
