"""From a checkpoint's config to its lane, and to the code that loads it."""

import logging
import math
import pkgutil
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from shardline_common.model_files import Config, read_json
from shardline_common.settings import ShardSettings
from shardline_common.vision.families import read_preprocessor
from shardline_shard.models.families.llama import Llama
from shardline_shard.models.interface import Model
from shardline_shard.models.loader import Loader
from shardline_shard.ops.interface import Ops
from shardline_shard.parallel import Group
from shardline_shard.weights.checkpoint import Checkpoint
from shardline_shard.weights.formats import weight_format
from shardline_shard.weights.wrappers import unwrap

logger = logging.getLogger(__name__)

FLOAT_TYPES = (torch.float32, torch.float16, torch.bfloat16)

FAMILIES = {
    "bloom": "bloom:load_bloom",
    "gemma2": "gemma:Gemma2",
    "gemma3_text": "gemma:Gemma3",
    "gpt2": "gpt2:load_gpt2",
    "llama": "llama:Llama",
    "mistral": "llama:Mistral",
    "mixtral": "mixtures:Mixtral",
    "phi3": "phi3:Phi3",
    "qwen2": "llama:Qwen2",
    "qwen2_5_vl_text": "qwen_vl:Qwen2Vl",
    "qwen3": "llama:Qwen3",
    "qwen3_moe": "mixtures:Qwen3Moe",
    "qwen3_vl_text": "qwen_vl:Qwen3Vl",
    "t5": "t5:T5",
}
"""By the type of the text model: a subclass of `Llama` in `families`, or what else maps a `Loader` to a `Model`."""


@dataclass(frozen=True, slots=True)
class Wrapper:
    """A multimodal model that is native whenever its text model is."""

    text_type: str
    """Of the text model, where the config leaves it out or is flat."""
    tower: str | None = None
    """Its class in `vision.towers`. Without one, only text is served."""


WRAPPERS = {
    "gemma3": Wrapper("gemma3_text", "Gemma3"),
    "idefics3": Wrapper("llama", "Idefics3"),
    "mistral3": Wrapper("mistral", "Mistral3"),
    "qwen2_5_vl": Wrapper("qwen2_5_vl_text", "Qwen"),
    "qwen3_5": Wrapper("qwen3_5_text", "Qwen"),
    "qwen3_5_moe": Wrapper("qwen3_5_moe_text", "Qwen"),
    "qwen3_vl": Wrapper("qwen3_vl_text", "Qwen"),
    "qwen3_vl_moe": Wrapper("qwen3_vl_moe_text", "Qwen"),
    "smolvlm": Wrapper("llama", "Idefics3"),
}

LACKS = {
    "native": "",
    "paged": "recorded steps and answers that are bit-identical in any batch",
    "stock": "batched steps, the prefix cache, drafts, adapters and sharding",
}


def resolve(name: str) -> Any:
    """Import on demand, since some modules need transformers, which takes seconds."""
    return pkgutil.resolve_name(f"{__package__}.{name}")


def text_config(config: Mapping[str, Any]) -> Config:
    """Return the settings of the text model, with its own `model_type`."""
    if (wrapper := WRAPPERS.get(config["model_type"])) is None:
        return Config(config)
    if not (text := config.get("text_config")):
        return Config(config, model_type=wrapper.text_type)
    return Config({"model_type": wrapper.text_type, **text})


def choose_lane(settings: ShardSettings) -> str:
    """Return a key of `LACKS`, or raise `LaunchError` with the reason. No weights are read.

    It goes by `model_path`, `world_size`, `quantize`, `trust_remote_code` and the rotary settings. A model that fails
    the paged lane's check against transformers, which needs the weights, is served in the stock lane after all.
    """
    config = Config(read_json(Path(settings.model_path) / "config.json"))
    weight_format(config, settings.quantize)
    if text_config(config)["model_type"] in FAMILIES:
        return "native"
    lane: str = resolve("paged:choose_lane")(settings, config)
    return lane


def load_model(settings: ShardSettings, ops: Ops, group: Group) -> Model:
    """Load this rank's share of the model in `settings.model_path`, or raise `LaunchError` with the reason."""
    checkpoint = Checkpoint(settings.model_path)
    config, wrapper = text_config(checkpoint.config), WRAPPERS.get(checkpoint.config["model_type"])
    loader = Loader(settings, ops, group, checkpoint, weight_format(checkpoint.config, settings.quantize), config)
    if config["model_type"] not in FAMILIES:
        model: Model = resolve("paged:load")(loader)
        return model
    if wrapper is not None:
        unwrap(checkpoint)
        # Wrappers differ in where they say that the head is tied, and in their default. The files cannot be wrong.
        config["tie_word_embeddings"] = "lm_head.weight" in checkpoint or not has_module(checkpoint, "lm_head")
    built = resolve(f"families.{FAMILIES[config['model_type']]}")(loader)
    model = built.build() if isinstance(built, Llama) else built
    if wrapper is not None and wrapper.tower is not None:
        if read_preprocessor(settings.model_path):
            resolve("vision.encoder:add_tower")(loader, model, resolve(f"vision.towers:{wrapper.tower}"))
        else:
            logger.warning("Serving text only, since the checkpoint has no preprocessor_config.json.")
    return model


def has_module(checkpoint: Checkpoint, module: str) -> bool:
    return any(name.startswith(f"{module}.") for name in checkpoint)


def checkpoint_dtype(model_path: str) -> torch.dtype:
    """Return the type of the largest unquantized tensor. Configs often leave it out, or name another.

    T5 overflows float16, so such a checkpoint counts as float32.
    """
    checkpoint = Checkpoint(model_path)
    names = sorted(checkpoint, key=lambda name: -math.prod(checkpoint.shape(name)))
    types = (checkpoint.view(name).dtype for name in names if name.endswith(".weight"))
    dtype = next((dtype for dtype in types if dtype in FLOAT_TYPES), torch.float32)
    return torch.float32 if dtype == torch.float16 and checkpoint.config["model_type"] == "t5" else dtype
