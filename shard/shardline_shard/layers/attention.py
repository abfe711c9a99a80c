"""Attention over a sequence's own tokens, and over its source."""

from dataclasses import dataclass, replace

from torch import Tensor

from shardline_shard.layers.batch import Batch, Outputs
from shardline_shard.layers.cache import CacheSpec, LayerCache
from shardline_shard.layers.linear import Linear
from shardline_shard.ops.interface import Heads, Norm, Ops, Rotation, Scores
from shardline_shard.parallel import Group

NO_ROTATION = Rotation()


@dataclass(frozen=True, slots=True)
class Attention:
    """A `Mixer` in two halves, since every row stores its key and value but not every row needs an answer."""

    ops: Ops
    group: Group
    qkv: Linear
    out: Linear
    heads: Heads
    scores: Scores
    rotation: Rotation
    cache_spec: CacheSpec

    def __call__(self, x: Tensor, batch: Batch, cache: LayerCache, outputs: Outputs | None) -> Tensor:
        queries = self.store(x, batch, cache)
        if outputs is None:
            return self.attend(queries, batch, cache, None)
        if len(outputs.rows) == 0:
            return x[:0]
        return self.attend(outputs.select(queries), batch, cache, outputs)

    def store(self, x: Tensor, batch: Batch, cache: LayerCache) -> Tensor:
        """Write the rows' keys and values to the cache, and return their queries."""
        qkv, slots = self.qkv(x, batch.adapters), batch.slots[cache.group]
        return self.ops.rotate_and_store(qkv, batch.positions, slots, self.heads, self.rotation, cache.memory)

    def attend(self, queries: Tensor, batch: Batch, cache: LayerCache, outputs: Outputs | None) -> Tensor:
        layout = batch.layout_of(cache.group, outputs)
        mixed = self.ops.attend(queries, self.heads, self.scores, layout, cache.memory)
        return self.group.all_reduce(self.out(mixed, batch.adapters_of(outputs)))


@dataclass(frozen=True, slots=True)
class CrossAttention:
    """A `Mixer` over a sequence's source, whose keys and values an encoder has stored."""

    norm: Norm
    query: Linear
    source: Attention
    """Its `qkv` makes keys and values only."""

    @property
    def cache_spec(self) -> CacheSpec:
        return self.source.cache_spec

    def store(self, encoded: Tensor, batch: Batch, cache: LayerCache) -> None:
        replace(self.source, heads=replace(self.source.heads, query=0)).store(encoded, batch, cache)

    def __call__(self, x: Tensor, batch: Batch, cache: LayerCache, outputs: Outputs | None) -> Tensor:
        """`x` has the rows of `outputs` only."""
        return self.source.attend(self.query(x, batch.adapters_of(outputs)), batch, cache, outputs)
