"""The host memory of a memory tier."""

import ctypes
import mmap
from contextlib import suppress
from pathlib import Path

import psutil
import torch

from akv.cache.device import SideStreams

_PORTABLE = 1  # CU_MEMHOSTREGISTER_PORTABLE
_CONTAINER_LIMITS = "/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"


class TierMemory:
    """One range of host memory, which is pinned if `device` is a GPU. Building it may block.

    Torch's own pinned memory would round the size up to a power of two, and never give it back.

    Raises:
        MemoryError, OSError: The host, the container or the driver cannot give so much.
    """

    def __init__(self, size: int, device: torch.device) -> None:
        if size > (limit := memory_limit()):  # or the process would be killed once the tier fills
            raise MemoryError(f"it needs {size} bytes, and this host or container has {limit}")
        self._mapping = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        # A fork would otherwise copy all of a pinned tier, and a core dump would write it.
        for advice in mmap.MADV_HUGEPAGE, mmap.MADV_DONTFORK, mmap.MADV_DONTDUMP:
            with suppress(OSError):  # a kernel may lack one
                self._mapping.madvise(advice)
        self.bytes = torch.frombuffer(self._mapping, dtype=torch.uint8)
        self.address, self._device = self.bytes.data_ptr(), device
        if status := self._call("cuMemHostRegister_v2", ctypes.c_size_t(size), _PORTABLE):
            raise MemoryError(f"CUDA error {status} in pinning {size} bytes")

    def free(self) -> str | None:
        """Give the memory back. The caller has proof that nothing reads or writes it any more.

        The addresses stay mapped for as long as any tensor refers to them. This may block. It
        returns the cause if the memory could not be given back.
        """
        try:
            if status := self._call("cuMemHostUnregister"):
                return f"CUDA error {status} in unpinning it"
            self._mapping.madvise(mmap.MADV_DONTNEED)
            self._mapping.madvise(mmap.MADV_DOFORK)  # or a child could unmap something else there
        except (OSError, RuntimeError) as error:
            return repr(error)
        return None

    def _call(self, name: str, *arguments: object) -> int:
        if self._device.type == "cpu":
            return 0
        call = getattr(ctypes.CDLL("libcuda.so.1"), name)
        with SideStreams(self._device).completed():  # which gives this thread the device's context
            return int(call(ctypes.c_void_p(self.address), *arguments))


def memory_limit() -> int:
    """Return how much memory this host has, or the container's limit if that is less."""
    limits = [psutil.virtual_memory().total]
    for path in _CONTAINER_LIMITS:
        with suppress(OSError, ValueError):  # with no limit, the file says "max"
            limits.append(int(Path(path).read_text()))
    return min(limits)
