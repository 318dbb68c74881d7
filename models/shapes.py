"""A model's sizes, for the memory plan and for counting FLOPs."""

import re
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
from torch import nn

from oneloop.models import lora, parts
from oneloop.models.hf.model_spec import ModelSpec, has_tower
from oneloop.models.packed.varlen import WIDEST_HEAD
from oneloop.settings.schema import ModelConfig

ACROSS_TOKENS = re.compile("Attention|MLA$|DeltaNet|Mixer|Mamba|ShortConv")  # in the class names of a layer's parts
GATED = re.compile(r"gate_proj|gate_up|\bw3\b|input_linear")
WITHOUT_ATTENTION = ("linear_attention", "conv", "recurrent", "mlp", "moe")


class Recurrent(NamedTuple):
    """A layer with a convolution, a recurrence or both. In elements."""

    channels: int
    taps: int
    heads: int  # 0 without a recurrence
    key_size: int
    value_size: int
    is_delta_rule: bool

    @property
    def state(self) -> int:
        return self.heads * self.key_size * self.value_size

    @property
    def window(self) -> int:
        return self.channels * (self.taps - 1)

    @staticmethod
    def of(module: nn.Module) -> "Recurrent | None":
        def size(*names: str) -> int:
            return next((getattr(module, name) for name in names if hasattr(module, name)), 0)

        if not (filters := [own for own in module.children() if isinstance(own, nn.Conv1d)]):
            return None
        key_size, value_size = size("head_k_dim", "ssm_state_size", "head_dim"), size("head_v_dim", "head_dim") or 1
        heads = size("num_v_heads", "num_heads", "intermediate_size") * bool(key_size)
        channels, taps = sum(own.in_channels for own in filters), filters[0].kernel_size[0]
        return Recurrent(channels, taps, heads, key_size, value_size, not size("ssm_state_size"))


class Attention(NamedTuple):
    """A layer's heads, as vLLM splits them over a tensor-parallel group and keeps them in its KV cache."""

    query_heads: int
    cached_heads: int
    cached_per_head: int  # elements for each token

    @staticmethod
    def of(config: Any) -> "Attention":
        heads = config.num_attention_heads
        if config.model_type == "minicpm3":  # vLLM expands its latent vector, and pads the values to the keys' size
            return Attention(heads, heads, 2 * (config.qk_nope_head_dim + config.qk_rope_head_dim))
        if getattr(config, "kv_lora_rank", None):  # latent attention caches one vector for all heads' keys and values
            return Attention(heads, 1, config.kv_lora_rank + config.qk_rope_head_dim)
        return Attention(heads, _key_heads(config), 2 * parts.head_size(config))

    def cached_per_rank(self, tensor_parallel: int) -> float:
        """Elements for each token. Where there are more ranks than key-value heads, vLLM replicates the heads."""
        return self.cached_heads * self.cached_per_head / min(tensor_parallel, self.cached_heads)

    def splits_over(self, tensor_parallel: int) -> bool:
        fewer, more = sorted((self.cached_heads, tensor_parallel))
        return self.query_heads % tensor_parallel == 0 and more % fewer == 0


