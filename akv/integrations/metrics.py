"""akv's metrics: what each is called, what it means, and where `Statistics` has its values."""

import dataclasses
from collections.abc import Callable, Mapping
from concurrent.futures import CancelledError
from typing import Any, Literal, NamedTuple, Protocol

from akv.errors import ClosedError
from akv.telemetry.statistics import Statistics, StoreStatistics

Labels = tuple[str, ...]
Type = Literal["counter", "gauge", "histogram"]


class Source(Protocol):
    """A runtime or a `PrefixLookup`."""

    def statistics(self) -> Statistics: ...


class Metric(NamedTuple):
    """One metric. `read` gives a value within one level of mappings for each of `labels`."""

    type: Type
    meaning: str
    labels: Labels
    read: Callable[[Statistics], Any]

    def series(self, now: Statistics) -> dict[Labels, Any]:
        """Return its values by their labels. Those of a histogram are `Timing`s."""
        found: dict[Labels, Any] = {(): self.read(now)}
        for _ in self.labels:
            found = {
                (*outer, _printable(label)): value
                for outer, inner in found.items()
                for label, value in inner.items()
            }
        return found


def _field(name: str, type_: Type, meaning: str, *labels: str) -> Metric:
    return Metric(type_, meaning, labels, lambda now: getattr(now, name))


def _of_stores(name: str) -> Metric:
    return Metric(
        "gauge" if name in ("stored_bytes", "leased_bytes", "stopped") else "counter",
        f"StoreStatistics.{name}",
        ("store",),
        lambda now: {store: int(getattr(counts, name)) for store, counts in now.stores.items()},
    )


def _printable(label: str) -> str:
    """Escape bytes that are not UTF-8. A store's path may have them, and a label may not."""
    return label.encode(errors="backslashreplace").decode()


_FIELDS: list[tuple[str, Type, str]] = [
    ("rotations", "counter", "Inlets and outlets replaced"),
    ("lookups", "counter", "Lookups that have been answered"),
    ("lookup_hits", "counter", "Lookups that found any tokens"),
    ("lookup_asked_tokens", "counter", "Tokens that lookups asked for"),
    ("lookup_found_tokens", "counter", "Tokens that lookups found"),
    ("open_transfers", "gauge", "Transfers that lack an outcome or a release"),
    ("oldest_open_seconds", "gauge", "The age of the oldest open transfer"),
    ("leased_bytes", "gauge", "Pages that transfers may touch"),
    ("quarantined_bytes", "gauge", "Memory that waits for a proof"),
    ("oldest_quarantine_seconds", "gauge", "The age of the oldest memory that waits for a proof"),
    ("peers", "gauge", "Peers with a session"),
    ("tcp_fallbacks", "gauge", "Sessions on TCP although one of the two hosts has RDMA"),
]

METRICS: Mapping[str, Metric] = {
    "up": Metric("gauge", "It is open, and its loop answers", (), lambda now: int(not now.closed)),
    "transfers": _field("transfers", "counter", "Ended transfers", "kind", "outcome"),
    "shortfalls": _field(
        "shortfalls", "counter", "Publishes dropped, fetches cut short", "kind", "cause"
    ),
    "moved_bytes": _field("bytes", "counter", "Cache that has been moved", "kind"),
    "phase_seconds": _field("phases", "histogram", "Time per phase", "kind", "phase"),
    "sessions": _field("paths", "gauge", "Sessions on each path", "path"),
    "network_sessions": _field("networks", "gauge", "Sessions on each network", "network"),
    "lane_sessions": _field("lanes", "gauge", "Sessions on each of the senders' lanes", "lane"),
    **{name: _field(name, type_, meaning) for name, type_, meaning in _FIELDS},
    **{f"store_{each.name}": _of_stores(each.name) for each in dataclasses.fields(StoreStatistics)},
}


def statistics_of(source: Source) -> Statistics | None:
    """Return the statistics, or `None` if the runtime has not started, is stalled or is ending.

    Raising would fail the whole scrape, just when the host's other metrics matter most.
    """
    try:
        return source.statistics()
    except (ClosedError, TimeoutError, CancelledError, RuntimeError):
        return None


def read(now: Statistics | None) -> dict[str, dict[Labels, Any]]:
    """Return each metric's values by their labels. Without statistics, only `up` is known."""
    if now is None:
        return {"up": {(): 0}}
    return {name: metric.series(now) for name, metric in METRICS.items()}
