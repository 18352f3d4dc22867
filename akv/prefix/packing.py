"""Copying one entry between a host slot and its page. These block, and are over when they end."""

import ctypes
from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray

from akv.cache.cache import Cache
from akv.cache.device import SideStreams, copy_fragments
from akv.cache.layout import Ints
from akv.cache.views import windows_of
from akv.prefix.slices import Block

Bytes = NDArray[np.uint8]
Pack = Callable[[Bytes, int, bool], None]
"""Takes an entry, a page number, and whether to fill the entry rather than the page."""


class HostPacker:
    """One view spans all of the cache, so that an entry of any number of buffers is one copy."""

    def __init__(self, cache: Cache) -> None:
        self._views = views = cache._views
        start, stop = min(view.start for view in views), max(view.stop for view in views)
        span = (ctypes.c_char * (stop - start)).from_address(start)
        self._memory = np.frombuffer(memoryview(span), np.uint8)
        self._starts = np.array([view.start - start for view in views])
        self._strides = np.array([view.page_stride for view in views])

    def compile(self, blocks: list[Block]) -> Pack:
        steps = [
            (
                block.width,
                _as_slice(block.stored, block.width),
                windows_of(self._memory, block.width),
                self._starts[block.buffers] + block.offsets,
                self._strides[block.buffers],
            )
            for block in blocks
        ]

        def pack(entry: Bytes, page: int, gather: bool) -> None:
            for width, stored, memory, offsets, strides in steps:
                if gather:
                    windows_of(entry, width)[stored] = memory[offsets + page * strides]
                else:
                    memory[offsets + page * strides] = windows_of(entry, width)[stored]

        return pack


class DevicePacker:
    """For a cache on any device. Each entry crosses to or from it in one piece."""

    def __init__(self, cache: Cache) -> None:
        self._device, self._streams = cache.device, SideStreams(cache.device)
        self._views = cache._views  # they keep the addresses below alive
        self._starts = np.array([view.start for view in self._views])
        self._strides = np.array([view.page_stride for view in self._views])

    def compile(self, blocks: list[Block]) -> Pack:
        steps = []
        for width, stored, buffers, offsets in blocks:
            order = np.argsort(stored)
            starts, strides = self._starts[buffers] + offsets, self._strides[buffers]
            steps.append((width, _as_slice(stored[order], width), starts[order], strides[order]))

        def pack(entry: Bytes, page: int, gather: bool) -> None:
            with self._streams.completed():
                host, near = torch.from_numpy(entry), self._scratch(len(entry))
                if not gather:
                    near.copy_(host, non_blocking=True)
                for width, stored, starts, strides in steps:
                    self._copy(near, stored, starts + page * strides, width, gather)
                if gather:
                    host.copy_(near, non_blocking=True)

        return pack

    def _copy(
        self, entry: torch.Tensor, stored: Ints | slice, paged: Ints, width: int, gather: bool
    ) -> None:
        size = len(paged) * width
        if isinstance(stored, slice):
            copy_fragments(paged, width, entry[stored.start :][:size], gather=gather)
        else:  # fragments of other widths lie between these
            packed, inside = self._scratch(size), entry.data_ptr() + stored
            copy_fragments(paged if gather else inside, width, packed, gather=True)
            copy_fragments(inside if gather else paged, width, packed, gather=False)

    def _scratch(self, size: int) -> torch.Tensor:
        return torch.empty(size, dtype=torch.uint8, device=self._device)


def packer_for(cache: Cache) -> HostPacker | DevicePacker:
    return (HostPacker if cache.device.type == "cpu" else DevicePacker)(cache)


def _as_slice(offsets: Ints, width: int) -> Ints | slice:
    """Indexing with a slice spares a temporary copy."""
    run = np.array_equal(offsets, offsets[0] + width * np.arange(len(offsets)))
    return slice(offsets[0], offsets[-1] + 1, width) if run else offsets
