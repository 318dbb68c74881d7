"""Load weight files into a sharded network, and export a network to files that transformers, peft and vLLM can load.

Tensors travel between the ranks one at a time. Only rank 0 opens the files, so host memory does not grow with the
number of ranks.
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

from oneloop.models import lora
from oneloop.models.hf import folders, fp8, layout
from oneloop.models.hf.model_spec import ModelSpec
from oneloop.models.hf.stored_weights import read_base_weights
from oneloop.models.network import Network
from oneloop.models.whole_weights import adapter_weights, stock_weights
from oneloop.runtime import checkpoint, ranks
from oneloop.runtime.checkpoint import text_only_name
from oneloop.runtime.errors import UserError, summarize_error


@torch.no_grad()
def load_weights_into(network: Network, spec: ModelSpec, seed: int) -> None:
    """Load the weights that `spec` names into the sharded network. All ranks must call this.

    The trained weights come from the spec's checkpoint if it has one. Rank 0 reads all others from the files of the
    base model and of any adapter, and broadcasts them. A new LoRA adapter is initialized from `seed`. Raise a UserError
    if a tensor is missing, or if the stored adapter has tensors that the network does not use.
    """
    parameters = dict(network.model.named_parameters())
    targets = parameters | stored_buffers(network.model)
    if spec.checkpoint:
        # Under LoRA, a checkpoint has only the adapter.
        in_checkpoint = {name: tensor for name, tensor in targets.items() if lora.is_adapter(name) or not spec.lora}
        prefix = f"{checkpoint.agent_prefix(spec.agent)}weights"
        checkpoint.load_tensors(spec.checkpoint, checkpoint.prefixed(prefix, in_checkpoint))
        targets = {name: tensor for name, tensor in targets.items() if name not in in_checkpoint}
    if not targets:
        return

    stored: dict[str, Tensor] = {}
    if ranks.is_rank0():
        base_is_fp32 = any(parameters[name].dtype == torch.float32 for name in parameters if not lora.is_adapter(name))
        stored = _by_text_name(read_base_weights(spec, torch.float32 if base_is_fp32 else network.dtype))
        if spec.adapter:
            stored |= _read_adapter(spec, stored)
    for name, target in targets.items():
        value = torch.empty(target.shape, dtype=target.dtype, device=network.device)
        if ranks.is_rank0():
            value.copy_(_pop_initial_value(stored, name, target.shape, spec, seed))
        dist.broadcast(value, 0)
        if isinstance(target, DTensor):  # Each rank keeps only its shard.
            value = distribute_tensor(value, target.device_mesh, target.placements, src_data_rank=None)
        target.copy_(value)

    unused = sorted(name for name in stored if lora.is_adapter(name))
    if unused:
        raise UserError(
            f"{spec.name} has {len(unused)} tensors for layers that cannot be adapted here, or that its "
            f"target_modules leave out, such as {unused[0]}. Routed experts are such layers. Merge the adapter into "
            "its base with the versions of peft and transformers that made it."
        )


def _pop_initial_value(stored: dict[str, Tensor], name: str, shape: torch.Size, spec: ModelSpec, seed: int) -> Tensor:
    """Remove from `stored` and return the value for the network's tensor `name`.

    A new LoRA adapter's tensor is initialized from `seed` instead. Raise a UserError if there is no value of this
    `shape`.
    """
    stored_name = lora.peft_name(name) if lora.is_adapter(name) else lora.stock_name(name)
    value: Tensor | None
    if lora.is_adapter(name) and not spec.adapter:
        value = lora.initial_value(name, shape, seed)
    else:
        value = stored.pop(text_only_name(stored_name), None)
    if value is None or value.shape != shape:
        raise UserError(f"{spec.name} has no tensor {stored_name} of shape {list(shape)}.")
    return value


def source_layout(spec: ModelSpec) -> layout.Layout:
    """Return a label, such as "converted" or "in memory", for how the base model's files name and shape their tensors.

    It is read from the folder's source_layout.txt, or else inferred from the files, which must be downloaded already.
    """
    folder = folders.local_folder(spec.base)
    if (folder / layout.FILE).exists():
        return cast(layout.Layout, (folder / layout.FILE).read_text(encoding="utf-8"))
    return layout.layout_of(spec.skeleton(), folders.stored_shapes(folder))


def stored_buffers(model: nn.Module) -> dict[str, Tensor]:
    """Return the model's persistent buffers by name. Weight files hold these too, such as a router's bias."""
    persistent = model.state_dict().keys()
    return {name: buffer for name, buffer in model.named_buffers() if name in persistent}


def _read_adapter(spec: ModelSpec, base_weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """Return the A and B matrices of the spec's LoRA adapter, under their stored names without `language_model.`.

    Raise a UserError if the adapter is unreadable, quantized or has a tensor twice, or if its file holds any other
    tensor that differs from `base_weights`.
    """
    try:
        stored = load_peft_weights(str(spec.adapter), "cpu")
    except Exception as error:
        raise UserError(f"Cannot read the weights of {spec.name} ({summarize_error(error)}).") from None
    adapter: dict[str, Tensor] = {}
    for stored_name, tensor in stored.items():
        name = text_only_name(stored_name)
        if not lora.is_adapter(name):  # peft may save the embeddings beside an adapter.
            base_weight = base_weights.get(name.removeprefix(lora.peft_name("")))
            if base_weight is None or not base_weight.float().equal(tensor.float()):
                raise UserError(f"{spec.name} also changes {name}. Merge it into its base with peft first.")
            continue
        if not tensor.is_floating_point() or fp8.is_fp8(tensor):
            raise UserError(f"{spec.name} has {stored_name} as {tensor.dtype}. A quantized adapter cannot be read.")
        if name in adapter and adapter[name] is not tensor:
            raise UserError(f"{spec.name} has {name} twice, with and without `language_model` in its name.")
        adapter[name] = tensor
    return adapter


def _by_text_name(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Return the tensors under their names without the `language_model.` that a vision-language model adds."""
    return {text_only_name(name): tensor for name, tensor in tensors.items()}


