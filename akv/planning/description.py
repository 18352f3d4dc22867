"""The description of one side of a copy, and how it is cut into chunks."""

import sys
from bisect import bisect_right
from collections.abc import Iterator

import numpy as np

from akv.backends.blocks import Block

NO_LAYER = sys.maxsize


class Copy:
    """One side of a copy: its blocks, in the order in which they travel.

    A *position* counts bytes in that order. Both sides of a transfer have blocks of the same
    shapes, so a position means the same to both, and a slot needs no table of contents.

    Args:
        blocks: Each block with the layer of each of its bases. Those layers must be in rising
            order.
    """

    def __init__(self, blocks: list[tuple[Block, list[int]]]) -> None:
        if len(blocks) > 1:  # the largest goes last, so that layers are completed as it travels
            blocks = sorted(blocks, key=lambda each: each[0].size)
        self.blocks: list[Block] = []
        self._layers: list[list[int]] = []
        self._starts, self.size = [0], 0
        for block, layers in blocks:
            self.size += block.size
            self.blocks.append(block)
            self._layers.append(layers)
            self._starts.append(self.size)

    def cut(self, start: int, limit: int) -> int:
        """Return the position at which a chunk of at most `limit` bytes from `start` should stop.

        The chunk stops between two bases if it can, and failing that between two fragments.
        """
        if (stop := start + limit) >= self.size:
            return self.size
        number = bisect_right(self._starts, stop) - 1
        _, offsets, width = self.blocks[number]
        inside = stop - self._starts[number]
        for unit in len(offsets) * width, width:
            if stop - inside % unit > start:
                return stop - inside % unit
        return stop

    def reach(self, start: int, ranges: int, sizes: list[int]) -> int:
        """Return how many bytes from `start` on fit in a number of `ranges`.

        Args:
            sizes: The average size of a range in each block, as `range_sizes` gives it.
        """
        position = start
        for number in range(bisect_right(self._starts, start) - 1, len(self.blocks)):
            left = self._starts[number + 1] - position
            if ranges * sizes[number] <= left:
                return position + ranges * sizes[number] - start
            position, ranges = position + left, ranges - left // sizes[number]
        return position - start

    def between(self, start: int, stop: int) -> list[Block]:
        """Describe the bytes from one position to another."""
        if stop - start == self.size:
            return self.blocks
        parts: list[Block] = []
        number = bisect_right(self._starts, start) - 1
        while (first := self._starts[number]) < stop:
            block = self.blocks[number]
            parts += _slice(block, max(start - first, 0), min(stop - first, block.size))
            number += 1
        return parts

    def packed(self, start: int, stop: int, address: int) -> list[tuple[Block, int]]:
        """Return the blocks of `between`, each with its address when packed from `address` on."""
        packing = []
        for block in self.between(start, stop):
            packing.append((block, address))
            address += block.size
        return packing

    def first_lacking(self, position: int) -> int:
        """Return the lowest layer that has bytes from `position` on, or `NO_LAYER`."""
        lacking = (
            layers[max(position - first, 0) * len(layers) // block.size]
            for block, layers, first in zip(self.blocks, self._layers, self._starts, strict=False)
            if position < first + block.size
        )
        return min(lacking, default=NO_LAYER)


def range_sizes(source: Copy, destination: Copy) -> list[int]:
    """For each block, the average size of a range that is contiguous on both sides."""
    sizes = []
    for (_, ours, width), (_, theirs, _) in zip(source.blocks, destination.blocks, strict=True):
        breaks = (ours[1:] - ours[:-1] != width) | (theirs[1:] - theirs[:-1] != width)
        sizes.append(len(ours) * width // (int(np.count_nonzero(breaks)) + 1))
    return sizes


def _slice(block: Block, start: int, stop: int) -> Iterator[Block]:
    """Yield blocks for the bytes `[start, stop)` of a block.

    The middle is one block of whole bases. Each end may add a block of whole fragments of one base,
    and a block for part of one fragment.
    """
    bases, offsets, width = block
    per_base = len(offsets) * width
    while start < stop:
        base, inside = divmod(start, per_base)
        fragment, skipped = divmod(inside, width)
        left = stop - start
        if not inside and left >= per_base:
            part = Block(bases[base : base + left // per_base], offsets, width)
        elif not skipped and left >= width:
            part = Block(bases[base : base + 1], offsets[fragment:][: left // width], width)
        else:
            address = int(bases[base] + offsets[fragment]) + skipped
            part = Block.at(address, min(width - skipped, left))
        yield part
        start += part.size
