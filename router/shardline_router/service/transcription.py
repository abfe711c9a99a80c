"""One recording on its way to text: a series of windows, each of which is one request to the engine.

This is Whisper's sequential long-form decoding, as transformers does it by default.
"""

import math
import zlib
from collections.abc import AsyncGenerator, Awaitable, Callable, Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Literal

from shardline_common.speech import FRAMES_PER_POSITION, FRAMES_PER_SECOND, SpeechConfig
from shardline_router.admission.spectrogram import Spectrogram
from shardline_router.core.request import AudioWindow, PromptToken, Request, Token
from shardline_router.service.stream import Stream
from shardline_router.text.segments import Cut, closed_length, cut_segments
from shardline_router.text.tokenizer import Tokenizer

Submit = Callable[[Sequence[Request]], Awaitable[Stream]]
Task = Literal["transcribe", "translate"]


@dataclass(frozen=True, slots=True, kw_only=True)
class SpeechOptions:
    task: Task = "transcribe"
    language: str | None = None
    """That of the recording. By default it is the checkpoint's, or else detected."""
    prompt: str = ""
    """Text that the model takes to come before each window."""
    timestamps: bool = False
    """A recording of more than one window always gets them, since they say where the next window begins."""
    scores: bool = False
    """Report `no_speech_prob`, and logprobs under the model's own distribution."""


@dataclass(slots=True)
class DecoderPrompt:
    start: Sequence[int]
    """Any earlier text, and the token that starts a transcript."""
    language_id: int | None
    """None until the language is detected, and for an English-only model."""
    task_id: int | None
    """None for an English-only model."""
    timestamps: bool


@dataclass(frozen=True, slots=True, kw_only=True)
class Segment:
    """A stretch of speech. Its three scores are those of its window."""

    seek: int
    """The frame at which its window begins."""
    start: float
    end: float
    text: str
    token_ids: list[int]
    """With its timestamps."""
    avg_logprob: float
    compression_ratio: float
    no_speech_prob: float


