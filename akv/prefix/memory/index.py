"""Which page of a memory tier has which name, which pages are in use, and which go first."""

from collections import OrderedDict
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
        np.add.at(self._pins, pages, 1)  # a peer's query may name a page twice

    def unpin(self, pages: Ints) -> None:
        """Take a pin from each of these pages, and mark them as used in this order."""
        np.subtract.at(self._pins, pages, 1)
        left = dict(zip(pages.tolist(), self._pins[pages].tolist(), strict=True))
        for page, pins in left.items():  # a page that is listed twice must be freed only once
            if page in self._order:
                self._order.move_to_end(page)
            elif not pins:
                self._free.append(page)

    def add(self, group: int, names: Sequence[bytes], pages: Ints) -> list[bytes]:
        """Name pinned pages that have been filled, and return the names that are new."""
        named, added = self.named[group], []
        for name, page in zip(names, pages.tolist(), strict=True):
            if name not in named:
                self._order[page] = group, name
                named[name] = page
                added.append(name)
        return added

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
        victims, in_use = dict[int, list[bytes]](), []
        for page, (group, name) in self._order.items():
            if count <= 0:
                break
            if self._pins[page]:
                in_use.append(page)
            else:
                victims.setdefault(group, []).append(name)
                count -= 1
        for page in in_use:  # so that the next eviction need not pass over them again
            self._order.move_to_end(page)
        for group, names in victims.items():
            self._on_evicted(group, self.remove(group, names))
