"""The blocks of the KV cache: who uses them, which prefixes they hold, and which to give up first."""

import hashlib
from array import array
from collections import OrderedDict
from collections.abc import Callable, Sequence


def block_hash(parent: bytes, token_ids: Sequence[int], salt: bytes) -> bytes:
    """Hash all that a full block's keys and values depend on. SHA-256, as a collision would leak a prompt."""
    return hashlib.sha256(parent + array("I", token_ids).tobytes() + salt).digest()


class BlockPool:
    def __init__(self, size: int) -> None:
        self.size = size
        self._references: dict[int, int] = {}
        self._untouched = 0  # blocks from this id on have never been used, and take no memory yet
        self._empty: list[int] = []
        self._discarded: list[int] = []  # their memory has been returned to the host
        self._idle: OrderedDict[int, None] = (
            OrderedDict()
        )  # in the prefix cache and unreferenced; least recently used first
        self._demoted: set[int] = set()  # idle blocks that nobody is expected to come back for
        self._by_hash: dict[bytes, int] = {}
        self._hashes: dict[int, bytes] = {}
        self.on_evict: Callable[[bytes, int], None] = lambda digest, block: None
        """Called as a block leaves the prefix cache to make room. The shards have its contents until the next step."""

    def __contains__(self, digest: bytes) -> bool:
        return digest in self._by_hash

    @property
    def used(self) -> int:
        return len(self._references)

    @property
    def cached(self) -> int:
        """Unreferenced blocks that are kept for the prefix cache."""
        return len(self._idle)

    @property
    def available(self) -> int:
        return self.size - len(self._references)

    def allocate(self, count: int) -> list[int]:
        """Take `count` blocks, at most `available`. Prefixes are evicted last."""
        blocks = [self._take() for _ in range(count)]
        self._references.update(dict.fromkeys(blocks, 1))
        return blocks

    def match(self, hashes: Sequence[bytes]) -> list[int]:
        """The cached blocks of the longest prefix of `hashes`."""
        blocks = []
        for digest in hashes:
            block = self._by_hash.get(digest)
            if block is None:
                break
            blocks.append(block)
        return blocks

    def count_idle(self, blocks: Sequence[int]) -> int:
        """By how much sharing these would lower `available`."""
        return sum(block in self._idle for block in blocks)

    def share(self, blocks: Sequence[int]) -> None:
        for block in blocks:
            self._idle.pop(block, None)
            self._demoted.discard(block)
            self._references[block] = self._references.get(block, 0) + 1

    def publish(self, block: int, digest: bytes) -> None:
        """Add a full block to the prefix cache, unless another block has the same hash."""
        if digest not in self._by_hash:
            self._by_hash[digest] = block
            self._hashes[block] = digest

    def touch(self, digest: bytes) -> None:
        """Make a cached block the last to be evicted."""
        block = self._by_hash[digest]
        if block in self._idle:
            self._idle.move_to_end(block)
            self._demoted.discard(block)

    def demote(self, digest: bytes) -> None:
        """Make an unreferenced block the first to be evicted, without a call of `on_evict`, unless it is used again."""
        block = self._by_hash.get(digest)
        if block is not None and block in self._idle:
            self._idle.move_to_end(block, last=False)
            self._demoted.add(block)

    def withdraw(self, digest: bytes) -> None:
        """Drop an unreferenced block from the prefix cache, so that it is reused before any other is evicted."""
        block = self._by_hash.get(digest)
        if block is not None and block in self._idle:
            del self._idle[block], self._by_hash[digest], self._hashes[block]
            self._demoted.discard(block)
            self._empty.append(block)

    def free(self, blocks: Sequence[int]) -> None:
        # Backwards, so that a prefix is evicted from its end and what is left of it can still be matched.
        for block in reversed(blocks):
            self._references[block] -= 1
            if self._references[block]:
                continue
            del self._references[block]
            if block in self._hashes:
                self._idle[block] = None
            else:
                self._empty.append(block)

    @property
    def unused(self) -> int:
        """Blocks that take memory, although nobody holds them."""
        return len(self._empty) + len(self._idle)

    def discard(self, count: int) -> list[int]:
        """Give up `count` of the `unused` blocks, the least valuable first, and return them."""
        blocks = []
        for _ in range(count):
            if self._empty:
                blocks.append(self._empty.pop())
            else:
                blocks.append(self._evict())
        self._discarded += blocks
        return blocks

    def _take(self) -> int:
        if self._empty:
            return self._empty.pop()
        if self._discarded:
            return self._discarded.pop()
        if self._untouched < self.size:
            self._untouched += 1
            return self._untouched - 1
        return self._evict()

    def _evict(self) -> int:
        block, _ = self._idle.popitem(last=False)
        digest = self._hashes.pop(block)
        del self._by_hash[digest]
        if block in self._demoted:
            self._demoted.remove(block)
        else:
            self.on_evict(digest, block)
        return block
