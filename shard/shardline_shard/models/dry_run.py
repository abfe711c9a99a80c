"""Dry runs of loading, which raise what the launch would and keep no weights in memory."""

from contextlib import suppress
from dataclasses import replace

import torch

from shardline_common.settings import ShardSettings
from shardline_shard.models.loader import DryLoader, Loader
from shardline_shard.models.registry import LoadedModel, load_native, load_with_family, text_config
from shardline_shard.ops.reference import ReferenceOps
from shardline_shard.ops.select import DTYPES
from shardline_shard.parallel import Group
from shardline_shard.weights.checkpoint import Checkpoint, MissingTensor
from shardline_shard.weights.formats import weight_format


class FirstRank(Group):
    """Takes its share of a model as rank 0 would, with no other rank to talk to."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.size = size


def dry_run_native(settings: ShardSettings) -> None:
    """Load the model as far as its first tensor. A family checks its config and the flags before that."""
    checkpoint = Checkpoint(settings.model_path, with_tensors=False)
    config, unquantized = text_config(checkpoint.config), weight_format({}, None)
    group = FirstRank(settings.tensor_parallel_size)
    loader = Loader(_with_short_context(settings), _ops(settings), group, checkpoint, unquantized, config)
    with suppress(MissingTensor):
        load_native(loader)


def dry_run_load(settings: ShardSettings) -> LoadedModel:
    """Load the whole checkpoint, for which its safetensors headers suffice. The model that is returned cannot run.

    It has the layers of all pipeline stages.
    """
    group = FirstRank(settings.tensor_parallel_size)
    return load_with_family(_with_short_context(settings), _ops(settings), group, DryLoader)


def _with_short_context(settings: ShardSettings) -> ShardSettings:
    """The rotary table has a row for each position, so ask for few."""
    return replace(settings, max_total_tokens=2)


def _ops(settings: ShardSettings) -> ReferenceOps:
    return ReferenceOps(torch.device("cpu"), DTYPES.get(settings.dtype, torch.float32))
