"""From a checkpoint's config to its lane, and to the code that loads it."""

import logging
import pkgutil
from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any, NamedTuple

import torch

from shardline_common import model_files
from shardline_common.identity import CheckpointIdentity
from shardline_common.modalities import IMAGE
from shardline_common.model_files import Config, read_config
from shardline_common.pooling import ENCODERS, Pooling, read_pooling
from shardline_common.process.errors import LaunchError
from shardline_common.settings import ShardSettings
from shardline_common.vision.families import read_preprocessor
from shardline_shard.models.families.llama import Llama
from shardline_shard.models.interface import Model, Stage
from shardline_shard.models.loader import DryLoader, Loader
from shardline_shard.models.pooling import add_pooling, check_lane
from shardline_shard.models.stages import cut_stages
from shardline_shard.ops.interface import Ops
from shardline_shard.ops.reference import ReferenceOps
from shardline_shard.parallel import Group
from shardline_shard.weights.checkpoint import Checkpoint
from shardline_shard.weights.formats import weight_format
from shardline_shard.weights.unread import refuse_unread
from shardline_shard.weights.wrappers import unwrap

logger = logging.getLogger(__name__)

FAMILIES = {
    "bloom": "bloom:load_bloom",
    "deepseek_v3": "deepseek:DeepseekV3",
    "deepseek_v32": "deepseek_v32:DeepseekV32",
    "deepseek_v4": "deepseek_v4:DeepseekV4",
    "gemma2": "gemma:Gemma2",
    "gemma3_text": "gemma:Gemma3",
    "gemma4_text": "gemma4:Gemma4",
    "gemma4_unified_text": "gemma4:Gemma4Unified",
    "glm4_moe": "glm:Glm4Moe",
    "glm4_moe_lite": "deepseek:Glm4MoeLite",
    "glm_moe_dsa": "deepseek_v32:GlmMoeDsa",
    "gpt2": "gpt2:load_gpt2",
    "gpt_oss": "gpt_oss:GptOss",
    "kimi_k2": "deepseek:DeepseekV3",
    "lfm2": "lfm2:Lfm2",
    "lfm2_moe": "lfm2:Lfm2Moe",
    "llama": "llama:Llama",
    "ministral3": "mistral3:Ministral3",
    "mistral": "llama:Mistral",
    "mistral4": "deepseek:Mistral4",
    "mixtral": "mixtures:Mixtral",
    "nemotron_h": "nemotron_h:load_nemotron_h",
    "phi3": "phi3:Phi3",
    "qwen2": "llama:Qwen2",
    "qwen2_5_vl_text": "qwen_vl:Qwen2Vl",
    "qwen3": "llama:Qwen3",
    "qwen3_5_moe_text": "qwen35:Qwen35Moe",
    "qwen3_5_text": "qwen35:Qwen35",
    "qwen3_next": "qwen35:Qwen35Moe",
    "qwen3_moe": "mixtures:Qwen3Moe",
    "qwen3_vl_moe_text": "qwen_vl:Qwen3VlMoe",
    "qwen3_vl_text": "qwen_vl:Qwen3Vl",
    "qwen4_exp_text": "qwen4:Qwen4Moe",
    "qwen4_moe_text": "qwen4:Qwen4Moe",
    "qwen4_text": "qwen4:Qwen4",
    "t5": "t5:T5",
    "whisper": "whisper:Whisper",
    **dict.fromkeys(ENCODERS, "bert:Bert"),
}
"""Maps the text model's `model_type` to a name in `families`: a subclass of `Llama`, or a function of a `Loader`."""


@dataclass(frozen=True, slots=True)
class Wrapper:
    """A multimodal model that is native whenever its text model is."""

    text_type: str
    """The text model's `model_type`, for a config that leaves it out or is flat."""
    tower: str | None = None
    """Its class in `vision.towers`. Without one, only text is served."""


