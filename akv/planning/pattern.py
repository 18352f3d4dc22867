"""How a run of tokens within one page breaks into ranges that are contiguous on both sides."""

from typing import NamedTuple

import numpy as np

from akv.cache.layout import Buffer, Ints


class Dimension(NamedTuple):
    size: int
    source_stride: int
    destination_stride: int


class Geometry(NamedTuple):
    """The strides of a source buffer and its destination. Layers usually share one geometry.

    Pairs hold the source's value and then the destination's.
    """

    itemsize: int
    page_strides: tuple[int, int]
    token_strides: tuple[int, int]
    inner: tuple[Dimension, ...]

    @classmethod
    def of(cls, source: Buffer, destination: Buffer) -> "Geometry":
        strides = {axis.name: axis.stride for axis in destination.axes}
        return cls(
            source.itemsize,
            (source.page_stride, destination.page_stride),
            (source.token_stride, destination.token_stride),
            tuple(Dimension(axis.size, axis.stride, strides[axis.name]) for axis in source.axes),
        )

    def fold(self, tokens: int) -> tuple[int, list[Dimension]]:
        """Return the width of the ranges in `tokens` tokens, and the dimensions left over."""
        width, outer = self.itemsize, []
        dimensions = [Dimension(tokens, *self.token_strides), *self.inner]
        for dimension in sorted(dimensions, key=lambda dimension: dimension.source_stride):
            if dimension.source_stride == dimension.destination_stride == width:
                width *= dimension.size
            elif dimension.size > 1:
                outer.append(dimension)
        return width, outer

    def pattern(self, tokens: int, side: int) -> tuple[int, Ints]:
        """Return the ranges' width, and their offsets on one side from the first token."""
        width, outer = self.fold(tokens)
        offsets = np.zeros(1, np.int64)
        for size, *strides in outer:
            offsets = (np.arange(size)[:, None] * strides[side] + offsets).ravel()
        return width, offsets
