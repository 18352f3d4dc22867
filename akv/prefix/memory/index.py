"""Which page of a memory tier has which name, which pages are in use, and which go first."""

from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Sequence
from itertools import islice, repeat

import numpy as np

from akv.cache.layout import NO_PAGE, Ints

OnEvicted = Callable[[int, list[bytes]], None]
"""Is told a group's number, and the names that it has lost."""


class PageIndex:
    """The pages of one `TierShare`. Only the loop calls it.

    A page is reused only when it has neither a name nor a pin. Whatever reads or writes a page pins
    it first. So eviction passes over it, and removing it takes only its name.
    """

    def __init__(self, pages: int, groups: Iterable[int], on_evicted: OnEvicted) -> None:
        self.named = {group: dict[bytes, int]() for group in groups}
        self._on_evicted = on_evicted
        self._order = OrderedDict[int, tuple[int, bytes]]()  # the least recently used first
        self._pins = np.zeros(pages, np.int32)
        self._free: list[int] = []
        self._fresh = iter(range(pages))  # those that have never been used

    def find(self, group: int, names: Sequence[bytes]) -> Ints:
        """Return the page of each name, or `NO_PAGE`."""
        return np.fromiter(map(self.named[group].get, names, repeat(NO_PAGE)), np.int64, len(names))

    def take(self, count: int) -> Ints:
        """Pin pages that have no name, and return them in rising order. There may be too few."""
        if (lacking := count - len(self._free)) > 0:
            self._free += islice(self._fresh, lacking)
            self._evict(count - len(self._free))
        rest = max(0, len(self._free) - count)
        pages = np.array(sorted(self._free[rest:]), np.int64)
        del self._free[rest:]
        self.pin(pages)
        return pages

    def pin(self, pages: Ints) -> None:
        self._pins[pages] += 1

    def unpin(self, pages: Ints) -> None:
        self._pins[pages] -= 1
        unpinned = pages[self._pins[pages] == 0].tolist()
        self._free += [page for page in unpinned if page not in self._order]

    def add(self, group: int, names: Sequence[bytes], pages: Ints) -> list[bytes]:
        """Name pinned pages that have been filled, and return the names that are new."""
        named, added = self.named[group], []
        for name, page in zip(names, pages.tolist(), strict=True):
            if name not in named:
                self._order[page] = group, name
                named[name] = page
                added.append(name)
        return added

    def touch(self, pages: Ints) -> None:
        """Mark pages as used, in this order."""
        order = self._order
        deque(map(order.move_to_end, filter(order.__contains__, pages.tolist())), 0)

    def remove(self, group: int, names: Iterable[bytes]) -> list[bytes]:
        """Take these names from their pages, and return those that had one."""
        named, removed = self.named[group], []
        for name in names:
            if (page := named.pop(name, None)) is not None:
                del self._order[page]
                removed.append(name)
                if not self._pins[page]:
                    self._free.append(page)
        return removed

    def _evict(self, count: int) -> None:
        victims: dict[int, list[bytes]] = {}
        unpinned = (owner for page, owner in self._order.items() if not self._pins[page])
        for group, name in islice(unpinned, count):
            victims.setdefault(group, []).append(name)
        for group, names in victims.items():
            self._on_evicted(group, self.remove(group, names))
