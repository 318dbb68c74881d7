"""`train.compile`: apply `torch.compile` so that one compilation serves all sequence lengths."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.fx.experimental._config
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

# All layers share their code. It is compiled separately with and without gradient, for the first layer, for a
# teacher, and so on.
RECOMPILE_LIMIT = 64


def compile_for_any_length(function: Callable[..., Any], length_dim: int = 0) -> Callable[..., Any]:
    """Return `function` under `torch.compile` with dynamic shapes, so that one compilation serves all lengths.

    `length_dim` is the dimension of its tensors that counts tokens. A call with a length of 1 runs uncompiled, and
    positional arguments that are views are cloned, since torch would compile those cases separately. This also changes
    torch's global settings: it raises the recompile limit, makes floats constants, and turns off duck shapes.
    """
    compiled = torch.compile(function, dynamic=True)
    torch._dynamo.config.recompile_limit = max(RECOMPILE_LIMIT, torch._dynamo.config.recompile_limit)
    torch._dynamo.config.specialize_float = True  # Scales and epsilons are compiled in as constants.
    # With duck shapes, torch would assume that a length which happens to equal a width always does.
    torch.fx.experimental._config.use_duck_shape = False

    def compiled_function(*args: Any, **kwargs: Any) -> Any:
        for leaf in tree_leaves(args):
            if isinstance(leaf, Tensor) and leaf.dim() > length_dim and leaf.shape[length_dim] < 2:
                return function(*args, **kwargs)
        return compiled(*tree_map_only(Tensor, _clone_if_view, args), **kwargs)

    return compiled_function


def _clone_if_view(tensor: Tensor) -> Tensor:
    """Return a clone if the tensor is a view, and otherwise the tensor. torch would recompile for each offset."""
    return tensor if tensor._base is None else tensor.clone()


once_for_any_length = functools.cache(compile_for_any_length)  # It returns the same compiled function on every call.
