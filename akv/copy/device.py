"""Copies for a cache on a device. They use torch alone, so they also run on host tensors."""

import math
from collections.abc import Sequence

import numpy as np
import torch

from akv.backends import Block
from akv.cache.device import SideStreams, bytes_at, upload
from akv.copy.runs import Run, runs_of

# Integers only: with deterministic algorithms on, torch scatters by arithmetic, which alters NaNs.
_WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class DeviceCopier:
    """Copies on a side stream of the calling thread.

    Args:
        device: Where the cache is.
        slots: Where the slots are. Those on the host are pinned, and cross the bus in one piece.
    """

    def __init__(self, device: torch.device, slots: torch.device) -> None:
        self._device, self._slots, self._streams = device, slots, SideStreams(device)
        self._crosses = slots.type == "cpu"

    def gather(self, packing: Sequence[tuple[Block, int]]) -> None:
        self._copy(packing, gather=True)

    def scatter(self, packing: Sequence[tuple[Block, int]]) -> None:
        self._copy(packing, gather=False)

    def _copy(self, packing: Sequence[tuple[Block, int]], *, gather: bool) -> None:
        first, (last, at) = packing[0][1], packing[-1]
        with self._streams.completed():
            near = slot = bytes_at(first, at + last.size - first, self._slots)
            if self._crosses:
                near = torch.empty(len(slot), dtype=torch.uint8, device=self._device)
                if not gather:
                    near.copy_(slot, non_blocking=True)
            for run in runs_of(packing):
                _copy_run(run, near[run.address - first :], gather=gather)
            if self._crosses and gather:
                slot.copy_(near, non_blocking=True)


def _copy_run(run: Run, near: torch.Tensor, *, gather: bool) -> None:
    """Queue at most two kernels, however many parts the run has. It starts where `near` does."""
    block, parts, _, pitch = run
    if parts * pitch == block.size:
        copy_block(block, near[: block.size], gather=gather)
        return
    spaced = near.as_strided((parts, block.size // parts), (pitch, 1))
    packed = spaced.new_empty(spaced.shape) if gather else spaced.contiguous()
    copy_block(block, packed.view(-1), gather=gather)
    if gather:
        spaced.copy_(packed)


def copy_block(block: Block, packed: torch.Tensor, *, gather: bool) -> None:
    """Queue a copy between the bytes `packed` and fragments on the same device.

    It is one indexing kernel, however many tensors the fragments lie in. That sees all from the
    first to the last as rows of the greatest size that tiles them, and touches only theirs.
    """
    starts, width = block.starts(), block.width
    first = int(starts.min())
    offsets = starts - first
    row = math.gcd(width, int(np.gcd.reduce(offsets)))
    word = math.gcd(max(_WORDS), row, first, packed.data_ptr(), packed.storage_offset())
    paged, packed = (
        each.view(_WORDS[word]).view(-1, row // word)
        for each in (bytes_at(first, int(offsets.max()) + width, packed.device), packed)
    )
    rows = upload(offsets // row, packed.device)
    if width > row:
        rows = (rows[:, None] + torch.arange(width // row, device=packed.device)).view(-1)
    if gather:
        torch.index_select(paged, 0, rows, out=packed)
    else:
        paged.index_copy_(0, rows, packed)
