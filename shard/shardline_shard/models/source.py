"""A stack of blocks over a whole source, worked through in pieces: one layer of a few hundred rows at a time."""

from collections.abc import Generator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from shardline_shard.layers.attention import Attention
from shardline_shard.layers.batch import Batch
from shardline_shard.layers.cache import LayerCache
from shardline_shard.layers.linear import indices
from shardline_shard.models.decoder import Block, Input
from shardline_shard.models.interface import Source
from shardline_shard.ops.interface import Cache, Layout, Norm, Ops

PIECE_ROWS = 512


@dataclass(slots=True)
class Piece:
    batch: Batch
    rows_after: int
    x: Tensor
    residual: Tensor


@dataclass(frozen=True, slots=True)
class SourceEncoder:
    ops: Ops
    embed: Input
    blocks: Sequence[Block]
    final_norm: Norm

    def run(self, source: Source, memory: Cache) -> Generator[float, None, list[Piece]]:
        """Yield as an `Encoding` does, and return pieces whose `x` is final. Keys and values pass through `memory`."""
        ops, cache, length = self.ops, LayerCache(memory, 0), len(source.token_ids)
        blocks = indices(ops, source.blocks)
        pieces = [self._piece(source, blocks, start) for start in range(0, length, PIECE_ROWS)]
        # Shares of a row's way through all layers: a quarter of a layer makes its keys, and attention grows with them.
        storing = 0.25 / len(self.blocks)
        attending = (0.75 + length / (4 * len(self.final_norm.weight))) / len(self.blocks)
        next_norms = [*(block.mixer_norm for block in self.blocks[1:]), self.final_norm]
        for block, next_norm in zip(self.blocks, next_norms, strict=True):
            assert isinstance(block.mixer, Attention)
            for piece in pieces:
                piece.x = block.mixer.store(piece.x, piece.batch, cache)
                yield storing * len(piece.x)
            for piece in pieces:
                update = _moved_back(block.mixer, piece.rows_after).attend(piece.x, piece.batch, cache, None)
                piece.x, piece.residual = block.feed_forward(
                    ops, update, piece.residual, piece.batch.adapters, next_norm
                )
                yield attending * len(piece.x)
        return pieces

    def _piece(self, source: Source, blocks: Tensor, start: int) -> Piece:
        ops, length, size = self.ops, len(source.token_ids), self.ops.block_size
        token_ids = source.token_ids[start : start + PIECE_ROWS]
        rows = len(token_ids)
        positions = indices(ops, range(start, start + rows))
        batch = Batch(
            token_ids=indices(ops, token_ids),
            positions=positions,
            layouts=[Layout(indices(ops, [0, rows]), indices(ops, [length]), indices(ops, [0]), blocks, rows)],
            slots=[blocks[positions // size] * size + positions % size],
            adapters=indices(ops, [source.adapter_slot] * rows) if source.adapter_slot else None,
        )
        residual = self.embed(ops, batch)
        return Piece(batch, length - start - rows, ops.norm(residual, self.blocks[0].mixer_norm), residual)


def _moved_back(attention: Attention, rows_after: int) -> Attention:
    """A `Layout` takes its rows for the sequence's last. For earlier ones, every key is `rows_after` further on."""
    bias = attention.scores.distance_bias
    if bias is None or not rows_after:
        return attention
    reach = bias.shape[1] // 2
    distances = torch.arange(-reach - rows_after, reach + rows_after + 1, device=bias.device) + rows_after
    moved = bias[:, distances.clamp(-reach, reach) + reach].contiguous()
    return replace(attention, scores=replace(attention.scores, distance_bias=moved))
