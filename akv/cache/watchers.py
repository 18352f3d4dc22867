"""An index from pages to whoever watches them, so that a change need not ask every watcher."""

from collections import Counter
from collections.abc import Hashable
from typing import Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

from akv.cache.layout import Ints, run_starts

_T = TypeVar("_T", bound=Hashable)
_Masks = tuple[Ints, NDArray[np.uint64]]
"""Buckets of 64 page numbers in rising order, and a bit mask of the watched pages in each."""

_MOST_FILED = 4096  # the most buckets to index for one table: more would hold the loop up


class Watchers(Generic[_T]):
    """Indexes each watcher by the buckets of 64 page numbers that its pages fall in.

    The few tables that are too large to index are kept whole, and are searched at each query.
    """

    def __init__(self) -> None:
        self._filed: dict[int, dict[_T, int]] = {}  # each watcher's mask, by bucket
        self._buckets: dict[_T, list[int]] = {}
        self._whole: dict[_T, list[_Masks]] = {}

    def __bool__(self) -> bool:
        return bool(self._buckets or self._whole)

    def add(self, watcher: _T, pages: Ints) -> None:
        """Watch these pages too."""
        if not len(pages):
            return
        buckets, masks = _masks_of(pages)
        if len(buckets) > _MOST_FILED:
            self._whole.setdefault(watcher, []).append((buckets, masks))
            return
        self._buckets.setdefault(watcher, []).extend(listed := buckets.tolist())
        for bucket, mask in zip(listed, masks.tolist(), strict=True):
            watching = self._filed.setdefault(bucket, {})
            watching[watcher] = watching.get(watcher, 0) | mask

    def discard(self, watcher: _T) -> None:
        self._whole.pop(watcher, None)
        for bucket in self._buckets.pop(watcher, ()):
            if (watching := self._filed.get(bucket)) is not None:
                watching.pop(watcher, None)
                if not watching:
                    del self._filed[bucket]

    def of(self, pages: Ints) -> Counter[_T]:
        """Count how many of `pages` each watcher has, leaving out those that have none."""
        found = Counter[_T]()
        if not self or not len(pages):
            return found
        buckets, asked = _masks_of(pages)
        for bucket, bits in zip(buckets.tolist(), asked.tolist(), strict=True):
            for watcher, mask in self._filed.get(bucket, {}).items():
                if mask & bits:
                    found[watcher] += (mask & bits).bit_count()
        for watcher, tables in self._whole.items():
            for its, masks in tables:
                at = its[:-1].searchsorted(buckets)
                if count := int(np.bitwise_count(masks[at] & asked)[its[at] == buckets].sum()):
                    found[watcher] += count
        return found


def _masks_of(pages: Ints) -> _Masks:
    ordered = pages if (pages[1:] >= pages[:-1]).all() else np.sort(pages)
    buckets, bits = ordered >> 6, np.uint64(1) << (ordered & 63).view(np.uint64)
    starts = run_starts(buckets)
    return buckets[starts], np.bitwise_or.reduceat(bits, starts)
