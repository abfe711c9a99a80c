"""The decoder stack for families whose residual is several streams wide."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from torch import Tensor

from shardline_shard.layers.batch import Batch, Outputs
from shardline_shard.layers.cache import CacheSpec, LayerCaches
from shardline_shard.layers.lookups import Lookup
from shardline_shard.layers.moe import Mixture
from shardline_shard.layers.ngrams import NgramLayer
from shardline_shard.layers.streams import Connection
from shardline_shard.layers.vocabulary import VocabParallelEmbedding
from shardline_shard.models.decoder import Block, Decoder, InputEmbedding
from shardline_shard.models.loader import Loader
from shardline_shard.ops.interface import Norm, Ops


@dataclass(frozen=True, slots=True, kw_only=True)
class StreamBlock(Block):
    mixer_connection: Connection
    mlp_connection: Connection
    ngrams: NgramLayer | None = None
    """Runs first."""
    lookups: Sequence[Lookup] = ()
    """Those that its layers read."""

    @property
    def cache_specs(self) -> list[CacheSpec]:
        specs = [self.mixer.cache_spec, *self.mixer.cache_spec.companions, *(each.cache_spec for each in self.lookups)]
        if self.ngrams is not None:
            specs.append(self.ngrams.state)
        return specs

    def run(self, ops: Ops, streams: Tensor, batch: Batch, cache: LayerCaches, outputs: Outputs | None) -> Tensor:
        """Cache every row. Return the streams after this layer for `outputs`, or for all rows if None."""
        assert self.mlp is not None and self.mlp_norm is not None
        if self.ngrams is not None:
            streams = self.ngrams(ops, streams, batch, cache)
        x, weights = self.mixer_connection.read(ops, streams, self.mixer_norm, batch.adapters)
        update = self.mixer(x, batch, cache[self.mixer.cache_spec], outputs)
        if outputs is not None:
            streams, weights, batch = outputs.select(streams), outputs.select(weights), batch.narrowed(outputs)
            if len(streams) == 0:
                return streams
        streams = self.mixer_connection.write(ops, streams, update, weights)

        x, weights = self.mlp_connection.read(ops, streams, self.mlp_norm, batch.adapters)
        if isinstance(self.mlp, Mixture):
            update = self.mlp(x, batch.adapters, token_ids=batch.token_ids)
        else:
            update = self.mlp(x, batch.adapters)
        return self.mlp_connection.write(ops, streams, update, weights)


@dataclass(frozen=True, slots=True)
class StreamOutput:
    """Makes final hidden states of the streams."""

    connection: Connection
    norm: Norm

    def __call__(self, ops: Ops, streams: Tensor, adapters: Tensor | None) -> Tensor:
        states, _ = self.connection.read(ops, streams, self.norm, adapters)
        return states


class StreamDecoder(Decoder):
    """`forward` returns the streams, since a prediction head reads those. `final_states` makes them one."""

    blocks: Sequence[StreamBlock]

    def __init__(
        self,
        loader: Loader,
        embed: InputEmbedding,
        blocks: Sequence[StreamBlock],
        output: StreamOutput,
        head: VocabParallelEmbedding,
        max_positions: int | None,
        streams: int,
    ) -> None:
        super().__init__(loader, embed, blocks, output.norm, head, max_positions)
        self.output, self.streams = output, streams
        self.spec = replace(self.spec, width=head.width)
        self.residual_width = streams * head.width
        self.lookups = list(dict.fromkeys(lookup for index in self.own_blocks for lookup in blocks[index].lookups))
        # The last norm runs outside `forward`, where an adapter's own could not take its place.
        self.norms = [named for named in self.norms if named.norm is not output.norm]

    def forward(self, batch: Batch, cache: LayerCaches) -> Tensor:
        ops = batch.norm_ops or self.ops
        streams = batch.residual
        if streams is None:
            streams = ops.write_streams(None, self.embed(ops, batch), self.streams)
        for block in self.blocks[self.own_blocks.start : self.own_blocks.stop]:
            outputs = batch.outputs if block is self.blocks[-1] else None
            streams = block.run(ops, streams, batch, cache, outputs)
        return streams

    def final_states(self, hidden: Tensor, adapters: Tensor | None = None) -> Tensor:
        return self.output(self.ops, hidden, adapters)
