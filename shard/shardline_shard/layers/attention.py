"""Attention over a sequence's own tokens, and over its source."""

from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from shardline_shard.layers.batch import Batch
from shardline_shard.layers.linear import Linear
from shardline_shard.ops.interface import Heads, Layout, Norm, Ops, Rotation, Scores
from shardline_shard.parallel import Group

NO_ROTATION = Rotation()


@dataclass(frozen=True, slots=True)
class Attention:
    """In two halves, since every row stores its key and value but not every row needs an answer."""

    ops: Ops
    group: Group
    qkv: Linear
    out: Linear
    heads: Heads
    scores: Scores
    rotation: Rotation

    def store(self, x: Tensor, batch: Batch, cache: Any) -> Tensor:
        """Write the rows' keys and values to the cache, and return their queries."""
        qkv = self.qkv(x, batch.adapters)
        return self.ops.rotate_and_store(qkv, batch.positions, batch.slots, self.heads, self.rotation, cache)

    def attend(self, queries: Tensor, layout: Layout, adapters: Tensor | None, cache: Any) -> Tensor:
        mixed = self.ops.attend(queries, self.heads, self.scores, layout, cache)
        return self.group.all_reduce(self.out(mixed, adapters))


@dataclass(frozen=True, slots=True)
class CrossAttention:
    """Attention over a sequence's source, whose keys and values are in other blocks of the same cache."""

    norm: Norm
    query: Linear
    source: Attention
    """Its `qkv` makes keys and values only."""

    def store(self, encoded: Tensor, batch: Batch, cache: Any) -> None:
        replace(self.source, heads=replace(self.source.heads, query=0)).store(encoded, batch, cache)

    def __call__(self, x: Tensor, layout: Layout, adapters: Tensor | None, cache: Any) -> Tensor:
        return self.source.attend(self.query(x, adapters), layout, adapters, cache)
