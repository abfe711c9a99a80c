# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators
"""`SparseOps` on Triton. A program works on one row, with fixed tiles, so no other row affects its bits."""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from shardline_shard.ops.cuda.cache import TILE_ELEMENTS, norm_arguments
from shardline_shard.ops.cuda.entries import (
    describe,
    entry_starts,
    locate,
    pool_entries_kernel,
    rotate_kernel,
    store_entries_kernel,
)
from shardline_shard.ops.cuda.fp8 import MANTISSA_BITS, readable, widen
from shardline_shard.ops.cuda.tiles import Hardware, ceil_div, optional_row_stride, padded, row_stride
from shardline_shard.ops.interface import Heads, Norm
from shardline_shard.ops.sparse import Entries, KeyPooling, KeySet, Rope

SCORES_AT_ONCE = 1 << 25
"""Bounds the memory for the indexer's scores."""
SCORED_KEYS, RANKED_KEYS = 64, 512
"""In a tile."""
HEAD_TILE = 16
KEY_TILE_BYTES = 16 << 10
POOLED_COLUMNS = 32


@triton.jit(do_not_specialize=["sequences", "first_row"])
def score_entries_kernel(
    scores, queries, weights, keys, sequences, first_row, score_stride, query_stride, weight_stride, count,
    STRIDE: tl.constexpr, HEADS: tl.constexpr, WIDTH: tl.constexpr,
    HEAD_TILE: tl.constexpr, COLUMNS: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    """The programs of a row take its tiles of keys in turn."""
    row = first_row + tl.program_id(0)
    table, length = locate(keys, sequences, row)
    visible = length // STRIDE
    heads, columns = tl.arange(0, HEAD_TILE)[:, None], tl.arange(0, COLUMNS)[None, :]
    query_starts = queries + row.to(tl.int64) * query_stride + heads * WIDTH
    query = tl.load(query_starts + columns, (heads < HEADS) & (columns < WIDTH), 0.0)
    end = tl.where(visible > count, visible, 0)  # If all are chosen, none needs a score.
    for start in range(tl.program_id(1) * KEYS, end, tl.num_programs(1) * KEYS):
        numbers = start + tl.arange(0, KEYS)
        present = numbers < visible
        starts = entry_starts(keys, table, numbers, present, STRIDE)
        key = widen(tl.load(starts[:, None] + columns, present[:, None] & (columns < WIDTH), 0.0), query.dtype)
        products = tl.maximum(tl.dot(query, tl.trans(key), input_precision="ieee"), 0.0)
        if weights is not None:
            products *= tl.load(weights + row.to(tl.int64) * weight_stride + heads, heads < HEADS, 0.0).to(tl.float32)
        tl.store(scores + tl.program_id(0) * score_stride + numbers, tl.sum(products, 0), present)


@triton.jit
def load_ranks(scores, numbers, visible):
    """Return integers from 0 to 2**32 that are ordered as the scores are, and -1 past the end."""
    score = tl.load(scores + numbers, numbers < visible, 0.0)
    bits = tl.where(score == 0.0, 0.0, score).to(tl.int32, bitcast=True).to(tl.int64)  # -0 ties with 0
    return tl.where(numbers < visible, tl.where(bits < 0, -1 - bits, bits + 2**31), -1)


@triton.jit(do_not_specialize=["sequences", "first_row"])
def choose_entries_kernel(
    chosen, scores, keys, sequences, first_row, score_stride, count, STRIDE: tl.constexpr, KEYS: tl.constexpr
):  # fmt: skip
    """Find the rank of the last entry to choose, four bits at a time, and then write out those that reach it."""
    row = first_row + tl.program_id(0)
    _, length = locate(keys, sequences, row)
    visible = length // STRIDE
    chosen += row.to(tl.int64) * count
    scores += tl.program_id(0) * score_stride
    offsets, digits = tl.arange(0, KEYS), tl.arange(0, 16).to(tl.int64)
    if visible <= count:
        for start in range(0, count, KEYS):
            numbers = start + offsets
            tl.store(chosen + numbers, tl.where(numbers < visible, numbers, -1), numbers < count)
    else:
        least = (row * 0).to(tl.int64)
        for step in range(8):
            bounds = least + (digits << (28 - 4 * step))
            reaching = tl.zeros((16,), tl.int32)
            for start in range(0, visible, KEYS):
                ranks = load_ranks(scores, start + offsets, visible)
                reaching += tl.sum((ranks[None, :] >= bounds[:, None]).to(tl.int32), 1)
            least = tl.max(tl.where(reaching >= count, bounds, 0), 0)
        ties_left = row * 0 + count
        for start in range(0, visible, KEYS):
            ties_left -= tl.sum((load_ranks(scores, start + offsets, visible) > least).to(tl.int32), 0)
        written = row * 0
        for start in range(0, visible, KEYS):
            ranks = load_ranks(scores, start + offsets, visible)
            ties = (ranks == least).to(tl.int32)
            taken = (ranks > least) | ((ranks == least) & (tl.cumsum(ties, 0) <= ties_left))
            tl.store(chosen + written + tl.cumsum(taken.to(tl.int32), 0) - 1, start + offsets, taken)
            ties_left -= tl.sum(ties, 0)
            written += tl.sum(taken.to(tl.int32), 0)


@triton.jit
def attend_set(
    mixed, peak, mass, query, extra_query, scale, sequences, row, kv_head,
    entries, chosen, chosen_stride, count, window, STRIDE: tl.constexpr, RUN: tl.constexpr,
    KV_HEADS: tl.constexpr, WIDTH: tl.constexpr, LATENT: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    """Update the softmax with one `KeySet`: first its chosen entries, and then a range of them."""
    table, length = locate(entries, sequences, row)
    visible = length // STRIDE
    first, listed = tl.where(window > 0, tl.maximum(visible - window, 0), 0), visible * 0
    if chosen is not None:
        first, listed = visible // RUN * RUN, tl.minimum(count, visible // RUN) * RUN
    columns, extras = tl.arange(0, query.shape[1])[None, :], tl.arange(0, extra_query.shape[1])[None, :]
    for start in range(0, listed + visible - first, KEYS):
        places = start + tl.arange(0, KEYS)
        numbers = first + places - listed
        if chosen is not None:
            runs = tl.load(chosen + row.to(tl.int64) * chosen_stride + places // RUN, places < listed, 0)
            numbers = tl.where(places < listed, runs * RUN + places % RUN, numbers)
        present = (numbers >= 0) & (numbers < visible)
        starts, rows = entry_starts(entries, table, numbers, present, STRIDE)[:, None], present[:, None]
        if LATENT > 0:
            value = widen(tl.load(starts + (WIDTH - LATENT) + columns, rows & (columns < LATENT), 0.0), query.dtype)
            products = tl.dot(query, tl.trans(value), input_precision="ieee")
            if WIDTH > LATENT:
                key = widen(tl.load(starts + extras, rows & (extras < WIDTH - LATENT), 0.0), query.dtype)
                products = tl.dot(extra_query, tl.trans(key), products, input_precision="ieee")
        else:
            pointers, inside = starts + kv_head * WIDTH + columns, rows & (columns < WIDTH)
            key = widen(tl.load(pointers, inside, 0.0), query.dtype)
            value = widen(tl.load(pointers + KV_HEADS * WIDTH, inside, 0.0), query.dtype)
            products = tl.dot(query, tl.trans(key), input_precision="ieee")
        scores = tl.where(present[None, :], products * scale, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights, decay = tl.exp(scores - new_peak[:, None]), tl.exp(peak - new_peak)
        mixed = tl.dot(weights.to(value.dtype), value, mixed * decay[:, None], input_precision="ieee")
        peak, mass = new_peak, mass * decay + tl.sum(weights, 1)
    return mixed, peak, mass


@triton.jit(do_not_specialize=["sequences"])
def attend_entries_kernel(
    out, queries, sinks, query_stride, scale, sequences,
    entries, chosen, chosen_stride, count, window, STRIDE: tl.constexpr, RUN: tl.constexpr,
    entries_2, chosen_2, chosen_stride_2, count_2, window_2, STRIDE_2: tl.constexpr, RUN_2: tl.constexpr,
    SETS: tl.constexpr, KV_HEADS: tl.constexpr, GROUP: tl.constexpr, WIDTH: tl.constexpr, LATENT: tl.constexpr,
    VALUE_WIDTH: tl.constexpr, HEAD_TILE: tl.constexpr, COLUMNS: tl.constexpr, EXTRA_COLUMNS: tl.constexpr,
    KEYS: tl.constexpr,
):  # fmt: skip
    """A latent key is multiplied in two parts: the value, and the `extra` columns in front of it."""
    row, kv_head = tl.program_id(0), tl.program_id(1)
    in_group = tl.program_id(2) * HEAD_TILE + tl.arange(0, HEAD_TILE)
    heads, real = kv_head * GROUP + in_group, in_group < GROUP
    columns, extras = tl.arange(0, COLUMNS)[None, :], tl.arange(0, EXTRA_COLUMNS)[None, :]
    starts = queries + row.to(tl.int64) * query_stride + heads[:, None] * WIDTH
    inside = real[:, None] & (columns < VALUE_WIDTH)
    query = tl.load(starts + (WIDTH - VALUE_WIDTH) + columns, inside, 0.0)
    extra_query = tl.load(starts + extras, real[:, None] & (extras < WIDTH - VALUE_WIDTH), 0.0)
    mixed = tl.zeros((HEAD_TILE, COLUMNS), tl.float32)
    peak, mass = tl.full((HEAD_TILE,), -1e30, tl.float32), tl.zeros((HEAD_TILE,), tl.float32)
    if sinks is not None:
        peak, mass = tl.load(sinks + heads, real, 0.0), mass + 1.0
    mixed, peak, mass = attend_set(
        mixed, peak, mass, query, extra_query, scale, sequences, row, kv_head,
        entries, chosen, chosen_stride, count, window, STRIDE, RUN, KV_HEADS, WIDTH, LATENT, KEYS,
    )  # fmt: skip
    if SETS > 1:
        mixed, peak, mass = attend_set(
            mixed, peak, mass, query, extra_query, scale, sequences, row, kv_head,
            entries_2, chosen_2, chosen_stride_2, count_2, window_2, STRIDE_2, RUN_2, KV_HEADS, WIDTH, LATENT, KEYS,
        )  # fmt: skip
    targets = out + (row.to(tl.int64) * (KV_HEADS * GROUP) + heads[:, None]) * VALUE_WIDTH + columns
    tl.store(targets, mixed / tl.where(mass > 0, mass, 1.0)[:, None], inside)


class TritonSparse:
    hardware: Hardware
    activation_dtype: torch.dtype

    def rotate(self, x: Tensor, positions: Tensor, width: int, rope: Rope, norm: Norm | None = None) -> Tensor:
        out = x.new_empty(x.shape)
        heads, tile = x.shape[1] // width, ceil_div(TILE_ELEMENTS, padded(width))
        rotate_kernel[len(x), ceil_div(heads, tile)](
            out, x, positions.contiguous(), rope.table, row_stride(x), row_stride(rope.table), rope.lag,
            *norm_arguments(norm), HEADS=heads, WIDTH=width, START=rope.start, PAIRS=rope.table.shape[1] // 2,
            INTERLEAVED=rope.interleaved, SIGN=-1.0 if rope.inverse else 1.0, TILE=tile, COLUMNS=padded(width),
        )  # fmt: skip
        return out

    def store_entries(self, x: Tensor, entries: Entries) -> None:
        memory, mantissa = entries.memory, MANTISSA_BITS.get(entries.memory.dtype)
        if mantissa:
            memory = memory.view(torch.uint8)
        store_entries_kernel[(len(x),)](
            describe(entries, memory), len(entries.layout.lengths), x, row_stride(x),
            STRIDE=entries.stride, WIDTH=x.shape[1], FP8_MANTISSA=mantissa, COLUMNS=padded(x.shape[1]),
        )  # fmt: skip

    def pool_entries(self, recent: Entries, pooling: KeyPooling, rows: int) -> Tensor:
        out = recent.memory.new_empty(rows, pooling.width, dtype=self.activation_dtype)
        pool_entries_kernel[rows, ceil_div(pooling.width, POOLED_COLUMNS)](
            out, self._to_read(recent), len(recent.layout.lengths), pooling.bias,
            STRIDE=pooling.stride, REACH=pooling.reach, WIDTH=pooling.width, VALUES=pooling.values,
            POSITIONS=padded(pooling.reach), COLUMNS=POOLED_COLUMNS,
        )  # fmt: skip
        return out

    def select_entries(
        self, queries: Tensor, weights: Tensor | None, keys: Entries, count: int, most_keys: int
    ) -> Tensor:
        rows, width, most_keys = len(queries), keys.memory.shape[2], max(most_keys, 1)
        heads, described, sequences = queries.shape[1] // width, self._to_read(keys), len(keys.layout.lengths)
        chosen = queries.new_empty(rows, count, dtype=torch.int32)
        together = ceil_div(SCORES_AT_ONCE, most_keys)
        scores = queries.new_empty(min(rows, together), most_keys, dtype=torch.float32)
        for first in range(0, rows, together):
            some = min(together, rows - first)
            splits = min(ceil_div(2 * self.hardware.processors, some), ceil_div(most_keys, SCORED_KEYS))
            score_entries_kernel[some, splits](
                scores, queries, weights, described, sequences, first, most_keys, row_stride(queries),
                optional_row_stride(weights), count, STRIDE=keys.stride, HEADS=heads, WIDTH=width,
                HEAD_TILE=padded(heads), COLUMNS=padded(width), KEYS=SCORED_KEYS, num_stages=2,
            )  # fmt: skip
            choose_entries_kernel[(some,)](
                chosen, scores, described, sequences, first, most_keys, count,
                STRIDE=keys.stride, KEYS=RANKED_KEYS, num_warps=8,
            )  # fmt: skip
        return chosen

    def attend_entries(
        self, queries: Tensor, heads: Heads, scale: float, key_sets: Sequence[KeySet], sinks: Tensor | None = None
    ) -> Tensor:
        group, columns = heads.query // heads.kv, padded(heads.value_width)
        keys = min(64, max(16, KEY_TILE_BYTES // (columns * queries.itemsize)))
        out = queries.new_empty(len(queries), heads.query * heads.value_width)
        attend_entries_kernel[len(queries), heads.kv, ceil_div(group, HEAD_TILE)](
            out, queries, sinks, row_stride(queries), float(scale), len(key_sets[0].entries.layout.lengths),
            *self._key_set(key_sets[0]), *self._key_set(key_sets[-1]),
            SETS=len(key_sets), KV_HEADS=heads.kv, GROUP=group, WIDTH=heads.width, LATENT=heads.latent,
            VALUE_WIDTH=heads.value_width, HEAD_TILE=HEAD_TILE, COLUMNS=columns,
            EXTRA_COLUMNS=padded(heads.width - heads.value_width), KEYS=keys, num_stages=1,
        )  # fmt: skip
        return out

    def _key_set(self, key_set: KeySet) -> tuple[Any, ...]:
        entries, chosen = key_set.entries, key_set.chosen
        count = 0 if chosen is None else chosen.shape[1]
        listed = chosen, optional_row_stride(chosen), count
        return self._to_read(entries), *listed, key_set.window, entries.stride, key_set.run

    def _to_read(self, entries: Entries) -> tuple[Any, ...]:
        return describe(entries, readable(entries.memory, self.hardware))
