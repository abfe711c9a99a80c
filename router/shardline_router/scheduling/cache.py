"""The KV cache manager. An allocation or a prefix hit counts only if it succeeds in every cache group."""

import math

from shardline_proto.v1 import generate_pb2 as pb
from shardline_router.core.limits import ShardCapacity
from shardline_router.scheduling.blocks import BlockPool
from shardline_router.scheduling.groups import (
    SHORTEST_FORK,
    FullGroup,
    StateGroup,
    before_spans,
    longest_prefix,
    policy_of,
)
from shardline_router.scheduling.offload import OffloadPolicy
from shardline_router.scheduling.sequence import BlockTable, Sequence

SHORT_PROMPT_TOKENS = 128
"""Prompts up to this length are queued by their length, without a lookup in the prefix cache."""


class CacheManager:
    def __init__(self, capacity: ShardCapacity) -> None:
        self._capacity = capacity
        self.pools = [BlockPool(size) for size in capacity.pool_blocks]
        self._groups = [
            policy_of(spec, capacity)(index, spec, self.pools[spec.pool], capacity)
            for index, spec in enumerate(capacity.groups)
        ]
        self._states = next((group for group in self._groups if isinstance(group, StateGroup)), None)
        self._pending: dict[bytes, Sequence] = {}  # prompt blocks that a running sequence is about to publish
        self.offload = OffloadPolicy(self._groups, capacity)

    def cached_prefix(self, sequence: Sequence) -> int | None:
        """How many blocks it can skip, or None if it is better to wait for one that is being computed."""
        parent = sequence.parent
        if parent is not None and parent.keep:
            return parent.computed // self._capacity.block_size if parent.kept_id else None
        if not self._can_share(sequence):
            return 0
        block_size = self._capacity.block_size
        sequence.hash_blocks(len(sequence.token_ids) // block_size, block_size)
        usable = self._usable_blocks(sequence)
        if usable and sequence.hashes[usable - 1] in self._pending:
            return None
        prefix = longest_prefix(self._groups, sequence, usable)
        if prefix < usable and sequence.hashes[prefix] in self._pending:
            return None
        return prefix

    def awaits_offload(self, sequence: Sequence, prefix: int) -> bool:
        """Whether it must wait while the offload tiers are asked for more than `prefix`, or while that is loaded."""
        if not self.offload.enabled or not self._can_share(sequence) or sequence.kept_parent is not None:
            return False
        return self.offload.look_up(sequence, prefix, self._usable_blocks(sequence))

    def rows_needed(self, sequence: Sequence) -> int:
        """What a waiting sequence has to compute, as far as can be told now."""
        if sequence.kept_parent is not None:
            return len(sequence.token_ids) - sequence.kept_parent.computed
        if len(sequence.token_ids) <= SHORT_PROMPT_TOKENS:
            return len(sequence.token_ids)
        prefix = self.cached_prefix(sequence)
        if prefix is None:
            return 0
        return len(sequence.token_ids) - prefix * self._capacity.block_size

    def can_admit(self, sequence: Sequence, prefix: int, running: int) -> bool:
        """Whether it can compute all its known tokens, and leave each running sequence a block to grow into."""
        needed = [self.offload.reserved(pool) for pool in range(len(self.pools))]
        for group in self._groups:
            table = _first_table(group, sequence, prefix)
            new_blocks = group.blocks_to_admit(sequence, table)
            headroom = running * group.headroom
            pool = group.spec.pool
            needed[pool] += new_blocks + group.pool.count_idle(table.cached) + headroom
            if needed[pool] > group.pool.available:
                return False
        return True

    def admit(self, sequence: Sequence, prefix: int) -> None:
        block_size, first_group = self._capacity.block_size, self._groups[0]
        self.offload.forget(sequence)
        sequence.tables = [_first_table(group, sequence, prefix) for group in self._groups]
        for group, table in zip(self._groups, sequence.tables, strict=True):
            group.pool.share(table.cached)
        sequence.resumed = sequence.published = prefix
        sequence.computed = sequence.horizon = sequence.allocated = prefix * block_size
        if sequence.kept_parent is not None:
            sequence.computed = sequence.horizon = sequence.kept_parent.computed
            sequence.hashes = sequence.kept_parent.hashes[:prefix]
        if not self._can_share(sequence):
            return
        for block in range(prefix, len(sequence.hashes)):
            if first_group.hash_of(sequence, block) not in first_group.pool:
                self._pending.setdefault(sequence.hashes[block], sequence)
        # Note where this prompt diverges from a cached one. Others may too, as after a common system prompt.
        fork = first_group.longest_prefix(sequence, len(sequence.hashes))
        sequence.fork = 0
        if prefix + SHORTEST_FORK <= fork < len(sequence.hashes):
            sequence.fork = fork * block_size
        if self._states is not None:
            sequence.next_snapshot = self._states.next_snapshot(sequence, sequence.computed)

    def grow(self, sequence: Sequence, rows: int, running: int = 0) -> bool:
        """Allocate blocks for its first `rows` rows, if that leaves a block each for `running` sequences."""
        needed = [0] * len(self.pools)
        allocations = []
        for group, table in zip(self._groups, sequence.tables, strict=True):
            count = group.blocks_missing(sequence, table, rows)
            if count > 0:
                pool = group.spec.pool
                needed[pool] += count + running * group.headroom
                if needed[pool] > group.pool.available:
                    return False
                allocations.append((group.pool, table, count))
        for block_pool, table, count in allocations:
            blocks = block_pool.allocate(count)
            table.blocks += blocks
            table.new += blocks
            sequence.has_new_blocks = True
        tables = zip(self._groups, sequence.tables, strict=True)
        sequence.allocated = min(group.allocated_rows(table) for group, table in tables)
        return True

    def advance(self, sequence: Sequence) -> None:
        """Add its newly full blocks to the prefix cache, and free those that it no longer needs."""
        block_size = self._capacity.block_size
        prefix = sequence.computed // block_size
        can_share = self._can_share(sequence)
        if can_share:
            sequence.hash_blocks(prefix, block_size)
            for digest in sequence.hashes[sequence.published : prefix]:
                self._pending.pop(digest, None)
        for group, table in zip(self._groups, sequence.tables, strict=True):
            if can_share:
                group.publish(sequence, table, prefix)
            group.trim(sequence, table)
        if can_share:
            # One block behind, because a prediction head fills a block's last slot only with the next token.
            blocks = range(max(sequence.published - 1, 0), prefix - 1)
            self.offload.keep(sequence, blocks, skipped=sequence.temporary_snapshot)
        sequence.published = prefix

    def release(self, sequence: Sequence) -> None:
        for group, table in zip(self._groups, sequence.tables, strict=True):
            group.close(table)
        sequence.tables = []
        if self._can_share(sequence):
            # Backwards, so that the tiers too drop a prefix from its end.
            self.offload.keep(sequence, reversed(range(sequence.published)))
        for digest in sequence.hashes[sequence.published :]:
            if self._pending.get(digest) is sequence:
                del self._pending[digest]

    def discard(self, wanted_bytes: int) -> list[pb.Blocks]:
        """Give up the same share of every pool's unused blocks, enough for `wanted_bytes` if there are that many."""
        sizes = zip(self.pools, self._capacity.block_bytes, strict=True)
        unused_bytes = sum(pool.unused * block_bytes for pool, block_bytes in sizes)
        if not unused_bytes:
            return []
        share = min(wanted_bytes / unused_bytes, 1)
        group_of_pool = {group.pool: group.index for group in self._groups}  # The protocol names a pool by any group.
        discards = []
        for pool, group_index in group_of_pool.items():
            blocks = pool.discard(math.ceil(share * pool.unused))
            discards.append(pb.Blocks(group=group_index, ids=blocks))
        return discards

    def write_admit(self, sequence: Sequence, admit: pb.Admit) -> None:
        admit.cached_length = sequence.computed
        if sequence.kept_parent is not None:
            admit.parent_id = sequence.kept_parent.kept_id
            for file in admit.media:
                # What the parent has encoded is not read again, so no beam need carry an image or a recording.
                if file.source_length or file.start + file.length <= sequence.computed:
                    file.ClearField("data")
        sequence.parent = None  # After a preemption it has more tokens, and the prefix cache may have more of them.
        for index, table in enumerate(sequence.tables):
            if table.cached:
                admit.cached_blocks.add(group=index, ids=table.cached)

    def write_grant(self, sequence: Sequence, grant: pb.Grant) -> None:
        for index, table in enumerate(sequence.tables):
            if table.new:
                grant.new_blocks.add(group=index, ids=table.new)
                table.new.clear()
        sequence.has_new_blocks = False
        if self._states is not None:
            self._states.write_snapshots(sequence, grant)

    def _usable_blocks(self, sequence: Sequence) -> int:
        """The most blocks that it could skip. A token's logits come from computing the one before it."""
        block_size = self._capacity.block_size
        first_needed = len(sequence.token_ids)
        if sequence.unscored < sequence.prompt_length:
            first_needed = sequence.unscored
        first_needed = min(first_needed, sequence.unrouted + 1)
        return before_spans(sequence, (first_needed - 1) // block_size, block_size)

    def _can_share(self, sequence: Sequence) -> bool:
        if not self._capacity.prefix_caching:
            return False
        return all(group.can_share(sequence) for group in self._groups)


def _first_table(group: FullGroup, sequence: Sequence, prefix: int) -> BlockTable:
    """The blocks that a sequence is admitted with: its parent's, or else those of a cached prefix."""
    if sequence.kept_parent is not None:
        return group.inherit(sequence.kept_parent)
    return group.find(sequence, prefix)
