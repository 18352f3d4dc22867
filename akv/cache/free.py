"""An index of free pages, whose calls cost in proportion to the pages that they handle."""

from collections.abc import Callable
from functools import partial

import numpy as np
from numpy.typing import NDArray

from akv.cache.layout import Ints, run_starts

_BITS = 6
_CHILDREN = np.arange(1 << _BITS)

_Counts = list[Ints]
"""A tree, by level: the count of free pages in each 64 page numbers, each 4,096, and so on."""


class FreePages:
    """The set of pages that a pool could hand out, with a tree of counts for each domain.

    Wherever a call takes a `domain`, `None` stands for all domains.

    Args:
        domains: The domain of each page. It must not change while the page is free.
    """

    def __init__(self, domains: NDArray[np.uint8]) -> None:
        self._domains = domains
        self._free = np.zeros(len(domains), np.bool_)
        self._trees: dict[int | None, _Counts] = {}

    def count(self, domain: int | None = None) -> int:
        return int(self._trees[domain][-1][0]) if domain in self._trees else 0

    def lowest(self, count: int, domain: int | None = None) -> Ints:
        """Return the `count` lowest free page numbers. The caller checks that there are enough."""
        if not count:
            return np.empty(0, np.int64)
        nodes = np.zeros(1, np.int64)
        for level in reversed(self._trees[domain][:-1]):
            nodes = _children(nodes, len(level))
            nodes = nodes[level[nodes] > 0]
            nodes = nodes[: level[nodes].cumsum().searchsorted(count) + 1]
        pages = _children(nodes, len(self._free))
        pages = pages[self._free[pages]]
        return (pages if domain is None else pages[self._domains[pages] == domain])[:count]

    def mark(self, pages: Ints, *, free: bool) -> Callable[[], None]:
        """Mark distinct pages as free or as not free, skipping those that are so already.

        Return a function that undoes the change. A `MemoryError` leaves nothing half done, because
        this call allocates before it alters anything, and the undoing allocates nothing.
        """
        pages, steps = pages[self._free[pages] != free], []
        if len(pages):
            domains, whole = self._domains[pages], _tally(pages)
            found = np.bincount(domains).nonzero()[0].tolist()
            for domain in None, *found:
                mixed = domain is not None and len(found) > 1
                nodes, amounts = _tally(pages[domains == domain]) if mixed else whole
                for height, level in enumerate(self._tree(domain)):
                    steps.append((level, nodes >> _BITS * height, amounts))

        def turn(free: bool) -> None:
            self._free[pages] = free
            for step in steps:
                (np.add if free else np.subtract).at(*step)

        turn(free)
        return partial(turn, not free)

    def _tree(self, domain: int | None) -> _Counts:
        if domain not in self._trees:
            sizes = [len(self._free)]
            while len(sizes) == 1 or sizes[-1] > 1:
                sizes.append(-(-sizes[-1] >> _BITS))
            self._trees[domain] = [np.zeros(size, np.int64) for size in sizes[1:]]
        return self._trees[domain]


def _children(nodes: Ints, stop: int) -> Ints:
    children: Ints = ((nodes << _BITS)[:, None] + _CHILDREN).ravel()
    return children[: children.searchsorted(stop)]


def _tally(pages: Ints) -> tuple[Ints, Ints]:
    """Split pages into runs that share a leaf of the tree. Return each run's leaf and length."""
    nodes = pages >> _BITS
    starts = run_starts(nodes)
    return nodes[starts], np.append(starts[1:], len(nodes)) - starts
