"""The settings that the memory planner chooses, such as sharding and the size of a micro-batch.

None of them changes a result beyond rounding, and a config key overrides each.
"""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Choices:
    """How the trainer trades memory for speed. The defaults take little memory, and serve a network without a plan."""

    sharding: Literal["gathered", "full"] = "full"  # whether weights stay all-gathered between micro-batches or not
    checkpointing: bool | Literal["selective"] = False  # activation checkpointing
    micro_batch_tokens: int = 8192
    most_micro_batch_tokens: int = 8192  # With long prompts, a micro-batch may grow to this: see `token_budget`.
    chunk_tokens: int = 512  # tokens whose logits exist at once
    distill_chunk_tokens: int = 128  # the same for distillation, and wherever else autograd holds whole distributions
    teacher_batches: int = 1  # micro-batches that the teacher reads before the student trains on them
    flat: bool = False  # whether the layers' trained weights are one tensor: see models/flat_weights.py
    replay_tokens: int = 0  # Micro-batches of up to this many tokens are replayed as CUDA graphs.
    why_no_replay: str = ""  # It is empty where nobody would expect CUDA graphs, as on a CPU.


@dataclass(frozen=True)
class VllmChoices:
    """How much of the device's memory vLLM gets."""

    share: float  # of the device's memory
    cache_bytes: int | None  # the size of the KV cache. With None, vLLM takes what it finds left of its share.
    sleeps: bool  # whether vLLM frees its memory while the trainer runs
    most_samples: int | None = None  # the most that vLLM runs at once, set if each sample needs a recurrent state
