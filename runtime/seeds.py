"""All randomness derives from the run's seed and a purpose, never from the rank or a global generator."""

import hashlib


def derive_seed(*parts: int | str | None) -> int:
    """A 63-bit seed. Neighbouring inputs give unrelated streams."""
    digest = hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "big") >> 1
