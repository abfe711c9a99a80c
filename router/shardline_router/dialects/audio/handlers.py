"""From a form to a transcript, in each `response_format`."""

import math
from collections.abc import AsyncIterator
from contextlib import ExitStack, aclosing

from aiohttp import web

from shardline_common.languages import NAMES as LANGUAGE_NAMES
from shardline_router.core.errors import InvalidRequest
from shardline_router.core.request import Request
from shardline_router.core.sampling import NAMES, Sampling
from shardline_router.dialects.audio.bodies import (
    DurationUsage,
    TextDelta,
    TextDone,
    Transcript,
    TranscriptionRequest,
    TranscriptSegment,
    VerboseTranscript,
)
from shardline_router.dialects.audio.subtitles import subrip, webvtt
from shardline_router.http.call import Call
from shardline_router.http.sse import event
from shardline_router.service.transcription import SpeechOptions, Task, Transcription

TIMED_FORMATS = ("verbose_json", "srt", "vtt")


async def transcriptions(call: Call, body: TranscriptionRequest) -> web.StreamResponse:
    return await _answer(call, body, "transcribe")


async def translations(call: Call, body: TranscriptionRequest) -> web.StreamResponse:
    return await _answer(call, body, "translate")


async def _answer(call: Call, body: TranscriptionRequest, task: Task) -> web.StreamResponse:
    transcriber = call.service.transcriber
    if transcriber is None:
        raise InvalidRequest("this model takes no recordings: serve a Whisper checkpoint for them")
    options = _options(body, task)
    sampling = Sampling(temperature=body.temperature, seed=body.seed, left_out=NAMES - {"temperature"})
    adapter_id = await call.adapter_of(body.model)
    base = Request(
        prompt=(), sampling=sampling, adapter_id=adapter_id, cache_salt=body.cache_salt, priority=body.priority
    )
    call.keeps_permit = True
    with ExitStack() as held:
        transcription = await transcriber.prepare(body.file, options, base, held)
        async with aclosing(transcription.run(call.submit)) as pieces:
            if body.stream:
                first = await anext(pieces)  # so that a request which is refused gets its status, and no stream
                return await call.stream(_events(first, pieces, transcription))
            async for _ in pieces:
                pass
    return _reply(call, body, task, transcription)


def _options(body: TranscriptionRequest, task: Task) -> SpeechOptions:
    if "word" in body.timestamp_granularities:
        raise InvalidRequest("`timestamp_granularities` supports `segment`, not `word`", "timestamp_granularities")
    is_timed = body.response_format in TIMED_FORMATS
    if body.stream and is_timed:
        raise InvalidRequest(f"`stream` needs the `response_format` json or text, not {body.response_format}", "stream")
    if body.timestamp_granularities and not is_timed:
        raise InvalidRequest("`timestamp_granularities` needs the `response_format` verbose_json", "response_format")
    scores = body.response_format == "verbose_json"
    return SpeechOptions(task=task, language=body.language, prompt=body.prompt, timestamps=is_timed, scores=scores)


async def _events(first: str, rest: AsyncIterator[str], transcription: Transcription) -> AsyncIterator[bytes]:
    def delta(piece: str) -> bytes:
        return event(TextDelta(type="transcript.text.delta", delta=piece)) if piece else b""

    yield delta(first)
    async for piece in rest:
        yield delta(piece)
    yield event(TextDone(type="transcript.text.done", text=transcription.text))


def _reply(call: Call, body: TranscriptionRequest, task: Task, transcription: Transcription) -> web.Response:
    usage = DurationUsage(type="duration", seconds=math.ceil(transcription.duration))
    match body.response_format:
        case "json":
            return call.json(Transcript(text=transcription.text, usage=usage))
        case "verbose_json":
            code = "en" if task == "translate" else transcription.language
            verbose = VerboseTranscript(
                task=task,
                language=LANGUAGE_NAMES.get(code, code),
                duration=transcription.duration,
                text=transcription.text,
                segments=_segments(transcription, body.temperature),
                usage=usage,
            )
            return call.json(verbose)
        case "text":
            text = transcription.text + "\n"
        case "srt":
            text = subrip(transcription.segments)
        case "vtt":
            text = webvtt(transcription.segments)
    return web.Response(text=text, headers=call.headers)


def _segments(transcription: Transcription, temperature: float) -> list[TranscriptSegment]:
    return [
        TranscriptSegment(
            id=index,
            seek=segment.seek,
            start=segment.start,
            end=segment.end,
            text=segment.text,
            tokens=segment.token_ids,
            temperature=temperature,
            avg_logprob=segment.avg_logprob,
            compression_ratio=segment.compression_ratio,
            no_speech_prob=segment.no_speech_prob,
        )
        for index, segment in enumerate(transcription.segments)
    ]
