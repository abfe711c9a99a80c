"""The form that both routes take, and their replies."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from shardline_router.http.body import Integer, Number, Tenancy
from shardline_router.http.encoding import JsonObject

Granularities = Annotated[
    list[Literal["segment", "word"]], BeforeValidator(lambda value: [value] if isinstance(value, str) else value)
]


class TranscriptionRequest(Tenancy):
    file: bytes
    """WAV, MP3, M4A, MP4, OGG, WebM or FLAC, sampled at 4 to 768 kHz, with up to 64 channels."""
    model: str | None = None
    language: str | None = None
    """The recording's language, such as `de` or `german`. By default it is detected."""
    prompt: str = ""
    """Text that the model takes to come before the recording. It guides spelling and style. Only its end is read."""
    response_format: Literal["json", "text", "verbose_json", "srt", "vtt"] = "json"
    temperature: Number = Field(0.0, ge=0, le=2)
    """0 is greedy."""
    seed: Integer | None = None
    timestamp_granularities: Granularities = Field(default_factory=list)
    """`verbose_json` always has segments. `word` is refused."""
    stream: bool = False
    """Send the text as server-sent events. It needs the format `json` or `text`."""


class DurationUsage(JsonObject):
    type: Literal["duration"]
    seconds: int
    """The recording's length, rounded up."""


class Transcript(JsonObject):
    text: str
    usage: DurationUsage


class TranscriptSegment(JsonObject):
    id: int
    seek: int
    """Where the segment's window begins, in hundredths of a second."""
    start: float
    end: float
    text: str
    tokens: list[int]
    temperature: float
    avg_logprob: float
    """Of the segment's window, as are the next two."""
    compression_ratio: float
    no_speech_prob: float


class VerboseTranscript(Transcript):
    task: Literal["transcribe", "translate"]
    language: str
    """The language of the text, such as `german`."""
    duration: float
    segments: list[TranscriptSegment]


class TextDelta(JsonObject):
    type: Literal["transcript.text.delta"]
    delta: str


class TextDone(JsonObject):
    type: Literal["transcript.text.done"]
    text: str
