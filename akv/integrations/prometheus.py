"""A Prometheus collector for a runtime. It needs the `prometheus` extra."""

import dataclasses
import itertools
import threading
from collections.abc import Iterator, Mapping
from concurrent.futures import CancelledError
from typing import Protocol
from weakref import WeakSet, WeakValueDictionary

from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from akv.errors import ClosedError
from akv.runtime.statistics import Statistics, StoreStatistics

_COUNTERS = {
    "rotations": "Inlets and outlets replaced",
    "lookups": "Lookups that have been answered",
    "lookup_hits": "Lookups that found any tokens",
    "lookup_asked_tokens": "Tokens that lookups asked for",
    "lookup_found_tokens": "Tokens that lookups found",
}
_GAUGES = {
    "open_transfers": "Transfers that lack an outcome or a release",
    "oldest_open_seconds": "The age of the oldest open transfer",
    "leased_bytes": "Pages that transfers may touch",
    "quarantined_bytes": "Memory that waits for a proof",
    "oldest_quarantine_seconds": "The age of the oldest memory that waits for a proof",
    "peers": "Peers with a session",
}
_STORE_GAUGES = "leased_bytes", "stopped"


class _Source(Protocol):
    def statistics(self) -> Statistics: ...


class RuntimeCollector(Collector):
    """Register one for a runtime or a `PrefixLookup`. It may be scraped from any thread.

    Several can share a registry. Each takes the lowest number whose runtime has closed or that is
    unused, and from 1 on its series have that as the label `runtime`. So a process that makes its
    collectors in the same order has the same series after a restart.

    No label has a request or a peer in it.
    """

    def __init__(self, runtime: _Source) -> None:
        self._runtime: _Source | None = runtime
        with _LOCK:
            number = next(filter(_is_free, itertools.count()))
            if (replaced := _COLLECTORS.get(number)) is not None:
                replaced._runtime = None
            _COLLECTORS[number] = self
            if not _NAMED:
                _NAMED.add(self)
        self._labels = {"runtime": str(number)} if number else {}

    def describe(self) -> list[Metric]:
        """Only one may claim the names, which a registry needs for a scrape that lists some."""
        return list(self.collect()) if self in _NAMED else []

    def collect(self) -> Iterator[Metric]:
        if (runtime := self._runtime) is None:  # another has taken over its series
            return
        for metric in _metrics(_statistics(runtime)):
            metric.samples = [s._replace(labels=s.labels | self._labels) for s in metric.samples]
            yield metric


_COLLECTORS = WeakValueDictionary[int, RuntimeCollector]()
_NAMED = WeakSet[RuntimeCollector]()  # at most one
_LOCK = threading.Lock()


def _is_free(number: int) -> bool:
    if (collector := _COLLECTORS.get(number)) is None or collector._runtime is None:
        return True
    now = _statistics(collector._runtime)
    return now is not None and now.closed


def _statistics(runtime: _Source) -> Statistics | None:
    """The host's other metrics matter most when a runtime's loop is stalled or is ending."""
    try:
        return runtime.statistics()
    except (ClosedError, TimeoutError, CancelledError, RuntimeError):
        return None


def _metrics(now: Statistics | None) -> Iterator[Metric]:
    up = now is not None and not now.closed
    yield GaugeMetricFamily("akv_up", "It is open, and its loop answers", up)
    if now is None:
        return
    yield _by_kind("akv_transfers", "Ended transfers", "outcome", now.transfers)
    yield _by_kind(
        "akv_shortfalls", "Publishes dropped, fetches cut short", "cause", now.shortfalls
    )
    moved = CounterMetricFamily("akv_moved_bytes", "Cache that has been moved", labels=["kind"])
    for kind, count in now.bytes.items():
        moved.add_metric([kind], count)
    phases = HistogramMetricFamily("akv_phase_seconds", "Time per phase", labels=["kind", "phase"])
    for kind, timings in now.phases.items():
        for phase, timing in timings.items():
            buckets = [(floatToGoString(bound), n) for bound, n in timing.buckets.items()]  # type: ignore[no-untyped-call]
            phases.add_metric([kind, phase], buckets, timing.seconds)
    sessions = GaugeMetricFamily("akv_sessions", "Sessions on each path", labels=["path"])
    for path, count in now.paths.items():
        sessions.add_metric([path], count)
    yield from (moved, phases, sessions)
    for name, meaning in _COUNTERS.items():
        yield CounterMetricFamily(f"akv_{name}", meaning, getattr(now, name))
    for name, meaning in _GAUGES.items():
        yield GaugeMetricFamily(f"akv_{name}", meaning, getattr(now, name))
    for name in (field.name for field in dataclasses.fields(StoreStatistics)):
        family = GaugeMetricFamily if name in _STORE_GAUGES else CounterMetricFamily
        metric = family(f"akv_store_{name}", f"StoreStatistics.{name}", labels=["store"])
        for store, counts in now.stores.items():
            metric.add_metric([store], int(getattr(counts, name)))
        yield metric


def _by_kind(name: str, meaning: str, label: str, kinds: Mapping[str, Mapping[str, int]]) -> Metric:
    metric = CounterMetricFamily(name, meaning, labels=["kind", label])
    for kind, counts in kinds.items():
        for value, count in counts.items():
            metric.add_metric([kind, value], count)
    return metric
