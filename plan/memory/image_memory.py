"""The vision tower's part of the memory plan."""

from typing import NamedTuple

import torch

from oneloop.models.hf.model_spec import ModelSpec
from oneloop.models.loading import frozen_tower_dtype
from oneloop.models.shapes import Shapes
from oneloop.models.vision.tower import kept_bytes
from oneloop.plan.phase_spec import PhaseSpec


class ImageBytes(NamedTuple):
    """On each rank."""

    most_tokens: int  # of one image
    kept: float  # a frozen tower's features
    updating: float  # pixels and the tower's activations
    sampling: float


def with_trained_tower(spec: PhaseSpec, shapes: Shapes) -> Shapes:
    """If all its weights are trained, they count as the embeddings do, with which they are gathered."""
    if not (spec.images and spec.config.model.train_vision) or shapes.adapted:
        return shapes
    total, embeddings = shapes.total + shapes.tower, shapes.embeddings + shapes.tower
    return shapes._replace(total=total, trained=total, embeddings=embeddings, tower=0)


def frozen_tower(spec: PhaseSpec, model: ModelSpec, shapes: Shapes, size: int) -> int:
    """It is whole on each rank."""
    computing = torch.bfloat16 if size == 2 else torch.float32
    return shapes.tower * frozen_tower_dtype(model, computing if spec.images else None).itemsize


def image_bytes(spec: PhaseSpec, shapes: Shapes, size: int, ranks: int, tokens: int, recomputes: bool) -> ImageBytes:
    """For a micro-batch of so many tokens, all of which may be images'."""
    assert spec.images
    vision, expansions = spec.model.architecture.vision_config, spec.images.expansions
    largest = max(expansions, key=lambda expansion: expansion.pixels)
    most = spec.images.most_in_a_prompt * spec.config.train.prompts_per_step
    pixels = largest.pixels * max(1, min(most, tokens / largest.tokens))
    # What a layer keeps of a patch: two norms' inputs, attention's tensors, and the MLP's.
    in_a_layer = ((8 + 8 * size) * vision.hidden_size + 3 * size * vision.intermediate_size) / vision.patch_size**2
    layers = getattr(vision, "depth", None) or vision.num_hidden_layers
    read = 3 * 4 * getattr(vision, "temporal_patch_size", 1) * pixels
    one_layer = largest.pixels * in_a_layer
    teacher = spec.teacher.model if spec.teacher and spec.teacher.kind == "model" else None
    kept = kept_bytes(spec.config, teacher.architecture, spec.images, ranks, size) if teacher else 0
    if not (spec.config.model.train_vision or shapes.adapts_tower):
        kept += kept_bytes(spec.config, spec.model.architecture, spec.images, ranks, size)
        return ImageBytes(largest.tokens, kept, one_layer, one_layer)
    held = size * vision.hidden_size / vision.patch_size**2 if recomputes else in_a_layer
    return ImageBytes(largest.tokens, kept, read + layers * pixels * held + 2 * one_layer, one_layer)
