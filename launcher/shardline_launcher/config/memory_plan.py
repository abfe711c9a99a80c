"""How several models share the memory of a host or a GPU.

A model on its own gives its KV cache most of what is free. Several that did so would each count the same memory.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from heapq import nlargest
from typing import Self

from shardline_common.process.errors import LaunchError
from shardline_common.process.gpus import gpu_memory
from shardline_common.process.memory import available_memory
from shardline_common.settings import Options, Prepared
from shardline_launcher.config.host import runs_on_cpu

HOST_PROCESS_BYTES = 400 * 10**6
"""What a shard takes beside its weights and its cache: Python, torch and one step."""
GPU_PROCESS_BYTES = 2 * 2**30
CACHE_SHARE = 0.8
"""Of the memory that the weights and the processes leave."""
ENCODER_CACHE_BYTES = 250 * 10**6
"""An encoder keeps one layer's keys and values, and only for the step that is running."""
LEAST_CLAIM = 250 * 10**6
"""Caches are in proportion to the weights, but no model counts as smaller than this."""


@dataclass(frozen=True)
class Demand:
    """What a model needs of the host or, on GPUs, of the first card, which holds a shard of every model."""

    options: Options
    weight_bytes: int
    """On all shards together."""
    on_cpu: bool

    @classmethod
    def of(cls, options: Options, prepared: Prepared, gpus: int) -> Self:
        if prepared.is_encoder:
            options = replace(options, max_cache_bytes=options.max_cache_bytes or ENCODER_CACHE_BYTES)
        return cls(options, prepared.weight_bytes, runs_on_cpu(options, gpus))

    @property
    def shards_here(self) -> int:
        return (self.options.num_shard or 1) if self.on_cpu else 1

    @property
    def weights_here(self) -> int:
        return self.weight_bytes * self.shards_here // (self.options.num_shard or 1)

    @property
    def fixed_bytes(self) -> int:
        """All but a cache whose size is left to the plan."""
        process = HOST_PROCESS_BYTES if self.on_cpu else GPU_PROCESS_BYTES
        return self.weights_here + self.shards_here * (process + (self.options.max_cache_bytes or 0))

    @property
    def claim(self) -> int:
        return 0 if self.options.max_cache_bytes else max(self.weights_here, LEAST_CLAIM)


def plan_memory(demands: Sequence[Demand]) -> list[Options]:
    """Return each model's options with `max_cache_bytes`. Raise LaunchError if the models do not fit."""
    memory = {on_cpu: memory_for(demands, on_cpu) for on_cpu in {demand.on_cpu for demand in demands}}
    planned = []
    for demand in demands:
        others = [other for other in demands if other is not demand and other.on_cpu == demand.on_cpu]
        cache_bytes = _cache_bytes(demand, others, memory[demand.on_cpu])
        planned.append(replace(demand.options, max_cache_bytes=cache_bytes))
    return planned


def memory_for(demands: Sequence[Demand], on_cpu: bool) -> int:
    if on_cpu:
        return available_memory()
    return int(gpu_memory() * min(demand.options.cuda_memory_fraction for demand in demands if not demand.on_cpu))


def _cache_bytes(demand: Demand, others: Sequence[Demand], memory: int) -> int:
    """One shard's cache, when the largest models that may be loaded beside this one are."""
    beside = min(len(others), (demand.options.max_loaded_models or len(others) + 1) - 1)

    def with_largest(own: int, sizes: Iterable[int]) -> int:
        return own + sum(nlargest(beside, sizes))

    needed = with_largest(demand.fixed_bytes, (other.fixed_bytes for other in others))
    if needed >= memory:
        place = "the host" if demand.on_cpu else "a GPU"
        raise LaunchError(
            f"Too little memory: with {beside + 1} of its models loaded, {demand.options.models} needs "
            f"{needed / 1e9:.1f} GB of {place}, and {memory / 1e9:.1f} GB is available. "
            "Load fewer at once with --max-loaded-models, or quantize some."
        )
    if demand.options.max_cache_bytes:
        return demand.options.max_cache_bytes
    share = demand.claim / with_largest(demand.claim, (other.claim for other in others))
    return max(int(CACHE_SHARE * (memory - needed) * share) // demand.shards_here, 1)
