"""Attention over a packed sequence, plugged into unmodified models through transformers' attention interface.

The model is called with an extra keyword argument, `attend`, which transformers hands down to each attention layer.
There `_dispatch` calls it with the layer's queries, keys and values. In training, `attend` is a `PackedAttention`.
packing.py explains packs and segments, and which tokens are "picked" and "inner".

Shapes: B batch, N packed tokens, Q queries, H query heads, G key-value heads, D head size.
"""

import contextlib
import functools
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only
from transformers import AttentionInterface, AttentionMaskInterface

from oneloop.models.graphs.fixed_shapes import FixedShapeAttention
from oneloop.models.packed import cascade, varlen
from oneloop.models.packed.packing import Pack, Segment
from oneloop.models.packed.varlen import AttentionArgs

# The values of transformers' `attn_implementation` that this file registers.
IMPLEMENTATION = "oneloop"
EAGER = "oneloop_eager"
# The further tensors that a layer may pass to its attention. `s_aux` holds attention sinks.
KNOWN_TENSORS = ("position_ids", "s_aux")

# It takes queries [B, H, length, D], and keys and values [B, G, length, D]. It returns [B, length, H, D].
Attend = Callable[[Tensor, Tensor, Tensor, AttentionArgs], Tensor]
Watch = Callable[[Tensor, Tensor, AttentionArgs], None]  # a callback that gets a layer's keys and values


def _dispatch(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **kwargs: Any
) -> tuple[Tensor, None]:
    """Compute one layer's attention with the function `kwargs["attend"]`, and return the output and None.

    This is registered in transformers' attention interface. `attention_mask` is not applied.
    """
    attend = kwargs.get("attend")
    if isinstance(attend, FixedShapeAttention):
        # This one can be compiled. It gets no layer id, so that all layers share one compiled function.
        return attend(query, key, value, _read_attention_args(0, query, kwargs)), None
    return _attend_uncompiled(module, query, key, value, kwargs | {"attention_mask": attention_mask}), None


@torch.compiler.disable
def _attend_uncompiled(module: nn.Module, query: Tensor, key: Tensor, value: Tensor, kwargs: dict[str, Any]) -> Tensor:
    """Return one layer's attention output from the function `kwargs["attend"]`, outside any `torch.compile` graph.

    A packed sequence's shapes differ every time. Raise NotImplementedError if the layer did not pass `attend` on.
    """
    if "attend" not in kwargs:
        raise NotImplementedError("its layers keep keyword arguments from their attention")
    return kwargs["attend"](query, key, value, _read_attention_args(id(module), query, kwargs))


def _read_attention_args(layer_id: int, query: Tensor, kwargs: dict[str, Any]) -> AttentionArgs:
    """Return the softmax scale, sliding window, soft cap and attention sinks from a layer's attention `kwargs`.

    The result also has `layer_id`, and the names of any other tensors in `kwargs` that the kernels here do not support.
    """
    unknown = tuple(name for name, value in kwargs.items() if isinstance(value, Tensor) and name not in KNOWN_TENSORS)
    return AttentionArgs(
        layer_id=layer_id,
        scale=kwargs.get("scaling") or query.shape[-1] ** -0.5,
        window=kwargs.get("sliding_window"),
        softcap=kwargs.get("softcap"),
        sinks_H=kwargs.get("s_aux"),
        unknown=unknown,
    )


def _eager_in_fp32(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **kwargs: Any
) -> tuple[Tensor, None]:
    """Run the model's own eager attention in fp32, since bf16 rounds large scores badly.

    Return the output in the query's dtype, and None in place of the attention weights.
    """
    eager_attention = sys.modules[type(module).__module__].eager_attention_forward
    output = eager_attention(module, query.float(), key.float(), value.float(), attention_mask, **kwargs)[0]
    return output.to(query.dtype), None


AttentionInterface.register(IMPLEMENTATION, _dispatch)
AttentionInterface.register(EAGER, _eager_in_fp32)
AttentionMaskInterface.register(EAGER, AttentionMaskInterface()["eager"])


