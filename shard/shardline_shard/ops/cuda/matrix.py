# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators
"""Products with, and rows of, weight matrices. Quantized values are widened tile by tile, in registers."""

import math
from dataclasses import dataclass
from typing import Self

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional

from shardline_shard.ops.cuda.fp8 import readable, widen
from shardline_shard.ops.cuda.tiles import Hardware, ceil_div, product_tile, row_stride
from shardline_shard.ops.interface import Weight

MOST_SPLITS = 8
COLUMNS = 1024


@dataclass(frozen=True, slots=True)
class Matrix:
    """A `Weight` on the device."""

    values: Tensor
    nibbles: bool
    """Whether a byte of `values` is two 4-bit integers. Otherwise uint8 stands for e4m3."""
    bias: Tensor | None
    scales: Tensor | None
    """`[groups, outputs]`, as is `zeros`, so that a tile's scales are adjacent."""
    zeros: Tensor | None
    order: Tensor | None

    @classmethod
    def pack(cls, weight: Weight, device: torch.device, dtype: torch.dtype, hardware: Hardware) -> Self:
        def by_group(tensor: Tensor | None) -> Tensor | None:
            return None if tensor is None else tensor.to(device).T.contiguous()

        values = weight.values.to(device, dtype if weight.scales is None else None).contiguous()
        return cls(
            values=readable(values, hardware),
            nibbles=values.dtype == torch.uint8,
            bias=None if weight.bias is None else weight.bias.to(device, dtype).contiguous(),
            scales=by_group(weight.scales),
            zeros=by_group(weight.zeros),
            order=None if weight.order is None else weight.order.to(device),
        )

    @property
    def shape(self) -> tuple[int, int]:
        return self.values.shape[0], self.values.shape[1] * (2 if self.nibbles else 1)

    @property
    def group_size(self) -> int:
        return self.shape[1] // (1 if self.scales is None else len(self.scales))


@triton.jit
def small_to_float(x):
    """Convert integers in [0, 2**23) by placing them in a float's mantissa: the instruction for it is slower."""
    return (x.to(tl.int32) | 0x4B000000).to(tl.float32, bitcast=True) - 8388608.0


