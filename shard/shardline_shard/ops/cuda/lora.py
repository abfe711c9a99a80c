# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators
"""Low-rank updates, with a different adapter for each row and no sorting of rows.

Rows are cut into tiles, and every row has programs. Those of the first row of a tile to use an adapter serve all
its rows in that tile, and the others leave. So a prefill reads its adapter once per tile, and the adapters of a
decode batch run side by side.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from shardline_shard.ops.cuda.tiles import Hardware, ceil_div, padded, row_stride
from shardline_shard.ops.interface import LoraBank

ROWS = 16
MOST_SPLITS = 8
TILE_BYTES = 16384


@triton.jit
def claim_rows(slots, ranks, count, ROWS: tl.constexpr):
    """Return this program's tile of rows, which of them it serves, their slot, and its rank, or 0 to leave."""
    row = tl.program_id(0)
    rows = row // ROWS * ROWS + tl.arange(0, ROWS)
    slot = tl.load(slots + row)
    served = tl.load(slots + rows, rows < count, -1) == slot
    first = tl.min(tl.where(served, rows, count), 0) == row
    return rows.to(tl.int64)[:, None], served[:, None], slot.to(tl.int64), tl.where(first, tl.load(ranks + slot), 0)


@triton.jit(do_not_specialize=["slots", "ranks", "count"])
def down_kernel(
    parts, x, down, slots, ranks, count, inputs, x_stride, slot_stride, rank_stride,
    ROWS: tl.constexpr, RANKS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """Write `x @ down.T` over one split of the inputs to `parts`, `[splits, rows, RANKS]`."""
    rows, served, slot, rank = claim_rows(slots, ranks, count, ROWS)
    if rank == 0:
        return
    split = tl.program_id(1)
    levels = tl.arange(0, RANKS)
    matrix = down + slot * slot_stride + levels[:, None] * rank_stride
    total = tl.full((ROWS, RANKS), 0.0, tl.float32)
    for step in range(split, (inputs + COLUMNS - 1) // COLUMNS, tl.num_programs(1)):
        columns = step * COLUMNS + tl.arange(0, COLUMNS)[None, :]
        left = tl.load(x + rows * x_stride + columns, served & (columns < inputs), 0.0)
        right = tl.load(matrix + columns, (levels < rank)[:, None] & (columns < inputs), 0.0)
        total = tl.dot(left, tl.trans(right), total, input_precision="ieee")
    tl.store(parts + (split * count + rows) * RANKS + levels[None, :], total, served)


@triton.jit(do_not_specialize=["slots", "ranks", "scales", "has_affine", "count", "splits"])
def up_kernel(
    out, parts, up, slots, ranks, scales, count, splits, outputs, out_stride, slot_stride, rank_stride,
    affine, has_affine, ROWS: tl.constexpr, RANKS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """Add `scale * sum(parts) @ up` to this program's share of the columns of `out`, and apply any affine map."""
    rows, served, slot, rank = claim_rows(slots, ranks, count, ROWS)
    if rank == 0:
        return
    levels = tl.arange(0, RANKS)
    total = tl.full((ROWS, RANKS), 0.0, tl.float32)
    for split in range(splits):
        total += tl.load(parts + (split * count + rows) * RANKS + levels[None, :], served, 0.0)
    left = total.to(up.dtype.element_ty)
    scale = tl.load(scales + slot)
    matrix = up + slot * slot_stride + levels[:, None] * rank_stride
    for step in range(tl.program_id(1), (outputs + COLUMNS - 1) // COLUMNS, tl.num_programs(1)):
        columns = step * COLUMNS + tl.arange(0, COLUMNS)[None, :]
        right = tl.load(matrix + columns, (levels < rank)[:, None] & (columns < outputs), 0.0)
        targets, inside = out + rows * out_stride + columns, served & (columns < outputs)
        update = tl.dot(left, right, input_precision="ieee") * scale
        values = tl.load(targets, inside, 0.0).to(tl.float32) + update
        if affine is not None:
            gains = affine + slot * 2 * outputs + columns
            counted = columns < outputs * tl.load(has_affine + slot)
            gain, shift = tl.load(gains, counted, 0.0), tl.load(gains + outputs, counted, 0.0)
            values = tl.where(counted, values + (values * gain.to(tl.float32) + shift.to(tl.float32)), values)
        tl.store(targets, values, inside)


def add_lora(out: Tensor, x: Tensor, bank: LoraBank, slots: Tensor, hardware: Hardware) -> None:
    (rows, inputs), outputs = x.shape, out.shape[1]
    if not rows:
        return
    assert bank.affine is None or bank.affine.is_contiguous()
    slots, ranks, tiles = slots.contiguous(), padded(bank.down.shape[1]), ceil_div(rows, ROWS)
    columns = min(128, max(32, TILE_BYTES // (ranks * x.dtype.itemsize)))
    splits = hardware.splits(1 if hardware.reproducible else tiles, min(MOST_SPLITS, ceil_div(inputs, columns)))
    parts = x.new_empty(splits, rows, ranks, dtype=torch.float32)
    down_kernel[rows, splits](
        parts, x, bank.down, slots, bank.ranks, rows, inputs,
        row_stride(x), bank.down.stride(0), row_stride(bank.down[0]), ROWS, ranks, columns, num_stages=2,
    )  # fmt: skip
    up_kernel[rows, hardware.splits(tiles, ceil_div(outputs, columns))](
        out, parts, bank.up, slots, bank.ranks, bank.scales, rows, splits, outputs,
        row_stride(out), bank.up.stride(0), row_stride(bank.up[0]), bank.affine, bank.has_affine,
        ROWS, ranks, columns, num_stages=2,
    )  # fmt: skip
