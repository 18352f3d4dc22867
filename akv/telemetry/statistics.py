"""What a runtime has done so far, as frozen records."""

import math
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import accumulate

BOUNDS = 0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0, 30.0, 100.0, math.inf


@dataclass(frozen=True, kw_only=True)
class StoreStatistics:
    """One store's counts since the start.

    Attributes:
        hits: Entries that were fetched.
        misses: Entries that a fetch asked for, and that were not there.
        damaged: Entries that could not be read.
        fetched_bytes: The cache that those hits held.
        published_bytes: The cache that was written.
        dropped: Publishes that it did not get in full.
        skipped: Fetches that passed it over, because it was resting or the runtime was full.
        calls: Calls into it, each of which is about one round trip.
        errors: Calls that failed or were late.
        evicted_bytes: The cache that a memory tier has evicted.
        served_bytes: The cache that a memory tier has sent to peers.
        stored_bytes: The cache that a memory tier holds now.
        leased_bytes: The engine's pages that are leased for it now.
        stopped: It has been closed, and is not used again.
    """

    hits: int = 0
    misses: int = 0
    damaged: int = 0
    fetched_bytes: int = 0
    published_bytes: int = 0
    dropped: int = 0
    skipped: int = 0
    calls: int = 0
    errors: int = 0
    evicted_bytes: int = 0
    served_bytes: int = 0
    stored_bytes: int = 0
    leased_bytes: int
    stopped: bool


@dataclass(frozen=True, kw_only=True)
class Timing:
    """How long one phase has taken, over all transfers of a kind.

    Attributes:
        count: How many have been through it.
        seconds: Their total.
        buckets: For each of a few bounds in seconds, how many took no longer.
    """

    count: int
    seconds: float
    buckets: Mapping[float, int]


@dataclass(frozen=True, kw_only=True)
class Statistics:
    """A runtime's counts since its start, and its state now. A *kind* is "send", "fetch" and so on.

    Attributes:
        transfers: Those that have ended, by kind and then outcome: "ok", the name of the error,
            "dropped" for a publish with a `Result.shortfall`, or "cut_short" for such a fetch.
        shortfalls: The last two, by kind and then `Result.shortfall`.
        bytes: The cache that successful transfers have moved, by kind.
        phases: By kind and then phase: "wait" up to the first grant, "move" from there to the
            outcome, and "release" from the outcome on. Stores have no "wait".
        open_transfers: Those that lack an outcome or a release.
        oldest_open_seconds: The age of the oldest of those, or 0.
        leased_bytes: Their pages. A page that two sends share counts twice.
        quarantined_bytes: All that is in `Runtime.held()`.
        oldest_quarantine_seconds: The age of the oldest of that in seconds, or 0.
        rotations: How often a transport's shared inlet or outlet has been replaced.
        peers: How many this runtime has a session with.
        paths: How many of those sessions use each path, such as "shared-slots", "nixl" or "tcp".
        networks: How many of them really use each network: "rdma", "tcp" or "local".
        lanes: How many use each of their senders' devices, such as "rc_mlx5/mlx5_0:1".
        tcp_fallbacks: How many use TCP although one of the two hosts has RDMA.
        stores: By the store's name: its path, or its URL without credentials and query.
        lookups: Those that have been answered.
        lookup_hits: Those that found any tokens.
        lookup_asked_tokens: The tokens that they asked for.
        lookup_found_tokens: The tokens that they offered. Over the last, this is the hit rate.
        closed: It has closed.
    """

    transfers: Mapping[str, Mapping[str, int]]
    shortfalls: Mapping[str, Mapping[str, int]]
    bytes: Mapping[str, int]
    phases: Mapping[str, Mapping[str, Timing]]
    open_transfers: int = 0
    oldest_open_seconds: float = 0.0
    leased_bytes: int
    quarantined_bytes: int = 0
    oldest_quarantine_seconds: float = 0.0
    rotations: int = 0
    peers: int = 0
    paths: Mapping[str, int] = field(default_factory=dict)
    networks: Mapping[str, int] = field(default_factory=dict)
    lanes: Mapping[str, int] = field(default_factory=dict)
    tcp_fallbacks: int = 0
    stores: Mapping[str, StoreStatistics]
    lookups: int
    lookup_hits: int
    lookup_asked_tokens: int
    lookup_found_tokens: int
    closed: bool


class Counters:
    """The running counts behind `Statistics`."""

    def __init__(self) -> None:
        self.transfers = defaultdict[str, Counter[str]](Counter)
        self.shortfalls = defaultdict[str, Counter[str]](Counter)
        self.bytes = Counter[str]()
        self.lookups = Counter[str]()
        self.leased_bytes = 0
        self.closed = False
        self._seconds = defaultdict[tuple[str, str], float](float)
        self._counts = defaultdict[tuple[str, str], list[int]](lambda: [0] * len(BOUNDS))

    def time(self, kind: str, phase: str, seconds: float) -> None:
        self._seconds[kind, phase] += seconds
        self._counts[kind, phase][bisect_left(BOUNDS, seconds)] += 1

    def statistics(self, stores: Mapping[str, StoreStatistics]) -> Statistics:
        """Return the counts, with nothing of peers or of open transfers."""
        return Statistics(
            transfers={kind: dict(counts) for kind, counts in self.transfers.items()},
            shortfalls={kind: dict(counts) for kind, counts in self.shortfalls.items()},
            bytes=dict(self.bytes),
            phases=self._phases(),
            leased_bytes=self.leased_bytes,
            stores=stores,
            lookups=self.lookups["lookups"],
            lookup_hits=self.lookups["hits"],
            lookup_asked_tokens=self.lookups["asked"],
            lookup_found_tokens=self.lookups["found"],
            closed=self.closed,
        )

    def _phases(self) -> dict[str, dict[str, Timing]]:
        phases: dict[str, dict[str, Timing]] = {}
        for (kind, phase), counts in self._counts.items():
            phases.setdefault(kind, {})[phase] = Timing(
                count=sum(counts),
                seconds=self._seconds[kind, phase],
                buckets=dict(zip(BOUNDS, accumulate(counts), strict=True)),
            )
        return phases
