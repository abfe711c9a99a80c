# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators
"""Products with weight matrices.

- One row has a kernel of its own, which starts early and needs no second pass.
- A few rows widen quantized weights tile by tile, in registers.
- All else is left to torch.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional

from shardline_shard.ops.cuda.launch import early, take_turn
from shardline_shard.ops.cuda.matrix import Matrix, count_inputs, load_weights, widened
from shardline_shard.ops.cuda.tiles import (
    PLAIN_VECTOR_TILE,
    QUANTIZED_VECTOR_TILE,
    Hardware,
    ProductTile,
    ceil_div,
    product_tile,
    row_stride,
)

MOST_SPLITS = 8
COLUMNS = 1024
LOAD_BYTES = 16


@triton.jit
def vector_kernel(
    out, x, values, scales, zeros, bias, outputs, stored, group_size,
    NIBBLES: tl.constexpr, SPAN: tl.constexpr, OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    """A span is the weights that a thread loads at once. They share a scale, which is applied to their sum."""
    SPANS: tl.constexpr = INPUTS // SPAN
    inputs = count_inputs(stored, NIBBLES)
    columns = tl.program_id(0) * OUTPUTS + tl.arange(0, OUTPUTS)
    weight_rows = tl.minimum(columns, outputs - 1)[:, None]
    total = tl.full((OUTPUTS, SPANS), 0.0, tl.float32)
    for start in range(0, inputs, INPUTS):
        weights = load_weights(values, None, None, weight_rows, start, outputs, inputs, inputs, NIBBLES, True, INPUTS)
        take_turn(EARLY)
        places = start + tl.arange(0, INPUTS)[None, :]
        given = tl.load(x + places, places < inputs, 0.0).to(tl.float32)
        sums = tl.sum(tl.reshape(weights * given, OUTPUTS, SPANS, SPAN), 2)
        if scales is not None:
            groups = tl.minimum(start + SPAN * tl.arange(0, SPANS)[None, :], inputs - 1) // group_size
            if zeros is not None:
                sums -= tl.load(zeros + groups * outputs + weight_rows) * tl.sum(tl.reshape(given, 1, SPANS, SPAN), 2)
            sums *= tl.load(scales + groups * outputs + weight_rows)
        total += sums
    result = tl.sum(total, 1)
    if bias is not None:
        result += tl.load(bias + columns, columns < outputs, 0.0).to(tl.float32)
    tl.store(out + columns, result, columns < outputs)


@triton.jit(do_not_specialize=["count"])
def product_kernel(
    out, parts, x, values, scales, zeros, bias, x_stride, count, outputs, stored, group_size,
    NIBBLES: tl.constexpr, ONE_GROUP: tl.constexpr, ROWS: tl.constexpr, OUTPUTS: tl.constexpr, INPUTS: tl.constexpr,
):  # fmt: skip
    """The grid is row tiles by output tiles by splits of the inputs. Several splits leave their sums in `parts`.

    The product is transposed, since only the left factor can reach the tensor cores of sm_90 from registers.
    """
    inputs = count_inputs(stored, NIBBLES)
    rows = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)[None, :]).to(tl.int64)
    columns = tl.program_id(1) * OUTPUTS + tl.arange(0, OUTPUTS)[:, None]
    weight_rows = tl.minimum(columns, outputs - 1)
    split, splits = tl.program_id(2), tl.num_programs(2)
    steps = (inputs + INPUTS - 1) // INPUTS
    total = tl.full((OUTPUTS, ROWS), 0.0, tl.float32)
    for step in range(split * steps // splits, (split + 1) * steps // splits):
        places = step * INPUTS + tl.arange(0, INPUTS)[:, None]
        right = tl.load(x + rows * x_stride + places, (rows < count) & (places < inputs), 0.0)
        left = load_weights(
            values, scales, zeros, weight_rows, step * INPUTS, outputs, inputs, group_size, NIBBLES, ONE_GROUP, INPUTS
        )
        total = tl.dot(left.to(right.dtype), right, total, input_precision="ieee")
    if bias is not None:
        total += tl.load(bias + columns, columns < tl.where(split == 0, outputs, 0), 0.0).to(tl.float32)
    inside = (rows < count) & (columns < outputs)
    if splits == 1:
        tl.store(out + rows * outputs + columns, total, inside)
    else:
        tl.store(parts + (split * count + rows) * outputs + columns, total, inside)


@triton.jit(do_not_specialize=["splits"])
def sum_kernel(out, parts, outputs, splits, SPLITS: tl.constexpr, COLUMNS: tl.constexpr):
    """Add up the splits. Atomic adds would save this launch, but not give the same bits twice."""
    row, columns = tl.program_id(0), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    split = tl.arange(0, SPLITS)[:, None]
    sources = parts + (split * tl.num_programs(0) + row) * outputs + columns[None, :]
    part = tl.load(sources, (split < splits) & (columns < outputs)[None, :], 0.0)
    tl.store(out + row * outputs + columns, tl.sum(part, 0), columns < outputs)


def multiply(x: Tensor, matrix: Matrix, hardware: Hardware) -> Tensor:
    if matrix.order is not None:
        x = x.index_select(1, matrix.order)
    if not len(x):
        return x.new_empty(0, matrix.shape[0])
    span = LOAD_BYTES * (2 if matrix.nibbles else 1) // matrix.values.itemsize
    if len(x) == 1 and (matrix.group_size == matrix.shape[1] or matrix.group_size % span == 0):
        return multiply_vector(x.contiguous(), matrix, span, hardware)
    if matrix.scales is not None and (tile := product_tile(len(x), x.dtype)):
        return multiply_tiles(x, matrix, tile, hardware)
    return functional.linear(x, widened(matrix, x.dtype), matrix.bias)


def multiply_vector(x: Tensor, matrix: Matrix, span: int, hardware: Hardware) -> Tensor:
    outputs, tile = matrix.shape[0], PLAIN_VECTOR_TILE if matrix.scales is None else QUANTIZED_VECTOR_TILE
    out = x.new_empty(1, outputs)
    vector_kernel[(ceil_div(outputs, tile.outputs),)](
        out, x, matrix.values, matrix.scales, matrix.zeros, matrix.bias, *matrix.values.shape, matrix.group_size,
        NIBBLES=matrix.nibbles, SPAN=span, OUTPUTS=tile.outputs, INPUTS=tile.bytes // LOAD_BYTES * span,
        num_warps=tile.warps, num_stages=1, **early(hardware),
    )  # fmt: skip
    return out


def multiply_tiles(x: Tensor, matrix: Matrix, tile: ProductTile, hardware: Hardware) -> Tensor:
    rows, (outputs, inputs), (step, one_group) = len(x), matrix.shape, matrix.step(tile.inputs)
    out = x.new_empty(rows, outputs)
    grid = ceil_div(rows, tile.rows), ceil_div(outputs, tile.outputs)
    # Each split's sums are written and read again, which only few rows can afford.
    splits = hardware.splits(math.prod(grid), min(MOST_SPLITS, 256 // rows, inputs // step))
    parts = x.new_empty(splits * out.numel() if splits > 1 else 0, dtype=torch.float32)
    product_kernel[*grid, splits](
        out, parts, x, matrix.values, matrix.scales, matrix.zeros, matrix.bias,
        row_stride(x), rows, *matrix.values.shape, matrix.group_size, NIBBLES=matrix.nibbles, ONE_GROUP=one_group,
        ROWS=tile.rows, OUTPUTS=tile.outputs, INPUTS=step, num_warps=tile.warps, num_stages=tile.stages,
    )  # fmt: skip
    if splits > 1:
        sum_kernel[rows, ceil_div(outputs, COLUMNS)](out, parts, outputs, splits, MOST_SPLITS, COLUMNS)
    return out
