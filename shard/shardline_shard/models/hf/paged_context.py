"""The batch and the caches of a forward pass, for the functions that we put into transformers' modules."""

from collections.abc import Callable, Sequence

from shardline_shard.layers.adapter_layers import HeadRows
from shardline_shard.layers.batch import Batch
from shardline_shard.layers.cache import CacheSpec, LayerCache, LayerCaches
from shardline_shard.models.hf.config import NotPagedError
from shardline_shard.models.loader import Loader


class ForwardContext:
    """transformers' code cannot be made to pass these down, so the modules of one model share this object."""

    batch: Batch
    adapted_head: Sequence[HeadRows] = ()
    """For the current call of the output head."""

    def __init__(self, loader: Loader) -> None:
        self.ops, self.group = loader.ops, loader.group
        self.specs: list[CacheSpec] = []
        """One for each attention, convolution and scan of a forward pass, in order."""
        self.is_tracing = True
        """The first pass has one row and no caches. It is run to fill `specs`."""

    def begin(self, batch: Batch, cache: LayerCaches) -> None:
        self.batch = batch
        self._caches = iter([(spec, cache[spec]) for spec in self.specs])

    def next_cache(self, make_spec: Callable[[], CacheSpec]) -> tuple[CacheSpec, LayerCache]:
        if self.is_tracing:
            spec = make_spec()
            self.specs.append(spec)
            return spec, LayerCache(spec.allocate(self.ops, 1, self.ops.activation_dtype), 0)
        entry = next(self._caches, None)
        if entry is None:
            raise NotPagedError("the layers that it runs depend on its input")
        return entry
