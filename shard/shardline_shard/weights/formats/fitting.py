"""Fitting a scale and a min to each block of weights, for `--quantize int4`.

A block's result has the same bits whatever other blocks are fitted with it, and on any number of threads.
"""

from typing import NamedTuple

import torch
from torch import Tensor

TOP_LEVEL = 15
TINY = torch.finfo(torch.float32).tiny
SAMPLED_ROWS = 256
LEAST_COLUMN_POWER = 0.02
"""Bounds the importance of a column that is all but zero."""
MARGINS = ((-0.2, -0.2), (-0.2, 0.3), (0.3, -0.2), (0.3, 0.3))
"""The first guesses: by how many steps a block's least and largest weights lie beyond the first and last levels."""


class Fit(NamedTuple):
    """Each is `[blocks]`. A level stands for `level * scale - min`."""

    scales: Tensor
    mins: Tensor
    errors: Tensor


def input_importance(matrix: Tensor) -> Tensor:
    """Estimate the mean square of each input, up to a factor, without any calibration data.

    Training leaves small weights on the inputs that are large, so this is the inverse of a column's mean square.
    """
    squares = matrix[:: max(1, len(matrix) // SAMPLED_ROWS)].float().contiguous().square()
    shares = squares / squares.amax(dim=1, keepdim=True).clamp(min=TINY)
    # In integers, so that no sum depends on its order. Every row counts alike, whatever its scale.
    counts = (shares * 2**30).long()
    powers = (counts * 2**30 // counts.sum(dim=1, keepdim=True).clamp(min=1)).sum(dim=0)
    relative = powers.double() * len(powers) / powers.sum().clamp(min=1)
    return (relative + LEAST_COLUMN_POWER).reciprocal().float()


def nearest_levels(blocks: Tensor, scales: Tensor, mins: Tensor) -> Tensor:
    """`blocks` is `[inputs, blocks]`."""
    return (blocks + mins).div_(scales.clamp(min=TINY)).round_().clamp_(0, TOP_LEVEL)


def fit_blocks(blocks: Tensor, importance: Tensor) -> Fit:
    """Seek the least squared error, weighted by `importance`. Both are `[inputs, blocks]`. No min is negative."""
    shares = importance / _total(importance)
    mean, mean_square = _total(shares * blocks), _total(shares * blocks * blocks)

    def refit(scales: Tensor, mins: Tensor) -> Fit:
        """Round with this scale and min, and return those that suit the resulting levels best."""
        levels = nearest_levels(blocks, scales, mins)
        weighted = shares * levels
        level_mean, level_square, product = _total(weighted), _total(weighted * levels), _total(weighted * blocks)
        variance = level_square - level_mean * level_mean
        slope = torch.where(variance > 1e-3, (product - level_mean * mean) / variance, 0)
        mins = (slope * level_mean - mean).clamp(min=0)
        covered = product + mins * level_mean
        scales = (covered / level_square.clamp(min=TINY)).clamp(min=0)
        return Fit(scales, mins, mean_square + mins * (2 * mean + mins) - scales * covered)

    low, high = blocks.amin(dim=0).clamp(max=0), blocks.amax(dim=0)
    fits = []
    for below, above in MARGINS:
        steps = (high - low) / (TOP_LEVEL + below + above)
        fits.append(refit(steps, -low - below * steps))
    best = fits[0]
    for fit in fits[1:]:
        better = fit.errors < best.errors
        best = Fit(*(torch.where(better, new, old) for new, old in zip(fit, best, strict=True)))
    return refit(best.scales, best.mins)


def _total(terms: Tensor) -> Tensor:
    """Sum over the first dimension, a power of two. `sum` would add in an order that depends on the column's place."""
    while len(terms) > 1:
        first, second = terms.chunk(2)
        terms = first + second
    return terms[0]
