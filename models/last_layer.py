"""Nobody reads the last layer's output at a prompt's inner positions, so there it stops at keys and values.

The stock layer is called twice: on the inner tokens, until it reaches its attention, and on the picked ones.
"""

import contextlib
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_map_only

from oneloop.models.attention import Attend, OverPack, Rule
from oneloop.models.packing import Pack


class _HasKeys(Exception):
    pass


def can_skip(pack: Pack) -> bool:
    """A single token on either side would save nothing, and be compiled apart."""
    return 2 <= pack.is_picked_N.sum() <= len(pack.is_picked_N) - 2


def skipping_inner_tokens(forward: Callable[..., Any]) -> Callable[..., Any]:
    """At the inner tokens, the output is the input."""

    def wrapped(*args: Any, attend: Attend | None = None, **kwargs: Any) -> Any:
        if not (isinstance(attend, OverPack) and attend.skips_inner and can_skip(attend.pack)):
            return forward(*args, **kwargs, **({"attend": attend} if attend else {}))
        states, picked, inner = args[0], attend.pack.picked, list[Tensor]()

        def run(index: Tensor, attend: Attend) -> Tensor:
            def cut(tensor: Tensor) -> Tensor:
                return tensor.index_select(1, index) if tensor.shape[:2] == states.shape[:2] else tensor

            own_args, own_kwargs = tree_map_only(Tensor, cut, (args, kwargs))
            return forward(*own_args, **own_kwargs, attend=attend)

        def stop(key: Tensor, value: Tensor, rule: Rule) -> None:
            inner.extend((key, value))
            raise _HasKeys

        with contextlib.suppress(_HasKeys):
            run(picked.inner_I, replace(attend, watch=stop))
        return states.index_copy(1, picked.picked_P, run(picked.picked_P, replace(attend, inner=inner)))

    return wrapped
