"""Leases: who may touch which pages."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from akv.cache.layout import Ints
from akv.errors import PageBusyError

_WRITING = -1


@dataclass(eq=False)
class Lease:
    pages: Ints
    writes: bool


class Lender:
    """Counts leases on the pages of one cache. Reads are shared, and a write is exclusive.

    The lender belongs to the cache and not to a runtime, so a lease that a runtime could not
    release outlives it.
    """

    def __init__(self, pages: int) -> None:
        self._readers = np.zeros(pages, np.int32)
        self._leases: set[Lease] = set()
        self.on_release: Callable[[], None] | None = None

    def lease(self, pages: Ints, *, writes: bool) -> Lease:
        """Lease all of `pages` or none of them. Pages to be written must be distinct."""
        readers = self._readers[pages]
        busy = readers != 0 if writes else readers == _WRITING
        if busy.any():
            at = busy.argmax()
            use = "written by a receive" if readers[at] == _WRITING else "read by a send"
            raise PageBusyError(
                f"page {pages[at]} is already being {use}: "
                "wait for that transfer's release, or use other pages"
            )
        if writes:
            self._readers[pages] = _WRITING
        else:
            # Assignment counts a page that is listed twice once, here and on release alike.
            self._readers[pages] = readers + 1
        lease = Lease(pages, writes)
        self._leases.add(lease)
        return lease

    def release(self, lease: Lease) -> None:
        if lease not in self._leases:
            raise RuntimeError("released a lease that is not held")
        self._leases.remove(lease)
        if lease.writes:
            self._readers[lease.pages] = 0
        else:
            self._readers[lease.pages] -= 1
        if self.on_release is not None:
            self.on_release()

    def leased(self) -> NDArray[np.bool_]:
        """For each page, whether it has a lease."""
        return np.not_equal(self._readers, 0)
