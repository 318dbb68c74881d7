"""Dequantize FP8 weights: multiply each stored value by the scale of its block, of its row, or of the whole tensor.

We do not use transformers for this. It derives the block size from the number of scales, which is wrong where the last
block is short. It also ignores scales whose names it does not know, and then uses the unscaled values as weights.
"""

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from oneloop.runtime.errors import UserError

SCALE_SUFFIXES = ("_scale_inv", "_scale")  # Despite the first name, the weight is multiplied by either kind of scale.
ACTIVATION_SCALES = ("input_scale", "activation_scale", "k_scale", "v_scale", "kv_scale", "q_scale", "prob_scale")


def is_fp8(tensor: Tensor) -> bool:
    """Whether the tensor has any of the 8-bit floating-point dtypes."""
    return tensor.dtype.is_floating_point and tensor.dtype.itemsize == 1


def dequantize(stored: Mapping[str, Tensor], block: Sequence[int] | None, dtype: torch.dtype) -> dict[str, Tensor]:
    """Return a state dict in which each FP8 weight is multiplied by its scales and cast to `dtype`.

    The scales of weights and of activations are left out. `block` is the quantization config's `weight_block_size`.
    Raise a UserError if an FP8 weight has no single fitting scale tensor, or if another weight has one.
    """
    tensors = {name: tensor for name, tensor in stored.items() if not name.endswith(ACTIVATION_SCALES)}
    possible_scale_names = {name + suffix for name in stored for suffix in SCALE_SUFFIXES}
    weight_names = [name for name in tensors if name not in possible_scale_names]
    for name in weight_names:
        weight = tensors[name]
        scale_names = [name + suffix for suffix in SCALE_SUFFIXES if name + suffix in tensors]
        if not is_fp8(weight):
            if scale_names:
                raise UserError(f"{name} has a scale of quantization, but is {weight.dtype} and not FP8.")
            continue
        if len(scale_names) != 1:
            raise UserError(f"{name} is quantized to FP8, and has {len(scale_names)} scales beside it, not one.")
        scales = tensors.pop(scale_names[0])
        tensors[name] = (weight.float() * _expand_scales(scales, weight, block, name)).to(dtype)
    return tensors


def _expand_scales(scales: Tensor, weight: Tensor, block: Sequence[int] | None, name: str) -> Tensor:
    """Return an FP8 weight's scales in fp32, in a shape that broadcasts to the weight.

    With a `block` size, each scale is repeated over its block. uint8 scales are decoded as powers of 2. Scales of an
    unknown dtype or shape raise a UserError that mentions the weight's `name`.
    """
    if scales.dtype == torch.uint8:  # These are exponents of 2, with a bias of 127.
        scales = (scales.float() - 127).exp2()
    if not scales.dtype.is_floating_point:
        raise UserError(f"the scales of the quantized {name} are {scales.dtype}, which is no known form.")
    scales = scales.float()
    if block and weight.dim() >= 2:
        *experts, rows, columns = weight.shape
        if list(scales.shape) == [*experts, math.ceil(rows / block[0]), math.ceil(columns / block[1])]:
            return scales.repeat_interleave(block[0], -2).repeat_interleave(block[1], -1)[..., :rows, :columns]
    elif scales.numel() == 1:
        return scales.reshape(())
    elif scales.dim() == weight.dim():
        if all(num_scales in (1, size) for num_scales, size in zip(scales.shape, weight.shape, strict=True)):
            return scales
    raise UserError(
        f"the quantized {name} has the shape {list(weight.shape)} and scales of the shape {list(scales.shape)}, which "
        f"do not fit the weight_block_size {block} of its config.json."
    )
