"""Where a stock model has its parts, whatever it calls them."""

from collections.abc import Sized
from typing import Any

from torch import nn


def language_model(model: Any) -> Any:
    """The text decoder inside a model that is published with a vision tower. Any other model is its own."""
    return model if model.config.get_text_config() is model.config else model.get_decoder()


def tower(model: Any) -> list[str]:
    """The names of the outermost modules that text never reaches: encoders of images or sound, and their projectors."""
    used, found = {*language_model(model).modules(), model.get_output_embeddings()}, list[str]()
    for name, module in model.named_modules():
        if not is_inside(name, found) and any(True for _ in module.parameters()) and used.isdisjoint(module.modules()):
            found.append(name)
    return found


def tower_weights(model: Any) -> dict[str, nn.Parameter]:
    """Those outside the language model and its head. An adapter that a user brings for them is not among them."""
    used = {*language_model(model).parameters(), *model.get_output_embeddings().parameters()}
    return {name: weight for name, weight in model.named_parameters() if weight not in used and ".lora_" not in name}


def is_inside(name: str, modules: list[str]) -> bool:
    return any(name.startswith(f"{module}.") or name == module for module in modules)


def decoder_layers(model: Any) -> nn.ModuleList:
    lists = [module for module in language_model(model).modules() if isinstance(module, nn.ModuleList)]
    depth = getattr(model.config.get_text_config(), "num_hidden_layers", None)
    return next((layers for layers in lists if len(layers) == depth), None) or max(lists, key=len)


def embedding_weights(model: Any) -> set[Any]:
    """Of the tokens, of any positions, and the head."""
    tables = {module.weight for module in language_model(model).modules() if hasattr(module, "num_embeddings")}
    return tables | {model.get_input_embeddings().weight, model.get_output_embeddings().weight}


def layer_configs(model: Any) -> list[Any]:
    """Where layers differ, as Gemma 4's heads do, the model's config refuses to answer for all of them."""
    config, depth = model.config.get_text_config(), len(decoder_layers(model))
    return [config.per_layer_config[number] if config.is_heterogeneous else config for number in range(depth)]


def head_size(config: Any) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def layer_types(model: Any) -> list[str]:
    config = model.config.get_text_config()
    named = getattr(config, "layer_types", None) or getattr(config, "layers_block_type", None)
    usual = "sliding_attention" if getattr(config, "sliding_window", None) else "full_attention"
    return list(named or [usual] * len(decoder_layers(model)))


def experts(model: Any) -> dict[nn.Parameter, int]:
    """The weights of routed experts, each with the number of experts in its layer."""
    found: dict[nn.Parameter, int] = {}
    for name, module in language_model(model).named_modules():
        if name.endswith(".experts") and (weights := list(module.parameters())):
            found |= dict.fromkeys(weights, len(module) if isinstance(module, Sized) else len(weights[0]))
    return found


def experts_per_token(model: Any) -> int:
    config = model.config.get_text_config()
    own = [getattr(module, "top_k", None) for module in language_model(model).modules()]  # a router's
    own += [getattr(config, key, None) for key in ("num_experts_per_tok", "top_k_experts")]
    return next((count for count in own if isinstance(count, int)), 1)
