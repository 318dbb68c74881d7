"""Make vLLM's `reload_weights` write every parameter, or raise.

A reload puts empty tensors in place of the parameters, calls the model's `load_weights`, and builds each layer again
from what its parameters' loaders were given. It returns nothing, and only logs a warning about a layer that got
nothing. Its steps differ between versions, so they cannot be taken here. That leaves wrapping `load_weights`.
"""

import logging
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from oneloop.models.lora import stock_name
from oneloop.runtime.errors import UserError, brief

COPIED = 2**22  # A tensor may be the trainer's own, and some loaders change a bias or a norm's weight in place.


def require_layerwise_reload() -> None:
    """Choose the reload that this file is written for. Call it before vLLM builds the model.

    From 0.35 on, vLLM prefers a "direct" reload, which writes into the parameters in place. this file could not tell a
    computed parameter from a forgotten one there.
    """
    from vllm import envs

    if "VLLM_RELOAD_MODE" not in envs.environment_variables:  # before 0.34. vLLM warns of variables it does not know.
        return
    mode = os.environ.setdefault("VLLM_RELOAD_MODE", "layerwise")
    if mode != "layerwise":
        raise UserError(
            f"VLLM_RELOAD_MODE is {mode!r}, but oneloop can check a weight sync only under vLLM's layerwise reload. "
            "Unset the variable."
        )


class WeightLoadTracker:
    """Takes the place of the model's `load_weights`, and adds the parameters that it loads to `written`."""

    def __init__(self, model: Any) -> None:
        self.model, self.load_weights, model.load_weights = model, model.load_weights, self
        self.expected = {stock_name(name) for name, _ in model.named_parameters()}
        self.aliases = defaultdict[int, set[str]](set)  # a router or a shared expert may have two names
        for name, weight in model.named_parameters(remove_duplicate=False):
            self.aliases[id(weight)].add(stock_name(name))
        self.computed: set[str] = set()  # from others after loading, as latent attention's absorbed matrices are
        self.written: set[str] = set()
        # Parameters that the model writes to itself, past their loaders, as gpt-oss does with its experts.
        self.direct: list[tuple[nn.Module, str]] = []
        self.lost_some = False  # whether the last reload came upon such parameters, and so must be repeated
        logging.getLogger("vllm.model_executor.model_loader.reload.layerwise").addFilter(_is_about_weights)

    def __call__(self, weights: Iterable[tuple[str, Tensor]]) -> set[str]:
        for layer, name in self.direct:
            _give_memory(layer, name)
        with _without_adapters(self.model):
            # In a reload the model has only the parameters that a checkpoint fills.
            self.computed = self.expected - dict(self.model.named_parameters(remove_duplicate=False)).keys()
            try:
                names = self.load_weights((name, t.clone() if t.numel() <= COPIED else t) for name, t in weights)
            except (ValueError, KeyError) as error:
                raise UserError(
                    f"vLLM does not take this architecture's tensors under the names of its checkpoint "
                    f"({brief(error)}). Set rollout.engine=torch."
                ) from None
            self.written.update(self.expected if names is None else names)  # a few models do not say; the gap does
            lost = list(self._written_to_nothing())
        self.direct, self.lost_some = self.direct + lost, bool(lost)
        return self.written | self.expected  # which spares a warning: the engine raises for what is `missing`

    def has_place_for(self, name: str) -> bool:
        return any(own.endswith(name) for names in self.aliases.values() for own in names)

    def missing(self) -> list[str]:
        filled = self.written | self.computed
        return sorted(min(names) for names in self.aliases.values() if names.isdisjoint(filled))

    def _written_to_nothing(self) -> Iterator[tuple[nn.Module, str]]:
        for whole, weight in self.model.named_parameters():
            if weight.is_meta and whole in self.written:
                owner, _, name = whole.rpartition(".")
                layer = self.model.get_submodule(owner)
                if name not in dict(_progress(layer).loaded_weights):
                    yield layer, name


def _progress(layer: nn.Module) -> Any:
    from vllm.model_executor.model_loader.reload.layerwise import get_layerwise_info

    return get_layerwise_info(layer)


def _give_memory(layer: nn.Module, name: str) -> None:
    """The old parameter's, where that has the shape. A layer that is partly loaded is built again at the end."""
    empty, progress = getattr(layer, name), _progress(layer)
    old = progress.kernel_tensors[0][name].data
    memory = old if (old.shape, old.dtype) == (empty.shape, empty.dtype) else torch.zeros_like(empty, device=old.device)
    weight = nn.Parameter(memory, requires_grad=False)
    vars(weight).update(vars(empty))
    setattr(layer, name, weight)
    progress.load_numel = 1


@contextmanager
def _without_adapters(model: nn.Module) -> Iterator[None]:
    """Not every model's `load_weights` looks for a layer inside the one that holds its adapters."""
    from vllm.lora.layers import BaseLayerWithLoRA

    holders = [(name, module) for name, module in model.named_modules() if isinstance(module, BaseLayerWithLoRA)]
    for name, holder in holders:
        model.set_submodule(name, holder.base_layer)
    try:
        yield
    finally:
        for name, holder in holders:
            model.set_submodule(name, holder)


def _is_about_weights(record: logging.LogRecord) -> bool:
    """A reload also warns of modules that hold only computed tables. The engine raises if a parameter is left."""
    return not record.getMessage().endswith(": Failed to load weights")
