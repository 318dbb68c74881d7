"""What keeps a model off the packed pass, and a few short rows would not show: rules that act on long sequences, or
that leak too little to stand out from bf16's rounding.
"""

import inspect
import sys
from collections import Counter
from typing import Any, NamedTuple

from torch import nn

from oneloop.models import parts
from oneloop.models.network import FILLER, Network
from oneloop.models.packed import recurrence
from oneloop.models.packed.packing import pack
from oneloop.models.packed.varlen import AttentionArgs

# What each of transformers' layer types does across tokens. Convolutions are counted by their modules.
LAYER_TYPES = {
    "full_attention": ("attention",),
    "sliding_attention": ("attention", "window"),
    "linear_attention": ("recurrence",),
    "hybrid": ("attention", "recurrence"),
    "conv": (),
    "mlp": (),
    "moe": (),
}


class ProbeResult(NamedTuple):
    """What the layers handed to the kernels in one pass."""

    attention: list[tuple[AttentionArgs, int, int]]  # with the size of a key and of a value
    convolutions: int
    states: list[tuple[int, ...]]  # each recurrence's heads, key size and value size


def by_its_config(model: Any) -> str | None:
    kinds = set(parts.layer_types(model))
    if others := kinds - LAYER_TYPES.keys():
        return f"it has {max(others)} layers"
    sources = {sys.modules[type(module).__module__] for module in parts.decoder_layers(model).modules()}
    if any("attention" in LAYER_TYPES[kind] for kind in kinds):
        if not any(hasattr(source, "ALL_ATTENTION_FUNCTIONS") for source in sources):
            return "it does not use transformers' attention interface"
        if "position_ids" not in inspect.signature(model.get_decoder().forward).parameters:
            return "it takes no positions"
    return None


def watch_a_pass(network: Network) -> ProbeResult:
    """Within `network.for_a_probe`."""
    rows, attention = pack([FILLER], False, network.device), list[tuple[AttentionArgs, int, int]]()
    recur = recurrence.PackedRecurrence(rows, "torch", remembers=True)
    network.picked_states(rows, lambda k, v, rule: attention.append((rule, k.shape[-1], v.shape[-1])), recur)
    return ProbeResult(attention, len(recur.windows), [tuple(state.shape[1:]) for state in recur.states])


def by_its_pass(model: Any, asked: ProbeResult) -> str | None:
    rules, config = [rule for rule, *_ in asked.attention], model.config.get_text_config()
    expected = Counter(kind for name in parts.layer_types(model) for kind in LAYER_TYPES[name])
    if unknown := [name for rule in rules for name in rule.unknown]:
        return f"its attention takes `{unknown[0]}`"
    if len(asked.states) < expected["recurrence"]:
        return "its recurrence is neither the gated delta rule nor Mamba-2's"
    if asked.convolutions != sum(isinstance(module, nn.Conv1d) for module in parts.decoder_layers(model).modules()):
        return "it has a convolution of its own making"
    if not len({rule.layer for rule in rules}) == len(rules) >= expected["attention"]:
        return "not every layer has an attention of its own"
    windows = sum(bool(rule.window) for rule in rules)
    if windows < (expected["window"] if getattr(config, "layer_types", None) else min(1, expected["window"])):
        return "its sliding window lives in its masks"
    return None
