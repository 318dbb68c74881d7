"""The benchmarks' reward. It imports nothing of oneloop, so that any commit and TRL can load it."""

import zlib
from typing import Any


def varied(completions: list[Any], **_: Any) -> list[float]:
    """Differs within every group, so that no trainer can skip a row."""
    return [zlib.crc32(f"{number}{text}".encode()) / 2**32 for number, text in enumerate(completions)]
