"""akv's metrics, among SGLang's own."""

from functools import cache
from typing import Any

from akv.integrations.common import Worker
from akv.integrations.common.exporter import Exporter
from akv.integrations.common.meter import Meter


class WorkerMetrics:
    """Exports one worker's statistics, with SGLang's `labels`."""

    def __init__(self, worker: Worker, index: int, labels: dict[str, Any]) -> None:
        self.meter = Meter(lambda: worker.runtime, str(index))
        self._exporter, self._labels = _exporter(*labels), list(labels.values())

    def record(self, *, ended: bool) -> None:
        """Export what has changed. `ended` says that a transfer has ended since the last call."""
        if ended:
            self.meter.touch()
        if (changes := self.meter.take()) is not None:
            self._exporter.record(changes, self._labels)


def metrics_of(scheduler: Any, worker: Worker, index: int) -> WorkerMetrics | None:
    """Return a worker's metrics, if the server has `--enable-metrics`."""
    if not scheduler.metrics_reporter.enable_metrics:
        return None
    return WorkerMetrics(worker, index, scheduler.metrics_collector.labels)


@cache
def _exporter(*labels: str) -> Exporter:
    """A process can register each metric only once, and may have both back ends."""
    return Exporter("sglang:", labels)
