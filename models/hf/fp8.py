"""Dequantize FP8 weights: each is its code times the scale of its block, of its row, or of the whole tensor.

transformers takes the block size from the number of scales, which is wrong where the last block is short. It also
passes over scales whose names it does not know, and leaves the bare codes as weights.
"""

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from oneloop.runtime.errors import UserError

SCALE_SUFFIXES = ("_scale_inv", "_scale")  # Despite the first name, both are multiplied by.
OF_ACTIVATIONS = ("input_scale", "activation_scale", "k_scale", "v_scale", "kv_scale", "q_scale", "prob_scale")


def is_fp8(tensor: Tensor) -> bool:
    return tensor.dtype.is_floating_point and tensor.dtype.itemsize == 1


def dequantize(stored: Mapping[str, Tensor], block: Sequence[int] | None, dtype: torch.dtype) -> dict[str, Tensor]:
    """The tensors without their scales. `block` is the config's `weight_block_size`."""
    tensors = {name: tensor for name, tensor in stored.items() if not name.endswith(OF_ACTIVATIONS)}
    scale_names = {name + suffix for name in stored for suffix in SCALE_SUFFIXES}
    for name in [name for name in tensors if name not in scale_names]:
        found = [name + suffix for suffix in SCALE_SUFFIXES if name + suffix in tensors]
        if is_fp8(tensors[name]) and len(found) != 1:
            raise UserError(f"{name} is quantized to FP8, and has {len(found)} scales beside it, not one.")
        if found and not is_fp8(tensors[name]):
            raise UserError(f"{name} has a scale of quantization, but is {tensors[name].dtype} and not FP8.")
        if found:
            codes = tensors[name]
            tensors[name] = (codes.float() * _scale_of_each_code(tensors.pop(found[0]), codes, block, name)).to(dtype)
    return tensors


def _scale_of_each_code(scales: Tensor, codes: Tensor, block: Sequence[int] | None, name: str) -> Tensor:
    """A tensor that broadcasts to the codes. Fused experts have a leading dimension, and so have their scales."""
    if scales.dtype == torch.uint8:  # exponents, with a bias of 127
        scales = (scales.float() - 127).exp2()
    if not scales.dtype.is_floating_point:
        raise UserError(f"the scales of the quantized {name} are {scales.dtype}, which is no known form.")
    scales = scales.float()
    if block and codes.dim() >= 2:
        *experts, rows, columns = codes.shape
        if list(scales.shape) == [*experts, math.ceil(rows / block[0]), math.ceil(columns / block[1])]:
            return scales.repeat_interleave(block[0], -2).repeat_interleave(block[1], -1)[..., :rows, :columns]
    elif scales.numel() == 1:
        return scales.reshape(())
    elif scales.dim() == codes.dim() and all(n in (1, size) for n, size in zip(scales.shape, codes.shape, strict=True)):
        return scales
    raise UserError(
        f"the quantized {name} has the shape {list(codes.shape)} and scales of the shape {list(scales.shape)}, which "
        f"do not fit the weight_block_size {block} of its config.json."
    )
