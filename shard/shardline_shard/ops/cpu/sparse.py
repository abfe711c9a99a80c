"""`SparseOps` on the C++ kernels."""

from collections.abc import Sequence

from torch import Tensor, int32

from shardline_shard.ops.cpu.calls import KernelCalls, expect
from shardline_shard.ops.cpu.fields import Record
from shardline_shard.ops.cpu.native import TYPES
from shardline_shard.ops.interface import Heads, Norm
from shardline_shard.ops.sparse import Entries, KeyPooling, KeySet, Rope


class CpuSparse(KernelCalls):
    def rotate(self, x: Tensor, positions: Tensor, width: int, rope: Rope, norm: Norm | None = None) -> Tensor:
        rows, heads, pairs = len(positions), x.shape[1] // width, rope.table.shape[1] // 2
        expect(x, rows, heads * width)
        if not 0 <= rope.start <= width - 2 * pairs:
            raise ValueError(f"{pairs} pairs from column {rope.start} on do not fit in a head of {width}")
        out = self._result(rows, heads * width)
        self._call(
            "Rotate", rows=rows, heads=heads, width=width, out=out, x=x, norm=self._norm(norm, width),
            positions=positions, table=rope.table, pairs=pairs, start=rope.start, interleaved=rope.interleaved,
            inverse=rope.inverse, lag=rope.lag,
        )  # fmt: skip
        return out

    def store_entries(self, x: Tensor, entries: Entries) -> None:
        self._call("StoreEntries", rows=len(x), x=x, entries=self._entries(entries, x.shape[1]))

    def pool_entries(self, recent: Entries, pooling: KeyPooling, rows: int) -> Tensor:
        if pooling.bias is not None:
            expect(pooling.bias, pooling.stride, pooling.values)
        out = self._result(rows, pooling.width)
        self._call(
            "PoolEntries", rows=rows, width=pooling.width, stride=pooling.stride, overlaps=pooling.overlaps, out=out,
            recent=self._entries(recent, pooling.inputs), bias=pooling.bias,
        )  # fmt: skip
        return out

    def select_entries(
        self, queries: Tensor, weights: Tensor | None, keys: Entries, count: int, most_keys: int
    ) -> Tensor:
        rows, width = len(queries), keys.memory.shape[2]
        heads = queries.shape[1] // width
        expect(queries, rows, heads * width)
        if weights is not None:
            expect(weights, rows, heads)
        chosen = self._result(rows, count).view(int32)
        self._call(
            "SelectEntries", rows=rows, heads=heads, count=count, chosen=chosen, queries=queries, weights=weights,
            keys=self._entries(keys, width),
        )  # fmt: skip
        return chosen

    def attend_entries(
        self, queries: Tensor, heads: Heads, scale: float, key_sets: Sequence[KeySet], sinks: Tensor | None = None
    ) -> Tensor:
        rows = len(queries)
        expect(queries, rows, heads.query * heads.width)
        entry_width = heads.width if heads.latent else 2 * heads.kv * heads.width
        first, second = [self._key_set(each, rows, entry_width) for each in key_sets] + [None] * (2 - len(key_sets))
        out = self._result(rows, heads.query * heads.value_width)
        self._call(
            "AttendEntries", rows=rows, query_heads=heads.query, kv_heads=heads.kv, width=heads.width,
            latent=heads.latent, out=out, queries=queries, scale=scale, sinks=sinks, first=first, second=second,
        )  # fmt: skip
        return out

    def _key_set(self, key_set: KeySet, rows: int, width: int) -> Record:
        count = 0
        if key_set.chosen is not None:
            count = key_set.chosen.shape[1]
            expect(key_set.chosen, rows, count)
        entries = self._entries(key_set.entries, width)
        return self.kernels.record(
            "KeySet", entries=entries, window=key_set.window, chosen=key_set.chosen, count=count, run=key_set.run
        )

    def _entries(self, entries: Entries, width: int) -> Record:
        memory, layout = entries.memory, entries.layout
        expect(memory, *memory.shape[:2], width)
        return self.kernels.record(
            "Entries", type=TYPES[memory.dtype], data=memory, block_step=memory.stride(0), entry_step=memory.stride(1),
            width=width, stride=entries.stride, sequences=len(layout.lengths), row_starts=layout.row_starts,
            lengths=layout.lengths, block_starts=layout.block_starts, blocks=layout.blocks,
        )  # fmt: skip
