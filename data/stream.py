"""The order of the training examples: an endless stream, of which a checkpoint needs only the position."""

import functools
from collections.abc import Sequence

import torch

from oneloop.data.task import Task
from oneloop.records import Example
from oneloop.runtime.progress import Progress
from oneloop.runtime.seeds import derive_seed


def draw(task: Task, examples: Sequence[Example], seed: int, progress: Progress, count: int) -> dict[int, Example]:
    """Advance by `count` examples, and return them by their place in the stream. Each epoch is shuffled afresh."""
    drawn = {}
    for place in range(progress.position, progress.position + count):
        epoch, offset = divmod(place, len(examples))
        drawn[place] = task.in_epoch(examples[int(_order(len(examples), derive_seed(seed, epoch))[offset])], epoch)
    progress.position += count
    return drawn


@functools.lru_cache(maxsize=2)
def _order(size: int, seed: int) -> torch.Tensor:
    return torch.randperm(size, generator=torch.Generator().manual_seed(seed))