@triton.jit
def load_weights(
    values, scales, zeros, rows, start, outputs, inputs, group_size,
    NIBBLES: tl.constexpr, ONE_GROUP: tl.constexpr, INPUTS: tl.constexpr,
):  # fmt: skip
    """Return float32 `[rows, INPUTS]` from column `start` on, finite past the last column.

    `rows` is `[n, 1]` and inside the matrix. `ONE_GROUP` promises that these columns share their scale.
    """
    columns = start + tl.arange(0, INPUTS)[None, :]
    if NIBBLES:
        places = start // 2 + tl.arange(0, INPUTS // 2)[None, :]
        packed = tl.load(values + rows.to(tl.int64) * (inputs // 2) + places, places < inputs // 2, 0)
        weights = small_to_float(tl.interleave(packed & 15, packed >> 4))
    else:
        stored = tl.load(values + rows.to(tl.int64) * inputs + columns, columns < inputs, 0.0)
        if stored.dtype == tl.int8:
            weights = small_to_float(stored.to(tl.int32) + 128) - 128.0
        else:
            weights = widen(stored, tl.float32)
    if scales is not None:
        groups = (start if ONE_GROUP else tl.minimum(columns, inputs - 1)) // group_size
        if zeros is not None:
            weights -= tl.load(zeros + groups * outputs + rows)
        weights *= tl.load(scales + groups * outputs + rows)
    return weights


@triton.jit(do_not_specialize=["count"])
def product_kernel(
    out, parts, x, values, scales, zeros, bias, x_stride, count, outputs, inputs, group_size,
    NIBBLES: tl.constexpr, ONE_GROUP: tl.constexpr, ROWS: tl.constexpr, OUTPUTS: tl.constexpr, INPUTS: tl.constexpr,
):  # fmt: skip
    """The grid is row tiles by output tiles by splits of the inputs. Several splits leave their sums in `parts`."""
    rows = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]).to(tl.int64)
    columns = tl.program_id(1) * OUTPUTS + tl.arange(0, OUTPUTS)
    weight_rows = tl.minimum(columns, outputs - 1)[:, None]
    split, splits = tl.program_id(2), tl.num_programs(2)
    steps = (inputs + INPUTS - 1) // INPUTS
    total = tl.full((ROWS, OUTPUTS), 0.0, tl.float32)
    for step in range(split * steps // splits, (split + 1) * steps // splits):
        places = step * INPUTS + tl.arange(0, INPUTS)[None, :]
        left = tl.load(x + rows * x_stride + places, (rows < count) & (places < inputs), 0.0)
        right = load_weights(
            values, scales, zeros, weight_rows, step * INPUTS, outputs, inputs, group_size, NIBBLES, ONE_GROUP, INPUTS
        )
        total = tl.dot(left, tl.trans(right.to(left.dtype)), total, input_precision="ieee")
    if bias is not None:
        total += tl.load(bias + columns, columns < tl.where(split == 0, outputs, 0), 0.0).to(tl.float32)[None, :]
    inside = (rows < count) & (columns < outputs)[None, :]
    if splits == 1:
        tl.store(out + rows * outputs + columns[None, :], total, inside)
    else:
        tl.store(parts + (split * count + rows) * outputs + columns[None, :], total, inside)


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
    if matrix.scales is None:
        return functional.linear(x, matrix.values, matrix.bias)
    rows, (outputs, inputs) = len(x), matrix.shape
    out = x.new_empty(rows, outputs)
    if not rows:
        return out
    tile = product_tile(rows, x.dtype)
    # A step that stays inside one group loads one scale per output. Groups too small for that get one per weight.
    step = tile.inputs if matrix.group_size == inputs else math.gcd(tile.inputs, matrix.group_size)
    one_group, step = step >= 32, max(step, 32)
    grid = ceil_div(rows, tile.rows), ceil_div(outputs, tile.outputs)
    # Each split's sums are written and read again, which only few rows can afford.
    splits = hardware.splits(math.prod(grid), min(MOST_SPLITS, 256 // rows, inputs // step))
    parts = x.new_empty(splits * out.numel() if splits > 1 else 0, dtype=torch.float32)
    product_kernel[*grid, splits](
        out, parts, x, matrix.values, matrix.scales, matrix.zeros, matrix.bias,
        row_stride(x), rows, outputs, inputs, matrix.group_size, NIBBLES=matrix.nibbles, ONE_GROUP=one_group,
        ROWS=tile.rows, OUTPUTS=tile.outputs, INPUTS=step, num_warps=tile.warps, num_stages=tile.stages,
    )  # fmt: skip
    if splits > 1:
        sum_kernel[rows, ceil_div(outputs, COLUMNS)](out, parts, outputs, splits, MOST_SPLITS, COLUMNS)
    return out


@triton.jit(do_not_specialize=["ids"])
def embed_kernel(
    out, ids, values, scales, zeros, add, add_stride, outputs, inputs, group_size, scale,
    NIBBLES: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    row, start = tl.program_id(0).to(tl.int64), tl.program_id(1) * COLUMNS
    columns = start + tl.arange(0, COLUMNS)[None, :]
    token = tl.load(ids + row + tl.full((1, 1), 0, tl.int32))
    held = (token >= 0) & (token < outputs)
    x = load_weights(
        values, scales, zeros, tl.where(held, token, 0), start, outputs, inputs, group_size, NIBBLES, False, COLUMNS
    )
    x = tl.where(held, x * scale, 0.0)
    if add is not None:
        x += tl.load(add + row * add_stride + columns, columns < inputs, 0.0).to(tl.float32)
    tl.store(out + row * inputs + columns, x, columns < inputs)


def embed(ids: Tensor, matrix: Matrix, scale: float, add: Tensor | None, dtype: torch.dtype) -> Tensor:
    outputs, inputs = matrix.shape
    out = ids.new_empty(len(ids), inputs, dtype=dtype)
    embed_kernel[len(ids), ceil_div(inputs, COLUMNS)](
        out, ids.contiguous(), matrix.values, matrix.scales, matrix.zeros, add, 0 if add is None else row_stride(add),
        outputs, inputs, matrix.group_size, float(scale), NIBBLES=matrix.nibbles, COLUMNS=COLUMNS,
    )  # fmt: skip
    return out
