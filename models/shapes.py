"""A model's sizes, for the memory plan and for counting FLOPs."""

from typing import Any, NamedTuple

import numpy as np

from oneloop.models import lora
from oneloop.models.model_spec import ModelSpec
from oneloop.settings.schema import LoraConfig


def embedding_weights(model: Any) -> set[Any]:
    """Of the tokens, of any positions, and the head."""
    tables = {module.weight for module in model.modules() if hasattr(module, "num_embeddings")}
    return tables | {model.get_input_embeddings().weight, model.get_output_embeddings().weight}


class Shapes(NamedTuple):
    """In elements."""

    total: int
    trained: int
    embeddings: int
    layers: int
    width: int
    mlp: int  # per token. Each expert's copy of the token counts too.
    has_head_norms: bool
    gates: int  # of a dense MLP, what goes through a SiLU
    norms: int  # of the whole width, in each layer
    queries: int
    keys: int
    vocabulary: int
    active: float  # of the layers' matrices, those that one token meets
    windows: tuple[int | None, ...]  # of each layer that has attention
    adapted: tuple[str, ...]  # the names of the layers that have an adapter
    rank: int  # the largest of theirs

    @staticmethod
    def of(spec: ModelSpec, added: LoraConfig | None = None) -> "Shapes":
        """`added` is an adapter that a later phase puts on the model."""
        model = spec.skeleton()
        if adapter := spec.lora or (added and lora.new_config(model, added, spec.base)):
            lora.inject(model, adapter)
        return Shapes.of_model(model)

    @staticmethod
    def of_model(model: Any) -> "Shapes":
        config, weights = model.config.get_text_config(), dict(model.named_parameters())
        adapter = {name: weight for name, weight in weights.items() if lora.is_adapter(name)}
        ends = {model.get_input_embeddings().weight, model.get_output_embeddings().weight}
        heads, width = config.num_attention_heads, config.hidden_size
        head_size = getattr(config, "head_dim", None) or width // heads
        mlp = getattr(config, "moe_intermediate_size", None) or getattr(config, "intermediate_size", None) or 4 * width
        routed = getattr(config, "num_experts_per_tok", None) or 1
        shared = getattr(config, "shared_expert_intermediate_size", 0) or mlp * (
            getattr(config, "n_shared_experts", 0) or 0
        )
        depth = config.num_hidden_layers
        tables = embedding_weights(model)
        matrices = [
            weight.numel() * (routed / len(weight) if ".experts." in name and weight.dim() == 3 else 1)
            for name, weight in weights.items()
            if weight.dim() > 1 and weight not in tables and name not in adapter
        ]
        window = getattr(config, "sliding_window", None)
        kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * depth
        windows = {"full_attention": None, "sliding_attention": window}
        return Shapes(
            total=sum(weight.numel() for weight in weights.values()),
            trained=sum(weight.numel() for weight in (adapter or weights).values()),
            embeddings=sum(weight.numel() for weight in ends),
            layers=depth,
            width=width,
            mlp=mlp * routed + shared + routed * width // 2 * (routed > 1),
            has_head_norms=any(".q_norm." in name for name in weights),
            gates=mlp * (routed == 1 and getattr(config, "hidden_act", None) == "silu"),
            norms=max(2, sum(weight.shape == (width,) and "norm" in name for name, weight in weights.items()) // depth),
            queries=heads * head_size,
            keys=(getattr(config, "num_key_value_heads", None) or heads) * head_size,
            vocabulary=config.vocab_size,
            active=sum(matrices),
            windows=tuple(windows[kind] for kind in kinds if kind in windows),
            adapted=tuple(name.partition(".lora_A.")[0] for name in adapter if ".lora_A." in name),
            rank=max((len(weight) for name, weight in adapter.items() if ".lora_A." in name), default=0),
        )

    def flops(self, positions: np.ndarray, in_last_layer: np.ndarray, logits: int) -> float:
        """Of a pass with gradient, over tokens at these positions. Recomputation is not counted.

        A weight costs a token 2 in the forward pass, 2 for its input's gradient, and if trained 2 for its own. A
        query and a key that it sees cost 4 for each element, and twice that in the backward pass.
        """
        per_weight = 4 if self.adapted else 6
        per_token = per_weight * self.active + 6 * self.trained * bool(self.adapted)
        skipped = (len(positions) - len(in_last_layer)) * (
            per_token / self.layers - per_weight * 2 * self.width * self.keys
        )
        pairs = {window: np.minimum(positions + 1, window or np.inf).sum() for window in set(self.windows)}
        seen = sum(pairs[window] for window in self.windows[:-1])
        seen += sum(np.minimum(in_last_layer + 1, window or np.inf).sum() for window in self.windows[-1:])
        head = per_weight * logits * self.vocabulary * self.width
        return float(len(positions) * per_token - skipped + head + 12 * self.queries * seen)
