"""Store the decoder layers' trained weights in one flat tensor, so that FSDP and AdamW handle one and not hundreds.

Row r of the flat tensor is what rank r would hold if FSDP sharded each weight by itself, end to end. So FSDP shards
the flat tensor by rows, and each weight's usual shard is a view of this rank's row. Between passes the model's
parameters are those views, and checkpoints, exports and syncs find them under their names. During a pass they are
cut from the gathered flat tensor, and autograd carries their gradients back to it.

Shapes: R ranks that the weights are sharded over, S elements in a rank's shard, L weights of one shape.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from oneloop.runtime import ranks

# Weights whose shards have a multiple of this many elements come first, so that odd sizes do not misalign them.
ALIGNMENT = 128


class _Slot(NamedTuple):
    """One place where a module holds a parameter. A tied parameter has several."""

    parameters: dict[str, Any]  # the module's own table of parameters
    attribute: str  # the key in that table
    name: str  # the parameter's name in the whole model


class ParameterSlots:
    """Reads and replaces the tensors that a model uses as the named parameters, in every module that shares them."""

    def __init__(self, model: nn.Module, names: Collection[str]) -> None:
        """Record each module and attribute that holds one of the named parameters, so that they can be swapped later.

        A tied parameter is recorded in every module that shares it. The model is not changed.
        """
        name_of = {model.get_parameter(name): name for name in names}
        self._slots = [
            _Slot(module._parameters, attribute, name_of[weight])
            for module in model.modules()
            for attribute, weight in module.named_parameters(recurse=False)
            if weight in name_of
        ]

    def read(self) -> dict[str, Tensor]:
        """Return the tensor that the model currently holds for each of the tracked parameters, by parameter name."""
        return {name: parameters[attribute] for parameters, attribute, name in self._slots}

    def write(self, tensors: Mapping[str, Tensor]) -> None:
        """Replace the model's tracked parameters with these tensors, by name, in every module that shares them.

        No values are copied. As with `torch.func.functional_call`, the tensors need not be nn.Parameters.
        """
        for parameters, attribute, name in self._slots:
            parameters[attribute] = tensors[name]


class Stack(NamedTuple):
    """All weights of one shape. They lie side by side in the flat tensor, so that one copy moves them all."""

    names: list[str]
    shape: torch.Size
    shard_shape: tuple[int, ...]  # It is padded if the number of ranks does not divide the rows.

    @property
    def shard_size(self) -> int:
        """The number of elements that this group of same-shaped weights takes in one rank's shard, with padding."""
        return len(self.names) * math.prod(self.shard_shape)


class FlatWeights(nn.Module):
    """One parameter, `weight` [R, S], that holds the values of many of a model's parameters."""

    def __init__(self, model: nn.Module, names: Collection[str], shards: int) -> None:
        """Create one flat parameter [shards, elements per rank] on the meta device, to hold the named parameters.

        `shards` is the number of ranks that FSDP shards over. Weights of the same shape lie side by side. The model's
        own parameters of these names are replaced by empty tensors, until `initialize_views` makes them views of the
        flat one.
        """
        super().__init__()
        names_by_shape = defaultdict(list)
        for name in names:
            names_by_shape[model.get_parameter(name).shape].append(name)
            model.get_parameter(name).data = torch.empty(0, device="meta")
        self.stacks = [
            Stack(members, shape, (math.ceil(shape[0] / shards), *shape[1:]))
            for shape, members in names_by_shape.items()
        ]
        self.stacks.sort(key=lambda stack: -math.gcd(math.prod(stack.shard_shape), ALIGNMENT))
        self.weight = nn.Parameter(torch.empty(shards, sum(stack.shard_size for stack in self.stacks), device="meta"))
        self.names = frozenset(names)
        self._slots = ParameterSlots(model, names)
        self._sharded: dict[str, Tensor] = {}

    @torch.no_grad()
    def initialize_views(self) -> None:
        """Zero this rank's shard of the parameter that concatenates many weights, and make those weights views of it.

        Call this once that parameter is sharded and allocated, and before the weights are loaded.
        """
        ranks.local_shard(self.weight).zero_()  # Nothing else ever writes the padding.
        self._sharded = {name: nn.Parameter(view) for name, view in self.shards_by_name(self.weight).items()}
        self._slots.write(self._sharded)

    def shards_by_name(self, sharded: Tensor) -> dict[str, Tensor]:
        """Split this rank's shard of the flat parameter into a view for each model parameter in it, by parameter name.

        `sharded` is the flat parameter, or a tensor with the same layout, such as its gradient. The views are detached
        and leave out any padding. Under FSDP each view is a DTensor with its parameter's full shape. Nothing is copied
        or sent.
        """
        shards_S = ranks.local_shard(sharded.detach())[0]
        shard_number = sharded.device_mesh.get_coordinate()[-1] if isinstance(sharded, DTensor) else 0  # type: ignore[index]
        views = {}
        for stack, part in zip(self.stacks, shards_S.split([stack.shard_size for stack in self.stacks]), strict=True):
            rows_left = max(0, stack.shape[0] - shard_number * stack.shard_shape[0])
            for name, padded in zip(stack.names, part.view(-1, *stack.shard_shape), strict=True):
                views[name] = _sharded_like(sharded, padded[:rows_left], stack.shape)
        return views

    def whole_stacks(self, flat_RS: Tensor) -> Iterator[tuple[Stack, Tensor]]:
        """Split a concatenation of many sharded weights back into the full weights, grouped by shape.

        `flat_RS` is that concatenation after the all-gather, [ranks, elements per rank]. For each distinct shape, yield
        a `Stack` with the names of the weights that have it, and those weights as one tensor [weights, *shape].
        """
        parts = flat_RS.split([stack.shard_size for stack in self.stacks], dim=1)
        for stack, part in zip(self.stacks, parts, strict=True):
            by_rank = part.unflatten(1, (-1, *stack.shard_shape))
            padded = by_rank.transpose(0, 1).flatten(1, 2).contiguous()
            rows = stack.shape[0]
            yield stack, (padded if padded.shape[1] == rows else padded[:, :rows])

    @contextmanager
    def unflattened(self) -> Iterator[None]:
        """For one forward pass, set the model's parameters to full weights, cut from the tensor that concatenates them.

        FSDP must hold that tensor all-gathered. Without gradient, or after an error, the sharded parameters are put
        back when the block ends. Otherwise the backward pass puts them back, since activation checkpointing runs layers
        again.
        """
        flat_RS = self.weight.view_as(self.weight)
        full_weights: dict[str, Tensor] = {}
        for stack, weights in self.whole_stacks(flat_RS):
            full_weights.update(zip(stack.names, weights.unbind(), strict=True))
        self._slots.write(full_weights)
        try:
            yield
        except BaseException:
            self.put_shards_back()
            raise
        if torch.is_grad_enabled():
            flat_RS.register_hook(lambda gradient: self.put_shards_back())
        else:
            self.put_shards_back()

    def put_shards_back(self) -> None:
        """Set the model's parameters back to their shards, which are views of one tensor that concatenates them."""
        self._slots.write(self._sharded)


def _sharded_like(flat: Tensor, shard: Tensor, shape: torch.Size) -> Tensor:
    """Wrap `shard` as a DTensor of the full `shape`, on the mesh of `flat`. Without FSDP, return it as it is."""
    if not isinstance(flat, DTensor):
        return shard
    stride = torch.empty(shape, device="meta").stride()
    return DTensor.from_local(shard, flat.device_mesh, flat.placements, shape=shape, stride=stride)
