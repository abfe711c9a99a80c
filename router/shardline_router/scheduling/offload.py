"""The policy of KV offloading: which blocks the shards copy to their tiers in host memory and on disk, and back.

It has no I/O. `backend/offload.py` puts its questions to the shards, and steps carry the copies. A step makes them
before it runs a row, so no block is ever held for a transfer, and a slow disk takes nothing from running sequences.

Saving: a block that a sequence has filled or used is *kept*, which marks it as used in the tiers, and is saved if they
lack it. One that is evicted before its turn is saved by the step that reuses it.

Loading: a sequence's blocks that memory lacks are *found* when its turn comes, and *fetched* once there is room for it.
A step then loads them as idle blocks of the prefix cache, where its admission finds them like any others.
"""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from itertools import count

from shardline_proto.v1 import generate_pb2 as pb
from shardline_router.core.limits import ShardCapacity
from shardline_router.scheduling.blocks import BlockPool
from shardline_router.scheduling.groups import FullGroup, longest_prefix
from shardline_router.scheduling.sequence import Sequence

MOST_KEYS_TO_FIND = 4096
"""No further sequence joins a lookup of this many blocks."""
MOST_SAVE_BATCHES = 2
"""What one step may copy out. Evictions beyond that are not saved."""

_tickets = count(1)  # The same shards may outlive a policy, with a fetch of it under way.


@dataclass(slots=True, eq=False)
class Lookup:
    """What the tiers have for one waiting sequence."""

    sequence: Sequence
    usable: int
    """The most blocks that it could skip."""
    asked: list[bytes]
    stored: set[bytes]
    """The keys that the tiers are thought to have, and that have not been fetched yet."""
    wanted: dict[bytes, None] = field(default_factory=dict)
    """The keys that are left to load, in order."""
    reserved: Counter[int] = field(default_factory=Counter)
    """The blocks of each pool that its prefix will take."""


@dataclass(slots=True)
class Fetch:
    lookup: Lookup
    ticket: int
    keys: list[bytes]
    found: list[bool] = field(default_factory=list)


