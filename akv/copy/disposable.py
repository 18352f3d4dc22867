"""Slots for a gateway that cannot prove that its writes have stopped.

The slots belong to that gateway alone. When it closes, their memory goes back to the kernel, which
keeps any of it that a device still has pinned. Their addresses stay reserved for the life of the
process. So a late write, by a network card or by a thread, lands where nobody will ever read.
"""

import mmap
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch

from akv.backends import Gateway, Region
from akv.cache.mappings import MAP_NORESERVE, libc, map_anonymous

_READ_AND_WRITE = mmap.PROT_READ | mmap.PROT_WRITE


class GatewayWithSlots:
    """A gateway together with its own slots, which are `size` new bytes at `slots_at`.

    Building it opens the gateway, and blocks. Every call but `close` is passed on to the gateway.

    Args:
        cache: The device of the cache. The slots are pinned if that is a GPU.
    """

    def __init__(
        self, open_with: Callable[[list[Region]], Gateway], size: int, cache: torch.device
    ) -> None:
        self.slots_at = address = map_anonymous(0, size, _READ_AND_WRITE, MAP_NORESERVE)
        with ExitStack() as stack:
            stack.callback(_advise, address, size, mmap.MADV_DONTNEED)
            _advise(address, size, mmap.MADV_HUGEPAGE)
            if cache.type != "cpu":
                _call_cuda(cache, "cudaHostRegister", address, size, 0)
                stack.callback(_call_cuda, cache, "cudaHostUnregister", address)
            self._gateway = open_with([Region(address, size)])
            self._taken = stack.pop_all()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._gateway, name)

    def close(self) -> None:
        self._gateway.close()
        self._taken.close()


def _advise(address: int, size: int, advice: int) -> None:
    """Advise the kernel. If it refuses, the slots are slower or stay resident, but are safe."""
    libc.madvise(address, size, advice)


def _call_cuda(device: torch.device, name: str, *arguments: int) -> None:
    with torch.cuda.device(device):  # or it would open a context on device 0
        status = getattr(torch.cuda.cudart(), name)(*arguments)  # type: ignore[no-untyped-call]
        torch.cuda.check_error(int(status))
