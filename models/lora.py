"""LoRA adapters: their configs, adding peft's layers to a model, and reading their weights."""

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
from oneloop.runtime.checkpoint import text_only_name
from oneloop.runtime.errors import UserError, did_you_mean, summarize_error
from oneloop.runtime.ranks import derive_seed
from oneloop.settings.schema import LoraConfig

ADAPTER = "default"  # peft's name for a model's only adapter
WEIGHTS_FILE = "adapter_model.safetensors"
ROUTERS = ("gate", "router")
EXPERT_LAYERS = ("gate_proj", "up_proj", "down_proj", "w1", "w2", "w3")
UNSUPPORTED = ("modules_to_save", "target_parameters", "lora_bias", "trainable_token_indices", "layer_replication")
# These values of `init_lora_weights` leave the base model's weights as they are. PiSSA and its like rewrite them.
INITS_THAT_KEEP_THE_BASE = (True, False, "gaussian", "eva", "orthogonal", "mica", "nora")


def new_config(model: Any, config: LoraConfig, base: str, with_tower: bool = False) -> Any:
    """Return peft's LoraConfig for a new adapter on `model`, whose path or Hub name is `base`.

    By default, alpha is twice the rank, and the targets are the linear layers other than MoE routers. The vision tower
    is adapted only if `with_tower`. The LM head never is.
    """
    head = model.get_output_embeddings()
    excluded = [] if with_tower else parts.tower(model)
    linear_layers = {
        name: module
        for name, module in model.named_modules()
        if isinstance(module, nn.Linear | Conv1D) and module is not head and not parts.is_inside(name, excluded)
    }
    targets = _choose_targets(model, config, linear_layers)
    if with_tower:
        targets = _targets_with_tower(model, config, linear_layers, targets)
    exclude_pattern = None
    if excluded:
        exclude_pattern = rf"({'|'.join(map(re.escape, excluded))})(\..*)?"
    return peft.LoraConfig(
        r=config.rank,
        lora_alpha=config.alpha or 2 * config.rank,
        target_modules=sorted(targets),
        exclude_modules=exclude_pattern,
        fan_in_fan_out=any(isinstance(module, Conv1D) for module in linear_layers.values()),
        task_type="CAUSAL_LM",
        base_model_name_or_path=base,
    )


def _choose_targets(model: Any, config: LoraConfig, linear_layers: Collection[str]) -> set[str]:
    """Return peft's `target_modules`: those of `model.lora.targets`, or else all linear layers but the MoE routers.

    `linear_layers` are the full names of the layers that may be adapted. A target that is not among them raises a
    UserError. The default also leaves out numbered list items and Mamba's `out_proj`. In an MoE model, a name such as
    `up_proj` gets its parent's name in front, so that peft does not match the fused experts.
    """
    if config.targets:
        kinds = set(map(_last_part, linear_layers))
        for target in config.targets:
            if target not in kinds:
                raise UserError(
                    f"model.lora.targets: the model has no linear layer '{target}'. {did_you_mean(target, kinds)}"
                )
        targets = set(config.targets)
    else:
        targets = set()
        for name in linear_layers:
            is_router = any(part in ROUTERS for part in name.split(".")[-2:])
            is_list_item = _last_part(name).isdigit()  # To peft, a bare number would also match a decoder layer.
            if not is_router and not is_list_item:
                targets.add(_last_part(name))
        if _is_mamba(model):  # Its fused kernel would bypass an adapter on `out_proj`, so peft refuses one.
            targets.discard("out_proj")
    if any(name.endswith(".experts") for name, _ in model.named_modules()):
        # To peft these bare names also mean the fused experts. With its parent's, a name means the dense layer alone.
        ambiguous = targets & set(EXPERT_LAYERS)
        targets -= ambiguous
        targets |= {".".join(name.split(".")[-2:]) for name in linear_layers if _last_part(name) in ambiguous}
    return targets


