"""Arranging a memory tier as a second cache, whose every page is one range of bytes.

The tier has the buffers of the engine's cache. So the protocol sends from it as from any cache.
"""

import dataclasses
import math
import mmap
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from msgspec.structs import replace

from akv.backends import Block
from akv.cache.elastic import ElasticMemory
from akv.cache.internals import CacheInternals
from akv.cache.layout import Layout
from akv.cache.leases import LeaseTable
from akv.cache.space import PageSpace
from akv.cache.views import View
from akv.copy.pages import PagePart
from akv.prefix.memory.arena import TierMemory

_WORD = 16  # the largest element, to which every part of a page is aligned
_MOST_PAGES = 2**31 - 1


class TierShare(NamedTuple):
    """The tier's pages for one page space of the cache. Groups that share pages do so here too."""

    groups: list[int]
    pitch: int
    pages: int


def shares_of(cache: CacheInternals, max_bytes: int) -> list[TierShare]:
    """Divide `max_bytes` in the proportions of the cache, which the engine has sized for its load.

    Raises:
        ValueError: That would leave a group with no page.
    """
    groups: dict[PageSpace, list[int]] = {}
    for number, space in enumerate(cache.leases.spaces):
        groups.setdefault(space, []).append(number)
    pitches = [max(_pitch(cache, number) for number in some) for some in groups.values()]
    whole = sum(space.size * pitch for space, pitch in zip(groups, pitches, strict=True))
    least = -(-whole // min(space.size for space in groups))
    if max_bytes < least:
        raise ValueError(
            f"the memory tier's max_bytes is {max_bytes}, and a page of each group needs {least}"
        )
    return [
        TierShare(some, pitch, min(space.size * max_bytes // whole, _MOST_PAGES))
        for (space, some), pitch in zip(groups.items(), pitches, strict=True)
    ]


def size_of(cache: CacheInternals, shares: Sequence[TierShare]) -> int:
    return _lead(cache) + sum(share.pages * share.pitch for share in shares)


def _lead(cache: CacheInternals) -> int:
    """Return where the first page starts. Some CPUs copy faster between addresses aligned alike."""
    return (
        cache.views[0].start % mmap.PAGESIZE // _WORD * _WORD if cache.device.type == "cpu" else 0
    )


def arrange(
    cache: CacheInternals, shares: Sequence[TierShare], arena: TierMemory
) -> tuple[CacheInternals, list[list[PagePart]]]:
    """Describe the tier as a cache, and list the parts of each group's page for copying."""
    views, parts, spaces, start = dict[int, list[View]](), {}, {}, _lead(cache)
    for share in shares:
        space = PageSpace("", np.zeros(share.pages, np.uint8), usable=True)
        for group in share.groups:
            spaces[group] = space
            views[group], parts[group] = _arrange_group(_views(cache, group), share, arena, start)
        start += share.pages * share.pitch
    groups = tuple(
        replace(group, pages=spaces[n].size, buffers=tuple(view.describe() for view in views[n]))
        for n, group in enumerate(cache.layout.groups)
    )
    leases = LeaseTable([spaces[n] for n in range(len(groups))])
    listed = [view for n in range(len(groups)) for view in views[n]]
    tier = dataclasses.replace(
        cache,
        layout=Layout(groups, (arena.address,)),
        views=listed,
        device=arena.bytes.device,
        spaces={group.name: spaces[n] for n, group in enumerate(groups)},
        leases=leases,
        memory=ElasticMemory({leases.spaces[0]: listed}, leases),
    )
    return tier, [parts[n] for n in range(len(groups))]


def _views(cache: CacheInternals, group: int) -> list[View]:
    return [v for v, n in zip(cache.views, cache.layout.group_numbers, strict=True) if n == group]


def _pitch(cache: CacheInternals, group: int) -> int:
    sizes = (view.tensor.nbytes // view.size("page") for view in _views(cache, group))
    return sum(size + -size % _WORD for size in sizes)


def _arrange_group(
    views: list[View], share: TierShare, arena: TierMemory, start: int
) -> tuple[list[View], list[PagePart]]:
    alike: dict[tuple[object, ...], list[int]] = {}
    fragments = [_fragments(view) for view in views]
    for number, (view, (_, offsets, width)) in enumerate(zip(views, fragments, strict=True)):
        # A host copy needs all of a block's fragments below the tier's address, or all above.
        below = view.start < arena.address
        key = offsets.tobytes(), width, view.page_stride, below
        alike.setdefault(key, []).append(number)
    placed, parts = list(views), []
    for numbers in alike.values():
        one, starts = fragments[numbers[0]], np.array([views[n].start for n in numbers])
        offsets = (starts[:, None] - starts.min() + one.offsets).ravel()
        first, stride = Block(starts.min()[None], offsets, one.width), views[numbers[0]].page_stride
        parts.append(PagePart(first, stride, arena.address + start, share.pitch))
        for number in numbers:
            placed[number] = _placed(views[number], share, arena, start)
            start += one.size
        start += -start % _WORD
    return placed, parts


def _inner_axes(view: View) -> list[int]:
    """List the axes within a page, from the innermost in memory to the outermost."""
    axes = (axis for axis, name in enumerate(view.axes) if name != "page")
    return sorted(axes, key=view.strides.__getitem__)


def _fragments(view: View) -> Block:
    """Describe a buffer's page 0, in the order of its addresses."""
    width, offsets = view.tensor.itemsize, np.zeros(1, np.int64)
    for axis in _inner_axes(view):
        size, stride = view.tensor.shape[axis], view.strides[axis]
        if len(offsets) == 1 and stride == width:
            width *= size
        else:
            offsets = (np.arange(size)[:, None] * stride + offsets).ravel()
    return Block(np.array([view.start]), offsets, width)


def _placed(view: View, share: TierShare, arena: TierMemory, start: int) -> View:
    """Return the tier's view of a buffer, which keeps its order and loses its gaps."""
    shape, itemsize = list(view.tensor.shape), view.tensor.itemsize
    shape[view.axes.index("page")] = share.pages
    strides, inner = [share.pitch // itemsize] * len(shape), _inner_axes(view)
    for position, axis in enumerate(inner):
        strides[axis] = math.prod(shape[each] for each in inner[:position])
    tensor = torch.as_strided(
        arena.bytes.view(view.tensor.dtype), shape, strides, start // itemsize
    )
    return dataclasses.replace(view, tensor=tensor, reservation=None)
