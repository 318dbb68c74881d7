"""Measure a model's sizes without loading its weights, for the memory plan and for counting FLOPs."""

import re
from statistics import fmean
from typing import Any, NamedTuple

from torch import nn

from oneloop.models import lora, parts
from oneloop.models.hf.model_spec import ModelSpec, has_vision_tower
from oneloop.models.packed.varlen import WIDEST_HEAD
from oneloop.settings.schema import ModelConfig

TOKEN_MIXERS = re.compile("Attention|MLA$|DeltaNet|Mixer|Mamba|ShortConv")  # matches class names of a layer's parts
GATED_MLP = re.compile(r"gate_proj|gate_up|\bw3\b|input_linear")  # matches the name of a gated MLP's weight
WITHOUT_ATTENTION = ("linear_attention", "conv", "recurrent", "mlp", "moe")  # layer types


class Recurrent(NamedTuple):
    """The sizes of a layer that has a convolution, a recurrence or both."""

    channels: int  # of the convolution
    taps: int  # the convolution's kernel size
    heads: int  # 0 without a recurrence
    key_size: int
    value_size: int
    is_delta_rule: bool

    @property
    def state(self) -> int:
        """The number of elements in one sequence's recurrent state."""
        return self.heads * self.key_size * self.value_size

    @property
    def window(self) -> int:
        """The number of elements of earlier inputs that the convolution keeps for one sequence."""
        return self.channels * (self.taps - 1)

    @staticmethod
    def of(module: nn.Module) -> "Recurrent | None":
        """Return the sizes of a module's convolution and recurrent state, as in a Mamba or gated DeltaNet layer.

        They are read from the module's attributes. Return None unless it has a Conv1d as a direct child.
        """

        def first_attribute(*names: str) -> int:
            return next((getattr(module, name) for name in names if hasattr(module, name)), 0)

        convolutions = [child for child in module.children() if isinstance(child, nn.Conv1d)]
        if not convolutions:
            return None
        key_size = first_attribute("head_k_dim", "ssm_state_size", "head_dim")
        return Recurrent(
            channels=sum(convolution.in_channels for convolution in convolutions),
            taps=convolutions[0].kernel_size[0],
            heads=first_attribute("num_v_heads", "num_heads", "intermediate_size") if key_size else 0,
            key_size=key_size,
            value_size=first_attribute("head_v_dim", "head_dim") or 1,
            is_delta_rule=not first_attribute("ssm_state_size"),
        )


class Attention(NamedTuple):
    """A layer's attention heads, as vLLM splits them over a tensor-parallel group and keeps them in its KV cache."""

    query_heads: int
    cached_heads: int
    cached_per_head: int  # elements for each token

    @staticmethod
    def of(config: Any) -> "Attention":
        """Return three sizes of a layer: query heads, KV heads, and KV-cache elements for each KV head and token.

        `config` is the layer's transformers config. The numbers are those of vLLM's cache. Multi-head latent attention
        (MLA) caches one latent vector as a single head, except in MiniCPM3, where vLLM expands it for every head.
        """
        heads = config.num_attention_heads
        if config.model_type == "minicpm3":  # vLLM expands its latent vector, and pads the values to the keys' size.
            return Attention(heads, heads, 2 * (config.qk_nope_head_dim + config.qk_rope_head_dim))
        if getattr(config, "kv_lora_rank", None):  # Latent attention caches one vector for all keys and values.
            return Attention(heads, 1, config.kv_lora_rank + config.qk_rope_head_dim)
        return Attention(heads, _key_heads(config), 2 * parts.head_size(config))

    def cached_per_rank(self, tensor_parallel: int) -> float:
        """Return how many elements one token takes in this layer's KV cache, on one of `tensor_parallel` ranks.

        With more ranks than KV heads, vLLM copies heads, so each rank still holds one.
        """
        return self.cached_heads * self.cached_per_head / min(tensor_parallel, self.cached_heads)

    def splits_over(self, tensor_parallel: int) -> bool:
        """Whether vLLM can divide the heads among this many tensor-parallel ranks."""
        fewer, more = sorted((self.cached_heads, tensor_parallel))
        return self.query_heads % tensor_parallel == 0 and more % fewer == 0


