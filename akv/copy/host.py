"""Copies within host memory. NumPy scatters twice as fast as torch, and starts no threads.

Beside a thread that runs Python, getting the GIL back takes 5 ms. So a short copy keeps the GIL,
and a long one is a single call that releases it once.
"""

import ctypes
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from akv.backends import Block
from akv.cache.layout import Ints
from akv.copy.indices import KEEPS_GIL, extremes, in_step, pieces, steps, sums
from akv.copy.runs import Run, runs_of

SHORT_COPY = 1 << 20
"""A copy of up to this size takes about 0.1 ms, which is less than handing it to a thread."""

_WIDEST_ROW = 1 << 14  # NumPy refuses a view whose length times its row overflows
_NARROWEST_ROW = 1 << 10  # narrower rows cost more than a temporary copy
_ORIGIN = 1 << 12
_MEMORY = np.frombuffer(memoryview((ctypes.c_char * (1 << 56)).from_address(_ORIGIN)), np.uint8)
"""All addresses as one array, so that one call can reach every layer's tensor."""


class HostCopier:
    def gather(self, packing: Sequence[tuple[Block, int]]) -> None:
        for side in _by_side(packing):
            for block, address in side:
                if block.size <= SHORT_COPY or not _take(block, address):
                    _index(Run(block, 1, address, block.size), gather=True)

    def scatter(self, packing: Sequence[tuple[Block, int]]) -> None:
        for side in _by_side(packing):
            for run in runs_of(side):
                _index(run, gather=False)


def host_bytes(address: int, size: int) -> NDArray[np.uint8]:
    """View host memory that somebody else keeps allocated."""
    return _MEMORY[address - _ORIGIN :][:size]


def _by_side(packing: Sequence[tuple[Block, int]]) -> Sequence[list[tuple[Block, int]]]:
    """Part the tensors above the slot from those below it. NumPy copies twice across a slot."""
    sides: tuple[list[tuple[Block, int]], ...] = [], []
    for block, address in packing:
        is_below = (block.bases < address - int(block.offsets[0])).tobytes()
        if (1 - is_below[0]) not in is_below:
            sides[is_below[0]].append((block, address))
            continue
        first = 0
        for side, some in itertools.groupby(is_below):
            stop = first + len(list(some))
            part = block._replace(bases=block.bases[first:stop])
            sides[side].append((part, address))
            first, address = stop, address + part.size
    return sides


def _take(block: Block, address: int) -> bool:
    """Gather with no temporary copy, if rows of one size tile all the fragments."""
    bases, offsets, width = block
    (low, high), (near, far) = extremes(bases), extremes(offsets)
    bases, offsets = sums(bases, np.array([-low])), sums(offsets, np.array([-near]))
    bits = width
    for piece in (*pieces(bases), *pieces(offsets)):
        bits |= int(np.bitwise_or.reduce(piece))
    if (row := min(bits & -bits, _WIDEST_ROW)) < min(width, _NARROWEST_ROW):
        return False
    for piece in (*pieces(bases), *pieces(offsets)):
        piece //= row
    rows = sums(bases, sums(offsets, steps(width // row, 1)))
    source = _view(low + near, ((high - low + far - near + width) // row,), (row,), row)
    # Every index is in range. "clip" only spares a temporary copy.
    source.take(rows, out=_view(address, rows.shape, (row,), row), mode="clip")
    return True


def _index(run: Run, *, gather: bool) -> None:
    """Copy a run as rows of one size, and then what is left of each fragment."""
    size, width = run.block.size, run.block.width
    row = min(width, _WIDEST_ROW)
    if size > SHORT_COPY:  # there must be enough rows for NumPy to release the GIL
        row = min(row, 1 << (size // (KEEPS_GIL + 1)).bit_length() - 1)
    whole, rest = divmod(width, row)
    _copy_rows(run, 0, whole, row, gather=gather)
    if rest:
        _copy_rows(run, width - rest, 1, rest, gather=gather)


def _copy_rows(run: Run, skip: int, count: int, row: int, *, gather: bool) -> None:
    """Copy `count` rows of each fragment, from `skip` bytes into it."""
    (bases, offsets, width), parts, address, pitch = run
    (low, high), (near, far) = extremes(bases), extremes(offsets)
    paged = _view(low + near + skip, (high - low + far - near + (count - 1) * row + 1,), (1,), row)
    shape = parts, len(bases) // parts * len(offsets), count
    packed = _view(address + skip, shape, (pitch, width, row), row)
    rows: Ints = sums(bases, sums(offsets, steps(count, row, -low - near))).reshape(shape)
    if packed.flags.c_contiguous:  # NumPy is faster with one axis
        rows, packed = rows.ravel(), packed.ravel()
    if packed.nbytes <= SHORT_COPY:
        calls = list(in_step(rows, packed))
    elif packed.ndim == 1:
        calls = [(rows, packed)]
    else:  # NumPy would copy rows with gaps to a buffer first, unless each is an axis of bytes
        paged, calls = paged[:, None].view(np.uint8), [(rows, packed[..., None].view(np.uint8))]
    for some, place in calls:
        if gather:
            place[...] = paged[some]
        else:
            paged[some] = place


def _view(address: int, shape: tuple[int, ...], strides: tuple[int, ...], row: int) -> NDArray[Any]:
    return np.ndarray(shape, f"V{row}", _MEMORY, address - _ORIGIN, strides)
