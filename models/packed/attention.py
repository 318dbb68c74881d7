"""Attention over a pack, plugged into stock models through transformers' attention interface.

A model call carries an `attend` keyword argument, and every layer hands its queries, keys and values to it.

Shapes: B batch, H query heads, G key-value heads, D head size.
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

IMPLEMENTATION, EAGER = "oneloop", "oneloop_eager"
KNOWN_TENSORS = ("position_ids", "s_aux")  # the latter holds the sinks

Attend = Callable[[Tensor, Tensor, Tensor, AttentionArgs], Tensor]  # [B, H or G, length, D] to [B, length, H, D]
Watch = Callable[[Tensor, Tensor, AttentionArgs], None]


def _dispatch(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **kwargs: Any
) -> tuple[Tensor, None]:
    if isinstance(
        kwargs.get("attend"), FixedShapeAttention
    ):  # it needs no layer's identity, so all layers compile as one
        return kwargs["attend"](query, key, value, _rule(0, query, kwargs)), None
    return _attend_eagerly(module, query, key, value, kwargs | {"attention_mask": attention_mask}), None


@torch.compiler.disable  # a pack's shapes differ every time, so compiled code ends here and begins again behind it
def _attend_eagerly(module: nn.Module, query: Tensor, key: Tensor, value: Tensor, asked: dict[str, Any]) -> Tensor:
    if "attend" not in asked:
        raise NotImplementedError("its layers keep keyword arguments from their attention")
    return asked["attend"](query, key, value, _rule(id(module), query, asked))


def _rule(layer: int, query: Tensor, asked: dict[str, Any]) -> AttentionArgs:
    scale = asked.get("scaling") or query.shape[-1] ** -0.5
    unknown = tuple(name for name, value in asked.items() if isinstance(value, Tensor) and name not in KNOWN_TENSORS)
    return AttentionArgs(layer, scale, asked.get("sliding_window"), asked.get("softcap"), asked.get("s_aux"), unknown)


def _eager_in_fp32(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **kwargs: Any
) -> tuple[Tensor, None]:
    """The stock model's own attention, without the rounding that `AttentionArgs.scores` warns of."""
    eager = sys.modules[type(module).__module__].eager_attention_forward
    return eager(module, query.float(), key.float(), value.float(), attention_mask, **kwargs)[0].to(query.dtype), None


AttentionInterface.register(IMPLEMENTATION, _dispatch)
AttentionInterface.register(EAGER, _eager_in_fp32)
AttentionMaskInterface.register(EAGER, AttentionMaskInterface()["eager"])


@dataclass
class PackedAttention:
    """An `Attend`. What a kernel needs to know of the pack is worked out once, for all layers."""

    pack: Pack
    backend: str
    lean: bool = False  # see `varlen.attend`. Under activation checkpointing nothing is kept in any case.
    skips_inner: bool = False  # see last_layer.py
    watch: Watch | None = None  # is shown each layer's keys and values
    inner: Sequence[Tensor] = ()  # keys and values at the inner tokens, if the call brings only the picked ones

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, rule: AttentionArgs) -> Tensor:
        if self.inner and key.shape[2] < len(self.pack.positions):  # Gemma 4's may be an earlier layer's, and whole
            pairs = zip(self.inner, (key, value), strict=True)
            key, value = (torch.cat(pair, 2).index_select(2, self.pack.picked.order_N) for pair in pairs)
        if self.watch:
            self.watch(key, value, rule)
        query, key, value = (tensor.squeeze(0).transpose(0, 1) for tensor in (query, key, value))
        is_plain = not rule.softcap and (rule.window or self._longest) >= self._longest
        if self.backend == "sdpa" and query.is_cpu and is_plain and query.shape[-1] == value.shape[-1]:
            return cascade.Cascade.apply(query, key, value, self._blocks, rule.scale, rule.sinks_H).unsqueeze(0)
        kernel = varlen.kernel_for(self.backend, query)
        return varlen.attend(kernel, self._calls, query, key, value, rule, self.lean).unsqueeze(0)

    @property
    def _segments(self) -> Sequence[Segment]:
        return self.pack.picked.segments if self.inner else self.pack.segments

    @functools.cached_property
    def _longest(self) -> int:
        return max(segment.seen for segment in self._segments)

    @functools.cached_property
    def _blocks(self) -> list[cascade.KeyBlock]:
        return cascade.blocks_for(self._segments)

    @functools.cached_property
    def _calls(self) -> list[varlen.VarlenBatch]:
        return varlen.calls_for(self._segments, self.pack.tokens_N.device)


# Nobody reads the last layer's output at a prompt's inner positions, so there it stops at keys and values.
#
# The stock layer is called twice: on the inner tokens, until it reaches its attention, and on the picked ones.


class _HasKeys(Exception):
    pass


def can_skip(pack: Pack) -> bool:
    """A single token on either side would save nothing, and be compiled apart."""
    return 2 <= pack.is_picked_N.sum() <= len(pack.is_picked_N) - 2


def skipping_inner_tokens(forward: Callable[..., Any]) -> Callable[..., Any]:
    """At the inner tokens, the output is the input."""

    def wrapped(*args: Any, attend: Attend | None = None, **kwargs: Any) -> Any:
        if not (isinstance(attend, PackedAttention) and attend.skips_inner and can_skip(attend.pack)):
            return forward(*args, **kwargs, **({"attend": attend} if attend else {}))
        states, picked, inner = args[0], attend.pack.picked, list[Tensor]()

        def run(index: Tensor, attend: Attend) -> Tensor:
            def cut(tensor: Tensor) -> Tensor:
                return tensor.index_select(1, index) if tensor.shape[:2] == states.shape[:2] else tensor

            own_args, own_kwargs = tree_map_only(Tensor, cut, (args, kwargs))
            return forward(*own_args, **own_kwargs, attend=attend)

        def stop(key: Tensor, value: Tensor, rule: AttentionArgs) -> None:
            inner.extend((key, value))
            raise _HasKeys

        with contextlib.suppress(_HasKeys):
            run(picked.inner_I, replace(attend, watch=stop))
        return states.index_copy(1, picked.picked_P, run(picked.picked_P, replace(attend, inner=inner)))

    return wrapped
