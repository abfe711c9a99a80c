"""Qwen sparse attention (QSA): grouped-query attention over the runs of tokens that an indexer chooses."""

from dataclasses import dataclass

from torch import Tensor

from shardline_shard.layers.attention import Attention, rotation_in
from shardline_shard.layers.batch import Batch, Outputs
from shardline_shard.layers.cache import LayerCache
from shardline_shard.layers.linear import Linear
from shardline_shard.layers.sparse import EntryCache, PooledKeys, columns_of
from shardline_shard.ops.interface import Norm
from shardline_shard.ops.sparse import KeySet, Rope


@dataclass(frozen=True, slots=True)
class RunIndexer:
    """Has one key for each run. Every rank runs all its heads, and so makes the same choice."""

    project: Linear
    """Makes `[queries | key]`."""
    query_norm: Norm
    keys: PooledKeys
    count: int
    """How many runs a row chooses."""
    max_tokens: int


@dataclass(frozen=True, slots=True)
class SparseRunAttention:
    dense: Attention
    """Gives the weights and settings, and is not called."""
    indexer: RunIndexer
    cache_spec: EntryCache
    """Holds `[keys | values]`. Its companions are the indexer's caches."""

    def __call__(self, x: Tensor, batch: Batch, cache: LayerCache, outputs: Outputs | None) -> Tensor:
        dense, ops, heads, indexer = self.dense, self.dense.ops, self.dense.heads, self.indexer
        positions, rotation = rotation_in(batch, dense.rotation)
        assert rotation.table is not None and dense.gate is not None
        rope, pooling = Rope(rotation.table), indexer.keys.pooling

        kv_width = heads.kv * heads.width
        queries, keys, values = dense.qkv(x, batch.adapters).tensor_split([-2 * kv_width, -kv_width], dim=1)
        entries = self.cache_spec.entries(ops, batch, cache)
        keys = ops.rotate(keys, positions, heads.width, rope, rotation.key_norm)
        ops.store_entries(keys, columns_of(entries, slice(None, kv_width)))
        ops.store_entries(values, columns_of(entries, slice(kv_width, None)))
        index_queries, index_keys = indexer.project(x, batch.adapters).tensor_split([-pooling.width], dim=1)
        indexer.keys.store(index_keys, batch, cache.companions)
        if outputs is not None:
            if len(outputs.rows) == 0:
                return x[:0]
            x, queries, index_queries, positions = map(outputs.select, (x, queries, index_queries, positions))

        index_queries = ops.rotate(index_queries, positions, pooling.width, rope, indexer.query_norm)
        runs, most_runs = indexer.keys.entries(batch, cache.companions, outputs), indexer.max_tokens // pooling.stride
        chosen = ops.select_entries(index_queries, None, runs, indexer.count, most_runs)
        key_set = KeySet(self.cache_spec.entries(ops, batch, cache, outputs), chosen=chosen, run=pooling.stride)
        queries = ops.rotate(queries, positions, heads.width, rope, rotation.query_norm)
        mixed = ops.attend_entries(queries, heads, dense.scores.scale, [key_set])
        adapters = batch.adapters_of(outputs)
        return dense.out(ops.gate(mixed, dense.gate(x, adapters), "sigmoid"), adapters)
