"""Describes the GPUs or CPU ranks that a run is planned for."""

import os
from typing import NamedTuple

import torch

from oneloop.models.precision import BF16_CAPABILITY, Capability, Precision, choose_precision, lowest_capability
from oneloop.runtime import ranks
from oneloop.runtime.device import host_memory, runs_per_gpu

GIB = 2**30
USUAL_NODE = 8  # GPUs in a typical node


class Hardware(NamedTuple):
    """The GPUs, or CPU ranks, that a run is planned for."""

    memory: float  # bytes per rank
    ranks: int
    is_cuda: bool = True
    ranks_per_node: int = USUAL_NODE  # at most
    capability: Capability = BF16_CAPABILITY  # the compute capability of the oldest GPU
    runs_per_gpu: int = 1  # If several runs share each GPU, `memory` is this run's share.

    @property
    def node_size(self) -> int:
        """The number of ranks that the run has on one node."""
        return min(self.ranks_per_node, self.ranks)

    def describe(self) -> str:
        """Return a phrase for messages, such as `8 GPUs with 80 GiB`."""
        kind = "GPU" if self.is_cuda else "CPU rank"
        share = f" for each of {self.runs_per_gpu} runs" if self.runs_per_gpu > 1 else ""
        return f"{self.ranks} {kind}{'s' if self.ranks > 1 else ''} with {self.memory / GIB:.4g} GiB{share}"

    def precision(self, setting: str) -> Precision:
        """Return the compute precision that `setting` ("auto", "fp32" or "bf16") resolves to on this hardware."""
        return choose_precision(setting, self.capability if self.is_cuda else None)

    @property
    def overhead(self) -> float:
        """The bytes that each rank needs whatever the model.

        On a GPU these are the CUDA context, NCCL's buffers and the allocator's slack. On the CPU they are the
        interpreter and the libraries.
        """
        return 2 * GIB + 0.05 * self.memory if self.is_cuda else 0.5 * GIB


def this_machine() -> Hardware:
    """Return this run's hardware: the memory per rank, the number of ranks, and the GPUs' compute capability.

    Each figure is the smallest among the ranks, since all must make the same choices. On CPUs, a node's RAM is divided
    among its ranks. If runs share a GPU, the memory is this run's share. All ranks must call this.
    """
    world_size = ranks.world_size()
    per_node = min(ranks.all_gather(int(os.environ.get("LOCAL_WORLD_SIZE", world_size))))
    capability = lowest_capability()
    runs = runs_per_gpu()
    if capability:
        gpu_memory = torch.cuda.get_device_properties(torch.cuda.current_device()).total_memory
        memory = min(ranks.all_gather(gpu_memory)) / runs
        return Hardware(memory, world_size, ranks_per_node=per_node, capability=capability, runs_per_gpu=runs)
    memory = min(ranks.all_gather(host_memory())) / per_node / runs
    return Hardware(memory, world_size, is_cuda=False, ranks_per_node=per_node, runs_per_gpu=runs)