def _targets_with_tower(model: Any, config: LoraConfig, linear_layers: Collection[str], targets: set[str]) -> set[str]:
    """Return `targets` as full module names. Without `model.lora.targets`, add all linear layers of the vision tower.

    Raise a UserError if the result has no layer of the tower. A tower needs full names, since its layers may be items
    of a list, or share a name with a convolution.
    """
    full_names = {name for name in linear_layers if any(f".{name}".endswith(f".{target}") for target in targets)}
    tower = parts.tower(model)
    tower_layers = {name for name in linear_layers if parts.is_inside(name, tower)}
    if not config.targets:
        full_names |= tower_layers
    if not full_names & tower_layers:
        raise UserError(
            "model.lora.targets: none is a layer of the vision tower, which model.train_vision trains. "
            "Add one of the tower's layers, or set model.train_vision=false."
        )
    return full_names


def _last_part(module_name: str) -> str:
    """Return the part of a module's name behind the last dot, such as `q_proj`."""
    return module_name.rpartition(".")[2]


def _is_mamba(model: Any) -> bool:
    """Whether the model is a Mamba model, or one of the hybrids Falcon-H1 and Nemotron-H."""
    return model.config.model_type in ("falcon_h1", "falcon_mamba", "mamba", "mamba2", "nemotron_h")


def retarget_to_multimodal_model(config: Any, model: Any, stored: Collection[str]) -> None:
    """If an adapter was made on a multimodal model's text decoder alone, rename its targets to fit the whole model.

    `stored` has the names of the adapter's tensors. `config` is changed in place.
    """
    adapted = {re.sub(r"^.*(/|base_model\.model\.)|\.lora_A\..*", "", name) for name in stored if ".lora_A." in name}
    module_by_text_name = {text_only_name(name): name for name, _ in model.named_modules()}
    fits_already = adapted <= set(module_by_text_name.values())
    if not fits_already and all(text_only_name(name) in module_by_text_name for name in adapted):
        config.target_modules = {module_by_text_name[text_only_name(name)] for name in adapted}


