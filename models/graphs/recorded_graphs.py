"""An emulation of CUDA graphs on the CPU, so that `train.cuda_graph: true` can be tested and rehearsed without a GPU.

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
    """A storage that a captured operator reads or writes."""

    original: "weakref.ref[UntypedStorage]"
    current: UntypedStorage | None  # the storage that holds its values during a replay


@dataclass
class _View:
    """A tensor that a captured operator takes, as a view of its storage."""

    block: _Block
    dtype: torch.dtype
    offset: int
    shape: torch.Size
    strides: tuple[int, ...]

    def tensor(self) -> Tensor:
        """Rebuild the recorded tensor, as a view of the storage that holds its values in the current replay."""
        assert self.block.current is not None
        return torch.empty(0, dtype=self.dtype).set_(self.block.current, self.offset, self.shape, self.strides)


class RecordedGraphs(TorchDispatchMode):
    """Records and replays operators. Its graphs share memory, so a backward pass finds what its forward pass saved."""

    def __init__(self) -> None:
        """Set up a dispatch mode that emulates CUDA graphs on the CPU, with nothing recorded yet."""
        super().__init__()
        self._blocks: weakref.WeakKeyDictionary[UntypedStorage, _Block] = weakref.WeakKeyDictionary()
        self._steps: list[Callable[[], None]] | None = None  # of the capture that is under way

    def warm_up(self, work: Callable[[], None]) -> None:
        """Call `work()` once without recording it. This stands in for the warm-up before a CUDA graph's capture."""
        work()

    def capture(self, work: Callable[[], T]) -> tuple[Callable[[], None], T]:
        """Run `work` and record its torch operators, to emulate a CUDA graph on the CPU.

        Return a function that replays the operators, and the result of `work`, whose tensors each replay overwrites.
        """
        steps: list[Callable[[], None]] = []
        self._steps = steps
        with self:
            result = work()
        self._steps = None

        @torch.no_grad()
        def replay() -> None:
            for step in steps:
                step()

        return replay, result

    def __torch_dispatch__(self, operator: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        """Run one operator and return its result. Unless it only makes a view, record it so that replays run it again.

        Like a CUDA graph's capture, this raises a RuntimeError if the operator needs a tensor's values on the host.
        """
        kwargs = kwargs or {}
        if _reads_values(operator, args):
            raise RuntimeError(f"{operator} needs a tensor's values on the host")
        if operator.is_view:
            return operator(*args, **kwargs)
        recorded_inputs = tree_map_only(Tensor, self._view_of, (args, kwargs))
        result = operator(*args, **kwargs)
        new_blocks = [self._block_if_new(leaf) for leaf in tree_leaves(result)]

        def step() -> None:
            step_args, step_kwargs = tree_map_only(_View, _View.tensor, recorded_inputs)
            outputs = tree_leaves(operator(*step_args, **step_kwargs))
            for block, output in zip(new_blocks, outputs, strict=True):
                if block is None:
                    continue
                original = block.original()
                if original is None:
                    block.current = output.untyped_storage()
                else:  # A storage that Python still holds, such as the graph's output, must get the new values.
                    block.current = original.copy_(output.untyped_storage())

        assert self._steps is not None
        self._steps.append(step)
        return result

    def _view_of(self, tensor: Tensor) -> _View:
        """Return a tensor's storage, dtype, offset, shape and strides, from which a replay can rebuild the tensor.

        A storage that is not tracked yet, such as a weight's, is tracked and kept alive from here on.
        """
        storage = tensor.untyped_storage()
        if storage not in self._blocks:  # It existed before the capture, as weights and inputs do.
            self._blocks[storage] = _Block(weakref.ref(storage), storage)
        return _View(self._blocks[storage], tensor.dtype, int(tensor.storage_offset()), tensor.shape, tensor.stride())

    def _block_if_new(self, result: Any) -> _Block | None:
        """Start tracking the storage of an operator's result, and return the record for that storage.

        If the storage is freed during the capture, replays free it at the same point. Return None if it is tracked
        already, or if `result` is no tensor.
        """
        if not isinstance(result, Tensor) or result.untyped_storage() in self._blocks:
            return None
        storage = result.untyped_storage()
        block = _Block(weakref.ref(storage), None)
        self._blocks[storage] = block
        weakref.finalize(storage, _free_in_replays_too, weakref.ref(self), weakref.ref(block))
        return block


def _free_in_replays_too(graphs_reference: Any, block_reference: Any) -> None:
    """If a graph is being recorded, append a step that releases a storage at this same point of each replay.

    This is the storage's finalizer. The arguments are weak references to the recorder and to its record of the storage.
    """
    graphs = graphs_reference()
    block = block_reference()
    if graphs is not None and graphs._steps is not None and block is not None:
        graphs._steps.append(lambda: setattr(block, "current", None))


def _reads_values(operator: Any, args: tuple) -> bool:
    """Whether the operator needs a tensor's values on the host, for its result or its shape. CUDA cannot capture it."""
    if operator is torch.ops.aten.index.Tensor:
        return any(index is not None and index.dtype == torch.bool for index in args[1])
    return bool({torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(operator.tags))