class Shapes(NamedTuple):
    """A model's parameter counts and dimensions, in elements. A vision tower is counted in `tower` alone."""

    total: int  # parameters
    trained: int
    tower: int
    embeddings: int  # parameters of the embeddings and the head
    layers: int
    largest_table: int  # parameters of the largest embedding or the head
    largest_layer: int
    width: int  # the hidden size
    mlp: float  # the MLP's inner size for a token, as a mean over layers. Each expert's copy of the token counts too.
    has_experts: bool
    has_head_norms: bool  # whether attention normalizes its queries
    gates: float  # the size of what goes through a SiLU in a dense MLP, as a mean over layers
    norms: int  # the number of norms over the whole width, in each layer
    queries: float  # heads times head size, as a mean over the layers that have attention
    keys: float  # likewise
    has_wide_heads: bool  # whether some layers' heads are too wide for FlashAttention
    vocabulary: int
    active: float  # the parameters of the layers' matrices that one token is multiplied by
    windows: tuple[int | None, ...]  # the sliding window of each layer that has attention
    attention: tuple[Attention, ...]  # the heads of each layer that has attention
    recurrent: tuple[Recurrent, ...]
    adapted: tuple[str, ...]  # the names of the layers that have a LoRA adapter
    rank: int  # the largest LoRA rank
    adapts_tower: bool

    @staticmethod
    def of(spec: ModelSpec, later: ModelConfig | None = None) -> "Shapes":
        """Return the parameter counts and dimensions of the model that `spec` describes, without loading its weights.

        They include the spec's LoRA adapter. If it has none, they include any that `later` asks for, which is the model
        config of a later training phase.
        """
        model = spec.skeleton()
        adapter_config = spec.lora
        if not adapter_config and later and later.lora:
            adapter_config = lora.new_config(
                model, later.lora, spec.base, later.train_vision and has_vision_tower(spec)
            )
        if adapter_config:
            lora.inject(model, adapter_config)
        return Shapes.of_model(model)

    @staticmethod
    def of_model(model: Any) -> "Shapes":
        """Return the parameter counts and layer dimensions of a transformers model, for estimates of memory and FLOPs.

        The model must not be sharded yet. It may be on the meta device.
        """
        layers = parts.decoder_layers(model)
        width = model.get_input_embeddings().embedding_dim
        tower_weights = parts.tower_weights(model)
        tower_modules = parts.tower(model)
        weights = {name: weight for name, weight in model.named_parameters() if name not in tower_weights}
        adapter = {name: weight for name, weight in weights.items() if lora.is_adapter(name)}
        lora_a = {name: weight for name, weight in adapter.items() if ".lora_A." in name}
        tables = parts.embedding_weights(model)
        active_sizes = _active_sizes(model, weights)
        mlp_size, gate_size = _mlp_and_gate_sizes(model, weights, active_sizes)
        norms = sum(weight.shape == (width,) and "norm" in name for name, weight in weights.items())
        attention_configs, windows = _attention_configs_and_windows(model)
        query_sizes = [config.num_attention_heads * parts.head_size(config) for config in attention_configs]
        key_sizes = [_key_heads(config) * parts.head_size(config) for config in attention_configs]
        return Shapes(
            total=sum(weight.numel() for weight in weights.values()),
            trained=sum(weight.numel() for weight in (adapter or weights).values()),
            tower=sum(weight.numel() for weight in tower_weights.values()),
            embeddings=sum(weight.numel() for weight in tables),
            layers=len(layers),
            largest_table=max(weight.numel() for weight in tables),
            largest_layer=max(sum(weight.numel() for weight in layer.parameters()) for layer in layers),
            width=width,
            mlp=mlp_size,
            has_experts=bool(parts.experts(model)),
            has_head_norms=any(re.search(r"\.q_(layer)?norm\.", name) for name in weights),
            gates=gate_size,
            norms=max(1, norms // len(layers)),
            queries=fmean(query_sizes or [0]),
            keys=fmean(key_sizes or [0]),
            has_wide_heads=any(parts.head_size(config) > WIDEST_HEAD for config in attention_configs),
            vocabulary=len(model.get_output_embeddings().weight),
            active=sum(active_sizes.values()),
            windows=tuple(windows),
            attention=tuple(Attention.of(config) for config in attention_configs),
            recurrent=tuple(filter(None, map(Recurrent.of, layers.modules()))),
            adapted=tuple(name.partition(".lora_A.")[0] for name in lora_a),
            rank=max(map(len, lora_a.values()), default=0),
            adapts_tower=any(parts.is_inside(name, tower_modules) for name in adapter),
        )


def _active_sizes(model: Any, weights: dict[str, nn.Parameter]) -> dict[str, float]:
    """Return, by name, how many elements of each weight matrix one token is multiplied by, on average.

    An MoE expert's weight counts by the share top-k / experts. Embeddings, the LM head and LoRA adapters are left out.
    """
    tables = parts.embedding_weights(model)
    experts = parts.experts(model)
    top_k = parts.experts_per_token(model)
    sizes = {}
    for name, weight in weights.items():
        if weight.dim() > 1 and weight not in tables and not lora.is_adapter(name):
            used_share = top_k / experts[weight] if weight in experts else 1
            sizes[name] = weight.numel() * used_share
    return sizes


def _mlp_and_gate_sizes(
    model: Any, weights: dict[str, nn.Parameter], active_sizes: dict[str, float]
) -> tuple[float, float]:
    """Estimate the MLP's intermediate size for one token, and the size of its SiLU gate, both as means over the layers.

    The memory plan estimates activations from them. They are inferred from `active_sizes`, the elements of each weight
    that one token is multiplied by. In an MoE model, the first grows by half the hidden size for each chosen expert,
    since each gets its own copy of the token. The second is 0 unless the MLPs are dense SwiGLU.
    """
    layers = parts.decoder_layers(model)
    width = model.get_input_embeddings().embedding_dim
    experts = parts.experts(model)
    mixers = [module for module in layers.modules() if TOKEN_MIXERS.search(type(module).__name__)]
    mlp_weights = {*layers.parameters()} - {weight for module in mixers for weight in module.parameters()}
    is_gated = any(map(GATED_MLP.search, active_sizes))
    matrices_per_mlp = 3 if is_gated else 2
    mlp_parameters = sum(size for name, size in active_sizes.items() if weights[name] in mlp_weights)
    total_inner_size = mlp_parameters / (matrices_per_mlp * width)

    layers_with_experts = sum(not experts.keys().isdisjoint(layer.parameters()) for layer in layers)
    token_copies = parts.experts_per_token(model) * width / 2 * layers_with_experts
    activation = getattr(model.config.get_text_config(), "hidden_act", None)
    has_dense_silu = is_gated and not experts and activation == "silu"
    gate_size = total_inner_size / len(layers) if has_dense_silu else 0.0
    return (total_inner_size + token_copies) / len(layers), gate_size


def _attention_configs_and_windows(model: Any) -> tuple[list[Any], list[int | None]]:
    """Return two lists over the layers that have attention: their configs, and their sliding window sizes or None."""
    configs, windows = [], []
    for config, layer_type in zip(parts.layer_configs(model), parts.layer_types(model), strict=False):
        if layer_type not in WITHOUT_ATTENTION and hasattr(config, "num_attention_heads"):
            configs.append(config)
            windows.append(getattr(config, "sliding_window", None) if "sliding" in layer_type else None)
    return configs, windows


def _key_heads(config: Any) -> int:
    """Return the number of key-value heads, which without grouped-query attention is that of the query heads."""
    return getattr(config, "num_key_value_heads", None) or config.num_attention_heads
