"""Runs an encoder over a whole source in time slices. Each is one layer, for one chunk of a few hundred rows."""

from collections.abc import Generator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from shardline_shard.layers.attention import Attention
from shardline_shard.layers.batch import Batch
from shardline_shard.layers.cache import LayerCache, LayerCaches
from shardline_shard.layers.linear import indices
from shardline_shard.models.decoder import Block
from shardline_shard.models.interface import Source
from shardline_shard.ops.interface import Layout, Norm, Ops

CHUNK_ROWS = 512


@dataclass(slots=True)
class SourceChunk:
    batch: Batch
    rows_after: int
    """The source's rows that follow this chunk."""
    x: Tensor
    residual: Tensor


@dataclass(frozen=True, slots=True)
class SourceEncoder:
    ops: Ops
    blocks: Sequence[Block]
    final_norm: Norm

    def encode(
        self, source: Source, embeddings: Tensor, decoder: Sequence[Block], cache: LayerCaches
    ) -> Generator[float, None, None]:
        """Yield as an `Encoding` does, and store the keys and values for the cross-attention of `decoder`.

        `embeddings` is the encoder's input, `[source.length, width]`.
        """
        crosses = [block.cross_attention for block in decoder if block.cross_attention is not None]
        blocks = indices(self.ops, source.blocks)
        chunks = [self._chunk(source, embeddings, blocks, start) for start in range(0, source.length, CHUNK_ROWS)]
        # An encoder layer needs its keys and values only while it runs, so all borrow the first decoder layer's.
        yield from self._run_layers(chunks, source.length, LayerCache(cache[crosses[0].cache_spec].memory, 0))
        for chunk in chunks:
            for cross in crosses:
                cross.store(chunk.x, chunk.batch, LayerCache(cache[cross.cache_spec].memory, 0))
            yield len(chunk.x) / 8

    def _run_layers(self, chunks: list[SourceChunk], length: int, cache: LayerCache) -> Generator[float, None, None]:
        """Leave the final hidden states in each chunk's `x`."""
        # Costs for each row, as fractions of a whole forward pass. The QKV projection is about a quarter of a layer,
        # and the cost of attention grows with the source's length.
        store_cost = 0.25 / len(self.blocks)
        attend_cost = (0.75 + length / (4 * len(self.final_norm.weight))) / len(self.blocks)
        next_norms = [*(block.mixer_norm for block in self.blocks[1:]), self.final_norm]
        for block, next_norm in zip(self.blocks, next_norms, strict=True):
            assert isinstance(block.mixer, Attention)
            for chunk in chunks:
                chunk.x = block.mixer.store(chunk.x, chunk.batch, cache)
                yield store_cost * len(chunk.x)
            for chunk in chunks:
                update = _with_shifted_bias(block.mixer, chunk.rows_after).attend(chunk.x, chunk.batch, cache, None)
                chunk.x, chunk.residual = block.feed_forward(
                    self.ops, update, chunk.residual, chunk.batch.adapters, next_norm
                )
                yield attend_cost * len(chunk.x)

    def _chunk(self, source: Source, embeddings: Tensor, blocks: Tensor, start: int) -> SourceChunk:
        ops, length, size = self.ops, source.length, self.ops.block_size
        residual = embeddings[start : start + CHUNK_ROWS]
        rows = len(residual)
        positions = indices(ops, range(start, start + rows))
        batch = Batch(
            token_ids=torch.zeros_like(positions),  # No layer reads them.
            positions=positions,
            layouts=[Layout(indices(ops, [0, rows]), indices(ops, [length]), indices(ops, [0]), blocks, rows)],
            slots=[blocks[positions // size] * size + positions % size],
            adapters=indices(ops, [source.adapter_slot] * rows) if source.adapter_slot else None,
        )
        return SourceChunk(batch, length - start - rows, ops.norm(residual, self.blocks[0].mixer_norm), residual)


def _with_shifted_bias(attention: Attention, rows_after: int) -> Attention:
    """Shift the relative position bias for a chunk that `rows_after` rows follow.

    The kernels assume that a batch's rows are the last of their sequence, so every distance is off by that much.
    """
    bias = attention.scores.distance_bias
    if bias is None or not rows_after:
        return attention
    reach = bias.shape[1] // 2
    distances = torch.arange(-reach - rows_after, reach + rows_after + 1, device=bias.device) + rows_after
    moved = bias[:, distances.clamp(-reach, reach) + reach].contiguous()
    return replace(attention, scores=replace(attention.scores, distance_bias=moved))