@dataclass
class PackedAttention:
    """Computes attention over one pack. All layers call the same object, so the kernels' indices are built once."""

    pack: Pack
    backend: str
    # Whether the backward pass gathers keys and values again, so that they need not be saved: see `varlen.attend`.
    # Under activation checkpointing nothing is saved in any case.
    regathers_keys: bool = False
    last_layer_skips_inner: bool = False  # See `skipping_inner_tokens`, which loading.py installs.
    watch: Watch | None = None
    # `skipping_inner_tokens` sets this, when the last layer runs on the picked tokens only.
    inner_keys_and_values: Sequence[Tensor] = ()

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, args: AttentionArgs) -> Tensor:
        """Compute one layer's causal attention over the packed sequence, with a varlen kernel or the CPU's fast path.

        The inputs are [1, heads, tokens, head size], and the output is [1, queries, heads, head size]. If the last
        layer runs on some tokens only, the other tokens' saved keys and values are merged in first. Any `watch`
        callback gets the keys and values.
        """
        # In Gemma 4, a layer may reuse an earlier layer's keys and values, and those cover all tokens already.
        if self.inner_keys_and_values and key.shape[2] < len(self.pack.positions):
            inner_key, inner_value = self.inner_keys_and_values
            order_N = self.pack.picked.order_N
            key = torch.cat([inner_key, key], 2).index_select(2, order_N)
            value = torch.cat([inner_value, value], 2).index_select(2, order_N)
        if self.watch:
            self.watch(key, value, args)
        query_QHD = query.squeeze(0).transpose(0, 1)
        key_NGD = key.squeeze(0).transpose(0, 1)
        value_NGD = value.squeeze(0).transpose(0, 1)
        if self._can_use_cascade(query, value, args):
            blocks = self._cascade_blocks
            output_QHD = cascade.Cascade.apply(query_QHD, key_NGD, value_NGD, blocks, args.scale, args.sinks_H)
        else:
            kernel = varlen.kernel_for(self.backend, query_QHD)
            output_QHD = varlen.attend(
                kernel, self._varlen_batches, query_QHD, key_NGD, value_NGD, args, self.regathers_keys
            )
        return output_QHD.unsqueeze(0)

    def _can_use_cascade(self, query: Tensor, value: Tensor, args: AttentionArgs) -> bool:
        """Whether this layer can use cascade attention, the CPU's fast path that reads a shared prompt's keys once.

        That needs the `sdpa` backend, no soft cap, no sliding window that hides a key, and one head size for queries
        and values.
        """
        if self.backend != "sdpa" or not query.is_cpu:
            return False
        window_hides_keys = args.window and args.window < self._longest_sequence
        return not args.softcap and not window_hides_keys and query.shape[-1] == value.shape[-1]

    @property
    def _segments(self) -> Sequence[Segment]:
        """The nodes of the packed sequence's prefix tree, each with its number of queries in this layer.

        Where the last layer skips tokens, only those that predict a completion token have a query.
        """
        return self.pack.picked.segments if self.inner_keys_and_values else self.pack.segments

    @functools.cached_property
    def _longest_sequence(self) -> int:
        """The length of the longest sequence within the packed one, counting its shared prefix."""
        return max(segment.num_keys for segment in self._segments)

    @functools.cached_property
    def _cascade_blocks(self) -> list[cascade.KeyBlock]:
        """The ranges of queries and keys for each call of the CPU's attention kernel, cached for all layers."""
        return cascade.blocks_for(self._segments)

    @functools.cached_property
    def _varlen_batches(self) -> list[varlen.VarlenBatch]:
        """The `cu_seqlens` and key indices for each call of the varlen attention kernel, cached for all layers."""
        return varlen.batches_for(self._segments, self.pack.tokens_N.device)


class _StopLayer(Exception):
    """Ends a call of a layer early, once its keys and values are known."""


def is_worth_skipping(pack: Pack) -> bool:
    """Whether the last layer should skip the tokens of this packed sequence whose final hidden states are unused.

    That takes at least two used and two unused tokens. A single token would save nothing, and be compiled separately.
    """
    return 2 <= pack.is_picked_N.sum() <= len(pack.is_picked_N) - 2


def skipping_inner_tokens(forward: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap the last decoder layer's `forward` to compute only keys and values for tokens whose output is unused.

    Those tokens are most of a prompt, and for them the wrapper returns its input. The unmodified layer is called twice:
    on those tokens until it reaches its attention, and then in full on the others. Unless the `attend` keyword argument
    asks for this skipping, the layer runs as usual.
    """

    def skipping_forward(*args: Any, attend: Attend | None = None, **kwargs: Any) -> Any:
        if attend is None:  # This is the padded path.
            return forward(*args, **kwargs)
        if not (
            isinstance(attend, PackedAttention) and attend.last_layer_skips_inner and is_worth_skipping(attend.pack)
        ):
            return forward(*args, **kwargs, attend=attend)
        states = args[0]
        picked = attend.pack.picked
        inner_keys_and_values: list[Tensor] = []

        def forward_on(token_indices: Tensor, attend: Attend) -> Tensor:
            def select_tokens(tensor: Tensor) -> Tensor:
                is_per_token = tensor.shape[:2] == states.shape[:2]
                return tensor.index_select(1, token_indices) if is_per_token else tensor

            selected_args, selected_kwargs = tree_map_only(Tensor, select_tokens, (args, kwargs))
            return forward(*selected_args, **selected_kwargs, attend=attend)

        def save_and_stop(key: Tensor, value: Tensor, _: AttentionArgs) -> None:
            inner_keys_and_values.extend((key, value))
            raise _StopLayer

        with contextlib.suppress(_StopLayer):
            forward_on(picked.inner_I, replace(attend, watch=save_and_stop))
        picked_states = forward_on(picked.picked_P, replace(attend, inner_keys_and_values=inner_keys_and_values))
        return states.index_copy(1, picked.picked_P, picked_states)

    return skipping_forward
