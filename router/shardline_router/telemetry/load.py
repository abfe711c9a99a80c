"""How busy this replica is, as balancers want to know it."""

import time
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from itertools import chain
from typing import Protocol

from prometheus_client.metrics_core import GaugeMetricFamily

from shardline_common.tenants import Tenant
from shardline_router.scheduling.scheduler import Scheduler


class AdapterSlots(Protocol):
    @property
    def size(self) -> int: ...

    @property
    def loaded(self) -> Collection[str]: ...

    @property
    def waiting(self) -> Collection[str]:
        """One name for each call that waits for a slot, or for its adapter to be read."""


@dataclass(frozen=True, eq=False)
class Load:
    """The gauges of the Gateway API Inference Extension and llm-d, which go by vLLM's names."""

    scheduler: Scheduler
    adapters: AdapterSlots
    model_name: str

    @property
    def cache_usage(self) -> float:
        """The share of blocks that running sequences hold, in the fullest pool."""
        return max(pool.used / pool.size for pool in self.scheduler.cache.pools)

    @property
    def waiting(self) -> int:
        """The sequences in the queue. A parent that computes a shared prompt stands for one of its children."""
        sequences = chain(self.scheduler.waiting, self.scheduler.running.values())
        parents = sum(1 for sequence in sequences if sequence.keep and sequence.waiting_children)
        return len(self.scheduler.waiting) - parents

    @property
    def most_tokens(self) -> int:
        """What the running sequences may grow to."""
        return sum(each.row_limit + 1 + each.source_length for each in self.scheduler.running.values())

    def gauges(self, reader: Tenant) -> Iterator[GaugeMetricFamily]:
        """Only the adapters that `reader` may use are named."""
        scheduler, adapters = self.scheduler, self.adapters
        waiting = self.waiting + len(adapters.waiting)
        model = {"model_name": self.model_name}
        yield _gauge(
            "num_requests_waiting", "Sequences in the queue, and calls that wait for an adapter", waiting, model
        )
        yield _gauge("num_requests_running", "Sequences running", len(scheduler.running), model)
        yield _gauge("kv_cache_usage_perc", "Used blocks as a share of all, from 0 to 1", self.cache_usage, model)
        cache = {
            "block_size": str(scheduler.capacity.block_size),
            "num_gpu_blocks": str(scheduler.pool.size),
            "enable_prefix_caching": str(scheduler.capacity.prefix_caching),
        }
        yield _gauge("cache_config_info", "The KV cache, in its labels", 1, cache)
        lora = {
            "max_lora": str(adapters.size),
            "running_lora_adapters": ",".join(sorted(filter(reader.may_use, set(adapters.loaded)))),
            "waiting_lora_adapters": ",".join(sorted(filter(reader.may_use, set(adapters.waiting)))),
        }
        yield _gauge("lora_requests_info", "The adapters, in its labels; the value is the time", time.time(), lora)


def _gauge(name: str, description: str, value: float, labels: dict[str, str]) -> GaugeMetricFamily:
    gauge = GaugeMetricFamily(f"vllm:{name}", description, labels=list(labels))
    gauge.add_metric(list(labels.values()), value)
    return gauge
