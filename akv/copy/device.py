"""Copies for a cache on a device. They use torch alone, so they also run on host tensors.

Each call into torch releases the GIL, so views are cached to save calls.
"""

import math
from functools import lru_cache

import numpy as np
import torch

from akv.backends import Block
from akv.cache.device import SideStreams, bytes_at, upload
from akv.copy.indices import batches, bits_of, divided, rebased, steps, sums
from akv.copy.runs import BlockRun, Packing, runs_of

# Integers only: with deterministic algorithms on, torch scatters by arithmetic, which alters NaNs.
_WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_LISTED_ROWS = 1 << 14  # the indices of more rows than this are cheaper to compute on the device


class DeviceCopier:
    """A `Copier` that queues its kernels on a side stream of the calling thread.

    Args:
        device: Where the cache is.
        slots: Where the slots are. Slots on the host are pinned. Their bytes are packed in scratch
            memory on the device, and cross the bus in one copy.
    """

    def __init__(self, device: torch.device, slots: torch.device) -> None:
        self._device, self._slots, self._streams = device, slots, SideStreams(device)
        self._crosses = slots.type == "cpu"

    def gather(self, packing: Packing) -> None:
        self._copy(packing, gather=True)

    def scatter(self, packing: Packing) -> None:
        self._copy(packing, gather=False)

    def _copy(self, packing: Packing, *, gather: bool) -> None:
        first, (last, at) = packing[0][1], packing[-1]
        with self._streams.completed():
            near = slot = _rows_at(first, at + last.size - first, 0, 1, self._slots)
            if self._crosses:
                near = torch.empty(len(slot), dtype=torch.uint8, device=self._device)
                if not gather:
                    near.copy_(slot, non_blocking=True)
            for run in runs_of(packing):
                _copy_run(run, near.data_ptr() + run.address - first, self._device, gather=gather)
            if self._crosses and gather:
                slot.copy_(near, non_blocking=True)


def _copy_run(run: BlockRun, address: int, device: torch.device, *, gather: bool) -> None:
    """Copy a run that is packed at `address` on the device. This takes at most two kernels."""
    block, parts, _, pitch = run
    near = _rows_at(address, (parts - 1) * pitch + block.size // parts, 0, 1, device)
    if parts * pitch == block.size:
        copy_block(block, near, gather=gather)
        return
    spaced = near.as_strided((parts, block.size // parts), (pitch, 1))
    packed = spaced.new_empty(spaced.shape) if gather else spaced.contiguous()
    copy_block(block, packed.view(-1), gather=gather)
    if gather:
        spaced.copy_(packed)


def copy_block(block: Block, packed: torch.Tensor, *, gather: bool) -> None:
    """Queue a copy between the bytes `packed` and a block's fragments on the same device.

    The copy is one indexing kernel, however many tensors the fragments lie in. All the addresses
    from the first fragment to the last are viewed as one array of rows. A row is as large as it can
    be while every fragment is made of whole rows. The kernel touches only the fragments' rows.
    """
    (bases, offsets, width), device, address = block, packed.device, packed.data_ptr()
    listed = bases.tolist()
    first = min(listed)
    bases = rebased(bases, first)
    bits = bits_of(offsets) if len(offsets) <= _LISTED_ROWS else int(np.bitwise_or.reduce(offsets))
    row = math.gcd(width, *bases.tolist())
    if row & (row - 1):
        row = math.gcd(row, *(int(np.gcd.reduce(part)) for part in batches(offsets)))
    else:  # a power of two needs only the lowest bit of any offset, which is far quicker to find
        row = math.gcd(row, bits)
    word = math.gcd(max(_WORDS), row, first, address)
    index = _index_of(Block(bases, offsets, width), row, device)
    # No offset is above `bits`. Rounding up to a power of two lets later calls find the same view
    # in the cache of views.
    span = 1 << ((max(listed) - first + bits + width) // row).bit_length()
    slot = _rows_at(address, len(index), row, word, device)
    if gather:
        torch.index_select(_rows_at(first, span, row, word, device), 0, index, out=slot)
    else:
        _rows_at(first, span, row, word, device).index_copy_(0, index, slot)


def _index_of(block: Block, row: int, device: torch.device) -> torch.Tensor:
    """Queue the making of a list, on the device, of the rows of a block's fragments."""
    (bases, offsets, width), fragments = block, block.size // block.width
    each = width // row
    if fragments > _LISTED_ROWS:
        starts = upload(bases[:, None], device) + upload(offsets, device)
        index = starts.floor_divide_(row).view(-1)
    else:
        rows = sums(divided(bases, row), divided(offsets, row))
        if 1 < each <= _LISTED_ROWS // fragments:
            rows, each = sums(rows, steps(each, 1)), 1
        index = upload(rows, device)
    if each > 1:
        index = (index[:, None] + torch.arange(each, device=device)).view(-1)
    return index


@lru_cache(maxsize=1024)
def _rows_at(address: int, count: int, row: int, word: int, device: torch.device) -> torch.Tensor:
    """View `count` rows of `row` bytes as words or, if `row` is 0, view `count` plain bytes."""
    if not row:
        return bytes_at(address, count, device)
    return bytes_at(address, count * row, device).view(_WORDS[word]).view(count, row // word)
