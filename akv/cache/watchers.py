"""Finding who cares about some pages, without asking everyone who cares about any."""

from collections import Counter
from collections.abc import Hashable
from typing import Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

from akv.cache.layout import Ints, run_starts

_T = TypeVar("_T", bound=Hashable)
_Masks = tuple[Ints, NDArray[np.uint64]]
"""Blocks of 64 page numbers in rising order, and a bit mask of the pages in each."""

_MOST_FILED = 4096  # blocks of one table: filing more would hold the loop up


class Watchers(Generic[_T]):
    """Each watcher is filed under the blocks of its pages. The few huge tables are kept whole."""

    def __init__(self) -> None:
        self._filed: dict[int, dict[_T, int]] = {}  # masks, by block
        self._blocks: dict[_T, list[int]] = {}
        self._whole: dict[_T, list[_Masks]] = {}

    def __bool__(self) -> bool:
        return bool(self._blocks or self._whole)

    def add(self, watcher: _T, pages: Ints) -> None:
        """Watch these pages too."""
        if not len(pages):
            return
        blocks, masks = _masks_of(pages)
        if len(blocks) > _MOST_FILED:
            self._whole.setdefault(watcher, []).append((blocks, masks))
            return
        self._blocks.setdefault(watcher, []).extend(listed := blocks.tolist())
        for block, mask in zip(listed, masks.tolist(), strict=True):
            watching = self._filed.setdefault(block, {})
            watching[watcher] = watching.get(watcher, 0) | mask

    def discard(self, watcher: _T) -> None:
        self._whole.pop(watcher, None)
        for block in self._blocks.pop(watcher, ()):
            if (watching := self._filed.get(block)) is not None:
                watching.pop(watcher, None)
                if not watching:
                    del self._filed[block]

    def of(self, pages: Ints) -> Counter[_T]:
        """Count how many of `pages` each watcher has, leaving out those that have none."""
        found = Counter[_T]()
        if not self or not len(pages):
            return found
        blocks, asked = _masks_of(pages)
        for block, bits in zip(blocks.tolist(), asked.tolist(), strict=True):
            for watcher, mask in self._filed.get(block, {}).items():
                if mask & bits:
                    found[watcher] += (mask & bits).bit_count()
        for watcher, tables in self._whole.items():
            for its, masks in tables:
                at = its[:-1].searchsorted(blocks)
                if count := int(np.bitwise_count(masks[at] & asked)[its[at] == blocks].sum()):
                    found[watcher] += count
        return found


def _masks_of(pages: Ints) -> _Masks:
    ordered = pages if (pages[1:] >= pages[:-1]).all() else np.sort(pages)
    blocks, bits = ordered >> 6, np.uint64(1) << (ordered & 63).view(np.uint64)
    starts = run_starts(blocks)
    return blocks[starts], np.bitwise_or.reduceat(bits, starts)
