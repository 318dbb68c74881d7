"""Save memory by recomputing activations in the backward pass: single tensors, or whole layers (checkpointing)."""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

MATMULS = {"aten::mm", "aten::addmm", "aten::_grouped_mm", "mkldnn::_linear_pointwise"}

Recipe = Callable[[], Tensor]  # a function that computes a tensor again


class _SavedRecipe(NamedTuple):
    """What autograd saves in place of a tensor: how to compute its storage, and how the tensor views that."""

    recipe: Recipe
    shape: torch.Size
    stride: tuple[int, ...]
    storage_offset: Any


def kept_as_recipes(recipe_for: Callable[[Tensor], Recipe | None]) -> AbstractContextManager:
    """Return a context in which autograd recomputes some tensors in the backward pass, instead of saving them.

    `recipe_for` gets each tensor that autograd would save, or the base of a view. It returns a function that computes
    the tensor again, or None to have the tensor saved as usual.
    """

    def save(tensor: Tensor) -> Tensor | _SavedRecipe:
        base = tensor if tensor._base is None else tensor._base
        recipe = recipe_for(base)
        if recipe is None:
            return tensor.detach()
        return _SavedRecipe(recipe, tensor.shape, tensor.stride(), tensor.storage_offset())

    def restore(saved: Tensor | _SavedRecipe) -> Tensor:
        if isinstance(saved, Tensor):
            return saved
        with torch.no_grad():
            return saved.recipe().as_strided(saved.shape, saved.stride, saved.storage_offset)

    return torch.autograd.graph.saved_tensors_hooks(save, restore)


def gate_recipe(tensor: Tensor) -> Recipe | None:
    """Return a function that recomputes `tensor` if it is `silu(gate)` or `silu(gate) * up`, and otherwise None.

    These two are half of what a gated MLP saves for the backward pass, and autograd saves their inputs in any case. The
    tensor must be contiguous, and its inputs must need a gradient.
    """
    node: Any = tensor.grad_fn
    if node is None or not tensor.is_contiguous():
        return None
    if node.name() == "SiluBackward0":
        return lambda: F.silu(node._saved_self).contiguous()
    if node.name() == "MulBackward0":
        input_nodes = [input_node for input_node, _ in node.next_functions]
        # Autograd saves both factors only if both need a gradient.
        if all(input_nodes) and any(input_node.name() == "SiluBackward0" for input_node in input_nodes):
            return lambda: (node._saved_self * node._saved_other).contiguous()
    return None


def with_activation_checkpointing(forward: Callable[..., Any], selective: bool) -> Callable[..., Any]:
    """Wrap `forward` in activation checkpointing. If `selective`, the results of matmuls and attention are saved."""
    options: dict[str, Any] = {"use_reentrant": False, "preserve_rng_state": False}
    if selective:
        options["context_fn"] = functools.partial(create_selective_checkpoint_contexts, _save_if_costly)

    def checkpointed_forward(*args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return forward(*args, **kwargs)
        return checkpoint(forward, *args, **options, **kwargs)

    return checkpointed_forward


def _save_if_costly(context: Any, operator: Any, *_: Any, **__: Any) -> CheckpointPolicy:
    """The policy of selective checkpointing: save what matmuls and attention return, and recompute the rest."""
    name = operator.name()
    is_costly = name in MATMULS or "attention" in name or "attn" in name
    return CheckpointPolicy.MUST_SAVE if is_costly else CheckpointPolicy.PREFER_RECOMPUTE