class Shapes(NamedTuple):
    """In elements. A vision tower is counted in `tower` alone."""

    total: int
    trained: int
    tower: int
    embeddings: int
    layers: int
    largest_table: int
    largest_layer: int
    width: int
    mlp: float  # per token, and on average over the layers. Each expert's copy of the token counts too.
    has_experts: bool
    has_head_norms: bool
    gates: float  # of a dense MLP, what goes through a SiLU
    norms: int  # of the whole width, in each layer
    queries: float  # these two on average over the layers that have attention
    keys: float
    has_wide_heads: bool  # too wide for FlashAttention, in some layers
    vocabulary: int
    active: float  # of the layers' matrices, those that one token meets
    windows: tuple[int | None, ...]  # of each layer that has attention
    attention: tuple[Attention, ...]  # likewise
    recurrent: tuple[Recurrent, ...]
    adapted: tuple[str, ...]  # the names of the layers that have an adapter
    rank: int  # the largest of theirs
    adapts_tower: bool

    @staticmethod
    def of(spec: ModelSpec, later: ModelConfig | None = None) -> "Shapes":
        """A `later` phase may put an adapter on the model."""
        model = spec.skeleton()
        if adapter := spec.lora or (
            later
            and later.lora
            and lora.new_config(model, later.lora, spec.base, later.train_vision and has_tower(spec))
        ):
            lora.inject(model, adapter)
        return Shapes.of_model(model)

    @staticmethod
    def of_model(model: Any) -> "Shapes":
        config, layers, tower = model.config.get_text_config(), parts.decoder_layers(model), parts.tower_weights(model)
        weights = {name: weight for name, weight in model.named_parameters() if name not in tower}
        adapter = {name: weight for name, weight in weights.items() if lora.is_adapter(name)}
        tables, experts, routed = parts.embedding_weights(model), parts.experts(model), parts.experts_per_token(model)
        width = model.get_input_embeddings().embedding_dim
        active = {
            name: weight.numel() * (routed / experts[weight] if weight in experts else 1)
            for name, weight in weights.items()
            if weight.dim() > 1 and weight not in tables and name not in adapter
        }
        across = [module for module in layers.modules() if ACROSS_TOKENS.search(type(module).__name__)]
        in_mlps = {*layers.parameters()} - {weight for module in across for weight in module.parameters()}
        is_gated = any(map(GATED.search, active))
        mlp = sum(size for name, size in active.items() if weights[name] in in_mlps) / ((2 + is_gated) * width)
        is_silu = is_gated and not experts and getattr(config, "hidden_act", None) == "silu"
        copies = routed * width / 2 * sum(not experts.keys().isdisjoint(layer.parameters()) for layer in layers)
        attending = [
            (own, getattr(own, "sliding_window", None) if "sliding" in kind else None)
            for own, kind in zip(parts.layer_configs(model), parts.layer_types(model), strict=False)
            if kind not in WITHOUT_ATTENTION and hasattr(own, "num_attention_heads")
        ]
        queries = [own.num_attention_heads * parts.head_size(own) for own, _ in attending]
        keys = [_key_heads(own) * parts.head_size(own) for own, _ in attending]
        outside = parts.tower(model)
        norms = sum(weight.shape == (width,) and "norm" in name for name, weight in weights.items())
        return Shapes(
            total=sum(weight.numel() for weight in weights.values()),
            trained=sum(weight.numel() for weight in (adapter or weights).values()),
            tower=sum(weight.numel() for weight in tower.values()),
            embeddings=sum(weight.numel() for weight in tables),
            layers=len(layers),
            largest_table=max(weight.numel() for weight in tables),
            largest_layer=max(sum(weight.numel() for weight in layer.parameters()) for layer in layers),
            width=width,
            mlp=(mlp + copies) / len(layers),
            has_experts=bool(experts),
            has_head_norms=any(re.search(r"\.q_(layer)?norm\.", name) for name in weights),
            gates=mlp / len(layers) * is_silu,
            norms=max(1, norms // len(layers)),
            queries=fmean(queries or [0]),
            keys=fmean(keys or [0]),
            has_wide_heads=any(parts.head_size(own) > WIDEST_HEAD for own, _ in attending),
            vocabulary=len(model.get_output_embeddings().weight),
            active=sum(active.values()),
            windows=tuple(window for _, window in attending),
            attention=tuple(Attention.of(layer_config) for layer_config, _ in attending),
            recurrent=tuple(filter(None, map(Recurrent.of, layers.modules()))),
            adapted=tuple(name.partition(".lora_A.")[0] for name in adapter if ".lora_A." in name),
            rank=max((len(weight) for name, weight in adapter.items() if ".lora_A." in name), default=0),
            adapts_tower=any(parts.is_inside(name, outside) for name in adapter),
        )

    def flops(self, positions: np.ndarray, in_last_layer: np.ndarray, logits: int) -> float:
        """Of a pass with gradient, over tokens at these positions. Recomputation is not counted.

        A weight costs a token 2 in the forward pass, 2 for its input's gradient, and if trained 2 for its own. A
        query and a key that it sees cost 4 for each element, and twice that in the backward pass. So does a recurrent
        state, which is written and read; the delta rule reads it twice.
        """
        per_weight = 4 if self.adapted else 6
        per_token = per_weight * self.active + 6 * self.trained * bool(self.adapted)
        skipped = (len(positions) - len(in_last_layer)) * (
            per_token / self.layers - per_weight * 2 * self.width * self.keys
        )
        pairs = {window: np.minimum(positions + 1, window or np.inf).sum() for window in set(self.windows)}
        seen = sum(pairs[window] for window in self.windows[:-1])
        seen += sum(np.minimum(in_last_layer + 1, window or np.inf).sum() for window in self.windows[-1:])
        states = sum(6 * (2 + layer.is_delta_rule) * layer.state for layer in self.recurrent)
        head = per_weight * logits * self.vocabulary * self.width
        return float(len(positions) * (per_token + states) - skipped + head + 12 * self.queries * seen)


def _key_heads(config: Any) -> int:
    return getattr(config, "num_key_value_heads", None) or config.num_attention_heads
