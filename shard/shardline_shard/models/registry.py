"""From a checkpoint's model type to the code that loads it."""

import math
from collections.abc import Callable
from importlib import import_module
from typing import cast

import torch

from shardline_common.settings import ShardSettings
from shardline_shard.models.families.bloom import load_bloom
from shardline_shard.models.families.gemma import Gemma2, Gemma3, load_gemma3_without_vision
from shardline_shard.models.families.gpt2 import load_gpt2
from shardline_shard.models.families.llama import Llama, Mistral, Qwen2, Qwen3
from shardline_shard.models.families.mixtures import Mixtral, Qwen3Moe
from shardline_shard.models.families.phi3 import Phi3
from shardline_shard.models.families.t5 import T5
from shardline_shard.models.interface import Model
from shardline_shard.models.loader import Loader
from shardline_shard.ops.interface import Ops
from shardline_shard.parallel import Group
from shardline_shard.weights.checkpoint import Checkpoint
from shardline_shard.weights.formats import weight_format

FLOAT_TYPES = (torch.float32, torch.float16, torch.bfloat16)


def building(family: type[Llama]) -> Callable[[Loader], Model]:
    return lambda loader: family(loader).build()


def importing(module: str) -> Callable[[Loader], Model]:
    """For modules that need transformers, which takes seconds to import."""
    return lambda loader: cast(Model, import_module(f"{__package__}.{module}").load(loader))


NATIVE: dict[str, Callable[[Loader], Model]] = {
    "bloom": load_bloom,
    "gemma2": building(Gemma2),
    "gemma3": load_gemma3_without_vision,
    "gemma3_text": building(Gemma3),
    "gpt2": load_gpt2,
    "idefics3": importing("vision.smolvlm"),
    "llama": building(Llama),
    "mistral": building(Mistral),
    "mixtral": building(Mixtral),
    "phi3": building(Phi3),
    "qwen2": building(Qwen2),
    "qwen3": building(Qwen3),
    "qwen3_moe": building(Qwen3Moe),
    "smolvlm": importing("vision.smolvlm"),
    "t5": T5,
}


def load_model(settings: ShardSettings, ops: Ops, group: Group) -> Model:
    """Load this rank's share of the model in `settings.model_path`, or raise `LaunchError` with the reason."""
    checkpoint = Checkpoint(settings.model_path)
    loader = Loader(settings, ops, group, checkpoint, weight_format(checkpoint.config, settings.quantize))
    return NATIVE.get(checkpoint.config["model_type"], importing("paged"))(loader)


def checkpoint_dtype(model_path: str) -> torch.dtype:
    """Return the type of the largest unquantized tensor. Configs often leave it out, or name another.

    T5 overflows float16, so such a checkpoint counts as float32.
    """
    checkpoint = Checkpoint(model_path)
    names = sorted(checkpoint, key=lambda name: -math.prod(checkpoint.shape(name)))
    types = (checkpoint.view(name).dtype for name in names if name.endswith(".weight"))
    dtype = next((dtype for dtype in types if dtype in FLOAT_TYPES), torch.float32)
    return torch.float32 if dtype == torch.float16 and checkpoint.config["model_type"] == "t5" else dtype
