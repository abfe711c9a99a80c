"""The memory of every cache group, and each sequence's tables of blocks in it."""

from array import array
from collections.abc import Sequence as Listed
from itertools import groupby
from typing import Any

import torch

from shardline_proto.v1 import generate_pb2 as pb
from shardline_shard.execution.pools import Pool
from shardline_shard.execution.sequence import Sequence
from shardline_shard.layers.cache import CacheKind, CacheSpec, LayerCache
from shardline_shard.ops.interface import Ops


class Cache:
    def __init__(self, pools: Listed[Pool], sizes: Listed[int], ops: Ops, dtype: torch.dtype) -> None:
        self.pools, self.sizes = pools, sizes
        self.groups: list[pb.CacheGroup] = []
        self.layers: dict[CacheSpec, LayerCache] = {}
        self.block_bytes = [pool.block_bytes(ops, dtype) for pool in pools]
        self._ops, self._block_size = ops, ops.block_size
        self._columns: list[list[Any]] = []
        for number, (pool, size) in enumerate(zip(pools, sizes, strict=True)):
            # One more block, which the router does not know, takes what padding rows write.
            memory = {column: spec.allocate(ops, size + 1, dtype) for column, spec in pool.columns().items()}
            self._columns.append([column for column in memory.values() if column is not None])
            for group in pool.groups:
                for column, spec in group.columns():
                    self.layers[spec] = LayerCache(memory[column], len(self.groups))
                private = any(spec.private for spec in group.specs)
                kind = f"CACHE_KIND_{group.kind.name}"
                self.groups.append(pb.CacheGroup(kind=kind, pool=number, window=group.window, private=private))
        self._states = [layer for spec, layer in self.layers.items() if spec.kind == CacheKind.STATE]

    def scratch_block(self, group: int) -> int:
        return self.sizes[self.groups[group].pool]

    def open(self, sequence: Sequence) -> None:
        """Give a sequence the tables that it is admitted with."""
        admit = sequence.admit
        cached = {0: admit.cached_blocks} | {blocks.group: blocks.ids for blocks in admit.other_cached_blocks}
        sequence.tables = []
        for index, group in enumerate(self.groups):
            blocks = array("i", cached.get(index, ()))
            if group.kind == pb.CACHE_KIND_SOURCE:
                blocks = array("i", admit.source_blocks)
            elif group.kind == pb.CACHE_KIND_WINDOW:
                behind = admit.cached_length // self._block_size - len(blocks)
                blocks = array("i", [self.scratch_block(index)]) * behind + blocks
            sequence.tables.append(blocks)

    def extend(self, sequence: Sequence, grant: pb.Grant) -> None:
        if blocks := grant.new_blocks:
            sequence.tables[0].extend(blocks)
        if len(self.groups) == 1:
            return
        for other in grant.other_new_blocks:
            if other.group >= len(self.groups):
                continue  # a speculator's, on a rank that has none
            table = sequence.tables[other.group]
            if self.groups[other.group].kind == pb.CACHE_KIND_STATE and table:
                self._copy_state(table.pop(), other.ids[0])
            table.extend(other.ids)
        sequence.snapshots.extend((snapshot.length, snapshot.block) for snapshot in grant.snapshots)

    def take_snapshot(self, sequence: Sequence) -> None:
        """Take the sequence's next one, whose length it has just reached."""
        _, block = sequence.snapshots.popleft()
        self._copy_state(sequence.tables[self._states[0].group][0], block)

    def discard(self, blocks: pb.Blocks) -> None:
        if blocks.group >= len(self.groups):
            return
        # Neighbours go together, since a block may be less than a page of a column.
        for _, run in groupby(enumerate(sorted(blocks.ids)), key=lambda pair: pair[1] - pair[0]):
            ids = [block for _, block in run]
            for column in self._columns[self.groups[blocks.group].pool]:
                self._ops.discard(column, range(ids[0], ids[-1] + 1))

    def _copy_state(self, source: int, target: int) -> None:
        for layer in self._states:
            layer.memory[target] = layer.memory[source]
