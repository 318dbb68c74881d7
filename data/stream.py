"""The order of the training examples: an endless stream, of which a checkpoint needs only the position."""

import functools
from collections.abc import Sequence

import torch

from oneloop.records import Example
from oneloop.runtime.seeds import derive_seed


def draw(examples: Sequence[Example], seed: int, position: int, count: int) -> dict[int, Example]:
    """The next `count` examples by their place in the stream. Each epoch is shuffled afresh."""
    drawn = {}
    for place in range(position, position + count):
        epoch, offset = divmod(place, len(examples))
        drawn[place] = examples[int(_order(len(examples), derive_seed(seed, epoch))[offset])]
    return drawn


@functools.lru_cache(maxsize=2)
def _order(size: int, seed: int) -> torch.Tensor:
    return torch.randperm(size, generator=torch.Generator().manual_seed(seed))
