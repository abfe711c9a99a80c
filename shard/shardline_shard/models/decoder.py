"""The decoder stack that all native families share. A family only chooses its layers."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from shardline_shard.layers.adapter_layers import HeadRows
from shardline_shard.layers.attention import CrossAttention
from shardline_shard.layers.batch import Batch
from shardline_shard.layers.cache import CacheSpec, LayerCaches
from shardline_shard.layers.linear import FeedForward, Mlp
from shardline_shard.layers.mixer import Mixer
from shardline_shard.layers.vocabulary import VocabParallelEmbedding, Vocabularies, soft_cap
from shardline_shard.models.interface import Encoding, Model, ModelSpec, Source
from shardline_shard.models.loader import Loader
from shardline_shard.ops.interface import Norm, Ops, Packed


@dataclass(frozen=True, slots=True)
class Block:
    """One decoder layer: a token mixer and a feed-forward network, with their norms."""

    mixer_norm: Norm
    mixer: Mixer
    mlp_norm: Norm | None = None
    mlp: FeedForward | None = None
    mixer_output_norm: Norm | None = None
    mlp_output_norm: Norm | None = None
    cross_attention: CrossAttention | None = None

    @property
    def cache_specs(self) -> list[CacheSpec]:
        specs = [mixer.cache_spec for mixer in (self.mixer, self.cross_attention) if mixer is not None]
        return [*specs, *self.mixer.cache_spec.companions]

    @property
    def norms(self) -> list[Norm | None]:
        return [self.mixer_norm, self.mixer_output_norm, self.mlp_norm, self.mlp_output_norm]

    @property
    def is_dense(self) -> bool:
        """Whether its feed-forward network is a plain MLP."""
        return isinstance(self.mlp, Mlp)

    def feed_forward(
        self,
        ops: Ops,
        update: Tensor,
        residual: Tensor,
        adapters: Tensor | None,
        next_norm: Norm,
        extra: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Add the mixer's `update` and then the MLP's to `residual`. Return `next_norm(residual)` and `residual`.

        `extra` is this block's entry of `InputEmbedding.extras`.
        """
        if self.mixer_output_norm is not None:
            update = ops.norm(update, self.mixer_output_norm)
        if self.mlp is not None and self.mlp_norm is not None:
            x, residual = ops.add_norm(update, residual, self.mlp_norm)
            update = self.mlp(x, adapters)
        if self.mlp_output_norm is not None:
            update = ops.norm(update, self.mlp_output_norm)
        if extra is not None:
            update = update + extra
        return ops.add_norm(update, residual, next_norm)


def caches_of(blocks: Iterable[Block]) -> list[CacheSpec]:
    return list(dict.fromkeys(spec for block in blocks for spec in block.cache_specs))


def caches_outside(blocks: Sequence[Block], own: range) -> list[CacheSpec]:
    """Return the caches that none of the blocks in `own` uses."""
    used = set(caches_of(blocks[own.start : own.stop]))
    return [spec for spec in caches_of(blocks) if spec not in used]


@dataclass(frozen=True, slots=True)
class InputEmbedding:
    """The input embedding: turns token ids into the first layer's hidden states."""

    tokens: VocabParallelEmbedding
    scale: float = 1.0
    positions: Packed | None = None
    """Learned position embeddings."""
    norm: Norm | None = None

    def __call__(self, ops: Ops, batch: Batch) -> Tensor:
        positions = None
        if self.positions is not None:
            positions = ops.embed(batch.positions, self.positions)
        hidden = self.tokens.embed(batch.token_ids, self.scale, positions)
        if batch.token_updates is not None:
            hidden = ops.add(hidden, batch.token_updates)
        if batch.embeddings is not None:
            hidden[batch.embeddings.places] = batch.embeddings.values[:, : hidden.shape[1]].to(hidden.dtype)
        if self.norm is not None:
            hidden = ops.norm(hidden, self.norm)
        return hidden

    def extras(self, ops: Ops, batch: Batch, hidden: Tensor) -> Sequence[Tensor]:
        """Return the image features that Qwen3-VL's DeepStack adds in each of the first layers. Text has none.

        `hidden` is the input embedding.
        """
        embeddings, width = batch.embeddings, hidden.shape[1]
        if embeddings is None or embeddings.values.shape[1] == width:
            return ()
        extras = hidden.new_zeros(len(hidden), embeddings.values.shape[1] - width)
        extras[embeddings.places] = embeddings.values[:, width:].to(hidden.dtype)
        return list(extras.split(width, dim=1))


