"""DeepSeek sparse attention (DSA): latent attention over the tokens that an indexer chooses."""

from dataclasses import dataclass

from torch import Tensor

from shardline_shard.layers.batch import Batch, Outputs
from shardline_shard.layers.cache import LayerCache
from shardline_shard.layers.latent import LatentAttention, by_head
from shardline_shard.layers.linear import Linear
from shardline_shard.layers.sparse import EntryCache, Indexer, columns_of
from shardline_shard.ops.interface import Norm
from shardline_shard.ops.sparse import KeySet, Rope

LATENTS, INDEX_KEYS = 0, 1
"""The parts of the cache."""


@dataclass(frozen=True, slots=True)
class TokenIndexer:
    """An indexer with one key for each token."""

    key: Linear
    key_norm: Norm
    choose: Indexer


@dataclass(frozen=True, slots=True)
class SparseLatentAttention:
    dense: LatentAttention
    """Gives the weights and settings, and is not called."""
    rope: Rope
    indexer: TokenIndexer | None
    """None if the layer reuses the choice of the last layer that has one."""
    cache_spec: EntryCache

    def __call__(self, x: Tensor, batch: Batch, cache: LayerCache, outputs: Outputs | None) -> Tensor:
        dense, ops, heads = self.dense, self.dense.ops, self.dense.heads
        compressed = dense.compress(x, batch.adapters)
        self._store(x, compressed[:, -heads.width :], batch, cache)
        query_latents, positions = compressed[:, : -heads.width], batch.positions
        if outputs is not None:
            if len(outputs.rows) == 0:
                return x[:0]
            x, query_latents, positions = map(outputs.select, (x, query_latents, positions))
        adapters = batch.adapters_of(outputs)
        assert dense.query is not None
        query_norm, widen = dense.query
        query_latents = ops.norm(query_latents, query_norm)

        if self.indexer is not None:
            index_keys = self.cache_spec.entries(ops, batch, cache, outputs, INDEX_KEYS)
            chosen = self.indexer.choose(x, query_latents, positions, index_keys, adapters)
            batch.chosen_keys[:] = [chosen]
        else:
            (chosen,) = batch.chosen_keys
            if outputs is not None:
                chosen = outputs.select(chosen)

        queries = by_head(dense.into_latent, widen(query_latents, adapters), adapters)
        queries = ops.rotate(queries, positions, heads.width, self.rope)
        latents = KeySet(self.cache_spec.entries(ops, batch, cache, outputs, LATENTS), chosen=chosen)
        mixed = ops.attend_entries(queries, heads, dense.scores.scale, [latents])
        return dense.out(by_head(dense.out_of_latent, mixed, adapters), adapters)

    def _store(self, x: Tensor, keys: Tensor, batch: Batch, cache: LayerCache) -> None:
        ops, heads, latent_norm = self.dense.ops, self.dense.heads, self.dense.rotation.key_norm
        assert latent_norm is not None
        entries = self.cache_spec.entries(ops, batch, cache, part=LATENTS)
        rotary, latent = slice(None, -heads.latent), slice(-heads.latent, None)
        rotated = ops.rotate(keys[:, rotary], batch.positions, heads.width - heads.latent, self.rope)
        ops.store_entries(rotated, columns_of(entries, rotary))
        ops.store_entries(ops.norm(keys[:, latent], latent_norm), columns_of(entries, latent))
        if self.indexer is not None:
            indexer, index_keys = self.indexer, self.indexer.key(x, batch.adapters)
            width = index_keys.shape[1]
            index_keys = ops.rotate(index_keys, batch.positions, width, indexer.choose.rope, indexer.key_norm)
            ops.store_entries(index_keys, self.cache_spec.entries(ops, batch, cache, part=INDEX_KEYS))