class Transcription:
    def __init__(
        self,
        config: SpeechConfig,
        tokenizer: Tokenizer,
        spectrogram: Spectrogram,
        duration: float,
        prompt: DecoderPrompt,
        base: Request,
    ) -> None:
        self.duration = duration
        self.segments: list[Segment] = []
        self.text = ""
        """What `run` has yielded so far."""
        self._config, self._tokenizer, self._spectrogram = config, tokenizer, spectrogram
        self._prompt, self._base = prompt, base
        self._detokenizer = tokenizer.detokenizer(())
        self._seek = 0

    @property
    def language(self) -> str:
        """The code of the recording's language, once `run` has ended."""
        codes = {token_id: code for code, token_id in self._config.tokens.languages.items()}
        if self._prompt.language_id is None:
            return "en"
        return codes[self._prompt.language_id]

    async def run(self, submit: Submit) -> AsyncGenerator[str, None]:
        """Yield the text in pieces. With timestamps, a piece is whole segments, as an unfinished one is dropped."""
        # Usually a window's first token detects the language. But earlier text would sway that, and it would count
        # towards the length of a beam.
        has_earlier_text = len(self._prompt.start) > 1
        if self._detects_language and (has_earlier_text or self._base.beams is not None):
            await self._detect_language(submit)
        frames = max(int(self.duration * FRAMES_PER_SECOND), 1)
        while self._seek < frames:
            request = self._request()
            assert request.audio is not None
            start = request.audio.transcript_start
            tokens: list[Token] = []
            prefill: list[PromptToken] = []
            written = 0
            with await submit([request]) as stream:
                async for updates in stream:
                    for update in updates:
                        tokens += update.tokens
                        prefill += update.prefill
                    settled = self._settled(tokens[start:])
                    yield self._write(settled[written:])
                    written = len(settled)
            if self._detects_language:
                self._prompt.language_id = tokens[0].id
            after_start: Token | PromptToken = prefill[0] if prefill else tokens[0]
            kept = self._end_window(tokens[start:], self._no_speech_prob(after_start))
            yield self._write(kept[written:])

    @property
    def _detects_language(self) -> bool:
        return self._config.tokens.is_multilingual and self._prompt.language_id is None

    async def _detect_language(self, submit: Submit) -> None:
        request = replace(self._request(), prompt=self._prompt.start[-1:], max_new_tokens=1, beams=None)
        with await submit([request]) as stream:
            (result,) = await stream.results()
        self._prompt.language_id = result.answers[0].tokens[0].id

    def _request(self) -> Request:
        """The request for the window at `_seek`. After a detected language, the control tokens are forced."""
        config, prompt, base = self._config, self._prompt, self._base
        frames = self._spectrogram[self._seek : self._seek + config.window_frames]
        window = AudioWindow(frames=frames.data)
        controls = [token_id for token_id in (prompt.language_id, prompt.task_id) if token_id is not None]
        if prompt.timestamps:
            latest = config.defaults.max_initial_timestamp_index
            window = replace(window, first_timestamp_id=config.tokens.first_timestamp_id, max_initial_timestamp=latest)
        else:
            controls.append(config.tokens.no_timestamps_token_id)

        if self._detects_language:
            window = replace(window, language_ids=list(config.tokens.languages.values()), after_language=controls)
            return replace(base, prompt=prompt.start, audio=window)
        if base.top_n_tokens and controls:
            # `_no_speech_prob` needs the alternatives of the first control token, and of no generated one.
            scored = replace(base, continuation=controls, prompt_top_n_tokens=base.top_n_tokens, top_n_tokens=0)
            return replace(scored, prompt=prompt.start, audio=window)
        return replace(base, prompt=[*prompt.start, *controls], audio=window)

    def _no_speech_prob(self, after_start: Token | PromptToken) -> float:
        """Where it hears no speech, the model puts a token of that name after the one that starts the transcript."""
        for alternative in after_start.alternatives:
            if alternative.id == self._config.tokens.no_speech_token_id:
                return math.exp(alternative.logprob)
        return 0.0

    def _settled(self, transcript: list[Token]) -> list[int]:
        """The leading ids of an unfinished window that are sure to be kept."""
        token_ids = [token.id for token in transcript]
        if not self._prompt.timestamps:
            return token_ids
        return token_ids[: closed_length(token_ids, self._config.tokens.first_timestamp_id)]

    def _end_window(self, transcript: list[Token], no_speech_prob: float) -> list[int]:
        """Add the window's segments, move on to the next window, and return the ids that were kept."""
        seek = self._seek
        token_ids = [token.id for token in transcript if token.id not in self._tokenizer.eos_token_ids]
        positions = self._config.window_frames // FRAMES_PER_POSITION
        if self._prompt.timestamps:
            cuts, advance = cut_segments(token_ids, self._config.tokens.first_timestamp_id, positions)
        else:
            cuts, advance = [Cut(slice(0, len(token_ids)), 0, positions)], positions
        self._seek += advance * FRAMES_PER_POSITION

        def seconds(position: int) -> float:
            return min((seek + position * FRAMES_PER_POSITION) / FRAMES_PER_SECOND, self.duration)

        window_text = self._decode(token_ids).strip().encode()
        for cut in cuts:
            segment = Segment(
                seek=seek,
                start=seconds(cut.start),
                end=seconds(cut.end),
                text=self._decode(token_ids[cut.tokens]),
                token_ids=token_ids[cut.tokens],
                avg_logprob=fmean([token.logprob for token in transcript] or [0.0]),
                compression_ratio=len(window_text) / len(zlib.compress(window_text)),
                no_speech_prob=no_speech_prob,
            )
            if segment.text.strip():
                self.segments.append(segment)
        return token_ids[: cuts[-1].tokens.stop]

    def _write(self, token_ids: Sequence[int]) -> str:
        """Add these ids to `text`, and return what they add."""
        piece = "".join(self._detokenizer.add(token_id) for token_id in self._text_ids(token_ids))
        if not self.text:
            piece = piece.lstrip()
        self.text += piece
        return piece

    def _decode(self, token_ids: Sequence[int]) -> str:
        return self._tokenizer.decode(self._text_ids(token_ids))

    def _text_ids(self, token_ids: Sequence[int]) -> list[int]:
        """Whisper's vocabulary is text, then EOS and the other control tokens, then timestamps."""
        return [token_id for token_id in token_ids if token_id < self._tokenizer.eos_token_ids[0]]
