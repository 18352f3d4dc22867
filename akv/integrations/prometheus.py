"""A Prometheus collector for a runtime. It needs the `prometheus` extra."""

import itertools
import threading
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any
from weakref import WeakSet, WeakValueDictionary

from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from akv.integrations.metrics import METRICS, Labels, Source, read, statistics_of


@dataclass
class _SeriesOwner:
    """The runtime whose series have one number, or `None` once another has taken that number."""

    runtime: Source | None


class RuntimeCollector(Collector):
    """Exports the metrics of a runtime or a `PrefixLookup`. It may be scraped from any thread.

    Several collectors can share a registry. Each takes the lowest number that is unused or whose
    runtime has closed. From 1 on, its series have that number as the label `runtime`. So a process
    that makes its collectors in the same order has the same series after a restart.

    No label has a request or a peer in it.
    """

    def __init__(self, runtime: Source) -> None:
        self._owner = _SeriesOwner(runtime)
        with _LOCK:
            number = next(filter(_is_free, itertools.count()))
            if (replaced := _COLLECTORS.get(number)) is not None:
                replaced.runtime = None
            _COLLECTORS[number] = self._owner
            if not _NAMED:
                _NAMED.add(self)
        self._labels = {"runtime": str(number)} if number else {}

    def describe(self) -> list[Metric]:
        """List the metrics, which a registry needs for a scrape that asks for some by name.

        A registry refuses two collectors with the same names, so only one of ours lists them.
        """
        return list(self.collect()) if self in _NAMED else []

    def collect(self) -> Iterator[Metric]:
        if (runtime := self._owner.runtime) is None:
            return
        for name, series in read(statistics_of(runtime)).items():
            metric = _family(name, series)
            metric.samples = [s._replace(labels=s.labels | self._labels) for s in metric.samples]
            yield metric


_COLLECTORS = WeakValueDictionary[int, _SeriesOwner]()  # an entry ends with its collector
_NAMED = WeakSet[RuntimeCollector]()  # the one collector, if any, that describes the metrics
_LOCK = threading.Lock()


def _is_free(number: int) -> bool:
    if (owner := _COLLECTORS.get(number)) is None or owner.runtime is None:
        return True
    now = statistics_of(owner.runtime)
    return now is not None and now.closed


def _family(name: str, series: Mapping[Labels, Any]) -> Metric:
    type_, meaning, labels, _ = METRICS[name]
    if type_ == "histogram":
        histogram = HistogramMetricFamily(f"akv_{name}", meaning, labels=labels)
        for values, timing in series.items():
            buckets = [(floatToGoString(bound), n) for bound, n in timing.buckets.items()]  # type: ignore[no-untyped-call]
            histogram.add_metric(values, buckets, timing.seconds)
        return histogram
    family = CounterMetricFamily if type_ == "counter" else GaugeMetricFamily
    metric = family(f"akv_{name}", meaning, labels=labels)
    for values, number in series.items():
        metric.add_metric(values, number)
    return metric
