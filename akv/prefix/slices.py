"""Cutting a rank's pages into entries that are the same at every tensor-parallel size."""

import math
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

import msgspec
import numpy as np
from msgspec.structs import replace

from akv.backends import Block
from akv.cache.internals import CacheInternals
from akv.cache.layout import UNSHARDED, Axis, Buffer, GroupLayout, Subpage
from akv.cache.views import View
from akv.errors import ConfigError
from akv.planning.group_plan import DESTINATION, SOURCE
from akv.planning.pattern import Geometry, overlap, pattern_of
from akv.prefix.catalog import EntryFamily
from akv.prefix.entries import HEADER_BYTES


class Payload:
    """Describes the payload of one slice, for any page.

    Buffers of one shape make one block. Where shapes alternate, as keys do with their scales, a
    copier therefore takes the buffers in another order than a store keeps them in.

    Args:
        buffers: In the order of an entry, each buffer's fragments in page 0 and its page stride.
    """

    def __init__(self, buffers: Sequence[tuple[Block, int]]) -> None:
        alike: dict[tuple[bytes, int, int], list[int]] = {}
        for number, (block, stride) in enumerate(buffers):
            alike.setdefault((block.offsets.tobytes(), block.width, stride), []).append(number)
        self._blocks: list[tuple[Block, int, int]] = []  # with its page stride, and its place
        self.size = 0
        for numbers in alike.values():
            block, stride = buffers[numbers[0]]
            block = block._replace(bases=np.concatenate([buffers[n][0].bases for n in numbers]))
            self._blocks.append((block, stride, self.size))
            self.size += block.size
        order = [number for numbers in alike.values() for number in numbers]
        self._for_copier, self._for_store = list[slice](), list[slice]()
        if order != sorted(order):
            stored = _end_to_end([block.size for block, _ in buffers])
            copied = dict(zip(order, _end_to_end([buffers[n][0].size for n in order]), strict=True))
            self._for_copier = [stored[number] for number in order]
            self._for_store = [copied[number] for number in sorted(order)]

    def blocks(self, page: int, address: int) -> Iterator[tuple[Block, int]]:
        """Describe a copy between `page` and a payload at `address`, in a copier's order."""
        for (bases, offsets, width), stride, place in self._blocks:
            yield Block(bases + page * stride, offsets, width), address + place

    def order_for_copier(self, payload: memoryview) -> None:
        _reorder(payload, self._for_copier)

    def order_for_store(self, payload: memoryview) -> None:
        _reorder(payload, self._for_store)


def _end_to_end(sizes: list[int]) -> list[slice]:
    return [slice(stop - size, stop) for size, stop in zip(sizes, accumulate(sizes), strict=True)]


def _reorder(payload: memoryview, parts: list[slice]) -> None:
    if parts:
        payload[:] = b"".join([payload[part] for part in parts])


_FEW = 32  # an axis up to this long has a slice for each index
_MOST = 96  # a longer one has the greatest divisor of this that fits


class RankSlices(NamedTuple):
    """The slices of one family that a rank has."""

    family: EntryFamily
    group: int
    slices: range
    payloads: list[Payload]  # for each slice
    # For each slice, this rank's index among the ranks that have it, and how many those are.
    replicas: Sequence[tuple[int, int]] = ()


class _StoredBuffer(NamedTuple):
    buffer: Buffer
    order: tuple[str, ...]  # of its axes in an entry
    cut: Axis | None


def slices_of(cache: CacheInternals) -> list[RankSlices]:
    """Raises `ConfigError` if the rank's shards do not consist of whole slices."""
    layout, kinds = cache.layout, dict[tuple[int, int], list[_StoredBuffer]]()
    for number, (view, buffer) in enumerate(zip(cache.views, layout.buffers, strict=True)):
        member = _member(view, buffer)
        kinds.setdefault((layout.group_numbers[number], _count(member.cut)), []).append(member)
    return [
        _holding(home, layout.groups[home], count, some) for (home, count), some in kinds.items()
    ]


