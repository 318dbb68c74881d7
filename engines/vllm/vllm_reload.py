"""Track which parameters vLLM's `reload_weights` writes, so that an incomplete weight sync can raise an error.

A reload replaces the parameters by empty tensors and calls the model's `load_weights`. It then rebuilds each layer from
the tensors that its parameters' loaders were given. It returns nothing, and only logs a warning about a layer that got
no tensors. Its steps differ between versions of vLLM, so we cannot run them ourselves, and wrap `load_weights` instead.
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
from oneloop.runtime.errors import UserError, summarize_error

# vLLM gets a clone of each tensor with at most this many elements. A tensor may be the trainer's own, and some of
# vLLM's loaders change a bias or a norm's weight in place.
MAX_CLONED_ELEMENTS = 2**22


def require_layerwise_reload() -> None:
    """Set VLLM_RELOAD_MODE to "layerwise" if this vLLM knows it, and raise `UserError` if the user set another mode.

    Call this before vLLM builds the model. From 0.35 on, vLLM prefers a "direct" reload of weights, in which a
    parameter that vLLM computes could not be told from one that a weight sync forgot.
    """
    from vllm import envs

    if "VLLM_RELOAD_MODE" not in envs.environment_variables:
        return  # Before 0.34, vLLM does not know this variable, and would warn about it.
    mode = os.environ.setdefault("VLLM_RELOAD_MODE", "layerwise")
    if mode != "layerwise":
        raise UserError(
            f"VLLM_RELOAD_MODE is {mode!r}, but oneloop can check a weight sync only under vLLM's layerwise reload. "
            "Unset the variable."
        )


class WeightLoadTracker:
    """Replaces the `load_weights` method of vLLM's model, and records in `written` which parameters it loads."""

    def __init__(self, model: Any) -> None:
        """Replace the `load_weights` method of vLLM's model by this object, which records what gets loaded.

        This also silences vLLM's "Failed to load weights" warnings.
        """
        self.model = model
        self.original_load_weights = model.load_weights
        model.load_weights = self
        self.expected = {stock_name(name) for name, _ in model.named_parameters()}
        # These are the names of each parameter, by its `id`. A router or a shared expert may have two.
        self.aliases = defaultdict[int, set[str]](set)
        for name, weight in model.named_parameters(remove_duplicate=False):
            self.aliases[id(weight)].add(stock_name(name))
        # vLLM computes these parameters from others after loading, such as latent attention's absorbed matrices.
        self.computed: set[str] = set()
        self.written: set[str] = set()
        # The model writes these parameters directly and not through their loaders, as gpt-oss does with its experts.
        # A reload loses such a write unless the parameter is given memory first. Each entry is a layer and a name.
        self.directly_written: list[tuple[nn.Module, str]] = []
        self.must_reload_again = False  # whether the last reload found new parameters of that kind, and lost them
        logging.getLogger("vllm.model_executor.model_loader.reload.layerwise").addFilter(_is_not_a_load_warning)

    def __call__(self, weights: Iterable[tuple[str, Tensor]]) -> set[str]:
        """Load these named tensors with the vLLM model's own `load_weights`, and record which parameters it wrote.

        The result names all parameters, loaded or not, so that vLLM logs no warning. If a write was lost because its
        parameter was on the meta device, `must_reload_again` is set, and later calls give that parameter memory first.
        Raise `UserError` if vLLM rejects the tensors' names.
        """
        for layer, name in self.directly_written:
            _materialize_parameter(layer, name)
        with _without_lora_wrappers(self.model):
            # During a reload, the model has only the parameters that a checkpoint fills.
            self.computed = self.expected - dict(self.model.named_parameters(remove_duplicate=False)).keys()
            try:
                loaded_names = self.original_load_weights(_clone_small_tensors(weights))
            except (ValueError, KeyError) as error:
                raise UserError(
                    f"vLLM does not take this architecture's tensors under the names of its checkpoint "
                    f"({summarize_error(error)}). Set rollout.engine=torch."
                ) from None
            if loaded_names is None:  # A few models report no names. The log-probability gap then shows an omission.
                loaded_names = self.expected
            self.written.update(loaded_names)
            lost = self._find_lost_writes()
        self.directly_written += lost
        self.must_reload_again = bool(lost)
        return self.written | self.expected

    def has_parameter(self, suffix: str) -> bool:
        """Whether vLLM's model has a parameter whose name ends with `suffix`."""
        return any(name.endswith(suffix) for names in self.aliases.values() for name in names)

    def missing(self) -> list[str]:
        """Return the sorted names of the parameters that were neither loaded nor computed by vLLM."""
        filled = self.written | self.computed
        return sorted(min(names) for names in self.aliases.values() if names.isdisjoint(filled))

    def _find_lost_writes(self) -> list[tuple[nn.Module, str]]:
        """Return (layer, parameter name) for each parameter whose loaded value was lost on the meta device.

        That happens when a vLLM model writes to the parameter directly, and not through its weight loader.
        """
        lost = []
        for full_name, weight in self.model.named_parameters():
            if weight.is_meta and full_name in self.written:
                layer_name, _, name = full_name.rpartition(".")
                layer = self.model.get_submodule(layer_name)
                if name not in dict(_reload_state(layer).loaded_weights):
                    lost.append((layer, name))
        return lost


