"""What a Whisper checkpoint says about its input and its control tokens. Each key is obeyed, harmless or refused."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, NonNegativeInt, ValidationError

from shardline_common.languages import language_code
from shardline_common.model_files import read_config, read_optional_json
from shardline_common.process.errors import LaunchError

SAMPLE_RATE = 16_000
FFT_SAMPLES = 400
HOP_SAMPLES = 160
FRAMES_PER_SECOND = SAMPLE_RATE // HOP_SAMPLES
FRAMES_PER_POSITION = 2
"""The stride of the encoder's convolutions. Timestamp tokens count the encoder's positions too."""

HARMLESS = {
    "forced_decoder_ids": "the route names the task, and transformers ignores this key when it is given one",
    "task": "the route names the task",
    "alignment_heads": "they give word timestamps, which a request cannot ask for",
    "return_token_timestamps": "the request says what the reply holds",
    "num_frames": "transformers sets it for each call",
    "prompt_condition_type": "without condition_on_prev_tokens, every window gets the prompt",
}
REFUSED = (
    "condition_on_prev_tokens",
    "compression_ratio_threshold",
    "logprob_threshold",
    "no_speech_threshold",
    "force_unique_generate_call",
)


class ControlTokens(BaseModel):
    """The keys of the generation config that say how to prompt the decoder. --ignore-generation-config keeps these."""

    model_config = ConfigDict(frozen=True, defer_build=True)

    no_timestamps_token_id: NonNegativeInt
    prev_sot_token_id: NonNegativeInt | None = None
    is_multilingual: bool = True
    lang_to_id: dict[str, NonNegativeInt] = {}
    task_to_id: dict[str, NonNegativeInt] = {}

    @property
    def languages(self) -> dict[str, int]:
        """Token ids by language code. An English-only model has none."""
        if not self.is_multilingual:
            return {}
        return {token.strip("<|>"): token_id for token, token_id in self.lang_to_id.items()}

    @property
    def no_speech_token_id(self) -> int:
        return self.no_timestamps_token_id - 1

    @property
    def first_timestamp_id(self) -> int:
        return self.no_timestamps_token_id + 1


class SpeechDefaults(BaseModel):
    """The other keys that are obeyed, with the meanings that transformers gives them."""

    model_config = ConfigDict(frozen=True, defer_build=True)

    language: str | None = None
    return_timestamps: bool = False
    max_initial_timestamp_index: NonNegativeInt | None = None


SPEECH_KEYS = frozenset({*ControlTokens.model_fields, *SpeechDefaults.model_fields, *HARMLESS, *REFUSED})


@dataclass(frozen=True, slots=True)
class SpeechConfig:
    mel_bins: int
    window_frames: int
    """The spectrogram frames that the encoder takes at once."""
    tokens: ControlTokens
    defaults: SpeechDefaults


def is_speech_model(directory: str | Path) -> bool:
    return read_config(directory).get("model_type") == "whisper"


def read_speech_config(directory: str | Path, ignore_generation_config: bool) -> SpeechConfig:
    """Raise LaunchError for what cannot be obeyed."""
    model = read_config(directory)
    mel_bins, window_frames = model["num_mel_bins"], FRAMES_PER_POSITION * model["max_source_positions"]
    _check_feature_extractor(Path(directory), mel_bins, window_frames)

    stored = read_optional_json(Path(directory, "generation_config.json"))
    stored = {key: value for key, value in stored.items() if value is not None}
    preferences = {} if ignore_generation_config else stored
    for key in REFUSED:
        if preferences.get(key, False) is not False:
            raise _refusal(key, "is not supported", "Serve it with --ignore-generation-config, or change the file.")
    try:
        tokens, defaults = ControlTokens.model_validate(stored), SpeechDefaults.model_validate(preferences)
    except ValidationError as error:
        problem = error.errors()[0]
        raise _refusal(str(problem["loc"][0]), f"cannot be used ({problem['msg']})") from None
    _check_tokens(tokens, model["vocab_size"])
    if defaults.language and language_code(defaults.language) not in (tokens.languages or ["en"]):
        raise _refusal("language", "is not one of the model's languages", "Remove it.")
    return SpeechConfig(mel_bins, window_frames, tokens, defaults)


def _check_feature_extractor(directory: Path, mel_bins: int, window_frames: int) -> None:
    stored: dict[str, Any] = read_optional_json(directory / "preprocessor_config.json")
    stored |= read_optional_json(directory / "processor_config.json").get("feature_extractor") or {}
    supported = {
        "sampling_rate": SAMPLE_RATE,
        "n_fft": FFT_SAMPLES,
        "hop_length": HOP_SAMPLES,
        "feature_size": mel_bins,
        "chunk_length": window_frames / FRAMES_PER_SECOND,
        "padding_value": 0,
        "padding_side": "right",
        "dither": 0,
    }
    for key, value in supported.items():
        if stored.get(key, value) != value:
            raise LaunchError(f"The model's feature extractor sets `{key}` to {stored[key]}; only {value} is served.")


def _check_tokens(tokens: ControlTokens, vocab_size: int) -> None:
    if tokens.is_multilingual and not tokens.lang_to_id:
        raise _refusal("lang_to_id", "is missing")
    if tokens.is_multilingual and "transcribe" not in tokens.task_to_id:
        raise _refusal("task_to_id", "has no `transcribe`")
    token_ids = {
        "no_timestamps_token_id": [tokens.no_timestamps_token_id, tokens.first_timestamp_id],
        "prev_sot_token_id": [tokens.prev_sot_token_id or 0],
        "lang_to_id": list(tokens.lang_to_id.values()),
        "task_to_id": list(tokens.task_to_id.values()),
    }
    for key, ids in token_ids.items():
        if max(ids, default=0) >= vocab_size:
            raise _refusal(key, f"does not fit the vocabulary of {vocab_size}")


def _refusal(
    key: str, problem: str, advice: str = "Copy the file from the Whisper that it was tuned from."
) -> LaunchError:
    return LaunchError(f"In the model's generation_config.json, `{key}` {problem}. {advice}")
