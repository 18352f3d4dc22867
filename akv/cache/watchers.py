"""Finding who cares about some pages, without asking everyone who cares about any."""

from collections import Counter
from collections.abc import Hashable
from typing import Generic, TypeVar

import numpy as np

from akv.cache.layout import Ints, run_starts

_T = TypeVar("_T", bound=Hashable)


class Watchers(Generic[_T]):
    """Each watcher's pages are kept as bit masks, one for each block of 64 page numbers."""

    def __init__(self) -> None:
        self._masks: dict[int, dict[_T, int]] = {}  # by block
        self._blocks: dict[_T, list[int]] = {}

    def __bool__(self) -> bool:
        return bool(self._blocks)

    def add(self, watcher: _T, pages: Ints) -> None:
        """Watch these pages too."""
        if masks := _masks_of(pages):
            self._blocks.setdefault(watcher, []).extend(masks)
        for block, mask in masks.items():
            watching = self._masks.setdefault(block, {})
            watching[watcher] = watching.get(watcher, 0) | mask

    def discard(self, watcher: _T) -> None:
        for block in self._blocks.pop(watcher, ()):
            if (watching := self._masks.get(block)) is not None:
                watching.pop(watcher, None)
                if not watching:
                    del self._masks[block]

    def of(self, pages: Ints) -> Counter[_T]:
        """Count how many of `pages` each watcher has, leaving out those that have none."""
        found = Counter[_T]()
        for block, asked in _masks_of(pages).items() if self._blocks else ():
            for watcher, mask in self._masks.get(block, {}).items():
                if mask & asked:
                    found[watcher] += (mask & asked).bit_count()
        return found


def _masks_of(pages: Ints) -> dict[int, int]:
    if not len(pages):
        return {}
    ordered = pages if (pages[1:] >= pages[:-1]).all() else np.sort(pages)
    blocks, bits = ordered >> 6, np.uint64(1) << (ordered & 63).view(np.uint64)
    starts = run_starts(blocks)
    masks = np.bitwise_or.reduceat(bits, starts)
    return dict(zip(blocks[starts].tolist(), masks.tolist(), strict=True))
