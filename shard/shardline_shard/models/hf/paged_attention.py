"""Our paged attention, registered with transformers' attention interface."""

from collections.abc import Sequence
from typing import Any

import torch
import transformers
from torch import Tensor

from shardline_shard.layers.adapter_layers import HeadRows
from shardline_shard.layers.attention import NO_ROTATION
from shardline_shard.layers.batch import Batch
from shardline_shard.layers.cache import CacheSpec, KeysAndValues, LayerCache, LayerCaches
from shardline_shard.models.hf.config import NotPagedError
from shardline_shard.models.hf.matrices import OpaqueTensor
from shardline_shard.ops.interface import Heads, Ops, Scores

IMPLEMENTATION = "shardline"
TENSORS_WITHOUT_EFFECT = {"position_ids", "cache_position", "encoder_attention_mask"}


class ForwardContext:
    """The batch and the caches of the current forward pass.

    transformers' code cannot be made to pass them down, so the modules of one model share this object.
    """

    batch: Batch
    adapted_head: Sequence[HeadRows] = ()
    """For the current call of the output head."""

    def __init__(self, ops: Ops) -> None:
        self.ops = ops
        self.specs: list[CacheSpec] = []
        """One for each call of `attend` in a forward pass, in order."""

    def begin(self, batch: Batch, cache: LayerCaches) -> None:
        """The first pass has no cache. It is run to fill `specs`."""
        self.batch = batch
        self._caches = iter([cache[spec] for spec in self.specs])

    def attend(self, qkv: Tensor, heads: Heads, scores: Scores) -> Tensor:
        ops, batch = self.ops, self.batch
        cache = next(self._caches, None)
        if cache is None:
            spec = KeysAndValues(heads, scores.window)
            self.specs.append(spec)
            cache = LayerCache(spec.allocate(ops, len(batch.layouts[0].blocks), ops.activation_dtype), 0)
        slots, layout = batch.slots[cache.group], batch.layouts[cache.group]
        queries = ops.rotate_and_store(qkv, batch.positions, slots, heads, NO_ROTATION, cache.memory)
        return ops.attend(queries, heads, scores, layout, cache.memory)


class OpaqueMask(OpaqueTensor):
    """Stands in for the causal mask, which our kernels do not need."""

    reason = "its code computes with the attention mask, which paged attention does not build"
    window: int | None
    """Some models tell attention of their sliding window in no other way."""


def opaque_mask(q_length: int, kv_length: int, device: torch.device, local_size: int | None = None, **_: Any) -> Tensor:
    mask = OpaqueMask((1, 1, q_length, kv_length), torch.bool, device)
    mask.window = local_size
    return mask


def paged_attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any = None, **options: Any
) -> tuple[Tensor, None]:
    """Map `[1, heads, rows, width]` to `[1, rows, heads, width]`."""
    unknown = {name for name, option in options.items() if isinstance(option, Tensor)} - TENSORS_WITHOUT_EFFECT
    if unknown:
        raise NotPagedError(f"its attention takes {', '.join(sorted(unknown))} (sinks or a bias), which ours lacks")
    if options.get("is_causal") is False or not getattr(module, "is_causal", True):
        raise NotPagedError("its attention is not causal")
    if value.shape[-1] != query.shape[-1]:
        raise NotPagedError("its values and keys differ in width")

    context: ForwardContext = module.shardline_context
    heads = Heads(query.shape[1], key.shape[1], query.shape[-1])
    window = getattr(attention_mask, "window", None)
    if window is None:
        window = options.get("sliding_window")
    scores = Scores(scale=options.get("scaling") or heads.width**-0.5, window=window, soft_cap=options.get("softcap"))
    qkv = torch.cat([states[0].transpose(0, 1) for states in (query, key, value)], dim=1).flatten(1).contiguous()
    mixed = context.attend(qkv.to(context.ops.activation_dtype), heads, scores)
    return mixed.unflatten(1, (heads.query, heads.width))[None].to(value.dtype), None


def use_paged_attention(network: Any, context: ForwardContext) -> None:
    transformers.AttentionInterface.register(IMPLEMENTATION, paged_attention)
    transformers.AttentionMaskInterface.register(IMPLEMENTATION, opaque_mask)
    network.set_attn_implementation(IMPLEMENTATION)
    for module in network.modules():
        module.shardline_context = context
