"""Prometheus series: TGI's under their exact names, and shardline's own. All exist from the first scrape."""

import re
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from itertools import accumulate

import prometheus_client
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from prometheus_client.metrics_core import HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from shardline_common.tenants import Tenant
from shardline_router.core import errors
from shardline_router.core.limits import Limits
from shardline_router.core.request import Timings
from shardline_router.scheduling.scheduler import Plan
from shardline_router.telemetry.load import Load

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
FAILURE_LABELS = ("validation", "overloaded", "generation", "incomplete", "template", "dropped")
DURATION_BUCKETS = [0.0001 * 1.5**power for power in range(1, 36)]
# The client library insists on this suffix for counters, and TGI's dashboards query names without it.
_TGI_COUNTER_SUFFIX = re.compile(rb"^((?:# \w+ )?tgi_\w+)_total\b", re.MULTILINE)

prometheus_client.disable_created_metrics()


def failure_label(error: errors.RequestError) -> str:
    """The `err` label of `tgi_request_failure`."""
    match error:
        case errors.InvalidRequest():
            return "validation"
        case errors.TemplateError():
            return "template"
        case errors.Overloaded() | errors.Unavailable():
            return "overloaded"
        case errors.GenerationFailed():
            return "generation"
        case _:
            return "incomplete"


class _TokenHistogram(Collector):
    """For what is observed at every token, on the event loop. The library's walks its buckets and takes two locks."""

    def __init__(self, name: str, description: str, buckets: Sequence[float], registry: CollectorRegistry) -> None:
        self._name = name
        self._description = description
        self._bounds = [float(bound) for bound in buckets]
        self._counts = [0] * (len(buckets) + 1)
        self._sum = 0.0
        registry.register(self)

    def observe(self, value: float) -> None:
        self._counts[bisect_left(self._bounds, value)] += 1
        self._sum += value

    def collect(self) -> Iterator[HistogramMetricFamily]:
        buckets = list(zip([*map(repr, self._bounds), "+Inf"], accumulate(self._counts), strict=True))
        yield HistogramMetricFamily(self._name, self._description, buckets, self._sum)


class _Families(Collector):
    def __init__(self, families: Sequence[Metric]) -> None:
        self._families = families

    def collect(self) -> Sequence[Metric]:
        return self._families


class _Registry(CollectorRegistry):
    def counter(self, name: str, description: str, *labels: str) -> Counter:
        return Counter(name, description, labels, registry=self)

    def gauge(self, name: str, description: str) -> Gauge:
        return Gauge(name, description, registry=self)

    def histogram(self, name: str, description: str, buckets: Sequence[float]) -> Histogram:
        return Histogram(name, description, buckets=buckets, registry=self)

    def duration(self, name: str, description: str, *labels: str) -> Histogram:
        return Histogram(name, f"{description}, in seconds", labels, buckets=DURATION_BUCKETS, registry=self)


class RequestMetrics:
    """A request is one call of a client; lengths and times are observed for each of its answers."""

    def __init__(self, registry: _Registry, limits: Limits) -> None:
        counter, duration, histogram = registry.counter, registry.duration, registry.histogram
        self.count = counter("tgi_request_count", "Requests received")
        self.success = counter("tgi_request_success", "Requests completed")
        self.failure = counter("tgi_request_failure", "Requests refused, failed or abandoned", "err")
        for label in FAILURE_LABELS:
            self.failure.labels(label)

        self._total = duration("tgi_request_duration", "Arrival to last token")
        self._validation = duration("tgi_request_validation_duration", "Arrival to queue")
        self._queue = duration("tgi_request_queue_duration", "Queue to first step")
        self._inference = duration("tgi_request_inference_duration", "First step to last token")
        self._per_token = duration("tgi_request_mean_time_per_token_duration", "Inference time for each token")
        self.first_token = duration("shardline_time_to_first_token_seconds", "Arrival to first token")
        self.between_tokens = _TokenHistogram(
            "shardline_time_between_tokens_seconds", "Gap between a stream's deliveries", DURATION_BUCKETS, registry
        )

        inputs = [limits.max_input_tokens * step / 100 for step in range(1, 101)]
        totals = [limits.max_total_tokens * step / 100 for step in range(1, 101)]
        self.input_length = histogram("tgi_request_input_length", "Prompt tokens", inputs)
        self.max_new_tokens = histogram("tgi_request_max_new_tokens", "Limit on generated tokens", totals)
        self._generated = histogram("tgi_request_generated_tokens", "Generated tokens", totals)
        self._skipped = _TokenHistogram(
            "tgi_request_skipped_tokens", "Drafts accepted in a step that had any", range(17), registry
        )

        self.tokens = counter("shardline_generated_tokens_total", "Tokens generated")
        self.prompt_tokens = counter("shardline_prefix_cache_queried_tokens_total", "Prompt tokens admitted")
        self.cached_tokens = counter("shardline_prefix_cache_hit_tokens_total", "Prompt tokens found in the cache")
        self._proposed = counter("shardline_draft_tokens_proposed_total", "Drafts verified")
        self._accepted = counter("shardline_draft_tokens_accepted_total", "Drafts accepted")
        self.permits = registry.gauge("shardline_concurrent_requests", "Taken of --max-concurrent-requests")

    def observe_answer(self, generated_tokens: int, timings: Timings) -> None:
        self._generated.observe(generated_tokens)
        self._total.observe(timings.total)
        self._validation.observe(timings.validation)
        self._queue.observe(timings.queue)
        self._inference.observe(timings.inference)
        self._per_token.observe(timings.per_token)

    def observe_drafts(self, proposed: int, accepted: int) -> None:
        self._proposed.inc(proposed)
        self._accepted.inc(accepted)
        self._skipped.observe(accepted)


