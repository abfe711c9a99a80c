# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators
"""Products with stacks of matrices: the experts of a mixture, and the heads of latent attention.

A pair is a row and one of its experts. One kernel sorts the pairs into tiles that each have one expert, on the device,
so the host launches the same grids whatever the routing.
"""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
import triton
import triton.language as tl
from torch import Tensor

from shardline_shard.ops.cuda.fp8 import GROUP, round_groups
from shardline_shard.ops.cuda.lora import add_lora
from shardline_shard.ops.cuda.matrix import Matrix, add_product, count_inputs
from shardline_shard.ops.cuda.pointwise import activate
from shardline_shard.ops.cuda.tiles import (
    SMALL_STACK_TILE,
    Hardware,
    ProductTile,
    ceil_div,
    padded,
    row_stride,
    stack_tile,
)
from shardline_shard.ops.interface import Activation, ExpertLora, ExpertSplit, Gather, LoraBank, Weight
from shardline_shard.ops.reference import dense

logger = logging.getLogger(__name__)

PAIRS_AT_ONCE = 1024
COLUMNS = 1024


@dataclass(frozen=True, slots=True)
class Matrices:
    """A stack, as one matrix with the outputs of all end to end."""

    matrix: Matrix
    count: int
    inputs: int
    """The columns of `x` that each reads, which an order may repeat."""
    orders: Tensor | None
    """`[count, columns]`"""

    @classmethod
    def pack(cls, weights: Sequence[Weight], device: torch.device, dtype: torch.dtype, hardware: Hardware) -> Self:
        if len({layout(weight) for weight in weights}) > 1:
            logger.warning("The experts of a layer are stored in different formats, and are widened to %s", dtype)
            weights = [widen(weight, dtype) for weight in weights]
        first, held = weights[0], [weight.tensors() for weight in weights]
        joined: dict[str, Any] = {name: torch.cat([tensors[name] for tensors in held]) for name in held[0]}
        hardware = replace(hardware, kernels=frozenset())  # other makers' products take no stacks
        matrix = Matrix.pack(replace(first, order=None, **joined), device, dtype, hardware)
        if first.order is None:
            return cls(matrix, len(weights), first.shape[1], None)
        orders = torch.stack([weight.order for weight in weights if weight.order is not None])
        return cls(matrix, len(weights), int(orders.max()) + 1, orders.to(device))

    @property
    def outputs(self) -> int:
        return self.matrix.shape[0] // self.count


def layout(weight: Weight) -> tuple[object, ...]:
    tensors = ((name, tensor.dtype, tensor.shape) for name, tensor in weight.tensors().items())
    return weight.bits, weight.codebook, weight.order is None, *tensors


def widen(weight: Weight, dtype: torch.dtype) -> Weight:
    bias = torch.zeros(weight.shape[0]) if weight.bias is None else weight.bias.float()
    return Weight(dense(weight).to(dtype), bias)


