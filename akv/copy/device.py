"""Copies for a cache on a device. They use torch alone, so they also run on host tensors.

Each call into torch releases the GIL, so views are cached to save calls.
"""

import math
from functools import lru_cache

import numpy as np
import torch

from akv.backends import Block
from akv.cache.device import SideStreams, bytes_at, upload
from akv.copy.indices import batches, divided, rebased, steps, sums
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
    first, far = min(listed), max(int(part.max()) for part in batches(offsets))
    bases = rebased(bases, first)
    row = math.gcd(
        width, *(int(np.gcd.reduce(part)) for part in (*batches(bases), *batches(offsets)))
    )
    word = math.gcd(max(_WORDS), row, first, address)
    rows = sums(divided(bases, row), divided(offsets, row))
    each = width // row
    if 1 < each <= _LISTED_ROWS // len(rows):
        rows, each = sums(rows, steps(each, 1)), 1
    index = upload(rows, device)
    if each > 1:
        index = (index[:, None] + torch.arange(each, device=device)).view(-1)
    # Rounding up to a power of two lets later calls find the same view in the cache of views.
    span = 1 << ((max(listed) - first + far + width) // row).bit_length()
    slot = _rows_at(address, len(index), row, word, device)
    if gather:
        torch.index_select(_rows_at(first, span, row, word, device), 0, index, out=slot)
    else:
        _rows_at(first, span, row, word, device).index_copy_(0, index, slot)


@lru_cache(maxsize=1024)
def _rows_at(address: int, count: int, row: int, word: int, device: torch.device) -> torch.Tensor:
    """View `count` rows of `row` bytes as words or, if `row` is 0, view `count` plain bytes."""
    if not row:
        return bytes_at(address, count, device)
    return bytes_at(address, count * row, device).view(_WORDS[word]).view(count, row // word)
