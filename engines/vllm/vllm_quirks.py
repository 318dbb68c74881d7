"""What vLLM does that it could not do to a trainer in another process, and what its kernels leave undone."""

from typing import Any

import torch
from torch import nn

from oneloop.models.hf.model_spec import ModelSpec
from oneloop.runtime.errors import UserError


def check_precision(spec: ModelSpec, dtype: torch.dtype) -> None:
    """Its kernels assert this, on any device, but only once they sample."""
    if dtype == torch.float32 and any("DeltaNet" in type(module).__name__ for module in spec.skeleton().modules()):
        raise UserError(
            f"train.precision: {spec.name} has the delta rule, which vLLM does not run in fp32. "
            "Set train.precision=bf16 or rollout.engine=torch."
        )


class StockClasses:
    """To run a model that it has no code for, such as OLMo, vLLM rewrites transformers' class for its own compiler.

    The trainer could then not build or call one. So vLLM's changes move to a subclass, which only its modules have.
    """

    def __init__(self, skeleton: nn.Module) -> None:
        """Before vLLM starts."""
        classes = {type(module) for module in skeleton.modules() if type(module).__module__.startswith("transformers.")}
        self.before = {cls: (cls.__bases__, dict(vars(cls))) for cls in classes}

    def take_back(self, vllm_model: nn.Module) -> None:
        for cls, (bases, members) in self.before.items():
            if cls.__bases__ == bases:
                continue
            changed = {name: new for name, new in vars(cls).items() if name not in members or members[name] is not new}
            # The `__new__` that vLLM 0.36 adds is harmless. If it were deleted, CPython could not build the class.
            changed.pop("__new__", None)
            added, cls.__bases__ = cls.__bases__[len(bases) :], bases
            for name in changed:
                if name in members:
                    setattr(cls, name, members[name])
                else:
                    delattr(cls, name)
            subclass = type(cls.__name__, (cls, *added), changed | {"__module__": cls.__module__})
            for module in (module for module in vllm_model.modules() if type(module) is cls):
                module.__class__ = subclass


def forget_expert_kernels(model: nn.Module) -> None:
    """Before a reload on the CPU, where vLLM lays experts out for its kernel only as it makes that kernel."""
    for layer in model.modules():
        if hasattr(layer, "w13_weight"):
            layer.quant_method.moe_kernel = None  # type: ignore[union-attr]


def cpu_arguments() -> dict[str, Any]:
    """Its CPU kernel for rotary embeddings misreads queries that are already split into heads, as LFM2's are."""
    return {"compilation_config": {"custom_ops": ["-rotary_embedding"]}}


def keep_to_gloo() -> None:
    """Left alone, vLLM's CPU ranks talk through files in /dev/shm whose names are the same in every run.

    They outlive the run, and no later or concurrent one could then start. vLLM has no setting for it.
    """
    from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator

    CpuCommunicator._all_group_ranks_share_shm_group_name = lambda _: False
