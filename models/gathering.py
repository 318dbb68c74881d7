"""Ways to all-gather the weights of FSDP's units other than once in each pass."""

from collections import OrderedDict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule


@contextmanager
def staying_whole(units: Sequence[FSDPModule]) -> Iterator[None]:
    """Keep the weights that a pass has gathered, until the block ends."""

    def reshard_after_each_pass(value: bool) -> None:
        for unit in units:
            unit.set_reshard_after_forward(value, recurse=False)
            unit.set_reshard_after_backward(value, recurse=False)

    reshard_after_each_pass(False)
    yield
    reshard_after_each_pass(True)
    for unit in units:
        unit.reshard()


@contextmanager
def all_at_once(units: Sequence[Any]) -> Iterator[None]:
    """Hold all weights whole, for any number of passes without gradient. Collective."""
    with staying_whole(units), torch.no_grad(), _without_fsdp_hooks(units):
        for unit in units:
            unit.unshard()
        yield


@contextmanager
def layer_by_layer(root: Any, layers: Sequence[Any]) -> Iterator[None]:
    """Hold the root's weights and one layer's at a time, for one pass without gradient. Collective.

    Unlike a pass under FSDP's hooks, this one may raise, even on some ranks only, if the block catches the error.
    A rank whose pass ended early then joins the all-gathers of the layers that it did not reach.
    """
    not_reached = dict.fromkeys(layers)

    def gather(layer: Any, inputs: Any) -> None:
        not_reached.pop(layer, None)
        layer.unshard()

    def free(layer: Any, inputs: Any, output: Any) -> None:
        layer.reshard()

    with torch.no_grad(), _without_fsdp_hooks([root, *layers]), ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(layer.register_forward_pre_hook(gather, prepend=True))
            hooks.enter_context(layer.register_forward_hook(free, always_call=True))
        root.unshard()
        yield
        for layer in not_reached:
            layer.unshard()
            layer.reshard()
        root.reshard()


@contextmanager
def _without_fsdp_hooks(units: Sequence[nn.Module]) -> Iterator[None]:
    """On gathered weights they have nothing to do, yet they take a tenth of a decoding step. Other hooks stay.

    FSDP has no switch for them, so this is the one place that reaches into torch's tables of hooks.
    """
    held = [(unit, name, getattr(unit, name)) for unit in units for name in ("_forward_pre_hooks", "_forward_hooks")]
    for unit, name, hooks in held:
        others = OrderedDict((key, hook) for key, hook in hooks.items() if ".fsdp." not in str(hook.__module__))
        setattr(unit, name, others)
    try:
        yield
    finally:
        for unit, name, hooks in held:
            setattr(unit, name, hooks)
