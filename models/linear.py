"""A faster `F.linear` for large fp32 weights on the CPU. On a GPU, nothing here changes anything.

torch runs these matmuls through MKL. oneDNN is always faster on AMD's cores, and on Intel's it is faster for the few
rows of a decoding step.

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

MIN_WEIGHT_ELEMENTS = 2**16  # For a smaller weight, calling oneDNN costs more than it saves.
LAYOUT_ROWS = 16  # A reordered weight is laid out for this many input rows. It serves any other number as well.
MAX_ROWS_ON_INTEL = 256
IS_INTEL = sys.platform == "linux" and "GenuineIntel" in Path("/proc/cpuinfo").read_text()
HAS_MKL_AND_ONEDNN = torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()  # MKL and oneDNN

# Within `fixed_weights`, this holds a cached function that returns a weight in oneDNN's own memory layout.
_reorder_weight: ContextVar[Callable[[Tensor], Tensor] | None] = ContextVar("reorder_weight", default=None)


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Compute `F.linear(inputs, weight, bias)`. For a large fp32 weight on the CPU, use oneDNN where it is faster."""
    if not _should_use_onednn(inputs, weight):
        return F.linear(inputs, weight, bias)
    if torch.is_grad_enabled():
        outputs = _OneDnnMatmul.apply(inputs, weight)
    else:
        reorder = _reorder_weight.get()
        outputs = _matmul(inputs, reorder(weight) if reorder else weight)
    return outputs if bias is None else outputs + bias


@contextmanager
def fixed_weights(is_on: bool = True) -> Iterator[None]:
    """Within this block, cache each weight in oneDNN's own memory layout, for CPU linear layers without gradient.

    That layout is faster to read for small batches. No weight may change during the block. With `is_on=False`, the
    cache is turned off, even within an outer block.
    """
    reorder = functools.cache(lambda weight: torch.ops.mkldnn._reorder_linear_weight(weight, LAYOUT_ROWS))
    token = _reorder_weight.set(reorder if is_on else None)
    try:
        yield
    finally:
        _reorder_weight.reset(token)


def route_linears_to_onednn(model: nn.Module) -> None:
    """Replace the `forward` of each `nn.Linear` with a large fp32 CPU weight by one that uses oneDNN where faster.

    This also sets two environment variables, unless they are set, that limit oneDNN's and torch's kernel caches.
    """
    # oneDNN's and torch's caches keep code for each number of rows, which differs in every step. At their default
    # size that adds 1 GiB. torch has no call that sizes them; each reads its variable when it is first used.
    os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "64")
    os.environ.setdefault("LRU_CACHE_CAPACITY", "64")
    for module in model.modules():
        if type(module) is nn.Linear and _suits_onednn(module.weight):
            module.forward = functools.partial(_linear_layer_forward, module)  # type: ignore[method-assign]


def _linear_layer_forward(module: nn.Linear, inputs: Tensor) -> Tensor:
    """Compute the linear layer's output, through oneDNN on the CPU where that is faster."""
    return linear(inputs, module.weight, module.bias)


def _should_use_onednn(inputs: Tensor, weight: Tensor) -> bool:
    """Whether to compute this linear layer with oneDNN: for a large fp32 CPU weight, outside compile and autocast.

    On Intel CPUs, the input must also have at most 256 rows, and the weights must be cached in oneDNN's layout, as they
    are within `fixed_weights`.
    """
    if torch.compiler.is_compiling() or not _suits_onednn(weight) or torch.is_autocast_enabled("cpu"):
        return False
    if IS_INTEL:
        has_fixed_weights = _reorder_weight.get() is not None
        return has_fixed_weights and inputs.numel() <= MAX_ROWS_ON_INTEL * inputs.shape[-1]
    return True


def _suits_onednn(weight: Tensor) -> bool:
    """Whether the weight is a large fp32 tensor on the CPU, and this torch has oneDNN."""
    return (
        HAS_MKL_AND_ONEDNN and weight.is_cpu and weight.dtype == torch.float32 and weight.numel() >= MIN_WEIGHT_ELEMENTS
    )


def _matmul(inputs: Tensor, weight_OI: Tensor) -> Tensor:
    """Compute `inputs @ weight_OI.T` through oneDNN, without gradient."""
    return torch.ops.mkldnn._linear_pointwise(inputs, weight_OI, None, "none", [], "")


class _OneDnnMatmul(torch.autograd.Function):
    """oneDNN's matmul with a backward pass, which torch does not have for it."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight_OI: Tensor) -> Tensor:
        """Return `inputs @ weight_OI.T`. The inputs are saved only if the weight is trained."""
        is_weight_trained = ctx.needs_input_grad[1]
        ctx.save_for_backward(inputs if is_weight_trained else None, weight_OI)
        return _matmul(inputs, weight_OI)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, Tensor | None]:
        """Return the gradients of the inputs and the weight. For the weight's, MKL is as fast as oneDNN."""
        inputs, weight_OI = ctx.saved_tensors
        (grad_outputs,) = gradients
        grad_inputs = _matmul(grad_outputs, weight_OI.T) if ctx.needs_input_grad[0] else None
        if inputs is None:
            return grad_inputs, None
        grad_outputs_NO = grad_outputs.reshape(-1, grad_outputs.shape[-1])
        inputs_NI = inputs.reshape(-1, inputs.shape[-1])
        return grad_inputs, grad_outputs_NO.T @ inputs_NI
