"""LoRA through peft's layers, injected into the stock model."""

import dataclasses
import math
import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import peft
import torch
from peft.tuners.lora import Linear as LoraLinear
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from oneloop.models import parts
from oneloop.runtime.checkpoint import text_name
from oneloop.runtime.errors import UserError, brief, nearest
from oneloop.runtime.ranks import derive_seed
from oneloop.settings.schema import LoraConfig

ADAPTER = "default"
WEIGHTS_FILE = "adapter_model.safetensors"
ROUTERS = ("gate", "router")
EXPERT_LAYERS = ("gate_proj", "up_proj", "down_proj", "w1", "w2", "w3")
UNSUPPORTED = ("modules_to_save", "target_parameters", "lora_bias", "trainable_token_indices", "layer_replication")
KEEP_THE_BASE = (True, False, "gaussian", "eva", "orthogonal", "mica", "nora")  # PiSSA and its like rewrite it


def new_config(model: Any, config: LoraConfig, base: str, with_tower: bool = False) -> Any:
    head, tower = model.get_output_embeddings(), [] if with_tower else parts.tower(model)
    linear = {
        name: module
        for name, module in model.named_modules()
        if isinstance(module, nn.Linear | Conv1D) and module is not head and not parts.is_inside(name, tower)
    }
    kinds = {name.rpartition(".")[2] for name in linear}
    for target in config.targets or ():
        if target not in kinds:
            raise UserError(f"model.lora.targets: the model has no linear layer '{target}'. {nearest(target, kinds)}")
    usual = {name.rpartition(".")[2] for name in linear if not set(ROUTERS) & set(name.split(".")[-2:])}
    usual = {kind for kind in usual if not kind.isdigit()}  # to peft, an item of a list is also a decoder layer
    targets = set(config.targets or usual - ({"out_proj"} if _is_mamba(model) else set()))
    if any(name.endswith(".experts") for name, _ in model.named_modules()):
        # To peft these bare names also mean the fused experts. With its parent's, a name means the dense layer alone.
        shared = targets & set(EXPERT_LAYERS)
        targets -= shared
        targets |= {".".join(name.split(".")[-2:]) for name in linear if name.rpartition(".")[2] in shared}
    if with_tower:  # whose layers may be items of a list, or share a name with a convolution
        named = {name for name in linear if any(f".{name}".endswith(f".{target}") for target in targets)}
        seeing = {name for name in linear if parts.is_inside(name, parts.tower(model))}
        targets = named | (set() if config.targets else seeing)
        if not targets & seeing:
            raise UserError("model.lora.targets: none is a layer of the vision tower, which model.train_vision trains.")
    return peft.LoraConfig(
        r=config.rank,
        lora_alpha=config.alpha or 2 * config.rank,
        target_modules=sorted(targets),
        exclude_modules=rf"({'|'.join(map(re.escape, tower))})(\..*)?" if tower else None,
        fan_in_fan_out=any(isinstance(module, Conv1D) for module in linear.values()),
        task_type="CAUSAL_LM",
        base_model_name_or_path=base,
    )


def _is_mamba(model: Any) -> bool:
    """Its fused kernel would pass over an adapter on `out_proj`, so peft refuses one."""
    return model.config.model_type in ("falcon_h1", "falcon_mamba", "mamba", "mamba2", "nemotron_h")


def aim_into_wrapper(config: Any, model: Any, stored: Collection[str]) -> None:
    """An adapter with these tensors may have been made on the text model alone. It then gets the wrapper's names."""
    adapted = {re.sub(r"^.*(/|base_model\.model\.)|\.lora_A\..*", "", name) for name in stored if ".lora_A." in name}
    names = {text_name(name): name for name, _ in model.named_modules()}
    if not adapted <= set(names.values()) and set(map(text_name, adapted)) <= names.keys():
        config.target_modules = {names[text_name(name)] for name in adapted}


def read_config(folder: Path, wanted: LoraConfig | None, key: str) -> Any:
    """The config of an adapter that the run goes on training."""
    try:
        config = peft.PeftConfig.from_pretrained(str(folder))
        oddity = next(_oddities(config), None)
    except Exception as error:
        raise UserError(f"{key}: cannot read the adapter in {folder} ({brief(error)}).") from None
    if oddity:
        raise UserError(
            f"{key}: {folder} is not a plain LoRA adapter: it {oddity}. Merge it into its base with peft first."
        )
    if wanted and (wanted.rank != config.r or wanted.alpha not in (None, config.lora_alpha)):
        raise UserError(
            f"model.lora: the adapter in {folder} has rank {config.r} and alpha {config.lora_alpha}. "
            "Set the same, or model.lora=null."
        )
    if 0 in (config.lora_alpha, *config.alpha_pattern.values()):
        raise UserError(
            f"{key}: the adapter in {folder} has a lora_alpha of 0, so it has no effect and would get no gradient. "
            "Put the alpha that it was trained with into its adapter_config.json."
        )
    config.inference_mode, config.init_lora_weights = False, True
    return config


