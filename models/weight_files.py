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

from oneloop.models import folders, layout, lora, published
from oneloop.models.model_spec import ModelSpec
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

    stored = _read_weights(spec) if ranks.is_rank0() else {}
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


def _read_weights(spec: ModelSpec) -> dict[str, Tensor]:
    """Through transformers, which knows each architecture's renamings. In the stored dtype, tensors stay mapped."""
    try:
        options = {"dtype": "auto", "output_loading_info": True, "trust_remote_code": False}
        options |= published.dequantizing(spec.quantization)
        model, report = spec.auto_class.from_pretrained(spec.base, **options)
        adapter = load_peft_weights(str(spec.adapter), "cpu") if spec.adapter else {}
    except Exception as error:
        raise UserError(f"Cannot read the weights of {spec.name} ({brief(error)}).") from None
    if missing := sorted(report["missing_keys"]):
        raise UserError(f"{spec.base} lacks {len(missing)} of the model's tensors, such as {missing[0]}.")
    head, embedding = model.get_output_embeddings().weight, model.get_input_embeddings().weight
    if getattr(model.config, "tie_word_embeddings", False) and head is not embedding and not head.equal(embedding):
        raise UserError(f"{spec.base} has a head of its own, but its config.json says tie_word_embeddings.")
    base, adapter = ({text_name(name): t for name, t in own.items()} for own in (model.state_dict(), adapter))
    for name, tensor in adapter.items():  # peft may save the embeddings beside an adapter
        own = base.get(name.removeprefix(lora.peft_name("")))
        if not lora.is_adapter(name) and (own is None or not own.float().equal(tensor.float())):
            raise UserError(f"{spec.name} also changes {name}. Merge it into its base with peft first.")
    return base | adapter


@torch.no_grad()
def write_export(network: Network, folder: Path, merge: bool = False) -> None:
    """In fp32, so that a run loses nothing by starting from it. Under LoRA, the adapter unless `merge`. Collective."""
    spec, is_adapter = network.spec, network.spec.lora and not merge
    if is_adapter:
        stream = ((lora.peft_name(name), weight) for name, weight in adapter_weights(network.model))
    else:
        stream = (pair for pair in stock_weights(network.model, torch.float32))
    tensors = {name: tensor.to("cpu", copy=True) for name, tensor in stream if ranks.is_rank0()}
    if not ranks.is_rank0():
        return
    if is_adapter:
        spec.describe_in(folder)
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
