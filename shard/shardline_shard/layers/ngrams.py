"""Qwen4's per-layer embedding (PLE): embeddings of hashed n-grams, which are added to every residual stream."""

from dataclasses import dataclass

import torch
from torch import Tensor

from shardline_shard.layers.batch import Batch
from shardline_shard.layers.cache import LayerCache, LayerCaches
from shardline_shard.layers.linear import Linear
from shardline_shard.layers.lookups import Lookup, TokenRecords
from shardline_shard.layers.recurrent import RecurrentState
from shardline_shard.ops.interface import Norm, Ops
from shardline_shard.ops.recurrence import Convolution
from shardline_shard.weights.mapped import MappedTable


@dataclass(frozen=True, slots=True)
class NgramHash:
    """Each n from 2 on has equally many heads. A head has its own range of the table's rows. All are int64."""

    multipliers: Tensor
    """One for each token of the longest n-gram, the latest first."""
    sizes: Tensor
    offsets: Tensor
    eos: int
    """An n-gram does not reach back past this token. It also stands for the tokens that are missing."""

    def __call__(self, tokens: Tensor) -> Tensor:
        """Map `[rows, longest n]`, the latest token first and -1 for none, to the table's rows: `[rows, heads]`."""
        mixed, hashes = tokens[:, 0] * self.multipliers[0], []
        cut_off = torch.zeros_like(mixed, dtype=torch.bool)
        for distance in range(1, len(self.multipliers)):
            earlier = tokens[:, distance]
            cut_off |= (earlier < 0) | (earlier == self.eos)
            mixed = mixed ^ earlier.masked_fill(cut_off, self.eos) * self.multipliers[distance]
            hashes.append(mixed)
        by_head = torch.stack(hashes, dim=1).repeat_interleave(len(self.sizes) // len(hashes), dim=1)
        return by_head % self.sizes + self.offsets


class NgramEmbedding(Lookup):
    """The table is on the host, so on a GPU each step waits here for its tokens."""

    def __init__(self, ops: Ops, hashing: NgramHash, table: MappedTable) -> None:
        super().__init__(ops, TokenRecords(1), len(hashing.sizes) * table.width, ops.activation_dtype)
        self.hashing, self.table = hashing, table
        self.distances = torch.arange(len(hashing.multipliers), device=ops.device)

    def _look_up(self, batch: Batch, cache: LayerCache) -> Tensor:
        tokens = self.cache_spec.store_and_recall(batch.token_ids[:, None], self.distances, batch, cache)
        ids = self.hashing(tokens[..., 0].cpu().long())
        return self.table.read(ids.flatten()).view(len(ids), -1)


@dataclass(frozen=True, slots=True)
class NgramLayer:
    """Each stream takes as much of the embedding as it matches its key for it. Every rank computes all of it."""

    embedding: NgramEmbedding
    project: Linear
    """Makes `[a key for each stream | value]`."""
    key_norm: Norm
    query_norm: Norm
    convolution_norm: Norm
    convolution: Convolution
    state: RecurrentState
    count: int

    def __call__(self, ops: Ops, streams: Tensor, batch: Batch, cache: LayerCaches) -> Tensor:
        assert batch.states is not None
        count = self.count
        keys, value = self.project(self.embedding.result(batch), batch.adapters).split(streams.shape[1], dim=1)
        keys, queries = ops.norm_streams(keys, self.key_norm, count), ops.norm_streams(streams, self.query_norm, count)
        gated = ops.write_streams(None, value, count, ops.match_streams(queries, keys, count))
        _, _, rings = self.state.split(cache[self.state])
        mixed = ops.convolve(
            ops.norm_streams(gated, self.convolution_norm, count), self.convolution, batch.states, rings
        )
        return ops.add(streams, ops.add(gated, mixed))