def _member(view: View, buffer: Buffer) -> _StoredBuffer:
    """Heads are cut even on a rank that has them all, since another engine may shard them."""
    if buffer.shard != UNSHARDED:
        raise ConfigError(
            f"stores do not support context parallelism: an entry has all the tokens of a page, "
            f"and the token axis of {buffer.name} is sharded"
        )
    cuts = [axis for axis in buffer.axes if axis.name in {*(view.shards or ()), "head"}]
    if len(cuts) > 1:
        names = [axis.name for axis in cuts]
        raise ConfigError(f"stores can cut a buffer along one axis, and {buffer.name} has {names}")
    present = {axis.name for axis in buffer.axes} | {"token"}
    order = dict.fromkeys([*(axis.name for axis in cuts), *(a for a in view.axes if a in present)])
    return _StoredBuffer(buffer, tuple(order), cuts[0] if cuts else None)


def _count(cut: Axis | None) -> int:
    return 1 if cut is None else cut.total if cut.total <= _FEW else math.gcd(cut.total, _MOST)


def _own_slices(member: _StoredBuffer, count: int) -> range:
    if (cut := member.cut) is None:
        return range(1)
    if cut.first % (width := cut.total // count) or cut.size % width:
        raise ConfigError(
            f"stores cut the {cut.name} axis of {member.buffer.name} at multiples of {width}, "
            f"and this rank has {cut.first} to {cut.stop}"
        )
    return range(cut.first // width, cut.stop // width)


def _holding(home: int, group: GroupLayout, count: int, members: list[_StoredBuffer]) -> RankSlices:
    slices, *others = {_own_slices(member, count) for member in members}
    if others:
        raise ConfigError(
            f"stores need the buffers of {members[0].buffer.name}'s group sharded alike"
        )
    described = [
        [b.layer, b.role, b.dtype, b.format, [[name, _size(group, b, name)] for name in order]]
        for b, order, _ in members
    ]
    shape = [count, group.page_tokens, group.window, group.sinks]
    family = EntryFamily(msgspec.json.encode([*shape, described]).decode(), *shape)  # type: ignore[arg-type]
    payloads = [
        _payload(members, _stored(members, group, count, number), group) for number in slices
    ]
    size = HEADER_BYTES + payloads[0].size
    return RankSlices(replace(family, entry_bytes=size), home, slices, payloads)


def _size(group: GroupLayout, buffer: Buffer, axis: str) -> int | None:
    """The size of a token axis is left out where it is the page's, which the family states."""
    if axis == "token":
        return group.rows(buffer) if buffer.tokens_per_row > 1 else None
    return buffer.shape[axis]


def _stored(
    members: list[_StoredBuffer], group: GroupLayout, slices: int, number: int
) -> Iterator[Buffer]:
    """Describe one slice's entry as buffers that are packed end to end."""
    address = HEADER_BYTES
    for buffer, order, cut in members:
        axes = {axis.name: axis for axis in buffer.axes}
        if cut is not None:
            width = cut.total // slices
            axes[cut.name] = replace(cut, first=number * width, size=width)
        stride, token_stride = buffer.itemsize, None
        for name in reversed(order):
            if name == "token":
                token_stride, stride = stride, stride * group.rows(buffer)
            else:
                axes[name], stride = replace(axes[name], stride=stride), stride * axes[name].size
        yield replace(buffer, address=address, token_stride=token_stride, axes=tuple(axes.values()))
        address += stride


def _payload(members: list[_StoredBuffer], stored: Iterator[Buffer], group: GroupLayout) -> Payload:
    buffers = []
    for (buffer, _, _), packed in zip(members, stored, strict=True):
        box = overlap(packed, buffer)
        assert box is not None
        geometry = Geometry.of(packed, buffer, box)
        rows = group.rows(buffer)
        subpage = buffer.subpage or Subpage(rows, 0)
        (width, ours), (_, theirs) = (
            pattern_of(geometry, subpage.rows, side) for side in (SOURCE, DESTINATION)
        )
        subpages = np.arange(rows // subpage.rows)[:, None]
        ours = (subpages * subpage.rows * (packed.token_stride or 0) + ours).ravel()
        theirs = (subpages * subpage.stride + theirs).ravel()
        offsets = theirs[np.argsort(ours)]
        # With offsets from 0, the slices of a buffer differ only in their bases.
        block = Block(buffer.address + offsets[:1], offsets - offsets[0], width)
        buffers.append((block, buffer.page_stride))
    return Payload(buffers)
