"""What a native family refuses from the config alone, found before any weight is fetched."""

from contextlib import suppress
from dataclasses import replace

import torch

from shardline_common.settings import ShardSettings
from shardline_shard.models.loader import Loader
from shardline_shard.models.registry import load_native, text_config
from shardline_shard.ops.reference import ReferenceOps
from shardline_shard.ops.select import DTYPES
from shardline_shard.parallel import Group
from shardline_shard.weights.checkpoint import Checkpoint, MissingTensor
from shardline_shard.weights.formats import weight_format


def rehearse_native(settings: ShardSettings) -> None:
    """Load the model as far as its first tensor. A family checks its config and the flags before that."""
    checkpoint = Checkpoint(settings.model_path, with_tensors=False)
    ops = ReferenceOps(torch.device("cpu"), DTYPES.get(settings.dtype, torch.float32))
    short = replace(settings, max_total_tokens=2)  # The rotary table has a row for each position.
    with suppress(MissingTensor):
        load_native(Loader(short, ops, Group(), checkpoint, weight_format({}, None), text_config(checkpoint.config)))
