"""Reading akv's metrics at an engine's steps, for an engine that exports them from elsewhere.

An engine's frontend may be several processes, and each hears of only some steps. So counters travel
as increments and histograms as durations, which give the right totals whichever process records
them.
"""

import math
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, Self

from akv.integrations.metrics import METRICS, Labels, Source, read, statistics_of
from akv.telemetry.statistics import Timing

Series = tuple[str, ...]  # a metric's name, and then its labels
CurrentSource = Callable[[], Source | None]

_INTERVAL = 1.0  # seconds between readings while no transfer ends
_SHORTEST_INTERVAL = 0.1
_PATIENCE = 5.0  # how long readings go on for what is still open or held after the last transfer
_MOST_DURATIONS = 65536  # of one series, for a frontend that adds changes up and never logs them


@dataclass
class Changes:
    """What has happened between two readings, and the state at the second.

    Attributes:
        counts: How much each counter has risen.
        durations: What each histogram has gained, in seconds.
        levels: Each gauge's value. Its last label is the rank.
    """

    counts: dict[Series, float] = field(default_factory=dict)
    durations: dict[Series, list[float]] = field(default_factory=dict)
    levels: dict[Series, float] = field(default_factory=dict)

    def add(self, later: "Changes") -> None:
        """Take in a later reading, or another rank's."""
        for series, count in later.counts.items():
            self.counts[series] = self.counts.get(series, 0) + count
        for series, seconds in later.durations.items():
            durations = self.durations.setdefault(series, [])
            durations += seconds
            del durations[:-_MOST_DURATIONS]
        self.levels |= later.levels

    def to_dict(self) -> dict[str, Any]:
        """Return plain data, in which only strings are keys."""
        return {part: list(values.items()) for part, values in vars(self).items() if values}

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> Self:
        changes = cls()  # `add` copies the lists, which others may read after this
        parts = {part: {tuple(key): value for key, value in rows} for part, rows in data.items()}
        changes.add(Changes(**parts))
        return changes


class Meter:
    """Reads a runtime's statistics on a thread of its own, so that a step never waits for them.

    Args:
        source: Returns the runtime or `PrefixLookup` that is in use, if any. The counts go on
            across a change of it.
        rank: The label that sets this process's gauges apart from those of the engine's others.
    """

    def __init__(self, source: CurrentSource, rank: str) -> None:
        self._current, self._rank = source, rank
        self._thread = ThreadPoolExecutor(1, "akv-meter")
        self._reading: Future[Changes] | None = None
        self._asked: Source | None = None
        self._read_at = self._touched_at = -math.inf
        self._behind = False
        # Only the meter's thread uses these.
        self._source: Source | None = None
        self._totals: dict[Series, Any] = {}
        self._gauges: set[Series] = set()

    @property
    def pending(self) -> bool:
        """Whether `take` has more to give, so that the engine should not go idle yet."""
        return self._behind or self._reading is not None

    def touch(self) -> None:
        """Say that a transfer or a lookup has ended, which the next reading should soon show."""
        self._behind, self._touched_at = True, time.monotonic()

    def take(self) -> Changes | None:
        """Return the changes since the previous reading, or `None` if no new reading is ready."""
        now = time.monotonic()
        if (source := self._current()) is not self._asked:
            self.touch()
        if self._reading is None:
            if now >= self._read_at + (_SHORTEST_INTERVAL if self._behind else _INTERVAL):
                self._asked, self._behind = source, False
                if source is not None or self._source is not None:
                    self._reading = self._thread.submit(self._read, source)
            return None
        if not self._reading.done():
            return None
        changes, self._reading, self._read_at = self._reading.result(), None, now
        if now < self._touched_at + _PATIENCE:  # a publish, for example, ends after its release
            unsettled = ("open_transfers", self._rank), ("quarantined_bytes", self._rank)
            self._behind |= any(map(changes.levels.get, unsettled))
        return changes

    def close(self) -> None:
        self._thread.shutdown(wait=False)

    def _read(self, source: Source | None) -> Changes:
        changes = Changes()
        if source is not self._source:
            changes = self._advance()  # the previous source's last changes
            self._source, self._totals = source, {}
        changes.add(self._advance())
        return changes

    def _advance(self) -> Changes:
        now = None if self._source is None else statistics_of(self._source)
        changes = Changes()
        if now is not None:  # a path that has lost its last session is not listed
            changes.levels = dict.fromkeys(self._gauges, 0)
        for name, values in read(now).items():
            for labels, value in values.items():
                self._note(changes, name, labels, value)
        self._gauges.update(changes.levels)
        return changes

    def _note(self, changes: Changes, name: str, labels: Labels, value: Any) -> None:
        type_, series = METRICS[name].type, (name, *labels)
        if type_ == "gauge":
            changes.levels[*series, self._rank] = value
        elif value != (before := self._totals.get(series)):
            self._totals[series] = value
            if type_ == "counter":
                changes.counts[series] = value - (before or 0)
            else:
                changes.durations[series] = _durations(before, value)


def _durations(before: Timing | None, after: Timing) -> list[float]:
    """Return durations that add as much to each bucket, and to the sum, as the real ones did.

    A runtime keeps only those totals, and an engine's histograms take only durations. All the
    durations lie at the same fraction of their buckets, so a single duration is recovered exactly.
    """
    seconds = after.seconds - (before.seconds if before else 0)
    ranges: list[tuple[float, float]] = []
    low = 0.0
    for bound, count in after.buckets.items():
        new = count - (before.buckets[bound] if before else 0) - len(ranges)
        high = bound if math.isfinite(bound) else max(seconds, low + 1)
        ranges += [(low, high)] * new
        low = math.nextafter(bound, math.inf)
    share = (seconds - sum(low for low, _ in ranges)) / sum(high - low for low, high in ranges)
    return [min(low + max(share, 0) * (high - low), high) for low, high in ranges]