def _clone_small_tensors(weights: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
    """Yield the named tensors, with a clone in place of each that has at most 2**22 elements.

    Some of vLLM's weight loaders change a small tensor in place, and the tensor may be the trainer's own.
    """
    for name, tensor in weights:
        if tensor.numel() <= MAX_CLONED_ELEMENTS:
            yield name, tensor.clone()
        else:
            yield name, tensor


def _reload_state(layer: nn.Module) -> Any:
    """Return vLLM's record of how far the reload of this layer has got."""
    from vllm.model_executor.model_loader.reload.layerwise import get_layerwise_info

    return get_layerwise_info(layer)


def _materialize_parameter(layer: nn.Module, name: str) -> None:
    """Replace a parameter that vLLM's weight reload put on the meta device by a real one, so writes to it are kept.

    The parameter reuses its memory from before the reload if the shape and the dtype are the same, and is otherwise
    zeros. The layer is also marked as partly loaded, so that vLLM rebuilds it at the end of the reload.
    """
    placeholder = getattr(layer, name)
    state = _reload_state(layer)
    previous = state.kernel_tensors[0][name].data
    if previous.shape == placeholder.shape and previous.dtype == placeholder.dtype:
        memory = previous
    else:
        memory = torch.zeros_like(placeholder, device=previous.device)
    weight = nn.Parameter(memory, requires_grad=False)
    vars(weight).update(vars(placeholder))
    setattr(layer, name, weight)
    state.load_numel = 1  # At the end of the reload, vLLM rebuilds each layer that counts as partly loaded.


@contextmanager
def _without_lora_wrappers(model: nn.Module) -> Iterator[None]:
    """Replace each of vLLM's LoRA wrapper layers by the base layer inside it, within this context.

    Not every model's `load_weights` looks for a layer inside its wrapper.
    """
    from vllm.lora.layers import BaseLayerWithLoRA

    wrappers = [(name, module) for name, module in model.named_modules() if isinstance(module, BaseLayerWithLoRA)]
    for name, wrapper in wrappers:
        model.set_submodule(name, wrapper.base_layer)
    try:
        yield
    finally:
        for name, wrapper in wrappers:
            model.set_submodule(name, wrapper)


def _is_not_a_load_warning(record: logging.LogRecord) -> bool:
    """Return False for a log record that is vLLM's "Failed to load weights" warning, and True for any other.

    This is a logging filter. vLLM also gives that warning for modules that hold only computed tables, and the engine
    has its own check for unwritten parameters.
    """
    return not record.getMessage().endswith(": Failed to load weights")
