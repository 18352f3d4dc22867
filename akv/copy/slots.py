"""The memory of staging slots, for peers and for stores."""

import ctypes
import weakref

import torch

from akv.cache.device import SideStreams, host_memory

ALIGNMENT = 64


class HostSlots:
    """Slots in host memory that lie end to end from `address`, which is a multiple of `ALIGNMENT`.

    Building them may block. The memory is freed with this object, so whoever gives out an address
    must keep the object for as long as that address can be touched.

    Args:
        count: How many slots there are. It may be 0.
        slot_bytes: The size of each.
        cache: The device of the cache. The slots are pinned if that is a GPU.
    """

    def __init__(self, count: int, slot_bytes: int, cache: torch.device) -> None:
        self.count, self.slot_bytes = count, slot_bytes
        size = count * slot_bytes
        padding = ALIGNMENT if cache.type == "cpu" else 0  # pinned memory is aligned already
        self._memory = host_memory(size + padding, cache)
        start = self._memory.data_ptr()
        self.address = start + -start % ALIGNMENT

    def free(self) -> None:
        """Free the memory now. The caller has proof that nothing can touch the slots any more."""
        del self._memory

    def address_of(self, slot: int) -> int:
        return self.address + slot * self.slot_bytes


class DeviceSlots:
    """At least one slot on the GPU of the cache. The arguments are those of `HostSlots`.

    The slots are one allocation, taken straight from the driver. Memory from torch may span several
    allocations, which UCX registers wrongly. It may also share an allocation with the engine's
    tensors, which UCX would then export too.
    """

    def __init__(self, count: int, slot_bytes: int, cache: torch.device) -> None:
        self.count, self.slot_bytes = count, slot_bytes
        driver, address = ctypes.CDLL("libcuda.so.1"), ctypes.c_uint64()
        with SideStreams(cache).completed():  # which gives this thread the device's context
            status = driver.cuMemAlloc_v2(
                ctypes.byref(address), ctypes.c_size_t(count * slot_bytes)
            )
        if status:
            raise MemoryError(
                f"CUDA error {status} in allocating {count * slot_bytes} bytes of slots"
            )
        self.address = address.value
        self.free = weakref.finalize(self, _free, driver, address, cache)  # it blocks
        self.free.atexit = False


def _free(driver: ctypes.CDLL, address: ctypes.c_uint64, device: torch.device) -> None:
    with SideStreams(device).completed():
        driver.cuMemFree_v2(address)
