"""The memory of every cache group, and each sequence's block tables."""

from array import array
from collections.abc import Sequence as Listed
from dataclasses import replace
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from shardline_proto.v1 import generate_pb2 as pb
from shardline_shard.execution.pools import Pool
from shardline_shard.execution.sequence import PendingSnapshot, Sequence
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
            # Padding rows write to one extra scratch block, which the router does not know of.
            memory = {column: spec.allocate(ops, size + 1, dtype) for column, spec in pool.columns().items()}
            self._columns.append([column for column in memory.values() if column is not None])
            for group in pool.groups:
                for column, spec in group.columns():
                    self.layers[spec] = LayerCache(memory[column], len(self.groups))
                private = any(spec.private for spec in group.specs)
                kind = f"CACHE_KIND_{group.kind.name}"
                self.groups.append(pb.CacheGroup(kind=kind, pool=number, window=group.window, private=private))
        for spec, layer in self.layers.items():
            self.layers[spec] = replace(layer, companions={each: self.layers[each] for each in spec.companions})
        self._states = [layer for spec, layer in self.layers.items() if spec.kind == CacheKind.STATE]
        kinds = [group.kind for group in self.groups]
        self._state_group = kinds.index(pb.CACHE_KIND_STATE) if pb.CACHE_KIND_STATE in kinds else -1

    def scratch_block(self, group: int) -> int:
        return self.sizes[self.groups[group].pool]

    def open(self, sequence: Sequence) -> None:
        """Give a sequence the block tables that it is admitted with."""
        admit = sequence.admit
        cached = {blocks.group: blocks.ids for blocks in admit.cached_blocks}
        sequence.tables = []
        for index, group in enumerate(self.groups):
            table = array("i", cached.get(index, ()))
            if group.kind == pb.CACHE_KIND_SOURCE:
                sequence.source_blocks.extend(table)
                table = sequence.source_blocks
            elif group.kind != pb.CACHE_KIND_STATE and table and admit.cached_length % self._block_size:
                sequence.borrowed[index] = table.pop()
            if group.kind == pb.CACHE_KIND_WINDOW:
                behind_window = admit.cached_length // self._block_size - len(table)
                table = array("i", [self.scratch_block(index)]) * behind_window + table
            sequence.tables.append(table)

    def extend(self, sequence: Sequence, grant: pb.Grant) -> None:
        """Take in a grant's new blocks and the snapshots that it asks for."""
        if grant.new_blocks:  # Most grants have none, and this test is quicker than an empty loop.
            for blocks in grant.new_blocks:
                self._append(sequence, blocks)
        if self._state_group >= 0 and grant.snapshots:
            sequence.snapshots.extend(PendingSnapshot(each.length, each.block) for each in grant.snapshots)

    def _append(self, sequence: Sequence, blocks: pb.Blocks) -> None:
        group = blocks.group
        if group >= len(self.groups):
            return  # a speculator's, on a rank that has none
        table = sequence.tables[group]
        if group == self._state_group and table:
            self._copy_state(table.pop(), blocks.ids[0])  # from the snapshot that it was admitted with
        if group in sequence.borrowed:
            self._copy_block(group, sequence.borrowed.pop(group), blocks.ids[0])
        table.extend(blocks.ids[:])

    def take_snapshot(self, sequence: Sequence) -> None:
        """Take the sequence's next snapshot, whose length it has just reached."""
        snapshot = sequence.snapshots.popleft()
        self._copy_state(sequence.tables[self._state_group][0], snapshot.block)

    def discard(self, blocks: pb.Blocks) -> None:
        if blocks.group >= len(self.groups):
            return
        # Discard runs of consecutive blocks, since one block of a layer may be smaller than a page.
        for _, run in groupby(enumerate(sorted(blocks.ids)), key=lambda pair: pair[1] - pair[0]):
            ids = [block for _, block in run]
            for column in self._columns[self.groups[blocks.group].pool]:
                self._ops.discard(column, range(ids[0], ids[-1] + 1))

    def _copy_block(self, group: int, source: int, target: int) -> None:
        columns = self._columns[self.groups[group].pool]
        _copy_rows([blocks for column in columns for blocks in self._ops.block_views(column)], source, target)

    def _copy_state(self, source: int, target: int) -> None:
        _copy_rows([layer.memory for layer in self._states], source, target)


def _copy_rows(tensors: list[Tensor], source: int, target: int) -> None:
    """Copy one row to another in each tensor. On a GPU, that is one launch for all layers if they have one dtype."""
    if tensors:
        torch._foreach_copy_([tensor[target] for tensor in tensors], [tensor[source] for tensor in tensors])
