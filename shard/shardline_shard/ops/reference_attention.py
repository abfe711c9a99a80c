"""The reference for attention. It takes queries and keys in slices, so its scratch does not grow with the context."""

from dataclasses import dataclass

import torch
from torch import Tensor

from shardline_shard.ops.interface import Heads, Layout, Scores

QUERY_SLICE = 256
KEY_SLICE = 1024
LOWEST_SCORE = torch.finfo(torch.float32).min


@dataclass(frozen=True, slots=True)
class ReferenceCache:
    """Each is `[slots, kv heads, width]`."""

    keys: Tensor
    values: Tensor


def attend(
    queries: Tensor, heads: Heads, scores: Scores, layout: Layout, cache: ReferenceCache, block_size: int
) -> Tensor:
    out = queries.new_zeros(len(queries), heads.query * heads.value_width)
    row_starts, block_starts = layout.row_starts.tolist(), layout.block_starts.tolist()
    for index, length in enumerate(layout.lengths.tolist()):
        end = row_starts[index + 1]
        for start in range(row_starts[index], end, QUERY_SLICE):
            rows = slice(start, min(start + QUERY_SLICE, end))
            own = range(rows.start + length - end, rows.stop + length - end)
            # Blocks behind the window may be reused and hold NaN, and 0 * NaN is NaN. So they are not read.
            first = 0 if scores.window is None else max(own.start + 1 - scores.window, 0)
            stop = own.stop if scores.causal else length
            positions = torch.arange(first, stop, device=queries.device)
            slots = layout.blocks[block_starts[index] + positions // block_size] * block_size + positions % block_size
            mixed = _attend_slice(queries[rows], own, positions, slots, heads, scores, cache)
            out[rows] = mixed.to(out.dtype)
    return out


def _attend_slice(
    queries: Tensor, own: range, positions: Tensor, slots: Tensor, heads: Heads, scores: Scores, cache: ReferenceCache
) -> Tensor:
    """An online softmax, of the queries at positions `own` over the keys at `positions`, which lie in `slots`."""
    grouped = queries.float().unflatten(1, (heads.kv, -1, heads.width))
    own_positions = torch.arange(own.start, own.stop, device=queries.device)
    # For each head and query: the highest score so far, and two sums that are relative to it.
    peak = grouped.new_full((heads.query, len(own), 1), LOWEST_SCORE)
    mass = torch.zeros_like(peak)
    mixed = grouped.new_zeros(heads.query, len(own), heads.value_width)
    if scores.sinks is not None:
        peak, mass = scores.sinks[:, None, None].expand_as(peak), mass + 1
    for start in range(0, len(slots), KEY_SLICE):
        part = slice(start, start + KEY_SLICE)
        keys, values = cache.keys[slots[part]].float(), cache.values[slots[part]].float()
        if scores.cache_scales is not None:
            keys, values = keys * scores.cache_scales[0], values * scores.cache_scales[1]
        products = torch.einsum("qhgw,khw->hgqk", grouped, keys).flatten(0, 1)
        adjusted = _adjust(products, positions[part] - own_positions[:, None], scores)
        higher = torch.maximum(peak, adjusted.amax(dim=2, keepdim=True))
        weights, decay = (adjusted - higher).exp(), (peak - higher).exp()
        update = torch.einsum("hgqk,khw->hgqw", weights.unflatten(0, (heads.kv, -1)), values).flatten(0, 1)
        peak = higher
        mass = mass * decay + weights.sum(dim=2, keepdim=True)
        mixed = mixed * decay + update
    return torch.div(mixed, mass).transpose(0, 1).flatten(1)


def _adjust(products: Tensor, distance: Tensor, scores: Scores) -> Tensor:
    """Turn products `[heads, queries, keys]` into scores, given each key's position less each query's."""
    result = products * scores.scale
    if scores.soft_cap is not None:
        result = torch.tanh(result / scores.soft_cap) * scores.soft_cap
    if scores.alibi is not None:
        result = result + scores.alibi[:, None, None] * distance
    if scores.distance_bias is not None:
        reach = scores.distance_bias.shape[1] // 2
        result = result + scores.distance_bias[:, distance.clamp(-reach, reach) + reach]
    if scores.causal:
        result = result.masked_fill(distance > 0, -torch.inf)
    if scores.window is not None:
        result = result.masked_fill(distance <= -scores.window, -torch.inf)
    return result
