"""What a config alone says of a model that has no native code."""

import threading
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
import transformers

from shardline_common.settings import ShardSettings
from shardline_common.vision.families import read_preprocessor
from shardline_shard.layers.positions import context_length, rope_parameters

BUILDING = threading.Lock()
"""transformers patches torch for the whole process while it builds a model."""
LENGTH_KEYS = ("max_position_embeddings", "max_seq_len", "max_sequence_length")

TEXT = "AutoModelForCausalLM"
SOURCE = "AutoModelForSeq2SeqLM"
IMAGES = "AutoModelForImageTextToText"


class UnsupportedError(Exception):
    """Why a model cannot be served, or not in some lane, as a clause."""


@dataclass(frozen=True, slots=True)
class Blueprint:
    config: Any
    """transformers' own, with the rotary flags applied and without a word of quantization."""
    tasks: list[str]
    """The auto classes that have a model for it."""
    has_processor: bool
    """The model takes images, and the checkpoint says how to prepare them."""
    max_positions: int | None
    trust_remote_code: bool

    def skeleton(self, task: str) -> Any:
        """Return the model without its weights."""
        with BUILDING, torch.device("meta"):
            return getattr(transformers, task).from_config(self.config, trust_remote_code=self.trust_remote_code)


def read_blueprint(settings: ShardSettings, stored: Mapping[str, Any]) -> Blueprint:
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
    remote = stored.get("auto_map", {}) if trusted else {}
    tasks = [
        task
        for task in (TEXT, SOURCE, IMAGES)
        if task in remote or type(config) in getattr(transformers, task)._model_mapping
    ]
    if config.is_encoder_decoder and TEXT in tasks:
        tasks.remove(TEXT)  # That class is the decoder alone.
    if not tasks:
        raise UnsupportedError("it is not a causal language model, nor any other that writes text from text or images")
    has_processor = IMAGES in tasks and bool(read_preprocessor(settings.model_path))
    return Blueprint(config, tasks, has_processor, apply_rope_settings(text, settings), trusted)


def apply_rope_settings(config: Any, settings: ShardSettings) -> int | None:
    """Return the number of positions to serve."""
    lengths = (getattr(config, key, None) or 0 for key in LENGTH_KEYS)
    trained: int | None = next((length for length in lengths if length > 0), None)
    stored = getattr(config, "rope_parameters", None) or {}
    if "rope_theta" not in stored or trained is None:
        if settings.rope_scaling or settings.rope_factor is not None:
            cause = "its layers differ in their rotary settings" if stored else "it has no rotary positions"
            raise UnsupportedError(f"{cause}, so --rope-scaling and --rope-factor do not apply")
        return trained
    rope = rope_parameters({"rope_parameters": stored, "max_position_embeddings": trained}, settings)
    if rope.get("from_flags"):
        config.rope_parameters = {key: rope[key] for key in ("rope_type", "rope_theta", "factor")}
        config.rope_parameters["partial_rotary_factor"] = rope["partial_rotary_factor"]
    return context_length(rope, settings)
