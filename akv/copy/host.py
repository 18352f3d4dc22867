"""Copies within host memory. NumPy scatters twice as fast as torch, and starts no threads.

Beside a thread that runs Python, getting the GIL back takes 5 ms. So a short copy keeps the GIL,
and a long one is a single call that releases it once.
"""

import ctypes
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from akv.backends import Block
from akv.cache.layout import Ints

SHORT_COPY = 1 << 20
"""A copy of up to this size takes about 0.1 ms, which is less than handing it to a thread."""

_KEEPS_GIL = 500  # NumPy's indexing releases the GIL for more elements than this
_WIDEST_ROW = 1 << 14  # NumPy refuses a view whose length times its row overflows
_NARROWEST_ROW = 1 << 10  # narrower rows cost more than a temporary copy
_ORIGIN = 1 << 12
_MEMORY = np.frombuffer((ctypes.c_char * (1 << 56)).from_address(_ORIGIN), np.uint8)
"""All addresses as one array, so that one call can reach every layer's tensor."""


class HostCopier:
    def gather(self, packing: Sequence[tuple[Block, int]]) -> None:
        for block, address in _clear_of_slots(packing):
            if block.size <= SHORT_COPY or not _take(block, address):
                _index(block.starts(), block.width, address, block.width, gather=True)

    def scatter(self, packing: Sequence[tuple[Block, int]]) -> None:
        for block, address in _clear_of_slots(packing):
            _index(block.starts(), block.width, address, block.width, gather=False)


def host_bytes(address: int, size: int) -> NDArray[np.uint8]:
    """View host memory that somebody else keeps allocated."""
    return _MEMORY[address - _ORIGIN :][:size]


def _clear_of_slots(packing: Sequence[tuple[Block, int]]) -> Iterator[tuple[Block, int]]:
    """Split blocks whose tensors lie on both sides of the slot, or NumPy would copy them twice."""
    for block, address in packing:
        if len(block.bases) == 1:
            yield block, address
            continue
        first = 0
        for _, run in itertools.groupby((block.bases < address).tolist()):
            stop = first + len(list(run))
            part = block._replace(bases=block.bases[first:stop])
            yield part, address
            first, address = stop, address + part.size


def _take(block: Block, address: int) -> bool:
    """Gather with no temporary copy, if rows of one size tile all the fragments."""
    starts, width = block.starts(), block.width
    first = int(starts.min())
    starts -= first
    bits = width | int(np.bitwise_or.reduce(starts))
    if (row := min(bits & -bits, _WIDEST_ROW)) < min(width, _NARROWEST_ROW):
        return False
    rows = _split(starts, width, row).ravel() // row
    source = _view(first, (int(rows.max()) + 1,), (row,), row)
    # Every index is in range. "clip" only spares a temporary copy.
    source.take(rows, out=_view(address, rows.shape, (row,), row), mode="clip")
    return True


def _index(starts: Ints, width: int, address: int, pitch: int, *, gather: bool) -> None:
    """Copy fragments to or from a slot in which they start `pitch` bytes apart."""
    size = len(starts) * width
    row = min(width, _WIDEST_ROW)
    if size > SHORT_COPY:
        row = min(row, 1 << (size // (_KEEPS_GIL + 1)).bit_length() - 1)
    first = int(starts.min())
    rows = _split(starts - first, width, row)
    paged = _view(first, (int(starts.max()) - first + width - row + 1,), (1,), row)
    packed = _view(address, rows.shape, (pitch, row), row)
    if packed.flags.c_contiguous:  # NumPy is faster with one axis
        rows, packed = rows.ravel(), packed.ravel()
    if gather:
        packed[...] = paged[rows]
    else:
        paged[rows] = packed
    if rest := width % row:
        _index(starts + (width - rest), rest, address + width - rest, pitch, gather=gather)


def _split(starts: Ints, width: int, row: int) -> Ints:
    """Return the start of each whole row of each fragment."""
    if width == row:
        return starts[:, None]
    return starts[:, None] + np.array(range(0, width - row + 1, row))  # `arange` releases the GIL


def _view(address: int, shape: tuple[int, ...], strides: tuple[int, ...], row: int) -> NDArray[Any]:
    return np.ndarray(shape, f"V{row}", _MEMORY, address - _ORIGIN, strides)
