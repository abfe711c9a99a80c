# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators
"""Short convolutions and linear recurrences. A program keeps some columns of one head's state in its registers.

The rings are written by a launch of their own, since other programs of a step may still be reading them.
"""

import triton
import triton.language as tl
from torch import Tensor

from shardline_shard.ops.cuda.tiles import ceil_div, padded, row_stride
from shardline_shard.ops.recurrence import NORM_EPSILON, VALUE_GRANULE, Convolution, Recurrence, StateLayout

CHANNELS = 1024
LAYOUT = ["row_starts", "lengths", "blocks"]


@triton.jit
def owner(row_starts, sequences, row):
    """Return the last sequence that starts at or before `row`; for a padding row, `sequences`."""
    low = 0
    high = sequences + 1
    while high - low > 1:
        middle = (low + high) // 2
        reached = tl.load(row_starts + middle) <= row
        low = tl.where(reached, middle, low)
        high = tl.where(reached, high, middle)
    return low


@triton.jit
def input_at(position, start, rows, stride, ring, ring_stride, ring_rows, columns, inside):
    """Load float32 inputs from this step's `rows`, which begin at position `start`, or from the ring before that."""
    position += 0 * columns  # Triton's interpreter cannot broadcast a scalar condition
    fresh = tl.load(rows + (position - start).to(tl.int64) * stride + columns, inside & (position >= start), 0.0)
    earlier = inside & (position >= 0) & (position < start)
    kept = tl.load(ring + tl.maximum(position, 0) % ring_rows * ring_stride + columns, earlier, 0.0)
    return fresh.to(tl.float32) + kept


@triton.jit(do_not_specialize=LAYOUT)
def keep_kernel(rings, x, stride, width, block_stride, ring_stride, row_starts, lengths, blocks, COLUMNS: tl.constexpr):
    """The grid is sequences by rows of the ring by columns."""
    sequence, back, ring_rows = tl.program_id(0), tl.program_id(1) + 1, tl.num_programs(1)
    row = tl.load(row_starts + sequence + 1) - back
    if row < tl.load(row_starts + sequence):
        return
    columns = tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS)
    ring = rings + tl.load(blocks + sequence).to(tl.int64) * block_stride
    place = (tl.load(lengths + sequence) - back) % ring_rows * ring_stride
    tl.store(ring + place + columns, tl.load(x + row.to(tl.int64) * stride + columns, columns < width), columns < width)


def keep_last(x: Tensor, layout: StateLayout, rings: Tensor, ring_width: int, column: int = 0) -> None:
    ring_rows = rings.shape[1] // ring_width
    if ring_rows:
        keep_kernel[len(layout.lengths), ring_rows, ceil_div(x.shape[1], CHANNELS)](
            rings[:, column:], x, row_stride(x), x.shape[1], row_stride(rings), ring_width,
            layout.row_starts, layout.lengths, layout.blocks, COLUMNS=CHANNELS,
        )  # fmt: skip


@triton.jit(do_not_specialize=[*LAYOUT, "sequences"])
def convolve_kernel(
    out, x, stride, width, taps, bias, rings, block_stride, ring_rows, row_starts, lengths, blocks, sequences,
    REACH: tl.constexpr, SILU: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0)
    sequence = owner(row_starts, sequences, row)
    if sequence == sequences:
        return
    first_row = tl.load(row_starts + sequence)
    start = tl.load(lengths + sequence) - (tl.load(row_starts + sequence + 1) - first_row)
    rows = x + first_row.to(tl.int64) * stride
    ring = rings + tl.load(blocks + sequence).to(tl.int64) * block_stride
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    inside = columns < width
    total = tl.full((COLUMNS,), 0.0, tl.float32)
    if bias is not None:
        total += tl.load(bias + columns, inside, 0.0)
    for tap in tl.static_range(REACH):
        position = start + row - first_row - REACH + 1 + tap
        inputs = input_at(position, start, rows, stride, ring, width, ring_rows, columns, inside)
        total += inputs * tl.load(taps + tap * width + columns, inside, 0.0)
    if SILU:
        total = total / (1.0 + tl.exp(-total))
    tl.store(out + row.to(tl.int64) * width + columns, total, inside)


def convolve(x: Tensor, convolution: Convolution, layout: StateLayout, rings: Tensor) -> Tensor:
    (rows, width), out = x.shape, x.new_empty(x.shape)
    convolve_kernel[rows, ceil_div(width, CHANNELS)](
        out, x, row_stride(x), width, convolution.taps, convolution.bias, rings, row_stride(rings),
        rings.shape[1] // width, layout.row_starts, layout.lengths, layout.blocks, len(layout.lengths),
        REACH=len(convolution.taps), SILU=convolution.silu, COLUMNS=CHANNELS,
    )  # fmt: skip
    keep_last(x, layout, rings, width)
    return out


@triton.jit
def step_size(gate, least, most):
    """The clamped softplus."""
    # The logarithm loses the small steps of heads with long memories, where its series is exact to rounding.
    small = tl.exp(-tl.abs(gate))
    series = small * (1.0 - small * (0.5 - small / 3.0))
    step = tl.maximum(gate, 0.0) + tl.where(small < 0.01, series, tl.log(1.0 + small))
    return tl.minimum(tl.maximum(step, least), most)


def finite_limits(rule: Recurrence) -> list[float]:
    return [min(float(limit), 1e30) for limit in rule.step_limits]


