"""Describing memory to NIXL."""

from collections.abc import Sequence
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from akv.backends import Block, Region, merged
from akv_nixl.library import bindings
from akv_nixl.obstacles import memlock_hint

SEGMENTS = {"cpu": "DRAM_SEG", "cuda": "VRAM_SEG"}

Ints = NDArray[np.int64]


class Place(msgspec.Struct, frozen=True, array_like=True):
    memory: str
    device: int


HOST = Place("cpu", 0)


def register(agent: Any, place: Place, regions: Sequence[Region]) -> None:
    nixl = bindings()
    entries = [(address, length, place.device, "") for address, length in regions]
    try:
        agent.registerMem(nixl.nixlRegDList(getattr(nixl, SEGMENTS[place.memory]), entries))
    except nixl.nixlBackendError as error:
        raise RuntimeError(
            f"NIXL did not register {sum(each.length for each in regions):,} bytes of "
            f"{place.memory} memory ({error}), and has logged why{memlock_hint()}"
        ) from None


def ranges_of(ours: Sequence[Block], theirs: Sequence[Block]) -> tuple[Ints, Ints, Ints]:
    """Return where each range starts on our side and on theirs, and the lengths."""
    columns = [(*starts, lengths) for starts, lengths in map(merged, ours, theirs)]
    here, there, lengths = map(np.concatenate, zip(*columns, strict=True))
    return here, there, lengths


def describe(place: Place, starts: Ints, lengths: Ints) -> Any:
    nixl, table = bindings(), np.empty((len(starts), 3), np.int64)
    table[:, 0], table[:, 1], table[:, 2] = starts, lengths, place.device
    return nixl.nixlXferDList(getattr(nixl, SEGMENTS[place.memory]), table.view(np.uint64))
