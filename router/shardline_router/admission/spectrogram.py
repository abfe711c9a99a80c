"""Whisper's log-mel spectrogram. It is computed for a whole recording, since its floor depends on the loudest frame."""

from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from shardline_common.speech import FFT_SAMPLES, HOP_SAMPLES, SAMPLE_RATE

Floats = NDArray[np.float32]
Spectrogram = Floats
"""`[frames, mel bins]`"""

BLOCK_FRAMES = 500
"""Transformed at once, so that the intermediate arrays stay in the processor's cache."""
LEAST_POWER = 1e-10
DECADES_KEPT = 8.0
HANN_WINDOW = np.hanning(FFT_SAMPLES + 1)[:-1]
"""In float64, which numpy transforms several times as fast as float32."""

# Slaney's mel scale is linear up to 1 kHz, which is 15 mels, and logarithmic above.
KNEE_HERTZ, KNEE_MELS = 1000.0, 15.0
LOG_STEP = np.log(6.4) / 27


class MelFilter(NamedTuple):
    """A triangle over a few neighbouring frequencies."""

    frequencies: slice
    weights: Floats


@cache
def mel_filters(bins: int) -> list[MelFilter]:
    """Triangles of equal area, evenly spaced in mels up to half the sample rate."""
    highest = KNEE_MELS + np.log(SAMPLE_RATE / 2 / KNEE_HERTZ) / LOG_STEP
    mels = np.linspace(0, highest, bins + 2)
    linear, logarithmic = mels / KNEE_MELS, np.exp(LOG_STEP * (mels - KNEE_MELS))
    corners = KNEE_HERTZ * np.where(mels < KNEE_MELS, linear, logarithmic)
    hertz = np.fft.rfftfreq(FFT_SAMPLES, 1 / SAMPLE_RATE)
    filters = []
    for left, peak, right in sliding_window_view(corners, 3):
        frequencies = slice(*np.searchsorted(hertz, [left, right]))
        weights = np.interp(hertz[frequencies], [left, peak, right], [0, 2 / (right - left), 0])
        filters.append(MelFilter(frequencies, weights.astype(np.float32)))
    return filters


def log_mel(samples: Floats, bins: int, least_frames: int) -> Spectrogram:
    """Silence is added to a recording of fewer than `least_frames` frames."""
    silence = least_frames * HOP_SAMPLES - len(samples)
    if silence > 0:
        samples = np.pad(samples, (0, silence))
    mel = np.zeros((len(samples) // HOP_SAMPLES, bins), np.float32)
    for first in range(0, len(mel), BLOCK_FRAMES):
        block = mel[first : first + BLOCK_FRAMES]
        covered = _samples_of_frames(samples, first, len(block))
        if covered.any():  # Most of a short recording's window is the silence that was added.
            _mel_power(covered, out=block)
    np.log10(np.maximum(mel, LEAST_POWER, out=mel), out=mel)
    np.maximum(mel, mel.max() - DECADES_KEPT, out=mel)
    mel += 4
    mel /= 4
    return mel


def _samples_of_frames(samples: Floats, first: int, count: int) -> Floats:
    """Each frame is centred on its time, so the recording is reflected at both ends."""
    start = first * HOP_SAMPLES - FFT_SAMPLES // 2
    stop = start + (count - 1) * HOP_SAMPLES + FFT_SAMPLES
    beyond_ends = max(-start, 0), max(stop - len(samples), 0)
    return np.pad(samples[max(start, 0) : stop], beyond_ends, mode="reflect")


def _mel_power(samples: Floats, out: Spectrogram) -> None:
    frames = sliding_window_view(samples, FFT_SAMPLES)[::HOP_SAMPLES]
    spectrum = np.fft.rfft(frames * HANN_WINDOW)
    power = np.ascontiguousarray((spectrum.real**2 + spectrum.imag**2).T, np.float32)
    # Not one matrix product: BLAS would start threads that spin on the shards' cores, and round by their number.
    for index, (frequencies, weights) in enumerate(mel_filters(out.shape[1])):
        out[:, index] = np.einsum("f,ft->t", weights, power[frequencies])
