"""torch's Muon on sharded weights. It orthogonalises whole matrices, which no rank holds.

The momentum stays sharded. The ranks then take the matrices in turn, one each, so that none is orthogonalised twice
and the result does not depend on their number.
"""

from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor, distribute_tensor

from oneloop.models.parts import embedding_weights
from oneloop.runtime import ranks


def hidden_matrices(model: Any) -> set[str]:
    """The names of all matrices but embeddings and the head. Fused experts are a stack of them."""
    tables = embedding_weights(model) | {own.weight for own in model.modules() if isinstance(own, torch.nn.Embedding)}
    return {
        name
        for name, weight in model.named_parameters()
        if weight not in tables and weight.dim() == (3 if ".experts." in name and ".weight" not in name else 2)
    }


class Muon(torch.optim.Optimizer):
    def __init__(
        self,
        named_parameters: Iterable[tuple[str, Tensor]],
        lr: float,
        weight_decay: float,
        momentum: float = 0.95,
        nesterov: bool = True,
        **options: Any,
    ) -> None:
        """`options` are torch's. Unlike there, updates have AdamW's size by default, so one rate serves both."""
        self.options: dict[str, Any] = {"adjust_lr_fn": "match_rms_adamw"} | options
        torch.optim.Muon([torch.zeros(1, 1)], momentum=momentum, **self.options)  # it checks them
        defaults = {"lr": lr, "weight_decay": weight_decay, "momentum": momentum, "nesterov": nesterov}
        super().__init__(named_parameters, defaults)
        for weight in self.param_groups[0]["params"]:
            self.state[weight] = {"momentum_buffer": torch.zeros_like(weight)}

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        """Collective."""
        (group,), world = self.param_groups, ranks.world_size()
        weights = sorted((w for w in group["params"] if w.grad is not None), key=lambda weight: tuple(weight.shape))
        for turn in (weights[first : first + world] for first in range(0, len(weights), world)):
            own = None
            for owner, weight in enumerate(turn):
                direction = ranks.whole(self._direction(weight, group).bfloat16())  # as torch would cast it
                own = direction if owner == ranks.rank() else own
            own = None if own is None else self._change(own, group["lr"])
            for owner, weight in enumerate(turn):
                change = own if owner == ranks.rank() else torch.empty(weight.shape, device=weight.device)
                assert change is not None
                if world > 1:
                    dist.broadcast(change, owner)
                if isinstance(weight, DTensor):
                    change = distribute_tensor(change, weight.device_mesh, weight.placements, src_data_rank=None)
                weight.mul_(1 - group["lr"] * group["weight_decay"]).add_(change)

    def _direction(self, weight: Any, group: dict[str, Any]) -> Tensor:
        buffer = self.state[weight]["momentum_buffer"].lerp_(weight.grad, 1 - group["momentum"])
        return weight.grad.lerp(buffer, group["momentum"]) if group["nesterov"] else buffer

    def _change(self, direction: Tensor, lr: float) -> Tensor:
        """What torch's Muon, without momentum, makes of a weight of zeros with this gradient."""
        change = torch.zeros(direction.shape, device=direction.device)
        stacks = (tensor.reshape(-1, *change.shape[-2:]) for tensor in (change, direction))
        for matrix, gradient in zip(*stacks, strict=True):
            matrix.grad = gradient.float()
            torch.optim.Muon([matrix], lr, weight_decay=0, momentum=0, nesterov=False, **self.options).step()
            matrix.grad = None
        return change
