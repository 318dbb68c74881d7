"""What the memory plan decides. None of it changes a result beyond rounding, and a key overrides each."""

from dataclasses import dataclass
from typing import Literal

PROMPTS_PER_MICRO_BATCH = 4


@dataclass(frozen=True)
class Choices:
    """The defaults take little memory. They serve a network that has no plan."""

    sharding: Literal["gathered", "full"] = "full"
    checkpointing: bool | Literal["selective"] = False
    micro_batch_tokens: int = 8192
    most_micro_batch_tokens: int = 8192
    chunk_tokens: int = 512
    distill_chunk_tokens: int = 128  # also wherever else autograd holds whole distributions
    teacher_batches: int = 1  # micro-batches that the teacher reads in one turn
    flat: bool = False  # whether the layers' trained weights are one tensor: see models/flat_weights.py
    replay_tokens: int = 0  # micro-batches of up to so many tokens are replayed as CUDA graphs
    why_no_replay: str = ""  # empty where nobody would expect graphs, as on a CPU

    def budget(self, prompt_tokens: int) -> int:
        """A small micro-batch grows with the prompts, so that long ones are still shared."""
        return max(self.micro_batch_tokens, min(self.most_micro_batch_tokens, PROMPTS_PER_MICRO_BATCH * prompt_tokens))


@dataclass(frozen=True)
class VllmChoices:
    share: float  # of the device's memory
    cache_bytes: int | None  # None: what vLLM finds left of its share
    sleeps: bool
    most_samples: int | None = None  # that it runs at once, where each needs a recurrent state
