"""Copying one entry between a host slot and its page. These block, and are over when they end."""

import ctypes
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from akv.cache.cache import Cache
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


class TorchPacker:
    """For a cache on any device. Each entry crosses to or from it in one piece."""

    def __init__(self, cache: Cache) -> None:
        self._device = cache.device
        self._buffers = [(view.flat(), view.page_stride) for view in cache._views]
        self._stream = torch.Stream(cache.device)

    def compile(self, blocks: list[Block]) -> Pack:
        steps = []
        for width, stored, buffers, offsets in blocks:
            for number in np.unique(buffers).tolist():
                both = torch.from_numpy(np.stack([stored, offsets])[:, buffers == number])
                steps.append((width, *self._buffers[number], *both.to(self._device)))
        return partial(self._pack, steps)

    @torch.inference_mode()
    def _pack(self, steps: list[Any], entry: Bytes, page: int, gather: bool) -> None:
        host = torch.from_numpy(entry)
        with self._stream:
            try:
                near = (
                    torch.empty_like(host, device=self._device) if gather else host.to(self._device)
                )
                for width, flat, stride, stored, offsets in steps:
                    packed, paged = (
                        each.unfold(0, width, 1) for each in (near, flat[page * stride :])
                    )
                    if gather:
                        packed[stored] = paged[offsets]
                    else:
                        paged[offsets] = packed[stored]
                if gather:
                    host.copy_(near)
            finally:
                self._stream.synchronize()


def packer_for(cache: Cache) -> HostPacker | TorchPacker:
    return (HostPacker if cache.device.type == "cpu" else TorchPacker)(cache)


def _as_slice(offsets: Ints, width: int) -> Ints | slice:
    """Indexing with a slice spares a temporary copy."""
    run = np.array_equal(offsets, offsets[0] + width * np.arange(len(offsets)))
    return slice(offsets[0], offsets[-1] + 1, width) if run else offsets
