# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators
"""Weight matrices on the device, and reading them: by the tile, by the row, or whole."""

import math
from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
import triton
import triton.language as tl
from torch import Tensor

from shardline_shard.ops.cuda.codebook import KernelCodebook, decode_octets, kernel_codebook
from shardline_shard.ops.cuda.fp8 import GROUP, readable, widen
from shardline_shard.ops.cuda.tiles import Hardware, ceil_div, row_stride
from shardline_shard.ops.cuda.vendor import Fp8Product, GemliteProduct, Int4Product
from shardline_shard.ops.interface import FP4, Weight

WIDENED_OUTPUTS = 32
COLUMNS = 1024

VendorProduct = GemliteProduct | Int4Product | Fp8Product


class KernelMatrix(NamedTuple):
    """A matrix as one argument of a kernel. Tables are `[groups, outputs]`, so that a tile's entries are adjacent."""

    data: Tensor
    """`[outputs, width]`, or as int32 `GemliteProduct.words`."""
    high: Tensor | None
    """uint8: the bits above the fourth, lowest input first."""
    scales: Tensor | None
    """uint8 stands for e4m3. int8 stands for e8m0 beside 4-bit floats, and for uint8 beside mins."""
    zeros: Tensor | None
    mins: Tensor | None
    super_scales: Tensor | None
    super_mins: Tensor | None
    codebook: KernelCodebook | None
    outputs: int
    width: int
    """Of `data`, or with a codebook the inputs. Triton uses wide loads only if it sees this to be a multiple of 16."""
    group_size: int
    super_size: int
    NIBBLES: tl.constexpr
    """Whether a byte of `data` is two values. Otherwise uint8 stands for e4m3."""
    E2M1: tl.constexpr
    HIGH_BITS: tl.constexpr
    OFFSET: tl.constexpr
    """What was added to signed integers."""
    BLOCK: tl.constexpr
    """The `group_size` of a block format, in which it is 16 or 32 unless there is a codebook. Otherwise 0."""