@triton.jit
def state_entries(
    head, tile, KEY_WIDTH: tl.constexpr, VALUE_WIDTH: tl.constexpr, KEYS: tl.constexpr, COLUMNS: tl.constexpr
):
    """Return the offsets of a tile of a head's state, `[KEYS, COLUMNS]`, and which exist. A tile is contiguous."""
    keys, columns = tl.arange(0, KEYS)[:, None], tl.arange(0, COLUMNS)[None, :]
    first = (head * ((VALUE_WIDTH + COLUMNS - 1) // COLUMNS) + tile) * KEY_WIDTH * COLUMNS
    return first + keys * COLUMNS + columns, (keys < KEY_WIDTH) & (tile * COLUMNS + columns < VALUE_WIDTH)


@triton.jit(do_not_specialize=[*LAYOUT, "settled", "certain"])
def scan_kernel(
    out, x, stride, gates, gate_stride, rates, step_bias, skip, least_step, most_step, rings, states, block_stride,
    ring_rows, row_starts, lengths, blocks, settled, certain,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, KEY_WIDTH: tl.constexpr, VALUE_WIDTH: tl.constexpr,
    GATES: tl.constexpr, GIVEN_DECAYS: tl.constexpr, EPSILON: tl.constexpr, KEYS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """The grid is sequences by heads by tiles of a state's columns."""
    sequence, head, tile = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    first_row = tl.load(row_starts + sequence).to(tl.int64)
    count = (tl.load(row_starts + sequence + 1) - first_row).to(tl.int32)
    if count == 0:
        return
    stop, first, last = tl.load(lengths + sequence), tl.load(settled + sequence), tl.load(certain + sequence) - 1
    start = stop - count
    ALL_KEYS: tl.constexpr = KEY_HEADS * KEY_WIDTH
    INPUTS: tl.constexpr = 2 * ALL_KEYS + HEADS * VALUE_WIDTH
    RING: tl.constexpr = INPUTS + GATES
    block = tl.load(blocks + sequence).to(tl.int64) * block_stride
    rows, gate_rows, ring = x + first_row * stride, gates + first_row * gate_stride, rings + block

    keys, columns = tl.arange(0, KEYS), tile * COLUMNS + tl.arange(0, COLUMNS)
    is_key, is_value = keys < KEY_WIDTH, columns < VALUE_WIDTH
    queries_at = head // (HEADS // KEY_HEADS) * KEY_WIDTH + keys
    values_at = 2 * ALL_KEYS + head * VALUE_WIDTH + columns
    entries, is_entry = state_entries(head, tile, KEY_WIDTH, VALUE_WIDTH, KEYS, COLUMNS)
    state = tl.where(first > 0, tl.load(states + block + entries, is_entry, 0.0), 0.0)
    gate_ring = ring + INPUTS
    if not GIVEN_DECAYS:
        rate, offset = tl.load(rates + head), tl.load(step_bias + head)

    for index in range(stop - first):
        position = first + index
        query = input_at(position, start, rows, stride, ring, RING, ring_rows, queries_at, is_key)
        key = input_at(position, start, rows, stride, ring, RING, ring_rows, ALL_KEYS + queries_at, is_key)
        value = input_at(position, start, rows, stride, ring, RING, ring_rows, values_at, is_value)
        if GIVEN_DECAYS:
            decays_at = head * GIVEN_DECAYS + keys % GIVEN_DECAYS
            log_decays = input_at(
                position, start, gate_rows, gate_stride, gate_ring, RING, ring_rows, decays_at, is_key
            )
            state *= tl.exp(log_decays)[:, None]
        else:
            gate = offset + input_at(
                position, start, gate_rows, gate_stride, gate_ring, RING, ring_rows, head, count > 0
            )
            step = step_size(gate, least_step, most_step)
            state *= tl.exp(-rate * step)
        if skip is None:
            query *= tl.rsqrt((tl.sum(query * query, 0) + EPSILON) * KEY_WIDTH)
            key *= tl.rsqrt(tl.sum(key * key, 0) + EPSILON)
            strength = input_at(
                position, start, gate_rows, gate_stride, gate_ring, RING, ring_rows, GATES - HEADS + head, count > 0
            )
            change = value - tl.sum(state * key[:, None], 0)
            if GIVEN_DECAYS:
                change *= strength
            else:
                change /= 1.0 + tl.exp(-strength)
        else:
            change = value * step
        state += key[:, None] * change[None, :]
        answer = tl.sum(state * query[:, None], 0)
        if skip is not None:
            answer += tl.load(skip + head) * value
        target = out + ((first_row + position - start) * HEADS + head) * VALUE_WIDTH + columns
        if position >= start:
            tl.store(target, answer, is_value)
        if position == last:
            tl.store(states + block + entries, state, is_entry)


def scan(
    out: Tensor, x: Tensor, gates: Tensor, rule: Recurrence, layout: StateLayout, rings: Tensor, states: Tensor
) -> None:
    """Walk each sequence row by row from `layout.settled` on, and fill those rows of `out`."""
    if row_stride(rings) != row_stride(states):
        raise ValueError("rings and states must be columns of one tensor")
    ring_width = rule.inputs + rule.gates
    scan_kernel[len(layout.lengths), rule.heads, ceil_div(rule.value_width, VALUE_GRANULE)](
        out, x, row_stride(x), gates, row_stride(gates), rule.rates, rule.step_bias, rule.skip,
        *finite_limits(rule), rings, states, row_stride(states),
        rings.shape[1] // ring_width, layout.row_starts, layout.lengths, layout.blocks, layout.settled, layout.certain,
        KEY_HEADS=rule.key_heads, HEADS=rule.heads, KEY_WIDTH=rule.key_width, VALUE_WIDTH=rule.value_width,
        GATES=rule.gates, GIVEN_DECAYS=rule.given_decays, EPSILON=NORM_EPSILON, KEYS=padded(rule.key_width),
        COLUMNS=VALUE_GRANULE, num_warps=2,
    )  # fmt: skip
    keep_last(x, layout, rings, ring_width)
    keep_last(gates, layout, rings, ring_width, rule.inputs)
