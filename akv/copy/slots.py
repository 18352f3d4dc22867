"""The memory of staging slots, for peers and for stores."""

import torch

from akv.cache.device import SideStreams, host_memory

ALIGNMENT = 64


class SlotMemory:
    """Slots that lie end to end from `address`, which is a multiple of `ALIGNMENT`.

    Building it may block. The memory is freed with this object, so whoever lends out an address
    keeps the object for as long as that address can be touched.

    Args:
        count: How many slots there are. It may be 0.
        slot_bytes: The size of each.
        where: The device that they are on.
        cache: The device of the cache. Slots on the host are pinned if that is a GPU.
    """

    def __init__(
        self, count: int, slot_bytes: int, where: torch.device, cache: torch.device
    ) -> None:
        self.count, self.slot_bytes = count, slot_bytes
        size = count * slot_bytes
        if where.type != "cpu":
            # Torch reuses memory only within a stream, so no work of the engine's can still use it.
            with SideStreams(where).completed():
                self._memory = torch.empty(size, dtype=torch.uint8, device=where)
        elif cache.type != "cpu":
            self._memory = host_memory(size, cache)
        else:  # Only NumPy's memory is not aligned already.
            self._memory = host_memory(size + ALIGNMENT, cache)
        start = self._memory.data_ptr()
        self.address = start + -start % ALIGNMENT

    def address_of(self, slot: int) -> int:
        return self.address + slot * self.slot_bytes
