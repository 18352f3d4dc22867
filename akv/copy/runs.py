"""Finding the blocks of a packing that one indexing call can copy together."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from akv.backends import Block

Packing = Sequence[tuple[Block, int]]
"""Blocks of the cache, each with the address in a slot from which its fragments lie end to end."""


class BlockRun(NamedTuple):
    """Blocks of the same shape, joined into one `block` of so many `parts`.

    In the slot, the first part is at `address`, and the parts start `pitch` bytes apart.
    """

    block: Block
    parts: int
    address: int
    pitch: int


def runs_of(packing: Packing) -> Iterator[BlockRun]:
    """Join blocks that differ only in their bases, as the entries of a store's batch do."""
    if len(packing) == 1:
        yield _joined(packing)
        return
    alike: dict[tuple[int, bytes, int], list[tuple[Block, int]]] = {}
    for block, address in packing:
        some = alike.setdefault((len(block.bases), block.offsets.tobytes(), block.width), [])
        if len(some) > 1 and address - some[-1][1] != some[1][1] - some[0][1]:
            yield _joined(some)
            some.clear()
        some.append((block, address))
    yield from map(_joined, alike.values())


def _joined(some: Packing) -> BlockRun:
    first, address = some[0]
    if len(some) == 1:
        return BlockRun(first, 1, address, first.size)
    bases = np.concatenate([block.bases for block, _ in some])
    return BlockRun(first._replace(bases=bases), len(some), address, some[1][1] - address)
