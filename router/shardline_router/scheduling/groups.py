"""The policy of each kind of cache group: how many blocks a length needs, which lengths resume, which blocks can go.

These correspond to vLLM's single-type KV cache managers. A `prefix` is a length in whole blocks, and `stored` has the
hashes of blocks that could be loaded from the offload tiers.
"""

from collections.abc import Container

from shardline_proto.v1 import generate_pb2 as pb
from shardline_router.core.limits import ShardCapacity
from shardline_router.scheduling.blocks import BlockPool
from shardline_router.scheduling.sequence import NEVER, BlockTable, Sequence

# In blocks. A snapshot is as large as thousands of tokens' keys and values, and ends a step early.
PROMPT_SNAPSHOT_SPACING = 64
ANSWER_SNAPSHOT_SPACING = 4
SHORTEST_FORK = 2
WINDOW_SPACING = 256
"""In blocks. A pool of windows alone has room for about one window in so many blocks of history."""
END_MARGIN = 2
"""In blocks. The next turn of a chat may tokenize the end of this prompt or answer differently."""


class FullGroup:
    """Full attention: keeps every token, and resumes at any full block. The other kinds override what differs."""

    headroom = 1
    """Blocks that an admission leaves for each running sequence to grow into."""

    def __init__(self, index: int, spec: pb.CacheGroup, pool: BlockPool, capacity: ShardCapacity) -> None:
        self.index, self.spec, self.pool, self.capacity = index, spec, pool, capacity
        self._tag = bytes([index])

    def hash_of(self, sequence: Sequence, block: int) -> bytes:
        """Groups may share a pool, so each tags the block's hash with its index."""
        return self._tag + sequence.hashes[block]

    def can_share(self, sequence: Sequence) -> bool:
        """Whether this sequence can use the prefix cache."""
        return not self.spec.private

    def longest_prefix(self, sequence: Sequence, limit: int, stored: Container[bytes] = ()) -> int:
        """The longest prefix, up to `limit`, from which the sequence could go on."""
        for block in range(limit):
            if not self._has(sequence, block, stored):
                return block
        return limit

    def hashes_to_resume(self, sequence: Sequence, prefix: int) -> list[bytes]:
        """The blocks that going on after `prefix` reads."""
        first = self._first_needed(prefix * self.capacity.block_size)
        return [self.hash_of(sequence, block) for block in range(first, prefix)]

    def find(self, sequence: Sequence, prefix: int) -> BlockTable:
        """A block table that resumes after `prefix`. The caller takes references to its `cached` blocks."""
        cached = self.pool.match(self.hashes_to_resume(sequence, prefix))
        return BlockTable(cached=cached, blocks=list(cached), first=prefix - len(cached))

    def inherit(self, parent: Sequence) -> BlockTable:
        """As `find`, but the table resumes exactly where `parent` ended."""
        if self.spec.private:
            return BlockTable()
        table = parent.tables[self.index]
        full = parent.computed // self.capacity.block_size - table.first
        cached = table.blocks[: self.capacity.blocks_for(parent.computed) - table.first]
        return BlockTable(cached=cached, blocks=cached[:full], borrowed=cached[full:], first=table.first)

    def blocks_to_admit(self, sequence: Sequence, table: BlockTable) -> int:
        """The most blocks that computing the known tokens adds to the table."""
        return self.capacity.most_blocks(self.spec, len(sequence.token_ids)) - len(table.blocks)

    def blocks_missing(self, sequence: Sequence, table: BlockTable, rows: int) -> int:
        """The blocks to add for the first `rows` rows. A prompt takes all its blocks at once, so it can finish."""
        return self.capacity.blocks_for(max(rows, len(sequence.token_ids))) - table.end

    def allocated_rows(self, table: BlockTable) -> int:
        return table.end * self.capacity.block_size

    def publish(self, sequence: Sequence, table: BlockTable, prefix: int) -> None:
        for block in range(sequence.published, prefix):
            self.pool.publish(table.blocks[block - table.first], self.hash_of(sequence, block))

    def is_worth_saving(self, sequence: Sequence, block: int) -> bool:
        """Whether to offload this block."""
        return True

    def trim(self, sequence: Sequence, table: BlockTable) -> None:
        """Free the blocks that no row from `computed` on will read. Rows in flight start there or later."""
        count = self._first_needed(sequence.computed) - table.first
        if count > 0:
            self.pool.free(table.blocks[:count])
            del table.blocks[:count]
            table.first += count

    def close(self, table: BlockTable) -> None:
        self.pool.free([*table.blocks, *table.borrowed])

    def _has(self, sequence: Sequence, block: int, stored: Container[bytes]) -> bool:
        digest = self.hash_of(sequence, block)
        return digest in self.pool or digest in stored

    def _first_needed(self, position: int) -> int:
        """The first block that the row at `position` reads."""
        return 0