class OffloadPolicy:
    """A block's key is `FullGroup.hash_of`, whose first byte is the number of its group."""

    def __init__(self, groups: list[FullGroup], capacity: ShardCapacity) -> None:
        self._groups = groups
        self._info = capacity.offload
        self.fingerprint = capacity.fingerprint
        self.enabled = capacity.prefix_caching and self._info.batch_bytes > 0
        self.on_work: Callable[[], None] = lambda: None
        """Called when there may be something new to ask the shards."""

        self._unkept: dict[bytes, None] = {}
        self._saved: dict[tuple[BlockPool, int], bytes] = {}
        """The key under which each block was last known to be in the tiers."""
        self._saves: dict[bytes, int] = {}
        """The blocks that the next step copies out."""
        self._save_bytes = 0

        # A waiting sequence goes through these in order, and is back in `_answered` after its load.
        self._finding: dict[Sequence, Lookup] = {}
        self._answered: dict[Sequence, Lookup] = {}
        self._loading: dict[Sequence, Lookup] = {}
        self._fetched: Fetch | None = None
        if self.enabled:
            for group in groups:
                group.pool.on_evict = self._evicted

    # Saving

    @property
    def has_saves(self) -> bool:
        """Whether blocks wait for a step to copy them out."""
        return bool(self._saves)

    @property
    def is_settled(self) -> bool:
        """Whether all that should be saved has gone out with a step."""
        return not self._unkept and not self._saves

    def keep(self, sequence: Sequence, blocks: Iterable[int], skipped: bytes = b"") -> None:
        """Queue what the prefix cache has of these blocks of a sequence, except the key `skipped`."""
        if not self.enabled:
            return
        for block in blocks:
            for group in self._groups:
                key = group.hash_of(sequence, block)
                if key in group.pool and key != skipped and group.is_worth_saving(sequence, block):
                    self._unkept[key] = None
        self.on_work()

    def next_to_keep(self) -> list[bytes]:
        """Empty until the last batch has gone out. With the shards' wait for their disks, that paces the saves."""
        if self._saves:
            return []
        return self._batch(self._unkept)

    def kept(self, keys: list[bytes], found: list[bool]) -> None:
        for key, is_stored in zip(keys, found, strict=True):
            self._unkept.pop(key, None)
            pool = self._pool_of(key)
            for block in pool.match([key]):  # unless it has been evicted meanwhile
                self._saved[pool, block] = key
                if not is_stored:
                    self._save(key, block)

    def write_saves(self, message: pb.StepRequest) -> None:
        """Call after the step's last allocation, or it could overwrite an evicted block that a later step saves."""
        if self._saves:
            message.save.fingerprint = self.fingerprint
            message.save.keys.extend(self._saves)
            message.save.ids.extend(self._saves.values())
            self._saves.clear()
            self._save_bytes = 0
            self.on_work()

    def _evicted(self, key: bytes, block: int) -> None:
        self._unkept.pop(key, None)
        is_saved = self._saved.pop((self._pool_of(key), block), None) == key
        if not is_saved and self._save_bytes < MOST_SAVE_BATCHES * self._info.batch_bytes:
            self._save(key, block)

    def _save(self, key: bytes, block: int) -> None:
        self._saves[key] = block
        self._save_bytes += self._info.block_bytes[key[0]]

    # Loading

    @property
    def is_awaited(self) -> bool:
        """Whether a sequence waits for the tiers."""
        return bool(self._finding or self._loading)

    def look_up(self, sequence: Sequence, prefix: int, usable: int) -> bool:
        """Whether it must wait for the tiers. Memory has `prefix` of the `usable` blocks that it could skip."""
        if sequence in self._finding or sequence in self._loading:
            return True
        if sequence in self._answered or prefix == usable:
            return False
        asked: list[bytes] = []
        stored: set[bytes] = set()
        for group in self._groups:
            if group.spec.kind != pb.CACHE_KIND_SOURCE:
                asked += [group.hash_of(sequence, block) for block in range(prefix, usable)]
                stored.update(group.hashes_to_resume(sequence, prefix))  # If these are evicted, they are saved.
        self._finding[sequence] = Lookup(sequence, usable, asked, stored)
        self.on_work()
        return True

    def next_to_find(self) -> list[Lookup]:
        lookups = []
        keys = 0
        for lookup in self._finding.values():
            lookups.append(lookup)
            keys += len(lookup.asked)
            if keys >= MOST_KEYS_TO_FIND:
                break
        return lookups

    def found(self, lookups: list[Lookup], stored: set[bytes]) -> None:
        for lookup in lookups:
            if self._finding.get(lookup.sequence) is lookup:
                lookup.stored.update(stored.intersection(lookup.asked))
                self._answered[lookup.sequence] = self._finding.pop(lookup.sequence)

    def start_loading(self, sequence: Sequence) -> bool:
        """Call when there is room to admit it. Return whether it should wait for a longer prefix first."""
        lookup = self._answered.get(sequence)
        if lookup is None or not lookup.stored:
            return False
        self._plan_load(lookup)
        if not lookup.wanted:
            return False
        first = next(iter(lookup.wanted))
        if not any(first in other.wanted for other in self._loading.values()):  # else it waits for that load
            self._loading[sequence] = self._answered.pop(sequence)
            self.on_work()
        return True

    def reserved(self, pool: int) -> int:
        """The blocks that other admissions must leave for the loads under way."""
        return sum(lookup.reserved[pool] for lookup in self._loading.values())

    def next_to_fetch(self) -> Fetch | None:
        """None until the last fetch has gone out with a step, which bounds the memory that the shards hold for them."""
        if self._fetched is not None or not self._loading:
            return None
        lookup = next(iter(self._loading.values()))
        return Fetch(lookup, next(_tickets), self._batch(lookup.wanted))

    def fetched(self, fetch: Fetch, found: list[bool]) -> None:
        fetch.found = found
        self._fetched = fetch

    def write_load(self, message: pb.StepRequest) -> None:
        """Put the fetched blocks in the prefix cache. `message` is the next step, before it admits anything."""
        fetch, self._fetched = self._fetched, None
        if fetch is None:
            return
        message.load.ticket = fetch.ticket
        self.on_work()
        lookup = fetch.lookup
        if self._loading.get(lookup.sequence) is not lookup:
            return
        self._place(fetch, message.load)
        for key in fetch.keys:
            del lookup.wanted[key]
            lookup.stored.discard(key)
        if not all(key in self._pool_of(key) for key in fetch.keys):
            self._plan_load(lookup)  # A shorter prefix may need other blocks: an earlier window, or another snapshot.
        del self._loading[lookup.sequence]
        if lookup.wanted:
            self._loading[lookup.sequence] = lookup  # Loads take turns, a batch each.
        else:
            lookup.stored.clear()
            self._answered[lookup.sequence] = lookup

    def forget(self, sequence: Sequence) -> None:
        """It is no longer waiting."""
        for lookups in (self._finding, self._answered, self._loading):
            lookups.pop(sequence, None)

    def _plan_load(self, lookup: Lookup) -> None:
        """Choose the longest prefix that memory and the tiers have between them."""
        prefix = longest_prefix(self._groups, lookup.sequence, lookup.usable, lookup.stored)
        lookup.wanted.clear()
        lookup.reserved.clear()
        for group in self._groups:
            for key in group.hashes_to_resume(lookup.sequence, prefix):
                if key in group.pool:
                    group.pool.touch(key)  # or the load might evict it
                else:
                    lookup.wanted[key] = None
                    lookup.reserved[group.spec.pool] += 1

    def _place(self, fetch: Fetch, load: pb.BlockCopies) -> None:
        for key, is_fetched in zip(fetch.keys, fetch.found, strict=True):
            pool = self._pool_of(key)
            if is_fetched and key not in pool and pool.available:
                (block,) = pool.allocate(1)
                pool.publish(block, key)
                self._saved[pool, block] = key
                load.keys.append(key)
                load.ids.append(block)
        for key, block in zip(load.keys, load.ids, strict=True):
            self._pool_of(key).free([block])

    def _pool_of(self, key: bytes) -> BlockPool:
        return self._groups[key[0]].pool

    def _batch(self, keys: Iterable[bytes]) -> list[bytes]:
        """The first of `keys` that make up a batch, and at least one if there are any."""
        batch = []
        size = 0
        for key in keys:
            batch.append(key)
            size += self._info.block_bytes[key[0]]
            if size >= self._info.batch_bytes:
                break
        return batch
