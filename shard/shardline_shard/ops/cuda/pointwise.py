# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators
"""Norms and activations."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from shardline_shard.ops.cuda.launch import early, take_turn
from shardline_shard.ops.cuda.tiles import Hardware, ceil_div, padded, row_stride
from shardline_shard.ops.interface import Activation, Norm

ACTIVATION_COLUMNS = 1024


@triton.jit
def tanh(x):
    # libdevice has one, but the interpreter could not run it.
    return 1.0 - 2.0 / (tl.exp(2.0 * x) + 1.0)


@triton.jit
def moments(x, inside, width, eps, CENTERED: tl.constexpr):
    """Return what a norm subtracts from, and multiplies, the last axis of float32 `x`, which is 0 outside."""
    mean = 0.0
    if CENTERED:
        mean = tl.sum(x, -1, keep_dims=True) / width
        x = tl.where(inside, x - mean, 0.0)
    return mean, tl.rsqrt(tl.sum(x * x, -1, keep_dims=True) / width + eps)


@triton.jit
def shifted(x, bias, columns, inside):
    if bias is not None:
        x += tl.load(bias + columns, inside, 0.0)
    return x


@triton.jit
def affine(x, weight, bias, columns, inside):
    return shifted(x * tl.load(weight + columns, inside, 0.0), bias, columns, inside)


@triton.jit
def norm_kernel(
    out, total, source, residual, weight, bias, source_stride, residual_stride, width, eps,
    CENTERED: tl.constexpr, COLUMNS: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    take_turn(EARLY)
    row = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, COLUMNS)
    inside = columns < width
    gain = tl.load(weight + columns, inside, 0.0)  # now, so that it arrives along with the rest
    x = tl.load(source + row * source_stride + columns, inside, 0.0)
    if residual is not None:
        other = tl.load(residual + row * residual_stride + columns, inside, 0.0)
        x = (x.to(tl.float32) + other.to(tl.float32)).to(x.dtype)
        tl.store(total + row * width + columns, x, inside)
    x = x.to(tl.float32)
    mean, factor = moments(x, inside, width, eps, CENTERED)
    tl.store(out + row * width + columns, shifted((x - mean) * factor * gain, bias, columns, inside), inside)


def add_norm(x: Tensor, residual: Tensor | None, norm: Norm, hardware: Hardware) -> tuple[Tensor, Tensor]:
    """Return the norm of `x + residual`, and that sum."""
    rows, width = x.shape
    out = x.new_empty(rows, width)
    total = x if residual is None else torch.empty_like(out)
    columns = padded(width)
    norm_kernel[(rows,)](
        out, total, x, residual, norm.weight, norm.bias,
        row_stride(x), 0 if residual is None else row_stride(residual), width, float(norm.eps),
        CENTERED=norm.centered, COLUMNS=columns, num_warps=min(16, ceil_div(columns, 512)), **early(hardware),
    )  # fmt: skip
    return out, total


@triton.jit
def activate_kernel(
    out, source, stride, width, FUNCTION: tl.constexpr, GATED: tl.constexpr, COLUMNS: tl.constexpr, EARLY: tl.constexpr
):
    take_turn(EARLY)
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    inside = columns < width
    x = tl.load(source + row * stride + columns, inside, 0.0).to(tl.float32)
    if FUNCTION == "silu":
        x = x / (1.0 + tl.exp(-x))
    elif FUNCTION == "gelu":
        x = 0.5 * x * (1.0 + tl.erf(x * 0.7071067811865476))
    elif FUNCTION == "gelu_tanh":
        x = 0.5 * x * (1.0 + tanh(0.7978845608028654 * (x + 0.044715 * x * x * x)))
    else:
        tl.static_assert(FUNCTION == "relu")
        x = tl.maximum(x, 0.0)
    if GATED:
        x *= tl.load(source + row * stride + width + columns, inside, 0.0).to(tl.float32)
    tl.store(out + row * width + columns, x, inside)


def activate(x: Tensor, activation: Activation, hardware: Hardware) -> Tensor:
    rows, width = len(x), x.shape[1] // (2 if activation.gated else 1)
    out = x.new_empty(rows, width)
    activate_kernel[rows, ceil_div(width, ACTIVATION_COLUMNS)](
        out, x, row_stride(x), width, FUNCTION=activation.function, GATED=activation.gated, COLUMNS=ACTIVATION_COLUMNS,
        **early(hardware),
    )  # fmt: skip
    return out
