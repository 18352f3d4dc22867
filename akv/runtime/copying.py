"""Staging memory, and copies between it and the cache."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator

import numpy as np
import torch
import xxhash
from numpy.typing import NDArray

from akv.backends import Region
from akv.cache.cache import Cache
from akv.cache.device import HOST, host_memory, mark
from akv.cache.layout import Ints
from akv.cache.views import windows_of
from akv.planning.leg import Rows
from akv.protocol.messages import Staging
from akv.settings import Settings, slots_per_direction, spare_slots

_HASHED_AT_ONCE = 1 << 20


class Copier(ABC):
    """The slots that receive come first, with their spares, and then those that send.

    `gather` and `scatter` block, so they run on a worker thread. When they return or raise, the
    copy is over.
    """

    def __init__(self, cache: Cache, settings: Settings) -> None:
        working, self._slot_bytes = slots_per_direction(settings), settings.slot_bytes
        self._slots, self._device = working + spare_slots(settings), cache.device
        self._memory = self._allocate((self._slots + working) * self._slot_bytes, cache.device)
        self._buffers = [view.flat() for view in cache._views]

    @property
    def regions(self) -> list[Region]:
        return [Region(self._memory.data_ptr(), len(self._memory))] if self._slots else []

    @property
    def staging(self) -> Staging:
        return Staging(self._memory.data_ptr(), self._slot_bytes, self._slots)

    def mark(self) -> Callable[[], bool] | None:
        return mark(self._device)

    def gather(self, rows: list[Rows], slot: int) -> int:
        """Pack `rows` into a send slot, and return the slot's address."""
        start = (self._slots + slot) * self._slot_bytes
        self._copy(self._walk(rows, start), gather=True)
        return self._memory.data_ptr() + start

    def scatter(self, rows: list[Rows], slot: int) -> None:
        self._copy(self._walk(rows, slot * self._slot_bytes), gather=False)

    def checksum(self, rows: list[Rows]) -> bytes:
        """Hash `rows` as they are in the pages now, in the order of a slot."""
        checksum = xxhash.xxh3_128()
        for buffers, offsets, width in rows:
            step = max(1, _HASHED_AT_ONCE // width)
            for buffer, start in itertools.product(buffers, range(0, len(offsets), step)):
                checksum.update(self._read(buffer, offsets[start : start + step], width).data)
        return checksum.digest()

    def _walk(self, rows: list[Rows], start: int) -> Iterator[tuple[Rows, slice]]:
        for block in rows:
            stop = start + len(block.buffers) * len(block.offsets) * block.width
            yield block, slice(start, stop)
            start = stop

    @abstractmethod
    def _allocate(self, size: int, device: torch.device) -> torch.Tensor: ...

    @abstractmethod
    def _read(self, buffer: int, offsets: Ints, width: int) -> NDArray[np.uint8]: ...

    @abstractmethod
    def _copy(self, blocks: Iterator[tuple[Rows, slice]], *, gather: bool) -> None: ...


class HostCopier(Copier):
    """Copies with NumPy: it scatters twice as fast as torch, and leaves the engine's threads be."""

    def __init__(self, cache: Cache, settings: Settings) -> None:
        super().__init__(cache, settings)
        self._arena = self._memory.numpy()
        self._arrays = [buffer.numpy() for buffer in self._buffers]

    def _allocate(self, size: int, device: torch.device) -> torch.Tensor:
        return host_memory(size, HOST)

    def _read(self, buffer: int, offsets: Ints, width: int) -> NDArray[np.uint8]:
        return windows_of(self._arrays[buffer], width)[offsets].view(np.uint8)

    def _copy(self, blocks: Iterator[tuple[Rows, slice]], *, gather: bool) -> None:
        for (buffers, offsets, width), span in blocks:
            packed = self._arena[span].view(f"V{width}").reshape(len(buffers), -1)
            indices = _whole_rows(offsets, width) if gather else None
            for buffer, part in zip(buffers, packed, strict=True):
                array = self._arrays[buffer]
                if not gather:
                    windows_of(array, width)[offsets] = part
                elif indices is None:
                    part[:] = windows_of(array, width)[offsets]
                else:  # "clip" only spares `take` a temporary copy: every index is in range
                    aligned = np.ndarray(len(array) // width, part.dtype, array)
                    aligned.take(indices, out=part, mode="clip")


def _whole_rows(offsets: Ints, width: int) -> Ints | None:
    """Return `offsets` in units of `width`, if they are all multiples of it."""
    indices = offsets // width
    return indices if np.array_equal(indices * width, offsets) else None
