"""Attention over a sequence's own tokens, and over its source."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from shardline_shard.layers.batch import Batch, Outputs
from shardline_shard.layers.cache import CacheSpec, LayerCache
from shardline_shard.layers.linear import Linear
from shardline_shard.ops.interface import Heads, Norm, Ops, Rotation, Scores
from shardline_shard.parallel import Group

NO_ROTATION = Rotation()


def rotation_in(batch: Batch, rotation: Rotation) -> tuple[Tensor, Rotation]:
    """Return the positions to rotate by, and how. Positions of several axes get a table with an entry for each row."""
    embeddings, table = batch.embeddings, rotation.table
    if embeddings is None or embeddings.offsets is None or table is None:
        return batch.positions, rotation
    entries = batch.positions[:, None].repeat(1, table.shape[1]).long()
    entries[embeddings.places] += embeddings.offsets
    rows = torch.arange(len(entries), dtype=torch.int32, device=entries.device)
    return rows, replace(rotation, table=table.gather(0, entries))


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
    both_ways: bool = False
    """Whether a row within one of the batch's spans sees all of it."""
    gate: Linear | None = None
    """The logits of a weight for each column that the heads give."""
    stores: bool = True
    """If not, `qkv` makes only queries, and an earlier layer with the same `cache_spec` has stored the rest."""

    def __call__(self, x: Tensor, batch: Batch, cache: LayerCache, outputs: Outputs | None) -> Tensor:
        queries = self.store(x, batch, cache)
        if outputs is not None:
            if len(outputs.rows) == 0:
                return x[:0]
            x, queries = outputs.select(x), outputs.select(queries)
        gate = None if self.gate is None else self.gate(x, batch.adapters_of(outputs))
        return self.attend(queries, batch, cache, outputs, gate)

    def store(self, x: Tensor, batch: Batch, cache: LayerCache) -> Tensor:
        """Write the rows' keys and values to the cache, and return their queries."""
        qkv, slots = self.qkv(x, batch.adapters), batch.slots[cache.group]
        positions, rotation = rotation_in(batch, self.rotation)
        heads = self.heads if self.stores else replace(self.heads, kv=0)
        return self.ops.rotate_and_store(qkv, positions, slots, heads, rotation, cache.memory)

    def attend(
        self, queries: Tensor, batch: Batch, cache: LayerCache, outputs: Outputs | None, gate: Tensor | None = None
    ) -> Tensor:
        layout = batch.layout_of(cache.group, outputs)
        mixed = self.ops.attend(queries, self.heads, self.scores, layout, cache.memory)
        if self.both_ways and (spans := batch.spans) is not None:
            scores, layout = replace(self.scores, causal=False), spans.layout(layout)
            mixed[spans.rows] = self.ops.attend(queries[spans.rows], self.heads, scores, layout, cache.memory)
        if gate is not None:
            mixed = self.ops.gate(mixed, gate, "sigmoid")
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
