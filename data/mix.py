"""Several data files as one training set, each with its share."""

import random
from collections.abc import Sequence
from typing import TypeVar

from oneloop.runtime.errors import UserError
from oneloop.runtime.seeds import derive_seed

T = TypeVar("T")
MAX_REPEATS = 10_000_000


def mix(parts: Sequence[Sequence[T]], weights: Sequence[float], seed: int) -> list[T]:
    """The shortest epoch that holds every item and gives each part its share. The loop shuffles it.

    Within a part, items are repeated equally often, give or take one; the seed picks those that get one more.
    """
    shares = [weight / max(weights) for weight in weights]
    scale = max(len(part) / share for part, share in zip(parts, shares, strict=True))
    if scale * sum(shares) - sum(map(len, parts)) > MAX_REPEATS:
        raise UserError(
            f"task.train_file: with these weights an epoch repeats over {MAX_REPEATS:,} examples. "
            "Raise the weight of the largest file, or take a slice of it, such as [:10000]."
        )
    mixed: list[T] = []
    for number, (part, share) in enumerate(zip(parts, shares, strict=True)):
        copies, rest = divmod(round(scale * share), len(part))
        mixed += list(part) * copies + random.Random(derive_seed(seed, "mix", number)).sample(part, rest)
    return mixed
