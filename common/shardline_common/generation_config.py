"""Reads a checkpoint's generation config. Each of transformers' keys is obeyed, harmless, warned about or refused."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    FiniteFloat,
    NonNegativeInt,
    ValidationError,
)

from shardline_common.model_files import MODEL_CONFIG, read_json, read_optional_json, text_config
from shardline_common.process.errors import LaunchError
from shardline_common.speech import SPEECH_KEYS

GENERATION_CONFIG = "generation_config.json"
ADVICE = "Serve it with --ignore-generation-config, or change the file."
LARGEST_LENGTH_PENALTY = 20
"""Any length to this power is a finite float."""

READ_ELSEWHERE = {
    "eos_token_id": "the router's tokenizer reads it",
    "decoder_start_token_id": "an encoder-decoder model reads it as it is loaded",
    "bos_token_id": "the same, where there is no decoder_start_token_id",
}

_HARMLESS_BY_REASON = {
    "nothing is padded": "pad_token_id",
    "it says where the file came from": "transformers_version _from_model_config _commit_hash",
    "the request says how many answers it wants, and what they hold": (
        "num_return_sequences output_attentions output_hidden_states output_scores output_logits "
        "return_dict_in_generate"
    ),
    "it changes only speed and memory": (
        "use_cache cache_implementation cache_config max_cache_len compile_config disable_compile "
        "continuous_batching_config low_memory prefill_chunk_size"
    ),
    "it tunes speculation, which changes no answer": (
        "use_mtp is_assistant num_assistant_tokens num_assistant_tokens_schedule assistant_confidence_threshold "
        "prompt_lookup_num_tokens max_matching_ngram_size assistant_early_exit assistant_lookbehind "
        "target_lookbehind assistant_ensemble_weight speculation_type"
    ),
    "it tunes diverse beam search, which num_beam_groups reports": "diversity_penalty",
    "logits that are not finite end the request with an error": "remove_invalid_values",
}
HARMLESS = {key: reason for reason, keys in _HARMLESS_BY_REASON.items() for key in keys.split()}

SEARCHES = {
    "num_beam_groups": "diverse beam search",
    "penalty_alpha": "contrastive search",
    "dola_layers": "DoLa decoding",
}
"""Decoding strategies that are not supported. The model is served without them, and the launcher logs a warning."""
REFUSED = (
    "encoder_repetition_penalty",
    "exponential_decay_length_penalty",
    "guidance_scale",
    "token_healing",
    "watermarking_config",
    "constraints",
    "force_words_ids",
)
REFUSED_WITH_SAMPLING = ("top_h", "epsilon_cutoff", "eta_cutoff")
"""Filters, which transformers applies only with `do_sample`."""

_OFF_AT_ONE = ("num_beam_groups", "encoder_repetition_penalty", "guidance_scale")
"""The other keys of those three lists are off when they are 0, false or empty."""
_OLD_DEFAULTS = {"do_sample": False, "max_length": 20, "top_k": 50, "temperature": 1.0}
"""Old releases of transformers wrote these into every config.json, so there they say nothing about the model."""


def _listed(value: object) -> object:
    return value if isinstance(value, list) else [value]


Word = Annotated[tuple[int, ...], Field(min_length=1)]
Penalty = Annotated[float, Field(ge=-2, le=2)]


class GenerationConfig(BaseModel):
    """The keys that are obeyed, with the meanings that transformers gives them. None means that the key is absent."""

    model_config = ConfigDict(frozen=True, defer_build=True)

    do_sample: bool | None = None
    temperature: Annotated[FiniteFloat, Field(ge=0)] | None = None
    top_k: int | None = None
    top_p: Annotated[float, Field(ge=0), AfterValidator(lambda mass: min(mass, 1.0))] | None = None
    min_p: Annotated[float, Field(ge=0, le=1)] | None = None
    typical_p: Annotated[float, Field(gt=0, le=1)] | None = None
    repetition_penalty: Annotated[FiniteFloat, Field(gt=0)] | None = None
    presence_penalty: Penalty | None = None
    """Not a key of transformers, nor is the next, but checkpoints carry them for other servers."""
    frequency_penalty: Penalty | None = None

    num_beams: NonNegativeInt = 1
    length_penalty: Annotated[float, Field(ge=-LARGEST_LENGTH_PENALTY, le=LARGEST_LENGTH_PENALTY)] = 1.0
    early_stopping: bool | Literal["never"] = False
    renormalize_logits: bool = False
    """It changes only the scores of beams, since other processed logprobs are always normalized."""

    max_new_tokens: int = 0
    max_length: int = 0
    """For encoder-decoder models. Other checkpoints give their context here, or a stale one that would cut answers."""
    min_new_tokens: int | None = None
    min_length: int = 0
    max_time: Annotated[FiniteFloat, Field(gt=0)] | None = None
    stop_strings: Annotated[tuple[str, ...], BeforeValidator(_listed)] = ()

    suppress_tokens: tuple[int, ...] = ()
    begin_suppress_tokens: tuple[int, ...] = ()
    bad_words_ids: tuple[Word, ...] = ()
    sequence_bias: tuple[tuple[Word, Annotated[float, Field(lt=math.inf)]], ...] = ()
    no_repeat_ngram_size: NonNegativeInt = 0
    encoder_no_repeat_ngram_size: NonNegativeInt = 0
    forced_bos_token_id: NonNegativeInt | None = None
    forced_eos_token_id: Annotated[tuple[NonNegativeInt, ...], BeforeValidator(_listed)] = ()


def read_generation_config(directory: str | Path) -> tuple[GenerationConfig, list[str]]:
    """Return the config and the warnings for the operator, or raise LaunchError for what cannot be obeyed."""
    model = read_optional_json(Path(directory, MODEL_CONFIG))
    if Path(directory, GENERATION_CONFIG).is_file():
        name, stored = GENERATION_CONFIG, read_json(Path(directory, GENERATION_CONFIG))
    else:
        name, stored = MODEL_CONFIG, _legacy_keys(model)
    stored = {key: value for key, value in stored.items() if value is not None}

    refused = list(REFUSED)
    if stored.get("do_sample"):
        refused += REFUSED_WITH_SAMPLING
    for key in refused:
        if _is_on(stored, key):
            raise LaunchError(f"The model's {name} sets `{key}`, which is not supported. {ADVICE}")
    searches = [key for key in SEARCHES if _is_on(stored, key)]
    if searches or stored.get("num_beams", 1) != 1:
        stored.setdefault("do_sample", False)  # Otherwise the OpenAI routes would sample by default.
    try:
        config = GenerationConfig.model_validate(stored)
    except ValidationError as error:
        problem = error.errors()[0]
        reason = f"`{problem['loc'][0]}` cannot be used ({problem['msg']})"
        raise LaunchError(f"In the model's {name}, {reason}. {ADVICE}") from None
    _check_tokens(config, name, text_config(model).get("vocab_size"))

    warnings = [
        f"The model's {name} asks for {SEARCHES[key]} (`{key}`: {stored[key]}), which is not applied. "
        "Answers can therefore differ from those of transformers."
        for key in searches
    ]
    if config.num_beams > 1 and config.do_sample:
        warnings.append(f"The model's {name} asks to sample beams, which is not applied. Only greedy requests search.")
    if model.get("model_type") == "whisper":  # `read_speech_config` has the keys that only Whisper knows.
        stored = {key: value for key, value in stored.items() if key not in SPEECH_KEYS}
    unknown = sorted(stored.keys() - known_keys())
    if unknown:
        warnings.append(f"The model's {name} has keys that are unknown, and have no effect: {', '.join(unknown)}.")
    return config, warnings


def known_keys() -> set[str]:
    return {*GenerationConfig.model_fields, *READ_ELSEWHERE, *HARMLESS, *SEARCHES, *REFUSED, *REFUSED_WITH_SAMPLING}


def _legacy_keys(model: Mapping[str, Any]) -> dict[str, Any]:
    """The generation keys in config.json. As in transformers, its top level overrides its decoder's section."""
    sections = (model.get(name) for name in ("decoder", "generator", "text_config"))
    decoder = next((section for section in sections if isinstance(section, dict)), {})
    known = known_keys()
    found: dict[str, Any] = {}
    for section in (decoder, model):
        found |= {key: value for key, value in section.items() if key in known and value != _OLD_DEFAULTS.get(key)}
    return found


def _is_on(stored: Mapping[str, Any], key: str) -> bool:
    value = stored.get(key)
    return bool(value) and not (key in _OFF_AT_ONE and value == 1)


def _check_tokens(config: GenerationConfig, name: str, vocab_size: object) -> None:
    if any(len(word) > 1 and bias != -math.inf for word, bias in config.sequence_bias):
        raise LaunchError(
            f"The model's {name} has a `sequence_bias` on a run of several tokens, which is not supported. {ADVICE}"
        )
    highest = max([config.forced_bos_token_id or 0, *config.forced_eos_token_id])
    if isinstance(vocab_size, int) and highest >= vocab_size:
        raise LaunchError(
            f"The model's {name} forces the token {highest} (`forced_bos_token_id` or `forced_eos_token_id`), "
            f"but the vocabulary has {vocab_size}. {ADVICE}"
        )
