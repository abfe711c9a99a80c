"""The HF config of a model without native code, and what follows from it before any weights are read."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
import transformers

from shardline_common.settings import ShardSettings
from shardline_common.vision.families import read_preprocessor
from shardline_shard.layers.positions import context_length, rope_parameters
from shardline_shard.models.hf.internals import BUILD_LOCK, has_model

LENGTH_KEYS = ("max_position_embeddings", "max_seq_len", "max_sequence_length")

CAUSAL_LM = "AutoModelForCausalLM"
SEQ2SEQ_LM = "AutoModelForSeq2SeqLM"
IMAGE_TEXT_TO_TEXT = "AutoModelForImageTextToText"


class UnsupportedError(Exception):
    """A known reason why a model cannot be served. The message is a clause, such as "it has no rotary positions"."""


class NotPagedError(UnsupportedError):
    """A known reason why the paged lane cannot run a model. Only this error demotes a model to the stock lane."""


@dataclass(frozen=True, slots=True)
class HfConfig:
    config: Any
    """transformers' config object, with the RoPE flags applied. Its quantization is removed, since we handle that."""
    auto_classes: list[str]
    """The names of the auto classes that have a model for it."""
    has_processor: bool
    """The model takes images, and the checkpoint says how to preprocess them."""
    max_positions: int | None
    trust_remote_code: bool

    @property
    def fullest_auto_class(self) -> str:
        """The one whose model includes the encoders, if there are any."""
        return self.auto_classes[-1]

    @property
    def paged_auto_class(self) -> str | None:
        """A wrapper is loaded whole if it takes images, or if transformers has no class for its text model alone."""
        if self.config.is_encoder_decoder:
            return None
        if CAUSAL_LM in self.auto_classes and not self.has_processor:
            return CAUSAL_LM
        if IMAGE_TEXT_TO_TEXT in self.auto_classes:
            return IMAGE_TEXT_TO_TEXT
        return None

    def skeleton(self, auto_class: str) -> Any:
        """Return the model on the meta device."""
        with BUILD_LOCK, torch.device("meta"):
            return getattr(transformers, auto_class).from_config(self.config, trust_remote_code=self.trust_remote_code)


def read_hf_config(settings: ShardSettings, stored: Mapping[str, Any]) -> HfConfig:
    """`stored` is the content of config.json."""
    trusted = settings.trust_remote_code
    if stored["model_type"] not in transformers.CONFIG_MAPPING and not trusted:
        if "auto_map" in stored:
            raise UnsupportedError(
                "it needs code from its repository. If you trust that code, pass --trust-remote-code"
            )
        raise UnsupportedError(f"transformers {transformers.__version__} does not know this model type")
    config = transformers.AutoConfig.from_pretrained(settings.model_path, trust_remote_code=trusted)
    text = config.get_text_config()
    for section in ("quantization_config", "compression_config"):
        vars(config).pop(section, None)
        vars(text).pop(section, None)

    remote_classes = stored.get("auto_map", {}) if trusted else {}
    candidates = (CAUSAL_LM, SEQ2SEQ_LM, IMAGE_TEXT_TO_TEXT)
    auto_classes = [name for name in candidates if name in remote_classes or has_model(name, config)]
    if config.is_encoder_decoder and CAUSAL_LM in auto_classes:
        auto_classes.remove(CAUSAL_LM)  # That class is the decoder alone.
    if not auto_classes:
        raise UnsupportedError("it is not a causal language model, nor any other that writes text from text or images")
    has_processor = IMAGE_TEXT_TO_TEXT in auto_classes and bool(read_preprocessor(settings.model_path))
    max_positions = apply_rope_settings(text, settings)
    return HfConfig(config, auto_classes, has_processor, max_positions, trusted)


def apply_rope_settings(config: Any, settings: ShardSettings) -> int | None:
    """Write --rope-scaling and --rope-factor into a text config. Return the number of positions to serve."""
    trained = trained_length(config)
    stored = getattr(config, "rope_parameters", None) or {}
    if "rope_theta" not in stored or trained is None:
        if settings.rope_scaling or settings.rope_factor is not None:
            cause = "its layers differ in their rotary settings" if stored else "it has no rotary positions"
            raise UnsupportedError(f"{cause}, so --rope-scaling and --rope-factor do not apply")
        return trained
    rope = rope_parameters({"rope_parameters": stored, "max_position_embeddings": trained}, settings)
    if rope.get("from_flags"):
        keys = ("rope_type", "rope_theta", "factor", "partial_rotary_factor")
        config.rope_parameters = {key: rope[key] for key in keys}
    return context_length(rope, settings)


def trained_length(config: Any) -> int | None:
    for key in LENGTH_KEYS:
        length: int | None = getattr(config, key, None)
        if length is not None and length > 0:
            return length
    return None
