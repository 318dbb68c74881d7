"""Sync a flat adapter to vLLM with a few operators, however many layers it has.

vLLM loads an adapter with several operators for each matrix, and only vLLM knows which slice of a matrix goes where.
So the matrices are kept at fixed addresses, the copies that vLLM makes of them are noted at the first sync, and later
syncs repeat those copies in one call.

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

Factors = dict[str, tuple[Tensor, Tensor]]  # by layer: A, and B times the scale


class StagedAdapter:
    """A whole copy of a network's adapter in vLLM's dtype. The adapter must be all in the network's flat tensor."""

    def __init__(self, network: Network) -> None:
        assert network.flat
        self._stacks, self._scales, by_name = list[Tensor](), list[Tensor](), dict[str, Tensor]()
        for stack in network.flat.stacks:
            matrices = torch.empty(len(stack.names), *stack.shape, dtype=network.dtype, device=network.device)
            scales_L = torch.tensor([lora.scale_of(network.model, name) for name in stack.names], device=network.device)
            self._stacks.append(matrices)
            self._scales.append(scales_L[:, None, None])
            by_name.update(zip(stack.names, matrices, strict=True))
        self._factors = {layer: lora.matrices(layer, by_name) for layer in network.shapes.adapted}
        self._noted: _NotedCopies | None = None

    @torch.no_grad()
    def sync(self, network: Network, load_into_vllm: Callable[[Factors], None]) -> None:
        """Collective."""
        assert network.flat
        whole = network.flat.whole_stacks(ranks.whole(network.trained()[FLAT].detach()))
        for (_, matrices), scales_L11, staged in zip(whole, self._scales, self._stacks, strict=True):
            staged.copy_(matrices * scales_L11)
        if self._noted is None:
            self._noted = _NotedCopies(self._stacks)
            with self._noted:
                load_into_vllm(self._factors)
        elif self._noted.is_all_it_did and self._noted.targets:
            with torch.inference_mode():  # vLLM made its tensors in that mode
                torch._foreach_copy_(self._noted.targets, self._noted.sources)
        else:
            ranks.print0_once("note: vLLM does more than copy this adapter, so each sync takes vLLM's slower way.")
            load_into_vllm(self._factors)


class _NotedCopies(TorchDispatchMode):
    """Notes each copy out of the staged tensors, and whether anything else was computed from them or their copies."""

    def __init__(self, staged: list[Tensor]) -> None:
        super().__init__()
        self.targets, self.sources, self.is_all_it_did = list[Tensor](), list[Tensor](), True
        self._staged, self._copied_to = set(map(_memory, staged)), set[int]()

    def __torch_dispatch__(self, operator: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        result = operator(*args, **kwargs or {})
        inputs = [_memory(leaf) for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        outputs = {_memory(leaf) for leaf in tree_leaves(result) if isinstance(leaf, Tensor)}
        if operator is torch.ops.aten.copy_.default and inputs[1:] and inputs[1] in self._staged:
            self.targets.append(args[0])
            self.sources.append(args[1].expand_as(args[0]))
            self._copied_to.add(inputs[0])
        elif not (self._staged | self._copied_to).isdisjoint(inputs):
            is_view = not operator._schema.is_mutable and outputs and outputs <= set(inputs)
            self.is_all_it_did &= bool(is_view)
        return result


def _memory(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()
