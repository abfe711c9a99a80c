"""Running estimates of how long a step takes, and a pass of the speculator, by their numbers of rows."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

LIFETIME = 128
"""The steps after which a measurement is dropped, since it was made under another load."""


def update_estimate(estimate: float, measured: float) -> float:
    """Move an estimated time towards a measurement. Noise only adds time, so a rise is trusted less than a fall."""
    weight = 0.5 if measured < estimate else 0.2
    return estimate + weight * (min(measured, 2 * estimate) - estimate)


class Scale(NamedTuple):
    seconds: float
    measured_at: int
    """The number of the step."""


class Costs:
    """A pass takes `scale * (1 + rows / free_rows)` seconds. The scale is measured around each power of two of rows."""

    def __init__(self, free_rows: int) -> None:
        """`free_rows` is a first guess at the row count at which arithmetic takes as long as reading the weights."""
        self.free_rows = free_rows
        self._step_scales: dict[int, Scale] = {}
        """By log2 of the rows, rounded."""
        self._draft_scales: dict[int, Scale] = {}
        self._steps = 0

    def seconds(self, rows: NDArray[np.int64]) -> NDArray[np.float64]:
        """Predict the times of steps with these ascending row counts. More rows never take less time."""
        scales = {octave: scale.seconds for octave, scale in self._step_scales.items()}
        scale = _interpolate(scales or {0: 1.0}, np.log2(rows))
        return np.maximum.accumulate(scale * (1 + rows / self.free_rows))

    def draft_seconds(self, depths: NDArray[np.int64], drafts: NDArray[np.int64]) -> NDArray[np.float64]:
        """Predict the speculator's times for so many drafts in all. It makes one pass for each level of depth.

        A measurement fades with age, so that a speculator that was found too slow is tried again later.
        """
        scales = {
            octave: scale.seconds * math.exp((scale.measured_at - self._steps) / LIFETIME)
            for octave, scale in self._draft_scales.items()
        }
        rows = np.maximum(drafts, 1) / np.maximum(depths, 1)
        # Rounded, so that trying a size renews the measurement that made it look cheap.
        scale = _interpolate(scales or {0: 0.0}, np.log2(rows).round())
        return scale * (depths + drafts / self.free_rows)

    def record_step(self, rows: int, seconds: float) -> None:
        self._steps += 1
        octave, scale = self._scale(rows, seconds)
        scales = self._step_scales
        if scales:
            nearest = min(scales, key=lambda known: abs(known - octave))
            scale = update_estimate(scales[nearest].seconds, scale)
        self._step_scales = {known: entry for known, entry in scales.items() if self._is_recent(entry)}
        self._step_scales[octave] = Scale(scale, self._steps)

    def record_drafting(self, depth: int, rows: int, seconds: float) -> None:
        """`rows` are those of all passes. One trial replaces an old estimate, since each further one may be a loss."""
        octave, scale = self._scale(rows / depth, seconds / depth)
        known = self._draft_scales.get(octave)
        if known is not None and self._is_recent(known):
            scale = update_estimate(known.seconds, scale)
        self._draft_scales[octave] = Scale(scale, self._steps)

    def _is_recent(self, scale: Scale) -> bool:
        return scale.measured_at > self._steps - LIFETIME

    def _scale(self, rows: float, seconds: float) -> tuple[int, float]:
        return round(math.log2(rows)), seconds / (1 + rows / self.free_rows)


def _interpolate(scales: dict[int, float], octaves: NDArray[np.float64]) -> NDArray[np.float64]:
    known = sorted(scales)
    return np.interp(octaves, known, [scales[octave] for octave in known])