def adapted_kinds(tensor_names: Collection[str]) -> frozenset[str]:
    """The kinds of layer, such as `q_proj`, that these tensors of an adapter or a checkpoint are for."""
    return frozenset(name.partition(".lora_A.")[0].rpartition(".")[2] for name in tensor_names if ".lora_A." in name)


def check_targets(wanted: LoraConfig | None, kinds: Collection[str], adapter: str) -> None:
    """A run goes on training the layers that its adapter has, so `targets` cannot ask for others."""
    if wanted and wanted.targets and kinds and set(wanted.targets) != set(kinds):
        raise UserError(
            f"model.lora.targets: {adapter} adapts {', '.join(sorted(kinds))}, and goes on being trained as it is. "
            "Remove model.lora.targets, or merge that adapter with evaluate.py --merge and start from the result."
        )


def _oddities(config: Any) -> Iterator[str]:
    """What makes an adapter more than B·A on the unchanged layers of its base."""
    if not isinstance(config, peft.LoraConfig):
        yield f"has a {type(config).__name__}"
        return
    variants = [field.name for field in dataclasses.fields(config) if field.metadata.get("is_lora_variant")]
    is_odd = {name: getattr(config, name) for name in (*variants, *UNSUPPORTED)} | {
        "bias": config.bias != "none",
        "init_lora_weights": config.init_lora_weights not in KEEP_THE_BASE,
        "revision": config.revision not in (None, "main") and not Path(config.base_model_name_or_path).is_dir(),
    }
    yield from (f"sets {name}" for name in is_odd if is_odd[name])


def inject(model: Any, config: Any) -> None:
    """Freeze the model and add the adapter's layers, on the meta device."""
    try:
        peft.inject_adapter_in_model(config, model, ADAPTER, low_cpu_mem_usage=True)
    except ValueError as error:
        raise UserError(
            f"model.lora: peft cannot adapt these layers ({brief(error)}). model.lora.targets chooses a new adapter's."
        ) from None
    for name, module in model.named_modules():
        if isinstance(module, LoraLayer) and (
            type(module) is not LoraLinear or module is model.get_output_embeddings()
        ):
            raise UserError(f"model.lora: only linear layers below the head can be adapted, not {name}.")


def is_adapter(name: str) -> bool:
    return ".lora_" in name


def initial_value(name: str, shape: torch.Size, seed: int) -> Tensor:
    """peft's default, B = 0 and A uniform, but the same on every rank and world size."""
    if ".lora_B." in name:
        return torch.zeros(shape)
    bound = 1 / math.sqrt(shape[1])
    return torch.empty(shape).uniform_(-bound, bound, generator=torch.Generator().manual_seed(derive_seed(seed, name)))


def stock_name(name: str) -> str:
    return name.replace(".base_layer.", ".")


def peft_name(name: str) -> str:
    """An adapter tensor's name in peft's files."""
    return f"base_model.model.{name.replace(f'.{ADAPTER}.', '.')}"


def matrices(layer: str, adapter: Mapping[str, Tensor]) -> tuple[Tensor, Tensor]:
    """A and B, out of the adapter's tensors by name."""
    return adapter[f"{layer}.lora_A.{ADAPTER}.weight"], adapter[f"{layer}.lora_B.{ADAPTER}.weight"]


def scale_of(model: Any, name: str) -> float:
    """What an adapter's tensor is multiplied by for an engine: the layer's scale for B, and 1 for A."""
    layer, is_b, _ = name.partition(".lora_B.")
    return model.get_submodule(layer).scaling[ADAPTER] if is_b else 1.0


def factors(model: Any, layer: str, adapter: Mapping[str, Tensor]) -> tuple[Tensor, Tensor]:
    """A, and B times the scale, out of the adapter's whole tensors."""
    a, b = matrices(layer, adapter)
    return a, b * model.get_submodule(layer).scaling[ADAPTER]


def delta(model: Any, layer: str, adapter: Mapping[str, Tensor]) -> Tensor:
    """What the adapter adds to a layer's weight."""
    a, b = factors(model, layer, adapter)
    return (b @ a).T if model.get_submodule(layer).fan_in_fan_out else b @ a


@contextmanager
def switched_off(model: nn.Module) -> Iterator[None]:
    """By scale, because peft's own switch flips `requires_grad`, which FSDP reads once at its first pass."""
    layers = [module for module in model.modules() if isinstance(module, LoraLayer)]
    for layer in layers:
        layer.set_scale(ADAPTER, 0.0)
    yield
    for layer in layers:
        layer.set_scale(ADAPTER, 1.0)
