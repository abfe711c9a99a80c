# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators
"""Weight matrices on the device, and reading them: by the tile, by the row, or whole."""

import math
from dataclasses import dataclass
from typing import Self

import torch
import triton
import triton.language as tl
from torch import Tensor

from shardline_shard.ops.cuda.fp8 import readable, widen
from shardline_shard.ops.cuda.tiles import Hardware, ceil_div, row_stride
from shardline_shard.ops.interface import Weight

WIDENED_OUTPUTS = 32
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

    def step(self, most: int) -> tuple[int, bool]:
        """Return how many inputs to read at a time, and whether they share a scale. If not, each loads its own."""
        step = most if self.group_size == self.shape[1] else math.gcd(most, self.group_size)
        return max(step, 32), step >= 32


@triton.jit
def small_to_float(x):
    """Convert integers in [-2**22, 2**22) by placing them in a float's mantissa: the instruction for it is slower."""
    return (x.to(tl.int32) + 0x4B400000).to(tl.float32, bitcast=True) - 12582912.0


@triton.jit
def count_inputs(stored, NIBBLES: tl.constexpr):
    """Kernels are given the stored width, since Triton uses wide loads only if it sees that to be a multiple of 16."""
    return stored * (2 if NIBBLES else 1)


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
        both, high = small_to_float(packed), small_to_float(packed.to(tl.int32) >> 4)
        weights = tl.interleave(both - 16.0 * high, high)
    else:
        stored = tl.load(values + rows.to(tl.int64) * inputs + columns, columns < inputs, 0.0)
        weights = small_to_float(stored) if stored.dtype == tl.int8 else widen(stored, tl.float32)
    if scales is not None:
        groups = (start if ONE_GROUP else tl.minimum(columns, inputs - 1)) // group_size
        if zeros is not None:
            weights -= tl.load(zeros + groups * outputs + rows)
        weights *= tl.load(scales + groups * outputs + rows)
    return weights


@triton.jit
def widen_kernel(
    out, values, scales, zeros, outputs, stored, group_size,
    NIBBLES: tl.constexpr, ONE_GROUP: tl.constexpr, OUTPUTS: tl.constexpr, INPUTS: tl.constexpr,
):  # fmt: skip
    inputs = count_inputs(stored, NIBBLES)
    rows, start = tl.program_id(1) * OUTPUTS + tl.arange(0, OUTPUTS)[:, None], tl.program_id(0) * INPUTS
    columns = start + tl.arange(0, INPUTS)[None, :]
    held = tl.minimum(rows, outputs - 1)
    weights = load_weights(values, scales, zeros, held, start, outputs, inputs, group_size, NIBBLES, ONE_GROUP, INPUTS)
    tl.store(out + rows.to(tl.int64) * inputs + columns, weights, (rows < outputs) & (columns < inputs))


def widened(matrix: Matrix, dtype: torch.dtype) -> Tensor:
    if matrix.scales is None:
        return matrix.values
    (outputs, inputs), (step, one_group) = matrix.shape, matrix.step(128)
    out = matrix.values.new_empty(outputs, inputs, dtype=dtype)
    widen_kernel[ceil_div(inputs, step), ceil_div(outputs, WIDENED_OUTPUTS)](
        out, matrix.values, matrix.scales, matrix.zeros, *matrix.values.shape, matrix.group_size,
        NIBBLES=matrix.nibbles, ONE_GROUP=one_group, OUTPUTS=WIDENED_OUTPUTS, INPUTS=step,
    )  # fmt: skip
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
