# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators
"""The layout of the KV cache, and the kernel that fills it."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from shardline_shard.ops.cuda.fp8 import MANTISSA_BITS, narrow
from shardline_shard.ops.cuda.pointwise import affine, moments
from shardline_shard.ops.cuda.tiles import ceil_div, padded, row_stride
from shardline_shard.ops.interface import Heads, Norm, Rotation

BLOCK_SIZE = 16
HEADS_PER_PROGRAM = 8


@dataclass(frozen=True, slots=True)
class PagedCache:
    """Each is `[blocks, kv heads, BLOCK_SIZE, width]`, so that a head's part of a block is one run of memory."""

    keys: Tensor
    values: Tensor


@triton.jit
def cache_offsets(block, head, place, kv_heads, BLOCK_SIZE: tl.constexpr, WIDTH: tl.constexpr):
    """Where a head's vector starts. A layer's cache may hold more than 2**31 elements."""
    return ((block.to(tl.int64) * kv_heads + head) * BLOCK_SIZE + place) * WIDTH


@triton.jit
def load_rotated(
    starts, present, angles, weight, bias, eps,
    CENTERED: tl.constexpr, HALF: tl.constexpr, WIDTH: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """Load the heads at `starts`, `[heads, 1]`, then norm them and turn their first `2 * HALF` columns."""
    dtype = starts.dtype.element_ty
    columns = tl.arange(0, COLUMNS)[None, :]
    inside = columns < WIDTH
    x = tl.load(starts + columns, present & inside, 0.0).to(tl.float32)
    if weight is not None:
        mean, factor = moments(x, inside, WIDTH, eps, CENTERED)
        x = affine((x - mean) * factor, weight, bias, columns, inside).to(dtype).to(tl.float32)
    if HALF > 0:
        turning = columns < 2 * HALF
        partners = (columns + HALF) % (2 * HALF)
        partner = tl.load(starts + partners, present & turning, 0.0).to(tl.float32)
        if weight is not None:
            partner = affine((partner - mean) * factor, weight, bias, partners, turning).to(dtype).to(tl.float32)
        cos = tl.load(angles + columns % HALF, turning, 1.0)
        sin = tl.load(angles + HALF + columns % HALF, turning, 0.0)
        x = x * cos + partner * tl.where(columns < HALF, -sin, sin)
    return x.to(dtype)


@triton.jit(do_not_specialize=["positions", "slots"])
def rotate_and_store_kernel(
    queries, keys, values, qkv, positions, slots, table, qkv_stride, table_stride,
    query_weight, query_bias, query_eps, QUERY_CENTERED: tl.constexpr,
    key_weight, key_bias, key_eps, KEY_CENTERED: tl.constexpr,
    QUERY_HEADS: tl.constexpr, KV_HEADS: tl.constexpr, WIDTH: tl.constexpr, HALF: tl.constexpr,
    FP8_MANTISSA: tl.constexpr, BLOCK_SIZE: tl.constexpr, HEADS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """A program takes `HEADS` heads of one row: queries, or, past those, keys and their values."""
    QUERY_PROGRAMS: tl.constexpr = (QUERY_HEADS + HEADS - 1) // HEADS
    row = tl.program_id(0).to(tl.int64)
    source = qkv + row * qkv_stride
    heads = tl.program_id(1) * HEADS + tl.arange(0, HEADS)[:, None]
    columns = tl.arange(0, COLUMNS)[None, :]
    angles = table
    if HALF > 0:
        angles += tl.load(positions + row).to(tl.int64) * table_stride
    if tl.program_id(1) < QUERY_PROGRAMS:
        present = heads < QUERY_HEADS
        query = load_rotated(
            source + heads * WIDTH, present, angles, query_weight, query_bias, query_eps,
            QUERY_CENTERED, HALF, WIDTH, COLUMNS,
        )  # fmt: skip
        tl.store(queries + (row * QUERY_HEADS + heads) * WIDTH + columns, query, present & (columns < WIDTH))
    else:
        heads -= QUERY_PROGRAMS * HEADS
        present = heads < KV_HEADS
        inside = present & (columns < WIDTH)
        starts = source + (QUERY_HEADS + heads) * WIDTH
        key = load_rotated(starts, present, angles, key_weight, key_bias, key_eps, KEY_CENTERED, HALF, WIDTH, COLUMNS)
        value = tl.load(starts + KV_HEADS * WIDTH + columns, inside, 0.0)
        if FP8_MANTISSA is not None:
            key = narrow(key, FP8_MANTISSA)
            value = narrow(value, FP8_MANTISSA)
        slot = tl.load(slots + row)
        offsets = cache_offsets(slot // BLOCK_SIZE, heads, slot % BLOCK_SIZE, KV_HEADS, BLOCK_SIZE, WIDTH) + columns
        tl.store(keys + offsets, key, inside)
        tl.store(values + offsets, value, inside)


def norm_arguments(norm: Norm | None) -> tuple[Tensor | None, Tensor | None, float, bool]:
    return (None, None, 0.0, False) if norm is None else (norm.weight, norm.bias, float(norm.eps), norm.centered)


def rotate_and_store(
    qkv: Tensor, positions: Tensor, slots: Tensor, heads: Heads, rotation: Rotation, cache: PagedCache
) -> Tensor:
    queries = qkv.new_empty(len(qkv), heads.query * heads.width)
    keys, values, table = cache.keys, cache.values, rotation.table
    if mantissa := MANTISSA_BITS.get(keys.dtype):
        keys, values = keys.view(torch.uint8), values.view(torch.uint8)
    programs = ceil_div(heads.query, HEADS_PER_PROGRAM) + ceil_div(heads.kv, HEADS_PER_PROGRAM)
    rotate_and_store_kernel[len(qkv), programs](
        queries, keys, values, qkv, positions.contiguous(), slots.contiguous(), table,
        row_stride(qkv), 0 if table is None else row_stride(table),
        *norm_arguments(rotation.query_norm), *norm_arguments(rotation.key_norm),
        QUERY_HEADS=heads.query, KV_HEADS=heads.kv, WIDTH=heads.width, HALF=0 if table is None else table.shape[1] // 2,
        FP8_MANTISSA=mantissa, BLOCK_SIZE=BLOCK_SIZE, HEADS=HEADS_PER_PROGRAM, COLUMNS=padded(heads.width),
    )  # fmt: skip
    return queries
