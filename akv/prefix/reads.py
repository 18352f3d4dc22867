"""Filling pages from the stores. A store writes into a slot, and only checked bytes go further."""

import asyncio
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from itertools import chain

import anyio

from akv.backends import Store
from akv.copy.host import SHORT_COPY
from akv.outcomes import Shortfall
from akv.prefix import entries
from akv.prefix.batches import Batches, SlotEntry, StoreEntry, duplicate, payload_bytes
from akv.prefix.job import THREADS, StoreJob
from akv.prefix.pacing import QueuePosition
from akv.prefix.publish import write
from akv.prefix.slots import StoreSlot
from akv.prefix.tier import Tier

_BATCHES_PER_TURN = 32  # then a thread and its slot go to the next fetch that waits
_FEW_ENTRIES = 8
_MOST_READS = 32  # of one fetch at once


class StoreReads:
    """Reads batches of entries in the order of their tokens, until the first that is missing."""

    def __init__(self, job: StoreJob, tiers: Sequence[Tier], have: int, target: int) -> None:
        self._job, self._context, self._tiers = job, job.context, tiers
        self._have, self._target = have, target
        self._wanted = job.lister.stops(lambda family: family.stops(have, target, target))
        self._first_lost = target  # the first token that is known to be lost
        self._first_lost_cause: Shortfall | None = None  # none if no store has it
        self._next = have  # the first of those that have not been asked for
        self._asked_all = False
        self._pending: list[int] = []  # the first token of each batch under way
        self._left: list[list[StoreEntry]] = []  # batches that were not all in the store's memory
        self._lock = threading.Lock()  # for the threads that take batches by themselves
        self._used: set[Tier] = set()
        self._position = QueuePosition([tier.fetching for tier in tiers])

    async def run(self) -> None:
        with self._position:
            await self._position.reach(0)
            names = await self._job.lister.names(self._have, self._target)
            batches = self._in_turn(
                self._context.batches.cut(self._job.lister.entries(names, self._wanted))
            )
            serving = (tier for tier in self._tiers if tier.serves("fetch"))
            await self._read_cached(next(serving, self._tiers[0]), batches)
            if self._left or not self._asked_all:
                self._left.sort(key=lambda batch: batch[0].start)
                batches = chain(self._left, batches)
                await self._context.budget.turn()
                async with anyio.create_task_group() as workers:
                    for _ in range(min(_MOST_READS, max(tier.slot_count for tier in self._tiers))):
                        workers.start_soon(self._work, batches)
        reach = self._first_lost - self._first_lost % self._context.catalog.step
        used = self._job.lister.stops(lambda family: family.stops(self._have, reach, self._target))
        for tier in self._used:
            self._job.lister.touch_later(tier, used)

    @property
    def arrived(self) -> int:
        """The first token that is not known to be in its pages."""
        return min(self._first_lost, self._next, *self._pending)

    def shortfall(self, halted_for: Shortfall | None) -> Shortfall | None:
        """Say why no more has arrived."""
        cut_short = halted_for and self.arrived < self._first_lost
        return halted_for if cut_short else self._first_lost_cause

    def _in_turn(self, batches: Iterator[list[StoreEntry]]) -> Iterator[list[StoreEntry]]:
        """Yield the batches, and keep track of which tokens are pending and which come next."""
        batch = next(batches, None)
        while batch is not None and batch[0].start < self._first_lost:
            following = next(batches, None)
            self._pending.append(min(entry.start for entry in batch))
            # Groups with larger pages come later in the order, and begin up to a step earlier.
            step = self._context.catalog.step
            self._next = following[0].start // step * step if following else self._target
            yield batch
            batch = following
        if batch is None:
            self._next, self._asked_all = self._target, True

    async def _read_cached(self, tier: Tier, batches: Iterator[list[StoreEntry]]) -> None:
        """Read batches on threads for as long as the store has them in this host's memory.

        The threads do not return to the loop between batches. Beside a thread that runs Python,
        each return would wait 5 ms for the GIL.
        """

        def count_arrivals(copy: asyncio.Future[tuple[int, int]]) -> None:
            if copy.exception() is None:
                self._count(tier, *copy.result())

        count, size = self._extent()
        on_host = self._context.transfers.cache.device.type == "cpu"
        short = on_host and size <= SHORT_COPY and count <= _FEW_ENTRIES
        threads = THREADS if size > self._context.batches.slot_bytes else 1
        while tier.reads_cached and tier.serves("fetch") and not (self._left or self._asked_all):
            await self._context.budget.turn()
            if not await tier.reserve_slot("fetch"):
                return
            with ExitStack() as stack:
                slots = [stack.enter_context(tier.slots["fetch"].use(self._job.ticket))]
                if short and self._job.copying:  # it runs here with no await, so needs no accessor
                    self._count(tier, *self._take_cached(tier, slots[0], batches))
                    continue
                while len(slots) < threads and tier.slots["fetch"].reserve_if_free():
                    slots.append(stack.enter_context(tier.slots["fetch"].use(self._job.ticket)))
                takes = [partial(self._take_cached, tier, slot, batches) for slot in slots]
                copies = list(map(self._job.start_copy, slots, takes))
            for copy in copies:
                copy.add_done_callback(count_arrivals)  # even if the fetch has been halted by then
            await asyncio.wait(copies)
            for copy in copies:
                copy.result()

    def _extent(self) -> tuple[int, int]:
        """Return how many entries are wanted, and their size."""
        parts = self._context.slices
        pairs = zip(parts, self._wanted, strict=True)
        counts = [len(part.slices) * sum(map(len, stops)) for part, stops in pairs]
        sizes = (n * part.family.entry_bytes for n, part in zip(counts, parts, strict=True))
        return sum(counts), sum(sizes)

    def _take_cached(
        self, tier: Tier, slot: StoreSlot, batches: Iterator[list[StoreEntry]]
    ) -> tuple[int, int]:
        """Return how many entries arrived, and their size. Any problem is left to `_read`."""
        count = size = 0
        for _ in range(_BATCHES_PER_TURN):
            with self._lock:
                if not self._job.copying or self._left or not (batch := next(batches, None)):
                    break
            placed = self._context.batches.place(batch, slot.address, tight=True)
            if not all(_is_cached(tier, each) for each in reversed(placed)):
                self._left.append(batch)
                break
            self._context.batches.scatter(placed)
            count += len(batch)
            size += (moved := payload_bytes(placed))
            with self._lock:
                self._job.moved += moved
                self._pending.remove(min(entry.start for entry in batch))
        return count, size

    def _count(self, tier: Tier, count: int, size: int) -> None:
        if count:
            self._used.add(tier)
        tier.counts.update(hits=count, fetched_bytes=size)

    async def _work(self, batches: Iterator[list[StoreEntry]]) -> None:
        await self._context.budget.turn()
        for batch in batches:
            lacking, cause = batch, None
            for number, tier in enumerate(self._tiers):
                if lacking:
                    await self._position.reach(number)
                    lacking, trouble = await self._read(tier, lacking, self._tiers[:number])
                    cause = cause or trouble
            if lacking and (lost := min(entry.start for entry in lacking)) < self._first_lost:
                self._first_lost, self._first_lost_cause = lost, cause
            self._pending.remove(min(entry.start for entry in batch))
            await self._context.budget.turn()

    async def _read(
        self, tier: Tier, batch: list[StoreEntry], above: Sequence[Tier]
    ) -> tuple[list[StoreEntry], Shortfall | None]:
        """Read a batch from one tier. Return what is still lacking, and any cause but a miss."""
        if not await tier.reserve_slot("fetch"):
            return batch, "store_failed"
        with tier.slots["fetch"].use(self._job.ticket) as slot:
            await self._context.budget.turn()
            placed = self._context.batches.place(batch, slot.address)
            if (sizes := await tier.call("fetch", partial(_read, placed), slot)) is None:
                return batch, tier.trouble("fetch")
            unpack = partial(_unpack, self._context.batches, placed, sizes)
            found, flaws = await self._job.copy(slot, unpack)
            self._account(tier, batch, found, flaws)
            for higher in above if found and self._job.promotes else ():
                await self._promote(higher, found)
        arrived = {each.entry.name for each in found}
        return [entry for entry in batch if entry.name not in arrived], "damaged" if flaws else None

    def _account(
        self,
        tier: Tier,
        batch: list[StoreEntry],
        found: list[SlotEntry],
        flaws: dict[str, Exception],
    ) -> None:
        self._job.moved += (size := payload_bytes(found))
        self._count(tier, len(found), size)
        arrived = {each.entry.name for each in found}
        tier.pages.drop(entry.name for entry in batch if entry.name not in arrived)
        tier.counts.update(misses=len(batch) - len(found) - len(flaws), damaged=len(flaws))
        for name, flaw in flaws.items():
            tier.warn("entry_unreadable", request=self._job.ticket.key, entry=name, cause=str(flaw))
        if flaws and tier.settings.publish:  # delete them, since a publish skips names that exist
            tier.call("publish", lambda store: store.delete(list(flaws)))

    async def _promote(self, tier: Tier, found: list[SlotEntry]) -> None:
        """Copy entries into a faster tier that lacked them, if it has a slot to spare."""
        if not tier.serves("publish") or not tier.slots["publish"].reserve_if_free():
            return
        with tier.slots["publish"].use(self._job.ticket) as slot:
            copies = self._context.batches.place((each.entry for each in found), slot.address)
            await self._job.copy(slot, partial(duplicate, found, copies))
            write(tier, slot, copies, report=True)
            self._used.add(tier)


def _is_cached(tier: Tier, placed: SlotEntry) -> bool:
    """Read an entry, and check it at once, while it is in the CPU's nearest cache."""
    if not tier.read_cached(placed.entry.name, placed.value):
        return False
    try:
        entries.check(placed.room, placed.entry.size, placed.entry.name)
    except entries.DamagedError:
        return False
    return True


async def _read(batch: list[SlotEntry], store: Store) -> list[int | None]:
    sizes = await store.read([each.entry.name for each in batch], [each.value for each in batch])
    if len(sizes) != len(batch):
        raise RuntimeError(f"it answered for {len(sizes)} of {len(batch)} names")
    return sizes


def _unpack(
    batches: Batches, batch: list[SlotEntry], sizes: list[int | None]
) -> tuple[list[SlotEntry], dict[str, Exception]]:
    found, flaws = [], dict[str, Exception]()
    for each, size in zip(batch, sizes, strict=True):
        if size is not None:
            try:
                entries.check(each.room, size, each.entry.name)
            except entries.DamagedError as flaw:
                flaws[each.entry.name] = flaw
            else:
                found.append(each)
    batches.scatter(found)
    return found, flaws
