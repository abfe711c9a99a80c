"""What a step costs now, by its number of rows, and what drafting for it costs."""

import numpy as np
from numpy.typing import NDArray

# A measurement that has not been repeated for this many steps was made under another load.
LIFETIME = 128


def follow(estimate: float, measured: float) -> float:
    """Move an estimate of a time towards a measurement. Disturbances only add time, so rises are trusted less."""
    return estimate + (0.5 if measured < estimate else 0.2) * (min(measured, 2 * estimate) - estimate)


class Costs:
    """A roofline's shape, scaled by measurements around each power of two."""

    def __init__(self, free_rows: int) -> None:
        """`free_rows` is a first guess at the row count at which arithmetic takes as long as reading the weights."""
        self.free_rows = free_rows
        self._scales: dict[int, tuple[float, int]] = {}
        self._steps = 0
        self.draft_seconds = 0.0
        """The speculator's own time for each draft of the longest run."""

    def seconds(self, rows: NDArray[np.int64]) -> NDArray[np.float64]:
        """Predict the time of steps with these ascending row counts."""
        octaves = sorted(self._scales)
        scale = np.interp(np.log2(rows), octaves, [self._scales[o][0] for o in octaves]) if octaves else 1.0
        return np.maximum.accumulate(scale * (1 + rows / self.free_rows))

    def record_step(self, rows: int, seconds: float) -> None:
        self._steps += 1
        self.draft_seconds *= 1 - 1 / LIFETIME  # so that drafting, once found too slow, is tried again some day
        octave = round(np.log2(rows))
        scale = seconds / (1 + rows / self.free_rows)
        if self._scales:
            nearest = min(self._scales, key=lambda known: abs(known - octave))
            scale = follow(self._scales[nearest][0], scale)
        self._scales = {o: entry for o, entry in self._scales.items() if self._steps - entry[1] < LIFETIME}
        self._scales[octave] = scale, self._steps

    def record_drafting(self, depth: int, seconds: float) -> None:
        each = seconds / depth
        self.draft_seconds = follow(self.draft_seconds, each) if self.draft_seconds else each
