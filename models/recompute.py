"""Ways to keep less of a pass for its backward pass, and to compute it again there."""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

MATMULS = {"aten::mm", "aten::addmm", "aten::_grouped_mm", "mkldnn::_linear_pointwise"}

Recipe = Callable[[], Tensor]


def kept_as_recipes(recipe_for: Callable[[Tensor], Recipe | None]) -> AbstractContextManager:
    """In place of a tensor that has a recipe, or a view of one, autograd keeps the recipe."""

    def keep(tensor: Tensor) -> Any:
        recipe = recipe_for(tensor if tensor._base is None else tensor._base)
        return (recipe, tensor.shape, tensor.stride(), tensor.storage_offset()) if recipe else tensor.detach()

    def restore(kept: Any) -> Tensor:
        if isinstance(kept, Tensor):
            return kept
        with torch.no_grad():
            return kept[0]().as_strided(*kept[1:])

    return torch.autograd.graph.saved_tensors_hooks(keep, restore)


def gate_recipe(tensor: Tensor) -> Recipe | None:
    """For silu(gate) and its product, which are half of what a gated MLP keeps. Their inputs are kept in any case."""
    node: Any = tensor.grad_fn
    if node is None or not tensor.is_contiguous():
        return None
    if node.name() == "SiluBackward0":
        return lambda: F.silu(node._saved_self).contiguous()
    inputs = [before and before.name() for before, _ in node.next_functions]
    if node.name() == "MulBackward0" and all(inputs) and "SiluBackward0" in inputs:
        return lambda: (node._saved_self * node._saved_other).contiguous()
    return None


def recomputed(forward: Callable[..., Any], selective: bool) -> Callable[..., Any]:
    """Runs again in the backward pass. If `selective`, the results of matmuls and attention are kept."""
    options: dict[str, Any] = {"use_reentrant": False, "preserve_rng_state": False}
    if selective:
        options["context_fn"] = functools.partial(create_selective_checkpoint_contexts, _keep_if_costly)

    def wrapped(*args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return forward(*args, **kwargs)
        return checkpoint(forward, *args, **options, **kwargs)

    return wrapped


def _keep_if_costly(context: Any, operator: Any, *_: Any, **__: Any) -> CheckpointPolicy:
    name = operator.name()
    is_costly = name in MATMULS or "attention" in name or "attn" in name
    return CheckpointPolicy.MUST_SAVE if is_costly else CheckpointPolicy.PREFER_RECOMPUTE
