# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators
"""Recurrences over prompts, 64 rows at a time on the tensor cores.

The long sequences of a step are chosen on the device, so a graph can hold this. Each gets a slot. Its certain rows and
its state are packed as flash-linear-attention takes them, and the results are unpacked. `recurrent.scan` then walks
what is left: the other sequences, and any drafts.

Mamba-2 goes the same way, as a delta rule without corrections.
"""

from dataclasses import replace
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from shardline_shard.ops.cuda import fla
from shardline_shard.ops.cuda.attention import LOG2_E
from shardline_shard.ops.cuda.recurrent import LAYOUT, finite_limits, state_entries, step_size
from shardline_shard.ops.cuda.tiles import Hardware, ceil_div, padded, row_stride
from shardline_shard.ops.recurrence import NORM_EPSILON, VALUE_GRANULE, Recurrence, StateLayout

CHUNK = tl.constexpr(64)
SLOTS = tl.constexpr(16)
"""Each slot costs two copies of a state, used or not."""
AT_ONCE = tl.constexpr(256)


class Plan(NamedTuple):
    """All are int32."""

    owners: Tensor
    """`[SLOTS]`: each slot's sequence."""
    starts: Tensor
    """`[SLOTS + 1]`: its first packed row. An unused slot has no rows."""
    chunk_starts: Tensor
    """`[SLOTS + 1]`: its first chunk."""
    chunks: Tensor
    """`[chunks, 2]`: each chunk's slot, or -1, and its number within that."""


class Packed(NamedTuple):
    """Each is `[1, rows, heads, width]`, except where noted."""

    q: Tensor
    k: Tensor
    v: Tensor
    """Not `values`, which a tuple has already inside a kernel."""
    log_decays: Tensor
    """float32 `[1, rows, heads]`: in base 2, and summed from the start of each chunk."""
    strengths: Tensor | None
    """float32 `[1, rows, heads]`, for the delta rule."""
    states: Tensor
    """float32 `[slots, heads, key width, value width]`"""


@triton.jit(do_not_specialize=["row_starts", "lengths", "settled", "certain", "sequences", "fewest", "chunk_count"])
def plan_kernel(plan, resumed, row_starts, lengths, settled, certain, sequences, fewest, chunk_count):
    """Give a slot to each sequence of at least `fewest` certain rows, unless it has drafts to replay first.

    `resumed` is `settled` as it will be when the slots are done.
    """
    slots = tl.arange(0, SLOTS)
    owners, counts = tl.full((SLOTS,), 0, tl.int32), tl.full((SLOTS,), 0, tl.int32)
    taken = 0
    for first in range(0, sequences, AT_ONCE):
        numbers = first + tl.arange(0, AT_ONCE)
        present = numbers < sequences
        rows = tl.load(row_starts + numbers + 1, present, 0) - tl.load(row_starts + numbers, present, 0)
        start = tl.load(lengths + numbers, present, 0) - rows
        before, after = tl.load(settled + numbers, present, 0), tl.load(certain + numbers, present, 0)
        is_long = (before == start) & (after - start >= fewest)
        tl.store(resumed + numbers, tl.where(is_long, after, before), present)
        own_slots = tl.where(is_long, taken + tl.cumsum(is_long.to(tl.int32), 0) - 1, -1)
        holds = own_slots[None, :] == slots[:, None]
        owners += tl.sum(tl.where(holds, numbers[None, :], 0), 1)
        counts += tl.sum(tl.where(holds, (after - start)[None, :], 0), 1)
        taken += tl.sum(is_long.to(tl.int32), 0)

    chunk_counts = (counts + CHUNK - 1) // CHUNK
    stops, chunk_stops = tl.cumsum(counts, 0), tl.cumsum(chunk_counts, 0)
    tl.store(plan.owners + slots, owners)
    tl.store(plan.starts, 0)
    tl.store(plan.starts + slots + 1, stops)
    tl.store(plan.chunk_starts, 0)
    tl.store(plan.chunk_starts + slots + 1, chunk_stops)
    for first in range(0, chunk_count, AT_ONCE):
        chunks = first + tl.arange(0, AT_ONCE)
        is_past = chunk_stops[:, None] <= chunks[None, :]
        slot = tl.sum(is_past.to(tl.int32), 0)
        number = chunks - tl.sum(tl.where(is_past, chunk_counts[:, None], 0), 0)
        tl.store(plan.chunks + 2 * chunks, tl.where(slot < SLOTS, slot, -1), chunks < chunk_count)
        tl.store(plan.chunks + 2 * chunks + 1, number, chunks < chunk_count)


@triton.jit
def chunk_rows(plan, slot, number, row_starts):
    """Return a chunk's rows in the step, the same rows when packed, and which of them exist."""
    first = tl.load(plan.starts + slot)
    places = (number * CHUNK + tl.arange(0, CHUNK)).to(tl.int64)
    rows = tl.load(row_starts + tl.load(plan.owners + slot)) + places
    return rows, first + places, first + places < tl.load(plan.starts + slot + 1)