def read_config(folder: Path, wanted: LoraConfig | None, key: str) -> Any:
    """Read peft's config of the LoRA adapter in `folder`, and return it set up for further training.

    Raise a UserError if it is unreadable, is not plain LoRA, has an alpha of 0, or differs in rank or alpha from
    `wanted`, the user's `model.lora`. `key` is the config key that errors name.
    """
    try:
        config = peft.PeftConfig.from_pretrained(str(folder))
        unsupported = _find_unsupported_feature(config)
    except Exception as error:
        raise UserError(f"{key}: cannot read the adapter in {folder} ({summarize_error(error)}).") from None
    if unsupported:
        raise UserError(
            f"{key}: {folder} is not a plain LoRA adapter: it {unsupported}. Merge it into its base with peft first."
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
    config.inference_mode = False
    config.init_lora_weights = True
    return config


def adapted_kinds(tensor_names: Collection[str]) -> frozenset[str]:
    """Return the kinds of layer, such as `q_proj`, that have an adapter among these tensors."""
    return frozenset(_last_part(name.partition(".lora_A.")[0]) for name in tensor_names if ".lora_A." in name)


def check_targets(wanted: LoraConfig | None, kinds: Collection[str], adapter: str) -> None:
    """Raise a UserError if `wanted.targets` is set, and differs from the layers that an existing LoRA adapter has.

    `kinds` are that adapter's layer names, such as `q_proj`. `adapter` describes it in the message.
    """
    if wanted and wanted.targets and kinds and set(wanted.targets) != set(kinds):
        raise UserError(
            f"model.lora.targets: {adapter} adapts {', '.join(sorted(kinds))}, and goes on being trained as it is. "
            "Remove model.lora.targets, or merge that adapter with evaluate.py --merge and start from the result."
        )


def _find_unsupported_feature(config: Any) -> str | None:
    """Return a phrase such as "sets use_dora" for the first feature of a peft config beyond plain LoRA, or None."""
    if not isinstance(config, peft.LoraConfig):
        return f"has a {type(config).__name__}"
    variants = [field.name for field in dataclasses.fields(config) if field.metadata.get("is_lora_variant")]
    is_set = {name: getattr(config, name) for name in (*variants, *UNSUPPORTED)} | {
        "bias": config.bias != "none",
        "init_lora_weights": config.init_lora_weights not in INITS_THAT_KEEP_THE_BASE,
        "revision": config.revision not in (None, "main") and not Path(config.base_model_name_or_path).is_dir(),
    }
    return next((f"sets {name}" for name in is_set if is_set[name]), None)


def inject(model: Any, config: Any) -> None:
    """Freeze the model, and add peft's LoRA layers to it in place, with their weights on the meta device.

    Raise a UserError if peft refuses the targets, or if one of them is the LM head or is not a linear layer.
    """
    try:
        peft.inject_adapter_in_model(config, model, ADAPTER, low_cpu_mem_usage=True)
    except ValueError as error:
        raise UserError(
            f"model.lora: peft cannot adapt these layers ({summarize_error(error)}). "
            "For a new adapter, choose other layers with model.lora.targets."
        ) from None
    for name, module in model.named_modules():
        if not isinstance(module, LoraLayer):
            continue
        if type(module) is not LoraLinear or module is model.get_output_embeddings():
            raise UserError(f"model.lora: only linear layers below the head can be adapted, not {name}.")


def is_adapter(name: str) -> bool:
    """Whether the parameter of this name belongs to a LoRA adapter."""
    return ".lora_" in name


def initial_value(name: str, shape: torch.Size, seed: int) -> Tensor:
    """Return the initial value of the LoRA tensor `name`: zeros for B, and uniform in ±1/sqrt(fan-in) for A.

    The random numbers depend only on `seed` and `name`, so they are the same for any number of ranks.
    """
    if ".lora_B." in name:
        return torch.zeros(shape)
    bound = 1 / math.sqrt(shape[1])
    generator = torch.Generator().manual_seed(derive_seed(seed, name))
    return torch.empty(shape).uniform_(-bound, bound, generator=generator)


def stock_name(name: str) -> str:
    """Return the name that a base model's parameter has without peft's wrapper around its layer."""
    return name.replace(".base_layer.", ".")


def peft_name(name: str) -> str:
    """Return the name that an adapter's tensor has in peft's files."""
    return f"base_model.model.{name.replace(f'.{ADAPTER}.', '.')}"


def matrices(layer: str, adapter: Mapping[str, Tensor]) -> tuple[Tensor, Tensor]:
    """Return the LoRA matrices A and B of the layer named `layer`. `adapter` has the adapter's tensors by name."""
    return adapter[f"{layer}.lora_A.{ADAPTER}.weight"], adapter[f"{layer}.lora_B.{ADAPTER}.weight"]


def scale_of(model: Any, name: str) -> float:
    """Return the layer's LoRA scale if the parameter `name` is a B matrix, and otherwise 1.

    Multiplying each tensor by this folds the scale into the adapter, before it is sent to a sampling engine.
    """
    layer, is_b, _ = name.partition(".lora_B.")
    return model.get_submodule(layer).scaling[ADAPTER] if is_b else 1.0


def factors(model: Any, layer: str, adapter: Mapping[str, Tensor]) -> tuple[Tensor, Tensor]:
    """Return the LoRA matrices (A, scale * B) of the layer named `layer`. `adapter` has unsharded tensors by name."""
    a, b = matrices(layer, adapter)
    return a, b * model.get_submodule(layer).scaling[ADAPTER]


def delta(model: Any, layer: str, adapter: Mapping[str, Tensor]) -> Tensor:
    """Return what merging a LoRA adapter adds to the weight of the layer named `layer`: scale * B @ A.

    It is transposed for a GPT-2-style `Conv1D` layer. `adapter` has the adapter's unsharded tensors by name.
    """
    a, b = factors(model, layer, adapter)
    return (b @ a).T if model.get_submodule(layer).fan_in_fan_out else b @ a


@contextmanager
def switched_off(model: nn.Module) -> Iterator[None]:
    """Turn the adapter off for this block, by setting its scale to 0.

    peft's own switch would flip `requires_grad`, which FSDP reads only once, at its first pass.
    """
    layers = [module for module in model.modules() if isinstance(module, LoraLayer)]
    for layer in layers:
        layer.set_scale(ADAPTER, 0.0)
    yield
    for layer in layers:
        layer.set_scale(ADAPTER, 1.0)
