"""Sync a LoRA adapter to vLLM with a few tensor operations, however many layers it has.

vLLM loads an adapter with several operations for each matrix, and only vLLM knows which slice of a matrix goes where.
So the matrices are staged in buffers at fixed addresses. The first sync records the copies that vLLM makes from these
buffers, and later syncs repeat all those copies in one call.

Shapes: L matrices of one shape.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from oneloop.models import lora
from oneloop.models.network import FLAT, Network
from oneloop.runtime import ranks

Factors = dict[str, tuple[Tensor, Tensor]]  # by layer name: LoRA's matrix A, and its matrix B times the layer's scale


class StagedAdapter:
    """Buffers with an unsharded copy of a network's LoRA adapter in vLLM's dtype, from which vLLM loads the adapter.

    All of the adapter's weights must be in the network's one flat parameter, `network.flat`.
    """

    def __init__(self, network: Network) -> None:
        """Allocate the fixed, unsharded buffers through which `sync` copies the network's LoRA adapter to vLLM.

        The network must store all of the adapter's weights concatenated in one parameter, `network.flat`.
        """
        assert network.flat
        self._buffers: list[Tensor] = []  # one for each stack of L matrices
        self._scales: list[Tensor] = []  # [L, 1, 1] for each stack
        matrices_by_name: dict[str, Tensor] = {}
        for stack in network.flat.stacks:
            buffer = torch.empty(len(stack.names), *stack.shape, dtype=network.dtype, device=network.device)
            scales_L = torch.tensor([lora.scale_of(network.model, name) for name in stack.names], device=network.device)
            self._buffers.append(buffer)
            self._scales.append(scales_L[:, None, None])
            matrices_by_name.update(zip(stack.names, buffer, strict=True))
        self._factors = {layer: lora.matrices(layer, matrices_by_name) for layer in network.shapes.adapted}
        self._recorder: _CopyRecorder | None = None

    @torch.no_grad()
    def sync(self, network: Network, load_into_vllm: Callable[[Factors], None]) -> None:
        """All-gather the LoRA adapter into fixed buffers, with its scale applied, and copy it from there into vLLM.

        The first sync calls `load_into_vllm`, and records the tensor copies that it makes. Later syncs replay those
        copies in one call. If vLLM did more than copy, they print a note once and call `load_into_vllm` again. All
        ranks must call this.
        """
        assert network.flat
        flat_weight = ranks.full_tensor(network.trainable_parameters()[FLAT].detach())
        stacks = network.flat.whole_stacks(flat_weight)
        for (_, matrices), scales_L11, buffer in zip(stacks, self._scales, self._buffers, strict=True):
            buffer.copy_(matrices * scales_L11)

        if self._recorder is None:
            self._recorder = _CopyRecorder(self._buffers)
            with self._recorder:
                load_into_vllm(self._factors)
        elif self._recorder.saw_only_copies and self._recorder.targets:
            with torch.inference_mode():  # vLLM created the target tensors in this mode.
                torch._foreach_copy_(self._recorder.targets, self._recorder.sources)
        else:
            ranks.print0_once("note: vLLM does more than copy this adapter, so each sync takes vLLM's slower way.")
            load_into_vllm(self._factors)


class _CopyRecorder(TorchDispatchMode):
    """A context manager that records the source and the target of each `copy_` out of the given buffers.

    `saw_only_copies` becomes false if any other operation, except a view, uses a buffer or a target.
    """

    def __init__(self, buffers: list[Tensor]) -> None:
        """Set up a dispatch mode that records the source and the target of each `copy_` out of these buffers."""
        super().__init__()
        self.targets: list[Tensor] = []
        self.sources: list[Tensor] = []
        self.saw_only_copies = True
        self._buffer_addresses = {_storage_address(buffer) for buffer in buffers}
        self._target_addresses: set[int] = set()

    def __torch_dispatch__(self, operator: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        """Run one tensor operation and return its result. For a `copy_` out of a watched buffer, record both tensors.

        Any other operation on a buffer or on a copy's target, except a view, sets `saw_only_copies` to False.
        """
        result = operator(*args, **(kwargs or {}))
        inputs = [_storage_address(leaf) for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        outputs = {_storage_address(leaf) for leaf in tree_leaves(result) if isinstance(leaf, Tensor)}
        is_tensor_copy = operator is torch.ops.aten.copy_.default and len(inputs) > 1
        if is_tensor_copy and inputs[1] in self._buffer_addresses:
            target, source = args[:2]
            self.targets.append(target)
            self.sources.append(source.expand_as(target))
            self._target_addresses.add(inputs[0])
        elif not (self._buffer_addresses | self._target_addresses).isdisjoint(inputs):
            is_view = not operator._schema.is_mutable and outputs and outputs <= set(inputs)
            if not is_view:
                self.saw_only_copies = False
        return result


def _storage_address(tensor: Tensor) -> int:
    """Return the address of the tensor's storage, which all of its views share."""
    return tensor.untyped_storage().data_ptr()
