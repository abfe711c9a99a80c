"""Cuts the tokens that Whisper wrote for one window into timed segments. Times count the encoder's positions."""

from collections.abc import Sequence
from typing import NamedTuple


class Cut(NamedTuple):
    tokens: slice
    start: int
    end: int


class Segments(NamedTuple):
    cuts: list[Cut]
    advance: int
    """Where the next window begins."""


def closed_length(token_ids: Sequence[int], first_timestamp: int) -> int:
    """How many leading tokens belong to segments that no later token can change."""
    return max(_boundaries(token_ids, first_timestamp), default=0)


def cut_segments(token_ids: Sequence[int], first_timestamp: int, window_length: int) -> Segments:
    """`token_ids` is the whole transcript of a window, without its EOS."""
    times = [token - first_timestamp for token in token_ids]  # negative for text
    stops = _boundaries(token_ids, first_timestamp)
    if not stops:
        latest = max(times, default=0)
        end = latest if latest > 0 else window_length
        return Segments([Cut(slice(0, len(times)), 0, end)], window_length)

    # One timestamp at the end says that no speech follows. Otherwise the window ended within a segment. What was
    # written of that is dropped, and the next window begins where the last whole segment ended.
    if times[-2] < 0 <= times[-1]:
        stops.append(len(times))
        advance = window_length
    else:
        advance = max(times[stops[-1] - 1], 1)
    starts = [0, *stops[:-1]]
    cuts = [Cut(slice(start, stop), times[start], times[stop - 1]) for start, stop in zip(starts, stops, strict=True)]
    return Segments(cuts, advance)


def _boundaries(token_ids: Sequence[int], first_timestamp: int) -> list[int]:
    """Two timestamps in a row end one segment and begin the next. Return the index of each second one."""
    is_timestamp = [token >= first_timestamp for token in token_ids]
    return [index for index in range(1, len(token_ids)) if is_timestamp[index - 1] and is_timestamp[index]]
