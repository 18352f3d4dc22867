"""Memory to register, and writes whose result is known to the byte."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from akv.backends import Ranges, Region, Spans

POISON = 0xEE  # fills a destination
CHANGED = 0xFD  # fills a source that may no longer be read

SMALL = 1 << 20
LARGE = 8 << 20  # three regions of this size overflow a socket's buffers

_REGIONS = 3
_GAP = 4096
_PATTERN = np.random.default_rng(0).integers(0, 200, 65521, np.uint8)  # a prime, so shifts show


class Write(NamedTuple):
    """Ranges as offsets into two arenas of the same size."""

    sources: NDArray[np.int64]
    destinations: NDArray[np.int64]
    lengths: NDArray[np.int64]

    def ranges(self, source: int, destination: int) -> Ranges:
        return Ranges(self.sources + source, self.destinations + destination, self.lengths.copy())

    def spans(self, destination: int) -> Spans:
        """Cut each range in two, and reverse the order: a transport must accept both."""
        halves = self.lengths // 2
        starts = np.concatenate([self.destinations, self.destinations + halves]) + destination
        lengths = np.concatenate([halves, self.lengths - halves])
        return Spans(starts[lengths > 0][::-1], lengths[lengths > 0][::-1])

    def split(self, parts: int) -> list["Write"]:
        return [Write(*(column[part::parts] for column in self)) for part in range(parts)]


class Arena:
    """Regions of `size` bytes, between gaps that are not registered but are checked."""

    def __init__(self, size: int, *, source: bool) -> None:
        self._size = size
        self._offsets = _GAP + np.arange(_REGIONS, dtype=np.int64) * (size + _GAP)
        total = _GAP + _REGIONS * (size + _GAP)
        self.bytes = np.resize(_PATTERN, total) if source else np.full(total, POISON, np.uint8)
        self.base: int = self.bytes.ctypes.data
        self.regions = [Region(self.base + int(offset), size) for offset in self._offsets[::-1]]

    def whole(self) -> Write:
        """Every region in full, each into another."""
        return Write(np.roll(self._offsets, 1), self._offsets, np.full(_REGIONS, self._size))

    def scattered(self, count: int) -> Write:
        """Ranges of odd sizes at odd places, in no order, of which no two overlap."""
        random = np.random.default_rng(count)
        cells = -(-count // _REGIONS)
        cell = self._size // cells
        starts = (self._offsets[:, None] + np.arange(cells) * cell).ravel()
        lengths = random.integers(1, cell, count)
        lengths[0] = 1
        sources, destinations = (
            random.permutation(starts)[:count] + random.integers(0, cell - lengths + 1)
            for _ in range(2)
        )
        return Write(sources, destinations, lengths)

    def after(self, *writes: Write) -> NDArray[np.uint8]:
        """Return what a poisoned arena holds once `writes` from this one have landed."""
        expected = np.full_like(self.bytes, POISON)
        for write in writes:
            for source, destination, length in np.stack(write, 1).tolist():
                expected[destination : destination + length] = self.bytes[source : source + length]
        return expected

    def check(self, expected: NDArray[np.uint8] | int, complaint: str) -> None:
        __tracebackhide__ = True
        if (wrong := self.bytes != expected).any():
            first = int(wrong.argmax())
            wanted = expected if isinstance(expected, int) else expected[first]
            raise AssertionError(
                f"{complaint}: {np.count_nonzero(wrong)} bytes are wrong. The first, at offset "
                f"{first}, is {self.bytes[first]:#x} and not {wanted:#x} (poison is {POISON:#x})"
            )
