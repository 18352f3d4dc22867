"""Laying entries out in a store's slot, and copying a whole batch of them in one call."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from akv.backends import Block
from akv.copy.copier import Copier
from akv.copy.host import host_bytes
from akv.copy.slots import ALIGNMENT
from akv.prefix import entries
from akv.prefix.entries import HEADER_BYTES, HEADROOM
from akv.prefix.events import PageId
from akv.prefix.slices import Payload

BATCH_BYTES = 4 << 20
"""The size of a store's slot. A batch is read, checked and copied while it is in a CPU's cache."""

_MOST_ENTRIES = 256  # in a batch, which the loop handles without yielding
_BEFORE_PAYLOAD = HEADROOM + HEADER_BYTES


class StoreEntry(NamedTuple):
    """One value in a store, and the page that it is copied from or to."""

    name: str
    start: int  # the first token that would be lost with it
    page: int
    size: int
    payload: Payload
    owner: PageId


class SlotEntry(NamedTuple):
    """An entry in a slot. Its `room` starts with the headroom that `entries.check` overwrites."""

    entry: StoreEntry
    address: int
    room: memoryview

    @property
    def value(self) -> memoryview:
        """What a store reads or writes."""
        return self.room[HEADROOM:]

    @property
    def payload(self) -> memoryview:
        return self.room[_BEFORE_PAYLOAD:]


class Batches:
    """Cuts entries into batches that fit a slot, and copies those to and from their pages.

    Args:
        copier: Copies between the cache and slots on the host.
        most: The size of a slot, unless that is more than `BATCH_BYTES` or less than an entry.
        largest: The size of the largest entry.
        cache: An address in the cache. Payloads are aligned as it is, since some CPUs copy several
            times faster between addresses that are aligned alike.
    """

    def __init__(self, copier: Copier, most: int | None, largest: int, cache: int) -> None:
        self._copier, self._lead = copier, (cache - _BEFORE_PAYLOAD) % ALIGNMENT
        wanted = min(most or BATCH_BYTES, BATCH_BYTES)
        self.slot_bytes = _aligned(max(wanted, self._lead + _pitch(largest)))

    def cut(self, wanted: Iterable[StoreEntry]) -> Iterator[list[StoreEntry]]:
        batch, used = list[StoreEntry](), self._lead
        for entry in wanted:
            if used + _pitch(entry.size) > self.slot_bytes or len(batch) == _MOST_ENTRIES:
                yield batch
                batch, used = [], self._lead
            batch.append(entry)
            used += _pitch(entry.size)
        if batch:
            yield batch

    def place(
        self, batch: Iterable[StoreEntry], slot: int, *, tight: bool = False
    ) -> list[SlotEntry]:
        """Lay a batch out in the slot at the address `slot`.

        With `tight` the payloads lie end to end, which copies faster. Each header then overlaps
        the payload before it, so the entries must be read and checked one by one, the last first.
        """
        memory, placed, start = host_bytes(slot, self.slot_bytes).data, [], self._lead
        for entry in batch:
            placed.append(SlotEntry(entry, slot + start, memory[start:][: HEADROOM + entry.size]))
            start += entry.size - HEADER_BYTES if tight else _pitch(entry.size)
        return placed

    def gather(self, batch: Sequence[SlotEntry]) -> None:
        """Fill the entries from their pages, and seal them. This blocks."""
        self._copier.gather(_blocks(batch))
        for each in batch:
            each.entry.payload.order_for_store(each.payload)
            entries.seal(each.value, each.entry.name)

    def scatter(self, batch: Sequence[SlotEntry]) -> None:
        """Copy entries that have been checked into their pages. This blocks."""
        for each in batch:
            each.entry.payload.order_for_copier(each.payload)
        if batch:
            self._copier.scatter(_blocks(batch))


def duplicate(scattered: Sequence[SlotEntry], copies: Sequence[SlotEntry]) -> None:
    """Copy entries that have been scattered into another slot, as a store keeps them."""
    for source, copy in zip(scattered, copies, strict=True):
        copy.room[:] = source.room
        copy.entry.payload.order_for_store(copy.payload)


def payload_bytes(batch: Iterable[SlotEntry]) -> int:
    return sum(each.entry.size - HEADER_BYTES for each in batch)


def _blocks(batch: Sequence[SlotEntry]) -> list[tuple[Block, int]]:
    return [
        pair
        for entry, address, _ in batch
        for pair in entry.payload.blocks(entry.page, address + _BEFORE_PAYLOAD)
    ]


def _pitch(size: int) -> int:
    return _aligned(HEADROOM + size)


def _aligned(size: int) -> int:
    return size + -size % ALIGNMENT
