"""GGUF's Q2_K, Q3_K and IQ types. Each reader moves the fields of a type's blocks to where a `Codebook` has them.

No field is expanded. The grids are those of the `gguf` package.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import torch
from gguf import quants
from torch import Tensor, int16, int32

from shardline_shard.ops.codebook import Codebook
from shardline_shard.ops.interface import Weight
from shardline_shard.weights.formats.ggml_bytes import aligned, bit_fields, fields, halves, single_bits

Q2_K = Codebook((0, 1, 2, 3), planes=2, spans=2, scale_bits=4, min_bits=4)
Q3_K = Codebook(tuple(range(-4, 4)), planes=3, spans=2, scale_bits=6, scale_base=-32)
IQ4_NL = Codebook(quants.IQ4_NL.kvalues, planes=4, scale_base=1)
IQ4_XS = Codebook(quants.IQ4_NL.kvalues, planes=4, scale_bits=6, scale_base=-32)


def _grid(kind: Any) -> tuple[list[int], np.ndarray[Any, Any]]:
    """Return the values that a type's grid has, and the grid as indices of those."""
    kind.init_grid()
    values = sorted(kind.grid_map)
    return values, np.searchsorted(values, kind.grid.reshape(kind.grid_shape))


@cache
def _with_signs(kind: Any, spans: int, unit: float) -> Codebook:
    """The grid has magnitudes, and a plane has the signs. A scale code `n` stands for `2 * n + 1` units."""
    magnitudes, grid = _grid(kind)
    levels = tuple(sign * magnitude for magnitude in magnitudes for sign in (1, -1))
    return Codebook(levels, grid.tolist(), planes=1, spans=spans, scale_bits=4, scale_step=2 * unit, scale_base=unit)


@cache
def _ternary(spans: int, shared_bits: int) -> Codebook:
    """The grid has -1, 0 and 1. An index has one bit more, which says whether a small delta is added or subtracted."""
    values, grid = _grid(quants.IQ1_S)
    delta = float(quants.IQ1_S.delta)
    levels = tuple(round(value / delta) + sign for sign in (1, -1) for value in values)
    both = np.concatenate([grid, grid + len(values)]).tolist()
    return Codebook(levels, both, shared_bits, spans=spans, scale_bits=3, scale_step=2 * delta, scale_base=delta)


def _weight(codebook: Codebook, supers: Tensor, super_mins: Tensor | None = None, **parts: Tensor) -> Weight:
    values = codebook.encode(**parts).unflatten(0, (len(supers), -1))
    mins = None if super_mins is None else halves(super_mins)
    return Weight(values, scales=halves(supers), mins=mins, codebook=codebook)


def _with_parity(sevens: Tensor) -> Tensor:
    """Return a sign bit for each input. Seven of every eight are stored, and the number of negative ones is even."""
    eights = torch.tensor([bits | bits.bit_count() % 2 << 7 for bits in range(128)], dtype=torch.uint8)
    return single_bits(eights[sevens])


def _signs_and_scale(words: Tensor) -> dict[str, Tensor]:
    """A word has four times seven sign bits, and then the scale code."""
    signs = _with_parity(bit_fields(words, int32, [0, 7, 14, 21], 7))
    return {"codes": signs, "scales": bit_fields(words, int32, [28], 4)}


def _indices(low: Tensor, high: Tensor) -> Tensor:
    return low.flatten(1).int() | high.int() << 8


def _q2_k(blocks: Tensor) -> Weight:
    tables, codes, supers, super_mins = blocks.split([16, 64, 2, 2], dim=2)
    return _weight(Q2_K, supers, super_mins, codes=fields(codes, 2, 32), scales=tables & 15, mins=tables >> 4)


def _q3_k(blocks: Tensor) -> Weight:
    high, low, low_scales, high_scales, supers = blocks.split([32, 64, 8, 4, 2], dim=2)
    codes = fields(low, 2, 32).add_(fields(high, 1, 32), alpha=4)
    scales = fields(low_scales, 4, 8).add_(fields(high_scales, 2, 4), alpha=16)
    return _weight(Q3_K, supers, codes=codes, scales=scales)


