"""Segments as SubRip and WebVTT files."""

import html
from collections.abc import Iterable

from shardline_router.service.transcription import Segment


def subrip(segments: Iterable[Segment]) -> str:
    cues = []
    for number, segment in enumerate(segments, start=1):
        text = _one_line(segment.text).replace("-->", "->")  # The format has no way to escape its arrow.
        cues.append(f"{number}\n{_times(segment, ',')}\n{text}\n\n")
    return "".join(cues)


def webvtt(segments: Iterable[Segment]) -> str:
    cues = [f"{_times(segment, '.')}\n{html.escape(_one_line(segment.text), quote=False)}\n\n" for segment in segments]
    return "WEBVTT\n\n" + "".join(cues)


def _one_line(text: str) -> str:
    """An empty line would end the cue."""
    return " ".join(text.split())


def _times(segment: Segment, decimal_mark: str) -> str:
    def clock(time: float) -> str:
        seconds, milliseconds = divmod(round(time * 1000), 1000)
        minutes, seconds = divmod(seconds, 60)
        hours, minutes = divmod(minutes, 60)
        return f"{hours:02}:{minutes:02}:{seconds:02}{decimal_mark}{milliseconds:03}"

    return f"{clock(segment.start)} --> {clock(segment.end)}"
