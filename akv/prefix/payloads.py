"""Where the bytes of an entry's payload lie in a page, described as blocks for a copier."""

from collections.abc import Iterator, Sequence
from itertools import accumulate

import numpy as np

from akv.backends import Block


class Payload:
    """Describes the payload of one slice, for any page.

    Buffers of one shape make one block. Where shapes alternate, as keys do with their scales, a
    copier therefore takes the buffers in another order than a store keeps them in.

    Args:
        buffers: In the order of an entry, each buffer's fragments in page 0 and its page stride.
    """

    def __init__(self, buffers: Sequence[tuple[Block, int]]) -> None:
        alike: dict[tuple[bytes, int, int], list[int]] = {}
        for number, (block, stride) in enumerate(buffers):
            alike.setdefault((block.offsets.tobytes(), block.width, stride), []).append(number)
        self._blocks: list[tuple[Block, int, int]] = []  # with its page stride, and its place
        self.size = 0
        for numbers in alike.values():
            block, stride = buffers[numbers[0]]
            block = block._replace(bases=np.concatenate([buffers[n][0].bases for n in numbers]))
            self._blocks.append((block, stride, self.size))
            self.size += block.size
        order = [number for numbers in alike.values() for number in numbers]
        self._for_copier, self._for_store = list[slice](), list[slice]()
        if order != sorted(order):
            stored = _end_to_end([block.size for block, _ in buffers])
            copied = dict(zip(order, _end_to_end([buffers[n][0].size for n in order]), strict=True))
            self._for_copier = [stored[number] for number in order]
            self._for_store = [copied[number] for number in sorted(order)]

    def blocks(self, page: int, address: int) -> Iterator[tuple[Block, int]]:
        """Describe a copy between `page` and a payload at `address`, in a copier's order."""
        for (bases, offsets, width), stride, place in self._blocks:
            yield Block(bases + page * stride, offsets, width), address + place

    def order_for_copier(self, payload: memoryview) -> None:
        _reorder(payload, self._for_copier)

    def order_for_store(self, payload: memoryview) -> None:
        _reorder(payload, self._for_store)


def _end_to_end(sizes: list[int]) -> list[slice]:
    return [slice(stop - size, stop) for size, stop in zip(sizes, accumulate(sizes), strict=True)]


def _reorder(payload: memoryview, parts: list[slice]) -> None:
    if parts:
        payload[:] = b"".join([payload[part] for part in parts])
