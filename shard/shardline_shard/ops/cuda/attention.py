# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators
"""Ragged paged attention: one kernel for prefill, decode, verification and cross-attention.

A tile holds consecutive pairs of a row and a query head of one KV group, so the group reads its keys once, whatever
its size. The kernel is launched with two shapes of tile, and each launch skips the other's sequences:

- Sequences with few rows are bound by memory. They get small tiles, and their keys are split among programs
  by their lengths (see `splits.py`). A second kernel merges the results in a fixed order, as in flash-decoding.
- Sequences with many rows are bound by arithmetic, and get large tiles.

So decodes beside a long prefill pay neither for its tile nor for its grid.

Reproducible attention has one shape of tile, and deals the keys to `LANES` lanes by position, `SPAN` at a time. Each
lane has a softmax of its own, and these are folded in order: by a second kernel if each was a split, or else by the
one program that took them in turn. So a row gets the same bits as a decode and within a prompt.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from shardline_shard.ops.cuda.cache import BLOCK_SIZE, PagedCache, cache_offsets
from shardline_shard.ops.cuda.fp8 import readable, widen
from shardline_shard.ops.cuda.launch import early, take_turn
from shardline_shard.ops.cuda.pointwise import tanh
from shardline_shard.ops.cuda.recurrent import owner
from shardline_shard.ops.cuda.splits import MOST_SPLITS, find_split
from shardline_shard.ops.cuda.tiles import AttentionTile, Hardware, attention_tiles, ceil_div, padded, row_stride
from shardline_shard.ops.interface import Heads, Layout, Scores

FEW_ROWS = 16
SPLITS_AT_ONCE = 16
LANES, SPAN = tl.constexpr(16), tl.constexpr(256)
UNLIMITED = 1 << 30
LAYOUT = ["row_starts", "lengths", "block_starts", "blocks"]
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
    """One step of the online softmax. The weighted values `mixed` and their `mass` are relative to `best`."""
    new_best = tl.maximum(best, tl.max(scores, 1))
    # A row that has seen no key yet must not compute -inf minus -inf.
    shift = tl.where(new_best == float("-inf"), 0.0, new_best)
    weights = tl.exp2(scores - shift[:, None])
    decay = tl.exp2(best - shift)
    mixed = tl.dot(weights.to(value.dtype), value, mixed * decay[:, None], input_precision="ieee")
    return mixed, new_best, mass * decay + tl.sum(weights, 1)


@triton.jit
def no_keys(PAIRS: tl.constexpr, COLUMNS: tl.constexpr):
    """The `mixed`, `best` and `mass` with which a softmax starts."""
    mass = tl.full((PAIRS,), 0.0, tl.float32)
    return tl.full((PAIRS, COLUMNS), 0.0, tl.float32), tl.full((PAIRS,), float("-inf"), tl.float32), mass


@triton.jit
def fold(mixed, best, mass, part, log_mass):
    """Add a lane's result to a softmax in progress. A lane without keys changes no bit."""
    new_best = tl.maximum(best, log_mass)
    shift = tl.where(new_best == float("-inf"), 0.0, new_best)
    weight, decay = tl.exp2(log_mass - shift), tl.exp2(best - shift)
    return mixed * decay[:, None] + part * weight[:, None], new_best, mass * decay + weight


@triton.jit
def keys_before(position, lane):
    """How many of a lane's keys come before `position`."""
    return position // (LANES * SPAN) * SPAN + tl.minimum(tl.maximum(position % (LANES * SPAN) - lane * SPAN, 0), SPAN)


@triton.jit
def sink_mass(sinks, heads, best):
    """Relative to the `best` score. A sink enters once, when all keys are in."""
    return tl.exp2(tl.load(sinks + heads) * LOG2_E - best)


