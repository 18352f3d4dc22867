"""Addresses for the pages of an elastic pool, with memory behind only some of them."""

import ctypes
import math
import mmap
import platform
import weakref
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

from akv.cache.device_memory import DeviceMemory
from akv.cache.mappings import MAP_FIXED, MAP_NORESERVE, last_error, libc, map_anonymous
from akv.errors import ConfigError, LayoutError, PageError
from akv.ticket import is_count

_NODES = Path("/sys/devices/system/node")
_MPOL_BIND = 2
# The protection of addresses with no memory. They stay readable, so that a debugger which prints a
# stale view shows zeros and does not crash.
_GAP = mmap.PROT_READ
_MBIND = {"x86_64": 237, "aarch64": 235}  # system call numbers, since libc has no wrapper


class Reservation:
    """Stands in for a tensor whose first axis is `page`, and at first takes no memory.

    Page `n` is always at `address + n * page_stride`. `Cache.grow` puts memory behind a range of
    pages, and `Cache.shrink` takes it away.

    Args:
        device: The host, or a CUDA device, which needs the extra `cuda`.

    Attributes:
        address: Where page 0 is.
        page_stride: The bytes from one page to the next.
        alignment: A range starts and stops at multiples of this many pages.
    """

    def __init__(
        self, shape: Sequence[int], dtype: torch.dtype, device: torch.device | str = "cpu"
    ) -> None:
        sizes = isinstance(shape, Sequence) and shape and all(is_count(n) and n for n in shape)
        if not sizes or not isinstance(dtype, torch.dtype):
            raise LayoutError(
                f"expected positive sizes and a torch dtype, not {shape!r}, {dtype!r}"
            )
        self.page_stride: int = math.prod(map(int, shape[1:])) * dtype.itemsize
        size, place = int(shape[0]) * self.page_stride, _usable(device)
        try:
            memory = _memory_for(size, place)
        except OSError as error:
            raise LayoutError(f"cannot reserve addresses for {size} bytes: {error}") from None
        self.address = memory.bytes.data_ptr()
        self.alignment = memory.granule // math.gcd(memory.granule, self.page_stride)
        whole = memory.bytes.view(dtype).view(*map(int, shape))
        self.internals = ReservationInternals(memory, whole, self.page_stride)

    def tensor(self, pages: range) -> torch.Tensor:
        """View mapped pages. After a shrink, writing to the view faults, and on a GPU reading too.

        Raises:
            PageError: One of them is not mapped.
        """
        inside = isinstance(pages, range) and pages.step == 1 and pages.start >= 0
        mapped = self.internals.mapped
        if not inside or np.count_nonzero(mapped[pages.start : pages.stop]) < len(pages):
            raise PageError(f"{pages!r} is not a range of mapped pages")
        return self.internals.whole[pages.start : pages.start + len(pages)]


class ReservationInternals:
    """What the rest of akv uses of a `Reservation`. It is not part of the public API.

    Attributes:
        whole: A tensor over all the reserved pages, whether they are mapped or not.
        mapped: Whether each page has memory behind it.
    """

    def __init__(
        self, memory: "_HostMemory | DeviceMemory", whole: torch.Tensor, page_stride: int
    ) -> None:
        self._memory, self._address, self._stride = memory, whole.data_ptr(), page_stride
        self.whole, self.mapped = whole, np.zeros(len(whole), np.bool_)

    def commit(self, pages: range, domain: int | None) -> None:
        self._memory.commit(*self._extent(pages), domain)
        self.mapped[pages.start : pages.stop] = True

    def decommit(self, pages: range) -> None:
        self.mapped[pages.start : pages.stop] = False
        self._memory.decommit(*self._extent(pages))

    def _extent(self, pages: range) -> tuple[int, int]:
        return self._address + pages.start * self._stride, len(pages) * self._stride


class _HostMemory:
    """A range of reserved addresses on the host, with the same interface as `DeviceMemory`."""

    granule = mmap.PAGESIZE

    def __init__(self, size: int) -> None:
        address = map_anonymous(0, size, _GAP, MAP_NORESERVE)
        addresses = (ctypes.c_uint8 * size).from_address(address)
        # Not at exit, when a write in doubt may still be landing.
        weakref.finalize(addresses, libc.munmap, address, size).atexit = False
        self.bytes = torch.frombuffer(addresses, dtype=torch.uint8)

    def commit(self, start: int, size: int, domain: int | None) -> None:
        """Map zeroed memory. This blocks while it faults the memory in, so no transfer has to."""
        map_anonymous(start, size, mmap.PROT_READ | mmap.PROT_WRITE, MAP_FIXED)
        if domain is not None and len(numa_nodes()) > 1:
            bind(start, size, domain)
        ctypes.memset(start, 0, size)

    def decommit(self, start: int, size: int) -> None:
        map_anonymous(start, size, _GAP, MAP_FIXED | MAP_NORESERVE)


def _memory_for(size: int, device: torch.device) -> _HostMemory | DeviceMemory:
    return _HostMemory(size) if device.type == "cpu" else DeviceMemory(size, device)


def _usable(given: torch.device | str) -> torch.device:
    try:
        device = torch.device(given)
    except (RuntimeError, TypeError) as error:
        raise LayoutError(f"{given!r} is not a device: {error}") from None
    if device.type == "cpu":
        return device
    if device.type != "cuda" or (device.index or 0) >= torch.cuda.device_count():
        raise LayoutError(f"{device} is neither the host nor a CUDA device that torch can see")
    return torch.device("cuda", torch.cuda.current_device()) if device.index is None else device


def numa_nodes() -> list[int]:
    return sorted(int(path.name.removeprefix("node")) for path in _NODES.glob("node[0-9]*"))


def bind(start: int, size: int, node: int) -> None:
    """Have memory that has not been touched yet come from one NUMA node."""
    if node not in (nodes := numa_nodes()):
        raise ConfigError(f"domain {node} is not one of this host's NUMA nodes, {nodes}")
    mask = ctypes.create_string_buffer((1 << node).to_bytes(node // 64 * 8 + 8, "little"))
    call, *arguments, bits, flags = map(
        ctypes.c_long, (_MBIND[platform.machine()], start, size, _MPOL_BIND, node + 2, 0)
    )
    if libc.syscall(call, *arguments, mask, bits, flags):
        raise last_error()