class WindowGroup(FullGroup):
    """Sliding-window attention: allocates grant by grant, and resumes wherever a whole window is cached."""

    def longest_prefix(self, sequence: Sequence, limit: int, stored: Container[bytes] = ()) -> int:
        prefix = limit
        for block in reversed(range(limit)):
            if block < self._first_needed(prefix * self.capacity.block_size):
                break
            if not self._has(sequence, block, stored):
                prefix = block
        return prefix

    def blocks_missing(self, sequence: Sequence, table: BlockTable, rows: int) -> int:
        return self.capacity.blocks_for(rows) - table.end

    def _first_needed(self, position: int) -> int:
        return max(position + 1 - self.spec.window, 0) // self.capacity.block_size


class ScarceWindowGroup(WindowGroup):
    """A window whose pool is too small for the whole history, since its layers have a shape of their own.

    If its blocks were all equal, one long prompt would evict the windows of all others, and so make their cached
    history useless. So all but the windows before likely resume points are evicted first.
    """

    def is_worth_saving(self, sequence: Sequence, block: int) -> bool:
        """A window can be many times larger than the history beside it. Prompts most often part near their start."""
        return block < WINDOW_SPACING or self._is_likely_resumed(sequence, block)

    def _is_likely_resumed(self, sequence: Sequence, block: int) -> bool:
        size = self.capacity.block_size
        prefixes = [_next_multiple(block, WINDOW_SPACING), sequence.resumed, sequence.fork // size]
        ends = [sequence.prompt_length // size]
        if not sequence.tables:  # It has been released.
            ends.append(sequence.published)
        for end in ends:
            prefixes += range(end - END_MARGIN, end + 1)
        return any(self._first_needed(prefix * size) <= block < prefix for prefix in prefixes)

    def trim(self, sequence: Sequence, table: BlockTable) -> None:
        old_first = table.first
        super().trim(sequence, table)
        # Lag behind the window, since the answer may end at any token. Blocks before `resumed` belong to others.
        lag = END_MARGIN + 1
        for block in range(max(old_first - lag, sequence.resumed), min(table.first - lag, len(sequence.hashes))):
            if not self._is_likely_resumed(sequence, block):
                self.pool.demote(self.hash_of(sequence, block))


class SourceGroup(FullGroup):
    """Cross-attention: holds the keys and values of an encoder's output, all allocated with the first grant."""

    headroom = 0

    def can_share(self, sequence: Sequence) -> bool:
        # A decoder's keys depend on the source, which hardly any two requests share.
        return not sequence.source_length

    def longest_prefix(self, sequence: Sequence, limit: int, stored: Container[bytes] = ()) -> int:
        return limit

    def hashes_to_resume(self, sequence: Sequence, prefix: int) -> list[bytes]:
        return []

    def find(self, sequence: Sequence, prefix: int) -> BlockTable:
        return BlockTable()

    def inherit(self, parent: Sequence) -> BlockTable:
        blocks = parent.tables[self.index].blocks
        return BlockTable(cached=list(blocks), blocks=list(blocks))

    def blocks_to_admit(self, sequence: Sequence, table: BlockTable) -> int:
        return self.capacity.blocks_for(sequence.source_length) - table.end

    def blocks_missing(self, sequence: Sequence, table: BlockTable, rows: int) -> int:
        return self.blocks_to_admit(sequence, table)

    def allocated_rows(self, table: BlockTable) -> int:
        return NEVER

    def publish(self, sequence: Sequence, table: BlockTable, prefix: int) -> None:
        pass


class StateGroup(FullGroup):
    """Recurrent layers: keeps one state, and resumes only where a snapshot of one was taken."""

    headroom = 0

    def longest_prefix(self, sequence: Sequence, limit: int, stored: Container[bytes] = ()) -> int:
        snapshots = (prefix for prefix in range(limit, 0, -1) if self._has(sequence, prefix - 1, stored))
        return next(snapshots, 0)

    def hashes_to_resume(self, sequence: Sequence, prefix: int) -> list[bytes]:
        if not prefix:
            return []
        return [self.hash_of(sequence, prefix - 1)]

    def find(self, sequence: Sequence, prefix: int) -> BlockTable:
        return BlockTable(cached=self.pool.match(self.hashes_to_resume(sequence, prefix)))

    def inherit(self, parent: Sequence) -> BlockTable:
        return BlockTable(cached=list(parent.tables[self.index].blocks))  # Its state serves as a snapshot.

    def blocks_to_admit(self, sequence: Sequence, table: BlockTable) -> int:
        return 1

    def blocks_missing(self, sequence: Sequence, table: BlockTable, rows: int) -> int:
        return 1 - table.end

    def allocated_rows(self, table: BlockTable) -> int:
        return NEVER

    def publish(self, sequence: Sequence, table: BlockTable, prefix: int) -> None:
        while table.snapshots and table.snapshots[0].length <= sequence.computed:
            snapshot = table.snapshots.popleft()
            blocks = snapshot.length // self.capacity.block_size
            digest = self.hash_of(sequence, blocks - 1)
            self.pool.publish(snapshot.block, digest)
            self.pool.free([snapshot.block])
            if snapshot.length > sequence.prompt_length:
                # Only the last snapshot of an answer is worth its memory, and we cannot know which will be last.
                self.pool.withdraw(sequence.temporary_snapshot)
                is_permanent = blocks % PROMPT_SNAPSHOT_SPACING == 0
                sequence.temporary_snapshot = b"" if is_permanent else digest

    def trim(self, sequence: Sequence, table: BlockTable) -> None:
        self.pool.free(table.cached)  # The step that admitted the sequence has copied it.
        table.cached.clear()

    def close(self, table: BlockTable) -> None:
        self.pool.free([*table.cached, *table.blocks, *(snapshot.block for snapshot in table.snapshots)])

    def next_snapshot(self, sequence: Sequence, after: int) -> int:
        """The first length past `after` that a later request is likely to come back to."""
        size = self.capacity.block_size
        # The next turn of a chat may tokenize the end of this prompt differently.
        near_end = (sequence.prompt_length - max(size // 2, 1)) // size * size
        lengths = [
            sequence.fork,
            near_end,
            _next_multiple(after, PROMPT_SNAPSHOT_SPACING * size),
            _next_multiple(max(after, len(sequence.token_ids)), ANSWER_SNAPSHOT_SPACING * size),
        ]
        length = min(length for length in lengths if length > after)
        if sequence.span_around(length):
            return self.next_snapshot(sequence, length)
        return length

    def write_snapshots(self, sequence: Sequence, grant: pb.Grant) -> None:
        """Request the snapshots that the sequence's horizon has reached, while there are blocks to spare."""
        table = sequence.tables[self.index]
        while sequence.next_snapshot <= sequence.horizon:
            if self.pool.available:
                (block,) = self.pool.allocate(1)
                table.snapshots.append(pb.Snapshot(length=sequence.next_snapshot, block=block))
                grant.snapshots.append(table.snapshots[-1])
            sequence.next_snapshot = self.next_snapshot(sequence, sequence.next_snapshot)


def longest_prefix(groups: list[FullGroup], sequence: Sequence, limit: int, stored: Container[bytes] = ()) -> int:
    """Each group may shorten the prefix to a length that another cannot resume, so repeat until all agree."""
    while True:
        prefix = limit
        for group in groups:
            prefix = group.longest_prefix(sequence, prefix, stored)
        prefix = before_spans(sequence, prefix, groups[0].capacity.block_size)
        if prefix == limit:
            return prefix
        limit = prefix


def before_spans(sequence: Sequence, prefix: int, block_size: int) -> int:
    """The longest prefix, up to `prefix`, that does not end within a span."""
    while True:
        span = sequence.span_around(prefix * block_size)
        if span is None:
            return prefix
        prefix = span.start // block_size


def _next_multiple(after: int, spacing: int) -> int:
    return (after // spacing + 1) * spacing


GROUPS: dict[int, type[FullGroup]] = {
    pb.CACHE_KIND_FULL: FullGroup,
    pb.CACHE_KIND_WINDOW: WindowGroup,
    pb.CACHE_KIND_SOURCE: SourceGroup,
    pb.CACHE_KIND_STATE: StateGroup,
}


def policy_of(spec: pb.CacheGroup, capacity: ShardCapacity) -> type[FullGroup]:
    """The first pool, and any with full attention, can hold every token that the cache has room for."""
    large_pools = {0, *(group.pool for group in capacity.groups if group.kind == pb.CACHE_KIND_FULL)}
    if spec.kind == pb.CACHE_KIND_WINDOW and spec.pool not in large_pools:
        return ScarceWindowGroup
    return GROUPS[spec.kind]