def _iq4_nl(blocks: Tensor) -> Weight:
    supers, codes = blocks.split([2, 16], dim=2)
    return _weight(IQ4_NL, supers, codes=fields(codes, 4, 16))


def _iq4_xs(blocks: Tensor) -> Weight:
    supers, high_scales, low_scales, codes = blocks.split([2, 2, 4, 128], dim=2)
    scales = fields(low_scales, 4, 1).add_(fields(high_scales, 2, 1), alpha=16)
    return _weight(IQ4_XS, supers, codes=fields(codes, 4, 16), scales=scales)


def _iq3_s(blocks: Tensor) -> Weight:
    supers, low, high, signs, scales = blocks.split([2, 64, 8, 32, 4], dim=2)
    codebook, indices = _with_signs(quants.IQ3_S, 1, 1.0), _indices(low, single_bits(high))
    return _weight(codebook, supers, indices=indices, codes=single_bits(signs), scales=fields(scales, 4, 1))


def _iq3_xxs(blocks: Tensor) -> Weight:
    supers, indices, words = blocks.split([2, 64, 32], dim=2)
    return _weight(_with_signs(quants.IQ3_XXS, 1, 1 / 4), supers, indices=indices, **_signs_and_scale(words))


def _iq2_s(blocks: Tensor) -> Weight:
    supers, low, signs, high, scales = blocks.split([2, 32, 32, 8, 8], dim=2)
    codebook, indices = _with_signs(quants.IQ2_S, 2, 1 / 8), _indices(low, fields(high, 2, 1))
    return _weight(codebook, supers, indices=indices, codes=single_bits(signs), scales=fields(scales, 4, 1))


def _iq2_xs(blocks: Tensor) -> Weight:
    supers, words, scales = blocks.split([2, 64, 8], dim=2)
    indices, signs = bit_fields(words, int16, [0], 9), _with_parity(bit_fields(words, int16, [9], 7))
    codebook = _with_signs(quants.IQ2_XS, 2, 1 / 8)
    return _weight(codebook, supers, indices=indices, codes=signs, scales=fields(scales, 4, 1))


def _iq2_xxs(blocks: Tensor) -> Weight:
    supers, rest = blocks.split([2, 64], dim=2)
    indices, words = aligned(rest).unflatten(1, (-1, 8)).split(4, dim=2)
    return _weight(_with_signs(quants.IQ2_XXS, 1, 1 / 8), supers, indices=indices, **_signs_and_scale(words))


def _iq1_s(blocks: Tensor) -> Weight:
    supers, low, words = blocks.split([2, 32, 16], dim=2)
    indices = _indices(low, bit_fields(words, int16, [0, 3, 6, 9], 3))
    scales, delta_signs = bit_fields(words, int16, [12], 3), bit_fields(words, int16, [15], 1)
    return _weight(_ternary(1, 1), supers, shared=delta_signs, indices=indices, scales=scales)


def _iq1_m(blocks: Tensor) -> Weight:
    """Each of four words has four scale codes, and then a nibble of the super-block's scale."""
    low, high, words = blocks.split([32, 16, 8], dim=2)
    nibbles = words[..., 1::2] >> 4
    supers = nibbles[..., 0::2] | nibbles[..., 1::2] << 4
    scales = bit_fields(words, int16, [0, 3, 6, 9], 3)
    return _weight(_ternary(2, 0), supers, indices=_indices(low, fields(high, 4, 1)), scales=scales)


CODEBOOK_READERS: dict[str, Callable[[Tensor], Weight]] = {
    "Q2_K": _q2_k,
    "Q3_K": _q3_k,
    "IQ1_S": _iq1_s,
    "IQ1_M": _iq1_m,
    "IQ2_XXS": _iq2_xxs,
    "IQ2_XS": _iq2_xs,
    "IQ2_S": _iq2_s,
    "IQ3_XXS": _iq3_xxs,
    "IQ3_S": _iq3_s,
    "IQ4_NL": _iq4_nl,
    "IQ4_XS": _iq4_xs,
}
