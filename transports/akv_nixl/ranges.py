"""Describing memory to NIXL."""

from collections.abc import Sequence
from typing import Any

import msgspec
import numpy as np

from akv.backends import Block, Region, merged
from akv.backends.blocks import Ints
from akv_nixl.library import bindings
from akv_nixl.obstacles import memlock_hint

SEGMENTS = {"cpu": "DRAM_SEG", "cuda": "VRAM_SEG"}


class MemorySpace(msgspec.Struct, frozen=True, array_like=True):
    """Where memory is: a torch device type, and that device's index."""

    memory: str
    device: int


HOST = MemorySpace("cpu", 0)


def register(agent: Any, space: MemorySpace, regions: Sequence[Region]) -> None:
    nixl = bindings()
    entries = [(address, length, space.device, "") for address, length in regions]
    try:
        agent.registerMem(nixl.nixlRegDList(getattr(nixl, SEGMENTS[space.memory]), entries))
    except nixl.nixlBackendError as error:
        raise RuntimeError(
            f"NIXL did not register {sum(each.length for each in regions):,} bytes of "
            f"{space.memory} memory ({error}), and has logged why{memlock_hint()}"
        ) from None


def ranges_of(ours: Sequence[Block], theirs: Sequence[Block]) -> tuple[Ints, Ints, Ints]:
    """Return where each range starts on our side and on theirs, and the lengths."""
    columns = [(*starts, lengths) for starts, lengths in map(merged, ours, theirs)]
    here, there, lengths = map(np.concatenate, zip(*columns, strict=True))
    return here, there, lengths


def describe(space: MemorySpace, starts: Ints, lengths: Ints) -> Any:
    nixl, table = bindings(), np.empty((len(starts), 3), np.int64)
    table[:, 0], table[:, 1], table[:, 2] = starts, lengths, space.device
    return nixl.nixlXferDList(getattr(nixl, SEGMENTS[space.memory]), table.view(np.uint64))
