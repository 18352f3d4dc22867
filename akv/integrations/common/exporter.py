"""Recording a meter's changes in an engine's own Prometheus metrics."""

from collections.abc import Mapping, Sequence
from typing import Any

from prometheus_client import Counter, Gauge, Histogram

from akv.integrations.common.meter import Changes
from akv.integrations.metrics import METRICS
from akv.telemetry.statistics import BOUNDS


class Exporter:
    """akv's metrics as ordinary instruments. Unlike a collector, those work in multiprocess mode.

    Args:
        prefix: What goes before each metric's name, such as "vllm:".
        labels: The names of the labels that the engine gives all its metrics.
        classes: The engine's replacements for `Counter`, `Gauge` and `Histogram`, if it has any.
    """

    def __init__(
        self, prefix: str, labels: Sequence[str], classes: Mapping[type, Any] | None = None
    ) -> None:
        self._instruments: dict[str, Any] = {}
        for name, metric in METRICS.items():
            options: dict[str, Any] = {"labelnames": [*labels, *metric.labels]}
            usual: type = Counter
            if metric.type == "histogram":
                usual, options["buckets"] = Histogram, list(BOUNDS[:-1])
            elif metric.type == "gauge":
                usual, options["multiprocess_mode"] = Gauge, "mostrecent"
                options["labelnames"].append("rank")
            make = classes[usual] if classes else usual
            self._instruments[name] = make(f"{prefix}akv_{name}", metric.meaning, **options)

    def record(self, changes: Changes, labels: Sequence[object]) -> None:
        """Add one reading to the metrics. `labels` are the values of the engine's own labels."""
        for (name, *own), count in changes.counts.items():
            self._instruments[name].labels(*labels, *own).inc(count)
        for (name, *own), level in changes.levels.items():
            self._instruments[name].labels(*labels, *own).set(level)
        for (name, *own), durations in changes.durations.items():
            histogram = self._instruments[name].labels(*labels, *own)
            for seconds in durations:
                histogram.observe(seconds)
