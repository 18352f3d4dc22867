"""Copying whole pages between a cache and a memory tier, where each page is one range of bytes."""

import ctypes
from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any, NamedTuple, Protocol

import torch

from akv.backends import Block
from akv.cache.device import SideStreams
from akv.cache.layout import Ints
from akv.copy.device import copy_block
from akv.copy.host import HostCopier


class PagePart(NamedTuple):
    """Some buffers of one group that have the same shape, so that one block describes them.

    Attributes:
        first: Their fragments in the cache's page 0, from one base.
        stride: The distance between two pages of the cache.
        address: Where they lie end to end in the tier's page 0.
        pitch: The distance between two pages of the tier.
    """

    first: Block
    stride: int
    address: int
    pitch: int

    def block(self, pages: Ints) -> Block:
        return self.first._replace(bases=self.first.bases + pages * self.stride)

    def ranges(self, tier_pages: Ints) -> Iterator[tuple[slice, int]]:
        """Cut rising pages of the tier into contiguous ranges, and yield each with its address."""
        listed, start, adjacent = tier_pages.tolist(), 0, self.pitch == self.first.size
        for stop, page in enumerate([*listed[1:], -1], 1):
            if not adjacent or page != listed[stop - 1] + 1:
                yield slice(start, stop), self.address + listed[start] * self.pitch
                start = stop


class PageCopy(NamedTuple):
    """Pages of one group in the cache, and the tier's page for each. The tier's must rise."""

    parts: Sequence[PagePart]
    pages: Ints
    tier_pages: Ints


class PageCopier(Protocol):
    def __call__(self, copies: Sequence[PageCopy], *, to_tier: bool) -> None:
        """Copy the pages. It blocks, and when it returns or raises, its copies have ended."""


def page_copier_for(device: torch.device) -> PageCopier:
    return _copy_on_host if device.type == "cpu" else DevicePageCopier(device)


def _copy_on_host(copies: Sequence[PageCopy], *, to_tier: bool) -> None:
    copy = HostCopier().gather if to_tier else HostCopier().scatter
    for parts, pages, tier_pages in copies:
        for part in parts:
            bases, offsets, width = part.block(pages)
            copy([(Block(bases[some], offsets, width), at) for some, at in part.ranges(tier_pages)])


class DevicePageCopier:
    """A `PageCopier` for a cache on a device. The tier must be pinned.

    The pages cross the bus by DMA, which takes no cores from the model, through scratch memory on
    the device. One kernel moves them between the scratch memory and the cache.
    """

    def __init__(self, device: torch.device) -> None:
        self._device, self._streams = device, SideStreams(device)

    def __call__(self, copies: Sequence[PageCopy], *, to_tier: bool) -> None:
        with self._streams.completed():
            for parts, pages, tier_pages in copies:
                for part in parts:
                    self._copy(part, pages, tier_pages, to_tier=to_tier)

    def _copy(self, part: PagePart, pages: Ints, tier_pages: Ints, *, to_tier: bool) -> None:
        block = part.block(pages)
        near = torch.empty(block.size, dtype=torch.uint8, device=self._device)
        if to_tier:
            copy_block(block, near, gather=True)
        self._cross(part, tier_pages, near.data_ptr(), to_tier=to_tier)
        if not to_tier:
            copy_block(block, near, gather=False)

    def _cross(self, part: PagePart, tier_pages: Ints, scratch: int, *, to_tier: bool) -> None:
        on_gpu, size = self._device.type == "cuda", part.first.size
        stream = torch.cuda.current_stream(self._device).cuda_stream if on_gpu else None
        for some, far in part.ranges(tier_pages):
            near = scratch + some.start * size
            to, source = (far, near) if to_tier else (near, far)
            if not on_gpu:
                ctypes.memmove(to, source, (some.stop - some.start) * size)
            elif status := _memcpy_async()(to, source, (some.stop - some.start) * size, stream):
                raise RuntimeError(f"CUDA error {status} in a copy to or from the memory tier")


@cache
def _memcpy_async() -> Any:
    """The driver's call, made with the GIL. Torch would give the GIL up for each range."""
    call = ctypes.PyDLL("libcuda.so.1").cuMemcpyAsync
    call.argtypes = ctypes.c_uint64, ctypes.c_uint64, ctypes.c_size_t, ctypes.c_void_p
    return call
