"""Staging for a cache on a device: gathers and scatters on side streams."""

from collections.abc import Iterator

import numpy as np
import torch
from msgspec.structs import replace
from numpy.typing import NDArray

from akv.cache.cache import Cache
from akv.cache.device import SideStreams, copy_fragments, host_memory
from akv.cache.layout import Ints
from akv.planning.leg import Rows
from akv.protocol.messages import Staging
from akv.runtime.copying import Copier
from akv.settings import Settings


class DeviceCopier(Copier):
    """Copies with torch, on whichever device the cache is.

    Args:
        in_place: The transport reaches the cache's memory, so the slots lie there too. Otherwise
            they are pinned host memory, and nothing travels except through them.
    """

    def __init__(self, cache: Cache, settings: Settings, in_place: bool = True) -> None:
        self._in_place, self._streams = in_place, SideStreams(cache.device)
        self._starts = np.array([view.start for view in cache._views], np.int64)
        super().__init__(cache, settings)

    @property
    def staging(self) -> Staging:
        return replace(super().staging, required=not self._in_place)

    def _allocate(self, size: int, device: torch.device) -> torch.Tensor:
        if not self._in_place:
            return host_memory(size, device)
        # Torch reuses memory only within a stream, so none of the engine's work can still use this.
        with self._streams.completed():
            return self._scratch(size)

    def _read(self, buffer: int, offsets: Ints, width: int) -> NDArray[np.uint8]:
        with self._streams.completed():
            packed = self._scratch(len(offsets) * width)
            copy_fragments(self._starts[buffer] + offsets, width, packed, gather=True)
            return packed.cpu().numpy()

    def _copy(self, blocks: Iterator[tuple[Rows, slice]], *, gather: bool) -> None:
        listed = list(blocks)
        first, stop = listed[0][1].start, listed[-1][1].stop
        with self._streams.completed():
            slot = self._memory[first:stop]
            near = slot if self._in_place else self._scratch(len(slot))
            if near is not slot and not gather:
                near.copy_(slot, non_blocking=True)
            for (buffers, offsets, width), span in listed:
                starts = (self._starts[buffers, None] + offsets).ravel()
                packed = near[span.start - first : span.stop - first]
                copy_fragments(starts, width, packed, gather=gather)
            if near is not slot and gather:
                slot.copy_(near, non_blocking=True)

    def _scratch(self, size: int) -> torch.Tensor:
        return torch.empty(size, dtype=torch.uint8, device=self._device)
