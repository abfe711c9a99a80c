"""Seeded random problems for the kernels of sparse attention and of residual streams. See `checks.py`."""

from collections.abc import Sequence
from itertools import accumulate
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from shardline_shard.ops.cuda.tiles import ceil_div
from shardline_shard.ops.interface import Heads, Layout, Norm
from shardline_shard.ops.sparse import Entries, KeyPooling, KeySet, Rope
from shardline_shard.ops.streams import StreamGates

if TYPE_CHECKING:
    from tests.shard.ops.checks import Inputs

Shapes = Sequence[tuple[int, int]]
"""For each sequence, its rows and its length."""


def count_rows(shapes: Shapes) -> int:
    """One more than the sequences have, for padding."""
    return sum(rows for rows, _ in shapes) + 1


def filled_entries(
    inputs: "Inputs", shapes: Shapes, width: int, stride: int = 1, dtype: torch.dtype | None = None
) -> Entries:
    """Return entries in shuffled blocks. They are small integers, so that products are exact and scores tie."""
    ops = inputs.ops
    counts = [ceil_div(length, ops.block_size) for _, length in shapes]
    row_starts = list(accumulate((rows for rows, _ in shapes), initial=0))
    block_starts = list(accumulate(counts, initial=0))[:-1]
    blocks = torch.randperm(sum(counts), generator=inputs.generator).tolist()
    tables = (row_starts, [length for _, length in shapes], block_starts, blocks)
    starts, lengths, firsts, ids = (torch.tensor(each, dtype=torch.int32, device=ops.device) for each in tables)
    memory = inputs.floats(sum(counts), ceil_div(ops.block_size, stride), width).round()
    return Entries(memory.to(dtype or ops.dtype), Layout(starts, lengths, firsts, ids, row_starts[-1]), stride)


def check_rotation(inputs: "Inputs", heads: int, width: int, pairs: int) -> list[Tensor]:
    ops, x, table = inputs.ops, inputs.activations(3, heads * width), inputs.floats(9, 2 * pairs, scale=0.5)
    positions = torch.tensor([8, 0, 5], dtype=torch.int32, device=ops.device)
    layer_norm = Norm(inputs.floats(width), 1e-5, centered=True, bias=inputs.floats(width))
    trailing = Rope(table, start=width - 2 * pairs, interleaved=True, inverse=True, lag=3)
    return [ops.rotate(x, positions, width, Rope(table), layer_norm), ops.rotate(x, positions, width, trailing)]


def check_pooling(
    inputs: "Inputs", shapes: Shapes, width: int, stride: int, gated: bool = True, overlaps: bool = False
) -> list[Tensor]:
    ops, rows = inputs.ops, count_rows(shapes)
    bias = inputs.floats(stride, 2 * width if overlaps else width) if gated else None
    pooling = KeyPooling(stride, width, bias, overlaps)
    recent, keys = filled_entries(inputs, shapes, pooling.inputs), filled_entries(inputs, shapes, width, stride)
    ops.store_entries(inputs.activations(rows, pooling.inputs), recent)
    pooled = ops.pool_entries(recent, pooling, rows)
    ops.store_entries(pooled, keys)
    return [pooled, recent.memory, keys.memory]


def check_sparse_attention(
    inputs: "Inputs",
    shapes: Shapes,
    heads: Heads,
    count: int,
    index: tuple[int, int] = (3, 16),
    stride: int = 1,
    run: int = 1,
    window: int = 0,
    cache_dtype: torch.dtype | None = None,
) -> list[Tensor]:
    """`index` is the indexer's heads and their width. With `window`, there are sinks and a second set of keys."""
    ops, rows, (index_heads, index_width) = inputs.ops, count_rows(shapes), index
    index_keys = filled_entries(inputs, shapes, index_width, stride * run, cache_dtype)
    index_queries = inputs.activations(rows, index_heads * index_width).round()
    weights = inputs.activations(rows, index_heads).round() if run == 1 else None
    chosen = ops.select_entries(index_queries, weights, index_keys, count, max(length for _, length in shapes))

    width = heads.width if heads.latent else 2 * heads.kv * heads.width
    entries = filled_entries(inputs, shapes, width, stride, cache_dtype)
    ops.store_entries(inputs.activations(rows, width), entries)
    key_sets, sinks = [KeySet(entries, chosen=chosen, run=run)], None
    if window:
        key_sets.insert(0, KeySet(filled_entries(inputs, shapes, width, dtype=cache_dtype), window=window))
        sinks = inputs.floats(heads.query)
    queries = inputs.activations(rows, heads.query * heads.width)
    return [chosen, ops.attend_entries(queries, heads, heads.width**-0.5, key_sets, sinks)]


def check_streams(inputs: "Inputs", count: int, width: int) -> list[Tensor]:
    ops, columns = inputs.ops, (2 + count) * count
    streams, update = inputs.activations(2, count * width), inputs.activations(2, width)
    logits = ops.stream_logits(streams, inputs.floats(columns, count * width, scale=(count * width) ** -0.5), 1e-6)
    gates = StreamGates(inputs.floats(columns), inputs.floats(columns), count, count, sinkhorn_steps=5, eps=1e-3)
    weights = ops.weigh_streams(logits, gates)
    reads, writes, mixing = weights.tensor_split([count, 2 * count], dim=1)
    return [
        weights,
        ops.norm_streams(streams, Norm(inputs.floats(count * width), 1e-6), count),
        ops.match_streams(streams, inputs.activations(2, count * width), count),
        ops.read_streams(streams, reads),
        ops.write_streams(streams, update, count, writes, mixing),
        ops.write_streams(streams, update, count, writes),
        ops.write_streams(None, update, count),
    ]
