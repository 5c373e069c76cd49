"""Which blocks of the KV cache are in use, and which hold a prefix worth keeping."""

import hashlib
from array import array
from collections import OrderedDict
from collections.abc import Iterable, Sequence


def hash_block(previous: bytes, token_ids: Sequence[int]) -> bytes:
    """Identifies a full block by its tokens and, through the previous block's hash, by all the tokens before them."""
    return hashlib.blake2b(previous + array("q", token_ids).tobytes(), digest_size=16).digest()


class BlockAllocator:
    """A block is in use (it has references), cached (it has none, but a hash), or empty."""

    def __init__(self, num_blocks: int, block_size: int) -> None:
        self.num_blocks = num_blocks
        self.block_size = block_size
        self._references = [0] * num_blocks
        self._empty = list(reversed(range(num_blocks)))  # a stack, so that few pages of memory are ever touched
        self._cached: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._block_of: dict[bytes, int] = {}
        self._hash_of: dict[int, bytes] = {}

    @property
    def available(self) -> int:
        return len(self._empty) + len(self._cached)

    def references(self, block: int) -> int:
        return self._references[block]

    def holds(self, block_hash: bytes) -> bool:
        return block_hash in self._block_of

    def count_cached(self, blocks: Iterable[int]) -> int:
        """Of these, how many count as available until they are shared."""
        return sum(block in self._cached for block in blocks)

    def allocate(self) -> int:
        if self._empty:
            block = self._empty.pop()
        else:
            block, _ = self._cached.popitem(last=False)
            del self._block_of[self._hash_of.pop(block)]
        self._references[block] = 1
        return block

    def share(self, blocks: Iterable[int]) -> None:
        for block in blocks:
            self._references[block] += 1
            self._cached.pop(block, None)

    def release(self, blocks: Sequence[int], *, evict_first: bool = False) -> None:
        for block in reversed(blocks):  # so that a prefix is evicted from its end
            self._references[block] -= 1
            if self._references[block] == 0:
                if block in self._hash_of:
                    self._cached[block] = None
                    self._cached.move_to_end(block, last=not evict_first)
                else:
                    self._empty.append(block)

    def publish(self, block: int, block_hash: bytes) -> None:
        if block_hash not in self._block_of:
            self._block_of[block_hash] = block
            self._hash_of[block] = block_hash

    def lookup(self, block_hashes: Iterable[bytes]) -> list[int]:
        """The blocks of the longest published prefix."""
        blocks = []
        for block_hash in block_hashes:
            if (block := self._block_of.get(block_hash)) is None:
                break
            blocks.append(block)
        return blocks

    def forget_prefixes(self) -> None:
        self._empty += self._cached
        self._cached.clear()
        self._block_of.clear()
        self._hash_of.clear()