class StepMetrics:
    """A step counts as `prefill` if any of its rows belongs to a prompt, and else as `decode`."""

    def __init__(self, registry: _Registry) -> None:
        counter, duration = registry.counter, registry.duration
        self._counts = [
            counter("tgi_batch_inference_count", "Steps that ended", "method"),
            counter("tgi_batch_inference_success", "Steps answered", "method"),
            counter("tgi_batch_inference_failure", "Steps lost with a shard", "method"),
        ]
        durations = [
            duration("tgi_batch_inference_duration", "A step as the router sees it", "method"),
            duration("tgi_batch_forward_duration", "Model and sampling", "method"),
            duration("tgi_batch_decode_duration", "Detokenizing and stop checks", "method"),
            duration("tgi_batch_filter_duration", "Taking in a reply and dropping finished sequences", "method"),
        ]
        methods = {True: "prefill", False: "decode"}
        self._by_outcome = {key: [series.labels(name) for series in self._counts] for key, name in methods.items()}
        self._durations = {key: [series.labels(name) for series in durations] for key, name in methods.items()}
        self._planning = duration("tgi_batch_concat_duration", "Planning a step that admits", "method").labels("decode")
        self._admitted = registry.histogram("tgi_batch_next_size", "Sequences admitted in a step", range(1, 1025))
        joins = counter("tgi_batch_concat", "Steps in which sequences joined others", "reason")
        joins.labels("backpressure")
        joins.labels("wait_exceeded")
        self._joins = joins.labels("chunking")
        self._preemptions = counter("shardline_preemptions_total", "Running sequences put back in the queue")
        self._saved = counter("shardline_kv_blocks_saved_total", "Blocks copied out for host memory and the disk")
        self._loaded = counter("shardline_kv_blocks_loaded_total", "Blocks loaded from host memory or the disk")

    def observe_plan(self, step: Plan, seconds: float) -> None:
        if step.message.HasField("save"):
            self._saved.inc(len(step.message.save.ids))
        if step.message.HasField("load"):
            self._loaded.inc(len(step.message.load.ids))
        if step.preemptions:
            self._preemptions.inc(step.preemptions)
        if step.admitted:
            self._admitted.observe(len(step.admitted))
            self._planning.observe(seconds)
            if len(step.rows) > len(step.admitted):
                self._joins.inc()

    def observe_reply(self, step: Plan, *, whole: float, forward: float, text: float, confirm: float) -> None:
        count, success, _ = self._by_outcome[step.prefills]
        count.inc()
        success.inc()
        for series, seconds in zip(self._durations[step.prefills], (whole, forward, text, confirm), strict=True):
            series.observe(seconds)

    def observe_loss(self, step: Plan) -> None:
        count, _, failure = self._by_outcome[step.prefills]
        count.inc()
        failure.inc()


class Metrics:
    def __init__(self, limits: Limits, load: Load) -> None:
        self._registry = registry = _Registry()
        ProcessCollector(registry=registry)
        self.requests = RequestMetrics(registry, limits)
        self.steps = StepMetrics(registry)
        self.restarts = registry.counter("shardline_shard_restarts_total", "Times that lost shards were started again")

        self._load = load
        scheduler = load.scheduler
        running = scheduler.running
        for name, description, read in (
            ("tgi_queue_size", "Sequences waiting", lambda: load.waiting),
            ("tgi_batch_current_size", "Sequences running", lambda: len(running)),
            ("tgi_batch_current_max_tokens", "Tokens that running sequences may grow to", lambda: load.most_tokens),
            ("shardline_kv_blocks", "Blocks in the KV cache", lambda: scheduler.pool.size),
            ("shardline_kv_blocks_used", "Blocks held by running sequences", lambda: scheduler.pool.used),
            ("shardline_kv_blocks_cached", "Free blocks that still hold a prefix", lambda: scheduler.pool.cached),
            ("shardline_kv_cache_usage_ratio", "Used blocks as a share of all", lambda: load.cache_usage),
        ):
            registry.gauge(name, description).set_function(read)

    def families(self, reader: Tenant) -> list[Metric]:
        """Call it on the event loop, since the gauges read the scheduler."""
        return [*self._registry.collect(), *self._load.gauges(reader)]

    def render(self, reader: Tenant) -> bytes:
        return exposition(self.families(reader))


def exposition(families: Sequence[Metric]) -> bytes:
    return _TGI_COUNTER_SUFFIX.sub(rb"\1", prometheus_client.generate_latest(_Families(families)))
