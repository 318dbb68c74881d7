"""Between a sharded network and weight files, one tensor at a time. Exports load in transformers, peft and vLLM.

Only rank 0 opens the files, so host memory does not grow with the number of ranks.
"""

import dataclasses
from pathlib import Path
from typing import cast

import torch
import torch.distributed as dist
from peft import load_peft_weights
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, distribute_tensor
from transformers.utils import cached_file

from oneloop.models import lora
from oneloop.models.hf import folders, fp8, layout
from oneloop.models.hf.model_spec import ModelSpec
from oneloop.models.hf.stored_weights import read_base_weights
from oneloop.models.network import Network
from oneloop.models.whole_weights import adapter_weights, stock_weights
from oneloop.runtime import checkpoint, ranks
from oneloop.runtime.checkpoint import text_name
from oneloop.runtime.errors import UserError, brief


@torch.no_grad()
def fill(network: Network, spec: ModelSpec, seed: int) -> None:
    """Give the network the spec's weights. Collective."""
    parameters = dict(network.model.named_parameters())
    tensors = parameters | stored_buffers(network.model)
    if spec.checkpoint:
        saved = {name: t for name, t in tensors.items() if lora.is_adapter(name) or not spec.lora}
        prefix = f"{checkpoint.agent_prefix(spec.agent)}weights"
        checkpoint.load_tensors(spec.checkpoint, checkpoint.prefixed(prefix, saved))
        tensors = {name: tensor for name, tensor in tensors.items() if name not in saved}
    if not tensors:
        return

    stored: dict[str, Tensor] = {}
    if ranks.is_rank0():
        is_fp32 = any(parameters[name].dtype == torch.float32 for name in parameters if not lora.is_adapter(name))
        stored = _by_text_name(read_base_weights(spec, torch.float32 if is_fp32 else network.dtype))
        stored |= _read_adapter(spec, stored) if spec.adapter else {}
    for name, tensor in tensors.items():
        whole = torch.empty(tensor.shape, dtype=tensor.dtype, device=network.device)
        if ranks.is_rank0():
            key = lora.peft_name(name) if lora.is_adapter(name) else lora.stock_name(name)
            is_new = lora.is_adapter(name) and not spec.adapter
            value = lora.initial_value(name, tensor.shape, seed) if is_new else stored.pop(text_name(key), None)
            if value is None or value.shape != tensor.shape:
                raise UserError(f"{spec.name} has no tensor {key} of shape {list(tensor.shape)}.")
            whole.copy_(value)
        dist.broadcast(whole, 0)
        if isinstance(tensor, DTensor):
            whole = distribute_tensor(whole, tensor.device_mesh, tensor.placements, src_data_rank=None)
        tensor.copy_(whole)
    if unused := sorted(filter(lora.is_adapter, stored)):
        raise UserError(
            f"{spec.name} has {len(unused)} tensors for layers that cannot be adapted here, or that its "
            f"target_modules leave out, such as {unused[0]}. Routed experts are such layers. Merge the adapter into "
            "its base with the versions of peft and transformers that made it."
        )


def source_layout(spec: ModelSpec) -> layout.Layout:
    """Once the base has been downloaded."""
    folder = Path(spec.base) if Path(spec.base).is_dir() else Path(cached_file(spec.base, "config.json")).parent
    if (folder / layout.FILE).exists():
        return cast(layout.Layout, (folder / layout.FILE).read_text(encoding="utf-8"))
    return layout.layout_of(spec.skeleton(), folders.stored_shapes(folder))


def stored_buffers(model: nn.Module) -> dict[str, Tensor]:
    """The buffers that weight files hold, such as a router's bias."""
    persistent = model.state_dict().keys()
    return {name: buffer for name, buffer in model.named_buffers() if name in persistent}


def _read_adapter(spec: ModelSpec, base: dict[str, Tensor]) -> dict[str, Tensor]:
    """Its A and B matrices. `base` are the base model's tensors."""
    try:
        stored = load_peft_weights(str(spec.adapter), "cpu")
    except Exception as error:
        raise UserError(f"Cannot read the weights of {spec.name} ({brief(error)}).") from None
    adapter: dict[str, Tensor] = {}
    for stored_name, tensor in stored.items():
        name = text_name(stored_name)
        if not lora.is_adapter(name):  # peft may save the embeddings beside an adapter
            own = base.get(name.removeprefix(lora.peft_name("")))
            if own is None or not own.float().equal(tensor.float()):
                raise UserError(f"{spec.name} also changes {name}. Merge it into its base with peft first.")
        elif not tensor.is_floating_point() or fp8.is_fp8(tensor):
            raise UserError(f"{spec.name} has {stored_name} as {tensor.dtype}. A quantized adapter cannot be read.")
        elif adapter.setdefault(name, tensor) is not tensor:
            raise UserError(f"{spec.name} has {name} twice, with and without `language_model` in its name.")
    return adapter


def _by_text_name(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {text_name(name): tensor for name, tensor in tensors.items()}


def _merged_on_rank0(network: Network) -> dict[str, Tensor]:
    """The base comes from its files, since the network may hold it rounded to bf16. Collective."""
    adapter = dict(adapter_weights(network.model))
    if not ranks.is_rank0():
        return {}
    base, merged = _by_text_name(read_base_weights(network.spec, torch.float32)), {}
    for name, tensor in network.model.state_dict(keep_vars=True).items():
        if not lora.is_adapter(name):
            dtype = torch.float32 if isinstance(tensor, nn.Parameter) else tensor.dtype
            weight = base[text_name(lora.stock_name(name))].to(dtype, copy=True)
            if name.endswith(".base_layer.weight"):
                weight += lora.delta(network.model, name.removesuffix(".base_layer.weight"), adapter).cpu()
            merged[lora.stock_name(name)] = weight
    return merged


@torch.no_grad()
def write_export(network: Network, folder: Path, merge: bool = False) -> None:
    """In fp32, so that a run loses nothing by starting from it. Under LoRA, the adapter unless `merge`. Collective."""
    spec, is_adapter = network.spec, network.spec.lora and not merge
    if spec.lora and merge:
        tensors = _merged_on_rank0(network)
    else:
        stream = adapter_weights(network.model) if is_adapter else stock_weights(network.model, torch.float32)
        tensors = {name: tensor.to("cpu", copy=True) for name, tensor in stream if ranks.is_rank0()}
    if not ranks.is_rank0():
        return
    if is_adapter:
        spec.describe_in(folder)
        tensors = {lora.peft_name(name): tensor for name, tensor in tensors.items()}
        save_file(tensors, folder / lora.WEIGHTS_FILE, metadata={"format": "pt"})
    else:
        model = spec.skeleton()
        tied = layout.tied(model)
        model.generation_config = type(spec.generation)()  # saving validates it, and many hub files fail that
        tensors = {name: tensor for name, tensor in tensors.items() if name not in tied}
        if network.layout == "transposed":
            tensors = dict(layout.transposed(model, ((name, tensors.pop(name)) for name in list(tensors))))
        if network.layout == "nested":
            tensors = dict(layout.nested(model, tensors.items()))
        is_converted = network.layout in ("converted", "nested")
        model.save_pretrained(folder, state_dict=tensors, save_original_format=is_converted)
        dataclasses.replace(spec, lora=None, architecture=model.config).describe_in(folder)
