"""akv's statistics in vLLM's log and Prometheus metrics.

At each step vLLM asks every worker and the scheduler for `Stats`, adds them up, and sends the sum
to one of its API servers. There they are recorded at once, and logged every few seconds.
"""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorRole
from vllm.distributed.kv_transfer.kv_connector.v1.metrics import (
    KVConnectorPromMetrics,
    KVConnectorStats,
)
from vllm.distributed.kv_transfer.kv_connector.v1.multi_connector import MultiKVConnectorStats

from akv.integrations.common.exporter import Exporter
from akv.integrations.common.meter import Changes, CurrentSource, Meter, Series

_MIB = 2**20  # which vLLM's log calls MB


@dataclass
class Stats(KVConnectorStats):
    """One step's changes. `pending` asks the scheduler for another step, and is not passed on."""

    changes: Changes = field(default_factory=Changes)
    pending: bool = False

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> Self:
        return cls(changes=Changes.from_dict(data))

    def to_dict(self) -> dict[str, Any]:
        return self.changes.to_dict()

    def reset(self) -> None:
        self.changes = Changes()

    def is_empty(self) -> bool:
        return self.changes == Changes()

    def aggregate(self, other: "Stats") -> Self:
        self.changes.add(other.changes)
        self.pending |= other.pending
        return self

    def reduce(self) -> dict[str, int | float]:
        """Return the figures of the log line, which is left out if nothing happened or is held."""
        counts, levels = _summed(self.changes.counts), _summed(self.changes.levels)
        if not any(counts.values()) and not levels["quarantined_bytes",]:
            return {}
        figures = _transfers(counts, self.changes.durations) | _stores(counts)
        figures["Leased MB"] = levels["leased_bytes",] / _MIB
        figures["Quarantined MB"] = levels["quarantined_bytes",] / _MIB
        for (name, *labels), sessions in sorted(levels.items()):
            if name == "sessions" and len(labels) == 1 and sessions:
                figures[f"Sessions on {labels[0]}"] = sessions
        return {name: round(value, 3) for name, value in figures.items()}


class PromMetrics(KVConnectorPromMetrics):
    """akv's Prometheus metrics. The programs around vLLM know its metrics by the prefix "vllm:"."""

    def __init__(
        self,
        vllm_config: Any,
        metric_types: dict[type, Any],
        labelnames: list[str],
        per_engine_labelvalues: dict[int, list[object]],
    ) -> None:
        super().__init__(vllm_config, metric_types, labelnames, per_engine_labelvalues)
        self._exporter = Exporter("vllm:", labelnames, metric_types)

    def observe(self, transfer_stats_data: dict[str, Any], engine_idx: int = 0) -> None:
        changes = Changes.from_dict(transfer_stats_data)
        self._exporter.record(changes, self.per_engine_labelvalues[engine_idx])


class StatsRelay:
    """Gives vLLM the statistics of a worker's runtime, or those of the scheduler's lookups.

    Statistics travel only with a step. So while a worker has more to report, it sets `pending` in
    each output, and the scheduler answers with another step.
    """

    def __init__(self, config: Any, role: Any, source: CurrentSource) -> None:
        parallel = config.parallel_config
        first = parallel.data_parallel_index * parallel.world_size
        rank = first + parallel.rank % parallel.world_size
        self._meter = Meter(source, "scheduler" if role is KVConnectorRole.SCHEDULER else str(rank))
        self._wanted = True  # so that the gauges are there before the first request

    def take(self) -> Stats | None:
        """Return the latest changes without waiting. On most steps there are none."""
        changes, pending = self._meter.take(), self._meter.pending
        return Stats(changes=changes or Changes(), pending=pending) if changes or pending else None

    def close(self) -> None:
        self._meter.close()

    # In each worker

    def touch(self) -> None:
        """Say that an order has ended."""
        self._meter.touch()

    # In the scheduler

    @property
    def pending(self) -> bool:
        """Whether vLLM must take another step, even with no request."""
        return self._wanted or self._meter.pending

    def step(self, scheduler_output: Any) -> None:
        self._wanted = False
        if scheduler_output.finished_req_ids:  # their lookups have been counted
            self._meter.touch()

    def hear(self, output: Any) -> None:
        stats = output.kv_connector_stats
        if isinstance(stats, MultiKVConnectorStats):
            stats = stats.data.get("AkvConnector")
        # An order that ends between two steps joins an output whose statistics were taken earlier.
        ended = output.finished_sending or output.finished_recving
        if ended or output.kv_connector_worker_meta or (stats is not None and stats.pending):
            self._wanted = True


def _summed(values: Mapping[Series, float]) -> Counter[Any]:
    """Return the sum for each series, and for each prefix of a series, such as its name alone."""
    sums: Counter[Any] = Counter()
    for series, value in values.items():
        sums.update({series[:length]: value for length in range(1, len(series) + 1)})
    return sums


def _transfers(counts: Counter[Any], durations: Mapping[Series, list[float]]) -> dict[str, float]:
    """Return the log's figures on transfers, named and counted as NixlConnector's are: by rank."""
    kinds = "send", "receive"

    def ended(*outcome: str) -> int:
        return sum(counts["transfers", kind, *outcome] for kind in kinds)

    succeeded, expired = ended("ok"), counts["transfers", "send", "TicketExpiredError"]
    withdrawn = ended("DeclinedError") + ended("TransferCancelledError")
    figures: dict[str, float] = {"Num successful transfers": succeeded}
    for phase, name in ("wait", "wait"), ("move", "xfer"):
        if seconds := [s for k in kinds for s in durations.get(("phase_seconds", k, phase), ())]:
            figures[f"Avg {name} time (ms)"] = 1000 * sum(seconds) / len(seconds)
            figures[f"P90 {name} time (ms)"] = 1000 * float(np.percentile(seconds, 90))
    if succeeded:
        size = sum(counts["moved_bytes", kind] for kind in kinds) / succeeded / _MIB
        figures["Avg MB per transfer"] = size
        if milliseconds := figures.get("Avg xfer time (ms)"):
            figures["Throughput (MB/s)"] = 1000 * size / milliseconds
    return figures | {
        "Num failed transfers": ended() - succeeded - expired - withdrawn,
        "Num KV expired reqs": expired,
        "Num declined or cancelled": withdrawn,
    }


def _stores(counts: Counter[Any]) -> dict[str, float]:
    figures: dict[str, float] = {}
    if asked := counts["lookup_asked_tokens",]:
        figures["Store hit rate (%)"] = 100 * counts["lookup_found_tokens",] / asked
    if figures or any(n for (name, *_), n in counts.items() if name.startswith("store_")):
        figures["Fetched MB"] = counts["moved_bytes", "fetch"] / _MIB
        figures["Published MB"] = counts["moved_bytes", "publish"] / _MIB
        figures["Num store errors"] = counts["store_errors",] + counts["store_damaged",]
        figures["Num dropped or cut short"] = counts["shortfalls",]
    return figures
