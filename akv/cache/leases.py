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

_ASKED_AT_ONCE = 32  # holders that give way in one turn of their loop


@dataclass(eq=False)
class Lease:
    tables: Tables  # with no `NO_PAGE` and no page twice, and so no longer positional
    writes: bool
    taken: int = 0  # how many of those tables are counted in their spaces now


class LeaseTable:
    """Counts leases on the pages of one cache. Reads are shared, and a write is exclusive.

    The lease table belongs to the cache and not to a runtime, so a lease that a runtime could not
    release outlives it. Any thread may call it.

    Args:
        spaces: The space of each group.

    Attributes:
        lock: Guards the spaces, and all who wait for their pages. It is never held for a wait.
    """

    def __init__(self, spaces: Sequence[PageSpace]) -> None:
        self.spaces = spaces
        self.lock = PageLock()
        self._leases: set[Lease] = set()
        self._pool: Callable[[bool], None] | None = None
        self._optional: dict[Lease, tuple[asyncio.AbstractEventLoop, Callable[[], None]]] = {}
        self._optional_pages = {space: Watchers[Lease]() for space in spaces}
        self._withholding: dict[Lease, None] = {}  # optional ones with a page that has been freed

    def lease(
        self, tables: Tables, *, writes: bool, give_way: Callable[[], None] | None = None
    ) -> Lease:
        """Lease all pages of `tables` or none of them. Pages to be written must be distinct.

        Args:
            give_way: Makes the lease optional. It is called on the caller's loop, to ask the holder
                to stop, when somebody waits for the pages.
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
        """After a `MemoryError`, call it again. It goes on from where it was."""
        with self.lock:
            if lease not in self._leases:
                raise RuntimeError("released a lease that is not held")
            self._end(lease)

    def count(self) -> int:
        """How many pages have a lease."""
        with self.lock:
            return sum(space.leased for space in set(self.spaces))

    def serve_pool(self, on_change: Callable[[bool], None]) -> None:
        """Keep track of free pages from now on.

        Args:
            on_change: Is called under the lock when pages may have become free, with whether the
                cache has grown.
        """
        with self.lock:
            if self._pool is not None:
                raise ConfigError("this cache has a PagePool already")
            for space in set(self.spaces):
                space.start_pooling()
            self._pool, self._withholding = on_change, dict.fromkeys(self._optional)

    def resume_lending(self, space: PageSpace, pages: range) -> None:
        with self.lock:
            space.set_usable(pages, True)
            if self._pool is not None:
                self._pool(True)

    def note_freed(self, space: PageSpace, pages: Ints) -> None:
        """The pages' request is over, so only their leases keep them from the next."""
        self._withholding.update(dict.fromkeys(self._optional_pages[space].of(pages)))

    def press(self) -> None:
        """Somebody lacks pages, so optional work that keeps freed ones from them should stop."""
        with self.lock:
            self._ask_soon(self._withholding)
            self._withholding.clear()

    def press_now(self) -> None:
        """As `press`, but the holders on the caller's loop have been asked when it returns."""
        here = asyncio.get_running_loop()
        with self.lock:
            holders = [self._optional[lease] for lease in self._withholding]
            self._ask_soon(one for one in self._withholding if self._optional[one][0] is not here)
            self._withholding.clear()
        for loop, give_way in holders:
            if loop is here:
                give_way()

    def press_for(self, space: PageSpace, pages: Ints) -> None:
        """Have the optional work that has any of these pages stop."""
        with self.lock:
            self._ask_soon(self._optional_pages[space].of(pages))

    def _make_optional(self, lease: Lease, give_way: Callable[[], None]) -> None:
        self._optional[lease] = asyncio.get_running_loop(), give_way
        for space, pages in zip(self.spaces, lease.tables, strict=False):
            self._optional_pages[space].add(lease, pages)
            if space.has_freed(pages):
                self._withholding[lease] = None
        if self._pool is not None:
            self._pool(False)

    def _end(self, lease: Lease) -> None:
        while lease.taken:
            last = lease.taken - 1
            waiters = self.spaces[last].release(lease.tables[last], writes=lease.writes)
            lease.taken = last
            for tell, count in waiters:
                tell(count)
        if self._optional.pop(lease, None):
            self._withholding.pop(lease, None)
            for watchers in self._optional_pages.values():
                watchers.discard(lease)
        if self._pool is not None:
            self._pool(False)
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
