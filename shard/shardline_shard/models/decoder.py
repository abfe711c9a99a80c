"""The one decoder stack. A family is a function that fills it with layers."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from shardline_shard.layers.attention import Attention, CrossAttention
from shardline_shard.layers.batch import Batch
from shardline_shard.layers.linear import FeedForward, Mlp
from shardline_shard.layers.vocabulary import Vocabulary, soft_cap
from shardline_shard.models.interface import LayerCaches, Model, ModelSpec
from shardline_shard.models.loader import Loader
from shardline_shard.ops.interface import Norm, Ops


@dataclass(frozen=True, slots=True)
class Block:
    attention_norm: Norm
    attention: Attention
    mlp_norm: Norm
    mlp: FeedForward
    attention_output_norm: Norm | None = None
    mlp_output_norm: Norm | None = None
    cross_attention: CrossAttention | None = None


@dataclass(frozen=True, slots=True)
class Input:
    """What turns tokens into the first hidden states."""

    tokens: Vocabulary
    scale: float = 1.0
    positions: Any = None
    """A packed matrix of learned positions."""
    norm: Norm | None = None

    def __call__(self, ops: Ops, batch: Batch) -> Tensor:
        positions = None if self.positions is None else ops.embed(batch.positions, self.positions)
        hidden = self.tokens.embed(batch.token_ids, self.scale, positions)
        if batch.embeddings is not None:
            hidden[batch.embeddings.places] = batch.embeddings.values.to(hidden.dtype)
        return hidden if self.norm is None else ops.norm(hidden, self.norm)


def can_capture(loader: Loader, blocks: Sequence[Block]) -> bool:
    """Experts are chosen on the host. Collectives are not ops, so only a GPU's graphs record them."""
    dense = all(isinstance(block.mlp, Mlp) for block in blocks)
    return dense and (loader.group.size == 1 or loader.ops.device.type == "cuda")


class Decoder(Model):
    def __init__(
        self,
        loader: Loader,
        embed: Input,
        blocks: Sequence[Block],
        final_norm: Norm,
        head: Vocabulary,
        max_positions: int | None,
        logit_cap: float | None = None,
    ) -> None:
        self.ops = loader.ops
        self.embed, self.blocks, self.head, self.logit_cap = embed, blocks, head, logit_cap
        # Each residual sum is fused with the norm that follows it, which belongs to the next block.
        self.next_norms = [*(block.attention_norm for block in blocks[1:]), final_norm]
        self.linears = loader.linears
        self.spec = ModelSpec(
            model_type=loader.checkpoint.config["model_type"],
            vocab_size=head.size,
            width=len(final_norm.weight),
            max_positions=max_positions,
            cache_heads=[block.attention.heads for block in blocks],
            capturable=can_capture(loader, blocks),
            quantization=loader.format.name,
        )

    def forward(self, batch: Batch, cache: LayerCaches) -> Tensor:
        residual = self.embed(self.ops, batch)
        x = self.ops.norm(residual, self.blocks[0].attention_norm)
        layout, adapters = batch.layout, batch.adapters
        for block, next_norm, layer_cache in zip(self.blocks, self.next_norms, cache, strict=True):
            queries = block.attention.store(x, batch, layer_cache)
            if batch.outputs is not None and block is self.blocks[-1]:
                # The last keys and values are stored, and that is all that other rows are needed for.
                rows, layout = batch.outputs.rows, batch.outputs.layout
                queries, residual = queries.index_select(0, rows), residual.index_select(0, rows)
                adapters = None if adapters is None else adapters.index_select(0, rows)
                if len(rows) == 0:
                    return residual
            update = block.attention.attend(queries, layout, adapters, layer_cache)
            if (cross := block.cross_attention) is not None:
                assert batch.source_layout is not None
                source = replace(batch.source_layout, row_starts=layout.row_starts, max_rows=layout.max_rows)
                x, residual = self.ops.add_norm(update, residual, cross.norm)
                update = cross(x, source, adapters, layer_cache)
            x, residual = self._add(update, block.attention_output_norm, residual, block.mlp_norm)
            x, residual = self._add(block.mlp(x, adapters), block.mlp_output_norm, residual, next_norm)
        return x

    def _add(self, update: Tensor, before: Norm | None, residual: Tensor, after: Norm) -> tuple[Tensor, Tensor]:
        return self.ops.add_norm(update if before is None else self.ops.norm(update, before), residual, after)

    def logits(self, hidden: Tensor) -> Tensor:
        return soft_cap(self.head.logits(hidden), self.logit_cap)
