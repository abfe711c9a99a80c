"""Speech to text, above the engine. This checks a call and prepares its recording; `Transcription` then runs it."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace

from shardline_common.languages import language_code
from shardline_common.settings import RouterSettings
from shardline_common.speech import SAMPLE_RATE, read_speech_config
from shardline_proto.v1 import generate_pb2 as pb
from shardline_router.admission import recording
from shardline_router.admission.defaults import generation_config
from shardline_router.admission.media import MAX_HELD_BYTES
from shardline_router.admission.spectrogram import Spectrogram, log_mel
from shardline_router.core.errors import InvalidRequest, Overloaded
from shardline_router.core.limits import Limits
from shardline_router.core.prompt import Parts, PlainText
from shardline_router.core.request import Beams, Request
from shardline_router.core.turns import Quota, current_tenant
from shardline_router.core.workers import ORDINARY_SIZE, Workers
from shardline_router.service.transcription import DecoderPrompt, SpeechOptions, Task, Transcription
from shardline_router.text.tokenizer import Tokenizer


class Transcriber:
    def __init__(
        self, settings: RouterSettings, info: pb.InfoResponse, limits: Limits, tokenizer: Tokenizer, workers: Workers
    ) -> None:
        self._settings, self._tokenizer, self._workers = settings, tokenizer, workers
        self._config = read_speech_config(settings.model_path, settings.ignore_generation_config)
        self._has_beams = generation_config(settings).num_beams > 1
        self._start_token_id = info.decoder_start_token_id
        self._longest_prompt = max(limits.max_total_tokens // 2 - 1, 1)  # Whisper was trained with half its context.
        self.budget = Quota(MAX_HELD_BYTES)

    async def prepare(self, file: bytes, options: SpeechOptions, base: Request, held: ExitStack) -> Transcription:
        """Raise InvalidRequest for a bad file or option. The caller closes `held` when the transcription has ended.

        Each window's request is `base` with a prompt and its audio.
        """
        config = self._config
        language_id, task_id = self._language_id(options.language), self._task_id(options.task)
        previous = await self._workers.for_size(len(options.prompt))(self._previous_text, options.prompt)
        # Even a small file may be a long recording, so none goes to the lane for short work.
        sample_count, spectrogram = await self._workers.for_size(max(len(file), ORDINARY_SIZE))(self._read, file)
        self._hold(spectrogram.nbytes, held)

        is_long = len(spectrogram) > config.window_frames
        timestamps = options.timestamps or config.defaults.return_timestamps or is_long
        prompt = DecoderPrompt([*previous, self._start_token_id], language_id, task_id, timestamps)
        if self._has_beams:
            base = replace(base, beams=Beams())
        if options.scores:
            base = replace(base, raw_logprobs=True, top_n_tokens=self._settings.most_alternatives())
        return Transcription(config, self._tokenizer, spectrogram, sample_count / SAMPLE_RATE, prompt, base)

    def _read(self, file: bytes) -> tuple[int, Spectrogram]:
        samples = recording.decode(file, self._settings.max_audio_seconds)
        return len(samples), log_mel(samples, self._config.mel_bins, self._config.window_frames)

    def _hold(self, size: int, held: ExitStack) -> None:
        """A spectrogram may be a hundred times as large as its file, so those in memory share a budget."""
        tenant, budget = current_tenant.get(), self.budget
        size = min(size, budget.limit)
        if not budget.allows(tenant, size):
            raise Overloaded(f"Model is overloaded: recordings in progress take up the limit of {budget.limit} bytes")
        budget.add(tenant, size)
        held.callback(budget.add, tenant, -size)

    def _language_id(self, language: str | None) -> int | None:
        """None if the language is to be detected, or if the model knows only English and has no token for it."""
        language = language or self._config.defaults.language
        if not language:
            return None
        code, languages = language_code(language), self._config.tokens.languages
        known = sorted(languages) or ["en"]
        if code not in known:
            rule = f"`language` must be one of this model's: {', '.join(known)}. Given: {language[:40]!r}"
            raise InvalidRequest(rule, "language")
        return languages.get(code)

    def _task_id(self, task: Task) -> int | None:
        tokens = self._config.tokens
        if tokens.is_multilingual and task in tokens.task_to_id:
            return tokens.task_to_id[task]
        if task == "translate":
            raise InvalidRequest("this model cannot translate: use /v1/audio/transcriptions")
        return None

    def _previous_text(self, prompt: str) -> Sequence[int]:
        """The tokens of the prompt's end, after the one that marks them as earlier text."""
        if not prompt.strip():
            return []
        marker = self._config.tokens.prev_sot_token_id
        if marker is None:
            raise InvalidRequest(
                "this model takes no `prompt`: its generation config has no prev_sot_token_id", "prompt"
            )
        text = Parts([PlainText(" " + prompt.strip())])
        return [marker, *self._tokenizer.encode_parts(text, add_special_tokens=False, truncate=self._longest_prompt)]
