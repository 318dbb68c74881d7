"""Large fp32 matmuls on the CPU go through oneDNN where it is faster than MKL, which torch would use.

That is always so on AMD's cores, and on Intel's for the few rows of a decoding step.

Shapes: N rows, I inputs, O outputs.
"""

import functools
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

MIN_WEIGHTS = 2**16  # with fewer, the call costs more than it saves
LAYOUT_ROWS = 16  # the number of rows that a reordered weight is laid out for; it serves any other as well
FEW_ROWS = 256
IS_INTEL = sys.platform == "linux" and "GenuineIntel" in Path("/proc/cpuinfo").read_text()
HAS_BOTH = torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()

_reordered: ContextVar[Callable[[Tensor], Tensor] | None] = ContextVar("reordered", default=None)


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """The same as `F.linear`."""
    if torch.compiler.is_compiling() or not _suits(weight) or (IS_INTEL and not _has_few_rows(inputs)):
        return F.linear(inputs, weight, bias)
    if torch.is_autocast_enabled("cpu"):
        return F.linear(inputs, weight, bias)
    if torch.is_grad_enabled():
        outputs = _Matmul.apply(inputs, weight)
    else:
        reorder = _reordered.get()
        outputs = _matmul(inputs, reorder(weight) if reorder else weight)
    return outputs if bias is None else outputs + bias


@contextmanager
def fixed_weights(is_on: bool = True) -> Iterator[None]:
    """For many passes without gradient, during which no weight may change.

    Each weight is copied once into oneDNN's own layout, which is faster to read when there are few rows.
    """
    reorder = functools.cache(lambda weight: torch.ops.mkldnn._reorder_linear_weight(weight, LAYOUT_ROWS))
    token = _reordered.set(reorder if is_on else None)
    try:
        yield
    finally:
        _reordered.reset(token)


def speed_up(model: nn.Module) -> None:
    """Send the model's plain linear layers through `linear`, where that can help."""
    # oneDNN's and torch's caches keep code for each number of rows, which differs in every step. At their default
    # size that adds 1 GiB. torch has no call that sizes them; each reads its variable when it is first used.
    os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "64")
    os.environ.setdefault("LRU_CACHE_CAPACITY", "64")
    for module in model.modules():
        if type(module) is nn.Linear and _suits(module.weight):
            module.forward = functools.partial(_forward, module)  # type: ignore[method-assign]


def _forward(module: nn.Linear, inputs: Tensor) -> Tensor:
    return linear(inputs, module.weight, module.bias)


def _suits(weight: Tensor) -> bool:
    return HAS_BOTH and weight.is_cpu and weight.dtype == torch.float32 and weight.numel() >= MIN_WEIGHTS


def _has_few_rows(inputs: Tensor) -> bool:
    return _reordered.get() is not None and inputs.numel() <= FEW_ROWS * inputs.shape[-1]


def _matmul(inputs: Tensor, weight_OI: Tensor) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(inputs, weight_OI, None, "none", [], "")


class _Matmul(torch.autograd.Function):
    """torch has no gradient for oneDNN's matmul. For the weight's, MKL is as fast."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight_OI: Tensor) -> Tensor:
        ctx.save_for_backward(inputs if ctx.needs_input_grad[1] else None, weight_OI)
        return _matmul(inputs, weight_OI)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, Tensor | None]:
        (inputs, weight_OI), (gradient,) = ctx.saved_tensors, gradients
        of_inputs = _matmul(gradient, weight_OI.T) if ctx.needs_input_grad[0] else None
        if inputs is None:
            return of_inputs, None
        gradient_NO, inputs_NI = (tensor.reshape(-1, tensor.shape[-1]) for tensor in (gradient, inputs))
        return of_inputs, gradient_NO.T @ inputs_NI
