"""Self-attention and cross-attention over the paged KV cache."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from shardline_shard.layers.batch import Batch, Outputs
from shardline_shard.layers.cache import CacheSpec, LayerCache
from shardline_shard.layers.linear import Linear, OutputProjection
from shardline_shard.ops.interface import Heads, Norm, Ops, Rotation, Scores

NO_ROTATION = Rotation()


def rotary_entries(batch: Batch, columns: int) -> Tensor:
    """Return each row's position for each column of the rotary table. They differ only in an image."""
    entries, embeddings = batch.positions[:, None].repeat(1, columns), batch.embeddings
    if embeddings is not None and embeddings.offsets is not None:
        entries[embeddings.places] += embeddings.offsets
    return entries


def rotation_in(batch: Batch, rotation: Rotation) -> tuple[Tensor, Rotation]:
    """Return the indices into the rotary table, and the rotation.

    Multimodal RoPE has a position for each axis. For that, a table is gathered with one entry for each row.
    """
    embeddings, table = batch.embeddings, rotation.table
    if embeddings is None or embeddings.offsets is None or table is None:
        return batch.positions, rotation
    entries = rotary_entries(batch, table.shape[1]).long()
    rows = torch.arange(len(entries), dtype=torch.int32, device=entries.device)
    return rows, replace(rotation, table=table.gather(0, entries))


@dataclass(frozen=True, slots=True)
class Attention:
    """A `Mixer` in two stages, `store` and `attend`: every row stores its key and value, but not all need an output."""

    ops: Ops
    qkv: Linear
    out: OutputProjection
    heads: Heads
    scores: Scores
    rotation: Rotation
    cache_spec: CacheSpec
    both_ways: bool = False
    """Whether attention is bidirectional within each of the batch's spans, such as an image's tokens."""
    gate: Linear | None = None
    """The output gate: the attention output is multiplied by the sigmoid of this projection."""
    stores: bool = True
    """False under KV sharing: `qkv` makes only queries, and an earlier layer with the same `cache_spec` stores."""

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
        if self.both_ways and batch.spans is not None:
            spans = batch.spans
            scores, layout = replace(self.scores, causal=False), spans.layout(layout)
            mixed[spans.rows] = self.ops.attend(queries[spans.rows], self.heads, scores, layout, cache.memory)
        if gate is not None:
            mixed = self.ops.gate(mixed, gate, "sigmoid")
        return self.out(mixed, batch.adapters_of(outputs))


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
