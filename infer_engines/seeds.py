"""Seeds that are derived from others."""

import hashlib


def hashed_seed(key: str) -> int:
    """64 bits, the same in every process, and unrelated for keys that are alike."""
    return int.from_bytes(hashlib.blake2b(key.encode(), digest_size=8).digest())
