"""Multi-head latent attention (MLA): all heads' keys and values are projections of one cached latent vector."""

from dataclasses import dataclass, replace

from torch import Tensor

from shardline_shard.layers.batch import Batch, Outputs
from shardline_shard.layers.cache import CacheSpec, LayerCache
from shardline_shard.layers.linear import Linear, OutputProjection
from shardline_shard.ops.interface import Heads, Norm, Ops, Rotation, Scores


@dataclass(frozen=True, slots=True)
class LatentAttention:
    """MLA with absorbed weights: queries are projected into the latent space, and results out of it.

    Prefill uses this form too. It costs more arithmetic, but a row's bits then do not depend on its step.
    A head's rotary columns come first. Ranks split the heads, and every rank caches all latents.
    """

    ops: Ops
    compress: Linear
    """Makes `[queries | key]`."""
    query: tuple[Norm, Linear] | None
    """`q_a_layernorm` and `q_b_proj`, if the model compresses its queries too."""
    into_latent: Linear
    """A stack: each head's key projection, transposed."""
    out_of_latent: Linear
    """A stack: each head's value projection."""
    out: OutputProjection
    heads: Heads
    scores: Scores
    rotation: Rotation
    cache_spec: CacheSpec

    def __call__(self, x: Tensor, batch: Batch, cache: LayerCache, outputs: Outputs | None) -> Tensor:
        ops, heads, rotation = self.ops, self.heads, self.rotation
        positions, slots, adapters = batch.positions, batch.slots[cache.group], batch.adapters_of(outputs)
        compressed = self.compress(x, batch.adapters)
        queries, keys = compressed[:, : -heads.width], compressed[:, -heads.width :]
        ops.store_latents(keys, positions, slots, heads, rotation, cache.memory)
        if outputs is not None:
            if len(outputs.rows) == 0:
                return x[:0]
            queries, positions, slots = map(outputs.select, (queries, positions, slots))
        if self.query is not None:
            norm, widen = self.query
            queries = widen(ops.norm(queries, norm), adapters)
        queries = by_head(self.into_latent, queries, adapters)
        query_heads = Heads(heads.query, 0, heads.width)
        query_rotation = replace(rotation, key_norm=None)
        queries = ops.rotate_and_store(queries, positions, slots, query_heads, query_rotation, cache.memory)
        mixed = ops.attend(queries, heads, self.scores, batch.layout_of(cache.group, outputs), cache.memory)
        return self.out(by_head(self.out_of_latent, mixed, adapters), adapters)


def by_head(stack: Linear, x: Tensor, adapters: Tensor | None) -> Tensor:
    """Multiply each head of `x` by its own matrix of the stack."""
    if adapters is None or not stack.lora:
        return stack.ops.linear_by_head(x, stack.weight)
    _, bank = stack.lora[0]
    return stack.ops.linear_by_head(x, stack.weight, bank, adapters)