@dataclass(frozen=True, slots=True)
class Matrix:
    """A `Weight` on the device."""

    stored: KernelMatrix
    shape: tuple[int, int]
    bias: Tensor | None
    order: Tensor | None
    vendor: VendorProduct | None
    """Another maker's quantized matmul, if `--cuda-kernels` asks for it and it supports this format."""
    unsharded_outputs: int

    @classmethod
    def pack(cls, weight: Weight, device: torch.device, dtype: torch.dtype, hardware: Hardware) -> Self:
        outputs, inputs = weight.shape
        floats, book = weight.values.dtype == FP4, weight.codebook

        def by_group(table: Tensor | None) -> Tensor | None:
            if table is None:
                return None
            if table.dtype in (torch.uint8, torch.float8_e8m0fnu):
                table = table.view(torch.int8)
            return readable(table.to(device).T.contiguous(), hardware)

        def size(table: Tensor | None) -> int:
            return inputs if table is None else inputs // table.shape[1]

        values = weight.values.view(torch.uint8) if floats else weight.values
        if weight.scales is None:
            values = values.to(device, dtype)
        values = values.to(device).contiguous()
        high, high_bits, offset = None, 0, 0
        if weight.bits < 8:
            if weight.mins is None:  # Signed values are stored unsigned.
                offset = 2 ** (weight.bits - 1)
            codes = (values + offset).view(torch.uint8)
            values = join_fields(codes & 15, 4)
            if weight.bits > 4:
                high_bits = weight.bits - 4
                high = join_fields(codes >> 4, high_bits)
        in_blocks = weight.scales is not None and weight.scales.dtype != torch.float32
        stored = KernelMatrix(
            readable(values, hardware),
            high,
            scales=by_group(weight.scales),
            zeros=by_group(weight.zeros),
            mins=by_group(weight.mins),
            super_scales=by_group(weight.super_scales),
            super_mins=by_group(weight.super_mins),
            codebook=None if book is None else kernel_codebook(book, device),
            outputs=outputs,
            width=values.shape[1] if book is None else inputs,
            group_size=size(weight.scales),
            super_size=size(weight.super_scales),
            NIBBLES=tl.constexpr(values.dtype == torch.uint8 and book is None),
            E2M1=tl.constexpr(floats),
            HIGH_BITS=tl.constexpr(high_bits),
            OFFSET=tl.constexpr(offset),
            BLOCK=tl.constexpr(size(weight.scales) if in_blocks else 0),
        )
        bias = None if weight.bias is None else weight.bias.to(device, dtype).contiguous()
        vendor: VendorProduct | None = None
        if "gemlite" in hardware.kernels:
            vendor = GemliteProduct.of(weight, values, offset, dtype)
            if vendor is not None:
                stored = stored._replace(data=vendor.words)
        if vendor is None and "torch-int4" in hardware.kernels:
            vendor = Int4Product.of(weight, values, offset)
        if vendor is None and "torch-fp8" in hardware.kernels:
            vendor = Fp8Product.of(weight, values)
        order = None if weight.order is None else weight.order.to(device)
        unsharded_outputs = outputs if weight.unsharded is None else weight.unsharded.outputs
        return cls(stored, weight.shape, bias, order, vendor, unsharded_outputs)

    @property
    def quantized(self) -> bool:
        return self.stored.scales is not None

    def takes_fp8_rows(self, dtype: torch.dtype, hardware: Hardware) -> bool:
        """Whether to round many rows of `dtype` to e4m3, and multiply on the fp8 tensor cores (W8A8)."""
        stored = self.stored
        if hardware.capability < 89 or hardware.reproducible or "w8a16" in hardware.kernels or dtype == torch.float32:
            return False
        if stored.data.dtype != torch.float8_e4m3fn or stored.zeros is not None or stored.BLOCK.value:
            return False
        return stored.group_size % GROUP == 0

    def step(self, most: int) -> tuple[int, bool]:
        """Return how many inputs to read at a time, and whether they share a scale."""
        if self.stored.BLOCK.value:
            return most, False
        group_size = self.stored.group_size
        step = most if group_size == self.shape[1] else math.gcd(most, group_size)
        return max(step, 32), step >= 32


def join_fields(fields: Tensor, bits: int) -> Tensor:
    """Put as many columns of uint8 in each byte as fit, the first lowest."""
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8, device=fields.device)
    joined: Tensor = (fields.unflatten(1, (-1, len(shifts))) << shifts).sum(dim=2, dtype=torch.uint8)
    return joined


@triton.jit
def small_to_float(x):
    """Convert integers in [-2**22, 2**22) by placing them in a float's mantissa: the instruction for it is slower."""
    return (x.to(tl.int32) + 0x4B400000).to(tl.float32, bitcast=True) - 12582912.0


@triton.jit
def e2m1_to_float(code):
    """Convert the low four bits. Moved into a float16's fields, the value is 2**14 times too small."""
    bits = ((code & 8) << 12 | (code & 7) << 9).to(tl.uint16)
    return bits.to(tl.float16, bitcast=True).to(tl.float32) * 16384.0


@triton.jit
def count_inputs(matrix):
    return matrix.width * (2 if matrix.NIBBLES else 1)