@torch.no_grad()
def write_export(network: Network, folder: Path, merge: bool = False) -> None:
    """Save the network to `folder` as a Hugging Face model, with its config and tokenizer.

    Under LoRA this saves a peft adapter, or with `merge` a full model with the adapter merged in. The weights are in
    fp32, and a full model's are named and shaped as in the source's files. All ranks must call this, and rank 0 writes.
    """
    spec = network.spec
    exports_adapter = spec.lora and not merge
    if spec.lora and merge:
        tensors = _merge_adapter_on_rank0(network)
    else:
        gathered = adapter_weights(network.model) if exports_adapter else stock_weights(network.model, torch.float32)
        # Every rank must iterate to the end, since the iterator all-gathers as it goes.
        tensors = {name: tensor.to("cpu", copy=True) for name, tensor in gathered if ranks.is_rank0()}
    if not ranks.is_rank0():
        return
    if exports_adapter:
        spec.save_config_and_tokenizer(folder)
        tensors = {lora.peft_name(name): tensor for name, tensor in tensors.items()}
        save_file(tensors, folder / lora.WEIGHTS_FILE, metadata={"format": "pt"})
        return

    model = spec.skeleton()
    # Saving validates the generation config, and many on the hub fail that. `save_config_and_tokenizer` writes the real
    # one below.
    model.generation_config = type(spec.generation)()
    tied_names = layout.tied_weight_names(model)
    tensors = {name: tensor for name, tensor in tensors.items() if name not in tied_names}
    if network.layout == "transposed":
        popped = ((name, tensors.pop(name)) for name in list(tensors))  # This frees each tensor once it is copied.
        tensors = dict(layout.transposed(model, popped))
    if network.layout == "nested":
        tensors = dict(layout.nested(model, tensors.items()))
    is_converted = network.layout in ("converted", "nested")
    model.save_pretrained(folder, state_dict=tensors, save_original_format=is_converted)
    dataclasses.replace(spec, lora=None, architecture=model.config).save_config_and_tokenizer(folder)


def _merge_adapter_on_rank0(network: Network) -> dict[str, Tensor]:
    """Return the base weights plus the LoRA adapter in fp32 on rank 0, and {} elsewhere. All ranks must call this.

    The base weights are read from their files again, since the network may hold them rounded to bf16.
    """
    adapter = dict(adapter_weights(network.model))
    if not ranks.is_rank0():
        return {}
    base_weights = _by_text_name(read_base_weights(network.spec, torch.float32))
    merged = {}
    for name, tensor in network.model.state_dict(keep_vars=True).items():
        if lora.is_adapter(name):
            continue
        dtype = torch.float32 if isinstance(tensor, nn.Parameter) else tensor.dtype
        weight = base_weights[text_only_name(lora.stock_name(name))].to(dtype, copy=True)
        if name.endswith(".base_layer.weight"):
            weight += lora.delta(network.model, name.removesuffix(".base_layer.weight"), adapter).cpu()
        merged[lora.stock_name(name)] = weight
    return merged