@dataclass(frozen=True, slots=True)
class DerivedModel:
    """A second model that was made from a decoder's checkpoint, such as its MTP head. See `Llama.derive`."""

    model: Model
    build: Callable[[Any, "Decoder"], Model]
    """Makes it from the `Llama` that built the decoder, and the decoder."""


class Decoder(Model):
    encode_images: Callable[[Source, Any], Encoding] | None = None
    """Takes a source, and its adapter's tower or None."""

    def __init__(
        self,
        loader: Loader,
        embed: InputEmbedding,
        blocks: Sequence[Block],
        final_norm: Norm,
        head: VocabParallelEmbedding,
        max_positions: int | None,
        logit_cap: float | None = None,
    ) -> None:
        self.ops = loader.ops
        self.embed, self.blocks, self.head, self.logit_cap = embed, blocks, head, logit_cap
        # Each residual sum is fused with the norm that follows it, which belongs to the next block.
        self.next_norms = [*(block.mixer_norm for block in blocks[1:]), final_norm]
        # The last layer that writes to the cache. Any later layers share the keys and values of earlier ones.
        last_spec = list(dict.fromkeys(block.mixer.cache_spec for block in blocks))[-1]
        self.last_storing = next(block for block in blocks if block.mixer.cache_spec is last_spec)
        self.stage, self.residual_width = loader.stage, len(final_norm.weight)
        self.own_blocks = range(len(blocks)) if loader.stage is None else loader.stage.blocks
        self.linears = loader.linears
        self.vocabularies = Vocabularies(embed.tokens, embed.scale, head)
        between_layers = {id(norm) for block in blocks for norm in block.norms} | {id(final_norm)}
        self.norms = [named for named in loader.norms if id(named.norm) in between_layers]
        self.derived: list[DerivedModel] = []
        self.spec = ModelSpec(
            model_type=loader.checkpoint.config["model_type"],
            vocab_size=head.size,
            width=len(final_norm.weight),
            max_positions=max_positions,
            caches=caches_of(blocks),
            absent_caches=caches_outside(blocks, self.own_blocks),
            capturable=loader.can_capture,
            quantization=loader.format.name,
        )

    def encode(self, source: Source, cache: LayerCaches) -> Encoding:
        if self.encode_images is None:
            return super().encode(source, cache)
        tower = self.adapter_layers[source.adapter_slot].tower if source.adapter_slot else None
        return self.encode_images(source, tower)

    def forward(self, batch: Batch, cache: LayerCaches) -> Tensor:
        if batch.spans is not None and batch.outputs is not None:  # Spans index all rows, so none can be dropped early.
            return batch.outputs.select(self.forward(replace(batch, outputs=None), cache))
        ops = batch.norm_ops or self.ops
        residual = self.embed(ops, batch) if batch.residual is None else batch.residual
        extras = self.embed.extras(ops, batch, residual)
        x = ops.norm(residual, self.blocks[self.own_blocks.start].mixer_norm)
        for index in self.own_blocks:
            block, next_norm = self.blocks[index], self.next_norms[index]
            # After the last cache write, only the rows whose outputs are wanted need to be computed.
            outputs = batch.outputs if block is self.last_storing else None
            update = block.mixer(x, batch, cache[block.mixer.cache_spec], outputs)
            if outputs is not None:
                residual = outputs.select(residual)
                if len(residual) == 0:
                    return residual
                batch, extras = batch.narrowed(outputs), [outputs.select(extra) for extra in extras]
            cross = block.cross_attention
            if cross is not None:
                x, residual = ops.add_norm(update, residual, cross.norm)
                update = cross(x, batch, cache[cross.cache_spec], None)
            extra = extras[index] if index < len(extras) else None
            x, residual = block.feed_forward(ops, update, residual, batch.adapters, next_norm, extra)
        if self.own_blocks.stop < len(self.blocks):
            return residual
        return x

    def logits(self, hidden: Tensor) -> Tensor:
        return soft_cap(self.head.logits(hidden), self.logit_cap)

    def adapted_logits(self, hidden: Tensor, adapted: Sequence[HeadRows]) -> Tensor:
        return soft_cap(self.head.logits(hidden, adapted), self.logit_cap)
