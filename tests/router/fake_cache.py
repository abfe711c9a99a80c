"""The fake shard's cache. A slot or a state holds a digest of all that it depends on, and every read is checked."""

import math

from shardline_proto.v1 import generate_pb2 as pb


def splits_a_span(admit, length):
    return any(span.start < length < span.start + span.length for span in admit.spans)


class FakeCache:
    def __init__(self, info):
        self.size = info.block_size
        self.groups = list(info.cache_groups)
        self.pools = list(info.pool_blocks)
        self.held = {}
        """By pool, block and offset: the group that wrote there last, and the digest."""
        self.snapshots_taken = 0

    def open(self, sequence):
        admit = sequence.admit
        assert admit.parent_id or admit.cached_length % self.size == 0
        cached = {each.group: each.ids for each in admit.cached_blocks}
        for index, group in enumerate(self.groups):
            blocks = list(cached.get(index, ()))
            absent = math.ceil(admit.cached_length / self.size) - len(blocks)
            if group.kind == pb.CACHE_KIND_FULL:
                assert absent == 0
            elif group.kind == pb.CACHE_KIND_WINDOW:
                blocks = [None] * absent + blocks
            elif group.kind == pb.CACHE_KIND_STATE:
                assert len(blocks) == bool(admit.cached_length)
            sequence.tables[index] = blocks

    def extend(self, sequence, grant, checking):
        new = {each.group: each.ids for each in grant.new_blocks}
        for index, group in enumerate(self.groups):
            table, blocks = sequence.tables[index], new.get(index, ())
            assert all(block < self.pools[group.pool] for block in blocks)
            if group.kind == pb.CACHE_KIND_STATE and blocks and table:
                self.held[group.pool, blocks[0], 0] = self.held.get((group.pool, table.pop(), 0))
            elif blocks and self._ends_in_parents_block(sequence, table):
                borrowed = table.pop()
                for offset in range(self.size):
                    self.held[group.pool, blocks[0], offset] = self.held.get((group.pool, borrowed, offset))
            elif checking:
                # Its last owner may not read it any more, even before this one has written to it.
                self.held |= {(group.pool, block, offset): None for block in blocks for offset in range(self.size)}
            table += blocks
            if group.kind == pb.CACHE_KIND_STATE:
                assert len(table) == 1
            elif group.kind != pb.CACHE_KIND_SOURCE:
                assert 0 < grant.max_rows <= len(table) * self.size - sequence.computed
        sequence.has_blocks = True
        for snapshot in grant.snapshots:
            assert snapshot.length > sequence.computed and not splits_a_span(sequence.admit, snapshot.length)
            sequence.snapshots.append(snapshot)

    def _ends_in_parents_block(self, sequence, table):
        """Before its first grant, a child's table may end in a block that is partly filled."""
        return table and sequence.computed % self.size and not sequence.has_blocks

    def discard(self, blocks):
        pool = self.groups[blocks.group].pool
        self.held |= {(pool, block, offset): None for block in blocks.ids for offset in range(self.size)}

    def take_snapshot(self, sequence):
        index, group = next(each for each in enumerate(self.groups) if each[1].kind == pb.CACHE_KIND_STATE)
        own = self.held.get((group.pool, sequence.tables[index][0], 0))
        self.held[group.pool, sequence.snapshots.pop(0).block, 0] = own
        self.snapshots_taken += 1

    def check(self, sequence, start, stop):
        """Write the rows from `start` to `stop`, with rubbish for rejected drafts, and read all that they attend to."""
        admit, states, computed = sequence.admit, sequence.states, sequence.computed
        source = tuple(admit.source_ids)
        images = {image.start: image.data for image in admit.media}
        for position in range(len(states), computed):
            before = states[-1] if states else hash((admit.adapter_slot, source))
            states.append(hash((before, sequence.token_ids[position], images.get(position))))

        for index, group in enumerate(self.groups):
            table = sequence.tables[index]
            if group.kind == pb.CACHE_KIND_STATE:
                if start:
                    assert self.held.get((group.pool, table[0], 0)) == (index, states[start - 1]), "a state is stale"
                if computed:
                    self.held[group.pool, table[0], 0] = (index, states[computed - 1])
            elif group.kind == pb.CACHE_KIND_SOURCE:
                slots = {self._slot(group, table, at): (index, hash((source, at))) for at in range(len(source))}
                if not sequence.encoded:
                    self.held |= slots
                assert all(self.held[slot] == state for slot, state in slots.items()), "a source was overwritten"
            else:
                for position in range(start, stop):
                    self.held[self._slot(group, table, position)] = (
                        index,
                        states[position] if position < computed else -1,
                    )
                first = max(start + 1 - group.window, 0) if group.kind == pb.CACHE_KIND_WINDOW else 0
                read = [self.held.get(self._slot(group, table, position)) for position in range(first, computed)]
                expected = [(index, state) for state in states[first:computed]]
                assert read == expected, "a sequence read a slot that holds something else"
        sequence.encoded = True

    def _slot(self, group, table, position):
        return group.pool, table[position // self.size], position % self.size
