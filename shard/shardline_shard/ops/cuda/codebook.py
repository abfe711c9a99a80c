# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators
"""Decodes the blocks of a `Codebook` in registers, for the kernels that read a matrix by the tile."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from shardline_shard.ops.codebook import Codebook, tables


class KernelCodebook(NamedTuple):
    """A `Codebook` as part of a kernel's argument."""

    grid: Tensor
    levels: Tensor
    BYTES: tl.constexpr
    SHARED_BITS: tl.constexpr
    INDICES: tl.constexpr
    INDEX_BITS: tl.constexpr
    PLANES: tl.constexpr
    SPANS: tl.constexpr
    SCALE_BITS: tl.constexpr
    MIN_BITS: tl.constexpr
    SCALE_STEP: tl.constexpr
    SCALE_BASE: tl.constexpr


def kernel_codebook(book: Codebook, device: torch.device) -> KernelCodebook:
    held = tables(book, device)
    return KernelCodebook(
        held.grid_words,
        held.unsigned_levels,
        BYTES=tl.constexpr(book.block_bytes),
        SHARED_BITS=tl.constexpr(book.shared_bits),
        INDICES=tl.constexpr(book.indices),
        INDEX_BITS=tl.constexpr(book.index_bits),
        PLANES=tl.constexpr(book.planes),
        SPANS=tl.constexpr(book.spans),
        SCALE_BITS=tl.constexpr(book.scale_bits),
        MIN_BITS=tl.constexpr(book.min_bits),
        SCALE_STEP=tl.constexpr(float(book.scale_step)),
        SCALE_BASE=tl.constexpr(float(book.scale_base)),
    )


@triton.jit
def load_field(book, blocks, start, WIDTH: tl.constexpr):
    """Return `WIDTH` bits of each block as int32, from bit `start` on."""
    bits = tl.full(blocks.shape, 0, tl.int64)
    for byte in tl.static_range((WIDTH + 14) // 8):
        bits |= tl.load(blocks + tl.minimum(start // 8 + byte, book.BYTES - 1)).to(tl.int64) << 8 * byte
    return (bits >> start % 8 & 2**WIDTH - 1).to(tl.int32)


@triton.jit
def load_grid_row(book, blocks, number):
    index = load_field(book, blocks, number * book.INDEX_BITS + book.SHARED_BITS, book.INDEX_BITS)
    if book.SHARED_BITS != 0:
        index |= load_field(book, blocks, number * 0, book.SHARED_BITS) << book.INDEX_BITS
    return tl.load(book.grid + index)


@triton.jit
def decode_octets(book, blocks, octets, scales, mins):
    """Return float32 `[rows, n, 8]`: octet `octets` of the blocks at `blocks`, whose groups have these scales and mins.

    An octet is eight inputs, and a block has four. `octets` is `[1, n]`, and the others are `[rows, n]`.
    """
    codes = tl.full(blocks.shape, 0, tl.int32)
    if book.INDICES == 4:
        codes = load_grid_row(book, blocks, octets)
    elif book.INDICES == 8:
        codes = load_grid_row(book, blocks, 2 * octets) | load_grid_row(book, blocks, 2 * octets + 1) << 4
    start = octets * 0 + book.SHARED_BITS + book.INDICES * book.INDEX_BITS
    for _ in tl.static_range(book.PLANES):
        codes = codes << 1 | load_field(book, blocks, start + octets, 29) & 0x11111111
        start += 32

    start += octets * book.SPANS // 4 * (book.SCALE_BITS + book.MIN_BITS)
    scales *= load_field(book, blocks, start, book.SCALE_BITS).to(tl.float32) * book.SCALE_STEP + book.SCALE_BASE
    inputs = tl.arange(0, 8)[None, None, :]
    nibbles = codes[:, :, None] >> (inputs % 4 * 8 + inputs // 4 * 4) & 15
    weights = (tl.load(book.levels + nibbles).to(tl.float32) - 128.0) * scales[:, :, None]
    if book.MIN_BITS != 0:
        mins *= load_field(book, blocks, start + book.SCALE_BITS, book.MIN_BITS).to(tl.float32)
        weights -= mins[:, :, None]
    return weights