@triton.jit(do_not_specialize=["count"])
def deal_kernel(tiles, chosen, count, EXPERTS: tl.constexpr, ROWS: tl.constexpr, PAIRS: tl.constexpr):
    """Write one expert's pairs, in order, to the tiles that follow those of the experts before it."""
    expert, numbers = tl.program_id(0), tl.arange(0, EXPERTS)
    sizes = tl.full((EXPERTS,), 0, tl.int32)
    for start in range(0, count, PAIRS):
        pairs = start + tl.arange(0, PAIRS)
        sizes += tl.histogram(tl.load(chosen + pairs, pairs < count, EXPERTS - 1), EXPERTS)
    place = ROWS * tl.sum(tl.where(numbers < expert, (sizes + ROWS - 1) // ROWS, 0), 0)
    for start in range(0, count, PAIRS):
        pairs = start + tl.arange(0, PAIRS)
        own = tl.load(chosen + pairs, pairs < count, -1) == expert
        tl.store(tiles + place + tl.cumsum(own.to(tl.int32), 0) - 1, pairs, own)
        place += tl.sum(own.to(tl.int32), 0)


@triton.jit(do_not_specialize=["count"])
def stack_kernel(
    out, x, x_scales, tiles, chosen, orders, matrix, bias, count, each, x_stride, x_step, out_step, outputs,
    ONE_GROUP: tl.constexpr, ROWS: tl.constexpr, OUTPUTS: tl.constexpr, INPUTS: tl.constexpr,
):  # fmt: skip
    """The grid is tiles of pairs by tiles of outputs. A row has `each` pairs, whose inputs are `x_step` apart.

    Without `tiles`, pair `j` of every row goes through matrix `j`. `x_scales` has a scale for each `INPUTS` of `x`.
    """
    if tiles is not None:
        first = tl.load(tiles + tl.program_id(0) * ROWS)
        if first < 0:
            return
        expert = tl.load(chosen + first)
        pairs = tl.load(tiles + tl.program_id(0) * ROWS + tl.arange(0, ROWS)[None, :])
    else:
        expert = tl.program_id(0) % each
        pairs = (tl.program_id(0) // each * ROWS + tl.arange(0, ROWS)[None, :]) * each + expert
    present = (pairs >= 0) & (pairs < count)
    starts = (pairs // each).to(tl.int64) * x_stride + pairs % each * x_step
    inputs = count_inputs(matrix)
    columns = tl.program_id(1) * OUTPUTS + tl.arange(0, OUTPUTS)[:, None]
    weight_rows = expert * outputs + tl.minimum(columns, outputs - 1)
    total = tl.full((OUTPUTS, ROWS), 0.0, tl.float32)
    for start in range(0, inputs, INPUTS):
        places = start + tl.arange(0, INPUTS)[:, None]
        inside = places < inputs
        if orders is not None:
            places = tl.load(orders + expert * inputs + places, inside, 0)
        right = tl.load(x + starts + places, present & inside, 0.0)
        scales = None if x_scales is None else tl.load(x_scales + (starts + start) // INPUTS, present, 0.0)
        total = add_product(total, matrix, weight_rows, start, right, scales, ONE_GROUP)
    if bias is not None:
        total += tl.load(bias + weight_rows).to(tl.float32)
    tl.store(out + pairs.to(tl.int64) * out_step + columns, total, present & (columns < outputs))


@triton.jit
def mix_kernel(out, updates, weights, width, ACTIVE: tl.constexpr, COLUMNS: tl.constexpr):
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    total = tl.full((COLUMNS,), 0.0, tl.float32)
    for j in range(ACTIVE):
        update = tl.load(updates + (row * ACTIVE + j) * width + columns, columns < width, 0.0)
        total += update.to(tl.float32) * tl.load(weights + row * ACTIVE + j)
    tl.store(out + row * width + columns, total, columns < width)


@dataclass(frozen=True, slots=True)
class Pairs:
    rows: int
    each: int
    tile: ProductTile
    tiles: Tensor | None = None
    """`[tiles, tile.rows]`: pairs, and -1 where there is none."""
    chosen: Tensor | None = None

    def multiply(self, out: Tensor, x: Tensor, x_step: int, stack: Matrices, *, in_fp8: bool = False) -> Tensor:
        """Fill `out`, which has a row for each pair."""
        matrix, tile, x_scales = stack.matrix, self.tile, None
        if in_fp8:
            tile = replace(tile, inputs=GROUP)
            x, x_scales = round_groups(x)
        step, one_group = matrix.step(tile.inputs)
        if self.tiles is None:
            tiles = ceil_div(self.rows, tile.rows) * self.each
        else:
            tiles = len(self.tiles)
        stack_kernel[tiles, ceil_div(stack.outputs, tile.outputs)](
            out, x, x_scales, self.tiles, self.chosen, stack.orders, matrix.stored, matrix.bias,
            len(out), self.each, row_stride(x), x_step, row_stride(out), stack.outputs, ONE_GROUP=one_group,
            ROWS=tile.rows, OUTPUTS=tile.outputs, INPUTS=step, num_warps=tile.warps, num_stages=tile.stages,
        )  # fmt: skip
        return out


def deal(chosen: Tensor, experts: int, tile: ProductTile, *, has_others: bool = False) -> Pairs:
    """With `has_others`, a pair may have the number `experts`, and then gets no tile."""
    count = chosen.numel()
    tiles = chosen.new_full((min(count, count // tile.rows + experts), tile.rows), -1)
    numbers = experts + 1 if has_others else experts
    deal_kernel[(experts,)](tiles, chosen, count, max(32, padded(numbers)), tile.rows, PAIRS_AT_ONCE)
    return Pairs(len(chosen), chosen.shape[1], tile, tiles, chosen)


def mix_experts(
    x: Tensor, chosen: Tensor, weights: Tensor, ups: Sequence[Matrices], down: Matrices, activation: Activation,
    lora: ExpertLora | None, hardware: Hardware, gather: Gather | None = None, split: ExpertSplit | None = None,
) -> Tensor:  # fmt: skip
    (rows, active), count = chosen.shape, chosen.numel()
    out = x.new_empty(rows, down.outputs)
    own_columns, all_experts = slice(None), down.count
    if split is not None:
        chosen, all_experts = split.own_numbers(chosen), split.shares[-1].stop
        if hardware.reproducible:
            own_columns = slice(split.columns.start, split.columns.stop)
    if not rows:
        return out[:, own_columns]
    tile = stack_tile(count / all_experts, x.dtype, hardware)
    pairs = deal(chosen.contiguous(), down.count, tile, has_others=split is not None)

    def in_fp8(stack: Matrices) -> bool:
        has_many_rows = tile.rows > SMALL_STACK_TILE.rows
        return has_many_rows and stack.orders is None and stack.matrix.takes_fp8_rows(x.dtype, hardware)

    wide = x.new_empty(count, sum(up.outputs for up in ups))
    for columns, up in zip(wide.chunk(len(ups), dim=1), ups, strict=True):
        pairs.multiply(columns, x, 0, up, in_fp8=in_fp8(up))
    if lora is not None:
        slots, repeated = bank_slots(lora.down, down, chosen, lora.slots), x[:, None].expand(-1, active, -1)
        if split is not None:
            slots = slots.masked_fill(chosen.flatten() == down.count, 0)
        for columns, bank in zip(wide.chunk(len(lora.up), dim=1), lora.up, strict=True):
            add_lora(columns, repeated.flatten(0, 1).contiguous(), bank, slots, hardware)
    inner = activate(wide, activation, hardware)
    if gather is not None:
        inner = gather(inner)
    updates = x.new_empty(count, down.outputs)
    if split is not None:
        updates.zero_()  # Nothing writes the pairs of other ranks' experts.
    pairs.multiply(updates, inner.view(rows, -1), down.inputs, down, in_fp8=in_fp8(down))
    if lora is not None:
        add_lora(updates, inner, lora.down, slots, hardware)
    if split is not None and hardware.reproducible:
        split.group.merge(updates)
    mix_kernel[rows, ceil_div(down.outputs, COLUMNS)](out, updates, weights.contiguous(), down.outputs, active, COLUMNS)
    return out[:, own_columns].contiguous()


def linear_by_head(
    x: Tensor, stack: Matrices, lora: LoraBank | None, slots: Tensor | None, hardware: Hardware
) -> Tensor:
    rows, heads = len(x), stack.count
    width = x.shape[1] // heads
    kept = width - stack.inputs
    out = x.new_empty(rows * heads, kept + stack.outputs)
    if rows:
        Pairs(rows, heads, stack_tile(rows, x.dtype, hardware)).multiply(out[:, kept:], x[:, kept:], width, stack)
    if kept:
        out[:, :kept] = x.reshape(len(out), width)[:, :kept]
    if lora is not None and slots is not None:
        chosen = torch.arange(heads, dtype=slots.dtype, device=slots.device)[None]
        inputs = x.reshape(len(out), width)[:, kept:]
        add_lora(out[:, kept:], inputs, lora, bank_slots(lora, stack, chosen, slots), hardware)
    return out.view(rows, heads * out.shape[1])


def bank_slots(bank: LoraBank, stack: Matrices, chosen: Tensor, slots: Tensor) -> Tensor:
    """Each pair's slot in the bank of a stack."""
    return (chosen * (len(bank.ranks) // stack.count) + slots[:, None]).flatten()
