"""A Prometheus collector for a runtime. It needs the `prometheus` extra."""

import dataclasses
from collections.abc import Iterator
from typing import Protocol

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

_STORE_GAUGES = "leased_bytes", "stopped"


class _Source(Protocol):
    def statistics(self) -> Statistics: ...


class RuntimeCollector(Collector):
    """Register one for a runtime. It may be scraped from any thread.

    No label has a request or a peer in it: the values are kinds, outcomes, phases, paths and store
    names.
    """

    def __init__(self, runtime: _Source) -> None:
        self._runtime = runtime

    def collect(self) -> Iterator[Metric]:
        try:
            now = self._runtime.statistics()
        except (ClosedError, TimeoutError):  # the host's other metrics matter most just then
            now = None
        yield GaugeMetricFamily("akv_up", "It has started, and its loop answers", now is not None)
        if now is None:
            return
        ended = CounterMetricFamily("akv_transfers", "Ended transfers", labels=["kind", "outcome"])
        for kind, outcomes in now.transfers.items():
            for outcome, count in outcomes.items():
                ended.add_metric([kind, outcome], count)
        moved = CounterMetricFamily("akv_moved_bytes", "Cache that has been moved", labels=["kind"])
        for kind, count in now.bytes.items():
            moved.add_metric([kind], count)
        phases = HistogramMetricFamily(
            "akv_phase_seconds", "Time per phase", labels=["kind", "phase"]
        )
        for kind, timings in now.phases.items():
            for phase, timing in timings.items():
                buckets = [(floatToGoString(bound), n) for bound, n in timing.buckets.items()]  # type: ignore[no-untyped-call]
                phases.add_metric([kind, phase], buckets, timing.seconds)
        sessions = GaugeMetricFamily("akv_sessions", "Sessions on each path", labels=["path"])
        for path, count in now.paths.items():
            sessions.add_metric([path], count)
        yield from (ended, moved, phases, sessions)
        yield CounterMetricFamily("akv_rotations", "Inlets and outlets replaced", now.rotations)
        for name, meaning, value in (
            ("open_transfers", "Transfers that lack an outcome or a release", now.open_transfers),
            ("oldest_open_seconds", "The age of the oldest of those", now.oldest_open_seconds),
            ("leased_bytes", "Pages that transfers may touch", now.leased_bytes),
            ("quarantined_bytes", "Memory that waits for a proof", now.quarantined_bytes),
            (
                "oldest_quarantine_seconds",
                "The age of the oldest of that",
                now.oldest_quarantine_seconds,
            ),
            ("peers", "Peers with a session", now.peers),
        ):
            yield GaugeMetricFamily(f"akv_{name}", meaning, value)
        for name in (field.name for field in dataclasses.fields(StoreStatistics)):
            family = GaugeMetricFamily if name in _STORE_GAUGES else CounterMetricFamily
            metric = family(f"akv_store_{name}", f"StoreStatistics.{name}", labels=["store"])
            for store, counts in now.stores.items():
                metric.add_metric([store], int(getattr(counts, name)))
            yield metric
