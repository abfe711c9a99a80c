"""From an uploaded file to mono samples at 16 kHz. FFmpeg decodes it, through PyAV."""

import io
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from itertools import groupby
from operator import attrgetter

import av
import numpy as np
from av.container import InputContainer
from numpy.typing import NDArray

from shardline_common.speech import SAMPLE_RATE
from shardline_router.admission.parameters import set_by
from shardline_router.core.errors import InvalidRequest

Samples = NDArray[np.float32]

DEMUXERS = "wav,w64,aiff,flac,mp3,aac,mov,mpeg,ogg,matroska"
"""FFmpeg's names: `mov` reads M4A and MP4, and `matroska` reads WebM. Playlists, which name other files, are absent."""
FORMATS = "WAV, MP3, M4A, MP4, OGG, WebM or FLAC"
LOWEST_RATE, HIGHEST_RATE = 4_000, 768_000
"""Recorders stay within these. Beyond them, resampling a file of a few kilobytes can take gigabytes."""
CODEC_PADDING_SECONDS = 1.0
"""Packets cover a little more time than the sound that they decode to."""
LOUDEST_SAMPLE = 1e6
"""Full scale is 1, but a file of floats may hold anything. The power spectrum of this much is still finite."""


def decode(data: bytes, max_seconds: float) -> Samples:
    """Return the first audio stream, with its channels averaged, or raise InvalidRequest. This blocks."""
    try:
        with _open(data) as container:
            _refuse_long(container, max_seconds)
        with _open(data) as container:
            samples = _read_samples(container, max_seconds)
    except av.FFmpegError as error:
        raise InvalidRequest(
            f"`file` is not audio that can be decoded ({error.strerror}); send {FORMATS}", "file"
        ) from None
    if not len(samples):
        raise InvalidRequest("`file` is a recording without any sound in it", "file")
    if not -LOUDEST_SAMPLE <= samples.min() <= samples.max() <= LOUDEST_SAMPLE:
        raise InvalidRequest("`file` has samples that are not finite, or far beyond full scale", "file")
    return samples


def _open(data: bytes) -> InputContainer:
    """FFmpeg gets no protocol with which to open a file or a URL, and no decoder for pictures."""
    if not data:
        raise InvalidRequest("`file` is empty", "file")
    options = {"format_whitelist": DEMUXERS, "protocol_whitelist": "none", "codec_whitelist": _audio_decoders()}
    container = av.open(io.BytesIO(data), "r", container_options=options, metadata_errors="ignore")
    if not container.streams.audio:
        container.close()
        raise InvalidRequest("`file` has no audio stream", "file")
    return container


@cache
def _audio_decoders() -> str:
    names = []
    for name in av.codecs_available:
        try:
            if av.Codec(name, "r").type == "audio":
                names.append(name)
        except ValueError:  # It only encodes.
            continue
    return ",".join(names)


def _refuse_long(container: InputContainer, max_seconds: float) -> None:
    """Add up the packets, which is far quicker than decoding them. A header's duration may be absent or a guess."""
    stream = container.streams.audio[0]
    tick = float(stream.time_base or 0)
    seconds = 0.0
    for packet in container.demux(stream):
        seconds += (packet.duration or 0) * tick
        if seconds > max_seconds + CODEC_PADDING_SECONDS:
            raise _too_long(max_seconds)


def _read_samples(container: InputContainer, max_seconds: float) -> Samples:
    samples = bytearray()
    for frame in _resampled(container, max_seconds):
        interleaved = frame.to_ndarray().reshape(frame.samples, -1)
        samples += interleaved.mean(axis=1).tobytes()
    return np.frombuffer(samples, np.float32)


def _resampled(container: InputContainer, max_seconds: float) -> Iterator[av.AudioFrame]:
    """Files that were joined may change their rate or their channels, and a resampler takes only one kind of frame."""
    seconds = 0.0
    for (rate, *_), frames in groupby(_decoded(container), attrgetter("rate", "format.name", "layout.name")):
        if not LOWEST_RATE <= rate <= HIGHEST_RATE:
            rule = f"`file` has a sample rate of {rate} Hz, and must have {LOWEST_RATE} to {HIGHEST_RATE}"
            raise InvalidRequest(rule, "file")
        resampler = av.AudioResampler(format="flt", rate=SAMPLE_RATE, frame_size=SAMPLE_RATE)
        for frame in frames:
            seconds += frame.samples / rate
            if seconds > max_seconds:
                raise _too_long(max_seconds)
            yield from resampler.resample(frame)
        yield from resampler.resample(None)


def _decoded(container: InputContainer) -> Iterator[av.AudioFrame]:
    """Skip a packet that is not valid, as players do. An MP3 often has a tag or a cut frame among its packets."""
    for packet in container.demux(container.streams.audio[0]):
        with suppress(av.InvalidDataError):
            yield from packet.decode()


def _too_long(max_seconds: float) -> InvalidRequest:
    return InvalidRequest(f"`file` is longer than {max_seconds:g} seconds{set_by('--max-audio-seconds')}", "file")