@triton.jit(do_not_specialize=[*LAYOUT, "sequences", "few_rows", "behind", "ahead", "spare"])
def attention_kernel(
    out, log_masses, plans, queries, keys, values, query_stride, row_starts, lengths, block_starts, blocks, sequences,
    few_rows, behind, ahead, spare, scale, soft_cap, alibi, distance_bias, reach, sinks, cache_scales,
    GROUP: tl.constexpr, WIDTH: tl.constexpr, EXTRA: tl.constexpr, BLOCK_SIZE: tl.constexpr,
    PAIRS: tl.constexpr, KEYS: tl.constexpr, COLUMNS: tl.constexpr, EXTRA_COLUMNS: tl.constexpr,
    FEW: tl.constexpr, IN_LANES: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    """The grid is KV heads by programs by lanes. A query sees `behind` keys before its own, and `ahead` after it.

    `FEW` serves the sequences of at most `few_rows` rows, and otherwise the others are served. With `log_masses`, each
    split's result is written for `merge_kernel`, and so are each sequence's first part and splits, to `plans`.

    In a latent cache, a key is `EXTRA` columns and then its value, which is `WIDTH` wide and is read once.
    """
    take_turn(EARLY)
    SPLIT: tl.constexpr = log_masses is not None
    FOLDS: tl.constexpr = IN_LANES and not SPLIT
    kv_head, kv_heads = tl.program_id(0), tl.num_programs(0)
    if SPLIT:
        sequence, place, splits, first_part = find_split(
            tl.program_id(1), row_starts, lengths, sequences, few_rows, behind, spare, GROUP, PAIRS, KEYS, FEW
        )
        if splits == 0:
            return
        tile, split = place // splits, place % splits
        if IN_LANES:
            split, splits, first_part = tl.program_id(2), tl.num_programs(2), first_part * LANES
        if (kv_head == 0) & (tile == 0) & (split == 0):
            tl.store(plans + 2 * sequence, first_part)
            tl.store(plans + 2 * sequence + 1, splits)
    else:
        # Later rows see more keys, so they start first.
        sequence, tile = find_tile(row_starts, sequences, tl.num_programs(1) - 1 - tl.program_id(1), GROUP, PAIRS)
    first_row = tl.load(row_starts + sequence)
    count = tl.load(row_starts + sequence + 1) - first_row
    length = tl.load(lengths + sequence)
    table = blocks + tl.load(block_starts + sequence)
    if (tile * PAIRS >= count * GROUP) | ((count <= few_rows) != FEW):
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
    if cache_scales is not None:
        scale *= tl.load(cache_scales)

    positions = length - count + rows
    oldest = tl.maximum(length - count + tile * PAIRS // GROUP - behind, 0)
    begin = oldest // KEYS * KEYS
    end = tl.minimum(length - count + (tile * PAIRS + PAIRS - 1) // GROUP + ahead + 1, length)
    if SPLIT and not IN_LANES:
        share = ((end - begin - 1) // (splits * KEYS) + 1) * KEYS
        begin += split * share
        end = tl.minimum(end, begin + share)

    mixed, best, mass = no_keys(PAIRS, COLUMNS)
    folded, folded_best, folded_mass = no_keys(PAIRS, COLUMNS)
    for turn in range(tl.minimum((end + SPAN - 1) // SPAN, LANES) if FOLDS else 1):
        lane = tl.program_id(2) + turn
        first = keys_before(begin, lane) if IN_LANES else begin
        stop = keys_before(end, lane) if IN_LANES else end
        for start in range(first, stop, KEYS):
            of_other_lanes = (start // SPAN * (LANES - 1) + lane) * SPAN if IN_LANES else 0
            places = start + of_other_lanes + tl.arange(0, KEYS)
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
            distances = places[None, :] - positions
            scores = to_scores(products, distances, heads, scale, soft_cap, alibi, distance_bias, reach)
            # Every tile is masked: a branch between the products would send the scores through shared memory.
            visible = places[None, :] >= positions - behind
            visible &= places[None, :] < tl.minimum(positions + ahead + 1, end)
            mixed, best, mass = accumulate(mixed, best, mass, tl.where(visible, scores, float("-inf")), value)
        if FOLDS:
            mass = tl.where(mass == 0.0, 1.0, mass)
            part, log_mass = mixed * (1.0 / mass)[:, None], best + tl.log2(mass)
            folded, folded_best, folded_mass = fold(folded, folded_best, folded_mass, part, log_mass)
            mixed, best, mass = no_keys(PAIRS, COLUMNS)
    if FOLDS:
        mixed, best, mass = folded, folded_best, folded_mass
    if cache_scales is not None:
        mixed *= tl.load(cache_scales + 1)

    mass = tl.where(mass == 0.0, 1.0, mass)
    if SPLIT:
        targets = first_part * (kv_heads * GROUP) + (rows * (kv_heads * GROUP) + heads) * splits + split
        tl.store(log_masses + targets, (best + tl.log2(mass))[:, None], rows < count)
        inside &= (best != float("-inf"))[:, None]
    else:
        targets = (first_row + rows) * (kv_heads * GROUP) + heads
        if sinks is not None:
            mass += sink_mass(sinks, tl.reshape(heads, PAIRS), best)
    tl.store(out + targets.to(tl.int64) * WIDTH + columns, mixed * (1.0 / mass)[:, None], inside)


@triton.jit
def average_splits(
    parts, log_masses, splits, sinks, head,
    WIDTH: tl.constexpr, SPLITS: tl.constexpr, AT_ONCE: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    every, columns = tl.arange(0, SPLITS), tl.arange(0, COLUMNS)
    all_masses = tl.load(log_masses + every, every < splits, float("-inf"))
    most = tl.max(all_masses, 0)
    merged = tl.full((AT_ONCE, COLUMNS), 0.0, tl.float32)
    for start in range(0, tl.max(tl.where(all_masses == float("-inf"), 0, every + 1), 0), AT_ONCE):
        split = start + tl.arange(0, AT_ONCE)[:, None]
        log_mass = tl.load(log_masses + split, split < splits, float("-inf"))
        written = (log_mass != float("-inf")) & (columns < WIDTH)[None, :]
        merged += tl.load(parts + split * WIDTH + columns[None, :], written, 0.0) * tl.exp2(log_mass - most)
    mass = tl.sum(tl.exp2(all_masses - most), 0)
    if sinks is not None:
        mass += sink_mass(sinks, head, most)
    return tl.sum(merged, 0) / mass


@triton.jit
def fold_lanes(parts, log_masses, sinks, head, WIDTH: tl.constexpr, COLUMNS: tl.constexpr):
    """Operation for operation, what `attention_kernel` does where it `FOLDS`."""
    columns = tl.arange(0, COLUMNS)[None, :]
    mixed, best, mass = no_keys(1, COLUMNS)
    for lane in tl.static_range(LANES):
        log_mass = tl.load(log_masses + lane + tl.arange(0, 1))
        part = tl.load(parts + lane * WIDTH + columns, (log_mass != float("-inf"))[:, None] & (columns < WIDTH), 0.0)
        mixed, best, mass = fold(mixed, best, mass, part, log_mass)
    if sinks is not None:
        mass += sink_mass(sinks, head, best)
    return tl.reshape(mixed * (1.0 / mass)[:, None], COLUMNS)


@triton.jit(do_not_specialize=["row_starts", "sequences", "few_rows"])
def merge_kernel(
    out, parts, log_masses, plans, row_starts, sequences, few_rows, sinks,
    WIDTH: tl.constexpr, SPLITS: tl.constexpr, AT_ONCE: tl.constexpr, COLUMNS: tl.constexpr,
    FEW: tl.constexpr, IN_LANES: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    """Average one query head's splits by their masses. One without keys has written no part.

    A program takes a sequence of `FEW` rows, or one row of the others.
    """
    take_turn(EARLY)
    index, head, heads = tl.program_id(0), tl.program_id(1).to(tl.int64), tl.num_programs(1)
    sequence = index if FEW else tl.minimum(owner(row_starts, sequences, index), sequences - 1)
    first_row, stop = tl.load(row_starts + sequence), tl.load(row_starts + sequence + 1)
    if (stop == first_row) | ((stop - first_row <= few_rows) != FEW):
        return
    first_part, splits = tl.load(plans + 2 * sequence).to(tl.int64), tl.load(plans + 2 * sequence + 1)
    columns = tl.arange(0, COLUMNS)
    for row in range(first_row if FEW else index, stop if FEW else tl.minimum(index + 1, stop)):
        source = first_part * heads + ((row - first_row) * heads + head) * splits
        own, masses = parts + source * WIDTH, log_masses + source
        if IN_LANES:
            merged = fold_lanes(own, masses, sinks, head, WIDTH, COLUMNS)
        else:
            merged = average_splits(own, masses, splits, sinks, head, WIDTH, SPLITS, AT_ONCE, COLUMNS)
        tl.store(out + (row * heads + head) * WIDTH + columns, merged, columns < WIDTH)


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
    alibi, bias, reach = scores.alibi, scores.distance_bias, 0
    if alibi is not None:
        alibi = alibi.contiguous()
    if bias is not None:
        bias, reach = bias.contiguous(), bias.shape[1] // 2
    behind = UNLIMITED if scores.window is None else min(scores.window - 1, UNLIMITED)
    ahead = 0 if scores.causal else UNLIMITED
    soft_cap = None if scores.soft_cap is None else float(scores.soft_cap)
    switches = {"IN_LANES": hardware.reproducible, **early(hardware)}
    if hardware.reproducible:  # The compiler would fuse other products with their sums in each variant.
        switches["enable_fp_fusion"] = False

    def launch(few: bool, tile: AttentionTile, tiles: int, rows: int, split: bool) -> None:
        """`tiles` and `rows` are upper bounds on those that this launch serves."""
        parts, log_masses, plans, spare, lanes = out, None, None, None, 1
        if split:
            if hardware.reproducible:
                lanes = int(LANES.value)
                part_count = rows * lanes
            else:
                spare = hardware.splits(heads.kv, UNLIMITED)
                tiles += spare
                part_count = rows + spare * min(layout.max_rows, ceil_div(tile.pairs, group))
            log_masses = queries.new_empty(part_count, heads.query, dtype=torch.float32)
            parts = log_masses.new_empty(part_count, heads.query, width)
            plans = layout.lengths.new_empty(sequences, 2)
        attention_kernel[heads.kv, tiles, lanes](
            parts, log_masses, plans, queries, keys, values, row_stride(queries),
            layout.row_starts, layout.lengths, layout.block_starts, layout.blocks, sequences, few_rows,
            behind, ahead, spare, float(scores.scale), soft_cap, alibi, bias, reach, scores.sinks, scores.cache_scales,
            GROUP=group, WIDTH=width, EXTRA=extra, BLOCK_SIZE=BLOCK_SIZE, PAIRS=tile.pairs, KEYS=tile.keys,
            COLUMNS=padded(width), EXTRA_COLUMNS=padded(extra), num_warps=tile.warps, num_stages=tile.stages,
            FEW=few, **switches,
        )  # fmt: skip
        if split:
            merge_kernel[sequences if few else rows, heads.query](
                out, parts, log_masses, plans, layout.row_starts, sequences, few_rows, scores.sinks,
                WIDTH=width, SPLITS=MOST_SPLITS.value, AT_ONCE=SPLITS_AT_ONCE, COLUMNS=padded(width),
                num_warps=ceil_div(SPLITS_AT_ONCE * padded(width), 1024), FEW=few, **switches,
            )  # fmt: skip

    small, large = attention_tiles(heads, queries.dtype, bias is not None, hardware)
    if layout.max_rows > few_rows:
        full_tiles = len(queries) * group // large.pairs
        split = "split-prefill" in hardware.kernels and (full_tiles + 1) * heads.kv < hardware.processors
        launch(few=False, tile=large, tiles=full_tiles + sequences, rows=len(queries), split=split)
    rows = min(len(queries), sequences * few_rows)
    tiles = min(sequences * ceil_div(few_rows * group, small.pairs), rows * group // small.pairs + sequences)
    launch(few=True, tile=small, tiles=tiles, rows=rows, split=True)
    return out
