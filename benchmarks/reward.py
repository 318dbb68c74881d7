"""The benchmarks' rewards. This imports nothing of oneloop, so that any commit and TRL can load it."""

import zlib
from typing import Any


def varied(completions: list[Any], **_: Any) -> list[float]:
    """Differs within every group, so that no trainer can skip a row."""
    return [zlib.crc32(f"{number}{text}".encode()) / 2**32 for number, text in enumerate(completions)]


def by_ids(completion_ids: list[list[int]], **_: Any) -> list[float]:
    """The same for a sample whichever rank or trainer scores it."""
    return [zlib.crc32(repr(ids).encode()) / 2**32 for ids in completion_ids]


def sometimes(completion_ids: list[list[int]], **_: Any) -> list[float | None]:
    """On another scale, and for three samples in four."""
    return [None if sum(ids) % 4 == 0 else float(len(ids)) for ids in completion_ids]


def even_ids(completion_ids: list[list[int]], **_: Any) -> list[float]:
    """All or nothing, which a random model earns one time in eight."""
    return [float(len(ids) == 3 and all(token % 2 == 0 for token in ids)) for ids in completion_ids]


def low_ids(completion_ids: list[list[int]], **_: Any) -> list[float]:
    return [sum(token < 128 for token in ids) / len(ids) for ids in completion_ids]
