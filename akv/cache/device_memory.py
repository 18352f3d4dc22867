"""CUDA virtual memory: a device's addresses, with memory behind only some of them."""

import errno
import importlib
import threading
import weakref
from typing import Any

import torch

from akv.cache.device import SideStreams, bytes_at
from akv.errors import ConfigError


class DeviceMemory:
    """A range of reserved addresses on a GPU, in which memory can be mapped and unmapped.

    Memory is mapped in granules, which are the driver's smallest allocations. Each granule is a
    separate allocation, because the driver unmaps only whole allocations.

    The granules cannot be exported to another process. UCX versions differ on whether CUDA IPC maps
    more than the first allocation of a range, and a peer's mapping would keep the memory after a
    shrink.

    Raises:
        ConfigError: cuda-bindings is not installed.
        OSError: The driver refused.
    """

    def __init__(self, size: int, device: torch.device) -> None:
        self._streams = SideStreams(device)
        with self._streams.completed():  # which also gives this thread the device's context
            self._granules = _Granules(size, device)
        self.granule = self._granules.size
        self.bytes = bytes_at(self._granules.address, size, device)
        # Not at exit, when a write in doubt may still be landing.
        weakref.finalize(self.bytes.untyped_storage(), self._granules.free_soon).atexit = False

    def commit(self, start: int, size: int, domain: int | None) -> None:
        """Map zeroed memory. `domain` is ignored, because the driver chooses where memory lies."""
        with self._streams.completed():
            self._granules.map(start, size)
            bytes_at(start, size, self.bytes.device).zero_()

    def decommit(self, start: int, size: int) -> None:
        """Unmap memory. No queued work may still use it, because the driver does not wait."""
        with self._streams.completed():
            self._granules.unmap(start, size)


class _Granules:
    """The driver calls for one reservation. This outlives the tensor, so must not refer to it."""

    def __init__(self, size: int, device: torch.device) -> None:
        self._cuda = cuda = _driver()
        self._device = device
        self._mapped: set[int] = set()
        self._kind, self._access = cuda.CUmemAllocationProp(), cuda.CUmemAccessDesc()
        self._kind.type = cuda.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        self._access.flags = cuda.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
        for location in self._kind.location, self._access.location:
            location.type = cuda.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
            location.id = device.index or 0
        self._kind.allocFlags.gpuDirectRDMACapable = self._call(
            "cuDeviceGetAttribute",
            cuda.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED,
            self._call("cuDeviceGet", device.index or 0),
        )
        least = cuda.CUmemAllocationGranularity_flags.CU_MEM_ALLOC_GRANULARITY_MINIMUM
        self.size = int(self._call("cuMemGetAllocationGranularity", self._kind, least))
        self._reserved = size + -size % self.size
        self.address = int(self._call("cuMemAddressReserve", self._reserved, self.size, 0, 0))

    def map(self, start: int, size: int) -> None:
        """Map each granule of a range. After an error, some of them may remain mapped."""
        granules = range(start, start + size, self.size)
        for address in granules:
            handle = self._call("cuMemCreate", self.size, self._kind, 0)
            try:
                self._call("cuMemMap", address, self.size, 0, handle, 0)
                self._mapped.add(address)
            finally:
                self._call("cuMemRelease", handle)  # the mapping alone keeps the memory
        self._call("cuMemSetAccess", start, len(granules) * self.size, [self._access], 1)

    def unmap(self, start: int, size: int) -> None:
        for address in [each for each in self._mapped if start <= each < start + size]:
            self._call("cuMemUnmap", address, self.size)
            self._mapped.remove(address)

    def free_soon(self) -> None:
        """Free everything on a new thread, since the loop's thread may drop the last view."""
        try:
            threading.Thread(target=self._free, name="akv-unmap").start()
        except (RuntimeError, MemoryError):  # a pause is better than losing the memory
            self._free()

    def _free(self) -> None:
        if self._mapped and self._device.type == "cuda":
            # As `cudaFree` does: work on any stream may still use a view that has been dropped.
            torch.cuda.synchronize(self._device)
        with SideStreams(self._device).completed():
            self.unmap(self.address, self._reserved)
            self._call("cuMemAddressFree", self.address, self._reserved)

    def _call(self, name: str, *arguments: object) -> Any:
        status, *results = getattr(self._cuda, name)(*arguments)
        if status != self._cuda.CUresult.CUDA_SUCCESS:
            full = status == self._cuda.CUresult.CUDA_ERROR_OUT_OF_MEMORY
            raise OSError(errno.ENOMEM if full else errno.EIO, f"{name} failed: {status.name}")
        return results[0] if results else None


def _driver() -> Any:
    try:
        return importlib.import_module("cuda.bindings.driver")
    except ImportError as error:
        raise ConfigError(
            f"a Reservation on a GPU needs cuda-bindings, from akv-runtime[cuda]: {error}"
        ) from None