WRAPPERS = {
    "gemma3": Wrapper("gemma3_text", "Gemma3Tower"),
    "gemma4": Wrapper("gemma4_text", "Gemma4Tower"),
    "gemma4_unified": Wrapper("gemma4_unified_text", "Gemma4UnifiedTower"),
    "idefics3": Wrapper("llama", "Idefics3Tower"),
    "kimi_k25": Wrapper("deepseek_v3"),
    "mistral3": Wrapper("mistral", "Mistral3Tower"),
    "qwen2_5_vl": Wrapper("qwen2_5_vl_text", "QwenTower"),
    "qwen3_5": Wrapper("qwen3_5_text", "QwenTower"),
    "qwen3_5_moe": Wrapper("qwen3_5_moe_text", "QwenTower"),
    "qwen3_vl": Wrapper("qwen3_vl_text", "QwenTower"),
    "qwen3_vl_moe": Wrapper("qwen3_vl_moe_text", "QwenTower"),
    "qwen4": Wrapper("qwen4_text", "QwenTower"),
    "qwen4_exp": Wrapper("qwen4_exp_text", "QwenTower"),
    "qwen4_moe": Wrapper("qwen4_moe_text", "QwenTower"),
    "smolvlm": Wrapper("llama", "Idefics3Tower"),
}

LACKS = {
    "native": "",
    "paged": "recorded steps, and answers that are bit-identical in any batch",
    "stock": "batched steps, the prefix cache, drafts, adapters and sharding",
}


def lazy_import(name: str) -> Any:
    """Return `module:name` from this package. Some modules import transformers, which takes seconds."""
    return pkgutil.resolve_name(f"{__package__}.{name}")


def text_config(config: Mapping[str, Any]) -> Config:
    """Return the settings of a listed wrapper's text model, with its own `model_type`; or any other config as it is."""
    wrapper = WRAPPERS.get(config["model_type"])
    if wrapper is None:
        return Config(config)
    text = model_files.text_config(config)
    if text.get("model_type") in (None, config["model_type"]):
        text["model_type"] = wrapper.text_type
    return text


def is_native(config: Config, pooling: Pooling | None) -> bool:
    """BERT-like encoders are native only when they pool, and not with a head that generates."""
    return config["model_type"] in FAMILIES and (config["model_type"] not in ENCODERS or pooling is not None)


def choose_lane(settings: ShardSettings) -> str:
    """Return a key of `LACKS`, or raise `LaunchError` with the reason. No weights are read.

    A model that fails the paged lane's check against transformers, which needs the weights, is served in the stock
    lane after all.
    """
    config = read_config(settings.model_path)
    weight_format(config, settings.quantize)
    text, pooling = text_config(config), read_pooling(settings.model_path)
    lane = "native"
    if not is_native(text, pooling):
        _refuse_layout(settings, text)
        lane = lazy_import("hf.lanes:choose_lane")(settings, config)
    check_lane(text, pooling, lane)
    return lane


def _refuse_layout(settings: ShardSettings, config: Config) -> None:
    """Refuse the ways of splitting a model that the transformers back end does not have."""
    if settings.pipeline_parallel_size > 1:
        raise LaunchError(f"--pipeline-parallel-size needs a native family, and {config['model_type']} is not one.")
    if settings.enable_expert_parallel and settings.world_size > 1:
        raise LaunchError(f"--enable-expert-parallel needs a native family, and {config['model_type']} is not one.")


class LoadedModel(NamedTuple):
    model: Model
    family: Llama | None = None
    """What built a native decoder. It can build more from the checkpoint, which stays open until it is dropped."""


def load_model(settings: ShardSettings, ops: Ops, group: Group, loader_type: type[Loader] = Loader) -> Model:
    """Load this rank's share of the model in `settings.model_path`, or raise `LaunchError` with the reason."""
    return load_with_family(settings, ops, group, loader_type).model


