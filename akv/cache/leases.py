"""Leases: who may touch which pages."""

import asyncio
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from akv.cache.guard import PageLock
from akv.cache.layout import Ints, Tables, has_repeats, present
from akv.cache.loops import call_soon
from akv.cache.space import PageSpace
from akv.cache.watchers import Watchers
from akv.errors import ConfigError

_ASKED_AT_ONCE = 32  # how many holders are asked to stop in one turn of their loop


@dataclass(eq=False)
class Lease:
    """One transfer's hold on its pages."""

    tables: Tables  # the distinct pages of each group, without `NO_PAGE`
    writes: bool
    taken: int = 0  # how many of those tables are counted in their spaces so far


class LeaseTable:
    """Counts the leases on one cache's pages. Read leases are shared, and a write is exclusive.

    The table belongs to the cache, so a lease that a runtime could not release outlives that
    runtime. Any thread may call it.

    A lease can be *optional*, as that of a publish is. When a pool or a shrink needs its pages, the
    `reclaim` methods ask its holder to stop early. The holder still releases the lease itself.

    Args:
        spaces: The page space of each group.

    Attributes:
        lock: Guards the spaces and the lists of waiting calls. Nobody waits while holding it.
    """

    def __init__(self, spaces: Sequence[PageSpace]) -> None:
        self.spaces = spaces
        self.lock = PageLock()
        self._leases: set[Lease] = set()
        self._on_change: Callable[[bool], None] | None = None
        self._optional: dict[Lease, tuple[asyncio.AbstractEventLoop, Callable[[], None]]] = {}
        self._optional_by_page = {space: Watchers[Lease]() for space in spaces}
        # The optional leases that have a page which its request has freed, as an ordered set.
        self._holding_freed: dict[Lease, None] = {}

    def lease(
        self, tables: Tables, *, writes: bool, give_way: Callable[[], None] | None = None
    ) -> Lease:
        """Lease all pages of `tables` or none of them. Pages to be written must be distinct.

        Args:
            give_way: Makes the lease optional. When somebody waits for the pages, this is called on
                the caller's loop to ask the holder to stop.
        """
        listed = []
        for space, table in zip(self.spaces, tables, strict=False):
            pages = present(table)
            repeats = not writes and len(pages) > 1 and has_repeats(pages, space.size)
            listed.append(np.unique(pages) if repeats else pages)
        lease = Lease(tuple(listed), writes)
        with self.lock:
            for space, pages in zip(self.spaces, listed, strict=False):
                space.check_leasable(pages, writes=writes)
            try:
                self._leases.add(lease)
                for space, pages in zip(self.spaces, listed, strict=False):
                    space.lease(pages, writes=writes)
                    lease.taken += 1
                if give_way is not None:
                    self._make_optional(lease, give_way)
            except BaseException:
                self._end(lease)
                raise
        return lease

    def release(self, lease: Lease) -> None:
        """End a lease. After a `MemoryError`, call this again, and it goes on where it stopped."""
        with self.lock:
            if lease not in self._leases:
                raise RuntimeError("released a lease that is not held")
            self._end(lease)

    def count(self) -> int:
        """How many pages have a lease."""
        with self.lock:
            return sum(space.leased for space in set(self.spaces))

    def serve_pool(self, on_change: Callable[[bool], None]) -> None:
        """Start keeping track of free pages, for the cache's one `PagePool`.

        Args:
            on_change: Called under the lock whenever pages may have become free. Its argument says
                whether the cache has grown.
        """
        with self.lock:
            if self._on_change is not None:
                raise ConfigError("this cache has a PagePool already")
            for space in set(self.spaces):
                space.start_pooling()
            self._on_change, self._holding_freed = on_change, dict.fromkeys(self._optional)

    def make_usable(self, space: PageSpace, pages: range) -> None:
        """Let pages be leased and allocated, after a grow or after a shrink that was undone."""
        with self.lock:
            space.set_usable(pages, True)
            if self._on_change is not None:
                self._on_change(True)

    def note_freed(self, space: PageSpace, pages: Ints) -> None:
        """Note that a pool has freed these pages, so that only leases now keep them from reuse."""
        self._holding_freed.update(dict.fromkeys(self._optional_by_page[space].of(pages)))

    def reclaim_freed(self) -> None:
        """Ask the holders of optional leases on freed pages to stop, each on its own loop."""
        with self.lock:
            self._ask_soon(self._holding_freed)
            self._holding_freed.clear()

    def reclaim_freed_now(self) -> None:
        """Do as `reclaim_freed` does, but ask the holders on the caller's loop before returning."""
        here = asyncio.get_running_loop()
        with self.lock:
            holders = [self._optional[lease] for lease in self._holding_freed]
            self._ask_soon(one for one in self._holding_freed if self._optional[one][0] is not here)
            self._holding_freed.clear()
        for loop, give_way in holders:
            if loop is here:
                give_way()

    def reclaim(self, space: PageSpace, pages: Ints) -> None:
        """Ask the holders of optional leases on any of these pages to stop."""
        with self.lock:
            self._ask_soon(self._optional_by_page[space].of(pages))

    def _make_optional(self, lease: Lease, give_way: Callable[[], None]) -> None:
        self._optional[lease] = asyncio.get_running_loop(), give_way
        for space, pages in zip(self.spaces, lease.tables, strict=False):
            self._optional_by_page[space].add(lease, pages)
            if space.has_freed(pages):
                self._holding_freed[lease] = None
        if self._on_change is not None:
            self._on_change(False)

    def _end(self, lease: Lease) -> None:
        while lease.taken:
            last = lease.taken - 1
            waiters = self.spaces[last].release(lease.tables[last], writes=lease.writes)
            lease.taken = last
            for tell, count in waiters:
                tell(count)
        if self._optional.pop(lease, None):
            self._holding_freed.pop(lease, None)
            for watchers in self._optional_by_page.values():
                watchers.discard(lease)
        if self._on_change is not None:
            self._on_change(False)
        self._leases.discard(lease)

    def _ask_soon(self, leases: Iterable[Lease]) -> None:
        by_loop = defaultdict(list)
        for lease in leases:
            by_loop[self._optional[lease][0]].append(lease)
        for loop, its in by_loop.items():
            call_soon(loop, partial(self._ask, its, 0))

    def _ask(self, leases: list[Lease], start: int) -> None:
        if (stop := start + _ASKED_AT_ONCE) < len(leases):
            asyncio.get_running_loop().call_soon(self._ask, leases, stop)
        for lease in leases[start:stop]:
            if holder := self._optional.get(lease):  # it may have been released meanwhile
                holder[1]()
