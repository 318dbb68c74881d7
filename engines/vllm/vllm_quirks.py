"""Workarounds for vLLM's side effects on a trainer in the same process, and for gaps in its kernels."""

import importlib.util
from typing import Any, NamedTuple

import torch
from torch import nn

from oneloop.models.hf.model_spec import ModelSpec
from oneloop.runtime.errors import UserError


def check_precision(spec: ModelSpec, dtype: torch.dtype) -> None:
    """Raise a `UserError` if the model has DeltaNet layers and would run in fp32.

    vLLM's kernels assert the same on any device, but only once they sample.
    """
    if dtype == torch.float32 and any("DeltaNet" in type(module).__name__ for module in spec.skeleton().modules()):
        raise UserError(
            f"train.precision: {spec.name} has the delta rule, which vLLM does not run in fp32. "
            "Set train.precision=bf16 or rollout.engine=torch."
        )


class _ClassSnapshot(NamedTuple):
    """A class's bases and attributes at one moment."""

    bases: tuple[type, ...]
    attributes: dict[str, Any]


class StockClasses:
    """A snapshot of a model's transformers classes, from which they are restored after vLLM has modified them.

    To run a model that it has no code for, such as OLMo, vLLM rewrites transformers' class for its own compiler. The
    trainer could then neither build nor call that class. Take the snapshot before vLLM starts.
    """

    def __init__(self, skeleton: nn.Module) -> None:
        """Record the bases and attributes of each transformers class in this model, before vLLM modifies them."""
        classes = {type(module) for module in skeleton.modules() if type(module).__module__.startswith("transformers.")}
        self.snapshots = {cls: _ClassSnapshot(cls.__bases__, dict(vars(cls))) for cls in classes}

    def restore(self, vllm_model: nn.Module) -> None:
        """Undo vLLM's changes to transformers' model classes, so that the trainer can go on using those classes.

        The changes move to a new subclass of each, and the modules of `vllm_model` are switched to that subclass.
        """
        for cls, original in self.snapshots.items():
            if cls.__bases__ == original.bases:
                continue
            changed = {
                name: value
                for name, value in vars(cls).items()
                if name not in original.attributes or original.attributes[name] is not value
            }
            # The `__new__` that vLLM 0.36 adds is harmless. If it were deleted, CPython could not build the class.
            changed.pop("__new__", None)
            added_bases = cls.__bases__[len(original.bases) :]
            cls.__bases__ = original.bases
            for name in changed:
                if name in original.attributes:
                    setattr(cls, name, original.attributes[name])
                else:
                    delattr(cls, name)
            subclass = type(cls.__name__, (cls, *added_bases), changed | {"__module__": cls.__module__})
            for module in vllm_model.modules():
                if type(module) is cls:
                    module.__class__ = subclass


def forget_expert_kernels(model: nn.Module) -> None:
    """Drop the kernel of each mixture-of-experts layer, so that the next weight reload builds a new one.

    On the CPU, vLLM converts the experts' weights to the kernel's layout only when it builds the kernel.
    """
    for layer in model.modules():
        if hasattr(layer, "w13_weight"):
            layer.quant_method.moe_kernel = None  # type: ignore[union-attr]


def cpu_arguments() -> dict[str, Any]:
    """Return the arguments for `vllm.LLM` that turn off its CPU kernel for rotary embeddings.

    That kernel misreads queries that are already split into heads, as LFM2's are.
    """
    return {"compilation_config": {"custom_ops": ["-rotary_embedding"]}}


def allow_chunked_prefill_on_cpu() -> None:
    """Let vLLM's CPU build prefill a seeded request over several iterations, as it does when many tokens wait.

    After each chunk it would rewind the request's random generator, which only a GPU's generator allows. So the
    generators are hidden from that one method. The request then merely skips some random numbers.
    """
    if not importlib.util.find_spec("vllm.v1.worker.cpu_model_runner"):  # vLLM 0.36 has another runner.
        return
    from vllm.v1.worker.cpu_model_runner import CPUModelRunner

    def without_generators(runner: Any, *arguments: Any, **options: Any) -> Any:
        generators = runner.input_batch.generators
        runner.input_batch.generators = {}
        try:
            return super(CPUModelRunner, runner)._bookkeeping_sync(*arguments, **options)
        finally:
            runner.input_batch.generators = generators

    CPUModelRunner._bookkeeping_sync = without_generators


def disable_shared_memory() -> None:
    """Make vLLM's tensor-parallel CPU ranks communicate over gloo, and not through shared memory.

    They would otherwise use files in /dev/shm whose names are the same in every run. The files outlive the run, and no
    later or concurrent run could then start. vLLM has no setting for this.
    """
    from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator

    CpuCommunicator._all_group_ranks_share_shm_group_name = lambda _: False