def load_with_family(
    settings: ShardSettings, ops: Ops, group: Group, loader_type: type[Loader] = Loader
) -> LoadedModel:
    identity = CheckpointIdentity(settings.model_path)
    checkpoint, pooling = Checkpoint(settings.model_path), read_pooling(settings.model_path)
    config = text_config(checkpoint.config)
    loader = loader_type(settings, ops, group, checkpoint, weight_format(checkpoint.config, settings.quantize), config)
    if pooling is not None:
        allow_headless(loader)
    if is_native(config, pooling):
        check_lane(config, pooling, "native")
        model, family = load_native(loader)
    else:
        _refuse_layout(settings, config)
        model = lazy_import("hf.lanes:load")(loader)
        family = None
        check_lane(config, pooling, model.spec.implementation)
    if pooling is not None:
        add_pooling(model, loader, pooling)
    generates = pooling is None or pooling.generates
    has_tower = IMAGE in model.spec.modalities and group.pipeline.is_first
    refuse_unread(checkpoint, takes_images=has_tower, generates=generates)
    if settings.enable_expert_parallel and group.size > 1 and not loader.routes.active:
        raise LaunchError(f"Leave out --enable-expert-parallel: this {config['model_type']} model has no experts.")
    model.absent_linears = loader.absent_linears
    if loader.routes.active and model.linears:
        loader.routes.count_layers(linear.parts[0].module for linear in chain(model.linears, model.absent_linears))
        model.routes = loader.routes
    model.identity = identity
    model.adapter_layers = []  # An empty list is what a reload takes for run-time state.
    return LoadedModel(model, family)


def load_native(loader: Loader) -> LoadedModel:
    checkpoint, config = loader.checkpoint, loader.config
    wrapper = WRAPPERS.get(checkpoint.config["model_type"])
    if wrapper is not None:
        unwrap(checkpoint)
        # Wrappers differ in where they say that the head is tied, and in their default. So go by the tensors.
        config["tie_word_embeddings"] = "lm_head.weight" in checkpoint or not checkpoint.has_module("lm_head")
    pipeline = loader.group.pipeline
    if pipeline.stages > 1:
        loader = replace(loader, stage=_plan_stages(loader)[pipeline.stage])
    loaded = _build_text_model(loader)
    if wrapper is not None and wrapper.tower is not None:
        if not read_preprocessor(loader.settings.model_path):
            logger.warning("Serving text only, since the checkpoint has no preprocessor_config.json.")
        elif pipeline.is_first:
            lazy_import("vision.encoder:add_tower")(loader, loaded.model, lazy_import(f"vision.towers:{wrapper.tower}"))
        else:  # The images' embeddings come with each step's rows.
            loaded.model.spec = replace(loaded.model.spec, modalities=(IMAGE,))
    return loaded


def _build_text_model(loader: Loader) -> LoadedModel:
    built = lazy_import(f"families.{FAMILIES[loader.config['model_type']]}")(loader)
    if isinstance(built, Llama):
        return LoadedModel(built.build(), built)
    return LoadedModel(built)


def _plan_stages(loader: Loader) -> list[Stage]:
    """Cut a dry run of the whole model, which also checks the tensors of the other stages and counts them as read."""
    settings = replace(loader.settings, max_total_tokens=2)  # The rotary table has a row for each position.
    ops = ReferenceOps(torch.device("cpu"), loader.ops.dtype)
    dry = DryLoader(settings, ops, Group(), loader.checkpoint, loader.format, loader.config)
    return cut_stages(_build_text_model(dry).model, loader.group.pipeline.stages)


def allow_headless(loader: Loader) -> None:
    """Accept an embedding model that was saved as a bare decoder: no `lm_head`, and no `model.` prefix."""
    if loader.checkpoint.has_module("embed_tokens"):
        loader.checkpoint.alias("model.", stored_as="")
    if not loader.checkpoint.has_module("lm_head"):
        loader.config["tie_word_embeddings"] = True


def checkpoint_dtype(model_path: str) -> torch.dtype:
    """Return the type of the largest unquantized tensor. Configs often leave it out, or name another.

    T5 overflows float16, so such a checkpoint counts as float32.
    """
    checkpoint = Checkpoint(model_path)
    dtype = checkpoint.float_type()
    if dtype == torch.float16 and checkpoint.config["model_type"] == "t5":
        return torch.float32
    return dtype