@triton.jit
def pack_head(targets, sources, present, epsilon, WIDTH: tl.constexpr, COLUMNS: tl.constexpr):
    """Copy a query or key head of each row. With `epsilon`, scale it to length 1."""
    columns = tl.arange(0, COLUMNS)[None, :]
    inside = present[:, None] & (columns < WIDTH)
    x = tl.load(sources[:, None] + columns, inside, 0.0).to(tl.float32)
    if epsilon is not None:
        x *= tl.rsqrt(tl.sum(x * x, 1) + epsilon)[:, None]
    tl.store(targets[:, None] + columns, x, inside)


@triton.jit(do_not_specialize=[*LAYOUT, "settled"])
def pack_kernel(
    packed, plan, x, stride, gates, gate_stride, rates, step_bias, least_step, most_step, epsilon,
    states, block_stride, row_starts, blocks, settled,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, KEY_WIDTH: tl.constexpr, VALUE_WIDTH: tl.constexpr,
    KEYS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """The grid is chunks by heads. A sequence's first chunk also copies its state."""
    slot, number = tl.load(plan.chunks + 2 * tl.program_id(0)), tl.load(plan.chunks + 2 * tl.program_id(0) + 1)
    if slot < 0:
        return
    head = tl.program_id(1)
    rows, places, present = chunk_rows(plan, slot, number, row_starts)
    ALL_KEYS: tl.constexpr = KEY_HEADS * KEY_WIDTH
    if head < KEY_HEADS:
        sources, targets = x + rows * stride + head * KEY_WIDTH, places * ALL_KEYS + head * KEY_WIDTH
        pack_head(packed.q + targets, sources, present, epsilon, KEY_WIDTH, KEYS)
        pack_head(packed.k + targets, sources + ALL_KEYS, present, epsilon, KEY_WIDTH, KEYS)

    log_decays = tl.load(gates + rows * gate_stride + head, present, 0.0).to(tl.float32)
    if rates is not None:
        steps = step_size(log_decays + tl.load(step_bias + head), least_step, most_step)
        log_decays = -tl.load(rates + head) * steps
    tl.store(packed.log_decays + places * HEADS + head, tl.cumsum(log_decays, 0) * LOG2_E, present)
    if packed.strengths is not None:
        strengths = tl.load(gates + rows * gate_stride + HEADS + head, present, 0.0).to(tl.float32)
        if rates is not None:
            strengths = 1.0 / (1.0 + tl.exp(-strengths))
        tl.store(packed.strengths + places * HEADS + head, strengths, present)

    sequence = tl.load(plan.owners + slot)
    state = states + tl.load(blocks + sequence).to(tl.int64) * block_stride
    for tile in range((VALUE_WIDTH + COLUMNS - 1) // COLUMNS):
        columns = tile * COLUMNS + tl.arange(0, COLUMNS)[None, :]
        inside = present[:, None] & (columns < VALUE_WIDTH)
        values = tl.load(x + rows[:, None] * stride + 2 * ALL_KEYS + head * VALUE_WIDTH + columns, inside, 0.0)
        if packed.strengths is None:
            values = values.to(tl.float32) * steps[:, None]
        tl.store(packed.v + (places[:, None] * HEADS + head) * VALUE_WIDTH + columns, values, inside)
        if number == 0:
            entries, is_entry = state_entries(head, tile, KEY_WIDTH, VALUE_WIDTH, KEYS, COLUMNS)
            part = tl.where(tl.load(settled + sequence) > 0, tl.load(state + entries, is_entry, 0.0), 0.0)
            keys = (slot * HEADS + head) * KEY_WIDTH + tl.arange(0, KEYS)[:, None]
            tl.store(packed.states + keys * VALUE_WIDTH + columns, part, is_entry)


@triton.jit(do_not_specialize=LAYOUT)
def unpack_kernel(
    out, answers, final_states, plan, x, stride, skip, states, block_stride, row_starts, blocks,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, KEY_WIDTH: tl.constexpr, VALUE_WIDTH: tl.constexpr,
    KEYS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """The reverse of `pack_kernel`, on the same grid."""
    slot, number = tl.load(plan.chunks + 2 * tl.program_id(0)), tl.load(plan.chunks + 2 * tl.program_id(0) + 1)
    if slot < 0:
        return
    head = tl.program_id(1)
    rows, places, present = chunk_rows(plan, slot, number, row_starts)
    state = states + tl.load(blocks + tl.load(plan.owners + slot)).to(tl.int64) * block_stride
    for tile in range((VALUE_WIDTH + COLUMNS - 1) // COLUMNS):
        columns = tile * COLUMNS + tl.arange(0, COLUMNS)[None, :]
        inside = present[:, None] & (columns < VALUE_WIDTH)
        answer = tl.load(answers + (places[:, None] * HEADS + head) * VALUE_WIDTH + columns, inside, 0.0)
        if skip is not None:
            values = x + rows[:, None] * stride + 2 * KEY_HEADS * KEY_WIDTH + head * VALUE_WIDTH
            answer = answer.to(tl.float32) + tl.load(skip + head) * tl.load(values + columns, inside, 0.0).to(
                tl.float32
            )
        tl.store(out + (rows[:, None] * HEADS + head) * VALUE_WIDTH + columns, answer, inside)
        if number == 0:
            entries, is_entry = state_entries(head, tile, KEY_WIDTH, VALUE_WIDTH, KEYS, COLUMNS)
            keys = (slot * HEADS + head) * KEY_WIDTH + tl.arange(0, KEYS)[:, None]
            tl.store(state + entries, tl.load(final_states + keys * VALUE_WIDTH + columns, is_entry, 0.0), is_entry)


def scan_prompts(
    out: Tensor, x: Tensor, gates: Tensor, rule: Recurrence, layout: StateLayout, states: Tensor, hardware: Hardware
) -> StateLayout:
    """Fill the rows of `out` and advance the states that suit the chunked kernels. Return the layout of the rest."""
    rows, sequences = len(x), len(layout.lengths)
    fewest = max(CHUNK.value, ceil_div(rows, SLOTS.value))  # so that the slots cannot run out
    max_rows = rows if layout.max_rows is None else min(layout.max_rows, rows)
    if max_rows < fewest or hardware.reproducible or not hardware.has_tensor_cores(x.dtype):
        return layout
    if rule.given_decays > 1 or rule.key_width > fla.WIDEST_KEY or (stages := fla.load_stages()) is None:
        return layout

    slots, indices = min(sequences, rows // fewest), layout.lengths.new_empty
    chunk_count = rows // CHUNK.value + slots
    plan = Plan(indices(SLOTS.value), indices(SLOTS.value + 1), indices(SLOTS.value + 1), indices(chunk_count, 2))
    resumed = indices(sequences)
    plan_kernel[(1,)](
        plan, resumed, layout.row_starts, layout.lengths, layout.settled, layout.certain, sequences, fewest, chunk_count
    )
    sizes = {
        "KEY_HEADS": rule.key_heads, "HEADS": rule.heads, "KEY_WIDTH": rule.key_width, "VALUE_WIDTH": rule.value_width,
        "KEYS": padded(rule.key_width), "COLUMNS": VALUE_GRANULE,
    }  # fmt: skip
    packed = allocate_packed(x, rule, slots)
    pack_kernel[chunk_count, rule.heads](
        packed, plan, x, row_stride(x), gates, row_stride(gates), rule.rates, rule.step_bias, *finite_limits(rule),
        NORM_EPSILON if rule.skip is None else None, states, row_stride(states),
        layout.row_starts, layout.blocks, layout.settled, **sizes,
    )  # fmt: skip
    answers, final_states = run_stages(stages, packed, plan, rule)
    unpack_kernel[chunk_count, rule.heads](
        out, answers, final_states, plan, x, row_stride(x), rule.skip, states, row_stride(states),
        layout.row_starts, layout.blocks, **sizes,
    )  # fmt: skip
    return replace(layout, settled=resumed)


def allocate_packed(x: Tensor, rule: Recurrence, slots: int) -> Packed:
    log_decays = x.new_empty(1, len(x), rule.heads, dtype=torch.float32)
    return Packed(
        q=x.new_empty(1, len(x), rule.key_heads, rule.key_width),
        k=x.new_empty(1, len(x), rule.key_heads, rule.key_width),
        v=x.new_empty(1, len(x), rule.heads, rule.value_width),
        log_decays=log_decays,
        strengths=log_decays.new_empty(log_decays.shape) if rule.skip is None else None,
        states=log_decays.new_empty(slots, rule.heads, rule.key_width, rule.value_width),
    )


def run_stages(stages: fla.Stages, packed: Packed, plan: Plan, rule: Recurrence) -> tuple[Tensor, Tensor]:
    """Return the outputs and the final states, in the shapes of `packed.v` and `packed.states`."""
    starts = plan.starts[: len(packed.states) + 1]
    shared = {"k": packed.k, "g": packed.log_decays, "cu_seqlens": starts, "chunk_indices": plan.chunks}
    if packed.strengths is None:
        scale, values = 1.0, packed.v
        corrections = values.new_zeros(*values.shape[:3], rule.key_width)
    else:
        scale = rule.key_width**-0.5
        corrections, values, _ = stages.solve(v=packed.v, beta=packed.strengths, use_graph=True, **shared)
    before_chunks, values, final_states = stages.carry(
        w=corrections,
        u=values,
        initial_state=packed.states,
        output_final_state=True,
        chunk_offsets=plan.chunk_starts,
        **shared,
    )
    answers = stages.read(q=packed.q, v=values, h=before_chunks, scale=scale, use_graph=True, **shared)
    return answers, final_states
