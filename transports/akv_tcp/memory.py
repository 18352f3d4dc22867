"""Checking ranges of memory, and handing them to vectored calls without a copy."""

import ctypes
import os
from bisect import bisect_left, bisect_right
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from akv.backends import Region, Spans

Int64s = NDArray[np.int64]
Views = list[Any]  # arrays of bytes, which NumPy declares to be buffers only from Python 3.12

_IOV_MAX = os.sysconf("SC_IOV_MAX")
_CALL_BYTES = 8 << 20  # a call may hold the socket's lock throughout, and `shutdown` waits for it


class Cover:
    """Trusted intervals, against which a peer's ranges are checked."""

    def __init__(self, spans: Spans, *, join: bool) -> None:
        """With `join`, a range may run on from one interval into another that touches it."""
        order = np.argsort(spans.starts, kind="stable")
        starts = spans.starts[order]
        ends = np.maximum.accumulate(starts + spans.lengths[order])
        if join and len(starts):
            gaps = starts[1:] > ends[:-1]
            starts, ends = starts[np.append(True, gaps)], ends[np.append(gaps, True)]
        self._starts, self._ends = starts, ends

    def holds(self, starts: Int64s, lengths: Int64s) -> bool:
        index = np.searchsorted(self._starts, starts, "right") - 1
        if index.min() < 0 or lengths.min() <= 0:
            return False
        # No start is negative now, so this cannot overflow as `starts + lengths` could.
        return bool((lengths <= self._ends[index] - starts).all())


class Memory:
    """The registered regions."""

    def __init__(self, regions: list[Region]) -> None:
        self.cover = Cover(Spans(*np.array(regions, np.int64).reshape(-1, 2).T), join=False)
        # One view over the regions and the gaps between them makes each range a single slice.
        self._base = min((region.address for region in regions), default=0)
        end = max((region.address + region.length for region in regions), default=0)
        extent = (ctypes.c_char * (end - self._base)).from_address(self._base)
        # Not a memoryview: the collector tracks its slices, and so many set off full collections.
        self._view = np.frombuffer(memoryview(extent), np.uint8)

    def move(self, starts: Int64s, lengths: Int64s, call: Callable[[Views], int]) -> None:
        """Pass ranges that `cover` holds to `call`, which says how many bytes it has moved."""
        view, ends = self._view, np.cumsum(lengths)
        lows = starts - self._base
        highs = lows + lengths
        moved, total = 0, int(ends[-1])
        while moved < total:
            limit = min(moved + _CALL_BYTES, total)
            first = bisect_right(ends, moved)
            stop = min(bisect_left(ends, limit) + 1, first + _IOV_MAX)
            low, high = lows[first:stop].tolist(), highs[first:stop].tolist()
            low[0] = high[0] - (int(ends[first]) - moved)
            high[-1] -= max(int(ends[stop - 1]) - limit, 0)
            moved += call([view[a:b] for a, b in zip(low, high, strict=True)])
