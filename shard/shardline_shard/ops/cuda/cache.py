# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators
"""The layout of the KV cache, and the kernel that fills it."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from shardline_shard.ops.cuda.fp8 import MANTISSA_BITS, narrow
from shardline_shard.ops.cuda.launch import early, take_turn
from shardline_shard.ops.cuda.pointwise import affine, moments
from shardline_shard.ops.cuda.tiles import Hardware, ceil_div, padded, row_stride
from shardline_shard.ops.interface import Heads, Norm, Rotation

BLOCK_SIZE = 16
TILE_ELEMENTS = 2048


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
    """Load the heads at `starts`, `[n, 1]`, then norm them and rotate their first `2 * HALF` columns by `angles`."""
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


@triton.jit(do_not_specialize=["positions", "slots", "count"])
def rotate_and_store_kernel(
    queries, keys, values, qkv, positions, slots, table, count, qkv_stride, table_stride,
    query_weight, query_bias, query_eps, QUERY_CENTERED: tl.constexpr,
    key_weight, key_bias, key_eps, KEY_CENTERED: tl.constexpr,
    value_weight, value_bias, value_eps, VALUE_CENTERED: tl.constexpr, query_scales, cache_scales,
    QUERY_HEADS: tl.constexpr, KV_HEADS: tl.constexpr, WIDTH: tl.constexpr, HALF: tl.constexpr,
    FP8_MANTISSA: tl.constexpr, BLOCK_SIZE: tl.constexpr, PAIRS: tl.constexpr, COLUMNS: tl.constexpr,
    EARLY: tl.constexpr,
):  # fmt: skip
    """A program takes consecutive pairs of a row and a head: of queries, or, past those, of keys and values."""
    take_turn(EARLY)
    query_programs = (count * QUERY_HEADS + PAIRS - 1) // PAIRS
    is_query = tl.program_id(0) < query_programs
    pairs = (tl.program_id(0) - tl.where(is_query, 0, query_programs)) * PAIRS + tl.arange(0, PAIRS)[:, None]
    per_row = tl.where(is_query, QUERY_HEADS, KV_HEADS)
    rows, heads = (pairs // per_row).to(tl.int64), pairs % per_row
    columns = tl.arange(0, COLUMNS)[None, :]
    present = rows < count
    inside = present & (columns < WIDTH)
    starts = qkv + rows * qkv_stride + heads * WIDTH
    angles = table
    if HALF > 0:
        angles += tl.load(positions + rows, present, 0).to(tl.int64) * table_stride
    if is_query:
        query = load_rotated(
            starts, present, angles, query_weight, query_bias, query_eps, QUERY_CENTERED, HALF, WIDTH, COLUMNS
        )
        if query_scales is not None:
            scales = tl.load(query_scales + tl.load(positions + rows, present, 0))
            query = (query.to(tl.float32) * scales).to(query.dtype)
        tl.store(queries + pairs.to(tl.int64) * WIDTH + columns, query, inside)
    else:
        starts += QUERY_HEADS * WIDTH
        key = load_rotated(starts, present, angles, key_weight, key_bias, key_eps, KEY_CENTERED, HALF, WIDTH, COLUMNS)
        starts += KV_HEADS * WIDTH
        value = load_rotated(
            starts, present, None, value_weight, value_bias, value_eps, VALUE_CENTERED, 0, WIDTH, COLUMNS
        )
        if cache_scales is not None:
            key = key.to(tl.float32) / tl.load(cache_scales)
            value = value.to(tl.float32) / tl.load(cache_scales + 1)
        if FP8_MANTISSA is not None:
            key = narrow(key, FP8_MANTISSA)
            value = narrow(value, FP8_MANTISSA)
        slot = tl.load(slots + rows, present, 0)
        offsets = cache_offsets(slot // BLOCK_SIZE, heads, slot % BLOCK_SIZE, KV_HEADS, BLOCK_SIZE, WIDTH) + columns
        tl.store(keys + offsets, key, inside)
        tl.store(values + offsets, value, inside)


def norm_arguments(norm: Norm | None) -> tuple[Tensor | None, Tensor | None, float, bool]:
    """A kernel's weight, bias, eps and CENTERED."""
    if norm is None:
        return None, None, 0.0, False
    return norm.weight, norm.bias, float(norm.eps), norm.centered


