# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators
"""8-bit floats on any GPU. Before sm_89 Triton refuses even a pointer to e4m3, so there it travels as bytes."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from shardline_shard.ops.cuda.tiles import Hardware, ceil_div, row_stride

MANTISSA_BITS = {torch.float8_e4m3fn: 3, torch.float8_e5m2: 2}
LARGEST_E4M3 = tl.constexpr(torch.finfo(torch.float8_e4m3fn).max)
GROUP = 128
"""How many activations share a scale when they are rounded to e4m3, as in the training of block-scaled models."""
GROUPS_AT_ONCE = 16


def readable(tensor: Tensor, hardware: Hardware) -> Tensor:
    """The view of a tensor that a kernel can load and pass to `widen`."""
    if tensor.dtype == torch.float8_e4m3fn and hardware.capability < 89:
        return tensor.view(torch.uint8)
    return tensor


@triton.jit
def widen(x, dtype: tl.constexpr):
    """Convert floats of any size, taking bytes to be e4m3."""
    if x.dtype == tl.uint8:
        bits = x.to(tl.uint16)
        # Moved into a float16's fields, the value is 256 times too small, subnormals included.
        x = ((bits & 0x80) << 8 | (bits & 0x7F) << 7).to(tl.float16, bitcast=True) * 256.0
    elif x.dtype.primitive_bitwidth == 8:
        x = x.to(tl.float16)
    return x.to(dtype)


@triton.jit
def narrow(x, MANTISSA: tl.constexpr):
    """Return the bytes of the nearest finite e4m3 or e5m2, ties to even."""
    BIAS: tl.constexpr = 7 if MANTISSA == 3 else 15
    LARGEST: tl.constexpr = 448.0 if MANTISSA == 3 else 57344.0
    DROPPED: tl.constexpr = 23 - MANTISSA
    x = x.to(tl.float32)
    size = tl.minimum(tl.abs(x), LARGEST)
    bits = size.to(tl.int32, bitcast=True)
    rounded = (bits + ((1 << DROPPED - 1) - 1) + (bits >> DROPPED & 1)) >> DROPPED
    normal = rounded - (127 - BIAS << MANTISSA)
    # Adding a power of two whose last place is the smallest subnormal leaves the rounded count in the low bits.
    subnormal = (size + (1 << DROPPED + 1 - BIAS)).to(tl.int32, bitcast=True) & 0xFF
    sign = x.to(tl.int32, bitcast=True) >> 24 & 0x80
    return (sign | tl.where(bits < (128 - BIAS << 23), subnormal, normal)).to(tl.uint8)


@triton.jit
def round_groups_kernel(out, scales, x, stride, groups, GROUP: tl.constexpr, GROUPS: tl.constexpr):
    row, numbers = tl.program_id(0).to(tl.int64), tl.program_id(1) * GROUPS + tl.arange(0, GROUPS)[:, None]
    columns, present = numbers * GROUP + tl.arange(0, GROUP)[None, :], numbers < groups
    given = tl.load(x + row * stride + columns, present, 0.0).to(tl.float32)
    sizes = tl.where(given == given, tl.abs(given), float("inf"))  # a NaN must show
    scale = tl.maximum(tl.max(sizes, 1), 1e-30)[:, None] / LARGEST_E4M3
    tl.store(scales + row * groups + numbers, scale, present)
    tl.store(out + row * groups * GROUP + columns, narrow(given / scale, 3), present)


def round_groups(x: Tensor) -> tuple[Tensor, Tensor]:
    """Return `x` in e4m3, and for each `GROUP` of its elements the float32 scale at which the largest just fits."""
    groups = x.shape[1] // GROUP
    rounded, scales = x.new_empty(x.shape, dtype=torch.uint8), x.new_empty(len(x), groups, dtype=torch.float32)
    round_groups_kernel[len(x), ceil_div(groups, GROUPS_AT_ONCE)](
        rounded, scales, x, row_stride(x), groups, GROUP, GROUPS_AT_ONCE
    )
    return rounded.view(torch.float8_e4m3fn), scales
