"""Which blocks of the KV cache are in use, and which hold a prefix worth keeping."""

import hashlib
from array import array
from collections import OrderedDict
from collections.abc import Iterable, Sequence


def digest_of(previous: bytes, token_ids: Sequence[int]) -> bytes:
    """Names a full block by its tokens and, through the previous block's digest, by all the tokens before them."""
    return hashlib.blake2b(previous + array("q", token_ids).tobytes(), digest_size=16).digest()


class BlockAllocator:
    """A block is in use (it has references), cached (it has none, but a digest), or empty."""

    def __init__(self, num_blocks: int, block_size: int) -> None:
        self.num_blocks = num_blocks
        self.block_size = block_size
        self._references = [0] * num_blocks
        self._empty = list(reversed(range(num_blocks)))  # a stack, so that few pages of memory are ever touched
        self._cached: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._block_of: dict[bytes, int] = {}
        self._digest_of: dict[int, bytes] = {}

    @property
    def available(self) -> int:
        return len(self._empty) + len(self._cached)

    def references(self, block: int) -> int:
        return self._references[block]

    def allocate(self) -> int:
        if self._empty:
            block = self._empty.pop()
        else:
            block, _ = self._cached.popitem(last=False)
            del self._block_of[self._digest_of.pop(block)]
        self._references[block] = 1
        return block

    def share(self, blocks: Iterable[int]) -> None:
        for block in blocks:
            self._references[block] += 1
            self._cached.pop(block, None)

    def release(self, blocks: Sequence[int]) -> None:
        for block in reversed(blocks):  # so that a prefix is evicted from its end
            self._references[block] -= 1
            if self._references[block] == 0:
                if block in self._digest_of:
                    self._cached[block] = None
                else:
                    self._empty.append(block)

    def publish(self, block: int, digest: bytes) -> None:
        if digest not in self._block_of:
            self._block_of[digest] = block
            self._digest_of[block] = digest

    def lookup(self, digests: Iterable[bytes]) -> list[int]:
        """The blocks of the longest published prefix."""
        blocks = []
        for digest in digests:
            if (block := self._block_of.get(digest)) is None:
                break
            blocks.append(block)
        return blocks

    def forget_prefixes(self) -> None:
        self._empty += self._cached
        self._cached.clear()
        self._block_of.clear()
        self._digest_of.clear()
