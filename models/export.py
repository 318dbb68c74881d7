"""Write weights that transformers, peft and vLLM load as they are."""

import dataclasses
from pathlib import Path

import torch
from safetensors.torch import save_file

from oneloop.models import lora
from oneloop.models.network import Network
from oneloop.runtime import ranks


@torch.no_grad()
def write_export(network: Network, folder: Path, merge: bool = False) -> None:
    """In fp32, so that a run loses nothing by starting from it. Under LoRA, the adapter unless `merge`. Collective."""
    spec, is_adapter = network.spec, network.spec.lora and not merge
    if is_adapter:
        named = network.model.named_parameters()
        stream = ((lora.peft_name(name), weight.full_tensor()) for name, weight in named if lora.is_adapter(name))
    else:
        stream = (pair for pair in network.stock_weights(torch.float32))
    tensors = {name: tensor.to("cpu", copy=True) for name, tensor in stream if ranks.is_rank0()}
    if not ranks.is_rank0():
        return
    if is_adapter:
        spec.describe_in(folder)
        save_file(tensors, folder / lora.WEIGHTS_FILE, metadata={"format": "pt"})
    else:
        model = spec.skeleton()
        tied = model.state_dict().keys() - dict(model.named_parameters()).keys() - dict(model.named_buffers()).keys()
        model.generation_config = type(spec.generation)()  # saving validates it, and many hub files fail that
        model.save_pretrained(folder, state_dict={name: t for name, t in tensors.items() if name not in tied})
        dataclasses.replace(spec, lora=None, architecture=model.config).describe_in(folder)
