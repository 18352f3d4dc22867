"""Where the bytes of a run of units lie within one page.

The run is broken into fragments, which are contiguous on both sides. The offsets of those fragments
are its *pattern*.
"""

import math
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from akv.cache.layout import Buffer, Ints, Span

Box = tuple[Span, ...]
"""A part of a unit: a range of the model's indices on each axis, in order of the axes' names."""


def overlap(source: Buffer, destination: Buffer) -> Box | None:
    """Return the part of a unit that both ranks have, or `None` if their shards do not meet."""
    pairs = zip(*(sorted(b.axes, key=lambda a: a.name) for b in (source, destination)), strict=True)
    box = tuple((max(a.first, b.first), min(a.stop, b.stop)) for a, b in pairs)
    return box if all(start < stop for start, stop in box) else None


class Dimension(NamedTuple):
    """One axis of a copy, with its stride in bytes on each side."""

    size: int
    source_stride: int
    destination_stride: int


class Geometry(NamedTuple):
    """The strides of a source buffer and its destination. Layers usually share one geometry.

    Each pair of numbers holds the source's value and then the destination's.
    """

    itemsize: int
    origins: tuple[int, int]  # where in a unit the part that both sides have starts
    page_strides: tuple[int, int]
    unit_strides: tuple[int, int]
    inner: tuple[Dimension, ...]

    @classmethod
    def of(cls, source: Buffer, destination: Buffer, box: Box) -> "Geometry":
        ours, theirs = (sorted(b.axes, key=lambda a: a.name) for b in (source, destination))
        shared = list(zip(box, ours, theirs, strict=True))
        return cls(
            source.itemsize,
            (
                sum((start - axis.first) * axis.stride for (start, _), axis, _ in shared),
                sum((start - axis.first) * axis.stride for (start, _), _, axis in shared),
            ),
            (source.page_stride, destination.page_stride),
            (source.token_stride or 0, destination.token_stride or 0),
            tuple(Dimension(stop - start, a.stride, b.stride) for (start, stop), a, b in shared),
        )

    @property
    def unit_bytes(self) -> int:
        return self.itemsize * math.prod(dimension.size for dimension in self.inner)

    def fold(self, units: int) -> tuple[int, list[Dimension]]:
        """Merge the dimensions of so many `units` that are contiguous on both sides.

        Return the width of the resulting fragments, and the dimensions along which they repeat.
        """
        width, outer = self.itemsize, []
        dimensions = [Dimension(units, *self.unit_strides), *self.inner]
        for dimension in sorted(dimensions, key=lambda dimension: dimension.source_stride):
            if dimension.source_stride == dimension.destination_stride == width:
                width *= dimension.size
            elif dimension.size > 1:
                outer.append(dimension)
        return width, outer


@lru_cache(maxsize=128)
def pattern_of(geometry: Geometry, units: int, side: int) -> tuple[int, Ints]:
    """Return the width of the fragments in so many `units`, and their offsets on one side."""
    width, outer = geometry.fold(units)
    offsets = np.array([geometry.origins[side]], np.int64)
    for size, *strides in outer:
        offsets = (np.arange(size)[:, None] * strides[side] + offsets).ravel()
    offsets.flags.writeable = False
    return width, offsets


class FamilyMember(NamedTuple):
    """A buffer that both sides have, with its address and its allocation on each side."""

    addresses: tuple[int, int]
    allocations: tuple[int, int]
    layer: int


class BufferFamily(NamedTuple):
    """Buffers whose fragments lie at the same offsets, so that one block describes them all.

    `bases` has their addresses on each side, in order of layer.
    """

    geometry: Geometry
    bases: tuple[Ints, Ints]
    layers: list[int]


def families_of(
    geometry: Geometry, members: list[FamilyMember], units: int
) -> Iterator[BufferFamily]:
    """Make families of buffers that have the same geometry.

    Buffers whose fragments are adjacent on both sides, as keys and values may be, are first merged
    into one buffer with wider fragments.
    """
    width, _ = geometry.fold(units)
    runs: list[list[FamilyMember]] = []
    for member in sorted(members):
        last = runs[-1][-1] if runs else None
        follows = last and member.addresses == tuple(each + width for each in last.addresses)
        if last and follows and member.allocations == last.allocations:
            runs[-1].append(member)
        else:
            runs.append([member])
    heads: dict[int, list[FamilyMember]] = {}
    for run in runs:
        heads.setdefault(len(run), []).append(run[0]._replace(layer=min(m.layer for m in run)))
    for count, some in sorted(heads.items()):
        if count > 1:
            inner = (*geometry.inner, Dimension(count, width, width))
            yield from families_of(geometry._replace(inner=inner), some, units)
        else:
            some.sort(key=lambda member: member.layer)
            sources, destinations = np.array([member.addresses for member in some]).T.copy()
            yield BufferFamily(geometry, (sources, destinations), [member.layer for member in some])
