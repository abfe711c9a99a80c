"""The parts of sparse attention: caches of single vectors, pooled keys, and the indexer that chooses among keys."""

from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from shardline_shard.layers.batch import Batch, Outputs
from shardline_shard.layers.cache import CacheKind, CacheSpec, LayerCache, LayerCaches
from shardline_shard.layers.linear import Linear
from shardline_shard.layers.lookups import RunStartAngles
from shardline_shard.ops.interface import Norm, Ops
from shardline_shard.ops.sparse import Entries, KeyPooling, Rope

ALIGNMENT = 16
"""Of a block, in bytes."""


class EntryShape(NamedTuple):
    width: int
    stride: int = 1

    def per_block(self, ops: Ops) -> int:
        return -(-ops.block_size // self.stride)


class EntryCache(CacheSpec):
    """Holds one or more `Entries`. A block has its entries of the first, then those of the next, and so on.

    With a stride longer than a block, every block has room for an entry, and only some use it.
    """

    allows_int8 = False

    def __init__(self, *parts: EntryShape, window: int = 0, exact: bool = False) -> None:
        self.parts, self.window = parts, window
        self.exact = exact
        """Keep the model's type, whatever `--kv-cache-dtype` says."""
        if window:
            self.kind = CacheKind.WINDOW

    @property
    def shape(self) -> Hashable:
        return self.parts, self.exact

    def block_bytes(self, ops: Ops, dtype: torch.dtype) -> int:
        size = self._elements(ops, len(self.parts)) * self._dtype(ops, dtype).itemsize
        return size + -size % ALIGNMENT

    def allocate(self, ops: Ops, blocks: int, dtype: torch.dtype) -> Tensor:
        return ops.allocate_states(blocks, self.block_bytes(ops, dtype) // 4).view(self._dtype(ops, dtype))

    def entries(
        self, ops: Ops, batch: Batch, cache: LayerCache, outputs: Outputs | None = None, part: int = 0
    ) -> Entries:
        """Return one part, as the rows of `outputs` see it, or all rows if None."""
        shape = self.parts[part]
        memory = cache.memory[:, self._elements(ops, part) : self._elements(ops, part + 1)]
        return Entries(memory.unflatten(1, (-1, shape.width)), batch.layout_of(cache.group, outputs), shape.stride)

    def _elements(self, ops: Ops, parts: int) -> int:
        return sum(part.per_block(ops) * part.width for part in self.parts[:parts])

    def _dtype(self, ops: Ops, dtype: torch.dtype) -> torch.dtype:
        return ops.dtype if self.exact else dtype


def columns_of(entries: Entries, columns: slice) -> Entries:
    return replace(entries, memory=entries.memory[..., columns])


class PooledKeys:
    """One key for each run of positions: their vectors pooled, then normed, then rotated as at the run's start.

    The vectors wait in a sliding window, or with `keeps_inputs` stay for good. So a rejected draft needs no undoing,
    and a prefix can end within a run. `run_starts` is for a model with multimodal RoPE.
    """

    def __init__(
        self,
        ops: Ops,
        pooling: KeyPooling,
        norm: Norm,
        rope: Rope,
        run_starts: RunStartAngles | None = None,
        *,
        keeps_inputs: bool = False,
    ) -> None:
        self.ops, self.pooling, self.norm, self.run_starts = ops, pooling, norm, run_starts
        self.rope = replace(rope, lag=pooling.stride - 1)
        self.recent = EntryCache(EntryShape(pooling.inputs), window=0 if keeps_inputs else pooling.reach, exact=True)
        self.pooled = EntryCache(EntryShape(pooling.width, pooling.stride))

    @property
    def cache_specs(self) -> list[CacheSpec]:
        return [self.recent, self.pooled]

    def store(self, vectors: Tensor, batch: Batch, caches: LayerCaches) -> None:
        ops, pooling = self.ops, self.pooling
        recent = self.recent.entries(ops, batch, caches[self.recent])
        ops.store_entries(vectors, recent)
        pooled = ops.pool_entries(recent, pooling, len(vectors))
        positions, rope = batch.positions, self.rope
        if self.run_starts is not None:
            positions = self.run_starts.row_numbers[: len(vectors)]
            rope = replace(rope, table=self.run_starts.result(batch), lag=0)
        keys = ops.rotate(pooled, positions, pooling.width, rope, self.norm)
        ops.store_entries(keys, self.entries(batch, caches))

    def entries(self, batch: Batch, caches: LayerCaches, outputs: Outputs | None = None) -> Entries:
        return self.pooled.entries(self.ops, batch, caches[self.pooled], outputs)


@dataclass(frozen=True, slots=True)
class Indexer:
    """The query side of DeepSeek's lightning indexer. Every rank runs all its heads, and so makes the same choice.

    The makers scale the scores by a positive constant. That changes no choice, so it is left out.
    """

    query: Linear
    weights: Linear
    rope: Rope
    count: int
    """How many keys a row chooses."""
    max_positions: int

    def __call__(
        self, x: Tensor, query_latents: Tensor, positions: Tensor, keys: Entries, adapters: Tensor | None
    ) -> Tensor:
        ops = self.query.ops
        queries = ops.rotate(self.query(query_latents, adapters), positions, keys.memory.shape[2], self.rope)
        most_keys = self.max_positions // keys.stride
        return ops.select_entries(queries, self.weights(x, adapters), keys, self.count, most_keys)
