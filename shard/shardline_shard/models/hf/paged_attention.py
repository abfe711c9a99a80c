"""Our paged attention, registered with transformers' attention interface."""

from typing import Any

import torch
import transformers
from torch import Tensor
from torch.nn import functional

from shardline_shard.layers.attention import NO_ROTATION
from shardline_shard.layers.cache import KeysAndValues
from shardline_shard.models.hf.config import NotPagedError
from shardline_shard.models.hf.paged_context import ForwardContext
from shardline_shard.models.hf.paged_masks import OpaqueMask, opaque_mask, refuse_built_mask, split_into_chunks
from shardline_shard.ops.interface import Heads, Scores

IMPLEMENTATION = "shardline"
SINKS = "s_aux"
KNOWN_TENSORS = {SINKS, "position_ids", "cache_position", "encoder_attention_mask"}
"""All but the sinks have no effect."""


class PassThroughCache:
    """Takes the place of transformers' cache in an attention module, and keeps nothing.

    Without one, a module that counts its rows to find their positions, as Llama 4's does, would count across sequences.
    """

    def __init__(self, context: ForwardContext) -> None:
        self._context = context

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        return keys, values

    def get_seq_length(self, *_: Any, **__: Any) -> Tensor:
        """Return, for each row, what must be added to its index to give its position."""
        positions = self._context.batch.positions
        return positions - torch.arange(len(positions), device=positions.device)

    def __getattr__(self, name: str) -> Any:
        raise NotPagedError(f"its attention uses the cache's `{name}`, which the paged cache lacks")

    def hand_to(self, _module: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        for name in kwargs.keys() & {"cache", "past_key_values"}:
            kwargs[name] = self
        return args, kwargs


def paged_attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any = None, **options: Any
) -> tuple[Tensor, None]:
    """Map `[1, heads, rows, width]` to `[1, rows, heads, value width]`."""
    context: ForwardContext = module.shardline_context
    ops, batch = context.ops, context.batch
    refuse_unknown_features(module, query, key, attention_mask, options)
    if context.is_tracing:
        module.register_forward_pre_hook(PassThroughCache(context).hand_to, with_kwargs=True)

    local_size, is_chunked = options.get("sliding_window"), False
    if isinstance(attention_mask, OpaqueMask) and attention_mask.local_size is not None:
        local_size, is_chunked = attention_mask.local_size, attention_mask.is_chunked
    # The cache has one width for keys and values. Zeros in the narrower of them change no score and no output.
    heads = Heads(query.shape[1], key.shape[1], max(key.shape[-1], value.shape[-1]))
    scores = Scores(
        scale=options.get("scaling") or query.shape[-1] ** -0.5,
        window=local_size,
        soft_cap=options.get("softcap"),
        sinks=own_sinks(options.get(SINKS), heads, context),
    )
    qkv = torch.cat([by_row(states, heads.width) for states in (query, key, value)], dim=1)
    qkv = qkv.flatten(1).to(ops.activation_dtype).contiguous()

    _, cache = context.next_cache(lambda: KeysAndValues(heads, local_size))
    slots, layout = batch.slots[cache.group], batch.layouts[cache.group]
    if is_chunked and local_size is not None:
        layout = split_into_chunks(layout, local_size, ops.block_size)
    queries = ops.rotate_and_store(qkv, batch.positions, slots, heads, NO_ROTATION, cache.memory)
    mixed = ops.attend(queries, heads, scores, layout, cache.memory).unflatten(1, (heads.query, heads.width))
    return mixed[None, :, :, : value.shape[-1]].to(value.dtype).contiguous(), None


def refuse_unknown_features(module: Any, query: Tensor, key: Tensor, mask: Any, options: dict[str, Any]) -> None:
    unknown = {name for name, option in options.items() if isinstance(option, Tensor)} - KNOWN_TENSORS
    if unknown:
        raise NotPagedError(f"its attention takes {', '.join(sorted(unknown))}, which ours lacks")
    if options.get("is_causal") is False or not getattr(module, "is_causal", True):
        raise NotPagedError("its attention is not causal")
    if len(query) != 1 or query.shape[2] != key.shape[2]:
        raise NotPagedError("its attention does not have one query and one key for each token")
    refuse_built_mask(mask)


def by_row(states: Tensor, width: int) -> Tensor:
    """Map `[1, heads, rows, own width]` to `[rows, heads, width]`."""
    rows = states[0].transpose(0, 1)
    if rows.shape[-1] == width:
        return rows
    return functional.pad(rows, (0, width - rows.shape[-1]))


def own_sinks(sinks: Tensor | None, heads: Heads, context: ForwardContext) -> Tensor | None:
    """Every rank has the sinks of all heads."""
    if sinks is None:
        return None
    if len(sinks) > heads.query:
        sinks = sinks.split(heads.query)[context.group.rank]
    return sinks.float().contiguous()


def use_paged_attention(model: Any, context: ForwardContext) -> None:
    transformers.AttentionInterface.register(IMPLEMENTATION, paged_attention)
    transformers.AttentionMaskInterface.register(IMPLEMENTATION, opaque_mask)
    model.set_attn_implementation(IMPLEMENTATION)
    for module in model.modules():
        module.shardline_context = context
