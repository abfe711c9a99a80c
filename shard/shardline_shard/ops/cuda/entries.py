# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators
"""Finding, writing and pooling the vectors of `Entries`, and the rotation that comes before they are written."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from shardline_shard.ops.cuda import cache
from shardline_shard.ops.cuda.fp8 import narrow, widen
from shardline_shard.ops.cuda.pointwise import affine, moments
from shardline_shard.ops.sparse import Entries

BLOCK_SIZE = tl.constexpr(cache.BLOCK_SIZE)


def describe(entries: Entries, memory: Tensor) -> tuple[Any, ...]:
    """Return a kernel's argument for `entries`. `memory` is theirs, in the type that the kernel can use."""
    layout = entries.layout
    tables = layout.row_starts, layout.lengths, layout.block_starts, layout.blocks
    return memory, memory.stride(0), memory.stride(1), *tables


@triton.jit
def locate(entries, sequences, row):
    """Return the row's block table, and its position plus one, which is 0 for a padding row."""
    _, _, _, row_starts, lengths, block_starts, blocks = entries
    low = row * 0
    high = low + sequences
    while low < high:  # Find the first sequence that ends after the row.
        middle = (low + high) // 2
        ends_after = tl.load(row_starts + middle + 1) > row
        high = tl.where(ends_after, middle, high)
        low = tl.where(ends_after, low, middle + 1)
    present = low < sequences
    rows_after = tl.load(row_starts + low + 1, present, 0) - row - 1
    length = tl.where(present, tl.load(lengths + low, present, 0) - rows_after, 0)
    return blocks + tl.load(block_starts + low, present, 0), length


@triton.jit
def entry_starts(entries, table, numbers, present, STRIDE: tl.constexpr):
    last = (numbers + 1) * STRIDE - 1
    block = tl.load(table + last // BLOCK_SIZE, present, 0).to(tl.int64)
    return entries[0] + block * entries[1] + last % BLOCK_SIZE // STRIDE * entries[2]


@triton.jit(do_not_specialize=["positions"])
def rotate_kernel(
    out, source, positions, table, source_stride, table_stride, lag, weight, bias, eps, CENTERED: tl.constexpr,
    HEADS: tl.constexpr, WIDTH: tl.constexpr, START: tl.constexpr, PAIRS: tl.constexpr, INTERLEAVED: tl.constexpr,
    SIGN: tl.constexpr, TILE: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    heads = tl.program_id(1) * TILE + tl.arange(0, TILE)[:, None]
    columns = tl.arange(0, COLUMNS)[None, :]
    inside, place = columns < WIDTH, columns - START
    turning = (place >= 0) & (place < 2 * PAIRS)
    if INTERLEAVED:
        pair, is_first = place // 2, place % 2 == 0
        partners = tl.where(is_first, columns + 1, columns - 1)
    else:
        pair, is_first = place % PAIRS, place < PAIRS
        partners = tl.where(is_first, columns + PAIRS, columns - PAIRS)
    starts = source + row * source_stride + heads * WIDTH
    x = tl.load(starts + columns, (heads < HEADS) & inside, 0.0).to(tl.float32)
    partner = tl.load(starts + partners, (heads < HEADS) & turning, 0.0).to(tl.float32)
    if weight is not None:
        mean, factor = moments(x, inside, WIDTH, eps, CENTERED)
        x = affine((x - mean) * factor, weight, bias, columns, inside)
        partner = affine((partner - mean) * factor, weight, bias, partners, turning)
    angles = table + tl.maximum(tl.load(positions + row) - lag, 0).to(tl.int64) * table_stride
    cos, sin = tl.load(angles + pair, turning, 1.0), SIGN * tl.load(angles + PAIRS + pair, turning, 0.0)
    x = x * cos + partner * tl.where(is_first, -sin, sin)
    tl.store(out + (row * HEADS + heads) * WIDTH + columns, x, (heads < HEADS) & inside)


@triton.jit(do_not_specialize=["sequences"])
def store_entries_kernel(
    entries, sequences, source, source_stride,
    STRIDE: tl.constexpr, WIDTH: tl.constexpr, FP8_MANTISSA: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0)
    table, length = locate(entries, sequences, row)
    if (length > 0) & (length % STRIDE == 0):
        columns = tl.arange(0, COLUMNS)
        x = tl.load(source + row.to(tl.int64) * source_stride + columns, columns < WIDTH, 0.0)
        if FP8_MANTISSA is not None:
            x = narrow(x, FP8_MANTISSA)
        tl.store(entry_starts(entries, table, length // STRIDE - 1, length > 0, STRIDE) + columns, x, columns < WIDTH)


@triton.jit(do_not_specialize=["sequences"])
def pool_entries_kernel(
    out, recent, sequences, bias, STRIDE: tl.constexpr, REACH: tl.constexpr, WIDTH: tl.constexpr,
    VALUES: tl.constexpr, POSITIONS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0)
    table, length = locate(recent, sequences, row)
    end = tl.where(length % STRIDE == 0, length, 0)  # A row that ends no run has no positions.
    steps = tl.arange(0, POSITIONS)[:, None]
    positions = end - REACH + steps
    present = (steps < REACH) & (positions >= 0)
    outputs = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    inside = present & (outputs[None, :] < WIDTH)
    columns = outputs[None, :] + steps // STRIDE * WIDTH  # Of two runs, the second has the second half.
    starts = entry_starts(recent, table, positions, present, 1)
    values = widen(tl.load(starts + columns, inside, 0.0), tl.float32)
    logits = tl.zeros_like(values)
    if bias is not None:
        logits = widen(tl.load(starts + VALUES + columns, inside, 0.0), tl.float32)
        logits += tl.load(bias + steps % STRIDE * VALUES + columns, inside, 0.0)
    logits = tl.where(present, logits, -1e30)
    weights = tl.exp(logits - tl.max(logits, 0)[None, :])
    pooled = tl.sum(values * weights, 0) / tl.sum(weights, 0)
    tl.store(out + row.to(tl.int64) * WIDTH + outputs, pooled, outputs < WIDTH)
