"""Filling and examining a worker's memory.

Every byte is made and compared on the host, a block at a time, so a GPU's memory takes the same
code as the host's. Each function returns only when the device has finished its work.
"""

import ctypes
from collections.abc import Iterator

import numpy as np
import torch
from numpy.typing import NDArray

from akv.backends import Region
from akv.cli.bench.workload import Workload
from akv.cli.qualify.marks import MARK_BITS, Mark
from akv.cli.qualify.records import Comparison

_BLOCK = 1 << 20
_WORD = 8
_EVERY_BYTE = 0x0101010101010101
_ODD = np.uint64(0x9E3779B97F4A7C15)


def write_pattern(memory: torch.Tensor, mark: Mark) -> None:
    """Give each word a hash of its position, and each of its bytes the mark."""
    for start in range(0, memory.nbytes, _BLOCK):
        block = memory[start : start + _BLOCK]
        words = np.arange(start // _WORD, (start + block.nbytes) // _WORD, dtype=np.uint64)
        block.copy_(torch.from_numpy(_pattern(words, mark).view(np.uint8)))
    _synchronize(memory)


def fill(memory: torch.Tensor, mark: Mark) -> None:
    memory.fill_(int(mark))
    _synchronize(memory)


def count(memory: torch.Tensor, mark: Mark) -> int:
    """Return how many bytes have the mark."""
    return sum(int(np.count_nonzero(block & MARK_BITS == mark.value)) for block in _blocks(memory))


def compare(memory: torch.Tensor, moved: Workload, mark: Mark) -> Comparison:
    """Compare a pool that was blank with what it should hold after `moved`."""
    size = moved.fragment_bytes
    fragments = memory[: memory.nbytes // size * size].view(torch.int64).view(-1, size // _WORD)
    within = np.arange(size // _WORD, dtype=np.uint64)
    wrong, outside, step = 0, 0, max(1, _BLOCK // size)
    _synchronize(memory)
    for start in range(0, len(moved.sources), step):
        sources, destinations = (places[start : start + step] for places in moved[1:])
        arrived = fragments[torch.from_numpy(destinations)].cpu().numpy().view(np.uint8)
        words = sources.astype(np.uint64)[:, None] * np.uint64(len(within)) + within
        wrong += int(np.count_nonzero(arrived != _pattern(words, mark).view(np.uint8)))
        outside -= int(np.count_nonzero(arrived))
    outside += sum(int(np.count_nonzero(block)) for block in _blocks(memory))
    return Comparison(moved.total_bytes, wrong, outside)


def view(region: Region, device: torch.device) -> torch.Tensor:
    """Return a runtime's slots as a tensor, which must not outlive the runtime."""
    if device.type == "cpu":
        buffer = (ctypes.c_uint8 * region.length).from_address(region.address)
        return torch.frombuffer(buffer, dtype=torch.uint8)
    slots = torch.as_tensor(_OnDevice(region), device=device)
    if slots.data_ptr() != region.address:
        raise ValueError("torch has copied the slots, so that they cannot be watched")
    return slots


class _OnDevice:
    def __init__(self, region: Region) -> None:
        self.__cuda_array_interface__ = {
            "shape": (region.length,),
            "typestr": "|u1",
            "data": (region.address, False),
            "version": 2,
        }


def _pattern(words: NDArray[np.uint64], mark: Mark) -> NDArray[np.uint64]:
    """Turn positions into the words that belong there, in place."""
    words *= _ODD
    words ^= words >> np.uint64(29)
    words *= _ODD
    words ^= words >> np.uint64(32)
    words &= np.uint64((0xFF - MARK_BITS) * _EVERY_BYTE)
    words |= np.uint64(mark * _EVERY_BYTE)
    return words


def _blocks(memory: torch.Tensor) -> Iterator[NDArray[np.uint8]]:
    _synchronize(memory)
    return (memory[at : at + _BLOCK].cpu().numpy() for at in range(0, memory.nbytes, _BLOCK))


def _synchronize(memory: torch.Tensor) -> None:
    """Wait for the whole device, since a late copy may be on a stream that only UCX can name."""
    if memory.is_cuda:
        torch.cuda.synchronize(memory.device)
