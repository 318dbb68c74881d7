"""Activation checkpointing: a layer runs again in the backward pass, so that it need not keep what it computed."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

MATMULS = {"aten::mm", "aten::addmm", "aten::_grouped_mm", "mkldnn::_linear_pointwise"}


def recomputed(forward: Callable[..., Any], selective: bool) -> Callable[..., Any]:
    """If `selective`, the results of matmuls and attention are kept, and only the cheap rest is done twice."""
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
