"""Quantizing floating-point weights on load. Scales come from unsharded weights, so no shard count changes a value."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from shardline_shard.ops.interface import Weight
from shardline_shard.weights.formats.blocks import E4M3, BlockQuantized
from shardline_shard.weights.formats.fitting import TINY, fit_blocks, input_importance, nearest_levels
from shardline_shard.weights.formats.plain import ALL, Rows, WeightFormat, convert_in_chunks

SMALLEST_HALF = 2.0**-24


class OnLoad(WeightFormat):
    def for_routers(self) -> WeightFormat:
        return WeightFormat()


class Int8OnLoad(OnLoad):
    """Symmetric, with one scale for each output."""

    name = "int8"

    def convert(self, matrix: Tensor, rows: Rows = ALL, columns: slice = ALL) -> Weight:
        def rounded(chunk: Tensor) -> Weight:
            wide = chunk.float()
            scales = (wide.abs().amax(dim=1, keepdim=True) / 127).clamp(min=TINY)
            return Weight((wide[:, columns] / scales).round_().to(torch.int8), scales=scales)

        return convert_in_chunks(rounded, matrix[rows])


class Fp8OnLoad(OnLoad):
    """e4m3, with one scale for each output."""

    name = "fp8"

    def convert(self, matrix: Tensor, rows: Rows = ALL, columns: slice = ALL) -> Weight:
        def rounded(chunk: Tensor) -> Weight:
            wide, largest = chunk.float(), torch.finfo(E4M3).max
            scales = (wide.abs().amax(dim=1, keepdim=True) / largest).clamp(min=TINY)
            return Weight((wide[:, columns] / scales).clamp_(-largest, largest).to(E4M3), scales=scales)

        return convert_in_chunks(rounded, matrix[rows])

    def for_vocabulary(self) -> WeightFormat:
        return Int8OnLoad()


class BlocksOnLoad(OnLoad):
    """In blocks of 32 inputs. A matrix that does not fall into those gets 8 bits."""

    granule = 32

    def convert(self, matrix: Tensor, rows: Rows = ALL, columns: slice = ALL) -> Weight:
        if matrix.shape[1] % self.granule:
            return Int8OnLoad().convert(matrix, rows, columns)
        return BlockQuantized(convert_in_chunks(self._rounding(matrix), matrix[rows])).to_weight(columns)

    def _rounding(self, matrix: Tensor) -> Callable[[Tensor], Weight]:
        """Return the function that rounds some rows of this matrix."""
        raise NotImplementedError


class Int4OnLoad(BlocksOnLoad):
    """4.5 bits: as GGUF's Q4_K, but with scales and mins of 8 bits, and a whole row as the super-block."""

    name = "int4"

    def _rounding(self, matrix: Tensor) -> Callable[[Tensor], Weight]:
        return partial(_to_four_bits, importance=input_importance(matrix))

    def for_vocabulary(self) -> WeightFormat:
        return Int6OnLoad()


class SelfDraftOnLoad(BlocksOnLoad):
    """5.5 bits, as GGUF's Q5_0, which is quick to make. With one bit less, twice as many drafts are rejected."""

    def _rounding(self, matrix: Tensor) -> Callable[[Tensor], Weight]:
        return _to_five_bits


class Int6OnLoad(BlocksOnLoad):
    """6.5 bits: as GGUF's Q6_K, with a whole row as the super-block."""

    def _rounding(self, matrix: Tensor) -> Callable[[Tensor], Weight]:
        return _to_six_bits


def _to_four_bits(rows: Tensor, importance: Tensor) -> Weight:
    blocks = rows.reshape(-1, 32).T.contiguous().float()
    fit = fit_blocks(blocks, importance.view(-1, 32).T.repeat(1, len(rows)))
    scale_codes, super_scales = _in_steps(fit.scales.view(len(rows), -1, 1), 255)
    min_codes, super_mins = _in_steps(fit.mins.view(len(rows), -1, 1), 255)
    levels = nearest_levels(blocks, (scale_codes * super_scales).flatten(), (min_codes * super_mins).flatten())
    return Weight(
        levels.to(torch.int8).T.contiguous().view(rows.shape),
        scales=scale_codes.to(torch.uint8),
        mins=min_codes.to(torch.uint8),
        super_scales=super_scales,
        super_mins=super_mins,
        bits=4,
    )


def _to_five_bits(rows: Tensor) -> Weight:
    blocks = rows.float().unflatten(1, (-1, 32))
    low, high = blocks.amin(dim=2, keepdim=True), blocks.amax(dim=2, keepdim=True)
    scales = (torch.where(high > -low, high, low) / -16).half()
    values = (blocks / scales.where(scales != 0, 1)).round_().clamp_(-16, 15)
    return Weight(values.flatten(1).to(torch.int8), scales=scales[..., 0], bits=5)


def _to_six_bits(rows: Tensor) -> Weight:
    blocks = rows.float().unflatten(1, (-1, 16))
    low, high = blocks.amin(dim=2, keepdim=True), blocks.amax(dim=2, keepdim=True)
    # The weight of largest magnitude gets level -32, since the positive levels stop at 31.
    codes, supers = _in_steps(torch.where(high > -low, high, low) / -32, 127)
    scales = (codes * supers)[..., None]
    values = (blocks / scales.where(scales != 0, 1)).round_().clamp_(-32, 31)
    return Weight(values.flatten(1).to(torch.int8), scales=codes.to(torch.int8), super_scales=supers, bits=6)


def _in_steps(table: Tensor, most: int) -> tuple[Tensor, Tensor]:
    """Round `[rows, blocks, 1]` to whole multiples, up to `most`, of a float16 step for each row. Return both."""
    table = table[..., 0]
    steps = (table.abs().amax(dim=1, keepdim=True) / most + SMALLEST_HALF).half()
    return (table / steps).round_().clamp_(-most, most), steps


ON_LOAD: dict[str, Callable[[], WeightFormat]] = {"int8": Int8OnLoad, "int4": Int4OnLoad, "fp8": Fp8OnLoad}