@triton.jit
def load_values(matrix, rows, start, INPUTS: tl.constexpr):
    """Return float32 `[rows, INPUTS]` from column `start` on, unscaled, and finite past the last column.

    `rows` is `[n, 1]` and inside the matrix.
    """
    first = matrix.data + rows.to(tl.int64) * matrix.width
    if matrix.NIBBLES:
        places = start // 2 + tl.arange(0, INPUTS // 2)[None, :]
        if matrix.data.dtype.element_ty == tl.int32:
            words = tl.load(matrix.data + (places // 4).to(tl.int64) * matrix.outputs + rows, places < matrix.width, 0)
            packed = (words >> places % 4 * 8) & 255
        else:
            packed = tl.load(first + places, places < matrix.width, 0)
        if matrix.E2M1:
            values = tl.interleave(e2m1_to_float(packed.to(tl.int32)), e2m1_to_float(packed.to(tl.int32) >> 4))
        else:
            both, odd = small_to_float(packed), small_to_float(packed.to(tl.int32) >> 4)
            values = tl.interleave(both - 16.0 * odd, odd)
        if matrix.high is not None:
            values += 16.0 * load_high_bits(matrix, rows, start, INPUTS)
        if matrix.OFFSET != 0:
            values -= matrix.OFFSET
    else:
        columns = start + tl.arange(0, INPUTS)[None, :]
        stored = tl.load(first + columns, columns < matrix.width, 0.0)
        values = small_to_float(stored) if stored.dtype == tl.int8 else widen(stored, tl.float32)
    return values


@triton.jit
def load_high_bits(matrix, rows, start, INPUTS: tl.constexpr):
    EACH: tl.constexpr = 8 // matrix.HIGH_BITS
    MASK: tl.constexpr = 1 if matrix.HIGH_BITS == 1 else 3
    width = count_inputs(matrix) // EACH
    places = start // EACH + tl.arange(0, INPUTS // EACH)[None, :]
    packed = tl.load(matrix.high + rows.to(tl.int64) * width + places, places < width, 0).to(tl.int32)
    fields = (packed[:, :, None] >> tl.arange(0, EACH)[None, None, :] * matrix.HIGH_BITS) & MASK
    return tl.reshape(small_to_float(fields), rows.shape[0], INPUTS)


@triton.jit
def load_table(matrix, table, supers, rows, columns):
    """Return the float32 scales, zeros or mins of `columns`, which are inside the matrix."""
    stored = tl.load(table + columns // matrix.group_size * matrix.outputs + rows)
    if stored.dtype != tl.int8:
        entries = widen(stored, tl.float32)
    elif matrix.E2M1:
        entries = ((stored.to(tl.int32) & 255) << 23).to(tl.float32, bitcast=True)
    elif matrix.mins is not None:
        entries = small_to_float(stored.to(tl.int32) & 255)
    else:
        entries = small_to_float(stored)
    if supers is not None:
        entries *= tl.load(supers + columns // matrix.super_size * matrix.outputs + rows).to(tl.float32)
    return entries


@triton.jit
def load_weights(matrix, rows, start, ONE_GROUP: tl.constexpr, INPUTS: tl.constexpr):
    """As `load_values`, but the weights that they stand for. `ONE_GROUP` promises that these columns share a scale."""
    if matrix.codebook is not None:
        weights = load_coded(matrix, rows, start, INPUTS)
    else:
        weights = load_scaled(matrix, rows, start, ONE_GROUP, INPUTS)
    return weights


@triton.jit
def load_coded(matrix, rows, start, INPUTS: tl.constexpr):
    firsts = tl.minimum(start + 8 * tl.arange(0, INPUTS // 8)[None, :], matrix.width - 8)
    blocks = matrix.data + (rows.to(tl.int64) * (matrix.width // 32) + firsts // 32) * matrix.codebook.BYTES
    scales = load_table(matrix, matrix.scales, None, rows, firsts)
    mins = scales
    if matrix.mins is not None:
        mins = load_table(matrix, matrix.mins, None, rows, firsts)
    return tl.reshape(decode_octets(matrix.codebook, blocks, firsts // 8 % 4, scales, mins), rows.shape[0], INPUTS)


@triton.jit
def load_scaled(matrix, rows, start, ONE_GROUP: tl.constexpr, INPUTS: tl.constexpr):
    weights, last = load_values(matrix, rows, start, INPUTS), count_inputs(matrix) - 1
    if matrix.BLOCK != 0:
        # The tensor comes first: in Triton 3.7's interpreter, a constexpr times a tensor is a constexpr.
        firsts = tl.minimum(start + tl.arange(0, INPUTS // matrix.BLOCK)[None, :] * matrix.BLOCK, last)
        blocks = tl.reshape(weights, rows.shape[0], INPUTS // matrix.BLOCK, matrix.BLOCK)
        blocks *= load_table(matrix, matrix.scales, matrix.super_scales, rows, firsts)[:, :, None]
        if matrix.mins is not None:
            blocks -= load_table(matrix, matrix.mins, matrix.super_mins, rows, firsts)[:, :, None]
        weights = tl.reshape(blocks, rows.shape[0], INPUTS)
    elif matrix.scales is not None:
        columns = start if ONE_GROUP else tl.minimum(start + tl.arange(0, INPUTS)[None, :], last)
        if matrix.zeros is not None:
            weights -= load_table(matrix, matrix.zeros, None, rows, columns)
        weights *= load_table(matrix, matrix.scales, None, rows, columns)
    return weights


@triton.jit
def add_product(total, matrix, rows, start, right, right_scales, ONE_GROUP: tl.constexpr):
    """Add to `total` the weights from column `start` on, times `right`, which is `[inputs, n]`.

    With `right_scales`, `[1, n]`, both factors are e4m3, and these inputs are inside the matrix and share a scale.
    """
    INPUTS: tl.constexpr = right.shape[0]
    if right_scales is None:
        left = load_weights(matrix, rows, start, ONE_GROUP, INPUTS)
        total = tl.dot(left.to(right.dtype), right, total, input_precision="ieee")
    else:
        left = tl.load(matrix.data + rows.to(tl.int64) * matrix.width + start + tl.arange(0, INPUTS)[None, :])
        total += (
            tl.dot(left, right) * load_table(matrix, matrix.scales, matrix.super_scales, rows, start) * right_scales
        )
    return total


@triton.jit
def widen_kernel(out, matrix, ONE_GROUP: tl.constexpr, OUTPUTS: tl.constexpr, INPUTS: tl.constexpr):
    outputs, inputs = matrix.outputs, count_inputs(matrix)
    rows, start = tl.program_id(1) * OUTPUTS + tl.arange(0, OUTPUTS)[:, None], tl.program_id(0) * INPUTS
    columns = start + tl.arange(0, INPUTS)[None, :]
    weights = load_weights(matrix, tl.minimum(rows, outputs - 1), start, ONE_GROUP, INPUTS)
    tl.store(out + rows.to(tl.int64) * inputs + columns, weights, (rows < outputs) & (columns < inputs))


def widened(matrix: Matrix, dtype: torch.dtype) -> Tensor:
    if not matrix.quantized:
        return matrix.stored.data
    (outputs, inputs), (step, one_group) = matrix.shape, matrix.step(128)
    out = matrix.stored.data.new_empty(outputs, inputs, dtype=dtype)
    widen_kernel[ceil_div(inputs, step), ceil_div(outputs, WIDENED_OUTPUTS)](
        out, matrix.stored, ONE_GROUP=one_group, OUTPUTS=WIDENED_OUTPUTS, INPUTS=step
    )
    return out


@triton.jit(do_not_specialize=["ids"])
def embed_kernel(out, ids, matrix, add, add_stride, scale, COLUMNS: tl.constexpr):
    row, start, inputs = tl.program_id(0).to(tl.int64), tl.program_id(1) * COLUMNS, count_inputs(matrix)
    columns = start + tl.arange(0, COLUMNS)[None, :]
    token = tl.load(ids + row + tl.full((1, 1), 0, tl.int32))
    held = (token >= 0) & (token < matrix.outputs)
    x = tl.where(held, load_weights(matrix, tl.where(held, token, 0), start, False, COLUMNS) * scale, 0.0)
    if add is not None:
        x += tl.load(add + row * add_stride + columns, columns < inputs, 0.0).to(tl.float32)
    tl.store(out + row * inputs + columns, x, columns < inputs)


def embed(ids: Tensor, matrix: Matrix, scale: float, add: Tensor | None, dtype: torch.dtype) -> Tensor:
    inputs = matrix.shape[1]
    out = ids.new_empty(len(ids), inputs, dtype=dtype)
    embed_kernel[len(ids), ceil_div(inputs, COLUMNS)](
        out, ids.contiguous(), matrix.stored, add, 0 if add is None else row_stride(add), float(scale), COLUMNS=COLUMNS
    )
    return out
