# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators
"""Matmuls with weight matrices.

- One row has a GEMV kernel, which starts early and needs no second pass.
- A few rows dequantize the weights tile by tile, in registers.
- Many rows on fp8 weights are rounded to fp8 too, from sm_89 on.
- All else is left to torch.

Reproducible products all take the tiles. Their inputs are cut into segments by the unsharded matrix's shape alone, and
the segments' sums are added in order: by a second kernel for few rows, and by the program itself for many.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional

from shardline_shard.ops.cuda.fp8 import round_groups
from shardline_shard.ops.cuda.launch import early, take_turn
from shardline_shard.ops.cuda.matrix import Matrix, add_product, count_inputs, load_table, load_values, widened
from shardline_shard.ops.cuda.tiles import (
    FEW_PRODUCT_ROWS,
    FP8_TILE,
    PLAIN_VECTOR_TILE,
    QUANTIZED_VECTOR_TILE,
    Hardware,
    ceil_div,
    product_tile,
    row_stride,
)

MOST_SPLITS = 8
MOST_SEGMENTS = 4
COLUMNS = 1024
LOAD_BYTES = 16


@triton.jit
def vector_kernel(
    out, x, matrix, bias, SPAN: tl.constexpr, OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, EARLY: tl.constexpr
):
    """A span is the weights that a thread loads at once. They share a scale, which is applied to their sum."""
    SPANS: tl.constexpr = INPUTS // SPAN
    outputs, inputs = matrix.outputs, count_inputs(matrix)
    columns = tl.program_id(0) * OUTPUTS + tl.arange(0, OUTPUTS)
    weight_rows = tl.minimum(columns, outputs - 1)[:, None]
    total = tl.full((OUTPUTS, SPANS), 0.0, tl.float32)
    for start in range(0, inputs, INPUTS):
        weights = load_values(matrix, weight_rows, start, INPUTS)
        take_turn(EARLY)
        places = start + tl.arange(0, INPUTS)[None, :]
        given = tl.load(x + places, places < inputs, 0.0).to(tl.float32)
        sums = tl.sum(tl.reshape(weights * given, OUTPUTS, SPANS, SPAN), 2)
        if matrix.scales is not None:
            firsts = tl.minimum(start + SPAN * tl.arange(0, SPANS)[None, :], inputs - 1)
            given_sums = tl.sum(tl.reshape(given, 1, SPANS, SPAN), 2)
            if matrix.zeros is not None:
                sums -= load_table(matrix, matrix.zeros, None, weight_rows, firsts) * given_sums
            sums *= load_table(matrix, matrix.scales, matrix.super_scales, weight_rows, firsts)
            if matrix.mins is not None:
                sums -= load_table(matrix, matrix.mins, matrix.super_mins, weight_rows, firsts) * given_sums
        total += sums
    result = tl.sum(total, 1)
    if bias is not None:
        result += tl.load(bias + columns, columns < outputs, 0.0).to(tl.float32)
    tl.store(out + columns, result, columns < outputs)


@triton.jit(do_not_specialize=["count"])
def product_kernel(
    out, parts, x, x_scales, matrix, bias, x_stride, count,
    SEGMENTS: tl.constexpr, ONE_GROUP: tl.constexpr, ROWS: tl.constexpr, OUTPUTS: tl.constexpr, INPUTS: tl.constexpr,
):  # fmt: skip
    """The grid is row tiles by output tiles by splits of the inputs. Several splits leave their sums in `parts`.

    A split is `SEGMENTS` segments, each of which is summed from 0. `x_scales` has a scale for each step of a row.

    The product is transposed, since only the left factor can reach the tensor cores of sm_90 from registers.
    """
    outputs, inputs = matrix.outputs, count_inputs(matrix)
    rows = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)[None, :]).to(tl.int64)
    columns = tl.program_id(1) * OUTPUTS + tl.arange(0, OUTPUTS)[:, None]
    weight_rows = tl.minimum(columns, outputs - 1)
    split, splits = tl.program_id(2), tl.num_programs(2)
    steps = (inputs + INPUTS - 1) // INPUTS
    total = tl.full((OUTPUTS, ROWS), 0.0, tl.float32)
    for turn in range(SEGMENTS):
        segment, segments = split * SEGMENTS + turn, splits * SEGMENTS
        part = tl.full((OUTPUTS, ROWS), 0.0, tl.float32)
        for step in range(segment * steps // segments, (segment + 1) * steps // segments):
            places = step * INPUTS + tl.arange(0, INPUTS)[:, None]
            right = tl.load(x + rows * x_stride + places, (rows < count) & (places < inputs), 0.0)
            scales = None if x_scales is None else tl.load(x_scales + rows * steps + step, rows < count, 0.0)
            part = add_product(part, matrix, weight_rows, step * INPUTS, right, scales, ONE_GROUP)
        if bias is not None:
            part += tl.load(bias + columns, columns < tl.where(segment == 0, outputs, 0), 0.0).to(tl.float32)
        total = part if SEGMENTS == 1 else total + part
    inside = (rows < count) & (columns < outputs)
    if splits == 1:
        tl.store(out + rows * outputs + columns, total, inside)
    else:
        tl.store(parts + (split * count + rows) * outputs + columns, total, inside)


@triton.jit(do_not_specialize=["splits"])
def sum_kernel(out, parts, outputs, splits, SPLITS: tl.constexpr, COLUMNS: tl.constexpr):
    """Add up the splits in order. Atomic adds would save this launch, but not give the same bits twice."""
    row, columns = tl.program_id(0), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    total = tl.full((COLUMNS,), 0.0, tl.float32)
    for split in tl.static_range(SPLITS):
        sources = parts + (split * tl.num_programs(0) + row) * outputs + columns
        total += tl.load(sources, columns < tl.where(split < splits, outputs, 0), 0.0)
    tl.store(out + row * outputs + columns, total, columns < outputs)


def multiply(x: Tensor, matrix: Matrix, hardware: Hardware) -> Tensor:
    if matrix.order is not None:
        x = x.index_select(1, matrix.order)
    if not len(x):
        return x.new_empty(0, matrix.shape[0])
    if hardware.reproducible:
        return multiply_tiles(x, matrix, hardware)
    if matrix.vendor is not None and matrix.vendor.suits(len(x)):
        out = matrix.vendor(x)
        if matrix.bias is not None:
            out.add_(matrix.bias)
        return out
    stored = matrix.stored
    span = per_load(matrix)
    if 0 < stored.BLOCK.value < span:
        span = stored.BLOCK.value
    spans_share_scales = stored.group_size == matrix.shape[1] or stored.group_size % span == 0
    if len(x) == 1 and spans_share_scales and stored.codebook is None:
        return multiply_vector(x.contiguous(), matrix, span, hardware)
    if matrix.quantized and len(x) <= FEW_PRODUCT_ROWS:
        return multiply_tiles(x, matrix, hardware)
    if matrix.takes_fp8_rows(x.dtype, hardware):
        return multiply_tiles(x, matrix, hardware, in_fp8=True)
    return functional.linear(x, widened(matrix, x.dtype), matrix.bias)


def per_load(matrix: Matrix) -> int:
    """How many weights a thread loads at once."""
    per_element = 2 if matrix.stored.NIBBLES.value else 1
    return LOAD_BYTES * per_element // matrix.stored.data.itemsize


def multiply_vector(x: Tensor, matrix: Matrix, span: int, hardware: Hardware) -> Tensor:
    outputs = matrix.shape[0]
    tile = QUANTIZED_VECTOR_TILE if matrix.quantized else PLAIN_VECTOR_TILE
    out = x.new_empty(1, outputs)
    vector_kernel[(ceil_div(outputs, tile.outputs),)](
        out, x, matrix.stored, matrix.bias,
        SPAN=span, OUTPUTS=tile.outputs, INPUTS=tile.bytes // LOAD_BYTES * per_load(matrix),
        num_warps=tile.warps, num_stages=1, **early(hardware),
    )  # fmt: skip
    return out


def multiply_tiles(x: Tensor, matrix: Matrix, hardware: Hardware, *, in_fp8: bool = False) -> Tensor:
    tile = FP8_TILE if in_fp8 else product_tile(len(x), x.dtype, hardware)
    rows = len(x)
    outputs, inputs = matrix.shape
    step, one_group = matrix.step(tile.inputs)
    out = x.new_empty(rows, outputs)
    grid = ceil_div(rows, tile.rows), ceil_div(outputs, tile.outputs)
    # Each split's sums are written and read again, which only few rows can afford.
    if hardware.reproducible:
        programs = ceil_div(matrix.unsharded_outputs, product_tile(1, x.dtype, hardware).outputs)
        segments = hardware.splits(programs, MOST_SEGMENTS)
        splits = segments if rows <= FEW_PRODUCT_ROWS else 1
    else:
        segments = splits = hardware.splits(math.prod(grid), min(MOST_SPLITS, 256 // rows, inputs // step))
    parts = x.new_empty(splits * out.numel() if splits > 1 else 0, dtype=torch.float32)
    x, x_scales = round_groups(x) if in_fp8 else (x, None)
    product_kernel[*grid, splits](
        out, parts, x, x_scales, matrix.stored, matrix.bias, row_stride(x), rows,
        SEGMENTS=segments // splits, ONE_GROUP=one_group,
        ROWS=tile.rows, OUTPUTS=tile.outputs, INPUTS=step, num_warps=tile.warps, num_stages=tile.stages,
    )  # fmt: skip
    if splits > 1:
        sum_kernel[rows, ceil_div(outputs, COLUMNS)](out, parts, outputs, splits, MOST_SPLITS, COLUMNS)
    return out