def rotate_and_store(
    qkv: Tensor, positions: Tensor, slots: Tensor, heads: Heads, rotation: Rotation, cache: PagedCache,
    hardware: Hardware,
) -> Tensor:  # fmt: skip
    queries = qkv.new_empty(len(qkv), heads.query * heads.width)
    keys, values, table = cache.keys, cache.values, rotation.table
    table_stride = half = 0
    if table is not None:
        table_stride, half = row_stride(table), table.shape[1] // 2
    mantissa = MANTISSA_BITS.get(keys.dtype)
    if mantissa:
        keys, values = keys.view(torch.uint8), values.view(torch.uint8)
    rows, pairs = len(qkv), ceil_div(TILE_ELEMENTS, padded(heads.width))
    rotate_and_store_kernel[(ceil_div(rows * heads.query, pairs) + ceil_div(rows * heads.kv, pairs),)](
        queries, keys, values, qkv, positions.contiguous(), slots.contiguous(), table, rows,
        row_stride(qkv), table_stride,
        *norm_arguments(rotation.query_norm), *norm_arguments(rotation.key_norm),
        *norm_arguments(rotation.value_norm), rotation.query_scales, rotation.cache_scales,
        QUERY_HEADS=heads.query, KV_HEADS=heads.kv, WIDTH=heads.width, HALF=half,
        FP8_MANTISSA=mantissa, BLOCK_SIZE=BLOCK_SIZE, PAIRS=pairs, COLUMNS=padded(heads.width), **early(hardware),
    )  # fmt: skip
    return queries


@triton.jit
def store_vector(start, x, WIDTH: tl.constexpr, FP8_MANTISSA: tl.constexpr):
    columns = tl.arange(0, x.shape[1])[None, :]
    if FP8_MANTISSA is not None:
        x = narrow(x, FP8_MANTISSA)
    tl.store(start + columns, x, columns < WIDTH)


@triton.jit(do_not_specialize=["positions", "slots"])
def store_latents_kernel(
    cache, keys, positions, slots, table, stride, table_stride, weight, bias, eps, CENTERED: tl.constexpr,
    TURNING: tl.constexpr, LATENT: tl.constexpr, FP8_MANTISSA: tl.constexpr,
    TURNING_COLUMNS: tl.constexpr, LATENT_COLUMNS: tl.constexpr,
):  # fmt: skip
    row = tl.full((1, 1), 0, tl.int64) + tl.program_id(0)
    start, present = keys + row * stride, row >= 0
    angles = table + tl.load(positions + row).to(tl.int64) * table_stride
    turned = load_rotated(start, present, angles, None, None, eps, False, TURNING // 2, TURNING, TURNING_COLUMNS)
    latent = load_rotated(start + TURNING, present, None, weight, bias, eps, CENTERED, 0, LATENT, LATENT_COLUMNS)
    target = cache + tl.load(slots + row).to(tl.int64) * (TURNING + LATENT)
    store_vector(target, turned, TURNING, FP8_MANTISSA)
    store_vector(target + TURNING, latent, LATENT, FP8_MANTISSA)


def store_latents(
    keys: Tensor, positions: Tensor, slots: Tensor, heads: Heads, rotation: Rotation, cache: PagedCache
) -> None:
    assert rotation.table is not None
    mantissa, turning = MANTISSA_BITS.get(cache.keys.dtype), heads.width - heads.latent
    store_latents_kernel[(len(keys),)](
        cache.keys.view(torch.uint8) if mantissa else cache.keys, keys, positions.contiguous(), slots.contiguous(),
        rotation.table, row_stride(keys), row_stride(rotation.table), *norm_arguments(rotation.key_norm),
        TURNING=turning, LATENT=heads.latent, FP8_MANTISSA=mantissa,
        TURNING_COLUMNS=padded(turning), LATENT_COLUMNS=padded(heads.latent),
    )  # fmt: skip
