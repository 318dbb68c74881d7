"""`train.compile`: functions compiled once for all lengths."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.fx.experimental._config
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

# All layers share their code, which is compiled with and without gradient, for the first layer, for a teacher...
RECOMPILE_LIMIT = 64


def for_any_length(function: Callable[..., Any], length_dim: int = 0) -> Callable[..., Any]:
    """A call with a length of 1 stays eager: torch would compile it apart."""
    compiled = torch.compile(function, dynamic=True)
    torch._dynamo.config.recompile_limit = max(RECOMPILE_LIMIT, torch._dynamo.config.recompile_limit)
    torch._dynamo.config.specialize_float = True  # scales and epsilons stay as they are
    # Or a length that happens to equal a width would be taken to be that width.
    torch.fx.experimental._config.use_duck_shape = False

    def wrapped(*args: Any, **kwargs: Any) -> Any:
        lengths = (leaf.shape[length_dim] for leaf in tree_leaves(args) if _has(leaf, length_dim))
        if any(length < 2 for length in lengths):
            return function(*args, **kwargs)
        # It would also compile a view apart, by where in its base that begins.
        return compiled(*tree_map_only(Tensor, lambda t: t if t._base is None else t.clone(), args), **kwargs)

    return wrapped


def _has(leaf: object, dim: int) -> bool:
    return isinstance(leaf, Tensor) and leaf.dim() > dim


once_for_any_length = functools.cache(for_any_length)
