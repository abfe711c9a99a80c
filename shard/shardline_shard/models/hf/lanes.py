"""Chooses between the paged and the stock lane, and loads the model in it."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from shardline_common.modalities import IMAGE
from shardline_common.process.errors import LaunchError
from shardline_common.settings import ShardSettings
from shardline_shard.layers.batch import Batch
from shardline_shard.layers.cache import LayerCaches
from shardline_shard.models.hf import paged, stock
from shardline_shard.models.hf.config import HfConfig, NotPagedError, UnsupportedError, read_hf_config
from shardline_shard.models.hf.loading import check_fit, unexpected_tensors
from shardline_shard.models.interface import Model, ModelSpec
from shardline_shard.models.loader import Loader

logger = logging.getLogger(__name__)


def choose_lane(settings: ShardSettings, config: Mapping[str, Any]) -> str:
    """Decide from the config alone. `load` may still demote a paged model."""
    with as_launch_error(config):
        hf_config = read_hf_config(settings, config)
        return "paged" if fits_paged(hf_config, settings) else "stock"


def load(loader: Loader) -> Model:
    with as_launch_error(loader.checkpoint.config), torch.no_grad():
        hf_config = read_hf_config(loader.settings, loader.checkpoint.config)
        if loader.config.get("tie_word_embeddings"):  # `allow_headless` sets it for a decoder without a head.
            hf_config.config.tie_word_embeddings = True
        if loader.is_dry:
            return DryRunModel(loader, hf_config)
        if fits_paged(hf_config, loader.settings):
            try:
                return load_paged(loader, hf_config)
            except NotPagedError as error:
                demote(str(error), loader.settings)
            except (LaunchError, UnsupportedError, MemoryError, torch.OutOfMemoryError):
                raise
            except Exception as error:  # This is a fault, so it does not quietly cost the model its speed.
                advice = "--disable-paged-lane runs the model in the slower stock lane"
                raise UnsupportedError(f"{type(error).__name__}: {str(error).rstrip('.')}. {advice}") from error
        return stock.load(replace(loader, linears=[]), hf_config)


def fits_paged(hf_config: HfConfig, settings: ShardSettings) -> bool:
    obstacle = "--disable-paged-lane is set" if settings.disable_paged_lane else paged.find_obstacle(hf_config)
    if obstacle is not None:
        demote(obstacle, settings)
        return False
    paged.check_shards(hf_config.config.get_text_config(), settings.world_size)
    return True


def load_paged(loader: Loader, hf_config: HfConfig) -> Model:
    """If the flags need this lane, a model whose images do not fit it serves text only."""
    settings = loader.settings
    try:
        return paged.load(loader, hf_config)
    except NotPagedError as error:
        needs_paged = settings.world_size > 1 or settings.max_loaded_adapters > 0
        if not needs_paged or not hf_config.has_processor:
            raise
        reason = str(error)
    model = paged.load(replace(loader, linears=[]), replace(hf_config, has_processor=False))
    logger.warning("Serving text only: images need the stock lane, which has no shards or adapters, because %s", reason)
    return model


def demote(reason: str, settings: ShardSettings) -> None:
    """Warn that the model goes to the stock lane, or refuse it if the flags need the paged one."""
    if settings.world_size > 1:
        raise UnsupportedError(f"{reason}, so it needs the stock lane, which has one shard. Use --num-shard 1")
    if settings.max_loaded_adapters:
        raise UnsupportedError(f"{reason}, so it needs the stock lane, which takes no adapters. Merge them into it")
    logger.warning("This model runs in the slower stock lane, because %s.", reason)


@contextmanager
def as_launch_error(config: Mapping[str, Any]) -> Iterator[None]:
    """Turn whatever transformers or a repository's code raises into one line for the user."""
    try:
        yield
    except (LaunchError, MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        reason = str(error).strip().rstrip(".")
        if not isinstance(error, UnsupportedError):
            reason = f"{type(error).__name__}: {reason}"
        raise LaunchError(f"Cannot serve this {config['model_type']} model: {reason}.") from error


class DryRunModel(Model):
    """Has a spec and no weights. Building it checks the tensors, and marks those that a load would leave unread."""

    def __init__(self, loader: Loader, hf_config: HfConfig) -> None:
        if fits_paged(hf_config, loader.settings):
            assert hf_config.paged_auto_class is not None
            lane, skeleton = "paged", hf_config.skeleton(hf_config.paged_auto_class)
            vocab_size, width = skeleton.get_output_embeddings().weight.shape
        else:
            lane, skeleton = "stock", hf_config.skeleton(hf_config.fullest_auto_class)
            vocab_size, width = 0, 0  # Only pooling asks for these, and the stock lane does not pool.
        check_fit(skeleton, loader.checkpoint)
        loader.checkpoint.unread = unexpected_tensors(skeleton, loader.checkpoint)
        self.spec = ModelSpec(
            model_type=hf_config.config.model_type,
            vocab_size=vocab_size,
            width=width,
            max_positions=hf_config.max_positions,
            caches=(),
            implementation=lane,
            modalities=(IMAGE,) if hf_config.has_processor else (),
        )

    def forward(self, batch: Batch, cache: LayerCaches) -> Tensor:
        raise NotImplementedError("a dry run loads no weights")

    def logits(self, hidden: Tensor) -> Tensor:
        raise NotImplementedError("a dry run loads no weights")
