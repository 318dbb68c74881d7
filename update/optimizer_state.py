"""A torch optimizer's state as named tensors for a checkpoint, and back, on any number of ranks.

An optimizer makes its state as it goes, so a new one has nothing to load into. Its layout is therefore saved too:
the state and the groups' values as they are, with an empty tensor in the place of each real one.
"""

import pickle
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.utils._pytree import keystr, tree_flatten_with_path, tree_map_only, tree_map_with_path

from oneloop.runtime.checkpoint import text_name

NOT_SAVED = ("params", "param_names", "lr")  # of a group
Names = Mapping[Any, str]  # by weight


def tensors(optimizer: torch.optim.Optimizer, names: Names) -> dict[str, Tensor]:
    """As `state/WEIGHT/PART` and `group/NUMBER/KEY`."""
    leaves = tree_flatten_with_path(_tree(optimizer, names))[0]
    return {_name(path): leaf for path, leaf in leaves if isinstance(leaf, Tensor)}


def layout(optimizer: torch.optim.Optimizer, names: Names) -> bytes:
    """With each tensor's device type and, if it is a DTensor, the dimension that each axis of its mesh cuts."""
    places = {
        name: (tensor.device.type, [getattr(p, "dim", None) for p in getattr(tensor, "placements", ())])
        for name, tensor in tensors(optimizer, names).items()
    }
    tree = tree_map_only(Tensor, lambda t: torch.empty(t.shape, dtype=t.dtype, device="meta"), _tree(optimizer, names))
    return pickle.dumps({"tree": tree, "places": places, "sharded": isinstance(next(iter(names)), DTensor)})


def allocate(optimizer: torch.optim.Optimizer, names: Names, saved_layout: bytes) -> None:
    """Give the optimizer that layout, with tensors that are yet to be filled."""
    saved, weights = pickle.loads(saved_layout), {name: weight for weight, name in names.items()}
    first, weights = next(iter(names)), {text_name(name): weight for name, weight in weights.items()} | weights

    def new(path: Any, leaf: Any) -> Any:
        if not isinstance(leaf, Tensor):
            return leaf
        (device, cuts), weight = saved["places"][_name(path)], weights.get(path[1].key)
        if weight is not None and leaf.shape == weight.shape and (cuts or not saved["sharded"]):
            return torch.zeros_like(weight, dtype=leaf.dtype)
        whole = torch.zeros(
            leaf.shape, dtype=leaf.dtype, device=first.device if device != "cpu" or leaf.ndim else "cpu"
        )
        if not isinstance(first, DTensor) or not (cuts or (leaf.ndim and not saved["sharded"])):
            return whole
        cuts = cuts if len(cuts) == first.device_mesh.ndim else [None] * first.device_mesh.ndim
        placements = [Replicate() if cut is None else Shard(cut) for cut in cuts]
        return distribute_tensor(whole, first.device_mesh, placements, src_data_rank=None)

    tree = tree_map_with_path(new, saved["tree"])
    optimizer.state.clear()
    optimizer.state.update({weights.get(name, name): table for name, table in tree["state"].items()})
    for group, values in zip(optimizer.param_groups, tree["group"], strict=True):
        group.update(values)


def add_up_partial_sums(optimizer: torch.optim.Optimizer) -> None:
    """Such as a gradient's squared norm, of which each rank has a part. No checkpoint takes those. Collective."""

    def whole(tensor: DTensor) -> DTensor:
        return tensor.redistribute(placements=[Replicate() if p.is_partial() else p for p in tensor.placements])

    for table in (*optimizer.state.values(), *optimizer.param_groups):
        for key in [key for key in table if key != "params"] if isinstance(table, dict) else ():
            leaves = (leaf for _, leaf in tree_flatten_with_path(table[key])[0])
            if any(p.is_partial() for leaf in leaves for p in getattr(leaf, "placements", ())):
                table[key] = tree_map_only(DTensor, whole, table[key])


def _tree(optimizer: torch.optim.Optimizer, names: Names) -> dict[str, Any]:
    return {
        "state": {names.get(weight, weight): table for weight, table in optimizer.state.items()},
        "group": [{k: v for k, v in group.items() if k not in NOT_SAVED} for group in optimizer.param_groups],
    }


def _name(path: Any) -> str:
    return "/".join(keystr((step,)).strip("[]'.") for step in path)
