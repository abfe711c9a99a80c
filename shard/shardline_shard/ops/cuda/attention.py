# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators
"""Ragged paged attention: one kernel for prefill, decode, verification and cross-attention.

A tile holds consecutive pairs of a row and a query head of one KV group, so the group reads its keys once, whatever
its size. The kernel is launched with two shapes of tile, and each launch passes over the other's sequences:

- Sequences with few rows are bound by memory. They get small tiles, and their keys are split among several
  programs, whose results a second kernel merges in a fixed order.
- Sequences with many rows are bound by arithmetic, and get large tiles.

So decodes beside a long prefill pay neither for its tile nor for its grid.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from shardline_shard.ops.cuda.cache import BLOCK_SIZE, PagedCache, cache_offsets
from shardline_shard.ops.cuda.fp8 import readable, widen
from shardline_shard.ops.cuda.launch import early, take_turn
from shardline_shard.ops.cuda.pointwise import tanh
from shardline_shard.ops.cuda.tiles import AttentionTile, Hardware, attention_tiles, ceil_div, padded, row_stride
from shardline_shard.ops.interface import Heads, Layout, Scores

FEW_ROWS = 16
MOST_SPLITS = 64
SPLITS_AT_ONCE = 8
UNLIMITED = 1 << 30
LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def find_tile(row_starts, sequences, index, GROUP: tl.constexpr, PAIRS: tl.constexpr):
    """Return the sequence that owns tile `index` of the batch, and which of its tiles that is.

    Sequence `s` owns those from `row_starts[s] * GROUP // PAIRS + s` on: enough, and at most one too many.
    """
    low = 0
    high = sequences
    while high - low > 1:
        middle = (low + high) // 2
        reached = tl.load(row_starts + middle) * GROUP // PAIRS + middle <= index
        low = tl.where(reached, middle, low)
        high = tl.where(reached, high, middle)
    return low, index - (tl.load(row_starts + low) * GROUP // PAIRS + low)


@triton.jit
def first_part(sequence, first_row, few_rows):
    """Where a sequence's rows start among the splits' results. Neither numbering overlaps, so their least does not."""
    return tl.minimum(first_row, sequence * few_rows)


@triton.jit
def to_scores(products, distances, heads, scale, soft_cap, alibi, distance_bias, reach):
    """Apply everything in `Scores` but the masks. The result is in base 2, which the hardware exponentiates."""
    if soft_cap is None:
        scores = products * (scale * LOG2_E)
    else:
        scores = tanh(products * (scale / soft_cap)) * (soft_cap * LOG2_E)
    if alibi is not None:
        scores += tl.load(alibi + heads) * LOG2_E * distances
    if distance_bias is not None:
        entries = tl.minimum(tl.maximum(distances, -reach), reach) + reach
        scores += tl.load(distance_bias + heads * (2 * reach + 1) + entries) * LOG2_E
    return scores


@triton.jit
def accumulate(mixed, best, mass, scores, value):
    """Add a tile of keys to a softmax in progress: `mixed` and `mass` are relative to the `best` score so far."""
    new_best = tl.maximum(best, tl.max(scores, 1))
    # A row that has seen no key yet must not compute -inf minus -inf.
    shift = tl.where(new_best == float("-inf"), 0.0, new_best)
    weights = tl.exp2(scores - shift[:, None])
    decay = tl.exp2(best - shift)
    mixed = tl.dot(weights.to(value.dtype), value, mixed * decay[:, None], input_precision="ieee")
    return mixed, new_best, mass * decay + tl.sum(weights, 1)


@triton.jit
def sink_mass(sinks, heads, best):
    """Relative to the `best` score. A sink enters once, when all keys are in."""
    return tl.exp2(tl.load(sinks + heads) * LOG2_E - best)


@triton.jit(
    do_not_specialize=["row_starts", "lengths", "block_starts", "blocks", "sequences", "few_rows", "behind", "ahead"]
)
def attention_kernel(
    out, log_masses, queries, keys, values, query_stride, row_starts, lengths, block_starts, blocks, sequences,
    few_rows, behind, ahead, scale, soft_cap, alibi, distance_bias, reach, sinks,
    GROUP: tl.constexpr, WIDTH: tl.constexpr, EXTRA: tl.constexpr, BLOCK_SIZE: tl.constexpr,
    PAIRS: tl.constexpr, KEYS: tl.constexpr, COLUMNS: tl.constexpr, EXTRA_COLUMNS: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    """The grid is KV heads by tiles by splits. A query sees `behind` keys before its own, and `ahead` after it.

    With `log_masses`, serve the sequences of at most `few_rows` rows, and write each split's result for
    `merge_kernel`. Without, serve the others.

    In a latent cache, a key is `EXTRA` columns and then its value, which is `WIDTH` wide and is read once.
    """
    take_turn(EARLY)
    SPLIT: tl.constexpr = log_masses is not None
    kv_head, kv_heads = tl.program_id(0), tl.num_programs(0)
    if SPLIT:
        tiles = tl.num_programs(1) // sequences
        sequence, tile = tl.program_id(1) // tiles, tl.program_id(1) % tiles
    else:
        # Later rows see more keys, so they start first.
        sequence, tile = find_tile(row_starts, sequences, tl.num_programs(1) - 1 - tl.program_id(1), GROUP, PAIRS)
    first_row = tl.load(row_starts + sequence)
    count = tl.load(row_starts + sequence + 1) - first_row
    length = tl.load(lengths + sequence)
    table = blocks + tl.load(block_starts + sequence)
    if (tile * PAIRS >= count * GROUP) | ((count <= few_rows) != SPLIT):
        return

    pairs = tile * PAIRS + tl.arange(0, PAIRS)[:, None]
    rows, heads = pairs // GROUP, kv_head * GROUP + pairs % GROUP
    columns = tl.arange(0, COLUMNS)[None, :]
    inside = (rows < count) & (columns < WIDTH)
    query_starts = queries + (first_row + rows).to(tl.int64) * query_stride + heads * (EXTRA + WIDTH)
    query = tl.load(query_starts + EXTRA + columns, inside, 0.0)
    if keys.dtype.element_ty.primitive_bitwidth == 8 and query.dtype == tl.bfloat16:
        query = query.to(tl.float16)  # fp8 widens to float16 in one step, and to bfloat16 in three
    if EXTRA > 0:
        extras = tl.arange(0, EXTRA_COLUMNS)[None, :]
        extra_query = tl.load(query_starts + extras, (rows < count) & (extras < EXTRA), 0.0).to(query.dtype)

    positions = length - count + rows
    oldest = tl.maximum(length - count + tile * PAIRS // GROUP - behind, 0)
    begin = oldest // KEYS * KEYS
    end = tl.minimum(length - count + (tile * PAIRS + PAIRS - 1) // GROUP + ahead + 1, length)
    if SPLIT:
        share = ((end - begin - 1) // (tl.num_programs(2) * KEYS) + 1) * KEYS
        begin += tl.program_id(2) * share
        end = tl.minimum(end, begin + share)

    mixed = tl.full((PAIRS, COLUMNS), 0.0, tl.float32)
    best = tl.full((PAIRS,), float("-inf"), tl.float32)
    mass = tl.full((PAIRS,), 0.0, tl.float32)
    for start in range(begin, end, KEYS):
        places = start + tl.arange(0, KEYS)
        block = tl.load(table + places // BLOCK_SIZE, places < end, 0)
        offsets = cache_offsets(block, kv_head, places % BLOCK_SIZE, kv_heads, BLOCK_SIZE, EXTRA + WIDTH)[:, None]
        # Slots that are unwritten, or behind the window, are never loaded: a weight of 0 would not cancel a NaN.
        written = ((places >= oldest) & (places < end))[:, None]
        value = widen(tl.load(values + offsets + columns, written & (columns < WIDTH), 0.0), query.dtype)
        if EXTRA > 0:
            key = widen(tl.load(keys + offsets + extras, written & (extras < EXTRA), 0.0), query.dtype)
            products = tl.dot(extra_query, tl.trans(key), input_precision="ieee")
            products = tl.dot(query, tl.trans(value), products, input_precision="ieee")
        else:
            key = widen(tl.load(keys + offsets + columns, written & (columns < WIDTH), 0.0), query.dtype)
            products = tl.dot(query, tl.trans(key), input_precision="ieee")
        scores = to_scores(products, places[None, :] - positions, heads, scale, soft_cap, alibi, distance_bias, reach)
        # Every tile is masked: a branch between the products would send the scores through shared memory.
        visible = (places[None, :] >= positions - behind) & (places[None, :] < tl.minimum(positions + ahead + 1, end))
        mixed, best, mass = accumulate(mixed, best, mass, tl.where(visible, scores, float("-inf")), value)

    mass = tl.where(mass == 0.0, 1.0, mass)
    if SPLIT:
        targets = (first_part(sequence, first_row, few_rows) + rows) * (kv_heads * GROUP) + heads
        targets = targets * tl.num_programs(2) + tl.program_id(2)
        tl.store(log_masses + targets, (best + tl.log2(mass))[:, None], rows < count)
        inside &= (best != float("-inf"))[:, None]
    else:
        targets = (first_row + rows) * (kv_heads * GROUP) + heads
        if sinks is not None:
            mass += sink_mass(sinks, tl.reshape(heads, PAIRS), best)
    tl.store(out + targets.to(tl.int64) * WIDTH + columns, mixed * (1.0 / mass)[:, None], inside)


@triton.jit(do_not_specialize=["row_starts", "few_rows", "splits"])
def merge_kernel(
    out, parts, log_masses, row_starts, few_rows, splits, sinks,
    WIDTH: tl.constexpr, SPLITS: tl.constexpr, AT_ONCE: tl.constexpr, COLUMNS: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    """Average the splits of one sequence and query head by their masses. One without keys has written no part."""
    take_turn(EARLY)
    sequence, head, heads = tl.program_id(0), tl.program_id(1).to(tl.int64), tl.num_programs(1)
    first_row = tl.load(row_starts + sequence)
    count = tl.load(row_starts + sequence + 1) - first_row
    if count > few_rows:
        return
    every, columns = tl.arange(0, SPLITS), tl.arange(0, COLUMNS)
    first_source = first_part(sequence, first_row, few_rows)
    for row in range(count):
        source = ((first_source + row) * heads + head) * splits
        all_masses = tl.load(log_masses + source + every, every < splits, float("-inf"))
        most = tl.max(all_masses, 0)
        merged = tl.full((AT_ONCE, COLUMNS), 0.0, tl.float32)
        for start in range(0, tl.max(tl.where(all_masses == float("-inf"), 0, every + 1), 0), AT_ONCE):
            split = start + tl.arange(0, AT_ONCE)[:, None]
            log_mass = tl.load(log_masses + source + split, split < splits, float("-inf"))
            written = (log_mass != float("-inf")) & (columns < WIDTH)[None, :]
            part = tl.load(parts + (source + split) * WIDTH + columns[None, :], written, 0.0)
            merged += part * tl.exp2(log_mass - most)
        mass = tl.sum(tl.exp2(all_masses - most), 0)
        if sinks is not None:
            mass += sink_mass(sinks, head, most)
        tl.store(out + ((first_row + row) * heads + head) * WIDTH + columns, tl.sum(merged, 0) / mass, columns < WIDTH)


def attend(
    queries: Tensor, heads: Heads, scores: Scores, layout: Layout, cache: PagedCache, hardware: Hardware
) -> Tensor:
    width, extra = heads.value_width, heads.width - heads.value_width
    out = queries.new_empty(len(queries), heads.query * width)
    sequences, group = len(layout.lengths), heads.query // heads.kv
    few_rows = min(layout.max_rows, FEW_ROWS)
    if not (len(queries) and sequences and few_rows):
        return out
    keys, values = readable(cache.keys, hardware), readable(cache.values, hardware)
    alibi, bias = (None if tensor is None else tensor.contiguous() for tensor in (scores.alibi, scores.distance_bias))

    def launch(tile: AttentionTile, tiles: int, splits: int, target: Tensor, log_masses: Tensor | None) -> None:
        attention_kernel[heads.kv, tiles, splits](
            target, log_masses, queries, keys, values, row_stride(queries),
            layout.row_starts, layout.lengths, layout.block_starts, layout.blocks, sequences, few_rows,
            UNLIMITED if scores.window is None else min(scores.window - 1, UNLIMITED),
            0 if scores.causal else UNLIMITED,
            float(scores.scale), None if scores.soft_cap is None else float(scores.soft_cap),
            alibi, bias, 0 if bias is None else bias.shape[1] // 2, scores.sinks,
            GROUP=group, WIDTH=width, EXTRA=extra, BLOCK_SIZE=BLOCK_SIZE, PAIRS=tile.pairs, KEYS=tile.keys,
            COLUMNS=padded(width), EXTRA_COLUMNS=padded(extra), num_warps=tile.warps, num_stages=tile.stages,
            **early(hardware),
        )  # fmt: skip

    small, large = attention_tiles(width, queries.dtype, bias is not None)
    if layout.max_rows > few_rows:
        launch(large, len(queries) * group // large.pairs + sequences, 1, out, None)
    # Two at least: even in a full batch, one sequence may hold most of the keys.
    splits = max(2, hardware.splits(sequences * heads.kv, MOST_SPLITS))
    log_masses = queries.new_empty(min(len(queries), sequences * few_rows), heads.query, splits, dtype=torch.float32)
    parts = log_masses.new_empty(*log_masses.shape, width)
    launch(small, sequences * ceil_div(few_rows * group, small.pairs), splits, parts, log_masses)
    merge_kernel[sequences, heads.query](
        out, parts, log_masses, layout.row_starts, few_rows, splits, scores.sinks,
        WIDTH=width, SPLITS=MOST_SPLITS, AT_ONCE=SPLITS_AT_ONCE, COLUMNS=padded(width),
        num_warps=ceil_div(SPLITS_AT_ONCE * padded(width), 1024), **early(hardware),
    )  # fmt: skip
    return out
