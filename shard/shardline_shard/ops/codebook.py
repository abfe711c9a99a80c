"""Codebook quantization, in which a weight is a 4-bit code for one of 16 levels and its bits need not all be stored.

This one form holds GGUF's Q2_K, Q3_K and IQ types at about their size in the file. A type is a `Codebook`, which the
kernels take as data.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

BLOCK = 32
"""Inputs in a block."""
LEVEL_OFFSET = 128
PLANE_BITS = tuple(8 * (index % 4) + 4 * (index // 4 % 2) + index // 8 for index in range(BLOCK))
"""Where a plane has the bit of each input. A shift and a mask then leave those of eight inputs, one in each nibble."""


@dataclass(frozen=True, slots=True, eq=False)
class Codebook:
    """What the bytes of a block mean. They are these bit fields in order, from the lowest bit of the first byte on:

    1. `shared_bits`, the highest bits of all the block's indices.
    2. With a grid, an index of `index_bits` for every 4 or 8 inputs. Its row of the grid starts their codes.
    3. `planes` words of 32 bits. Each appends one lower bit to every input's code.
    4. For each of `spans` equal parts of the block, a scale code of `scale_bits` and a min code of `min_bits`.

    An input stands for `levels[code] * (scale_step * scale code + scale_base) * scale - min code * min`, where `scale`
    and `min` are in the tables of the `Weight`.
    """

    levels: tuple[int, ...]
    """At most 16, which fit int8."""
    grid: Sequence[Sequence[int]] = ()
    shared_bits: int = 0
    planes: int = 0
    spans: int = 1
    """1 or 2."""
    scale_bits: int = 0
    scale_step: float = 1.0
    scale_base: float = 0.0
    min_bits: int = 0

    @property
    def indices(self) -> int:
        return BLOCK // len(self.grid[0]) if self.grid else 0

    @property
    def index_bits(self) -> int:
        return (len(self.grid) - 1).bit_length() - self.shared_bits if self.grid else 0

    @property
    def field_widths(self) -> list[int]:
        indices, planes = [self.index_bits] * self.indices, [BLOCK] * self.planes
        return [self.shared_bits, *indices, *planes, *[self.scale_bits, self.min_bits] * self.spans]

    @property
    def block_bytes(self) -> int:
        return -(-sum(self.field_widths) // 8)

    def encode(
        self,
        shared: Tensor | None = None,
        indices: Tensor | None = None,
        codes: Tensor | None = None,
        scales: Tensor | None = None,
        mins: Tensor | None = None,
    ) -> Tensor:
        """Return uint8 `[blocks, block_bytes]`. Each argument has the integers of all blocks in order, in any shape.

        `codes` is uint8, and has the bits that the planes hold.
        """
        fields: list[Tensor | None] = [None if shared is None else shared.flatten()]
        if indices is not None:
            fields += indices.reshape(-1, self.indices).unbind(1)
        if codes is not None:
            fields += [_plane(codes, bit) for bit in reversed(range(self.planes))]
        for span in range(self.spans):
            fields += [None if table is None else table.reshape(-1, self.spans)[:, span] for table in (scales, mins)]

        count = next(len(field) for field in fields if field is not None)
        words = torch.zeros(self.block_bytes // 4 + 2, count, dtype=torch.int64)
        start = 0
        for field, width in zip(fields, self.field_widths, strict=True):
            if field is not None:
                words[start // 32] |= field.long() << start % 32
            start += width
        words[1:] |= words[:-1] >> 32  # the fields that run over into the next word
        return words.T.to(torch.int32, memory_format=torch.contiguous_format).view(torch.uint8)[:, : self.block_bytes]

    def decode(self, blocks: Tensor, scales: Tensor, mins: Tensor | None) -> Tensor:
        """Return the float32 `[outputs, inputs]` that uint8 `[outputs, blocks, block_bytes]` stands for."""
        device = blocks.device
        shared, *fields = _split_fields(blocks, self.field_widths)
        indices, planes = fields[: self.indices], fields[self.indices : self.indices + self.planes]
        span_codes = torch.stack(fields[-2 * self.spans :], dim=2).unflatten(2, (self.spans, 2))

        codes = torch.zeros(*blocks.shape[:2], BLOCK, dtype=torch.int64, device=device)
        if indices:
            rows = shared[..., None] << self.index_bits | torch.stack(indices, dim=2)
            codes = tables(self, device).grid[rows].flatten(2)
        for plane in planes:
            codes = codes << 1 | plane[..., None] >> tables(self, device).plane_bits & 1
        levels = tables(self, device).unsigned_levels[codes].float() - LEVEL_OFFSET

        def by_span(factors: Tensor, table: Tensor) -> Tensor:
            return (factors.reshape(*table.shape, -1) * table[..., None].float()).view(*factors.shape, 1)

        span_scales = by_span(span_codes[..., 0].float() * self.scale_step + self.scale_base, scales)
        weights: Tensor = levels.unflatten(2, (self.spans, -1)) * span_scales
        if mins is not None:
            weights -= by_span(span_codes[..., 1].float(), mins)
        return weights.flatten(1)


class Tables(NamedTuple):
    grid: Tensor
    grid_words: Tensor
    """int32, for each row of the grid: its first four codes in the low nibbles of the bytes, the others in the high."""
    unsigned_levels: Tensor
    """uint8 `[16]`: the levels plus `LEVEL_OFFSET`."""
    plane_bits: Tensor


@cache
def tables(codebook: Codebook, device: torch.device) -> Tables:
    """They are never freed, so kernels may keep their addresses."""
    grid = torch.tensor(codebook.grid or [[0]])
    columns = torch.arange(grid.shape[1])
    words = (grid << 8 * (columns % 4) + 4 * (columns // 4)).sum(dim=1).int()
    levels = torch.tensor([*codebook.levels, *[0] * (16 - len(codebook.levels))]) + LEVEL_OFFSET
    return Tables(*(table.to(device) for table in (grid, words, levels.to(torch.uint8), torch.tensor(PLANE_BITS))))


def _plane(codes: Tensor, bit: int) -> Tensor:
    """Collect one bit of every code, four inputs at a time."""
    steps = codes.reshape(-1, BLOCK).view(torch.int32)
    places = torch.tensor(PLANE_BITS[::4], dtype=torch.int32)
    return ((steps >> bit & 0x01010101) << places).sum(dim=1, dtype=torch.int32).long() & 0xFFFFFFFF


def _split_fields(blocks: Tensor, widths: Sequence[int]) -> list[Tensor]:
    fields, start = [], 0
    for width in widths:
        holding = blocks[..., start // 8 : (start + width + 7) // 8].long()
        joined = (holding << 8 * torch.arange(holding.shape[2], device=blocks.device)).sum(dim=2)
        fields.append(joined >> start % 8 & 2**width - 1)
        start += width
    return fields
