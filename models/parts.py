"""Find the parts of a transformers model, such as its layers, experts and vision tower, whatever it calls them."""

from collections.abc import Sized
from typing import Any

from torch import nn


def language_model(model: Any) -> Any:
    """Return the text decoder of a multimodal model, or the model itself if it is text-only."""
    return model if model.config.get_text_config() is model.config else model.get_decoder()


def tower(model: Any) -> list[str]:
    """Return the names of the outermost modules with weights outside the language model and its LM head.

    These are image or audio encoders and their projectors. A text-only model has none.
    """
    text_modules = {*language_model(model).modules(), model.get_output_embeddings()}
    names: list[str] = []
    for name, module in model.named_modules():
        if is_inside(name, names):
            continue
        has_parameters = next(module.parameters(), None) is not None
        if has_parameters and text_modules.isdisjoint(module.modules()):
            names.append(name)
    return names


def tower_weights(model: Any) -> dict[str, nn.Parameter]:
    """Return the parameters outside the language model and its LM head, such as a vision encoder's, by name.

    LoRA parameters are left out.
    """
    text_weights = {*language_model(model).parameters(), *model.get_output_embeddings().parameters()}
    return {
        name: weight for name, weight in model.named_parameters() if weight not in text_weights and ".lora_" not in name
    }


def is_inside(name: str, modules: list[str]) -> bool:
    """Whether `name` is one of these module names, or names something within one of those modules."""
    return any(name.startswith(f"{module}.") or name == module for module in modules)


def decoder_layers(model: Any) -> nn.ModuleList:
    """Return the decoder layers: the first ModuleList of length `num_hidden_layers`, or else the longest."""
    module_lists = [module for module in language_model(model).modules() if isinstance(module, nn.ModuleList)]
    depth = getattr(model.config.get_text_config(), "num_hidden_layers", None)
    for module_list in module_lists:
        if depth and len(module_list) == depth:
            return module_list
    return max(module_lists, key=len)


def embedding_weights(model: Any) -> set[Any]:
    """Return the weights of the token embedding, of any position embedding, and of the head."""
    tables = {module.weight for module in language_model(model).modules() if hasattr(module, "num_embeddings")}
    return tables | {model.get_input_embeddings().weight, model.get_output_embeddings().weight}


def layer_configs(model: Any) -> list[Any]:
    """Return a transformers config for each decoder layer. It is the model's text config unless the layers differ.

    Where they differ, as Gemma 4's attention heads do, each layer has its own.
    """
    config = model.config.get_text_config()
    depth = len(decoder_layers(model))
    return [config.per_layer_config[index] if config.is_heterogeneous else config for index in range(depth)]


def head_size(config: Any) -> int:
    """Return the size of one attention head."""
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def layer_types(model: Any) -> list[str]:
    """Return each decoder layer's type in transformers' terms, such as `full_attention`.

    If the config lists no types, all are `sliding_attention` if it has a sliding window, and else `full_attention`.
    """
    config = model.config.get_text_config()
    listed_types = getattr(config, "layer_types", None) or getattr(config, "layers_block_type", None)
    if listed_types:
        return list(listed_types)
    layer_type = "sliding_attention" if getattr(config, "sliding_window", None) else "full_attention"
    return [layer_type] * len(decoder_layers(model))


def experts(model: Any) -> dict[nn.Parameter, int]:
    """Map each weight of a routed expert to the number of experts in its layer. A dense model has none."""
    counts: dict[nn.Parameter, int] = {}
    for name, module in language_model(model).named_modules():
        if not name.endswith(".experts"):
            continue
        weights = list(module.parameters())
        if weights:
            # The experts are a list of modules, or else stacked along each weight's first dimension.
            num_experts = len(module) if isinstance(module, Sized) else len(weights[0])
            counts |= dict.fromkeys(weights, num_experts)
    return counts


def experts_per_token(model: Any) -> int:
    """Return the number of experts that a router sends each token to, or 1 if the model does not say."""
    config = model.config.get_text_config()
    candidates = [getattr(module, "top_k", None) for module in language_model(model).modules()]  # Routers have one.
    candidates += [getattr(config, key, None) for key in ("num_experts_per_tok", "top_k_experts")]
    return next((count for count in candidates if isinstance(count, int)), 1)
