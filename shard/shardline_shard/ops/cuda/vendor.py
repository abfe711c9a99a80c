# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators
"""Other makers' quantized matmuls, which `--cuda-kernels` asks for. Each suits some matrices and some row counts."""

from dataclasses import dataclass
from typing import Self

import torch
import triton
import triton.language as tl
from torch import Tensor

from shardline_shard.ops.cuda.fp8 import LARGEST_E4M3, narrow
from shardline_shard.ops.cuda.tiles import row_stride
from shardline_shard.ops.interface import Weight
from shardline_shard.ops.reference import scaled

E4M3 = torch.float8_e4m3fn
COLUMNS = 2048
INT4_GROUP_SIZES = (32, 64, 128, 256)
INT4_INNER_TILES = 8
MOST_INT4_ROWS = 16
FEWEST_FP8_ROWS = 33
MOST_GEMLITE_ROWS = 256
GEMLITE_INPUTS = 1024
"""The most that its splits take in one step. It would read scales past the end of a matrix that ends within a step."""


def int4_group_size(weight: Weight) -> int | None:
    """For 4-bit integers in a shape that these kernels take."""
    outputs, inputs = weight.shape
    if (
        weight.scales is None
        or weight.codebook is not None
        or not (weight.values.dtype == torch.uint8 or weight.bits == 4)
    ):
        return None
    group_size = inputs // weight.scales.shape[1]
    if group_size not in INT4_GROUP_SIZES or inputs % (16 * INT4_INNER_TILES) or outputs % 16:
        return None
    return group_size


def int4_tables(weight: Weight, code: int) -> tuple[Tensor, Tensor]:
    """Return each group's scale, and the weight that the value `code` stands for. Both are `[outputs, groups]`."""
    assert weight.scales is not None
    scales = scaled(weight.scales, weight.super_scales)
    weights = code * scales
    if weight.zeros is not None:
        weights -= weight.zeros * scales
    if weight.mins is not None:
        weights -= scaled(weight.mins, weight.super_mins)
    return scales, weights


def unpaired(pairs: Tensor) -> Tensor:
    return torch.stack([pairs & 15, pairs >> 4], dim=2).flatten(1)


@dataclass(frozen=True, slots=True)
class Int4Product:
    """A second copy of 4-bit integers, in torch's layout. A code stands for `(code - 8) * scale + middle`."""

    codes: Tensor
    group_size: int
    table: Tensor
    """bfloat16 `[groups, outputs, 2]`: the scale and the middle."""

    @classmethod
    def of(cls, weight: Weight, pairs: Tensor, offset: int) -> Self | None:
        """`pairs` has the values plus `offset`, two to a byte, on the device."""
        group_size = int4_group_size(weight)
        if group_size is None:
            return None
        scales, middles = int4_tables(weight, 8 - offset)
        table = torch.stack([scales.T, middles.T], dim=2).to(pairs.device, torch.bfloat16).contiguous()
        if pairs.is_cuda:
            codes = torch._convert_weight_to_int4pack(pairs << 4 | pairs >> 4, INT4_INNER_TILES)  # even inputs high
        else:
            codes = torch._convert_weight_to_int4pack_for_cpu(unpaired(pairs).int(), INT4_INNER_TILES)
        return cls(codes, group_size, table)

    def suits(self, rows: int) -> bool:
        return rows <= MOST_INT4_ROWS

    def __call__(self, x: Tensor) -> Tensor:
        product = torch._weight_int4pack_mm if x.is_cuda else torch._weight_int4pack_mm_for_cpu
        return product(x.contiguous(), self.codes, self.group_size, self.table)


@dataclass(frozen=True, slots=True)
class GemliteProduct:
    """4-bit integers for GemLite's kernels. shardline's own read its `words` too, so there is only one copy."""

    tensors: list[Tensor]
    settings: list[int]

    @classmethod
    def of(cls, weight: Weight, pairs: Tensor, offset: int, dtype: torch.dtype) -> Self | None:
        """`pairs` has the values plus `offset`, two to a byte, on the device."""
        import gemlite  # Importing it needs a card.

        group_size, (outputs, inputs) = int4_group_size(weight), weight.shape
        if group_size is None or inputs % GEMLITE_INPUTS:
            return None
        gemlite.set_native_atomic_bfp16(False)  # Partial sums would lose too much in bfloat16.
        kind = gemlite.DType.FP16 if dtype == torch.float16 else gemlite.DType.BF16
        linear = gemlite.GemLiteLinear(4, group_size, inputs, outputs, input_dtype=kind, output_dtype=kind)
        scales, lowest = (table.to(pairs.device, dtype) for table in int4_tables(weight, -offset))
        linear.pack(unpaired(pairs), scales, zeros=lowest)
        linear.zeros.copy_(lowest.T)  # It keeps `-zeros * scales`, which is this, and a scale may be 0.
        return cls([tensor.data for tensor in linear.get_tensor_args()], linear.get_meta_args())

    @property
    def words(self) -> Tensor:
        """int32 `[inputs / 8, outputs]`, the first input lowest."""
        return self.tensors[0]

    def suits(self, rows: int) -> bool:
        return rows <= MOST_GEMLITE_ROWS

    def __call__(self, x: Tensor) -> Tensor:
        import gemlite

        out: Tensor = gemlite.forward_functional(x, None, self.tensors, self.settings)
        return out


@triton.jit
def quantize_kernel(out, scales, x, stride, width, COLUMNS: tl.constexpr):
    """Write a row as e4m3, with the scale at which its largest entry just fits."""
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, COLUMNS)
    sizes = tl.full((COLUMNS,), 1e-30, tl.float32)
    for start in range(0, width, COLUMNS):
        given = tl.load(x + row * stride + start + columns, start + columns < width, 0.0).to(tl.float32)
        sizes = tl.maximum(sizes, tl.where(given == given, tl.abs(given), float("inf")))  # a NaN must show
    scale = tl.max(sizes, 0) / LARGEST_E4M3
    tl.store(scales + row, scale)
    for start in range(0, width, COLUMNS):
        given = tl.load(x + row * stride + start + columns, start + columns < width, 0.0).to(tl.float32)
        tl.store(out + row * width + start + columns, narrow(given / scale, 3), start + columns < width)


@dataclass(frozen=True, slots=True)
class Fp8Product:
    """Rounds the activations to e4m3 too, with a scale for each row, and multiplies on the fp8 tensor cores."""

    values: Tensor
    scales: Tensor
    """float32 `[1, outputs]`"""

    @classmethod
    def of(cls, weight: Weight, values: Tensor) -> Self | None:
        """`values` are the weight's, on the device."""
        if values.dtype != E4M3 or weight.scales is None or weight.scales.shape[1] > 1 or weight.zeros is not None:
            return None
        if any(side % 16 for side in weight.shape):
            return None
        return cls(values, scaled(weight.scales, weight.super_scales).to(values.device).flatten()[None])

    def suits(self, rows: int) -> bool:
        return rows >= FEWEST_FP8_ROWS

    def __call__(self, x: Tensor) -> Tensor:
        rounded, scales = x.new_empty(x.shape, dtype=torch.uint8), x.new_empty(len(x), 1, dtype=torch.float32)
        quantize_kernel[(len(x),)](rounded, scales, x, row_stride(x), x.shape[1], COLUMNS, num_warps=8)
        return torch._scaled_mm(rounded.view(E4M3), self.values.T, scales, self.scales, out_dtype=x.dtype)
