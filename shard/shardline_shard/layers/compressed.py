"""DeepSeek V4's attention: a sliding window of keys, and beside it pooled keys for the whole history."""

from dataclasses import dataclass, replace

from torch import Tensor

from shardline_shard.layers.batch import Batch, Outputs
from shardline_shard.layers.cache import LayerCache
from shardline_shard.layers.latent import by_head
from shardline_shard.layers.linear import Linear, OutputProjection
from shardline_shard.layers.sparse import EntryCache, Indexer, PooledKeys
from shardline_shard.ops.interface import Heads, Norm, Ops
from shardline_shard.ops.sparse import KeySet, Rope


@dataclass(frozen=True, slots=True)
class Compressor:
    project: Linear
    """Makes the vectors that are pooled."""
    keys: PooledKeys

    def store(self, x: Tensor, batch: Batch, cache: LayerCache) -> None:
        self.keys.store(self.project(x, batch.adapters), batch, cache.companions)


@dataclass(frozen=True, slots=True)
class PooledIndexer:
    """An indexer with pooled keys of its own, one for each of the attention's."""

    compressor: Compressor
    choose: Indexer


@dataclass(frozen=True, slots=True)
class CompressedAttention:
    """All heads share one key, which is also the value. Ranks split the heads, and every rank caches all keys."""

    ops: Ops
    compress: Linear
    """Makes `[query latents | key]`."""
    latent_norm: Norm
    query: Linear
    query_norm: Norm
    key_norm: Norm
    rope: Rope
    heads: Heads
    sinks: Tensor
    compressor: Compressor | None
    """None in a layer with only the window."""
    indexer: PooledIndexer | None
    """None if every pooled key is attended to."""
    group_outputs: Linear
    """A stack: the first half of the output projection, with one matrix for each group of heads."""
    out: OutputProjection
    cache_spec: EntryCache
    """The window. Its companions are the compressors' caches."""

    def __call__(self, x: Tensor, batch: Batch, cache: LayerCache, outputs: Outputs | None) -> Tensor:
        ops, width = self.ops, self.heads.width
        compressed = self.compress(x, batch.adapters)
        self._store(x, compressed[:, -width:], batch, cache)
        query_latents, positions, adapters = compressed[:, :-width], batch.positions, batch.adapters_of(outputs)
        if outputs is not None:
            if len(outputs.rows) == 0:
                return x[:0]
            x, query_latents, positions = map(outputs.select, (x, query_latents, positions))
        query_latents = ops.norm(query_latents, self.latent_norm)

        chosen = None
        if self.indexer is not None:
            index_keys = self.indexer.compressor.keys.entries(batch, cache.companions, outputs)
            chosen = self.indexer.choose(x, query_latents, positions, index_keys, adapters)
        key_sets = [KeySet(self.cache_spec.entries(ops, batch, cache, outputs), window=self.cache_spec.window)]
        if self.compressor is not None:
            key_sets.append(KeySet(self.compressor.keys.entries(batch, cache.companions, outputs), chosen=chosen))

        queries = ops.rotate(self.query(query_latents, adapters), positions, width, self.rope, self.query_norm)
        mixed = ops.attend_entries(queries, self.heads, width**-0.5, key_sets, self.sinks)
        # The values were rotated as keys. Turning the result back leaves only their positions relative to the query.
        mixed = ops.rotate(mixed, positions, width, replace(self.rope, inverse=True))
        return self.out(by_head(self.group_outputs, mixed, adapters), adapters)

    def _store(self, x: Tensor, keys: Tensor, batch: Batch, cache: LayerCache) -> None:
        keys = self.ops.rotate(keys, batch.positions, self.heads.width, self.rope, self.key_norm)
        self.ops.store_entries(keys, self.cache_spec.entries(self.ops, batch, cache))
        if self.compressor is not None:
            self.compressor.store(x, batch, cache)
        if self.indexer is not None:
            self.indexer.compressor.store(x, batch, cache)
