"""CUDA's events and memory calls over host memory, with the rules that the driver documents."""
# ruff: noqa: N802 - the names are the driver's

import ctypes
import itertools
import mmap
import threading
from enum import Enum
from types import SimpleNamespace

from akv.cache.device import StreamMark
from akv.cache.mappings import MAP_FIXED, libc, map_anonymous

GRANULE = 64 << 10
_NO_ACCESS = 0


class Work:
    """Work on a stream, which is over when the test says so, and the `mark` behind it."""

    def __init__(self, stream=None):
        self.mark, self.queries, self.waiter = StreamMark(stream, self._query, self._wait), 0, None
        self._over, self._failing = threading.Event(), None

    def end(self, failing=None):
        """With `failing`, which is "query" or "wait", that call raises and proves nothing."""
        self._failing = failing
        self._over.set()

    def _query(self):
        self.queries += 1
        self._check("query")
        return self._over.is_set() and not self._failing

    def _wait(self):
        self.waiter = threading.current_thread()
        assert self._over.wait(30)
        self._check("wait")

    def _check(self, call):
        if call == self._failing:
            raise RuntimeError("CUDA error: unspecified launch failure")


class _Names:
    """An enumeration whose members are their own names."""

    def __getattr__(self, name):
        return name


class Driver:
    """Touching an address without a mapping and access ends the test run."""

    CUresult = Enum("CUresult", "CUDA_SUCCESS CUDA_ERROR_OUT_OF_MEMORY")
    CUmemAllocationType = CUmemAccess_flags = CUmemLocationType = _Names()
    CUdevice_attribute = CUmemAllocationGranularity_flags = _Names()

    def __init__(self, granules):
        self.reserved, self.mapped, self.handles = {}, {}, {}
        self._room, self._numbers = granules * GRANULE, itertools.count()

    @property
    def used(self):
        """Memory lives for as long as it has a handle or a mapping."""
        return sum((dict(self.mapped.values()) | self.handles).values())

    def CUmemAllocationProp(self):
        return SimpleNamespace(location=SimpleNamespace(), allocFlags=SimpleNamespace())

    def CUmemAccessDesc(self):
        return SimpleNamespace(location=SimpleNamespace())

    def cuDeviceGet(self, ordinal):
        return self._ok(ordinal)

    def cuDeviceGetAttribute(self, attribute, device):
        return self._ok(1)

    def cuMemGetAllocationGranularity(self, prop, option):
        return self._ok(GRANULE)

    def cuMemAddressReserve(self, size, alignment, address, flags):
        start = map_anonymous(0, size + alignment, _NO_ACCESS, 0)
        self.reserved[address := start + -start % alignment] = size
        return self._ok(address)

    def cuMemAddressFree(self, address, size):
        assert not any(address <= each < address + size for each in self.mapped)
        libc.munmap(address, size)
        assert self.reserved.pop(address) == size
        return self._ok()

    def cuMemCreate(self, size, prop, flags):
        assert size % GRANULE == 0
        if self.used + size > self._room:
            return self.CUresult.CUDA_ERROR_OUT_OF_MEMORY, None
        self.handles[handle := next(self._numbers)] = size
        return self._ok(handle)

    def cuMemMap(self, address, size, offset, handle, flags):
        assert (address % GRANULE, size, offset) == (0, self.handles[handle], 0)
        assert any(0 <= address - start <= n - size for start, n in self.reserved.items())
        assert address not in self.mapped
        self.mapped[address] = handle, size
        return self._ok()

    def cuMemSetAccess(self, address, size, descriptions, count):
        assert size == sum(n for at, (_, n) in self.mapped.items() if 0 <= at - address < size)
        assert [each.flags for each in descriptions] == count * [
            "CU_MEM_ACCESS_FLAGS_PROT_READWRITE"
        ]
        map_anonymous(address, size, mmap.PROT_READ | mmap.PROT_WRITE, MAP_FIXED)
        ctypes.memset(address, 0xAB, size)  # what its last owner left
        return self._ok()

    def cuMemUnmap(self, address, size):
        assert self.mapped.pop(address)[1] == size, "only a whole mapping can be unmapped"
        map_anonymous(address, size, _NO_ACCESS, MAP_FIXED)
        return self._ok()

    def cuMemRelease(self, handle):
        del self.handles[handle]
        return self._ok()

    def _ok(self, *results):
        return self.CUresult.CUDA_SUCCESS, *results
