# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators
"""Norms and activations."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from shardline_shard.ops.cuda.launch import early, take_turn
from shardline_shard.ops.cuda.tiles import Hardware, ceil_div, optional_row_stride, padded, row_stride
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
        row_stride(x), optional_row_stride(residual), width, float(norm.eps),
        CENTERED=norm.centered, COLUMNS=columns, num_warps=min(16, ceil_div(columns, 512)), **early(hardware),
    )  # fmt: skip
    return out, total


@triton.jit
def activate_kernel(
    out, source, stride, factors, factor_stride, width, sharpness, limit, up_shift,
    FUNCTION: tl.constexpr, COLUMNS: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    take_turn(EARLY)
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    inside = columns < width
    x = tl.load(source + row * stride + columns, inside, 0.0).to(tl.float32)
    if limit is not None:
        x = tl.minimum(x, limit)
    if FUNCTION == "silu":
        x = x / (1.0 + tl.exp(-sharpness * x))
    elif FUNCTION == "gelu":
        x = 0.5 * x * (1.0 + tl.erf(x * 0.7071067811865476))
    elif FUNCTION == "gelu_tanh":
        x = 0.5 * x * (1.0 + tanh(0.7978845608028654 * (x + 0.044715 * x * x * x)))
    elif FUNCTION == "sigmoid":
        x = 1.0 / (1.0 + tl.exp(-x))
    elif FUNCTION == "relu2":
        x *= tl.maximum(x, 0.0)
    elif FUNCTION == "relu":
        x = tl.maximum(x, 0.0)
    else:
        tl.static_assert(FUNCTION == "none")
    if factors is not None:
        up = tl.load(factors + row * factor_stride + columns, inside, 0.0).to(tl.float32)
        if limit is not None:
            up = tl.minimum(tl.maximum(up, -limit), limit) + up_shift
        x *= up
    tl.store(out + row * width + columns, x, inside)


def activate(x: Tensor, activation: Activation, hardware: Hardware) -> Tensor:
    factors = None
    if activation.gated:
        x, factors = x.chunk(2, dim=1)
    function, sharpness = activation.function, activation.sharpness
    return _activate(x, factors, function, hardware, sharpness, activation.limit, activation.up_shift)


def gate(x: Tensor, gate: Tensor, function: str | None, hardware: Hardware) -> Tensor:
    return _activate(gate, x, function or "none", hardware)


def _activate(
    x: Tensor,
    factors: Tensor | None,
    function: str,
    hardware: Hardware,
    sharpness: float = 1,
    limit: float | None = None,
    up_shift: float = 0,
) -> Tensor:
    rows, width = x.shape
    out = x.new_empty(x.shape)
    activate_kernel[rows, ceil_div(width, ACTIVATION_COLUMNS)](
        out, x, row_stride(x), factors, optional_row_stride(factors), width, float(sharpness),
        limit and float(limit), float(up_shift), FUNCTION=function, COLUMNS=ACTIVATION_COLUMNS, **early(hardware),
    )  # fmt: skip
    return out


@triton.jit
def add_kernel(out, x, y, gate, x_stride, y_stride, gate_stride, width, COLUMNS: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    inside = columns < width
    added = tl.load(y + row * y_stride + columns, inside, 0.0).to(tl.float32)
    if gate is not None:
        added /= 1.0 + tl.exp(-tl.load(gate + row * gate_stride).to(tl.float32))
    total = tl.load(x + row * x_stride + columns, inside, 0.0).to(tl.float32) + added
    tl.store(out + row * width + columns, total, inside)


def add(x: Tensor, y: Tensor, gate: Tensor | None) -> Tensor:
    out = x.new_empty(x.shape)
    add_kernel[len(x), ceil_div(x.shape[1], ACTIVATION_COLUMNS)](
        out, x, y, gate, row_stride(x), row_stride(y), optional_row_stride(gate), x.shape[1],
        COLUMNS=ACTIVATION_COLUMNS,
    )  # fmt: skip
    return out
