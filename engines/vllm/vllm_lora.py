"""An adapter served by vLLM as an adapter, from tensors. Its own way to load one reads a folder."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, get_args

import torch

from oneloop.engines.vllm.staged_adapter import Factors, StagedAdapter
from oneloop.models import lora
from oneloop.models.network import FLAT, Network
from oneloop.models.shapes import Shapes
from oneloop.models.whole_weights import adapter_weights
from oneloop.runtime.errors import UserError, brief

ADAPTER_ID = 1


def obstacle(arguments: dict[str, Any], shapes: Shapes) -> str | None:
    """Why an engine with these arguments cannot have such an adapter."""
    from vllm import EngineArgs
    from vllm.model_executor.model_loader.utils import get_model_cls
    from vllm.model_executor.models import supports_lora

    if torch.cuda.is_available() and arguments["dtype"] == "float32":
        return "vLLM's CUDA kernels for adapters have no fp32"
    if shapes.has_experts and not torch.cuda.is_available():
        return "vLLM's CPU build has no adapters beside experts"
    if shapes.adapts_tower:
        return "it has layers in the vision tower"
    if shapes.rank > max(_ranks()):
        return f"vLLM's adapters end at rank {max(_ranks())}"
    keys = "model", "dtype", "max_model_len", "model_impl", "hf_config_path", "hf_overrides", "language_model_only"
    own = {key: arguments[key] for key in keys if key in arguments}
    model = get_model_cls(EngineArgs(**own).create_model_config())
    return None if supports_lora(model) else f"vLLM's {model.__name__} takes no adapter"


def engine_arguments(shapes: Shapes) -> dict[str, Any]:
    return {
        "enable_lora": True,
        "max_lora_rank": min(rank for rank in _ranks() if rank >= shapes.rank),
        "lora_target_modules": sorted({name.rpartition(".")[2] for name in shapes.adapted}),
    }


@contextmanager
def naming_the_way_out() -> Iterator[None]:
    """Of some layers vLLM finds only as it starts that it cannot adapt them, and it starts once in a process."""
    try:
        yield
    except ValueError as error:
        if "LoRA target module" not in str(error):
            raise
        raise UserError(f"vLLM cannot serve this adapter ({brief(error)}). Set rollout.vllm.lora=merged.") from None


def _ranks() -> Sequence[int]:
    from vllm.config.lora import MaxLoRARanks

    return get_args(MaxLoRARanks)


class AdapterSlot:
    def __init__(self, llm: Any, model: Any) -> None:
        from vllm.lora.request import LoRARequest

        (self.manager,) = llm.collective_rpc(lambda worker: worker.model_runner.lora_manager._adapter_manager)
        mapper = getattr(model, "hf_to_vllm_mapper", None)
        self.mapper = mapper and mapper.get_rename_mapper()
        # vLLM looks for the folder only if it lacks the adapter. A relative path would be taken for a hub name.
        self.request = LoRARequest("oneloop", ADAPTER_ID, "/dev/null/adapter")
        self.staged: StagedAdapter | None = None

    def refusal_of(self, factors: Factors, network: Network) -> str | None:
        """Why vLLM cannot even load an adapter on these layers, as with one that it holds in parts."""
        try:
            self.activate(factors, network)
        except torch.OutOfMemoryError:
            raise
        except (IndexError, ValueError, RuntimeError, AssertionError) as error:
            return f"these layers ({brief(error)})"
        return None

    def unload(self) -> None:
        with torch.inference_mode():
            self.manager.remove_adapter(ADAPTER_ID)

    def load(self, network: Network, bucket_bytes: int, is_new_base: bool) -> None:
        """With a new base, the network or vLLM's memory may be others than at the last call. Collective."""
        if list(network.trained()) != [FLAT]:
            whole = dict(adapter_weights(network.model, bucket_bytes))
            self.activate(
                {layer: lora.factors(network.model, layer, whole) for layer in network.shapes.adapted}, network
            )
            return
        if is_new_base or self.staged is None:
            self.staged = StagedAdapter(network)
        self.staged.sync(network, lambda factors: self.activate(factors, network))

    def activate(self, factors: Factors, network: Network) -> None:
        from vllm.lora.lora_model import LoRAModel
        from vllm.lora.lora_weights import LoRALayerWeights

        layers = {}
        for layer, pair in factors.items():
            a, b = (factor.to(network.dtype) for factor in pair)
            layers[self._renamed(layer)] = LoRALayerWeights(self._renamed(layer), len(a), len(a), a, b)  # at scale 1
        with torch.inference_mode():
            self.manager.remove_adapter(ADAPTER_ID)
            self.manager.add_adapter(LoRAModel(ADAPTER_ID, network.shapes.rank, layers))
            self.manager.activate_adapter(ADAPTER_ID)

    def _renamed(self, layer: str) -> str:
        from vllm.lora.utils import parse_fine_tuned_lora_name

        return parse_fine_tuned_lora_name(lora.peft_name(f"{layer}.lora_A.weight"), self.mapper)[0]
