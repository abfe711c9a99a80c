"""The metrics of several models as one exposition, in which each series names its model."""

from collections.abc import Iterable, Iterator, Mapping

from prometheus_client import ProcessCollector
from prometheus_client.metrics_core import GaugeMetricFamily, Metric

MODEL_LABEL = "model_name"
"""As in vLLM's series."""
_PROCESS = ProcessCollector(registry=None)


def model_state(*, loaded: bool, failed: bool) -> Iterator[Metric]:
    yield GaugeMetricFamily("shardline_model_loaded", "1 while the model is loaded", loaded)
    yield GaugeMetricFamily("shardline_model_failed", "1 if its last load failed, or its shards kept dying", failed)


def labelled(by_model: Mapping[str, Iterable[Metric]]) -> list[Metric]:
    """Merge the families of one name. Those of the router's process belong to no model, and stand once."""
    merged: dict[str, Metric] = {}
    for model, families in by_model.items():
        for family in families:
            whole = merged.setdefault(family.name, Metric(family.name, family.documentation, family.type))
            whole.samples += [
                sample._replace(labels={**sample.labels, MODEL_LABEL: model}) for sample in family.samples
            ]
    merged |= {family.name: family for family in _PROCESS.collect()}
    return list(merged.values())
