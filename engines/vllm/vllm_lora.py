"""Serve a LoRA adapter in vLLM without merging it, and load it from tensors. vLLM's public way reads a folder."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, get_args

import torch

from oneloop.engines.vllm.staged_adapter import Factors, StagedAdapter
from oneloop.models import lora
from oneloop.models.network import FLAT, Network
from oneloop.models.shapes import Shapes
from oneloop.models.whole_weights import adapter_weights
from oneloop.runtime.errors import UserError, summarize_error

ADAPTER_ID = 1
# These arguments of `vllm.LLM` are enough for vLLM to find the model's class.
MODEL_ARGUMENTS = (
    "model",
    "dtype",
    "max_model_len",
    "model_impl",
    "hf_config_path",
    "hf_overrides",
    "language_model_only",
)


def why_adapter_unsupported(arguments: dict[str, Any], shapes: Shapes) -> str | None:
    """Return why `vllm.LLM(**arguments)` could not serve the model's LoRA adapter unmerged, or None if it could.

    `shapes` describes the model and its adapter. vLLM is not started.
    """
    from vllm import EngineArgs
    from vllm.model_executor.model_loader.utils import get_model_cls
    from vllm.model_executor.models import supports_lora

    if torch.cuda.is_available() and arguments["dtype"] == "float32":
        return "vLLM's CUDA kernels for adapters have no fp32"
    if shapes.has_experts and not torch.cuda.is_available():
        return "vLLM's CPU build has no adapters beside experts"
    if shapes.adapts_tower:
        return "it has layers in the vision tower"
    max_rank = max(_supported_lora_ranks())
    if shapes.rank > max_rank:
        return f"vLLM's adapters end at rank {max_rank}"
    model_arguments = {key: arguments[key] for key in MODEL_ARGUMENTS if key in arguments}
    model_class = get_model_cls(EngineArgs(**model_arguments).create_model_config())
    if not supports_lora(model_class):
        return f"vLLM's {model_class.__name__} takes no adapter"
    return None


def engine_arguments(shapes: Shapes) -> dict[str, Any]:
    """Return the arguments for `vllm.LLM` that enable LoRA, for the rank and the target modules in `shapes`.

    The rank is rounded up to one that vLLM supports.
    """
    return {
        "enable_lora": True,
        "max_lora_rank": min(rank for rank in _supported_lora_ranks() if rank >= shapes.rank),
        "lora_target_modules": sorted({name.rpartition(".")[2] for name in shapes.adapted}),
    }


@contextmanager
def explain_unsupported_targets() -> Iterator[None]:
    """Turn vLLM's start-up error about a LoRA target module into a `UserError` that says to merge the adapter.

    For some layers, vLLM finds out only as it starts that it cannot adapt them. It can start only once in a process,
    so the run cannot fall back to merging by itself.
    """
    try:
        yield
    except ValueError as error:
        if "LoRA target module" not in str(error):
            raise
        raise UserError(
            f"vLLM cannot serve this adapter ({summarize_error(error)}). Set rollout.vllm.lora=merged."
        ) from None


def _supported_lora_ranks() -> Sequence[int]:
    """Return the values that vLLM allows for `max_lora_rank`."""
    from vllm.config.lora import MaxLoRARanks

    return get_args(MaxLoRARanks)


class AdapterSlot:
    """The one LoRA adapter that vLLM serves, whose weights are replaced through vLLM's private adapter manager."""

    def __init__(self, llm: Any, model: Any) -> None:
        """Get hold of vLLM's private LoRA manager, and make the `LoRARequest` that selects the one adapter.

        `llm` is the `vllm.LLM`, and `model` is the module inside it. No weights are loaded yet.
        """
        from vllm.lora.request import LoRARequest

        (self.manager,) = llm.collective_rpc(lambda worker: worker.model_runner.lora_manager._adapter_manager)
        weights_mapper = getattr(model, "hf_to_vllm_mapper", None)
        self.name_mapper = weights_mapper.get_rename_mapper() if weights_mapper else None
        # vLLM looks for the folder only if it lacks the adapter. It would take a relative path for a hub name.
        self.request = LoRARequest("oneloop", ADAPTER_ID, "/dev/null/adapter")
        self.staged: StagedAdapter | None = None

    def try_activate(self, factors: Factors, network: Network) -> str | None:
        """Replace vLLM's LoRA adapter by these matrices. Return None, or a phrase with the error if vLLM refuses them.

        vLLM refuses, for example, an adapter on a layer that it holds in several parts. Running out of memory raises.
        """
        try:
            self.activate(factors, network)
        except torch.OutOfMemoryError:
            raise
        except (IndexError, ValueError, RuntimeError, AssertionError) as error:
            return f"these layers ({summarize_error(error)})"
        return None

    def unload(self) -> None:
        """Remove the adapter from vLLM."""
        with torch.inference_mode():
            self.manager.remove_adapter(ADAPTER_ID)

    def load(self, network: Network, bucket_bytes: int, is_new_base: bool) -> None:
        """All-gather the network's current LoRA adapter, and load it into vLLM. All ranks must call this.

        If the adapter's weights are concatenated in one parameter, vLLM's tensor copies are recorded on the first load
        and replayed on later ones. `is_new_base` says that vLLM's base weights were just loaded, and discards that
        recording. Any other adapter is gathered in buckets of `bucket_bytes`.
        """
        is_one_flat_tensor = list(network.trainable_parameters()) == [FLAT]
        if is_one_flat_tensor:
            if is_new_base or self.staged is None:
                self.staged = StagedAdapter(network)
            self.staged.sync(network, lambda factors: self.activate(factors, network))
        else:
            weights = dict(adapter_weights(network.model, bucket_bytes))
            factors = {layer: lora.factors(network.model, layer, weights) for layer in network.shapes.adapted}
            self.activate(factors, network)

    def activate(self, factors: Factors, network: Network) -> None:
        """Replace vLLM's LoRA adapter by `factors`, which has (A, B) by layer name, with the scale already in B."""
        from vllm.lora.lora_model import LoRAModel
        from vllm.lora.lora_weights import LoRALayerWeights

        layers = {}
        for layer, (a, b) in factors.items():
            name = self._name_in_vllm(layer)
            rank = len(a)
            alpha = rank  # This makes vLLM's scale 1, since B already includes the layer's scale.
            layers[name] = LoRALayerWeights(name, rank, alpha, a.to(network.dtype), b.to(network.dtype))
        with torch.inference_mode():
            self.manager.remove_adapter(ADAPTER_ID)
            self.manager.add_adapter(LoRAModel(ADAPTER_ID, network.shapes.rank, layers))
            self.manager.activate_adapter(ADAPTER_ID)

    def _name_in_vllm(self, layer: str) -> str:
        """Translate a layer's name in the transformers model to its name in vLLM's model."""
        from vllm.lora.utils import parse_fine_tuned_lora_name

        return parse_fine_tuned_lora_name(lora.peft_name(f"{layer}.lora_A.weight"), self.name_mapper)[0]
