"""Seeds that are derived from others."""

import hashlib


def hashed_seed(key: str) -> int:
    """64 bits, the same in every process, and unrelated for keys that are alike."""
    return int.from_bytes(hashlib.blake2b(key.encode(), digest_size=8).digest())


def seed_for(seed: int, position: int) -> int:
    """The seed of a call's request number `position`. The first keeps its own, so a list of one equals a stream."""
    if position == 0:
        return seed % 2**64
    return hashed_seed(f"{seed % 2**64},{position}")
