"""Turn `train.precision` into a dtype. The trainer, vLLM and the memory plan all follow this one rule."""

import functools
from typing import NamedTuple

import torch

from oneloop.runtime import ranks

Capability = tuple[int, int]  # a GPU's compute capability: major, minor
BF16_CAPABILITY = (8, 0)  # Ampere. Older GPUs only emulate bf16, and vLLM refuses it on them.


class Precision(NamedTuple):
    """The dtype that the model computes in, and why it was chosen."""

    dtype: torch.dtype
    reason: str

    def __str__(self) -> str:
        return f"{'bf16' if self.dtype == torch.bfloat16 else 'fp32'} ({self.reason})"


def choose_precision(setting: str, capability: Capability | None) -> Precision:
    """Return the compute dtype for `setting`, a value of `train.precision`, together with the reason in words.

    `auto` gives bf16 from compute capability 8.0 on, and otherwise fp32. `capability` is the oldest GPU's, or None on
    the CPU.
    """
    if setting != "auto":
        return Precision(torch.bfloat16 if setting == "bf16" else torch.float32, "set by train.precision")
    if capability is None:
        return Precision(torch.float32, "no GPU")
    if capability < BF16_CAPABILITY:
        major, minor = capability
        return Precision(torch.float32, f"a GPU has compute capability {major}.{minor}, and bf16 needs 8.0")
    return Precision(torch.bfloat16, "the GPUs support it")


@functools.cache
def lowest_capability() -> Capability | None:
    """Return the lowest compute capability of any rank's GPU, or None on the CPU. All ranks make the first call."""
    if not torch.cuda.is_available():
        return None
    return min(ranks.all_gather(torch.cuda.get_device_capability(ranks.device())))
