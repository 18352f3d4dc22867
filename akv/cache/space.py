"""The state of each page number: whether it has memory, an owner and leases."""

from collections.abc import Callable, Iterable

import numpy as np
from numpy.typing import NDArray

from akv.cache.free import FreePages
from akv.cache.layout import Ints, bounds
from akv.cache.watchers import Watchers
from akv.errors import ConfigError, PageBusyError, PageError
from akv.ticket import is_count

MAX_DOMAIN = 255

_WRITING = -1
_ONE = np.array(1, np.int32)  # NumPy would convert a plain number for each call


def check_domain(domain: object, others: str = "") -> None:
    if not is_count(domain) or domain > MAX_DOMAIN:  # type: ignore[operator]
        raise ConfigError(
            f"domain must be {others}an integer from 0 to {MAX_DOMAIN}, not {domain!r}"
        )


class PageSpace:
    """The state of the page numbers of one group, or of several groups that share them.

    Callers hold the cache's lock, and list no page twice. Each method allocates what it needs
    before it alters anything, so a method that runs out of memory has no effect.

    Attributes:
        label: The words that name the group in an error.
        usable: Whether each page is mapped, is registered and is not being shrunk away.
        allocated: Whether a `PagePool` has given each page to a request.
        readers: How many read leases each page has, or `_WRITING` if it has a write lease.
        leased: How many pages have a lease.
        free: The pages that are usable, not allocated and not leased. It is empty without a pool.
        on_release: Callbacks that are told how many of their pages have just lost their last lease.
    """

    def __init__(self, label: str, domains: NDArray[np.uint8], *, usable: bool) -> None:
        self.label = label
        self.size = len(domains)
        self.domains = domains
        self.usable = np.full(self.size, usable)
        self.usable_by_domain = _by_domain(domains if usable else domains[:0])
        self._unusable = 0 if usable else self.size
        self.allocated = np.zeros(self.size, np.bool_)
        self.readers = np.zeros(self.size, np.int32)
        self.leased = 0
        self.free = FreePages(domains)
        self.on_release = Watchers[Callable[[int], None]]()
        self._pooled = False

    def start_pooling(self) -> None:
        self.free.mark(np.flatnonzero(self.usable & (self.readers == 0)), free=True)
        self._pooled = True

    def set_usable(self, pages: range, usable: bool) -> None:
        """Make pages usable or unusable. None of them may be so already, or be allocated."""
        where = slice(pages.start, pages.stop)
        counts = _by_domain(self.domains[where])
        if self._pooled:
            self.free.mark(pages.start + np.flatnonzero(self.readers[where] == 0), free=usable)
        self.usable[where] = usable
        self.usable_by_domain += counts if usable else -counts
        self._unusable += -len(pages) if usable else len(pages)

    def set_allocated(self, pages: Ints, allocated: bool) -> Callable[[], None]:
        """Allocate free pages, or free allocated ones. Return a function that undoes this."""
        unmark = self.free.mark(pages[self.readers[pages] == 0], free=not allocated)
        self.allocated[pages] = allocated

        def undo() -> None:
            unmark()
            self.allocated[pages] = not allocated

        return undo

    def check_leasable(self, pages: Ints, *, writes: bool) -> None:
        if self._unusable and 0 in (usable := self.usable[pages]).tobytes():
            raise PageError(
                f"page {pages[usable.argmin()]}{self.label} is not mapped, or is being shrunk away"
            )
        readers = self.readers[pages]
        if not np.count_nonzero(readers):
            return
        if writes or bounds(readers)[0] == _WRITING:
            at = np.flatnonzero(readers if writes else readers == _WRITING)[0]
            use = (
                "written by a receive or a fetch"
                if readers[at] == _WRITING
                else "read by a send or a publish"
            )
            raise PageBusyError(
                f"page {pages[at]}{self.label} is already being {use}: "
                "wait for that transfer's release, or use other pages"
            )

    def lease(self, pages: Ints, *, writes: bool) -> None:
        readers, shared = None if writes else self.readers[pages], 0
        if readers is not None:
            shared = int(np.count_nonzero(readers))
            readers += _ONE
        if self.has_freed(pages):
            self.free.mark(pages, free=False)
        self.readers[pages] = _WRITING if readers is None else readers
        self.leased += len(pages) - shared

    def release(self, pages: Ints, *, writes: bool) -> Iterable[tuple[Callable[[int], None], int]]:
        """End a lease. Return the `on_release` callbacks to call, each with its argument."""
        readers = None if writes else self.readers[pages] - _ONE
        idle = pages[readers == 0] if readers is not None and np.count_nonzero(readers) else pages
        watchers = self.on_release.of(idle).items() if self.on_release else ()
        if self.has_freed(idle):
            self.free.mark(idle[self.usable[idle] & ~self.allocated[idle]], free=True)
        self.readers[pages] = 0 if readers is None else readers
        self.leased -= len(idle)
        return watchers

    def has_freed(self, pages: Ints) -> bool:
        """Whether the cache has a pool, and any of these pages is not allocated in it."""
        return self._pooled and 0 in self.allocated[pages].tobytes()


def _by_domain(domains: NDArray[np.uint8]) -> Ints:
    return np.bincount(domains, minlength=MAX_DOMAIN + 1)
