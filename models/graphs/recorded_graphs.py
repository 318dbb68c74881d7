"""A stand-in for CUDA graphs on the CPU, so that `train.cuda_graph: true` can be tested and rehearsed without a GPU.

It is no faster than the eager pass, and has a graph's limits. A replay runs the recorded operators on the recorded
memory, and none of the Python around them. So whatever the host worked out during the capture stays as it was then.
"""

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor, UntypedStorage
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

T = TypeVar("T")


@dataclass(eq=False)
class _Block:
    """A storage that the capture met."""

    original: "weakref.ref[UntypedStorage]"
    current: UntypedStorage | None  # what holds its values in a replay


@dataclass
class _View:
    """A tensor that the capture met."""

    block: _Block
    dtype: torch.dtype
    layout: tuple[int, torch.Size, tuple[int, ...]]  # offset, shape and strides

    def tensor(self) -> Tensor:
        assert self.block.current is not None
        return torch.empty(0, dtype=self.dtype).set_(self.block.current, *self.layout)


class RecordedGraphs(TorchDispatchMode):
    """Graphs that share memory, so that a backward pass finds what its forward pass has saved."""

    def __init__(self) -> None:
        super().__init__()
        self._blocks: weakref.WeakKeyDictionary[UntypedStorage, _Block] = weakref.WeakKeyDictionary()
        self._steps: list[Callable[[], None]] | None = None  # of the capture that is under way

    def warm_up(self, work: Callable[[], None]) -> None:
        """As on a GPU, this is where layers compile. A capture here then records their operators uncompiled."""
        work()

    def capture(self, work: Callable[[], T]) -> tuple[Callable[[], None], T]:
        """Returns the call that replays the work, and the work's result, which each replay overwrites."""
        steps = self._steps = []
        with self:
            result = work()
        self._steps = None

        @torch.no_grad()
        def replay() -> None:
            for step in steps:
                step()

        return replay, result

    def __torch_dispatch__(self, operator: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        if _reads_values(operator, args):
            raise RuntimeError(f"{operator} needs a tensor's values on the host")
        if operator.is_view:
            return operator(*args, **kwargs or {})
        recorded = tree_map_only(Tensor, self._view_of, (args, kwargs or {}))
        result = operator(*args, **kwargs or {})
        new_blocks = [self._block_if_new(leaf) for leaf in tree_leaves(result)]

        def step() -> None:
            args, kwargs = tree_map_only(_View, _View.tensor, recorded)
            for block, leaf in zip(new_blocks, tree_leaves(operator(*args, **kwargs)), strict=True):
                if block:  # a storage that Python still holds, such as an output's, must get the new values
                    original = block.original()
                    block.current = (
                        leaf.untyped_storage() if original is None else original.copy_(leaf.untyped_storage())
                    )

        assert self._steps is not None
        self._steps.append(step)
        return result

    def _view_of(self, tensor: Tensor) -> _View:
        storage = tensor.untyped_storage()
        if storage not in self._blocks:  # it was there before the capture, as a weight or an input was
            self._blocks[storage] = _Block(weakref.ref(storage), storage)
        return _View(self._blocks[storage], tensor.dtype, (int(tensor.storage_offset()), tensor.shape, tensor.stride()))

    def _block_if_new(self, result: Any) -> _Block | None:
        if not isinstance(result, Tensor) or result.untyped_storage() in self._blocks:
            return None
        storage = result.untyped_storage()
        block = self._blocks[storage] = _Block(weakref.ref(storage), None)
        weakref.finalize(storage, _free_in_replays_too, weakref.ref(self), weakref.ref(block))
        return block


def _free_in_replays_too(graphs_reference: Any, block_reference: Any) -> None:
    graphs, block = graphs_reference(), block_reference()
    if graphs is not None and graphs._steps is not None and block is not None:
        graphs._steps.append(lambda: setattr(block, "current", None))


def _reads_values(operator: Any, args: tuple) -> bool:
    """Whether its result, or its result's shape, reaches the host. On a GPU that ends a capture."""
    if operator is torch.ops.aten.index.Tensor:
        return any(index is not None and index.dtype == torch.bool for index in args[1])
    return bool({torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(operator.tags))
