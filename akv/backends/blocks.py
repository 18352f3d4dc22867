"""How a copy is described: the same offsets in each of several buffers."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int64]


class Block(NamedTuple):
    """Fragments of `width` bytes, at each of `offsets` from each of the addresses `bases`.

    The fragments of the first base come first, then those of the second, and so on. A block is
    never empty, and its arrays never change. No offset is negative. Each base lies in the same
    allocation as all its fragments.
    """

    bases: Ints
    offsets: Ints
    width: int

    @classmethod
    def at(cls, address: int, size: int) -> "Block":
        """Describe one contiguous range."""
        return cls(np.array([address]), _ZERO, size)

    @property
    def size(self) -> int:
        return len(self.bases) * len(self.offsets) * self.width

    def starts(self) -> Ints:
        """List the address of every fragment."""
        return (self.bases[:, None] + self.offsets).ravel()

    def packed_at(self, address: int) -> "Block":
        """Describe where the same fragments lie when they are packed end to end."""
        offsets = np.arange(len(self.offsets)) * self.width
        bases = address + np.arange(len(self.bases)) * (len(offsets) * self.width)
        return Block(bases, offsets, self.width)


_ZERO = np.zeros(1, np.int64)


def merged(*sides: Block) -> tuple[list[Ints], Ints]:
    """List the ranges of blocks of one shape, joining fragments that are adjacent in all of them.

    Return the start of each range in each block, and the lengths. Only fragments of one base are
    joined, so a range never leaves its allocation.
    """
    bases, offsets, width = sides[0]
    if len(offsets) == 1:
        lengths = np.empty(len(bases), np.int64)
        lengths[:] = width
        return [side.bases + side.offsets for side in sides], lengths
    is_head = np.ones(len(offsets) + 1, np.bool_)
    is_head[1:-1] = False
    for side in sides:
        is_head[1:-1] |= side.offsets[1:] - side.offsets[:-1] != width
    edges = is_head.nonzero()[0]
    lengths = np.empty((len(bases), len(edges) - 1), np.int64)
    lengths[:] = (edges[1:] - edges[:-1]) * width
    starts = [(side.bases[:, None] + side.offsets[edges[:-1]]).ravel() for side in sides]
    return starts, lengths.ravel()
