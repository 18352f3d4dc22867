"""Memory to register, and writes whose result is known to the byte."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from akv.backends import Block, Region

POISON = 0xEE  # fills a destination
CHANGED = 0xFD  # fills a source that may no longer be read

SMALL = 1 << 20
LARGE = 8 << 20  # three regions of this size overflow a socket's buffers

_REGIONS = 3
_GAP = 4096
_PATTERN = np.random.default_rng(0).integers(0, 200, 65521, np.uint8)  # a prime, so shifts show


class ArenaWrite(NamedTuple):
    """A write between two arenas of the same size. Its blocks' bases are offsets into them."""

    sources: list[Block]
    destinations: list[Block]

    def split(self, parts: int) -> list["ArenaWrite"]:
        return [
            ArenaWrite(
                *([b._replace(offsets=b.offsets[part::parts]) for b in side] for side in self)
            )
            for part in range(parts)
        ]


def placed(blocks: list[Block], address: int) -> list[Block]:
    """Return one side of a write, for the arena at `address`."""
    return [block._replace(bases=block.bases + address) for block in blocks]


class Arena:
    """Memory for a test: regions of `size` bytes, with unregistered gaps that must not change."""

    def __init__(self, size: int, *, source: bool) -> None:
        self._size = size
        self._offsets = _GAP + np.arange(_REGIONS, dtype=np.int64) * (size + _GAP)
        total = _GAP + _REGIONS * (size + _GAP)
        self.bytes = np.resize(_PATTERN, total) if source else np.full(total, POISON, np.uint8)
        self.base: int = self.bytes.ctypes.data
        self.regions = [Region(self.base + int(offset), size) for offset in self._offsets[::-1]]

    def whole(self) -> ArenaWrite:
        """Describe a write of every region in full, each into a different region."""
        sides = np.roll(self._offsets, 1), self._offsets
        return ArenaWrite(*([Block(bases, np.zeros(1, np.int64), self._size)] for bases in sides))

    def scattered(self, count: int) -> ArenaWrite:
        """Describe a write of three blocks of odd widths, each with `count` offsets.

        No two fragments overlap.
        """
        random, cell = np.random.default_rng(count), self._size // (3 * count) - 1 | 1
        sides = []
        for _ in range(2):
            cells = random.permutation(3 * count).reshape(3, count) * cell
            cells[2].sort()  # so that some fragments are adjacent, on one side or on both
            bases = random.permutation(self._offsets)
            sides.append(
                [
                    Block(bases, starts + random.integers(0, cell - width + 1, count), width)
                    for starts, width in zip(cells, (1, cell // 2 | 1, cell), strict=True)
                ]
            )
        return ArenaWrite(*sides)

    def after(self, *writes: ArenaWrite) -> NDArray[np.uint8]:
        """Return what a poisoned arena holds once `writes` from this one have landed."""
        expected = np.full_like(self.bytes, POISON)
        for ours, theirs in (pair for write in writes for pair in zip(*write, strict=True)):
            for source, destination in zip(ours.starts(), theirs.starts(), strict=True):
                expected[destination:][: ours.width] = self.bytes[source:][: ours.width]
        return expected

    def touched(self) -> bool:
        """Whether a write of `whole()` has started to land."""
        return bool((self.bytes[::4096] != POISON).any())

    def check(self, expected: NDArray[np.uint8] | int, complaint: str) -> None:
        __tracebackhide__ = True
        if (wrong := self.bytes != expected).any():
            first = int(wrong.argmax())
            wanted = expected if isinstance(expected, int) else expected[first]
            raise AssertionError(
                f"{complaint}: {np.count_nonzero(wrong)} bytes are wrong. The first, at offset "
                f"{first}, is {self.bytes[first]:#x} and not {wanted:#x} (poison is {POISON:#x})"
            )
