"""From a checkpoint to its image processor."""

from pathlib import Path
from typing import Any

from shardline_common.model_files import read_config, read_optional_json
from shardline_common.process.errors import LaunchError
from shardline_common.vision.gemma import Gemma3Processor, Gemma4Processor
from shardline_common.vision.idefics3 import Idefics3Processor
from shardline_common.vision.pixtral import PixtralProcessor
from shardline_common.vision.processor import Processor
from shardline_common.vision.qwen import QwenProcessor

PROCESSORS: dict[str, type[Processor]] = {
    "gemma3": Gemma3Processor,
    "gemma4": Gemma4Processor,
    "gemma4_unified": Gemma4Processor,
    "idefics3": Idefics3Processor,
    "mistral3": PixtralProcessor,
    "qwen2_5_vl": QwenProcessor,
    "qwen3_5": QwenProcessor,
    "qwen3_5_moe": QwenProcessor,
    "qwen4": QwenProcessor,
    "qwen4_exp": QwenProcessor,
    "qwen4_moe": QwenProcessor,
    "qwen3_vl": QwenProcessor,
    "qwen3_vl_moe": QwenProcessor,
    "smolvlm": Idefics3Processor,
}
"""By the `model_type` of the whole model, not of its text model."""


def read_preprocessor(model_path: str) -> dict[str, Any]:
    """Return a checkpoint's image settings, from either of the files that transformers keeps them in, or none."""
    processor_config = read_optional_json(Path(model_path, "processor_config.json"))
    section: dict[str, Any] | None = processor_config.get("image_processor")
    if section:
        return section
    return read_optional_json(Path(model_path, "preprocessor_config.json"))


def load_processor(model_path: str) -> Processor:
    settings = read_preprocessor(model_path)
    if not settings:
        raise LaunchError(f"{model_path} holds a vision model, but no preprocessor_config.json")
    config = read_config(model_path)
    try:
        return PROCESSORS[config["model_type"]](config, settings)
    except (KeyError, TypeError, ValueError) as error:
        raise LaunchError(f"Cannot use the image processor's settings in {model_path}: {error!r}") from error
