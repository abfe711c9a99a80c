"""How far a kernel's result may be from the reference's. A wrong index, mask or scale is far outside these limits."""

from collections.abc import Iterable

import torch
from torch import Tensor

TOLERANCES = {torch.float32: 0.005, torch.float16: 0.02, torch.bfloat16: 0.06}
"""For the worst row, relative to that row's size. They allow for rounding in the middle of a fused op."""
FP8_TOLERANCE = 0.2
"""Beside fp8 weights or keys, a kernel may round its other operand to fp8 too."""
NARROW_ROW = 32
"""Narrower rows are gates or logprobs, which may be near 0 by chance. Their size counts as at least 1."""
LEAST_SIZE = 1e-4
SHARED_CHOICES = 0.9
ODD_ROWS = 0.05
"""An op that chooses may decide near ties otherwise: for a tenth of a row's choices, and in this share of rows."""


def differs(pairs: Iterable[tuple[Tensor, Tensor]], has_fp8: bool) -> str:
    """Take the results of one call, each with the reference's. Say how they differ, or return an empty text."""
    wrong, chooses, worst = None, False, 0.0
    for result, expected in pairs:
        if (result.shape, result.dtype) != (expected.shape, expected.dtype):
            return f"it gives {result.dtype} {list(result.shape)} for {expected.dtype} {list(expected.shape)}"
        if result.numel() == 0:
            continue
        if result.is_floating_point():
            errors = row_errors(result, expected)
            tolerance = FP8_TOLERANCE if has_fp8 else TOLERANCES.get(result.dtype, FP8_TOLERANCE)
            wrong_here, worst = errors > tolerance, max(worst, float(errors.max()))
        else:
            wrong_here, chooses = _shared_choices(result, expected) < SHARED_CHOICES, True
        wrong = wrong_here if wrong is None else wrong | wrong_here
    if wrong is None:
        return ""
    allowed = 1 + ODD_ROWS * len(wrong) if chooses else 0
    count = int(wrong.sum())
    if count <= allowed:
        return ""
    size = "" if chooses else f", by up to {worst:.0%}"
    return f"{count} of {len(wrong)} rows differ from the reference{size}"


def row_errors(result: Tensor, expected: Tensor) -> Tensor:
    """Return each row's relative error: that of its norm or that of its largest entry, whichever is worse."""
    result, expected = _as_rows(result).float(), _as_rows(expected).float()
    # Both may have an infinity for a removed token, or NaN in memory that neither has written.
    same = (result == expected) | (result.isnan() & expected.isnan())
    difference = (result - expected).masked_fill(same, 0).abs()
    sizes = expected.nan_to_num(0, 0, 0).abs()
    least = 1 if expected.shape[1] < NARROW_ROW else LEAST_SIZE
    in_norm = difference.norm(dim=1) / sizes.norm(dim=1).clamp(min=least)
    in_largest = difference.amax(dim=1) / sizes.amax(dim=1).clamp(min=least)
    return torch.maximum(in_norm, in_largest).nan_to_num(torch.inf, torch.inf)


def _shared_choices(result: Tensor, expected: Tensor) -> Tensor:
    """Return the share of each row's choices that the other made too, from the side that has fewer."""
    result, expected = (_as_rows(each).sort(dim=1).values.contiguous() for each in (result, expected))

    def found(own: Tensor, other: Tensor) -> Tensor:
        places = torch.searchsorted(other, own).clamp(max=other.shape[1] - 1)
        is_choice = own >= 0  # The rest is padding.
        missing = (is_choice & (other.gather(1, places) != own)).sum(dim=1)
        return 1 - missing / is_choice.sum(dim=1).clamp(min=1)

    return torch.minimum(found(result, expected), found(expected, result))


def _as_rows(tensor: Tensor) -> Tensor:
    return tensor[:, None] if tensor.ndim == 1 else tensor.flatten(0, -2)
