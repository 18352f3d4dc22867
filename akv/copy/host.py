"""Copies within host memory. NumPy scatters twice as fast as torch, and starts no threads.

Beside a thread that runs Python, getting the GIL back takes 5 ms. So a short copy keeps the GIL,
and a long one is a single call that releases it once.
"""

import ctypes
import itertools
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from akv.backends import Block
from akv.cache.layout import Ints
from akv.copy.indices import KEEPS_GIL, bits_of, divided, paired_batches, rebased, steps, sums
from akv.copy.orders import SMALL_JOB
from akv.copy.runs import BlockRun, Packing, runs_of

SHORT_COPY = SMALL_JOB
"""A copy of up to this size takes about 0.1 ms, which is less than handing it to a thread.

Such a copy keeps the GIL. The loop may copy a small job itself, so the two limits are the same.
"""

_WIDEST_ROW = 1 << 14  # NumPy refuses a view whose length times its row overflows
_NARROWEST_ROW = 1 << 10  # narrower rows cost more than a temporary copy
_ORIGIN, _TOP = 1 << 12, 1 << 48  # Linux maps nothing outside these unless it is asked to


class _Unprintable(np.ndarray[Any, Any]):
    """An array that spans unmapped addresses, so that printing it in a traceback would crash."""

    def __repr__(self) -> str:
        return "<a view of raw addresses>"

    __str__ = __repr__


_MEMORY = _Unprintable(
    _TOP - _ORIGIN, np.uint8, memoryview((ctypes.c_char * (_TOP - _ORIGIN)).from_address(_ORIGIN))
)
"""All addresses as one array, so that one call can reach every layer's tensor."""


class HostCopier:
    """A `Copier` for a cache on the host."""

    def gather(self, packing: Packing) -> None:
        for side in _by_side(packing):
            for block, address in side:
                if block.size <= SHORT_COPY or not _take(block, address):
                    _index(BlockRun(block, 1, address, block.size), gather=True)

    def scatter(self, packing: Packing) -> None:
        for side in _by_side(packing):
            for run in runs_of(side):
                _index(run, gather=False)


def host_bytes(address: int, size: int) -> NDArray[np.uint8]:
    """View host memory that somebody else keeps allocated."""
    return np.ndarray(size, np.uint8, _MEMORY, address - _ORIGIN)


def _by_side(packing: Packing) -> Sequence[Packing]:
    """Split a packing into the blocks above the slot's address and those below. See `_span`."""
    if len(packing) == 1 and len(packing[0][0].bases) == 1:
        return [packing]
    sides: tuple[list[tuple[Block, int]], ...] = [], []
    for block, address in packing:
        is_below = (block.bases < address).tobytes()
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


def _span(bases: Ints, slot: int, slot_end: int) -> tuple[int, int]:
    """Return a range of addresses that includes a block's fragments but not the slot.

    NumPy copies twice between arrays that may overlap, so the view of the cache must leave the slot
    out. The fragments must all lie on one side of the slot.
    """
    first = int(bases[0])
    start, stop = (_ORIGIN, slot) if first < slot else (slot_end, _TOP)
    return first if len(bases) == 1 else start, stop


def _take(block: Block, address: int) -> bool:
    """Gather with `np.take`, which needs no temporary copy.

    Return false, having done nothing, if the fragments do not divide into wide enough rows.
    """
    bases, offsets, width = block
    first = int(bases[0])
    bits = width | bits_of(offsets) | (len(bases) > 1 and bits_of(bases, first))
    if (row := min(bits & -bits, 1 << 30)) < min(width, _NARROWEST_ROW):
        return False
    start, stop = _span(bases, address, address + block.size)
    start += (first - start) % row
    rows = divided(offsets, row)
    if width > row:
        rows = sums(rows, steps(width // row, 1))
    if len(bases) > 1:
        rows = sums(divided(rebased(bases, start), row), rows)
    source = _view(start, ((stop - start) // row,), (row,), row)
    # Every index is in range. "clip" only spares a temporary copy.
    source.take(rows, out=_view(address, rows.shape, (row,), row), mode="clip")
    return True


def _index(run: BlockRun, *, gather: bool) -> None:
    """Copy a run by indexing: first as rows of one size, and then the rest of each fragment."""
    size, width = run.block.size, run.block.width
    row = min(width, _WIDEST_ROW)
    if size > SHORT_COPY:  # there must be enough rows for NumPy to release the GIL
        row = min(row, 1 << (size // (KEEPS_GIL + 1)).bit_length() - 1)
    whole, rest = divmod(width, row)
    _copy_rows(run, 0, whole, row, gather=gather)
    if rest:
        _copy_rows(run, width - rest, 1, rest, gather=gather)


def _copy_rows(run: BlockRun, skip: int, count: int, row: int, *, gather: bool) -> None:
    """Copy `count` rows of each fragment, from `skip` bytes into it."""
    (bases, offsets, width), parts, address, pitch = run
    each = len(bases) // parts * len(offsets)
    start, stop = _span(bases, address, address + (parts - 1) * pitch + each * width)
    paged = _view(start + skip, (stop - start - skip - row + 1,), (1,), row)
    rows = offsets if count == 1 else sums(offsets, steps(count, row))
    if len(bases) > 1:
        rows = sums(rebased(bases, start), rows)
    if count * row == width and (parts == 1 or pitch == each * width):
        packed = _view(address, rows.shape, (row,), row)  # NumPy is faster with one axis
    else:
        rows = rows.reshape(parts, each, count)
        packed = _view(address + skip, rows.shape, (pitch, width, row), row)
    if packed.nbytes <= SHORT_COPY and rows.size > KEEPS_GIL:
        calls = list(paired_batches(rows, packed))
    elif packed.nbytes <= SHORT_COPY or packed.ndim == 1:
        calls = [(rows, packed)]
    else:  # NumPy would copy rows with gaps to a buffer first, unless each is an axis of bytes
        paged, calls = paged[:, None].view(np.uint8), [(rows, packed[..., None].view(np.uint8))]
    for some, place in calls:
        if gather:
            place[...] = paged[some]
        else:
            paged[some] = place


def _view(address: int, shape: tuple[int, ...], strides: tuple[int, ...], row: int) -> NDArray[Any]:
    return _Unprintable(shape, _opaque(row), _MEMORY, address - _ORIGIN, strides)


@lru_cache(maxsize=256)
def _opaque(size: int) -> np.dtype[np.void]:
    return np.dtype(f"V{size}")
