"""The part of a block through which a row learns of the rows before it."""

from typing import Protocol

from torch import Tensor

from shardline_shard.layers.batch import Batch, Outputs
from shardline_shard.layers.cache import CacheSpec, LayerCache


class Mixer(Protocol):
    @property
    def cache_spec(self) -> CacheSpec: ...

    def __call__(self, x: Tensor, batch: Batch, cache: LayerCache, outputs: Outputs | None) -> Tensor:
        """Put every row of `x` in the cache, and return the update of `outputs`, or of all rows, summed over ranks."""
