"""Paged attention behind transformers' attention interface."""

from dataclasses import dataclass
from typing import Any

import torch
import transformers
from torch import Tensor

from shardline_shard.layers.attention import NO_ROTATION
from shardline_shard.layers.batch import Batch
from shardline_shard.layers.cache import CacheSpec, KeysAndValues, LayerCache, LayerCaches
from shardline_shard.models.pretrained.config import UnsupportedError
from shardline_shard.ops.interface import Heads, Ops, Scores

IMPLEMENTATION = "shardline"
TENSORS_WITHOUT_EFFECT = {"position_ids", "cache_position", "encoder_attention_mask"}


class ForwardPass:
    """The forward pass under way. Stock code cannot be made to pass it down, so one model's modules share this."""

    batch: Batch

    def __init__(self, ops: Ops) -> None:
        self.ops = ops
        self.specs: list[CacheSpec] = []
        """Those of each call of `attend` in a forward pass."""

    def begin(self, batch: Batch, cache: LayerCaches) -> None:
        """The first pass has no cache, and is run to learn `specs`."""
        self.batch, self._caches = batch, iter([cache[spec] for spec in self.specs])

    def attend(self, qkv: Tensor, heads: Heads, scores: Scores) -> Tensor:
        ops, batch = self.ops, self.batch
        if (cache := next(self._caches, None)) is None:
            self.specs.append(KeysAndValues(heads, scores.window))
            cache = LayerCache(self.specs[-1].allocate(ops, len(batch.layouts[0].blocks), ops.activation_dtype), 0)
        slots, layout = batch.slots[cache.group], batch.layouts[cache.group]
        queries = ops.rotate_and_store(qkv, batch.positions, slots, heads, NO_ROTATION, cache.memory)
        return ops.attend(queries, heads, scores, layout, cache.memory)


@dataclass(frozen=True, slots=True)
class Window:
    """Stands in for a sliding mask. Some models tell attention of their window in no other way."""

    size: int


def describe_mask(local_size: int | None = None, **_: Any) -> Window | None:
    return None if local_size is None else Window(local_size)


def paged_attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any = None, **options: Any
) -> tuple[Tensor, None]:
    """Map `[1, heads, rows, width]` to `[1, rows, heads, width]`."""
    if unknown := {name for name, option in options.items() if isinstance(option, Tensor)} - TENSORS_WITHOUT_EFFECT:
        raise UnsupportedError(f"its attention takes {', '.join(sorted(unknown))} (sinks or a bias), which ours lacks")
    if options.get("is_causal") is False or not getattr(module, "is_causal", True):
        raise UnsupportedError("its attention is not causal")
    if value.shape[-1] != query.shape[-1]:
        raise UnsupportedError("its values and keys differ in width")
    step: ForwardPass = module.shardline_step
    heads = Heads(query.shape[1], key.shape[1], query.shape[-1])
    scores = Scores(
        scale=options.get("scaling") or heads.width**-0.5,
        window=attention_mask.size if isinstance(attention_mask, Window) else options.get("sliding_window"),
        soft_cap=options.get("softcap"),
    )
    qkv = torch.cat([states[0].transpose(0, 1) for states in (query, key, value)], dim=1).flatten(1).contiguous()
    mixed = step.attend(qkv.to(step.ops.activation_dtype), heads, scores)
    return mixed.unflatten(1, (heads.query, heads.width))[None].to(value.dtype), None


def use_paged_attention(model: Any, step: ForwardPass) -> None:
    transformers.AttentionInterface.register(IMPLEMENTATION, paged_attention)
    transformers.AttentionMaskInterface.register(IMPLEMENTATION, describe_mask)
    model.set_attn_implementation(IMPLEMENTATION)
    for module in model.modules():
        module.shardline_step = step
