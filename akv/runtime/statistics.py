"""What a runtime has done so far, as frozen records."""

from collections.abc import Mapping
from dataclasses import dataclass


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
        skipped: Fetches that passed it over, because it was resting or at its limit.
        calls: Calls into it, each of which is about one round trip.
        errors: Calls that failed or were late.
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
    leased_bytes: int
    stopped: bool


@dataclass(frozen=True, kw_only=True)
class Statistics:
    """A runtime's counts.

    Attributes:
        stores: By the store's name: its path, or its URL without credentials and query.
    """

    stores: Mapping[str, StoreStatistics]
