# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators
"""Deals the keys of a batch to the programs of a split-KV attention launch.

The host knows only shapes, so it launches one program for each tile of rows, and some spare ones. The spare programs
go to the sequences in proportion to their keys. Every program works this out from the lengths on the device, which
needs no further launch, and holds in a replayed graph.
"""

import triton
import triton.language as tl

MOST_SPLITS = tl.constexpr(256)
SEQUENCES_AT_ONCE = tl.constexpr(256)


@triton.jit
def measure(
    row_starts, lengths, sequences, start, few_rows, behind, GROUP: tl.constexpr, PAIRS: tl.constexpr, FEW: tl.constexpr
):
    """Return the rows, tiles and visible keys of the sequences from `start` on. The other launch's have no rows."""
    numbers = start + tl.arange(0, SEQUENCES_AT_ONCE)
    present = numbers < sequences
    rows = tl.load(row_starts + numbers + 1, present, 0) - tl.load(row_starts + numbers, present, 0)
    rows = tl.where((rows <= few_rows) == FEW, rows, 0)
    keys = tl.minimum(tl.load(lengths + numbers, present, 0), behind + rows)
    return rows, (rows * GROUP + PAIRS - 1) // PAIRS, keys


@triton.jit
def find_split(
    index, row_starts, lengths, sequences, few_rows, behind, spare,
    GROUP: tl.constexpr, PAIRS: tl.constexpr, KEYS: tl.constexpr, FEW: tl.constexpr,
):  # fmt: skip
    """Return program `index`'s sequence, its place among that sequence's programs, the sequence's number of splits,
    and its first part. A part is one row's result from one split. A program that is left over gets 0 splits.

    With `spare` None, no sequence is split. Otherwise at most `spare` programs are added to one for each tile.
    """
    if spare is not None:
        work = tl.full((SEQUENCES_AT_ONCE,), 0, tl.int64)
        for start in range(0, sequences, SEQUENCES_AT_ONCE):
            _, tiles, keys = measure(row_starts, lengths, sequences, start, few_rows, behind, GROUP, PAIRS, FEW)
            work += keys.to(tl.int64) * tiles
        share = tl.minimum(tl.maximum(tl.sum(work, 0) // spare + 1, KEYS), 1 << 30).to(tl.int32)

    sequence = 0
    programs_before = 0
    parts_before = 0
    own_splits = 0
    programs_so_far = 0
    for start in range(0, sequences, SEQUENCES_AT_ONCE):
        rows, tiles, keys = measure(row_starts, lengths, sequences, start, few_rows, behind, GROUP, PAIRS, FEW)
        splits = tl.full((SEQUENCES_AT_ONCE,), 1, tl.int32)
        if spare is not None:
            splits = tl.minimum(tl.maximum((keys + share - 1) // share, 1), MOST_SPLITS)
        programs = tiles * splits
        stops = programs_so_far + tl.cumsum(programs, 0)
        before = stops <= index
        sequence += tl.sum(before.to(tl.int32), 0)
        programs_before += tl.sum(tl.where(before, programs, 0), 0)
        parts_before += tl.sum(tl.where(before, rows * splits, 0), 0)
        own_splits += tl.sum(tl.where((stops - programs <= index) & (index < stops), splits, 0), 0)
        programs_so_far += tl.sum(programs, 0)
    return sequence, index - programs_before, own_splits, parts_before
