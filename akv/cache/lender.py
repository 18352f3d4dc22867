"""Leases: who may touch which pages."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import anyio
import numpy as np
from numpy.typing import NDArray

from akv.cache.layout import Ints, Tables, bounds, present
from akv.errors import ConfigError, PageBusyError, PageError
from akv.ticket import is_count

_WRITING = -1
_ONE = np.array(1, np.int32)  # NumPy would convert a plain number for each call


MAX_DOMAIN = 255


def check_domain(domain: object, others: str = "") -> None:
    if not is_count(domain) or domain > MAX_DOMAIN:  # type: ignore[operator]
        raise ConfigError(
            f"domain must be {others}an integer from 0 to {MAX_DOMAIN}, not {domain!r}"
        )


class Space:
    """The page numbers of one group, or of several that share them."""

    def __init__(self, label: str, domains: NDArray[np.uint8], *, usable: bool) -> None:
        self.label = label  # for messages
        self.domains = domains
        self.usable = np.full(len(domains), usable)  # mapped, registered, and not being shrunk
        self.allocated = np.zeros(len(domains), np.bool_)  # by a `PagePool`
        self.freed = np.zeros(len(domains), np.uint32)  # how often: it tells owners apart
        self.readers = np.zeros(len(domains), np.int32)

    def available(self) -> NDArray[np.bool_]:
        return np.where(self.readers, False, self.usable & ~self.allocated)


@dataclass(eq=False)
class Lease:
    tables: Tables  # with no `NO_PAGE`, and so no longer positional
    writes: bool
    give_way: Callable[[], None] | None = None  # asks a holder whose work is optional to stop


class Lender:
    """Counts leases on the pages of one cache. Reads are shared, and a write is exclusive.

    The lender belongs to the cache and not to a runtime, so a lease that a runtime could not
    release outlives it.

    Args:
        spaces: The space of each group.
    """

    def __init__(self, spaces: Sequence[Space]) -> None:
        self.spaces = spaces
        self.pooled = False  # only a `PagePool` says which pages have been freed
        self._leases: set[Lease] = set()
        self._changed: anyio.Event | None = None

    def lease(self, tables: Tables, *, writes: bool) -> Lease:
        """Lease all pages of `tables` or none of them. Pages to be written must be distinct."""
        lease = Lease(tuple(map(present, tables)), writes)
        for space, pages in zip(self.spaces, lease.tables, strict=False):
            _check_free(space, pages, writes=writes)
        for space, pages in zip(self.spaces, lease.tables, strict=False):
            # Assignment counts a page that is listed twice once, here and on release alike.
            space.readers[pages] = _WRITING if writes else space.readers[pages] + _ONE
        self._leases.add(lease)
        return lease

    def release(self, lease: Lease) -> None:
        if lease not in self._leases:
            raise RuntimeError("released a lease that is not held")
        self._leases.remove(lease)
        for space, pages in zip(self.spaces, lease.tables, strict=False):
            space.readers[pages] = 0 if lease.writes else space.readers[pages] - _ONE
        self.notify()

    def count(self) -> int:
        """How many pages have a lease."""
        return sum(int(np.count_nonzero(space.readers)) for space in set(self.spaces))

    def notify(self) -> None:
        """Some page may have become available."""
        if self._changed is not None:
            self._changed.set()
            self._changed = None

    async def until(self, condition: Callable[[], object]) -> None:
        while not condition():
            changed = self._changed = self._changed or anyio.Event()
            self.press()
            await changed.wait()

    def press(self) -> None:
        """Someone lacks pages, so optional work that keeps some from them should stop."""
        for lease in list(self._leases):
            if lease.give_way is not None and self._withholds(lease):
                lease.give_way()

    def _withholds(self, lease: Lease) -> bool:
        """Whether it has a page that its request has freed, or that a shrink waits for."""
        pairs = zip(self.spaces, lease.tables, strict=False)
        return not all(
            space.usable[pages].all() and (not self.pooled or space.allocated[pages].all())
            for space, pages in pairs
        )


def _check_free(space: Space, pages: Ints, *, writes: bool) -> None:
    if 0 in (usable := space.usable[pages]).tobytes():
        raise PageError(
            f"page {pages[usable.argmin()]}{space.label} is not mapped, or is being shrunk away"
        )
    readers = space.readers[pages]
    if readers.tobytes() == bytes(readers.nbytes):  # nobody has any of them
        return
    if writes or bounds(readers)[0] == _WRITING:
        at = np.flatnonzero(readers if writes else readers == _WRITING)[0]
        use = (
            "written by a receive or a fetch"
            if readers[at] == _WRITING
            else "read by a send or a publish"
        )
        raise PageBusyError(
            f"page {pages[at]}{space.label} is already being {use}: "
            "wait for that transfer's release, or use other pages"
        )
